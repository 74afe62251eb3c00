//! Sizes that vary: one plan serves them all, and a function that looks at one is compiled again.

use overdub::nn::{self, KvCache};
use overdub::ops::{self, Conv, Outside, Padding, Pool, Resize};
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{ErrorKind, compile, compile_mut, graph, onnx, training};
use proptest::prelude::*;

use crate::{assert_near, devices, ones, scalar, values, vector};

fn noise(shape: impl overdub::size::Shape) -> Tensor {
    Generator::new(3).scope(|| random::normal(shape, DType::F32)).unwrap()
}

type Function = fn(&Tensor) -> Result<Tensor>;

/// Each takes `[batch, length, 6]`.
const GENERAL: &[(&str, Function)] = &[
    ("reshape", |x| x.reshape((-1, x.dim(1)? * 2, 3))?.flatten(1)),
    ("last", |x| x.at(1, -1)? * x.slice(1, -2..)?.sum(1)),
    ("strided", |x| x.slice_by(1, 1.., 2)?.mean(1)),
    ("statistics", |x| x.var(1, 1)? + x.mean([0, 1])? * x.logsumexp(1)),
    ("join", |x| ops::concat([x.flip(1)?, x.roll(1, 3)?, x.repeat(1, 2)?], 1)),
    ("split", |x| x.split(1, (1, x.dim(1)? - 1))?[1].with_slice(1, ..1, 0)),
    ("scores", |x| x.matmul(&x.transpose(1, 2)?)?.tril(0)?.softmax(-1)),
    ("einsum", |x| ops::einsum("bif,bjf->bij", [x, x])),
    ("positions", |x| {
        x + Tensor::arange(x.dim(1)?)?.cast(x.dtype())?.unsqueeze(1)?.to(x.device())? / x.dim(1)?
    }),
    ("cumsum", |x| x.cumsum(1)?.top_k(1, x.dim(1)? / 2).map(|(largest, _)| largest)),
    ("pad", |x| {
        ops::pad(
            &ops::pad(x, [[1, 1], [0, 0]], Padding::Reflect)?,
            [[2, 0], [0, 1]],
            Padding::Replicate,
        )
    }),
    ("norm", |x| ops::layer_norm(x, &noise([6]).to(x.device())?, None, 1e-5)),
    ("windows", |x| {
        let (weight, options) =
            (noise([4, 6, 3]).to(x.device())?, Conv::new().stride(2).padding(2));
        let y = ops::conv(&x.transpose(1, 2)?, &weight, &options)?.relu()?;
        let y = ops::conv_transpose(&y, &weight, &options, 1)?;
        ops::max_pool(&y, &Pool::new([2]).stride(3).padding(1).ceil_mode(true))
    }),
];

#[track_caller]
fn assert_same(found: &Tensor, expected: &Tensor, name: &str) {
    assert_eq!(found.shape(), expected.shape(), "{name}");
    assert_near(found, &values(expected), 1e-3);
}

#[test]
fn functions_and_their_gradients_compile_once_for_all_sizes() {
    for device in devices() {
        for &(name, function) in GENERAL {
            let both = |x: &Tensor| Ok((function(x)?, grad(x, |x| function(x)?.sin()?.sum_all())?));
            let fast = compile(both);
            for shape in [[1, 6, 6], [3, 2, 6], [2, 7, 6], [1, 4, 6], [6, 5, 6]] {
                let x = noise(shape).to(&device).unwrap();
                let ((y, slope), (expected, expected_slope)) =
                    (fast.call(&x).unwrap(), both(&x).unwrap());
                assert_same(&y, &expected, name);
                assert_same(&slope, &expected_slope, name);
            }
            let plan = fast.plan(&noise([1, 6, 6]).to(&device).unwrap()).unwrap();
            assert_eq!(fast.compilations(), 1, "{name}: {:?}", plan.graph().history());
        }
    }
}

