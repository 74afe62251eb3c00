//! `c[batch, row, column] = Σ a[batch, row, depth] × b[batch, column, depth]`, where each of the four
//! indices stands for any number of strided axes.
//!
//! A matrix product is the plain case. In a convolution, `a` is an image that is zero outside its bounds,
//! and some axes move its window. So one pair of kernels serves products and all three passes.

use overdub_core::{Result, Tensor};

use super::fold::Fold;
use super::stencil::{Magnitudes, is_stencil};
use super::tiles::Tiling;
use super::{Job, wide};
use crate::grid::FULL;
use crate::language::unravel;
use crate::{Grid, Value, constant, kernel, select, thread};

/// The most depth that one thread sums over, so that rounding errors stay small and no kernel runs
/// for long.
const MAX_DEPTH: usize = 16_384;
/// The least depth that is worth splitting off as a separate slice.
const MIN_DEPTH: usize = 256;

pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const C: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) size: usize,
    /// The axis's strides in the storage of `a`, `b` and `c`.
    pub(super) strides: [isize; 3],
    /// The image axis that this axis moves the window along, and the distance of each step.
    pub(super) window: Option<(usize, isize)>,
    /// Whether the size is compiled into the kernel, which is worthwhile for a filter's axes.
    pub(super) is_constant: bool,
}

impl Axis {
    pub(super) fn new(size: usize, strides: [usize; 3]) -> Self {
        Self {
            size,
            strides: strides.map(|stride| stride as isize),
            window: None,
            is_constant: false,
        }
    }
}

/// Several axes that are flattened into one index, in row-major order.
#[derive(Clone)]
pub(super) struct Index(Vec<Axis>);

impl Index {
    /// Creates an index, merging adjacent axes where possible. Each merge saves a division.
    pub(super) fn new(axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut merged = Vec::<Axis>::new();
        for axis in axes.into_iter().filter(|axis| axis.size != 1) {
            let follows = |outer: &Axis| {
                outer.window.or(axis.window).is_none()
                    && outer.strides == axis.strides.map(|stride| stride * axis.size as isize)
            };
            match merged.last_mut().filter(|outer| follows(outer)) {
                Some(outer) => {
                    *outer = Axis { size: outer.size * axis.size, is_constant: false, ..axis }
                }
                None => merged.push(axis),
            }
        }
        Self(merged)
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|axis| axis.size).product()
    }

    /// Returns the stride of the innermost axis in one of the tensors.
    pub(super) fn step(&self, tensor: usize) -> usize {
        self.0.last().map_or(usize::MAX, |axis| axis.strides[tensor].unsigned_abs())
    }
}

/// The offsets that some of the indices contribute to a position in each tensor, and in the image.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) offsets: [Value; 3],
    window: Vec<Value>,
    /// Whether all of those indices are in range.
    pub(super) is_real: Value,
}

/// The epilogue that is applied to a sum before it is stored. It takes the sum and its position in
/// the storage of `c`.
pub(super) type EpilogueFn<'a> = &'a dyn Fn(Value, Value) -> Value;

pub(super) struct Contraction {
    /// The whole storage of `a` and of `b`.
    pub(super) factors: [Tensor; 2],
    /// The offset at which each tensor starts. An image may start in its padding.
    pub(super) starts: [isize; 3],
    /// For each of the image's axes that has padding: where the window starts, and the size.
    pub(super) bounds: Vec<Option<(isize, usize)>>,
    pub(super) batch: Index,
    pub(super) rows: Index,
    pub(super) columns: Index,
    pub(super) depth: Index,
}

/// A split of the depth into slices (split-K), each of which writes its own copy of the output.
#[derive(Clone, Copy)]
pub(super) struct Slices {
    pub(super) count: usize,
    pub(super) depth: usize,
}

pub(super) fn flat(x: &Tensor) -> Result<Tensor> {
    x.storage().clone().into_tensor(&[x.storage().len()])
}

#[kernel(crate = "crate")]
impl Contraction {
    pub(super) fn origin(&self) -> Place {
        let window =
            self.bounds.iter().map(|bound| bound.map_or(constant(0), |(start, _)| start.into()));
        Place {
            offsets: self.starts.map(Value::from),
            window: window.collect(),
            is_real: constant(true),
        }
    }

    /// Returns `from`, advanced by `position` along an index.
    pub(super) fn moved(
        &self,
        from: &Place,
        Index(axes): &Index,
        position: Value,
        is_real: Value,
    ) -> Place {
        let sizes = Vec::from_iter(axes.iter().map(|axis| match axis.is_constant {
            true => constant(axis.size),
            false => axis.size.into(),
        }));
        let places = unravel(position, &sizes);
        let along = |start: Value, step: &dyn Fn(&Axis) -> isize| {
            axes.iter().zip(&places).fold(start, |sum, (axis, place)| match step(axis) {
                0 => sum,
                1 => sum + place,
                step => sum + place * step,
            })
        };
        let window =
            from.window.iter().zip(&self.bounds).enumerate().map(|(position, (start, bounds))| {
                along(*start, &|axis| {
                    axis.window
                        .filter(|(moved, _)| moved.eq(&position))
                        .zip(*bounds)
                        .map_or(0, |((_, step), _)| step)
                })
            });
        Place {
            offsets: [A, B, C]
                .map(|tensor| along(from.offsets[tensor], &|axis| axis.strides[tensor])),
            window: window.collect(),
            is_real: from.is_real & is_real,
        }
    }

    pub(super) fn nowhere(&self) -> Place {
        let window = self.bounds.iter().map(|_| constant(0)).collect();
        Place { offsets: [constant(0); 3], window, is_real: constant(true) }
    }

