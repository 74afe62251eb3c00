//! Max and average pooling. Their gradients gather from the windows, so they need no atomics.
//!
//! The kernels see each tensor as `[images, positions…, channels]`. If the channels are neighbours in
//! memory, a thread takes a vector of them.

use overdub_core::op::{PoolKind, Pooling, PoolingGrad};
use overdub_core::{DType, Result, Tensor};

use super::streams;
use super::windows::{Slide, channel_lanes, channels_last};
use super::{Job, order, wide};
use crate::language::{Variable, lanewise, repeat, unravel};
use crate::{Grid, Value, constant, kernel, load_vector, select};

/// The windows of one pooling. Their geometry is compiled into the kernels, which then divide only by
/// constants.
struct Windows {
    slides: Vec<Slide>,
    is_max: bool,
    counts_padding: bool,
    lanes: usize,
}

/// What a thread finds in one channel of a window.
struct Finding {
    /// The maximum, or for average pooling the sum.
    value: Variable,
    /// The tap that has the maximum, or for average pooling the divisor.
    number: Variable,
}

/// Traces `body` for each position in a grid of these sizes, with its row-major index.
fn each_position(sizes: impl Iterator<Item = usize>, body: impl Fn(Value, Vec<Value>)) {
    let sizes = Vec::from_iter(sizes);
    let constants = Vec::from_iter(sizes.iter().map(constant));
    repeat(sizes.iter().product(), |index| body(index, unravel(index, &constants)));
}

#[kernel(crate = "crate")]
impl Windows {
    /// Scans the window of the output at `at`, in each lane.
    fn survey(&self, x: &Tensor, at: &[Value]) -> Vec<Finding> {
        let findings = lanewise(self.lanes, |_| Finding {
            value: Variable::new(constant(0).cast(wide(x.dtype()))),
            number: Variable::new(if self.is_max { -1 } else { 0 }),
        });
        let has_none = Variable::new(constant(true));
        each_position(self.slides.iter().map(|slide| slide.taps), |tap, taps| {
            let axes = self.slides.iter().zip(&at[1..]).zip(taps);
            let places = Vec::from_iter(axes.map(|((slide, at), tap)| slide.place(*at, tap)));
            let is_within = |margin: usize| {
                let axes = self.slides.iter().zip(&x.shape()[1..]).zip(&places);
                axes.fold(constant(true), |all, ((slide, size), place)| {
                    all & (place >= constant(-(margin * slide.padding[0])))
                        & (place < size + margin * slide.padding[1])
                })
            };
            let (is_real, counts) = (is_within(0), is_within(self.counts_padding.into()));
            for (Finding { value, number }, next) in
                findings.iter().zip(self.load(x, at, &places, is_real))
            {
                if self.is_max {
                    let wins = is_real & (has_none.get() | (next > value.get()) | next.is_nan());
                    value.set(select(wins, next, value.get()));
                    number.set(select(wins, tap, number.get()));
                } else {
                    value.set(value.get() + select(is_real, next, constant(0)));
                    number.set(number.get() + counts as i32);
                }
            }
            has_none.set(has_none.get() & !is_real);
        });
        findings
    }

    fn pool(&self, y: &mut Tensor, x: &Tensor) {
        let at = order::position(y, &[self.lanes]);
        let result = |Finding { value, number }: &Finding| match self.is_max {
            true => value.get(),
            false => value.get() / number.get().cast(x.dtype()),
        };
        streams::store(y, &at, self.lanes, &Vec::from_iter(self.survey(x, &at).iter().map(result)));
    }

    fn note(&self, numbers: &mut Tensor, x: &Tensor) {
        let at = order::position(numbers, &[self.lanes]);
        let found = Vec::from_iter(self.survey(x, &at).iter().map(|finding| finding.number.get()));
        streams::store(numbers, &at, self.lanes, &found);
    }

