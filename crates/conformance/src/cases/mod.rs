//! Every op, as a function of some inputs.

use overdub_core::adapt::Leaf;
use overdub_core::op::{
    self, AdaGradStep, AdamStep, BatchMoments, BatchNorm, BatchNormInputGrad,
    BatchNormParameterGrad, CellKind, Epilogue, MatMul, Math, Normalize, Op, RecurrentSteps,
    RequireFinite, SgdStep, SparseAdamStep,
};
use overdub_core::ops::{self, Conv, Outside, Padding, Pool, Resize};
use overdub_core::random::Generator;
use overdub_core::{Adapt, DType, Keep, Result, State, Tensor, vmap};
use overdub_graph::{capture_varying, cond, scan};

use crate::inputs::Input::{self, Any, Column, Indices, Positive, Row, Ties};

type Function = fn(&[Tensor]) -> Result<Tensor>;

pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) dtypes: &'static [DType],
    pub(crate) inputs: &'static [Input],
    pub(crate) function: Function,
}

const ALL: &[DType] = &[
    DType::Bool,
    DType::U8,
    DType::I8,
    DType::I32,
    DType::I64,
    DType::F16,
    DType::BF16,
    DType::F64,
    DType::F32,
];
const NUMBERS: &[DType] = ALL.split_at(1).1;
const FLOATS: &[DType] = ALL.split_at(5).1;
const HALVES: &[DType] = FLOATS.split_at(2).0;
/// The types that training uses.
const MIXED: &[DType] = &[DType::BF16, DType::F32];
const WIDE: &[DType] = ALL.split_at(7).1;
/// For cases that only add a shape to an op which another case covers in every type.
const F32: &[DType] = &[DType::F32];

macro_rules! cases {
    ($($name:literal: $dtypes:ident, $inputs:expr, $function:expr;)*) => {
        &[$(Case { name: $name, dtypes: $dtypes, inputs: &$inputs, function: $function },)*]
    };
}

mod attention;
mod everyday;
mod fused;
mod inference;
mod linalg;
mod signals;

pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    [ELEMENTS, SPECIAL, ARRAYS, PRODUCTS, LAYERS, fused::CASES, attention::CASES, inference::CASES]
        .into_iter()
        .chain([linalg::CASES])
        .flatten()
        .chain(everyday::CASES)
        .chain(signals::CASES)
}

/// Flattens several results and concatenates them into one tensor.
fn joined(parts: impl IntoIterator<Item = Result<Tensor>>) -> Result<Tensor> {
    ops::concat(parts.into_iter().map(|part| part?.flatten(0)).collect::<Result<Vec<_>>>()?, 0)
}

fn applied(op: &dyn Op, x: &[Tensor]) -> Result<Tensor> {
    joined(op::apply(op, &Vec::from_iter(x))?.iter().cloned().map(Ok))
}

/// Runs an optimiser's step three times: with no condition, with a true one and with a false one.
fn stepped(op: &dyn Op, x: &[Tensor]) -> Result<Tensor> {
    let given = |holds: bool| {
        let condition = Tensor::from_vec(vec![holds], [])?.to(x[0].device())?;
        applied(op, &[x, &[condition]].concat())
    };
    joined([applied(op, x), given(true), given(false)])
}

/// Each step's hidden state. The weight has no gradient, since that would decompose the op.
fn steps(kind: CellKind, x: &[Tensor]) -> Result<Tensor> {
    let inputs = [&x[0].stop_gradient()?, &x[1], &x[2], &x[3]];
    Ok(op::apply(&RecurrentSteps::new(kind, false), &inputs)?[0].clone())
}

fn promoting() -> MatMul {
    let mut op = MatMul::PLAIN;
    op.promotes = true;
    op
}

/// Runs the function through the graph compiler, with its ops fused and the first axis of its first
/// input left dynamic.
fn compiled(x: &[Tensor], function: Function) -> Result<Tensor> {
    let x = x.to_vec();
    let rows = |leaf: Leaf<'_>, axis| (leaf.path() == "0" && axis == 0).then(|| "rows".to_owned());
    Ok(capture_varying(&x, rows, |x| function(x))?.optimized()?.plan().run(&x)?.swap_remove(0))
}

