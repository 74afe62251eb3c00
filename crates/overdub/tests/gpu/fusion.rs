//! Fusing a compiled graph's ops into few kernels.

use overdub::gpu::driver::{self, Interpreter};
use overdub::gpu::{Target, Traffic};
use overdub::graph::capture;
use overdub::op::{self, BatchNorm, Normalize};
use overdub::ops::{self, Attend};
use overdub::prelude::*;
use overdub::random::{self, Generator};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::spy::Spy;

/// Every value of a program has this shape. Its sizes are equal, so a wrong axis gives no error.
const SIDE: usize = 8;
const SHAPE: [usize; 3] = [SIDE; 3];
const KINDS: usize = 16;

/// What to do, how far back its two operands are, and an axis.
type Step = (usize, [usize; 2], usize);

fn step(kind: usize, [a, b]: [&Tensor; 2], axis: usize, row: &Tensor) -> Result<Tensor> {
    match kind {
        0 => a + b,
        1 => a.tanh() * b,
        2 => a - row.reshape(&[SIDE, 1, 1][..=axis]),
        3 => [Tensor::sin, Tensor::gelu, Tensor::sigmoid][axis](a),
        4 => a.cast([DType::BF16, DType::F16, DType::BF16][axis])?.promoted(),
        5 => (a.cast(DType::F16)? * b.tanh()?.cast(DType::F16))?.promoted(),
        6 => a.transpose(axis, 2 - axis / 2),
        7 => a.reshape([SIDE * SIDE, SIDE])?.cos()?.reshape(SHAPE),
        8 => a - b.mean(Keep(axis)),
        9 => a * b.logsumexp(Keep(axis))?.tanh(),
        10 => a.softmax(axis)? + b.log_softmax(axis),
        11 => ops::layer_norm(a, row, (axis > 0).then_some(row), 0.1),
        12 => Ok(op::apply(&BatchNorm::new(Normalize::new(0.1)), &[a, row, row])?[0].clone()),
        13 => ops::linear(&a.tanh()?, &b.at(axis, 1)?, Some(row)),
        14 => ops::concat(a.split(axis, [3, 5])?.iter().rev(), axis),
        _ => a + ops::cross_entropy(b, &row.argsort(0, false)?.broadcast_to([SIDE; 2])?),
    }
}

/// Returns the last value, and every fifth before it.
fn run(program: &[Step], [x, y, row]: &[Tensor; 3]) -> Result<Vec<Tensor>> {
    let mut values = vec![x.clone(), y.clone()];
    for &(kind, operands, axis) in program {
        let operands = operands.map(|back| &values[values.len() - 1 - back % values.len()]);
        values.push(step(kind, operands, axis, row)?);
    }
    Ok(values.into_iter().rev().step_by(5).collect())
}

#[test]
fn random_programs_keep_the_cpus_results_in_fewer_launches() -> Result<()> {
    let device = driver::device(Interpreter::posing_as(Target::cuda(90)));
    let back = || prop_oneof![2 => Just(0usize), 1 => 0..20usize];
    let programs = prop::collection::vec((0..KINDS, [back(), back()], 0..3usize), 1..16);
    let (mut runner, mut launches) = (TestRunner::deterministic(), [0; 2]);
    for case in 0..120 {
        let program = programs.new_tree(&mut runner).unwrap().current();
        let normal = |shape: &[usize]| random::normal(shape, DType::F32).unwrap();
        let inputs = Generator::new(case).scope(|| [&SHAPE[..], &SHAPE, &[SIDE]].map(normal));
        let function = |x: &[Tensor; 3]| match case % 2 {
            0 => Ok(grad(x, |x| run(&program, x)?[0].sin()?.sum_all())?.to_vec()),
            _ => run(&program, x),
        };
        let (expected, inputs) = (function(&inputs)?, inputs.to(&device)?);
        let graph = capture(&inputs, function)?;
        for (graph, launches) in [graph.optimized()?, graph].iter().zip(&mut launches) {
            let (results, traffic) = Traffic::of(|| graph.clone().plan().run(&inputs));
            *launches += traffic.kernels;
            for (ours, theirs) in results?.to(&Device::cpu())?.iter().zip(&expected) {
                let size = |x: &Tensor| x.norm(..)?.item::<f32>();
                let error = size(&(ours - theirs)?)? / (1.0 + size(theirs)?);
                assert!(error <= 2e-3, "{program:?} is off by {error}:\n{graph}");
            }
        }
    }
    assert!(3 * launches[0] < 2 * launches[1], "{launches:?}");
    Ok(())
}

#[test]
fn a_fusion_that_needs_too_many_bindings_runs_as_its_parts() -> Result<()> {
    let normal = |shape: &[usize]| random::normal(shape, DType::F32).unwrap();
    let inputs = Generator::new(0).scope(|| [&SHAPE[..], &SHAPE, &[SIDE]].map(normal));
    // Each softmax along the first axis adds two statistics to what the last kernel reads.
    let function = |[x, y, _]: &[Tensor; 3]| {
        (1..6).try_fold(x.clone(), |sum, factor| (y * factor)?.softmax(0) + &sum)
    };
    for bindings in 8..20 {
        let mut target = Target::cuda(90);
        target.max_bindings = bindings;
        let on_device = inputs.to(&driver::device(Interpreter::posing_as(target)))?;
        let found = overdub::compile(function).call(&on_device)?.to(&Device::cpu());
        assert!((found - &function(&inputs)?)?.abs()?.max(..)?.item::<f32>()? < 1e-5);
    }
    Ok(())
}

#[test]
fn attention_and_its_gradient_are_three_kernels_whose_memory_is_linear_in_the_length() -> Result<()>
{
    let (heads, features) = (3, 40);
    for (tokens, dtype) in [(333, DType::F32), (1001, DType::BF16), (4099, DType::BF16)] {
        let spy = Spy::idle(Target::cuda(90));
        let device = spy.device();
        let x = random::normal([1, heads, tokens, features], dtype)?;
        let [query, key, value, at_output] = [(); 4].map(|()| x.to(&device).unwrap());
        let before = spy.log().live_bytes;
        let (gradients, traffic) = Traffic::of(|| {
            let causal = Attend::new().causal();
            let attend = |[q, k, v]: &[Tensor; 3]| ops::attention(q, k, v, None, &causal);
            overdub::vjp(&[query.clone(), key.clone(), value.clone()], attend)?.1.apply(&at_output)
        });
        assert_eq!((gradients?.len(), traffic.kernels), (3, 3));
        // The pool frees nothing. It holds the output, three gradients and a few numbers a query.
        let tensors = (spy.log().live_bytes - before) as f64 / (x.len() * dtype.size()) as f64;
        assert!((4.0..5.5).contains(&tensors), "{tensors}");
    }
    Ok(())
}