    /// Computes each input element's gradient, by summing its share of every window that covers it.
    fn gather(&self, dx: &mut Tensor, dy: &Tensor, numbers: &Tensor) {
        let at = order::position(dx, &[self.lanes]);
        let sums = lanewise(self.lanes, |_| Variable::new(constant(0).cast(wide(dx.dtype()))));
        each_position(self.slides.iter().map(|slide| slide.candidates()), |_, candidates| {
            let axes = self.slides.iter().zip(&at[1..]).zip(candidates).zip(&dy.shape()[1..]);
            let covers = Vec::from_iter(
                axes.map(|(((slide, at), candidate), size)| slide.cover(*at, candidate, *size)),
            );
            let axes = self.slides.iter().zip(&covers);
            let tap =
                axes.fold(constant(0), |tap, (slide, cover)| tap * constant(slide.taps) + cover[0]);
            let window = Vec::from_iter(covers.iter().map(|cover| cover[1]));
            let is_covered = covers.iter().fold(constant(true), |all, cover| all & cover[2]);
            let [gradients, numbers] =
                [dy, numbers].map(|x| self.load(x, &at, &window, is_covered));
            for ((sum, gradient), number) in sums.iter().zip(gradients).zip(numbers) {
                let (is_share, share) = match self.is_max {
                    true => (is_covered & (number == tap), gradient),
                    false => (is_covered, gradient / number.cast(dy.dtype())),
                };
                sum.set(sum.get() + select(is_share, share, constant(0)));
            }
        });
        streams::store(dx, &at, self.lanes, &Vec::from_iter(sums.iter().map(Variable::get)));
    }
}

impl Windows {
    /// A thread takes as many channels as it can of `model`, which has the results' order in memory.
    fn new(op: &Pooling, x: &Tensor, model: &Tensor) -> Result<Option<Self>> {
        let Pooling { kind, options, .. } = op;
        let taps = options.size().for_axes(x.rank() - 2)?;
        let slides = Slide::all(&options.steps(taps.len())?, &taps);
        let has_kernel = matches!(kind, PoolKind::Max | PoolKind::Average)
            && !x.is_empty()
            && Slide::all_fit(&slides, x.shape());
        Ok(has_kernel.then(|| Self {
            slides,
            is_max: *kind == PoolKind::Max,
            counts_padding: options.counts_padding(),
            lanes: channel_lanes(model),
        }))
    }

    /// Returns the type for the findings' numbers. Bytes are used where a vector of them fills a word,
    /// since some devices need atomics to store less.
    fn number_type(&self) -> DType {
        let taps = self.slides.iter().map(|slide| slide.taps).product::<usize>();
        if self.lanes >= 4 && taps <= i8::MAX as usize { DType::I8 } else { DType::I32 }
    }

    /// Loads the vector that has the image and the channels of `at`, and these positions. Where it isn't
    /// real, this loads another, so that no load waits for a branch.
    fn load(&self, x: &Tensor, at: &[Value], places: &[Value], is_real: Value) -> Vec<Value> {
        let places = Vec::from_iter(places.iter().map(|place| select(is_real, place, constant(0))));
        let position = [&at[..1], &places, &at[at.len() - 1..]].concat();
        load_vector(x, &position, self.lanes).lanes().to_vec()
    }

    fn grid(&self, y: &Tensor) -> Grid {
        Grid::threads(y.len() / self.lanes)
    }
}

pub(super) fn forward(op: &Pooling, job: Job<'_>) -> Result<Option<Tensor>> {
    let x = job.inputs[0];
    let Some(windows) = Windows::new(op, x, x)? else { return Ok(None) };
    let result = job.blank_like(x, job.specs[0].shape(), x.dtype())?;
    let (x, y) = (channels_last(x)?, channels_last(&result)?);
    job.launch(windows.grid(&y), &[&y], &[&x], || windows.pool(&mut y.clone(), &x))?;
    Ok(Some(result))
}

pub(super) fn gradient(op: &PoolingGrad, job: Job<'_>) -> Result<Option<Tensor>> {
    let (x, dy) = (job.inputs[0], job.inputs[1]);
    // Average pooling's gradient needs only the shape of `x`, and is given a broadcast view.
    let model = order::leader(&[x], x.shape()).unwrap_or(dy);
    let Some(windows) = Windows::new(&op.pooling, x, model)? else { return Ok(None) };
    let numbers = channels_last(&job.blank_like(model, dy.shape(), windows.number_type())?)?;
    let result = job.blank_like(model, x.shape(), x.dtype())?;
    let (x, dy, dx) = (channels_last(x)?, channels_last(dy)?, channels_last(&result)?);
    job.launch(windows.grid(&dy), &[&numbers], &[&x], || windows.note(&mut numbers.clone(), &x))?;
    job.launch(windows.grid(&dx), &[&dx], &[&dy, &numbers], || {
        windows.gather(&mut dx.clone(), &dy, &numbers)
    })?;
    Ok(Some(result))
}