fn appended(x: &[Tensor]) -> Result<Tensor> {
    let mut all = x[0].clone();
    all.append(1, &x[1])?;
    all.append(1, &x[0])?;
    Ok(all)
}

/// A running sum of the rows, with dropout on those that start with a positive number.
fn looped(x: &[Tensor]) -> Result<Tensor> {
    let step = |sum: &Tensor, row: &Tensor| {
        let row = cond(&row.at(0, 0)?.gt(0)?, || ops::dropout(row, 0.5), || Ok(row.clone()))?;
        Ok(((sum + row)?, sum.clone()))
    };
    Ok(scan(&x[0].at(0, 0)?, &x[0], step)?.1)
}

fn arithmetic(x: &[Tensor]) -> Result<Tensor> {
    joined([&x[0] + &x[1], &x[0] - &x[1], &x[0] * &x[1], x[0].maximum(&x[1]), x[0].minimum(&x[1])])
}

fn comparisons(x: &[Tensor]) -> Result<Tensor> {
    joined([Tensor::eq, Tensor::ne, Tensor::lt, Tensor::le].map(|compare| compare(&x[0], &x[1])))
}

fn signs(x: &[Tensor]) -> Result<Tensor> {
    joined([-&x[0], x[0].abs(), x[0].sign(), x[0].relu()])
}

/// Applies each `Math` function whose least valid input satisfies `has_least`, and joins the
/// results.
fn each_function(x: &[Tensor], has_least: fn(f64) -> bool) -> Result<Tensor> {
    let chosen = Math::ALL.iter().filter(|function| has_least(function.properties().least_input));
    joined(chosen.map(|function| applied(function, x)))
}

fn functions(x: &[Tensor]) -> Result<Tensor> {
    each_function(x, f64::is_infinite)
}

fn roots(x: &[Tensor]) -> Result<Tensor> {
    each_function(x, f64::is_finite)
}

fn casts(x: &[Tensor]) -> Result<Tensor> {
    let others = ALL.iter().filter(|&&dtype| dtype != DType::F64);
    joined(others.map(|&dtype| x[0].cast(dtype)?.cast(x[0].dtype())))
}

fn extremes(x: &[Tensor]) -> Result<Tensor> {
    joined([x[0].max(0), x[0].min(-1), x[0].max(..)?.unsqueeze(0)])
}

fn places(x: &[Tensor]) -> Result<Tensor> {
    joined([x[0].argmax(0), x[0].argmin(-1), x[0].argsort(-1, false), x[0].argsort(0, true)])
}

fn conv(x: &[Tensor], options: Conv) -> Result<Tensor> {
    ops::conv_with_bias(&x[0], &x[1], x.get(2), &options)
}

fn pools(x: &[Tensor], options: Pool) -> Result<Tensor> {
    joined([
        ops::max_pool(&x[0], &options),
        ops::avg_pool(&x[0], &options),
        ops::avg_pool(&x[0], &options.count_padding(false)),
    ])
}

fn with_relu(mut normalize: Normalize) -> Normalize {
    normalize.epilogue = Epilogue::RELU;
    normalize
}