/// Each takes `[batch, 4, 6, 6]`, and may read the other sizes as plain numbers.
const OF_IMAGES: &[(&str, Function)] = &[
    ("avg_pool", |x| ops::avg_pool(x, &Pool::new(3).stride(2).ceil_mode(true))),
    ("max_pool", |x| ops::max_pool(x, &Pool::new(2))),
    ("adaptive", |x| ops::adaptive_avg_pool(x, 4)? + ops::adaptive_max_pool(x, 4)?),
    ("nearest", |x| ops::resize(x, 12, Resize::nearest())),
    ("linear", |x| ops::resize(x, 9, Resize::linear())),
    ("shuffles", |x| ops::pixel_unshuffle(&ops::pixel_shuffle(x, 2)?, 3)),
    ("patches", |x| ops::fold(&ops::unfold(x, 3, &Conv::new())?, [6, 6], 3, &Conv::new())),
    ("grid_sample", |x| {
        let grid = x.slice(1, ..2)?.permute([0, 2, 3, 1])?.tanh()?;
        ops::grid_sample(x, &grid, Resize::linear(), Outside::Border)
    }),
    ("prod", |x| x.prod(2)),
    ("steps", |x| x.floor()),
];

#[test]
fn functions_of_images_and_their_gradients_export_with_a_free_batch() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.onnx");
    for &(name, function) in OF_IMAGES {
        let gradient = |x: &Tensor| grad(x, |x| function(x)?.sin()?.sum_all());
        for function in [&function as &dyn Fn(&Tensor) -> Result<Tensor>, &gradient] {
            let saved = onnx::Export::new().save(&file, &noise([2, 4, 6, 6]), function);
            saved.unwrap_or_else(|error| panic!("{name}: {error}"));
            for x in [1, 3].map(|batch| noise([batch, 4, 6, 6])) {
                assert_same(&onnx::Model::open(&file)?.forward(&x)?, &function(&x)?, name);
            }
        }
    }
    Ok(())
}

#[test]
fn an_unused_gradient_stays_unused_at_any_size() -> Result<()> {
    let halved = compile(|pair: &[Tensor; 2]| {
        grad(pair, |[used, _]| used.sum_all())?.adapt(|leaf| leaf.tensor() * 0.5)
    });
    for length in [3, 5] {
        let [used, unused] = halved.call(&[noise([2]), noise([length])])?;
        assert!(unused.is_unused_gradient() && !used.is_unused_gradient());
        assert_eq!(values(&unused), vec![0.0; length]);
    }
    assert_eq!(halved.compilations(), 1);
    Ok(())
}

#[test]
fn a_size_that_was_divided_by_zero_is_no_operand() -> Result<()> {
    let functions: [Function; 2] =
        [|x| x * (x.dim(0)? / (x.dim(1)? - 1) + 5), |x| x * (x.dim(0)? % (x.dim(1)? - 1))];
    for function in functions {
        let compiled = compile(function);
        compiled.call(&ones([3, 3]))?;
        for result in [function(&ones([3, 1])), compiled.call(&ones([3, 1]))] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains("divided by zero"), "{error}");
        }
    }
    Ok(())
}

#[test]
fn a_formula_passes_sizes_on() -> Result<()> {
    let compiled = compile(|x: &Tensor| x.dim(0).and_then(|n| overdub::math!(x / (2 * n - 1))));
    assert_near(&compiled.call(&ones([1]))?, &[1.0], 1e-6);
    assert_near(&compiled.call(&ones([3]))?, &[0.2; 3], 1e-6);
    assert_eq!(compiled.compilations(), 1);
    Ok(())
}

#[test]
fn padded_sequences_and_a_scan_of_no_steps_export_with_a_free_length() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (file, export) =
        (folder.path().join("m.onnx"), onnx::Export::new().free_axis("input", 1, "length"));
    let options = nn::Recurrent::new().bidirectional();
    let (lstm, gru) = (nn::Lstm::new(4, 3, options)?, nn::Gru::new(4, 3, options)?);
    let lengths = |x: &Tensor| {
        Tensor::arange(x.dim(0)?)?.minimum(x.dim(1)? - 1) + Tensor::full([], 1, DType::I64)?
    };
    type Borrowing<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let functions: [(&str, Borrowing<'_>); 3] = [
        ("padded_lstm", &|x| {
            let (y, (hidden, cell)) = lstm.run_padded(x, &lengths(x)?, None)?;
            y.sum([1, 2])? + (hidden + cell)?.sum([0, 2])
        }),
        ("padded_gru", &|x| Ok(gru.run_padded(x, &lengths(x)?, None)?.0)),
        ("scan_of_the_rest", &|x| {
            let rest = x.slice(1, 1..)?.transpose(0, 1)?;
            let (last, all) = overdub::scan(&x.at(1, 0)?, &rest, |h, u| Ok(((h * u)?, h.clone())))?;
            last + all.sum(0)
        }),
    ];
    for (name, function) in functions {
        export.save(&file, &noise([2, 5, 4]), function)?;
        for (batch, length) in [(1, 1), (3, 7)] {
            let x = noise([batch, length, 4]);
            let expected = function(&x)?;
            assert_same(&onnx::Model::open(&file)?.forward(&x)?, &expected, name);
            let inputs = [("input".to_owned(), x)].into();
            crate::onnx::keep(&format!("{name}_{length}"), &file, &inputs, &expected)?;
        }
    }
    Ok(())
}

