//! Operators that combine elements along axes: reductions, products and softmax.

use overdub_core::{Adapt, DType, Keep, Result, Scalar, Size, Tensor, ensure, ops};

use super::call::{self, as_floats};
use super::{Kernel, MANY, Operator, Setup, one, op};

type Axes<'a> = Keep<&'a [usize]>;

pub(super) const OPERATORS: &[Operator] = &[
    op("ReduceSum", 1, 1..=2, |node| reduction(node, 13, |x, axes| x.sum(axes))).settings_from(1),
    op("ReduceProd", 1, 1..=2, |node| reduction(node, 18, |x, axes| x.prod(axes))).settings_from(1),
    op("ReduceMean", 1, 1..=2, |node| reduction(node, 18, mean)).settings_from(1),
    op("ReduceMax", 1, 1..=2, |node| reduction(node, 18, |x, axes| extreme(x, axes, true)))
        .settings_from(1),
    op("ReduceMin", 1, 1..=2, |node| reduction(node, 18, |x, axes| extreme(x, axes, false)))
        .settings_from(1),
    op("ReduceL1", 1, 1..=2, |node| reduction(node, 18, |x, axes| x.abs()?.sum(axes)))
        .settings_from(1),
    op("ReduceL2", 1, 1..=2, |node| reduction(node, 18, |x, axes| as_floats(x, |x| x.norm(axes))))
        .settings_from(1),
    op("ReduceLogSumExp", 1, 1..=2, |node| {
        reduction(node, 18, |x, axes| as_floats(x, |x| x.logsumexp(axes)))
    })
    .settings_from(1),
    op("ArgMax", 1, 1..=1, |node| locate(node, |x, axis| x.argmax(axis))),
    op("ArgMin", 1, 1..=1, |node| locate(node, |x, axis| x.argmin(axis))),
    op("Softmax", 1, 1..=1, |node| softmax(node, |x, axis| x.softmax(axis))),
    op("LogSoftmax", 1, 1..=1, |node| softmax(node, |x, axis| x.log_softmax(axis))),
    op("CumSum", 11, 2..=2, cumsum).settings_from(1),
    op("MatMul", 1, 2..=2, |_| one(|x| matmul(&x[0], &x[1]))),
    op("Gemm", 7, 2..=3, gemm),
    op("Einsum", 12, 1..=MANY, einsum),
];

