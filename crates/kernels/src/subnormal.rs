//! Keeping subnormal numbers away from multiplies.
//!
//! Many x86 CPUs take over a hundred cycles for a multiply that meets a subnormal, and weights and
//! gradients do decay into that range. The CPU has a mode that treats them as zero, but it is
//! undefined behaviour to run Rust code in it. So the kernels flush them to zero themselves:
//!
//! - An operand that is packed is flushed as it is copied, by [`Matrix::pack_to`].
//! - An operand that is read where it lies is sampled, because a further pass over it would slow
//!   every ordinary product. If the sample has a subnormal, a flushed copy takes its place.
//! - Softmax, the LSTM and the optimisers make tiny numbers out of ordinary ones, so they
//!   [`flush`] what they write.

use crate::error::volume;
use crate::gemm::Matrix;
use crate::simd::vectorized;
use crate::threads::{self, GRAIN};
use crate::{Buffer, Float, Result};

/// The neighbouring elements that are sampled together: a cache line of `f32`s.
const RUN: usize = 16;

/// Returns zero if the magnitude of `value` is below `floor`, and otherwise `value`, even a NaN.
#[inline(always)]
pub(crate) fn flush_below<T: Float>(value: T, floor: T) -> T {
    if value.magnitude() < floor { T::ZERO } else { value }
}

/// Returns zero if `value` is subnormal, and otherwise `value`.
#[inline(always)]
pub(crate) fn flush<T: Float>(value: T) -> T {
    flush_below(value, T::SMALLEST_NORMAL)
}

/// [`flush`] for state that shrinks with every step, such as a momentum.
///
/// A multiply that underflows is as slow as one that meets a subnormal, and such state would spend
/// many steps just above that range. So it becomes zero while its product with any factor down to
/// the type's epsilon is still normal: below about 10⁻³¹ in `f32`.
#[inline(always)]
pub(crate) fn flush_decayed<T: Float>(value: T) -> T {
    flush_below(value, decayed_floor())
}

#[inline(always)]
pub(crate) fn decayed_floor<T: Float>() -> T {
    T::SMALLEST_NORMAL / T::EPSILON
}

/// Returns a copy in which the subnormals are zero.
pub(crate) fn flushed_copy<T: Float>(values: &[T]) -> Result<Buffer<T>> {
    let mut copy = Buffer::new(values.len())?;
    threads::for_each(values.chunks(GRAIN).zip(copy.chunks_mut(GRAIN)), |(from, to)| {
        vectorized!(for (to, &value) in to.iter_mut().zip(from) {
            *to = flush(value);
        });
    });
    Ok(copy)
}

/// Returns `values`, or a flushed copy in `scratch` if a sample of them has a subnormal.
pub(crate) fn without_subnormals<'a, T: Float>(
    values: &'a [T],
    scratch: &'a mut Buffer<T>,
) -> Result<&'a [T]> {
    if !Matrix::row_major(values, 1, values.len())?.sample_has_subnormal() {
        return Ok(values);
    }
    *scratch = flushed_copy(values)?;
    Ok(scratch)
}

impl<'a, T: Float> Matrix<'a, T> {
    /// Returns the matrix, or a flushed copy in `scratch` if a sample of it has a subnormal.
    pub(crate) fn without_subnormals(self, scratch: &'a mut Buffer<T>) -> Result<Self> {
        if self.sample_has_subnormal() { self.flushed_copy(scratch) } else { Ok(self) }
    }

    /// A row-major copy in which the subnormals are zero.
    pub(crate) fn flushed_copy(self, scratch: &'a mut Buffer<T>) -> Result<Self> {
        let copy = scratch.resized(volume(&[self.rows, self.columns])?)?;
        self.pack_to(copy, self.columns);
        Ok(Self::with_pitch(copy, self.rows, self.columns, self.columns))
    }

    /// Returns whether a sample of the elements contains a subnormal. The sample depends only on
    /// the sizes and strides, so results are reproducible.
    ///
    /// The sample grows as the square root of the size. So it is an ever smaller share of the work,
    /// and yet it finds ever rarer subnormals where they would waste the most time.
    pub(crate) fn sample_has_subnormal(self) -> bool {
        let Self { data, rows, columns, strides: [pitch, step] } =
            if self.strides[1] == 1 { self } else { self.transposed() };
        if rows == 0 || columns == 0 {
            return false;
        }
        let samples = (rows.saturating_mul(columns).isqrt() / RUN + 1) as u64;
        (1..=samples).fold(false, |found, sample| {
            let [row, run] = scattered(sample, [rows, columns.div_ceil(RUN)]);
            let rest = &data[row * pitch + run * RUN * step..];
            let len = if step == 1 { RUN.min(columns - run * RUN) } else { 1 };
            rest[..len].iter().fold(found, |found, &value| found | is_subnormal(value))
        })
    }
}

#[inline(always)]
fn is_subnormal<T: Float>(value: T) -> bool {
    (value.magnitude() < T::SMALLEST_NORMAL) & (value != T::ZERO)
}

/// Returns a point of a low-discrepancy sequence over a grid. The steps are irrational fractions of
/// the sides, so it covers images and channels evenly, where a fixed stride could visit one channel
/// alone.
fn scattered(index: u64, sides: [usize; 2]) -> [usize; 2] {
    /// The fractional parts of √2 and of the golden ratio, in 64-bit fixed point.
    const STEPS: [u64; 2] = [0x6A09_E667_F3BC_C909, 0x9E37_79B9_7F4A_7C15];
    [0, 1].map(|axis| {
        let share = index.wrapping_mul(STEPS[axis]);
        ((u128::from(share) * sides[axis] as u128) >> u64::BITS) as usize
    })
}
