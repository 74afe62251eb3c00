//! Applying a one-dimensional transform to many lines of vectors.
#![expect(unsafe_code, reason = "bounds are checked once for each sweep, not for each vector")]

use std::marker::PhantomData;
use std::ops::Range;

use crate::Float;
use crate::gemm::Output;
use crate::simd::{Simd, Vector, for_lanes, prefetch};

/// How far past each access to prefetch, in bytes. That is where the next channels or the next tile
/// are, and a transform touches too many streams at once for the processor to follow them.
const LEAD: usize = 256;

/// The three linear maps of a fast algorithm for `y[j] = Σ w[t] x[j + t]`, which is
/// `y = collect(spread(w) ⊙ data(x))`. Since `collect` is the transpose of `spread`, the weight
/// gradient is `collect(spread(dy) ⊙ data(x))`.
pub(super) trait Formulas {
    /// Transforms the input samples of a tile to points.
    fn data<T: Float, S: Simd<T>>(line: &mut Line<'_, T, S>);
    /// Transforms `len` taps or outputs to points.
    fn spread<T: Float, S: Simd<T>>(len: usize, line: &mut Line<'_, T, S>);
    /// Transforms points back to `len` outputs or taps.
    fn collect<T: Float, S: Simd<T>>(len: usize, line: &mut Line<'_, T, S>);
}

/// Which of the [`Formulas`] to apply, with its `len`.
#[derive(Clone, Copy)]
pub(super) enum Map {
    Data,
    Spread(usize),
    Collect(usize),
}

/// A one-dimensional transform of `lines` lines. Each element of a line holds as many channels as
/// `to` has columns.
pub(super) struct Sweep<'a, T> {
    pub(super) lines: usize,
    /// The source, which starts at element `present.start` of the first line. The elements outside
    /// `present` are zero.
    pub(super) from: &'a [T],
    pub(super) present: Range<usize>,
    /// The distances in `from` between elements and between lines.
    pub(super) from_steps: [usize; 2],
    pub(super) to: Output<'a, T>,
    /// The number of elements that are written in each line.
    pub(super) wanted: usize,
    /// The distances, in rows of `to`, between elements and between lines.
    pub(super) to_steps: [usize; 2],
}

impl<T: Float> Sweep<'_, T> {
    /// Applies `map` to every line, and returns whether every value passed to
    /// [`Line::store_result`] was finite.
    #[inline(always)]
    pub(super) fn run<S: Simd<T>, F: Formulas>(&mut self, simd: S, map: Map) -> bool {
        macro_rules! each_line {
            ($formula:expr) => {
                simd.enter_apart(
                    #[inline(always)]
                    || {
                        self.each_line(
                            simd,
                            #[inline(always)]
                            $formula,
                        )
                    },
                )
            };
        }
        match map {
            Map::Data => each_line!(|line| F::data(line)),
            Map::Spread(len) => each_line!(|line| F::spread(len, line)),
            Map::Collect(len) => each_line!(|line| F::collect(len, line)),
        }
    }

    #[inline(always)]
    fn each_line<S: Simd<T>>(&mut self, simd: S, formula: impl Fn(&mut Line<'_, T, S>)) -> bool {
        let Self { lines, from, from_steps, wanted, to_steps, .. } = *self;
        let (present, channels) = (self.present.clone(), self.to.columns());
        if lines == 0 || wanted == 0 {
            return true;
        }
        let last =
            |count: usize, [element, line]: [usize; 2]| (count - 1) * element + (lines - 1) * line;
        assert!(present.is_empty() || last(present.len(), from_steps) + channels <= from.len());
        assert!(present.end < 64 && last(wanted, to_steps) < self.to.rows());
        let ((to, pitch), epilogue) = (self.to.as_raw(), self.to.epilogue().unwrap_or_default());
        let from = from.as_ptr().wrapping_sub(present.start * from_steps[0]);

        let mut line = Line {
            simd,
            from,
            from_step: from_steps[0],
            present: ((1 << present.len()) - 1) << present.start,
            to,
            to_step: to_steps[0] * pitch,
            wanted,
            lanes: 0,
            bias: simd.zero(),
            residual: None,
            bounds: epilogue.bounds(),
            poison: simd.zero(),
            borrow: PhantomData,
        };
        for index in 0..lines {
            for_lanes!(S, channels, |lanes| {
                line.from = from.wrapping_add(index * from_steps[1] + lanes().start);
                let first = index * to_steps[1] * pitch + lanes().start;
                line.to = to.wrapping_add(first);
                line.residual = epilogue.residual.map(|all| all.get(first..).unwrap_or_default());
                line.lanes = lanes().end - lanes().start;
                if let Some(bias) = epilogue.bias {
                    line.bias = simd.load_some(&bias[lanes()]);
                }
                formula(&mut line);
            });
        }
        !line.poison.has_nan()
    }
}

/// One vector's worth of channels along one line.
pub(super) struct Line<'a, T: Float, S: Simd<T>> {
    simd: S,
    from: *const T,
    from_step: usize,
    /// A bit mask of the elements that are stored in the source. The others read as zero.
    present: u64,
    to: *mut T,
    to_step: usize,
    wanted: usize,
    lanes: usize,
    bias: S::Vector,
    residual: Option<&'a [T]>,
    bounds: Option<[T; 2]>,
    /// The sum of zero times every result, which becomes NaN once any result isn't finite.
    poison: S::Vector,
    borrow: PhantomData<&'a mut [T]>,
}

impl<T: Float, S: Simd<T>> Line<'_, T, S> {
    #[inline(always)]
    pub(super) fn load(&self, index: usize) -> S::Vector {
        if index >= 64 || self.present >> index & 1 == 0 {
            return self.simd.zero();
        }
        let start = self.from.wrapping_add(index * self.from_step);
        prefetch(start.addr() + LEAD);
        // SAFETY: `each_line` checked that every present element lies in the source.
        unsafe { self.simd.read_some(start, self.lanes) }
    }

    #[inline(always)]
    pub(super) fn load_all<const N: usize>(&self) -> [S::Vector; N] {
        let mut all = [self.simd.zero(); N];
        for (index, vector) in all.iter_mut().enumerate() {
            *vector = self.load(index);
        }
        all
    }

    #[inline(always)]
    pub(super) fn wants(&self, index: usize) -> bool {
        index < self.wanted
    }

    #[inline(always)]
    pub(super) fn store(&mut self, index: usize, vector: S::Vector) {
        assert!(self.wants(index));
        let start = self.to.wrapping_add(index * self.to_step);
        prefetch(start.addr() + LEAD);
        // SAFETY: `each_line` checked that every wanted element lies in the output, which it holds.
        unsafe { self.simd.write_some(vector, start, self.lanes) };
    }

    /// Stores a result of the convolution, after the output's epilogue.
    #[inline(always)]
    pub(super) fn store_result(&mut self, index: usize, vector: S::Vector) {
        self.poison += vector * T::ZERO;
        let mut sum = vector + self.bias;
        if let Some(residual) = self.residual {
            let terms = &residual[index * self.to_step..][..self.lanes];
            prefetch(terms.as_ptr().addr() + LEAD);
            sum += self.simd.load_some(terms);
        }
        if let Some(bounds) = self.bounds {
            sum = self.simd.clamp(sum, bounds);
        }
        self.store(index, sum);
    }
}
