//! Helpers for matching the ops that produced a value.

use overdub_core::DType;
use overdub_core::context::without_contexts;
use overdub_core::op::{Binary, Cast, Full, Math, View};

use crate::{Node, Value};

/// Returns the value as a number, if it is a known float with a single element.
pub(crate) fn number(value: Value<'_>) -> Option<f64> {
    let dtype = Some(value.spec().dtype()).filter(|_| value.count().is(1))?;
    match (value.made_by::<Full, 0>().map(|(full, [])| full.value.to_f64()), dtype) {
        (Some(number), DType::F32) => Some((number as f32).into()),
        (Some(number), DType::F64) => Some(number),
        (_, DType::F32) => value.constant()?.item::<f32>().ok().map(f64::from),
        (_, DType::F64) => value.constant()?.item().ok(),
        _ if dtype.is_half() => without_contexts(|| {
            value.constant()?.promoted().ok()?.item::<f32>().ok().map(f64::from)
        }),
        _ => None,
    }
}

/// Whether two numbers differ by no more than a few roundings in the type of `value`.
pub(super) fn is_near(found: f64, wanted: f64, value: Value<'_>) -> bool {
    let tolerance = match value.spec().dtype() {
        DType::F64 => 4.0 * f64::EPSILON,
        DType::F16 => 1.0 / 1024.0,
        DType::BF16 => 1.0 / 128.0,
        _ => 4.0 * f64::from(f32::EPSILON),
    };
    (found - wanted).abs() <= tolerance * wanted.abs()
}

/// Returns whether the value is read exactly once, and isn't a result of the graph.
pub(super) fn is_private(value: Value<'_>) -> bool {
    value.readers().len() == 1 && !value.is_result()
}

pub(super) fn math(value: Value<'_>, function: Math) -> Option<Value<'_>> {
    value.made_by().filter(|&(op, _): &(&Math, _)| *op == function).map(|(_, [x])| x)
}

/// Returns `x` if `value` is `x` with its last two axes transposed.
pub(super) fn transposed(value: Value<'_>) -> Option<Value<'_>> {
    let (View::Permute { axes, .. }, [x]) = value.made_by()? else { return None };
    let (leading, &[row, column]) = axes.split_last_chunk()?;
    (leading.is_sorted() && [column, row] == [leading.len(), leading.len() + 1]).then_some(x)
}

pub(super) fn binary(value: Value<'_>, function: Binary) -> Option<[Value<'_>; 2]> {
    value.made_by().filter(|&(op, _): &(&Binary, _)| *op == function).map(|(_, operands)| operands)
}

/// Tries `matching` on the operands of a sum or a product, in both orders, and returns the first
/// match. The first argument of `matching` always has the result's shape.
pub(super) fn either<'a, R>(
    value: Value<'a>,
    function: Binary,
    matching: impl Fn(Value<'a>, Value<'a>) -> Option<R>,
) -> Option<R> {
    let [a, b] = binary(value, function)?;
    // The later operand is tried first, because the other is then ready for an op that is fused
    // with it.
    let orders = if a.index() > b.index() { [[a, b], [b, a]] } else { [[b, a], [a, b]] };
    orders
        .into_iter()
        .filter(|[whole, _]| whole.is_shaped_like(value))
        .find_map(|[a, b]| matching(a, b))
}

/// If `value` is some `x` multiplied or divided by a number, returns `x` and the factor.
pub(super) fn scaled(value: Value<'_>) -> Option<(Value<'_>, f64)> {
    either(value, Binary::Mul, |x, factor| Some((x, number(factor)?))).or_else(|| {
        let [x, divisor] = binary(value, Binary::Div).filter(|[x, _]| x.is_shaped_like(value))?;
        Some((x, number(divisor)?.recip()))
    })
}

/// Whether the node runs on a device that generates its kernels, and so can fuse more than the CPU.
pub(super) fn is_generated(node: Node<'_>) -> bool {
    node.outputs().next().is_some_and(|y| y.spec().device().generates_kernels())
}

/// Returns the node's input, if it casts a 16-bit float to `f32`.
pub(super) fn widened(node: Node<'_>) -> Option<Value<'_>> {
    let (cast, [x]) = node.matching::<Cast, 1>()?;
    (cast.dtype == DType::F32 && x.spec().dtype().is_half()).then_some(x)
}