    /// Loads the element of a factor at the sum of two places, or 0 if that is out of range.
    pub(super) fn load(&self, factor: usize, line: &Place, step: &Place) -> Value {
        let bounds = self
            .bounds
            .iter()
            .zip(line.window.iter().zip(&step.window))
            .filter(|_| matches!(factor, A));
        let is_real =
            bounds.fold(line.is_real & step.is_real, |all, (bounds, (line, step))| match bounds {
                Some((_, size)) => all & (((line + step) as u32) < size),
                None => all,
            });
        let at = select(is_real, line.offsets[factor] + step.offsets[factor], constant(0));
        select(is_real, self.factors[factor][at], constant(0))
    }

    pub(super) fn zero(&self) -> Value {
        constant(0).cast(wide(self.factors[A].dtype()))
    }

    /// Returns this thread's slice and the place of its result, in a launch that has one thread for
    /// each result in each slice.
    fn result(&self, slices: usize) -> (Value, Place) {
        let [inner, outer] = match self.rows.step(C).lt(&self.columns.step(C)) {
            true => [&self.rows, &self.columns],
            false => [&self.columns, &self.rows],
        };
        let at = unravel(thread(), &[slices, self.batch.len(), outer.len(), inner.len()]);
        let indices = [&self.batch, outer, inner].into_iter().zip(&at[1..]);
        let place = indices.fold(self.origin(), |place, (index, at)| {
            self.moved(&place, index, *at, constant(true))
        });
        (at[0], place)
    }

    fn term(&self, line: &Place, k: Value) -> Value {
        let step = self.moved(&self.nowhere(), &self.depth, k, constant(true));
        self.load(A, line, &step) * self.load(B, line, &step)
    }

    /// Computes one result in each thread, for products that are too thin for tiles.
    fn directly(&self, c: &mut Tensor, slices: Slices, epilogue: EpilogueFn<'_>) {
        let (slice, line) = self.result(slices.count);
        let (first, mut sum) = (slice * slices.depth, self.zero());
        for k in first..(first + slices.depth).min(self.depth.len()) {
            sum += self.term(&line, k);
        }
        c[slice * (c.len() / slices.count) + line.offsets[C]] = epilogue(sum, line.offsets[C]);
    }

    fn recompute(&self, c: &mut Tensor, is_inexact: Value) {
        let (_, line) = self.result(1);
        let found = c[line.offsets[C]];
        if is_inexact | (found - found).is_nan() {
            let mut sum = self.zero();
            for k in 0..self.depth.len() {
                sum += self.term(&line, k);
                if sum.is_nan() {
                    break;
                }
            }
            c[line.offsets[C]] = sum;
        }
    }
}

#[kernel(crate = "crate")]
fn apply_epilogue(c: &mut Tensor, sums: &Tensor, epilogue: EpilogueFn<'_>) {
    c[thread()] = epilogue(sums[thread()], thread());
}

impl Contraction {
    fn results(&self) -> usize {
        self.batch.len() * self.rows.len() * self.columns.len()
    }

    /// Recomputes the results in `c` that aren't finite, or all of them if the weights are a
    /// stencil.
    pub(super) fn mend(
        &self,
        job: Job<'_>,
        c: &Tensor,
        weights: Option<&Magnitudes>,
    ) -> Result<()> {
        let (c, extras) = (flat(c)?, weights.iter().flat_map(|weights| &weights.0));
        let reads = Vec::from_iter(self.factors.iter().chain(extras));
        job.launch(Grid::threads(self.results()), &[&c], &reads, || {
            self.recompute(&mut c.clone(), weights.map_or(constant(false), is_stencil))
        })
    }

    /// Fills `c`, which is row-major. `epilogue` may read `extras`. If `is_whole`, this contraction is all of
    /// `c`, and so its depth can be sliced.
    pub(super) fn run(
        &self,
        job: Job<'_>,
        c: &Tensor,
        is_whole: bool,
        extras: &[&Tensor],
        epilogue: EpilogueFn<'_>,
    ) -> Result<()> {
        let (tiling, depth) = (Tiling::new(self, job.target()), self.depth.len());
        let threads = tiling.map_or(self.results(), |tiling| tiling.threads(self));
        let wanted = (FULL / threads.max(1)).min(depth / MIN_DEPTH).max(depth.div_ceil(MAX_DEPTH));
        let slice_depth = depth
            .div_ceil(if is_whole { wanted.max(1) } else { 1 })
            .max(1)
            .next_multiple_of(Tiling::DEPTH);
        let slices = Slices { count: depth.div_ceil(slice_depth).max(1), depth: slice_depth };
        let launch = |out: &Tensor, extras: &[&Tensor], epilogue: EpilogueFn<'_>| {
            let (reads, out) = ([&self.factors.each_ref()[..], extras].concat(), flat(out)?);
            let grid = tiling
                .map_or(Grid::threads(threads * slices.count), |tiling| tiling.grid(self, slices));
            job.launch(grid, &[&out], &reads, || match tiling {
                Some(tiling) => tiling.multiply(self, &mut out.clone(), slices, epilogue),
                None => self.directly(&mut out.clone(), slices, epilogue),
            })
        };
        if slices.count == 1 {
            return launch(c, extras, epilogue);
        }
        let parts = job.blank(&[slices.count, c.len()], wide(c.dtype()))?;
        launch(&parts, &[], &|sum, _| sum)?;
        let sums = job.fold(&[&parts], &[0], &Fold::sums::<1>(parts.dtype()))?.remove(0);
        job.launch(Grid::threads(c.len()), &[c], &[&[&sums], extras].concat(), || {
            apply_epilogue(&mut c.clone(), &sums, epilogue)
        })
    }
}