#[test]
fn fifty_lengths_compile_once() {
    let net = nn::Sequential::new()
        .then(nn::Embedding::new(50, 8).unwrap())
        .then(nn::LayerNorm::new(8).unwrap())
        .then(nn::Linear::new(8, 3).unwrap());
    let fast = compile(|tokens| net.forward(tokens));
    for length in 1..=50 {
        let tokens = Tensor::arange(length).unwrap().unsqueeze(0).unwrap();
        assert_same(&fast.call(&tokens).unwrap(), &net.forward(&tokens).unwrap(), "logits");
    }
    assert_eq!(fast.compilations(), 1);
}

#[test]
fn a_function_that_reads_a_size_is_compiled_again_for_another() {
    let scaled = compile(|x: &Tensor| x * x.size(0)? as f64);
    for (shape, expected, compilations) in
        [([2, 3], 2.0, 1), ([2, 5], 2.0, 1), ([4, 5], 4.0, 2), ([2, 1], 2.0, 2)]
    {
        assert_eq!(values(&scaled.call(&ones(shape)).unwrap())[0], expected);
        assert_eq!(scaled.compilations(), compilations);
    }
}

#[test]
fn a_comparison_holds_a_plan_to_its_answer_and_no_more() {
    let signed = compile(|x: &Tensor| if x.dim(0)? > 3 { -x } else { Ok(x.clone()) });
    for (len, expected) in [(5, -1.0), (9, -1.0), (4, -1.0), (3, 1.0), (1, 1.0), (7, -1.0)] {
        assert_eq!(values(&signed.call(&ones([len])).unwrap())[0], expected);
    }
    assert_eq!(signed.compilations(), 2);
    assert!(signed.plan(&ones([5])).unwrap().graph().to_string().contains("guard s0 + -4 ≥ 0"));
}

#[test]
fn broadcasting_is_right_whichever_sizes_come_first() {
    let sizes = [[1, 1], [1, 5], [5, 1], [5, 5], [0, 1], [3, 3]];
    for first in sizes {
        let gradients = compile(|pair: &(Tensor, Tensor)| grad(pair, |(a, b)| (a + b)?.sum_all()));
        for [n, m] in [first].into_iter().chain(sizes) {
            let (a, b) = gradients.call((&ones([n]), &ones([m]))).unwrap();
            let joint = if n == 1 { m } else { n } as f32;
            let expected = |len: usize| vec![if len == 1 { joint } else { 1.0 }; len];
            assert_eq!(
                (values(&a), values(&b)),
                (expected(n), expected(m)),
                "{first:?}, then {n} and {m}"
            );
        }
        let error = gradients.call((&ones([2]), &ones([3]))).unwrap_err().to_string();
        assert!(error.contains("[2] and [3] don't broadcast"), "{error}");
    }
}

#[test]
fn a_size_that_an_op_refuses_is_an_error_at_any_call() {
    let third = compile(|x: &Tensor| x.at(0, 2));
    assert_eq!(values(&third.call(&vector(&[1.0, 2.0, 3.0])).unwrap()), [3.0]);
    let error = third.call(&ones([2])).unwrap_err().to_string();
    assert!(error.contains("2..3 isn't within 0..2"), "{error}");
}

#[test]
fn sizes_in_an_argument_and_in_a_result_follow_each_call() {
    let tail =
        compile(|(x, start): &(Tensor, Size)| Ok((x.slice(0, *start..)?, x.dim(0)? - *start)));
    for (len, start) in [(5usize, 2), (7, 0), (3, 3)] {
        let (rest, count) = tail.call(&(Tensor::arange(len).unwrap(), start.into())).unwrap();
        assert_eq!(rest.to_vec::<i64>().unwrap(), Vec::from_iter(start as i64..len as i64));
        assert_eq!(count.get().unwrap(), len - start);
    }
    assert_eq!(tail.compilations(), 1);
}