#[rustfmt::skip]
const ELEMENTS: &[Case] = cases! {
    "arithmetic": NUMBERS, [Any(&[3, 1, 101]), Any(&[5, 1])], arithmetic;
    "arithmetic on ties": F32, [Ties(&[40]), Ties(&[40])], arithmetic;
    "comparisons": ALL, [Ties(&[7, 9]), Ties(&[9])], comparisons;
    "signs": NUMBERS, [Any(&[7, 9])], signs;
    "div": FLOATS, [Any(&[7, 9]), Positive(&[7, 1])], |x| &x[0] / &x[1];
    "pow": FLOATS, [Positive(&[7, 9]), Any(&[9])], |x| x[0].pow(&x[1]);
    "quotient and fmod": NUMBERS, [Any(&[7, 9]), Positive(&[9])], |x| joined([x[0].quotient(&x[1]), x[0].fmod(&x[1])]);
    "functions": FLOATS, [Any(&[300])], functions;
    "logarithms and roots": FLOATS, [Positive(&[300])], roots;
    "select": ALL, [Any(&[7, 9]), Any(&[9])], |x| x[0].gt(&x[1])?.select(&x[0], &x[1]);
    "casts": ALL, [Any(&[7, 9])], casts;
    "wide integers": F32, [Indices(&[50], 1 << 62), Indices(&[50], 1 << 31)], |x| joined([&x[0] * &x[1], x[0].quotient(&x[1]), x[0].cast(DType::I32)?.cast(DType::I64)]);
    "full": ALL, [Any(&[2, 3])], |x| x[0].full_like(1);
    "vmap of an op without a batching rule": F32, [Any(&[3, 5])], |x| vmap(&x[0], |x| ops::dropout(x, 0.5));
    "vmap of convolutions with their own weights": F32, [Any(&[3, 2, 2, 5, 4]), Any(&[3, 4, 2, 3, 3])], |x| vmap(&x.to_vec(), |x| ops::conv(&x[0], &x[1], &Conv::new().padding(1)));
    "state": F32, [Any(&[3])], |x| { let state = State::new(x[0].full_like(0)?); state.set(&x[0])?; state.get() * &x[0] };
    "smooth activations": FLOATS, [Any(&[300])], |x| joined([Tensor::sigmoid, Tensor::silu, Tensor::gelu, Tensor::gelu_tanh].map(|activation| activation(&x[0])));
    "piecewise activations": WIDE, [Ties(&[300])], |x| { let x = (&x[0] * 1.5)?; joined([x.leaky_relu(0.1), x.hard_tanh(-1.5, 2.0), x.relu6(), x.hard_sigmoid(), x.hard_swish()]) };
    "exponential activations": F32, [Any(&[99])], |x| joined([x[0].log_sigmoid(), x[0].softplus(), x[0].mish(), x[0].elu(0.7), x[0].celu(0.7), x[0].selu()]);
    "other activations": F32, [Any(&[99])], |x| joined([x[0].softsign(), x[0].lisht(), x[0].threshold_relu(0.5), x[0].hard_shrink(0.5), x[0].soft_shrink(0.5), x[0].tanh_shrink()]);
    "a fused chain": WIDE, [Any(&[7, 9]), Any(&[9])], |x| compiled(x, |x| x[0].lt(&x[1])?.select(&(&x[0] * &x[1])?.silu()?, x[0].exp()? + 1));
    "dropout": FLOATS, [Any(&[7, 41])], |x| ops::dropout(&x[0], 0.3);
    "a forked generator": F32, [Any(&[41])], |x| Generator::fork(1)?.scope(|| ops::dropout(&x[0], 0.3));
    "adam's step": WIDE, [Any(&[7, 9]), Any(&[7, 9]), Positive(&[7, 9]), Any(&[7, 9]), Positive(&[])], |x| stepped(&AdamStep::new([0.9, 0.999], 1e-8, 0.1), &[x, &[Tensor::full([], 3, DType::I32)?.to(x[0].device())?]].concat());
    "an optimiser's check": F32, [Any(&[2])], |x| op::apply(&RequireFinite::new(["a".into(), "b".into()]), &[&x[0]])?.one();
    "a masked logarithm": FLOATS, [Ties(&[40])], |x| x[0].gt(0)?.select(&x[0].log()?, &x[0]);
    "a step of descent": WIDE, [Any(&[7, 9]), Any(&[7, 9]), Positive(&[])], |x| stepped(&SgdStep::new(0.0, false), x);
    "adagrad's step": WIDE, [Any(&[7, 9]), Positive(&[7, 9]), Any(&[7, 9]), Positive(&[])], |x| stepped(&AdaGradStep::new(1e-10), x);
    "sparse adam's step": WIDE, [Any(&[7, 9]), Any(&[7, 9]), Positive(&[7, 9]), Any(&[7, 9]), Positive(&[])], |x| stepped(&SparseAdamStep(AdamStep::new([0.9, 0.999], 1e-8, 0.1)), &[x, &[Tensor::full([], 3, DType::I32)?.to(x[0].device())?]].concat());
    "a step with momentum": WIDE, [Any(&[7, 9]), Any(&[7, 9]), Any(&[7, 9]), Positive(&[])], |x| joined([false, true].map(|nesterov| stepped(&SgdStep::new(0.9, nesterov), x)));
};

