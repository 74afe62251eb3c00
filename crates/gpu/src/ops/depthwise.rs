//! Depthwise convolutions, in which each channel has a filter of its own.
//!
//! They are limited by memory, and gain nothing from tiles or tensor cores. The kernels see each tensor
//! as `[images, positions…, channels]`. A *row* lies along the last of the positions' axes, and a thread
//! takes a *block* of neighbours in a row, which share most of their inputs.

use overdub_core::op::{ConvPass, Convolution};
use overdub_core::{DType, Result, Tensor};

use super::circuit::Lanes;
use super::fold::Fold;
use super::windows::{Slide, channel_lanes, channels_last};
use super::{Job, features, order, streams, wide};
use crate::grid::FULL;
use crate::language::{Variable, lanewise, unravel};
use crate::{Grid, Value, constant, kernel, load_vector, select, thread};

/// The fewest positions in a block.
const BLOCK: usize = 4;
/// The most taps and the longest stride along a row. Beyond these, a thread runs out of registers.
const MAX_TAPS: usize = 9;
const MAX_STRIDE: usize = 4;
/// The most rows of taps, which one thread takes in turn.
const MAX_ROWS: usize = 256;
/// The fewest and the most blocks that a thread sums over for the weights' gradient.
const RUNS: [usize; 2] = [8, 256];

/// Computes an element of the result, given its sum and then the same element of each extra input.
pub(super) type EpilogueFn<'a> = &'a dyn Fn(&[Value]) -> Value;

/// The products that one row of taps adds to a block.
struct Row {
    taps: usize,
    block: usize,
    /// How far the sources move from one block to the next.
    advance: usize,
    /// The positions of the first block's sources.
    sources: Vec<isize>,
    terms: Vec<Term>,
}

/// The product of a source and a tap, which belongs to one position in the block.
struct Term {
    slot: usize,
    tap: usize,
    source: usize,
}

impl Row {
    /// The block is one of outputs, and the sources are inputs. If it `is_transposed`, they swap.
    fn new(Slide { taps, stride, dilation, padding }: Slide, is_transposed: bool) -> Self {
        // With a whole number of strides in a block, the same taps reach the same slot of every block.
        let block = if is_transposed { BLOCK.next_multiple_of(stride) } else { BLOCK };
        let advance = if is_transposed { block / stride } else { block * stride };
        let mut row = Self { taps, block, advance, sources: Vec::new(), terms: Vec::new() };
        for (slot, tap) in (0..block).flat_map(|slot| (0..taps).map(move |tap| (slot, tap))) {
            let (place, stride) = (slot as isize, stride as isize);
            let reach = (tap * dilation) as isize - padding[0] as isize;
            let position = match is_transposed {
                false => place * stride + reach,
                true if (place - reach) % stride == 0 => (place - reach) / stride,
                true => continue,
            };
            let known = row.sources.iter().position(|&other| other == position);
            row.terms.push(Term { slot, tap, source: known.unwrap_or(row.sources.len()) });
            row.sources.extend(known.is_none().then_some(position));
        }
        row
    }
}

/// One pass of a depthwise convolution.
pub(super) struct Depthwise {
    pass: ConvPass,
    /// How the window moves along the axes before the rows'.
    slides: Vec<Slide>,
    row: Row,
    lanes: usize,
}

impl Depthwise {
    /// Returns `None` if the convolution is of another kind, or these kernels can't be used for it.
    pub(super) fn new(op: &Convolution, job: Job<'_>) -> Result<Option<Self>> {
        let (groups, taps) = (op.options.group_count(), &op.weight[2..]);
        let mut slides = Slide::all(&op.options.steps(taps.len())?, taps);
        let are_near = Slide::all_fit(&slides, &op.input_shape());
        let fits = |last: &Slide| are_near && last.taps <= MAX_TAPS && last.stride <= MAX_STRIDE;
        let Some(last) = slides.pop().filter(fits) else { return Ok(None) };
        let is_tall = slides.iter().map(|slide| slide.taps).product::<usize>() > MAX_ROWS;
        let is_empty = job.inputs.iter().any(|x| x.is_empty()) || job.specs[0].shape().contains(&0);
        if groups == 1 || op.weight[..2] != [groups, 1] || is_empty || is_tall || !job.fits(0) {
            return Ok(None);
        }
        let (row, lanes) =
            (Row::new(last, op.pass == ConvPass::InputGrad), channel_lanes(job.inputs[0]));
        Ok(features::trusts_depthwise(job)?.then_some(Self { pass: op.pass, slides, row, lanes }))
    }

