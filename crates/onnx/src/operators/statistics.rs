//! The rarer reductions, and the normalisations that have no weights.

use overdub_core::ops::{self, Padding};
use overdub_core::{Keep, Result, Tensor, ensure};

use super::call::{self, as_floats};
use super::reduce::reduction;
use super::{Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("ReduceSumSquare", 1, 1..=2, |node| {
        reduction(node, 18, |x, axes| x.promoted()?.square()?.sum(axes))
    })
    .settings_from(1),
    op("ReduceLogSum", 1, 1..=2, |node| {
        reduction(node, 18, |x, axes| as_floats(x, |x| x.promoted()?.sum(axes)?.log()))
    })
    .settings_from(1),
    op("GlobalLpPool", 2, 1..=1, |node| {
        let power = node.count("p").unwrap_or(2);
        one(move |x| {
            let spatial = Vec::from_iter(2..x[0].rank());
            let (scaled, scale) = scaled_to_one(&x[0], &spatial)?;
            (lp_norm(&scaled, &spatial, power)? * scale)?.cast(x[0].dtype())
        })
    }),
    op("LpNormalization", 1, 1..=1, |node| {
        let (axis, power) = (node.int("axis").unwrap_or(-1), node.among("p", &[2, 1]) as usize);
        one(move |x| {
            let axes = [call::axis(axis, x[0].rank())?];
            let (scaled, _) = scaled_to_one(&x[0], &axes)?;
            let norm = lp_norm(&scaled, &axes, power)?;
            (scaled / norm.ne(0)?.select(&norm, 1))?.cast(x[0].dtype())
        })
    }),
    op("MeanVarianceNormalization", 9, 1..=1, mean_variance_norm),
    op("LRN", 1, 1..=1, local_response_norm),
];

/// Divides `x` by its largest magnitude along `axes`, so that no power of it overflows. Returns the
/// quotient and the divisor.
fn scaled_to_one(x: &Tensor, axes: &[usize]) -> Result<(Tensor, Tensor)> {
    let x = x.promoted()?;
    let magnitudes = x.stop_gradient()?.abs()?;
    let largest =
        if x.is_empty() { magnitudes.sum(Keep(axes)) } else { magnitudes.max(Keep(axes)) }?;
    let scale = largest.is_finite()?.minimum(largest.ne(0))?.select(&largest, 1)?;
    Ok(((x / &scale)?, scale))
}

fn lp_norm(x: &Tensor, axes: &[usize], power: usize) -> Result<Tensor> {
    match power {
        1 => x.abs()?.sum(Keep(axes)),
        2 => x.norm(Keep(axes)),
        _ => x.abs()?.pow(power as f64)?.sum(Keep(axes))?.pow((power as f64).recip()),
    }
}

fn mean_variance_norm(node: &mut Setup<'_>) -> Kernel {
    let axes = node.ints("axes").unwrap_or(vec![0, 2, 3]);
    let epsilon = node.float_or("epsilon", 1e-9);
    one(move |x| {
        let (input, rank) = (x[0].promoted()?, x[0].rank());
        let axes = call::listed_axes((!axes.is_empty()).then(|| axes.clone()), rank, rank)?;
        let centred = (&input - input.mean(Keep(&axes[..])))?;
        let deviation = centred.square()?.mean(Keep(axes))?.sqrt()?;
        (centred / (deviation + epsilon))?.cast(x[0].dtype())
    })
}

/// Divides each element by a power of the sum of squares over its neighbouring channels.
fn local_response_norm(node: &mut Setup<'_>) -> Kernel {
    let size = node.required("size", Setup::count);
    let [alpha, beta, bias] = [("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)]
        .map(|(name, default)| node.float_or(name, default));
    one(move |x| {
        ensure!(x[0].rank() >= 2, Invalid, "it takes [batch, channels, …]");
        let (input, channels) = (x[0].promoted()?, x[0].size(1)?);
        // Reaching beyond all the channels would add nothing to the sum.
        let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(channels));
        let squares = input.square()?.transpose(1, -1)?;
        let squares = ops::pad(&squares, [[before, after]], Padding::Constant(0.0))?;
        let mut sums = squares.slice(-1, ..channels)?;
        for start in 1..=before + after {
            sums = (sums + squares.slice(-1, start..start + channels))?;
        }
        let base = ((sums.transpose(1, -1)? * (alpha / size as f64))? + bias)?;
        (input / base.pow(beta))?.cast(x[0].dtype())
    })
}