#[rustfmt::skip]
const SPECIAL: &[Case] = cases! {
    "special arithmetic": WIDE, [Row, Column], arithmetic;
    "special comparisons": WIDE, [Row, Column], comparisons;
    "special signs": WIDE, [Row], signs;
    "special quotients": WIDE, [Row, Column], |x| joined([&x[0] / &x[1], x[0].fmod(&x[1])]);
    "special powers": WIDE, [Row, Column], |x| x[0].pow(&x[1]);
    "special functions": WIDE, [Row], functions;
    "special roots": WIDE, [Row], roots;
    "special casts": FLOATS, [Row, Column], |x| casts(&[(&x[0] * &x[1])?]);
    "special extremes": F32, [Row, Column], |x| extremes(&[(&x[0] * &x[1])?.slice(0, ..16)?.slice(1, ..16)?]);
    "special places": F32, [Row, Column], |x| places(&[(&x[0] * &x[1])?.slice(0, ..16)?.slice(1, ..16)?]);
    "special softmax": F32, [Row, Column], |x| { let pairs = ops::stack([x[0].broadcast_to([17, 17])?, x[1].broadcast_to([17, 17])?], 2)?; joined([pairs.softmax(2), pairs.log_softmax(2), pairs.logsumexp(2)]) };
    "special pooling": F32, [Row, Column], |x| ops::max_pool(&(&x[0] * &x[1])?.reshape([1, 1, 17, 17])?, &Pool::new(2).padding(1));
};

#[rustfmt::skip]
const ARRAYS: &[Case] = cases! {
    "views": ALL, [Any(&[4, 5, 6])], |x| x[0].permute([2, 0, 1])?.slice_by(0, 1.., 2)?.reshape([12, 1, 5])?.broadcast_to([12, 2, 5]);
    "stop_gradient": F32, [Any(&[5])], |x| &x[0] * x[0].stop_gradient();
    "concat and split": ALL, [Any(&[3, 5]), Any(&[3, 0]), Any(&[3, 2])], |x| ops::concat(ops::concat(x, 1)?.split(1, [3, 4])?.iter().rev(), 1);
    "sums": NUMBERS, [Any(&[3, 37, 5])], |x| joined([x[0].sum(1), x[0].sum([0, 2]), x[0].sum(Keep(-1))]);
    "long sums": F32, [Any(&[3, 70_001])], |x| joined([x[0].sum(1), x[0].sum(0), x[0].reshape([70_001, 3])?.sum(0)]);
    "norms and logsumexp": F32, [Any(&[7, 5])], |x| joined([x[0].norm(1), x[0].logsumexp(0)]);
    "products": WIDE, [Ties(&[7, 5])], |x| x[0].prod(1);
    "extremes": ALL, [Ties(&[19, 7])], extremes;
    "places": ALL, [Ties(&[19, 7])], places;
    "long extremes": F32, [Ties(&[2, 70_001])], |x| joined([x[0].max(1), x[0].argmax(1)?.cast(DType::F32), x[0].argmin(1)?.cast(DType::F32)]);
    "a long sort": F32, [Ties(&[5000])], |x| x[0].argsort(0, true);
    "cumsum": F32, [Any(&[3, 9])], |x| x[0].cumsum(1);
    "append": ALL, [Any(&[2, 3, 4]), Any(&[2, 1, 4])], appended;
    "a mask's elements": F32, [Any(&[7, 9])], |x| x[0].masked(&x[0].gt(0)?);
    "sizes as values": F32, [Any(&[7, 9])], |x| compiled(x, |x| x[0].flip(0)? / x[0].dim(0)?);
    "a loop with a branch": F32, [Any(&[5, 9])], |x| compiled(x, looped);
    "gather": ALL, [Any(&[4, 5, 6]), Indices(&[4, 9, 6], 5)], |x| x[0].gather(1, &x[1]);
    "scatter": NUMBERS, [Any(&[4, 9, 6]), Indices(&[4, 9, 6], 5)], |x| x[0].scatter(1, &x[1], 5);
    "a long scatter": WIDE, [Any(&[20_000]), Indices(&[20_000], 50)], |x| x[0].scatter(0, &x[1], 50);
    "index_select": F32, [Any(&[11, 6]), Indices(&[3, 4], 11)], |x| x[0].index_select(0, &x[1]);
    "padding": F32, [Any(&[2, 4, 5])], |x| joined([Padding::Constant(2.0), Padding::Reflect].map(|padding| ops::pad(&x[0], [[1, 2], [3, 0]], padding)));
    "empty tensors": F32, [Any(&[0, 3]), Any(&[3, 4])], |x| joined([x[0].exp(), x[0].sum(0), x[0].matmul(&x[1]), x[0].transpose(0, 1)?.matmul(&x[0]), x[0].softmax(1), x[0].argmax(1)?.cast(DType::F32)]);
};

