//! Running products and log-sum-exps along an axis.

use overdub_core::{Result, Tensor, ops};

use super::call;
use super::{Operator, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("CumProd", 26, 2..=2, |node| {
        let (excludes, reverses) = (node.flag("exclusive", false), node.flag("reverse", false));
        one(move |x| {
            let axis = call::axis(x.scalar(1)?.unwrap_or(0), x[0].rank())?;
            let flipped = if reverses { vec![axis] } else { Vec::new() };
            let mut factors = x[0].promoted()?.flip(&flipped[..])?;
            if excludes && !factors.is_empty() {
                factors = factors.roll(axis, 1)?.with_slice(axis, ..1, 1)?;
            }
            prefixes(factors, axis, |a, b| a * b)?.cast(x[0].dtype())?.flip(flipped)
        })
    })
    .settings_from(1),
    op("LogCumSumExp", 29, 1..=1, |node| {
        let axis = node.int("axis").unwrap_or(0);
        one(move |x| {
            let axis = call::axis(axis, x[0].rank())?;
            prefixes(x[0].promoted()?, axis, log_add_exp)?.cast(x[0].dtype())
        })
    }),
];

/// Computes an inclusive prefix scan along `axis`. Each round doubles the number of elements that a
/// result covers.
fn prefixes(
    mut x: Tensor,
    axis: usize,
    combine: fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let len = x.size(axis)?;
    for shift in (0..len.next_power_of_two().ilog2()).map(|round| 1 << round) {
        let combined = combine(&x.slice(axis, ..len - shift)?, &x.slice(axis, shift..)?)?;
        x = ops::concat([x.slice(axis, ..shift)?, combined], axis)?;
    }
    Ok(x)
}

fn log_add_exp(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    // The difference of two equal infinities would be NaN.
    let distance = a.ne(b)?.select(&(a - b)?.abs()?, 0)?;
    a.maximum(b)? + (-distance)?.exp()?.log1p()
}
