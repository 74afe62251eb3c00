//! What each pass finds, and what the planner saves. `programs.rs` checks that results are kept.

use std::f64::consts::{PI, SQRT_2};

use overdub::graph::{Node, Values, capture};
use overdub::op::{self, Op, Outputs, Spec};
use overdub::ops::{self, Conv};
use overdub::{nn, random};

use super::*;

/// The optimised graph's ops, less views. It also checks the result.
#[track_caller]
fn ops_of(shape: &[usize], function: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync) -> String {
    let (x, compiled) =
        (random::Generator::new(0).scope(|| noise(shape)), overdub::compile(&function));
    assert_near(&compiled.call(&x).unwrap(), &values(&function(&x).unwrap()), 1e-4);
    let text = compiled.plan(&x).unwrap().graph().to_string();
    let names = text.lines().filter_map(|line| Some(line.split_once(" = ")?.1.split_once('(')?.0));
    Vec::from_iter(names.filter(|name| !["reshape", "permute"].contains(name))).join(" ")
}

fn noise(shape: &[usize]) -> Tensor {
    random::normal(shape, DType::F32).unwrap()
}

#[test]
fn repeats_dead_code_and_constants_are_left_out() {
    let w = noise(&[3]);
    assert_eq!(ops_of(&[3], |x| x.sin().and(x.softmax(0) + x.softmax(0)?)), "softmax add");
    assert_eq!(ops_of(&[3], |x| x * (w.exp()? + 1)?.softmax(0)), "mul");
    assert_eq!(ops_of(&[2, 3], |x| (x.transpose(0, 1)?.transpose(0, 1)? * 1)?.sum(0)), "sum");
}

#[test]
fn an_op_whose_settings_are_hidden_is_never_merged() {
    #[derive(Clone)]
    struct Times(f64);

    impl std::fmt::Debug for Times {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("Times")
        }
    }

    impl Op for Times {
        fn name(&self) -> &str {
            "times"
        }

        fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
            Ok(Spec::like(inputs[0]).into())
        }

        fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
            Ok(Some((inputs[0] * self.0)?.into()))
        }
    }
    let times = |x: &Tensor, factor| op::apply(&Times(factor), &[x])?.one();
    assert_eq!(ops_of(&[3], |x| times(x, 2.0) + times(x, 3.0)?), "times times add");
}

#[test]
fn a_layer_and_what_follows_it_become_one_op() -> Result<()> {
    let (conv, mut norm) =
        (nn::Conv2d::new(3, 3, 3, Conv::new().padding(1))?, nn::BatchNorm::new(3)?);
    (norm.weight, norm.bias) = (noise(&[3]), noise(&[3]));
    training(|| norm.forward(&noise(&[4, 3, 2, 2])))?;
    let block = |x: &Tensor| (norm.forward(&conv.forward(x)?) + x)?.relu();
    assert_eq!(ops_of(&[2, 3, 5, 5], block), "fused_conv[bias, add, relu]");
    let (w, b) = (noise(&[3, 3]), noise(&[3]));
    assert_eq!(
        ops_of(&[2, 4, 3], |x| (x + (x.matmul(&w) + &b)?)?.gelu()),
        "fused_matmul[bias, add, gelu]"
    );
    assert_eq!(ops_of(&[4, 3], |x| norm.forward(&x.matmul(&w)?)), "fused_matmul[bias]");
    // One value for each row is no bias, even where there are as many rows as columns.
    assert_eq!(ops_of(&[3, 3], |x| x.matmul(&w) + b.unsqueeze(1)?), "fused_matmul add");
    assert_eq!(
        ops_of(&[2, 3], |x| x.matmul(&w).and_then(|y| y.relu() * &y)),
        "fused_matmul chain[relu, mul]"
    );
    Ok(())
}

#[test]
fn what_lies_between_two_products_is_not_reshaped_there_and_back() -> Result<()> {
    let ([a, b, c], scale) = ([(); 3].map(|()| noise(&[6, 6])), noise(&[6]));
    let block = |x: &Tensor| {
        let x = ops::rms_norm(&x.matmul(&a)?, &scale, 1e-5)?;
        (x.matmul(&b)?.silu() * x.matmul(&c)?)?.matmul(&a)
    };
    let (x, compiled) = (noise(&[2, 4, 6]), overdub::compile(block));
    assert_near(&compiled.call(&x)?, &values(&block(&x)?), 1e-4);
    assert_eq!(compiled.plan(&x)?.graph().to_string().matches("reshape").count(), 2);
    // Here the rows that are normalised aren't those of the result, so the reshapes matter.
    let across = |x: &Tensor| ops::rms_norm(&x.reshape([4, 6])?, &scale, 1e-5)?.reshape([6, 4]);
    assert_eq!(ops_of(&[6, 4], across), "rms_norm");
    Ok(())
}