#[test]
fn the_fields_of_a_struct_are_left_open_once_they_have_changed() {
    #[derive(Adapt)]
    struct Batch {
        features: Tensor,
    }
    let total = compile(|batch: &Batch| batch.features.sum_all());
    for len in 1..20 {
        assert_eq!(values(&total.call(&Batch { features: ones([len]) }).unwrap()), [len as f32]);
    }
    assert_eq!(total.compilations(), 2);
}

#[test]
fn a_size_that_is_cast_to_a_mask_is_one_or_zero() -> Result<()> {
    let one_if_any = compile(|x: &Tensor| {
        let count = Tensor::from_sizes(x.dims(), [1])?.cast(DType::Bool)?.cast(DType::I64)?;
        Tensor::ones(graph::sizes_in(&count)?, DType::F32)
    });
    for (length, expected) in [(5, 1), (3, 1), (0, 0)] {
        assert_eq!(one_if_any.call(&noise([length]))?.shape(), [expected]);
    }
    Ok(())
}

#[test]
fn a_size_may_depend_on_values() {
    let mean_of_positive = |x: &Tensor| x.masked(&x.gt(0)?)?.square()?.mean(0);
    let fast = compile(|x: &Tensor| value_and_grad(x, mean_of_positive));
    let (mean, slope) = fast.call(&vector(&[3.0, -1.0, 1.0])).unwrap();
    assert_eq!((values(&mean), values(&slope)), (vec![5.0], vec![3.0, 0.0, 1.0]));
    let (mean, slope) = fast.call(&vector(&[-2.0, 2.0, -5.0, -7.0])).unwrap();
    assert_eq!((values(&mean), values(&slope)), (vec![4.0], vec![0.0, 4.0, 0.0, 0.0]));
    assert_eq!(fast.compilations(), 1);
}

#[test]
fn nonzero_lists_indices_in_row_major_order() {
    let x = Tensor::from_vec(vec![0, 7, 0, 1, 0, -2], [2, 3]).unwrap();
    assert_eq!(x.nonzero().unwrap().to_vec::<i64>().unwrap(), [0, 1, 1, 0, 1, 2]);
    assert_eq!(scalar(1.0).nonzero().unwrap().shape(), [1, 0]);
    assert_eq!(ones([2, 0]).nonzero().unwrap().shape(), [0, 2]);
}

#[test]
fn a_run_starts_afresh_if_a_size_that_was_read_depends_on_values() {
    let count = |x: &Tensor| x * x.gt(0)?.nonzero()?.size(0)? as f64;
    let fast = compile(count);
    for (x, expected) in [([1.0, -1.0], 1.0), ([1.0, 1.0], 2.0), ([1.0, 0.0], 1.0)] {
        assert_eq!(values(&fast.call(&vector(&x)).unwrap())[0], expected);
    }
    assert_eq!(fast.compilations(), 2);

    let error = compile(|x: &Tensor| count(&ops::dropout(x, 0.5)?)).call(&ones([4])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Captured, "{error}");
}

#[test]
fn a_deferred_function_may_change_the_rank_of_its_result() {
    let squeezed = compile(|x: &Tensor| {
        let squeeze = |x: &[Tensor]| {
            Ok(vec![if x[0].size(0)? == 1 { x[0].squeeze(0)? } else { x[0].clone() }])
        };
        graph::deferrable("squeeze", std::slice::from_ref(x), squeeze)?[0].exp()
    });
    for (shape, expected) in
        [([2, 3], &[2, 3][..]), ([1, 3], &[3]), ([5, 4], &[5, 4]), ([1, 2], &[2])]
    {
        assert_eq!(squeezed.call(&ones(shape)).unwrap().shape(), expected);
    }
    assert_eq!(squeezed.compilations(), 2);
}

#[test]
fn a_model_passed_by_reference_keeps_its_statistics() {
    let (norm, x) = (nn::BatchNorm::new(1).unwrap(), crate::tensor(&[1.0, 3.0], [2, 1]));
    let step = compile(|(norm, x): &(nn::BatchNorm, Tensor)| norm.forward(x));
    training(|| step.call((&norm, &x))).unwrap();
    training(|| step.call((&norm, &x))).unwrap();
    // Twice, a tenth of the way from 0 to 2.
    assert_near(&norm.tensors().unwrap()["running_mean"], &[0.38], 1e-6);
}

