//! The rules of ops that add many terms. Their margins hold for any order of adding.

use overdub_core::op::*;
use overdub_core::tuning::{Algorithm, force};
use overdub_core::{Keep, Result, Tensor};

use super::Step;
use super::interval::{Interval, epsilon, size, tiny};

/// The margin, in epsilons, for a convolution computed by a transform. Its error scales with the
/// largest input in a tile, and not with an output's own terms.
const TRANSFORM: f64 = 256.0;

/// Returns the margin, relative to the terms' magnitudes, that covers the rounding of two sums: the
/// one that computes the bound, and the one in a real run.
fn growth(terms: usize, x: &Tensor) -> f64 {
    let share = (terms + 4) as f64 * epsilon(x);
    if share < 1.0 { share / (1.0 - share) } else { f64::INFINITY }
}

impl Step<'_> {
    pub(super) fn sum(&self) -> Result<Option<Interval>> {
        let (op, x) = (self.call.op(), &self.inputs[0].low);
        // A kernel may add the bias at any point of its sum, so that is bounded with the product.
        let biased = op.downcast_ref().filter(|op: &&Fused| *op.epilogue() == Epilogue::BIAS);
        let op = biased.map_or(op, Fused::product);
        let result = if let Some(Reduce { reduction: Reduction::Sum, axes, .. }) = op.downcast_ref()
        {
            self.linear(axes.iter().map(|&axis| x.shape()[axis]).product())
        } else if let Some(Pooling { kind: PoolKind::Average, options, .. }) = op.downcast_ref() {
            self.linear(options.size().for_axes(x.rank() - 2)?.iter().product())
        } else if let Some(&Scatter { axis, .. }) =
            op.downcast_ref().filter(|_| !self.is_bounded[1])
        {
            self.linear(x.shape()[axis])
        } else if let Some(softmax) = op.downcast_ref() {
            self.softmax(softmax)
        } else if matches!(op.downcast_ref(), Some(MatMul { promotes: false, .. })) {
            self.bilinear(x.size(-1)?)
        } else if let Some(convolution) = op.downcast_ref() {
            self.convolution(convolution)
        } else {
            return Ok(None);
        };
        result.map(Some)
    }

    /// Bounds an op that sums its first input's elements with nonnegative weights.
    fn linear(&self, terms: usize) -> Result<Interval> {
        let (x, indices) = (&self.inputs[0], self.inputs.get(1).map(|positions| &positions.low));
        let sizes = self
            .call
            .proceed_with(&Vec::from_iter(
                [&x.magnitude()?.stop_gradient()?].into_iter().chain(indices),
            ))?
            .one()?;
        self.at_ends()?[0].padded(&((sizes * growth(terms, &x.low))? + tiny(&x.low))?)
    }

    /// Returns an input's midpoint and radius. The radius is `None` if the input is a single value.
    fn centred(&self, index: usize) -> Result<(Tensor, Option<Tensor>)> {
        let Interval { low, high } = &self.inputs[index];
        if !self.is_bounded[index] {
            return Ok((low.clone(), None));
        }
        let middle = ((low * 0.5) + (high * 0.5)?)?;
        let radius = (high - &middle)?.maximum(&middle - low)?;
        Ok((middle, Some(radius)))
    }

    /// Bounds a product of two inputs, plus an optional third input as a bias.
    fn bilinear(&self, terms: usize) -> Result<Interval> {
        let all =
            (0..self.inputs.len()).map(|index| self.centred(index)).collect::<Result<Vec<_>>>()?;
        let run = |inputs: Vec<&Tensor>| {
            force(Algorithm::Gemm, || self.call.proceed_with(&inputs)?.one())
        };
        let (middle, share) =
            (run(all.iter().map(|(middle, _)| middle).collect())?, growth(terms, &all[0].0));
        let plus = |x: Tensor, radius: &Option<Tensor>| match radius {
            Some(radius) => x + radius,
            None => Ok(x),
        };
        let reach = |(middle, radius): &(Tensor, Option<Tensor>)| plus(middle.abs()?, radius);
        let slack =
            |factors: &(Tensor, Option<Tensor>)| plus((reach(factors)? * share)?, &factors.1);
        let bias = all.get(2).map(slack).transpose()?;
        let mut radius =
            run([&slack(&all[0])?, &reach(&all[1])?].into_iter().chain(&bias).collect())?;
        if let Some(second) = &all[1].1 {
            let zeros = bias.map(|bias| bias.full_like(0)).transpose()?;
            radius =
                (radius + run([&all[0].0.abs()?, second].into_iter().chain(&zeros).collect()))?;
        }
        let radius = ((radius * (1.0 + share))? + (terms + 1) as f64 * tiny(&middle))?;
        Ok(Interval { low: (&middle - &radius)?, high: (middle + radius)? })
    }

    fn convolution(&self, Convolution { pass, weight, .. }: &Convolution) -> Result<Interval> {
        let (filter, [a, b]) =
            (weight[2..].iter().product::<usize>(), [&self.inputs[0], &self.inputs[1]]);
        let terms = match pass {
            ConvPass::Forward => weight[1] * filter,
            ConvPass::InputGrad => weight[0] * filter,
            ConvPass::WeightGrad => b.low.len() / weight[0].max(1),
        };
        let direct = self.bilinear(terms)?;
        if filter == 1 || a.low.is_empty() || b.low.is_empty() {
            return Ok(direct);
        }
        let but = |kept| Keep(Vec::from_iter((0..weight.len()).filter(|&axis| axis != kept)));
        let (a_sizes, b_sizes) = (a.magnitude()?, b.magnitude()?);
        let (largest, sizes) = match pass {
            ConvPass::Forward => (a_sizes.max(but(0))?, b_sizes.sum(but(0))?.transpose(0, 1)?),
            _ => (a_sizes.max(..)?, b_sizes.sum(but(1))?.max(..)?),
        };
        direct.padded(&((largest * sizes)? * (TRANSFORM * epsilon(&a.low)))?.stop_gradient()?)
    }

    /// Bounds a softmax through its logarithm: each end of a logit, minus the log-sum-exp of the
    /// opposite ends.
    fn softmax(&self, &Softmax { axis, log, .. }: &Softmax) -> Result<Interval> {
        let x = &self.inputs[0];
        if x.low.is_empty() {
            return Ok(x.clone());
        }
        let [least, most] = x.ends().map(|end| end.logsumexp(Keep(axis)));
        let (least, most) = (least?, most?);
        let share = growth(x.low.shape()[axis] + 32, &x.low);
        let margin = |part: &Tensor, sum: &Tensor| ((size(part) + size(sum)?)? + 1)? * share;
        let low = ((&x.low - &most) - margin(&x.low, &most)?)?;
        let high = ((&x.high - &least) + margin(&x.high, &least)?)?;
        let logs = Interval { low, high }.without_nans()?.clamped(f64::NEG_INFINITY, share)?;
        if log {
            Ok(logs)
        } else {
            Interval { low: logs.low.exp()?, high: logs.high.exp()? }.widened(16.0, 0.0)
        }
    }
}
