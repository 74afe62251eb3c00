//! Max and average pooling. Their gradients gather from the windows, so they need no atomics.

use overdub_core::op::{PoolKind, Pooling, PoolingGrad, Steps};
use overdub_core::{DType, Result, Tensor};

use super::{Job, order, wide};
use crate::language::unravel;
use crate::{Grid, Value, constant, kernel, select};

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub(super) taps: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    pub(super) padding: [usize; 2],
}

impl Slide {
    /// Returns a slide for each spatial axis of a convolution or a pooling.
    pub(super) fn all(steps: &Steps, taps: &[usize]) -> Vec<Self> {
        let slide = |(a, &taps): (usize, _)| Self {
            taps,
            stride: steps.stride[a],
            dilation: steps.dilation[a],
            padding: [steps.before[a], steps.after[a]],
        };
        taps.iter().enumerate().map(slide).collect()
    }
}

struct Windows {
    slides: Vec<Slide>,
    taps: Vec<Value>,
    count: usize,
    is_max: bool,
    counts_padding: bool,
}

#[kernel(crate = "crate")]
impl Windows {
    /// Scans the window of the output at `at`. Returns its maximum and the tap that has it, or for
    /// average pooling its sum and its divisor.
    fn survey(&self, x: &Tensor, at: &[Value]) -> (Value, Value) {
        let (mut value, mut number) =
            (constant(0).cast(wide(x.dtype())), if self.is_max { -1 } else { 0 });
        for tap in 0..constant(self.count) {
            let axes = self.slides.iter().zip(&at[2..]).zip(unravel(tap, &self.taps));
            let places = Vec::from_iter(axes.map(|((slide, at), tap)| {
                at * slide.stride + tap * slide.dilation - slide.padding[0]
            }));
            let is_within = |margin: usize| {
                let axes = self.slides.iter().zip(&x.shape()[2..]).zip(&places);
                axes.fold(constant(true), |all, ((slide, size), place)| {
                    all & (place >= -(margin * slide.padding[0]))
                        & (place < size + margin * slide.padding[1])
                })
            };
            if !self.is_max {
                number += is_within(self.counts_padding.into()) as i32;
            }
            if is_within(0) {
                let next = x[&[&at[..2], &places].concat()];
                if !self.is_max {
                    value += next;
                } else if (number < 0) | (next > value) | next.is_nan() {
                    value = next;
                    number = tap;
                }
            }
        }
        (value, number)
    }

    fn pool(&self, y: &mut Tensor, x: &Tensor) {
        let at = order::position(y);
        let (value, number) = self.survey(x, &at);
        y[&at] = if self.is_max { value } else { value / number.cast(x.dtype()) };
    }

    fn note(&self, numbers: &mut Tensor, x: &Tensor) {
        let at = order::position(numbers);
        numbers[&at] = self.survey(x, &at).1;
    }

    /// Computes each input element's gradient, by summing its share of every window that covers it.
    fn gather(&self, dx: &mut Tensor, dy: &Tensor, numbers: &Tensor) {
        let at = order::position(dx);
        let mut sum = constant(0).cast(wide(dx.dtype()));
        for tap in 0..constant(self.count) {
            let axes = self.slides.iter().zip(&at[2..]).zip(unravel(tap, &self.taps));
            let starts = Vec::from_iter(axes.map(|((slide, at), tap)| {
                (at + slide.padding[0] - tap * slide.dilation, constant(slide.stride))
            }));
            let is_covered = starts.iter().zip(&dy.shape()[2..]).fold(
                constant(true),
                |all, ((start, stride), size)| {
                    all & (start >= 0) & (start % stride == 0) & (start < size * stride)
                },
            );
            if is_covered {
                let window = Vec::from_iter(
                    at[..2]
                        .iter()
                        .copied()
                        .chain(starts.iter().map(|(start, stride)| start / stride)),
                );
                let (gradient, number) = (dy[&window], numbers[&window]);
                sum += if self.is_max {
                    select(number == tap, gradient, constant(0))
                } else {
                    gradient / number.cast(dy.dtype())
                };
            }
        }
        dx[&at] = sum;
    }
}

impl Windows {
    fn new(Pooling { kind, options, .. }: &Pooling, x: &Tensor) -> Result<Option<Self>> {
        let taps = options.size().for_axes(x.rank() - 2)?;
        let windows = Self {
            slides: Slide::all(&options.steps(taps.len())?, &taps),
            taps: taps.iter().map(constant).collect(),
            count: taps.iter().product(),
            is_max: *kind == PoolKind::Max,
            counts_padding: options.counts_padding(),
        };
        Ok(matches!(kind, PoolKind::Max | PoolKind::Average).then_some(windows))
    }
}

pub(super) fn forward(op: &Pooling, job: Job<'_>) -> Result<Option<Tensor>> {
    let x = job.inputs[0];
    let Some(windows) = Windows::new(op, x)? else { return Ok(None) };
    let y = job.blank_like(x, job.specs[0].shape(), x.dtype())?;
    job.launch(Grid::threads(y.len()), &[&y], &[x], || windows.pool(&mut y.clone(), x))?;
    Ok(Some(y))
}

pub(super) fn gradient(op: &PoolingGrad, job: Job<'_>) -> Result<Option<Tensor>> {
    let (x, dy) = (job.inputs[0], job.inputs[1]);
    let Some(windows) = Windows::new(&op.pooling, x)? else { return Ok(None) };
    let numbers = job.blank_like(x, dy.shape(), DType::I32)?;
    let dx = job.blank_like(x, x.shape(), x.dtype())?;
    job.launch(Grid::threads(dy.len()), &[&numbers], &[x], || {
        windows.note(&mut numbers.clone(), x)
    })?;
    job.launch(Grid::threads(dx.len()), &[&dx], &[dy, &numbers], || {
        windows.gather(&mut dx.clone(), dy, &numbers)
    })?;
    Ok(Some(dx))
}