#[test]
fn element_wise_ops_become_one_pass() {
    assert_eq!(
        ops_of(&[5000], |x| x.gt(0)?.select(&x.exp()?, x * x)? - 1),
        "chain[lt, exp, mul, select, sub]"
    );
}

#[test]
fn activations_norms_and_attention_are_found_in_their_parts() {
    let (w, b, mask) = (noise(&[6]), noise(&[6]), noise(&[1, 4]));
    let cubic = |x: &Tensor| ((x + x.pow(3)? * 0.044715)? * (2.0 / PI).sqrt())?.tanh();
    assert_eq!(ops_of(&[6], |x| (x * ((x / SQRT_2)?.erf()? + 1))? * 0.5), "gelu");
    assert_eq!(ops_of(&[6], |x| (x / 2) * (1.0 + (x * SQRT_2.recip())?.erf()?)?), "gelu");
    assert_eq!(ops_of(&[6], |x| (x * 0.5) * (cubic(x)? + 1)?), "gelu_tanh");
    assert_eq!(ops_of(&[6], |x| x.sigmoid() * x), "silu");
    assert!(ops_of(&[6], |x| (x * ((x / 1.41)?.erf()? + 1))? * 0.5).starts_with("chain"));

    let shifted = |x: &Tensor, axis: i32| x - x.max(Keep(axis));
    let total = |x: &Tensor| shifted(x, 0)?.exp()?.sum(Keep(0));
    assert_eq!(ops_of(&[3, 3], |x| shifted(x, 0)?.exp() / total(x)?), "softmax");
    assert_eq!(ops_of(&[3, 3], |x| shifted(x, 0)? - total(x)?.log()), "log_softmax");
    assert!(!ops_of(&[3, 3], |x| shifted(x, 1)?.exp() / total(x)?).contains("softmax"));

    let unit = |x: &Tensor, axis: i32| x / (x.pow(2)?.mean(Keep(axis))? + 1e-5)?.sqrt();
    let layer_norm = |x: &Tensor, axis: i32| unit(&(x - x.mean(Keep(axis)))?, axis) * &w + &b;
    assert_eq!(ops_of(&[4, 6], |x| layer_norm(x, -1)), "layer_norm");
    assert_eq!(ops_of(&[4, 6], |x| unit(x, -1) * &w), "rms_norm");
    assert!(!ops_of(&[6, 6], |x| layer_norm(x, 0)).contains("norm"));

    let attend = |x: &Tensor, mask: &Tensor, axis: i32| {
        ((x.matmul(&x.transpose(1, 2)?)? / 3)? + mask)?.softmax(axis)?.matmul(x)
    };
    assert_eq!(ops_of(&[2, 4, 6], |x| attend(x, &mask, -1)), "attention");
    assert!(!ops_of(&[2, 4, 6], |x| attend(x, &mask, -2)).contains("attention"));
    let blind = mask.full_like(f64::NEG_INFINITY).unwrap();
    assert!(
        values(&overdub::compile(|x| attend(x, &blind, -1)).call(&ones([2, 4, 6])).unwrap())[0]
            .is_nan()
    );
}

#[test]
fn attention_is_found_as_pytorch_exports_it_with_grouped_heads() {
    let (keys, values) = (noise(&[2, 2, 5, 4]), noise(&[2, 2, 5, 4]));
    // The first query may look nowhere.
    let mask = noise(&[3, 5]).with_slice(0, ..1, f64::NEG_INFINITY).unwrap();
    let exported = |query: &Tensor| {
        let scale = query.mean(..)?;
        let repeated = |heads: &Tensor| {
            (heads * &scale)?.unsqueeze(2)?.broadcast_to([2, 2, 3, 5, 4])?.reshape([2, 6, 5, 4])
        };
        let across =
            repeated(&keys)?.reshape([12, 5, 4])?.transpose(1, 2)?.reshape([2, 6, 4, 5])?;
        let weights = ((query * 0.7)?.matmul(&(across * 0.7)?)? + &mask)?.softmax(-1)?;
        let zero = Tensor::zeros([], DType::F32)?;
        weights.is_nan()?.select(&zero, &weights)?.matmul(&repeated(&values)?)
    };
    let ops = ops_of(&[2, 6, 3, 4], exported);
    assert!(ops.contains("attention") && !ops.contains("broadcast_to"), "{ops}");
}

