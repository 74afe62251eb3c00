//! Seeded random programs, whose eager results each pass and the parallel schedule must keep.

use std::f64::consts::SQRT_2;

use overdub::graph::{Graph, capture, passes};
use overdub::op::{self, Normalize};
use overdub::ops::{self, Conv};
use overdub::random::{self, Generator};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;

/// Every value of a program has this shape. Its sizes are equal, so a wrong axis gives no error.
const SIDE: usize = 4;
const SHAPE: [usize; 4] = [SIDE; 4];
const KINDS: usize = 24;

/// What to do, how far back its two operands are, and a number that picks among variants.
type Step = (usize, [usize; 2], usize);

fn step(kind: usize, [a, b]: [&Tensor; 2], variant: usize) -> Result<Tensor> {
    let constant = |shape: &[usize]| {
        let len = shape.iter().product();
        let entry = |i: usize| ((i * 37 + variant * 11 + kind) % 23) as f64 / 23.0 - 0.45;
        Tensor::from_vec((0..len).map(entry).collect(), shape)?.cast(a.dtype())
    };
    let axis = variant % 4;
    let row = || constant(&[SIDE, 1, 1, 1][..=axis]);
    let conv = |x: &Tensor| {
        let (size, bias) =
            (1 + 2 * (variant % 2), (variant > 3).then(|| constant(&[SIDE])).transpose()?);
        ops::conv_with_bias(
            x,
            &constant(&[SIDE, SIDE, size, size])?,
            bias.as_ref(),
            &Conv::new().padding(size / 2),
        )
    };
    let unit = |x: &Tensor, axis: usize| x / (x.pow(2)?.mean(Keep(axis))? + 0.1)?.sqrt();
    match kind {
        0 => a + b,
        1 => a - b,
        2 => a.tanh() * b,
        3 => a + row(),
        4 => a * [1.0, 0.5, 2.0, -1.0][axis],
        5 => [
            Tensor::relu,
            Tensor::relu6,
            Tensor::gelu,
            Tensor::sigmoid,
            Tensor::mish,
            Tensor::hard_swish,
            Tensor::sin,
            Tensor::abs,
        ][variant](a),
        6 => a.gt(b)?.select(a, b * 0.5),
        7 => conv(a),
        8 => (conv(a) + b)?.relu(),
        9 => {
            let mut norm = Normalize::new(0.01);
            norm.epilogue = if variant > 3 { overdub::op::Epilogue::RELU } else { norm.epilogue };
            let (mean, x) = (constant(&[SIDE])?, if axis == 0 { a.clone() } else { conv(a)? });
            op::apply(&norm, &[&x, &mean, &mean.exp()?, &mean.cos()?, &mean.sin()?])?.one()
        }
        10 => a.matmul(&constant(&[SIDE, SIDE])?),
        11 => (ops::linear(a, &constant(&[SIDE, SIDE])?, Some(&constant(&[SIDE])?)) + b)?
            .leaky_relu(0.1),
        12 => a.tanh()?.matmul(b),
        13 => a.transpose(axis, variant / 2),
        14 => a.reshape([SIDE * SIDE; 2])?.transpose(0, variant % 2)?.reshape(SHAPE),
        15 if variant < 3 => a.softmax(axis),
        15 => (a - a.max(Keep(axis)))?.exp().and_then(|y| &y / y.sum(Keep(axis.max(1)))),
        16 => (a * ((a / SQRT_2)?.erf()? + 1))? * [0.5, 0.5, 0.5, 0.4][axis],
        17 => a * [a, a, a, b][axis].sigmoid(),
        18 => {
            unit(&(a - [a, a, a, b][axis].mean(Keep(3 - variant / 6)))?, 3) * constant(&[SIDE])?
                + row()?
        }
        19 => unit(a, 3 - variant / 6) * row()?,
        20 => ((a.matmul(&b.transpose(2, 3)?)? / 2)? + row())?.softmax(3 - variant / 6)?.matmul(b),
        21 => ops::concat(a.split(axis, [1, 3])?.iter().rev(), axis),
        22 => ops::dropout(a, 0.3),
        _ => a - (constant(&SHAPE)?.exp()?.sum(Keep(axis))? * b.max(Keep(axis)))?.tanh(),
    }
}

