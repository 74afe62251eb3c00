//! Max, average and Lp pooling.

use overdub_kernels::pool::{Divisor, Problem};

use super::create::positions;
use super::window::{Motion, PerAxis, Slide, step_setters, total, with_plain_spatial_sizes};
use crate::derivatives::pull_back;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::layout::Dims;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, run};
use crate::{Result, Tensor, size};

/// The options of a pooling. By default windows don't overlap, and there is no padding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Pool {
    size: PerAxis,
    motion: Motion,
    pub(crate) divisor: Divisor,
}

impl Pool {
    /// Makes the options for windows of this size, which is also the default stride.
    pub fn new(size: impl Into<PerAxis>) -> Self {
        let size = size.into();
        Self { motion: Motion::new(size.clone()), size, divisor: Divisor::Padded }
    }

    step_setters!();

    /// Whether a last, partial window is kept. The default is to drop it.
    pub fn ceil_mode(mut self, ceil: bool) -> Self {
        self.motion.ceil = ceil;
        self
    }

    /// Whether an average counts padding as zeros. By default it does.
    pub fn count_padding(self, count: bool) -> Self {
        Self { divisor: if count { Divisor::Padded } else { Divisor::Unpadded }, ..self }
    }

    /// The size of the windows.
    pub fn size(&self) -> &PerAxis {
        &self.size
    }

    /// Whether a last, partial window is kept.
    pub fn is_ceil_mode(&self) -> bool {
        self.motion.ceil
    }

    /// Whether an average counts padding.
    pub fn counts_padding(&self) -> bool {
        self.divisor == Divisor::Padded
    }

    /// Returns the validated problem for the kernels, for images of this shape, and the output's
    /// shape.
    pub(crate) fn problem(&self, images: &[usize]) -> Result<(Problem, Dims)> {
        let slides = self.motion.slides(images, &self.size)?;
        let problem = Problem::new(images[0], images[1], &Slide::windows(&slides))?;
        Ok((problem, Slide::output_shape(&slides, images[0], images[1])))
    }
}

/// The largest value in each window of `[batch, channels, …]`, or NaN if it holds one. Padding never wins.
///
/// The gradient goes to the first of equal values, in row-major order.
#[track_caller]
pub fn max_pool(x: &Tensor, options: &Pool) -> Result<Tensor> {
    run(&Pooling { kind: PoolKind::Max, options: options.clone() }, &[x])
}

/// The mean of each window of `[batch, channels, …]`.
#[track_caller]
pub fn avg_pool(x: &Tensor, options: &Pool) -> Result<Tensor> {
    run(&Pooling { kind: PoolKind::Average, options: options.clone() }, &[x])
}

/// `(Σ |x|ᵖ)^(1/p)` over each window, for a positive `p`. The gradient of a window of zeros is zero.
/// PyTorch leaves out the absolute value, which only matters for a negative `x` and an odd `p`.
/// As in PyTorch, a window that `ceil_mode` cuts short has its sum scaled up to a whole one.
#[track_caller]
pub fn lp_pool(x: &Tensor, p: f64, options: &Pool) -> Result<Tensor> {
    x.formula("lp_pool", |x| {
        ensure!(p > 0.0 && p.is_finite(), Invalid, "the power is {p}, but must be positive");
        let mean = avg_pool(&x.abs()?.pow(p)?, &options.clone().count_padding(true))?;
        let taps = options.size.for_axes(x.rank() - 2)?.into_iter().map(|size| size as f64);
        (mean * taps.product::<f64>())?.root(p)
    })
}

/// How a window is summarised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PoolKind {
    /// By its largest value.
    Max,
    /// By its mean.
    Average,
}

/// A composite op that pools one input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Pooling {
    /// How a window is summarised.
    pub kind: PoolKind,
    /// The windows.
    pub options: Pool,
}

impl Pooling {
    /// Pools one axis at a time. The last goes first, so that ties break in row-major order.
    fn by_axes(&self, x: &Tensor) -> Result<Tensor> {
        let slides =
            self.options.motion.slides(&with_plain_spatial_sizes(x.dims()), &self.options.size)?;
        slides.iter().enumerate().try_rfold(x.clone(), |x, (spatial, slide)| match self.kind {
            PoolKind::Max => max_along(&x, spatial + 2, slide),
            PoolKind::Average => mean_along(&x, spatial + 2, slide, self.options.counts_padding()),
        })
    }
}

/// The positions of a window's taps that fall in `start..end` of the padded input.
fn taps_within(
    slide: &Slide,
    output: usize,
    start: usize,
    end: usize,
) -> impl Iterator<Item = usize> {
    (0..slide.size)
        .map(move |tap| slide.position(output, tap))
        .filter(move |at| (start..end).contains(at))
}

fn max_along(x: &Tensor, axis: usize, slide: &Slide) -> Result<Tensor> {
    // A window that is cut short repeats its last real tap, so padding is never the maximum, even
    // if the real values are all -∞.
    let [before, _] = slide.padding;
    let tap = |tap: usize| {
        let source =
            |output| taps_within(slide, output, before, before + slide.input).take(tap + 1).last();
        let sources = positions(
            slide.output,
            |output| source(output).map_or(0, |at| at - before),
            x.device(),
        )?;
        x.index_select(axis, &sources)
    };
    (1..slide.size).try_fold(tap(0)?, |best, index| {
        let next = tap(index)?;
        next.gt(&best)?.maximum(next.ne(&next))?.select(&next, best)
    })
}

fn mean_along(x: &Tensor, axis: usize, slide: &Slide, count_padding: bool) -> Result<Tensor> {
    let [before, after] = slide.padding;
    let (start, end) = if count_padding { (0, after) } else { (before, 0) };
    let count = |output| taps_within(slide, output, start, before + slide.input + end).count();
    let sum = total(slide.taps(x, axis)?.into_iter().map(Ok))?;
    &sum / positions(slide.output, count, x.device())?.cast(x.dtype())?.along(axis, sum.dims())
}

impl Op for Pooling {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.kind == PoolKind::Max { "max_pool" } else { "avg_pool" }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.expect_float()?;
        self.options.problem(&size::hints(x.dims()))?;
        Ok(Spec::sized(&self.options.motion.output_dims(x.dims(), &self.options.size)?, x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.by_axes(inputs[0])?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([x], op) = (forward.inputs()?, PoolingGrad { pooling: self.clone() });
        // An average's gradient needs only the input's shape, so the input itself can be freed.
        let x = if self.kind == PoolKind::Max { x } else { x.full_like(0)? };
        Ok(Some(Derivative::new().input(0, move |dy| run(&op, &[&x, dy]))))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.merged(self, ..)
    }
}

/// A composite op that computes the gradient at a pooling's input. It takes that input and the
/// gradient at the output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PoolingGrad {
    /// The forward op.
    pub pooling: Pooling,
}

impl Op for PoolingGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.pooling.kind == PoolKind::Max { "max_pool_grad" } else { "avg_pool_grad" }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, dy] = exactly(inputs)?;
        dy.expect("the output's gradient", self.pooling.infer(&[x])?[0].dims(), x)?;
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x, dy] = exactly(inputs)?;
        Ok(Some(pull_back(x, dy, |x| self.pooling.by_axes(x))?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.merged(self, ..)
    }
}