#[test]
fn a_pass_that_changes_a_type_is_refused() -> Result<()> {
    let widen =
        |node: Node<'_>, new: &Values| Ok(Some(new.inputs(node)[0].cast(DType::F64)?.into()));
    let error = capture(&ones([2]), |x| x.exp())?.rewritten(widen).unwrap_err();
    assert!(
        error.to_string().contains("a pass gave exp the results [Tensor(f64[2] on cpu)]"),
        "{error}"
    );
    Ok(())
}

#[test]
fn ops_are_reordered_to_keep_one_large_value_at_a_time() -> Result<()> {
    const LARGE: usize = 4 << 20;
    let graph = capture(&ones([1024, 1024]), |x| {
        let all = (0..8).map(|i| x + i).collect::<Result<Vec<_>>>()?;
        ops::stack(all.iter().map(|y| y.sum_all()).collect::<Result<Vec<_>>>()?, 0)
    })?;
    assert!((LARGE..LARGE + 1000).contains(&graph.plan().buffer_bytes()));
    Ok(())
}

/// At its widest, a block holds its input and its output of 256×56×56, and one layer of 64×56×56.
#[cfg(feature = "vision")]
#[test]
fn resnet_50_is_planned_within_a_fifth_of_its_live_memory() -> Result<()> {
    let net = overdub::vision::networks::ResNet::resnet50(1000)?;
    let plan = overdub::compile(|x| net.forward(x)).plan(&ones([1, 3, 224, 224]))?;
    assert_eq!(plan.live_bytes(), (2 * 256 + 64) * 56 * 56 * 4);
    assert!(plan.buffer_bytes() as f64 <= 1.2 * plan.live_bytes() as f64, "{plan:?}");
    Ok(())
}

#[test]
fn a_mobile_block_becomes_one_op_unless_something_else_reads_its_middle() -> Result<()> {
    let (expand, project) =
        (nn::Conv2d::new(4, 24, 1, Conv::new())?, nn::Conv2d::new(24, 4, 1, Conv::new())?);
    let filter = nn::Conv2d::new(24, 24, 3, Conv::new().padding(1).groups(24))?;
    let middle = |x: &Tensor| filter.forward(&expand.forward(x)?.relu6()?)?.silu();
    assert_eq!(ops_of(&[2, 4, 9, 8], |x| project.forward(&middle(x)?) + x), "separable_conv");
    let shared = |x: &Tensor| middle(x).and_then(|y| project.forward(&y) + y.sum_all()?);
    assert_eq!(ops_of(&[2, 4, 9, 8], shared), "separable_conv fused_conv[bias] sum add");
    Ok(())
}

#[test]
fn rows_that_nothing_reads_are_not_computed() -> Result<()> {
    let (block, x) = (nn::TransformerBlock::new(8, 2, 40)?, noise(&[3, 7, 8]));
    for token in [0, 6] {
        let one = |x: &Tensor| block.forward(x)?.at(1, token);
        let compiled = overdub::compile(one);
        assert_near(&compiled.call(&x)?, &values(&one(&x)?), 1e-5);
        let plan = compiled.plan(&x)?;
        let results = plan.graph().nodes().flat_map(|node| node.outputs());
        let hidden = results.filter(|y| y.dims().last().is_some_and(|width| width.is(40)));
        assert_eq!(Vec::from_iter(hidden.map(|y| y.shape().iter().product::<usize>())), [3 * 40]);
    }
    Ok(())
}

#[test]
fn a_model_in_16_bits_is_rounded_only_at_its_end() -> Result<()> {
    let net = nn::Sequential::new()
        .then(nn::Linear::new(80, 90)?)
        .then(nn::Relu)
        .then(nn::Linear::new(90, 70)?);
    for dtype in [DType::F16, DType::BF16] {
        let (net, x) = (net.clone(), noise(&[3, 80])).cast_floats(dtype)?;
        let wide = net.cast_floats(DType::F32)?.forward(&x.cast(DType::F32)?)?;
        let y = overdub::compile(|x| net.forward(x)).call(&x)?;
        assert_eq!(y.dtype(), dtype);
        // Rounding once is off by half a step at most.
        let step = if dtype == DType::F16 { 2f32.powi(-10) } else { 2f32.powi(-7) };
        for (y, wide) in values(&y.cast(DType::F32)?).into_iter().zip(values(&wide)) {
            assert!((y - wide).abs() <= wide.abs() * step / 2.0 + 1e-6, "{y} isn't {wide}");
        }
    }
    Ok(())
}