    /// Runs it on the job's first two inputs. `extras` broadcast to the result.
    pub(super) fn run(
        &self,
        job: Job<'_>,
        extras: &[Tensor],
        epilogue: EpilogueFn<'_>,
    ) -> Result<Tensor> {
        if self.pass == ConvPass::WeightGrad {
            return self.weight_gradient(job);
        }
        let (x, weights, shape) = (job.inputs[0], job.inputs[1], job.specs[0].shape());
        let result = job.blank_like(x, shape, job.specs[0].dtype())?;
        let mut filters = weights.permute(Vec::from_iter((1..x.rank()).chain([0])))?;
        if self.lanes > 1 && weights.strides()[0] != 1 {
            filters = job.converted(&filters, filters.dtype())?;
        }
        let extras = extras.iter().map(|extra| channels_last(&extra.broadcast_to(shape)?));
        let (x, y, extras) =
            (channels_last(x)?, channels_last(&result)?, extras.collect::<Result<Vec<_>>>()?);
        let threads = order::blocks(&y, &self.block()).iter().product();
        let reads = Vec::from_iter([&x, &filters].into_iter().chain(&extras));
        job.launch(Grid::threads(threads), &[&y], &reads, || {
            self.filter(&y, [&x, &filters], &extras, epilogue)
        })?;
        Ok(result)
    }

    /// Returns the gradient with its channels as neighbours in memory. An update in place gives the
    /// weights that order too, so later steps needn't rearrange them.
    fn weight_gradient(&self, job: Job<'_>) -> Result<Tensor> {
        let (x, dy) = (channels_last(job.inputs[0])?, channels_last(job.inputs[1])?);
        let (shape, dtype) = (job.specs[0].shape(), job.specs[0].dtype());
        let mut blocks = order::blocks(&dy, &self.block());
        let vectors = blocks.pop().expect("there is an axis of channels");
        let (count, rows) =
            (blocks.iter().product::<usize>(), self.rows().iter().product::<usize>());
        let slices =
            count.div_ceil((count * rows * vectors).div_ceil(FULL).clamp(RUNS[0], RUNS[1]));
        let partials = job.blank(&[slices, rows, self.row.taps, shape[0]], wide(dtype))?;
        job.launch(Grid::threads(slices * rows * vectors), &[&partials], &[&x, &dy], || {
            // Neighbouring threads take neighbouring channels or blocks, whichever are so in memory.
            let is_channels_last = job.inputs[0].strides()[1] == 1;
            let sizes =
                if is_channels_last { [slices, rows, vectors] } else { [vectors, rows, slices] };
            let mut at = unravel(thread(), &sizes);
            if !is_channels_last {
                at.reverse();
            }
            self.correlate(&partials, [&x, &dy], &blocks, [at[0], at[1], at[2]]);
        })?;
        let fold = Fold::sums::<1>(wide(dtype)).giving([dtype], |sums| [sums[0]]);
        let sums = job.fold(&[&partials], &[0], &fold)?.remove(0);
        let last = shape.len() - 1;
        let gradient = sums.storage().clone().into_tensor(&[&shape[1..], &shape[..1]].concat())?;
        gradient.permute(Vec::from_iter([last].into_iter().chain(0..last)))
    }

    /// Returns the sizes of a thread's part of the last two axes.
    fn block(&self) -> [usize; 2] {
        [self.row.block, self.lanes]
    }

    /// Returns the number of rows of taps along each of the other axes that may reach one block.
    fn rows(&self) -> Vec<usize> {
        let is_transposed = self.pass == ConvPass::InputGrad;
        self.slides
            .iter()
            .map(|slide| if is_transposed { slide.candidates() } else { slide.taps })
            .collect()
    }

    /// Returns `count` vectors of sums.
    fn zeros(&self, count: usize, dtype: DType) -> Vec<Vec<Variable>> {
        lanewise(count, |_| lanewise(self.lanes, |_| Variable::new(constant(0).cast(wide(dtype)))))
    }

    /// Finds what the `number`th row of taps reads for the block at `at`. Returns the taps' position, the
    /// sources' position, and whether those exist. The positions stop short of the rows' axis.
    fn locate(&self, x: &Tensor, at: &[Value], number: Value) -> (Vec<Value>, Vec<Value>, Value) {
        let numbers = unravel(number, &Vec::from_iter(self.rows().iter().map(constant)));
        let axes = self.slides.iter().zip(numbers).zip(at[1..].iter().zip(&x.shape()[1..]));
        let found = Vec::from_iter(axes.map(|((slide, number), (&at, &size))| match self.pass {
            ConvPass::InputGrad => slide.cover(at, number, size),
            _ => [number, slide.place(at, number), is_below(slide.place(at, number), size)],
        }));
        let position = |first, part: usize| {
            [first].into_iter().chain(found.iter().map(move |axis| axis[part]))
        };
        (
            position(constant(0), 0).collect(),
            position(at[0], 1).collect(),
            all(position(constant(true), 2)),
        )
    }
}