#[rustfmt::skip]
const PRODUCTS: &[Case] = cases! {
    "matmul": FLOATS, [Any(&[13, 19]), Any(&[19, 11])], |x| x[0].matmul(&x[1]);
    "a large matmul": F32, [Any(&[131, 70]), Any(&[70, 133])], |x| x[0].matmul(&x[1]);
    "a deep matmul": F32, [Any(&[9, 5000]), Any(&[5000, 7])], |x| x[0].matmul(&x[1]);
    "a batched matmul": F32, [Any(&[2, 3, 9, 17]), Any(&[3, 17, 8])], |x| x[0].matmul(&x[1]);
    "a thin matmul": FLOATS, [Any(&[3, 700]), Any(&[700])], |x| x[0].matmul(&x[1]);
    "linear": F32, [Any(&[9, 600]), Any(&[12, 600]), Any(&[12])], |x| ops::linear(&x[0], &x[1], Some(&x[2]));
    "a fused matmul": F32, [Any(&[9, 14]), Any(&[12, 14]), Any(&[12]), Any(&[9, 12])], |x| compiled(x, |x| (ops::linear(&x[0], &x[1], Some(&x[2])) + &x[3])?.gelu());
    "conv": FLOATS, [Any(&[2, 7, 9, 8]), Any(&[10, 7, 3, 3]), Any(&[10])], |x| conv(x, Conv::new().padding(1));
    "a strided conv": F32, [Any(&[2, 6, 10, 9]), Any(&[8, 6, 3, 2])], |x| conv(x, Conv::new().stride([2, 3]).uneven_padding([1, 0], [0, 2]));
    "a dilated conv": F32, [Any(&[2, 4, 23]), Any(&[6, 2, 4])], |x| conv(x, Conv::new().stride(4).dilation(2).padding(5).groups(2).flip(true));
    "a pointwise conv": F32, [Any(&[3, 20, 5, 5]), Any(&[18, 10, 1, 1])], |x| conv(x, Conv::new().groups(2));
    "a depthwise conv": F32, [Any(&[4, 5, 30, 30]), Any(&[5, 1, 3, 3]), Any(&[5])], |x| conv(x, Conv::new().groups(5).stride(2).padding(1));
    "a conv in three axes": F32, [Any(&[1, 2, 4, 5, 6]), Any(&[3, 2, 2, 3, 2])], |x| conv(x, Conv::new().padding([0, 1, 1]));
    "a conv of no images": F32, [Any(&[0, 2, 5]), Any(&[3, 2, 2])], |x| conv(x, Conv::new());
    "conv_transpose": F32, [Any(&[2, 3, 5]), Any(&[3, 4, 3])], |x| ops::conv_transpose(&x[0], &x[1], &Conv::new().stride(2), 1);
    "a fused conv": F32, [Any(&[2, 7, 6, 6]), Any(&[7, 7, 3, 3]), Any(&[7])], |x| compiled(x, |x| (conv(x, Conv::new().padding(1)) + &x[0])?.relu());
};