/// The axes are an attribute before the opset `moved`, and an input from then on.
pub(super) fn reduction(
    node: &mut Setup<'_>,
    moved: i64,
    reduce: fn(&Tensor, Axes<'_>) -> Result<Tensor>,
) -> Kernel {
    let fixed = node.ints_before(moved, "axes");
    let (keeps, none_is_none) =
        (node.flag("keepdims", true), node.flag("noop_with_empty_axes", false));
    one(move |x| {
        let (mut axes, shape) =
            (call::axes(&x.list_or(1, &fixed)?.unwrap_or_default(), x[0].rank())?, x[0].dims());
        if axes.is_empty() && !none_is_none {
            axes.extend(0..shape.len());
        }
        let y = reduce(&x[0], Keep(&axes))?.cast(x[0].dtype())?;
        let left = (0..shape.len()).filter(|axis| keeps || !axes.contains(axis));
        y.reshape(Vec::from_iter(left.map(|axis| y.dims()[axis])))
    })
}

fn mean(x: &Tensor, axes: Axes<'_>) -> Result<Tensor> {
    if x.dtype().is_float() {
        return x.mean(axes);
    }
    let count = axes.0.iter().map(|&axis| x.dims()[axis]).product::<Size>();
    x.sum(axes)?.quotient(count)
}

/// Reduces to the maximum or the minimum. The maximum of no elements is the type's lowest value,
/// and their minimum is its highest.
fn extreme(x: &Tensor, axes: Axes<'_>, is_max: bool) -> Result<Tensor> {
    if axes.0.iter().all(|&axis| x.dims()[axis] != 0) {
        return if is_max { x.max(axes) } else { x.min(axes) };
    }
    let bounds: [Scalar; 2] = match x.dtype() {
        DType::I64 => [i64::MAX, i64::MIN].map(Scalar::from),
        DType::I32 => [i32::MAX, i32::MIN].map(Scalar::from),
        DType::I8 => [i8::MAX, i8::MIN].map(Scalar::from),
        DType::U8 => [u8::MAX, 0].map(Scalar::from),
        DType::Bool => [true, false].map(Scalar::from),
        _ => [f64::INFINITY, f64::NEG_INFINITY].map(Scalar::from),
    };
    x.sum(axes)?.cast(x.dtype())?.full_like(bounds[usize::from(is_max)])
}

fn locate(node: &mut Setup<'_>, find: fn(&Tensor, usize) -> Result<Tensor>) -> Kernel {
    let axis = node.int("axis").unwrap_or(0);
    let (keeps, takes_last) = (node.flag("keepdims", true), node.flag("select_last_index", false));
    one(move |x| {
        let axis = call::axis(axis, x[0].rank())?;
        let found = match takes_last {
            true => ((-find(&x[0].flip(axis)?, axis)?)? + (x[0].dims()[axis] - 1))?,
            false => find(&x[0], axis)?,
        };
        if keeps { found.unsqueeze(axis) } else { Ok(found) }
    })
}

/// Before opset 13, softmax runs over all the axes from `axis` on.
fn softmax(node: &mut Setup<'_>, function: fn(&Tensor, usize) -> Result<Tensor>) -> Kernel {
    let flattens = node.opset < 13;
    let axis = node.int("axis").unwrap_or(if flattens { 1 } else { -1 });
    one(move |x| {
        let axis = call::axis(axis, x[0].rank())?;
        function(&if flattens { x[0].flatten(axis)? } else { x[0].clone() }, axis)?
            .reshape(x[0].dims())
    })
}

fn cumsum(node: &mut Setup<'_>) -> Kernel {
    let (excludes, reverses) = (node.flag("exclusive", false), node.flag("reverse", false));
    one(move |x| {
        let axis = call::axis(x.scalar(1)?.unwrap_or(0), x[0].rank())?;
        let flipped = if reverses { vec![axis] } else { Vec::new() };
        let mut terms = x[0].flip(&flipped[..])?;
        if excludes && !terms.is_empty() {
            terms = terms.roll(axis, 1)?.with_slice(axis, ..1, 0)?;
        }
        terms.cumsum(axis)?.cast(x[0].dtype())?.flip(flipped)
    })
}

fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    match (a.rank(), b.rank()) {
        _ if a.dtype().is_float() => a.matmul(b),
        (_, 1) => matmul(a, &b.unsqueeze(1)?)?.squeeze(-1),
        (1, _) => matmul(&a.unsqueeze(0)?, b)?.squeeze(-2),
        _ => {
            let (left, right) = (a.size(-1)?, b.size(-2)?);
            ensure!(left == right, Invalid, "the inner sizes {left} and {right} differ");
            (a.unsqueeze(-1) * b.unsqueeze(-3)?)?.sum(-2)?.cast(a.dtype())
        }
    }
}

fn gemm(node: &mut Setup<'_>) -> Kernel {
    let [alpha, beta] = ["alpha", "beta"].map(|name| node.float_or(name, 1.0));
    let transposes = ["transA", "transB"].map(|name| node.flag(name, false));
    one(move |x| {
        ensure!(x[1].rank() == 2, Invalid, "the second factor must be a matrix");
        let [a, b] = [0, 1].map(|input| match transposes[input] && x[input].rank() > 1 {
            true => x[input].transpose(-1, -2),
            false => Ok(x[input].clone()),
        });
        let times =
            |x: &Tensor, factor: f64| if factor == 1.0 { Ok(x.clone()) } else { x * factor };
        let y = times(&matmul(&a?, &b?)?, alpha)?;
        let Some(term) = x.get(2).filter(|_| beta != 0.0) else { return Ok(y) };
        (&y + times(term, beta))?.reshape(y.dims())
    })
}

fn einsum(node: &mut Setup<'_>) -> Kernel {
    let equation = node.required("equation", Setup::text);
    one(move |x| {
        let operands = Vec::from_iter(x.all().cloned());
        if x[0].dtype().is_float() {
            return ops::einsum(&equation, operands);
        }
        let floats = operands.iter().map(|x| x.cast(DType::F64)).collect::<Result<Vec<_>>>()?;
        let sizes = ops::einsum(&equation, floats.adapt(|leaf| leaf.tensor().abs())?)?;
        let is_exact = sizes.is_empty() || sizes.max(..)?.item::<f64>()? < 2f64.powi(53);
        ensure!(is_exact, Unsupported, "sums of integers are only supported below 2⁵³");
        ops::einsum(&equation, floats)?.cast(DType::I64)?.cast(x[0].dtype())
    })
}