/// Splits a thread's position into that of its row, its block in the row, and its vector of channels.
fn parts(at: &[Value]) -> (&[Value], Value, Value) {
    let (row, &[block, vector]) = at.split_last_chunk().expect("there are positions and channels");
    (row, block, vector)
}

fn row_length(x: &Tensor) -> usize {
    x.shape()[x.rank() - 2]
}

#[kernel(crate = "crate")]
fn is_below(place: Value, size: usize) -> Value {
    (place as u32) < size
}

#[kernel(crate = "crate")]
fn all(conditions: impl Iterator<Item = Value>) -> Value {
    conditions.fold(constant(true), |all, condition| all & condition)
}

#[kernel(crate = "crate")]
fn add_products(sums: &[Variable], a: &Lanes, b: &Lanes) {
    sums.iter().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| sum.set(sum.get() + a * b));
}

#[kernel(crate = "crate")]
impl Depthwise {
    /// Loads a vector from a row of `x`, or zeros from beyond the row's ends.
    fn load(&self, x: &Tensor, row: &[Value], place: Value, vector: Value) -> Lanes {
        let is_real = is_below(place, row_length(x));
        let at = [row, &[select(is_real, place, constant(0)), vector]].concat();
        load_vector(x, &at, self.lanes).or_zeros(is_real).lanes().to_vec()
    }

    fn load_sources(&self, x: &Tensor, row: &[Value], block: Value, vector: Value) -> Vec<Lanes> {
        let Row { advance, sources, .. } = &self.row;
        lanewise(sources.len(), |source| {
            self.load(x, row, block * constant(advance) + constant(sources[source]), vector)
        })
    }

    /// Computes one block of the output, or of the input's gradient.
    fn filter(
        &self,
        y: &Tensor,
        [x, filters]: [&Tensor; 2],
        extras: &[Tensor],
        epilogue: EpilogueFn<'_>,
    ) {
        let at = order::position(y, &self.block());
        let ((row, block, vector), sums) = (parts(&at), self.zeros(self.row.block, x.dtype()));
        let read = |x: &Tensor, row: &[Value], place: Value| {
            load_vector(x, &[row, &[place, vector]].concat(), self.lanes).lanes().to_vec()
        };
        for number in 0..constant(self.rows().iter().product::<usize>()) {
            let (taps, sources, is_real) = self.locate(x, &at, number);
            if is_real {
                let sources = self.load_sources(x, &sources, block, vector);
                let taps = lanewise(self.row.taps, |tap| read(filters, &taps, constant(tap)));
                for term in &self.row.terms {
                    add_products(&sums[term.slot], &sources[term.source], &taps[term.tap]);
                }
            }
        }
        lanewise(self.row.block, |slot| {
            let place = block * constant(self.row.block) + constant(slot);
            if place < row_length(y) {
                let extras = Vec::from_iter(extras.iter().map(|extra| read(extra, row, place)));
                let results = lanewise(self.lanes, |lane| {
                    let terms = extras.iter().map(|extra| extra[lane]);
                    epilogue(&Vec::from_iter([sums[slot][lane].get()].into_iter().chain(terms)))
                });
                streams::store(
                    &mut y.clone(),
                    &[row, &[place, vector]].concat(),
                    self.lanes,
                    &results,
                );
            }
        });
    }

    /// Sums the gradient of one row of taps over one slice of the output's blocks, for one vector of
    /// channels.
    fn correlate(
        &self,
        partials: &Tensor,
        [x, dy]: [&Tensor; 2],
        blocks: &[usize],
        [slice, number, vector]: [Value; 3],
    ) {
        let sums = self.zeros(self.row.taps, x.dtype());
        for index in (slice..blocks.iter().product::<usize>()).step_by(partials.shape()[0]) {
            let at = [unravel(index, blocks), [vector].to_vec()].concat();
            let ((row, block, _), (_, sources, is_real)) =
                (parts(&at), self.locate(x, &at, number));
            if is_real {
                let place = |slot: usize| block * constant(self.row.block) + constant(slot);
                let sources = self.load_sources(x, &sources, block, vector);
                let gradients =
                    lanewise(self.row.block, |slot| self.load(dy, row, place(slot), vector));
                lanewise(self.row.block, |slot| {
                    // A slot beyond the row's end has a zero, but its source may be a NaN.
                    if place(slot) < row_length(dy) {
                        for term in self.row.terms.iter().filter(|term| term.slot.eq(&slot)) {
                            add_products(&sums[term.tap], &sources[term.source], &gradients[slot]);
                        }
                    }
                });
            }
        }
        lanewise(self.row.taps, |tap| {
            let sums = Vec::from_iter(sums[tap].iter().map(Variable::get));
            streams::store(
                &mut partials.clone(),
                &[slice, number, constant(tap), vector],
                self.lanes,
                &sums,
            );
        });
    }
}