#[rustfmt::skip]
const LAYERS: &[Case] = cases! {
    "pooling": FLOATS, [Ties(&[2, 3, 8, 9])], |x| pools(x, Pool::new(3).stride(2).padding(1));
    "uneven pooling": F32, [Any(&[2, 3, 11])], |x| pools(x, Pool::new([3]).stride(3).dilation(2).uneven_padding(1, 0).ceil_mode(true));
    "pooling in three axes": F32, [Any(&[1, 2, 4, 5, 6])], |x| pools(x, Pool::new([2, 1, 3]));
    "batch_norm": FLOATS, [Any(&[4, 3, 5, 6]), Any(&[3]), Any(&[3])], |x| applied(&BatchNorm::new(Normalize::new(1e-5)), x);
    "batch_norm with relu": F32, [Any(&[40, 3]), Any(&[3]), Any(&[3])], |x| applied(&BatchNorm::new(with_relu(Normalize::new(1e-5))), x);
    "batch_moments": FLOATS, [Any(&[4, 3, 5, 6])], |x| applied(&BatchMoments, x);
    "batch_norm_parameter_grad": F32, [Any(&[4, 3, 5]), Any(&[3]), Positive(&[3]), Any(&[3]), Any(&[3]), Any(&[4, 3, 5])], |x| applied(&BatchNormParameterGrad(with_relu(Normalize::new(1e-5))), x);
    "batch_norm_input_grad": F32, [Any(&[4, 3, 5]), Any(&[3]), Positive(&[3]), Any(&[3]), Any(&[3]), Any(&[4, 3, 5]), Any(&[3]), Any(&[3])], |x| applied(&BatchNormInputGrad(with_relu(Normalize::new(1e-5))), x);
    "normalize": F32, [Any(&[4, 3, 5]), Any(&[3]), Positive(&[3]), Any(&[3]), Any(&[3])], |x| applied(&with_relu(Normalize::new(1e-5)), x);
    "layer_norm": FLOATS, [Any(&[3, 4, 37]), Any(&[37]), Any(&[37])], |x| ops::layer_norm(&x[0], &x[1], Some(&x[2]), 1e-5);
    "rms_norm": F32, [Any(&[37]), Any(&[37])], |x| ops::rms_norm(&x[0], &x[1], 1e-5);
    "softmax": FLOATS, [Any(&[5, 37, 3])], |x| joined([x[0].softmax(1), x[0].log_softmax(1)]);
    "cross_entropy": WIDE, [Any(&[9, 5]), Indices(&[9], 5)], |x| ops::cross_entropy(&x[0], &x[1]);
    "matmul that promotes": FLOATS, [Any(&[2, 5, 37]), Any(&[2, 37, 3])], |x| applied(&promoting(), x);
    "lstm": F32, [Any(&[12, 3]), Any(&[2, 3]), Any(&[2, 3]), Any(&[4, 2, 12])], |x| steps(CellKind::Lstm, x);
    "gru": F32, [Any(&[9, 3]), Any(&[2, 3]), Any(&[2, 3]), Any(&[4, 2, 12])], |x| steps(CellKind::Gru, x);
    "rnn": F32, [Any(&[3, 3]), Any(&[2, 3]), Any(&[2, 3]), Any(&[4, 2, 3])], |x| steps(CellKind::Tanh, x);
    "resize": F32, [Any(&[1, 2, 4, 5])], |x| joined([ops::resize(&x[0], [8, 10], Resize::nearest()), ops::resize(&x[0], [7, 3], Resize::linear())]);
    "grid_sample": F32, [Any(&[1, 2, 4, 5]), Any(&[1, 3, 3, 2])], |x| ops::grid_sample(&x[0], &x[1], Resize::linear(), Outside::Zeros);
};