fn token(value: f32) -> Tensor {
    Tensor::full([1, 2, 1, 3], value, DType::F32).unwrap()
}

#[test]
fn two_hundred_decoding_steps_compile_once_and_seldom_move_the_cache() {
    let step = compile_mut(|cache: &mut KvCache, x: &Tensor| {
        let (keys, values) = cache.append(&(x + cache.tokens())?, x)?;
        keys.sum_all()? + values.sum_all()
    });
    let (mut cache, mut places) = (KvCache::new(1, 2, 3, DType::F32).unwrap(), Vec::new());
    for count in 1..=200 {
        let total = step.call(&mut cache, &token(1.0)).unwrap();
        assert_eq!(values(&total), [(6 * (count * (count + 1) / 2 + count)) as f32]);
        places.push(cache.keys().storage().len());
    }
    places.dedup();
    assert_eq!((step.compilations(), places.len()), (1, 5));
}

#[test]
fn appending_leaves_a_clone_alone() {
    let mut first = vector(&[1.0]);
    first.append(0, &vector(&[2.0])).unwrap();
    let mut second = first.clone();
    first.append(0, &vector(&[3.0])).unwrap();
    second.append(0, &vector(&[4.0])).unwrap();
    assert_eq!((values(&first), values(&second)), (vec![1.0, 2.0, 3.0], vec![1.0, 2.0, 4.0]));
}

#[test]
fn an_error_leaves_the_state_as_far_as_the_function_got() {
    let step = compile_mut(|(early, late): &mut (Tensor, Tensor), index: &Tensor| {
        early.append(0, &vector(&[1.0]))?;
        late.append(0, &early.index_select(0, index)?)
    });
    let (mut state, index) =
        ((vector(&[7.0]), vector(&[])), |at: i64| Tensor::from_vec(vec![at], [1]).unwrap());
    step.call(&mut state, &index(0)).unwrap();
    assert_eq!(step.call(&mut state, &index(9)).unwrap_err().kind(), ErrorKind::Index);
    assert_eq!((values(&state.0), values(&state.1)), (vec![7.0, 1.0, 1.0], vec![7.0]));
}

#[test]
fn plain_data_in_the_state_changes_as_it_would_without_compiling() {
    let step = compile_mut(|(count, x): &mut (usize, Tensor), (): &()| {
        (*count, *x) = (*count + 1, (&*x + *count as f64)?);
        Ok(())
    });
    let mut state = (0, scalar(0.0));
    (0..4).for_each(|_| step.call(&mut state, &()).unwrap());
    assert_eq!((state.0, values(&state.1)), (4, vec![6.0]));
}

/// Folds the sizes with each of `steps`, a function and an operand, in any type of number.
fn folded<N: Copy>(
    sizes: [N; 2],
    steps: &[(u8, i64)],
    number: fn(i64) -> N,
    apply: fn(u8, N, N) -> N,
) -> N {
    let operand = |code: i64| if code < -4 { sizes[code as usize % 2] } else { number(code) };
    steps.iter().fold(sizes[0], |all, &(function, code)| apply(function, all, operand(code)))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn formulas_agree_with_plain_arithmetic(
        steps in prop::collection::vec((0..7u8, -9..9i64), 1..7),
        lens in prop::collection::vec([0..9usize, 0..9usize], 3),
    ) {
        let fast = compile(|(a, b): &(Tensor, Tensor)| {
            Ok(folded([a.dim(0)?, b.dim(0)?], &steps, Size::from, |function, a, b| {
                [a + b, a - b, a * b, a / b.max(1), a % b.max(1), a.min(b), a.max(b)][usize::from(function)]
            }))
        });
        for [n, m] in lens {
            let expected = folded([n as i64, m as i64], &steps, i64::from, |function, a, b| {
                let divisor = b.max(1);
                [a + b, a - b, a * b, a.div_euclid(divisor), a.rem_euclid(divisor), a.min(b), a.max(b)][usize::from(function)]
            });
            prop_assert_eq!(fast.call((&ones([n]), &ones([m]))).unwrap().hint(), expected);
        }
        prop_assert_eq!(fast.compilations(), 1);
    }
}
