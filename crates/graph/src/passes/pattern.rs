//! Small questions about how a value was made.

use overdub_core::DType;
use overdub_core::op::{Binary, Full, Math, View};

use crate::Value;

/// Its one number, if it is a float of 32 or 64 bits that is known.
pub(crate) fn number(value: Value<'_>) -> Option<f64> {
    let dtype = Some(value.spec().dtype()).filter(|_| value.count().is(1))?;
    match (value.made_by::<Full, 0>().map(|(full, [])| full.value.to_f64()), dtype) {
        (Some(number), DType::F32) => Some((number as f32).into()),
        (Some(number), DType::F64) => Some(number),
        (_, DType::F32) => value.constant()?.item::<f32>().ok().map(f64::from),
        (_, DType::F64) => value.constant()?.item().ok(),
        _ => None,
    }
}

/// Whether two numbers differ by no more than a few roundings in the type of `value`.
pub(super) fn is_near(found: f64, wanted: f64, value: Value<'_>) -> bool {
    let epsilon =
        if value.spec().dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    (found - wanted).abs() <= 4.0 * epsilon * wanted.abs()
}

/// Whether one op reads it, once, and nothing else needs it.
pub(super) fn is_private(value: Value<'_>) -> bool {
    value.readers().len() == 1 && !value.is_result()
}

pub(super) fn math(value: Value<'_>, function: Math) -> Option<Value<'_>> {
    value.made_by().filter(|&(op, _): &(&Math, _)| *op == function).map(|(_, [x])| x)
}

/// What this is the transpose of, over the last two axes.
pub(super) fn transposed(value: Value<'_>) -> Option<Value<'_>> {
    let (View::Permute { axes, .. }, [x]) = value.made_by()? else { return None };
    let (leading, &[row, column]) = axes.split_last_chunk()?;
    (leading.is_sorted() && [column, row] == [leading.len(), leading.len() + 1]).then_some(x)
}

pub(super) fn binary(value: Value<'_>, function: Binary) -> Option<[Value<'_>; 2]> {
    value.made_by().filter(|&(op, _): &(&Binary, _)| *op == function).map(|(_, operands)| operands)
}

/// What `matching` makes of the operands of a sum or a product, in either order. Its first argument
/// has the result's shape.
pub(super) fn either<'a, R>(
    value: Value<'a>,
    function: Binary,
    matching: impl Fn(Value<'a>, Value<'a>) -> Option<R>,
) -> Option<R> {
    let [a, b] = binary(value, function)?;
    // The later one goes first, because an op that is fused with it then waits for nothing.
    let orders = if a.index() > b.index() { [[a, b], [b, a]] } else { [[b, a], [a, b]] };
    orders
        .into_iter()
        .filter(|[whole, _]| whole.is_shaped_like(value))
        .find_map(|[a, b]| matching(a, b))
}

/// The value that this is a multiple of, and the factor, if it was multiplied or divided by a number.
pub(super) fn scaled(value: Value<'_>) -> Option<(Value<'_>, f64)> {
    either(value, Binary::Mul, |x, factor| Some((x, number(factor)?))).or_else(|| {
        let [x, divisor] = binary(value, Binary::Div).filter(|[x, _]| x.is_shaped_like(value))?;
        Some((x, number(divisor)?.recip()))
    })
}
