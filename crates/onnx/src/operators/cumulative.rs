//! Running products and log-sum-exps along an axis.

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
            factors.cumprod(axis)?.cast(x[0].dtype())?.flip(flipped)
        })
    })
    .settings_from(1),
    op("LogCumSumExp", 29, 1..=1, |node| {
        let axis = node.int("axis").unwrap_or(0);
        one(move |x| x[0].logcumsumexp(call::axis(axis, x[0].rank())?))
    }),
];