/// The last value, and every seventh before it.
fn run(program: &[Step], inputs: &[Tensor; 2]) -> Result<Vec<Tensor>> {
    let mut values = inputs.to_vec();
    for &(kind, operands, variant) in program {
        values.push(step(
            kind,
            operands.map(|back| &values[values.len() - 1 - back % values.len()]),
            variant,
        )?);
    }
    Ok(values.into_iter().rev().step_by(7).collect())
}

#[test]
fn every_pass_and_the_parallel_schedule_keep_the_eager_result() -> Result<()> {
    type Rewrite = fn(&Graph) -> Result<Graph>;
    fn folded(graph: &Graph) -> Result<Graph> {
        graph.rewritten(passes::fold_constants())
    }
    let rewrites: [(&str, Rewrite); 9] = [
        ("nothing", |graph| Ok(graph.clone())),
        ("fold_constants", folded),
        ("merge_repeats", |graph| graph.rewritten(passes::merge_repeats())),
        ("simplify", |graph| graph.rewritten(passes::simplify())),
        ("recognize", |graph| graph.rewritten(passes::simplify())?.rewritten(passes::recognize())),
        ("fold_batch_norm", |graph| folded(graph)?.rewritten(passes::fold_batch_norm())),
        ("fuse_products", |graph| graph.rewritten(passes::fuse_products())),
        ("fuse_chains", |graph| graph.rewritten(passes::fuse_chains())),
        ("all", Graph::optimized),
    ];
    let back = || prop_oneof![2 => Just(0usize), 1 => 0..30usize];
    let programs = prop::collection::vec((0..KINDS, [back(), back()], 0..8usize), 1..30);
    let (mut runner, mut changes, mut with_branches) = (TestRunner::deterministic(), [0; 9], 0);
    for case in 0..300 {
        let (program, dtype) =
            (programs.new_tree(&mut runner).unwrap().current(), [DType::F64, DType::F32][case % 2]);
        let inputs = Generator::new(case as u64)
            .scope(|| [(); 2].map(|()| random::normal(SHAPE, dtype).unwrap()));
        // Every third program is a gradient, whose graph has values with many readers.
        let function = |x: &[Tensor; 2]| match case % 3 {
            0 => Ok(grad(x, |x| run(&program, x)?[0].sin()?.sum_all())?.to_vec()),
            _ => run(&program, x),
        };
        let (expected, graph) =
            (Generator::new(0).scope(|| function(&inputs))?, capture(&inputs, function)?);
        for ((name, rewrite), changes) in rewrites.iter().zip(&mut changes) {
            let plan = rewrite(&graph)?.plan();
            *changes += usize::from(plan.graph().to_string() != graph.to_string());
            with_branches += usize::from(plan.branches() > 1);
            for _ in 0..2 {
                for (ours, theirs) in
                    Generator::new(0).scope(|| plan.run(&inputs))?.iter().zip(&expected)
                {
                    let size = |x: &Tensor| x.norm(..)?.cast(DType::F64)?.item::<f64>();
                    let tolerance = if dtype == DType::F64 { 1e-11 } else { 1e-3 };
                    let error = size(&(ours - theirs)?)? / (1.0 + size(theirs)?);
                    assert!(
                        error <= tolerance,
                        "{name} is off by {error} on {program:?}:\n{}",
                        plan.graph()
                    );
                }
            }
        }
    }
    assert!(changes[1..].iter().all(|&count| count >= 30), "{changes:?}");
    assert!(with_branches >= 100 || overdub::threads() == 1, "{with_branches}");
    Ok(())
}
