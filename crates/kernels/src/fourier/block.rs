//! Several complex signals side by side, and the SIMD steps that transform them together.

use crate::simd::{Simd, lanes, vectorized};
use crate::{Buffer, Complex, Float, Result};

/// The sizes of butterfly that [`Block::pass`] has, in the order that a plan uses them.
pub(super) const RADICES: [usize; 5] = [4, 2, 3, 5, 7];

/// The real parts and the imaginary parts of `width` signals, each as `[rows, width]`.
///
/// A row is at most one vector, and may be less. Every step still loads and stores whole vectors: it
/// writes to the spare planes in ascending order, so each store replaces the surplus lanes of the
/// one before. The planes end with room for the last surplus.
pub(super) struct Block<T> {
    pub(super) planes: [Buffer<T>; 2],
    spare: [Buffer<T>; 2],
    pub(super) width: usize,
}

impl<T: Float> Block<T> {
    pub(super) fn new(rows: usize, width: usize) -> Result<Self> {
        let plane = || {
            let mut plane = Buffer::new(rows * width + lanes::<T>())?;
            plane.fill(T::ZERO);
            Result::Ok(plane)
        };
        Ok(Self { planes: [plane()?, plane()?], spare: [plane()?, plane()?], width })
    }

    /// Runs a step from the planes to the spare ones, and then swaps them.
    fn step(&mut self, step: impl FnOnce(Source<'_, T>, Target<'_, T>)) {
        let ([re, im], [new_re, new_im]) = (&self.planes, &mut self.spare);
        step(Source(re, im), Target(new_re, new_im));
        std::mem::swap(&mut self.planes, &mut self.spare);
    }

    /// Runs one pass of Stockham's algorithm, which cuts each of `count` interleaved transforms
    /// into `radix` shorter ones. `roots` has all the roots of unity of the whole length.
    pub(super) fn pass(&mut self, radix: usize, count: usize, roots: &[Complex<T>]) {
        let stride = count * self.width;
        self.step(|from, to| {
            vectorized!(simd => match radix {
                2 => pass::<T, _, 2>(simd, roots, [count, stride], from, to),
                3 => pass::<T, _, 3>(simd, roots, [count, stride], from, to),
                4 => pass::<T, _, 4>(simd, roots, [count, stride], from, to),
                5 => pass::<T, _, 5>(simd, roots, [count, stride], from, to),
                7 => pass::<T, _, 7>(simd, roots, [count, stride], from, to),
                _ => unreachable!("a plan only has the RADICES"),
            })
        });
    }

    /// Multiplies each row, or its conjugate, by its factor. Rows without a factor are lost.
    pub(super) fn multiply(&mut self, factors: &[Complex<T>], conjugates: bool) {
        let width = self.width;
        self.step(|from, mut to| {
            vectorized!(simd => for (row, &factor) in factors.iter().enumerate() {
                let value = from.load(simd, row * width);
                let value = if conjugates { value.conj() } else { value };
                to.store(simd, row * width, value * splat(simd, factor));
            })
        });
    }

    /// Makes row `k` into `(a + b) + factors[k] × (a - b)`, where `a` is that row and `b` is the
    /// conjugate of the row as far from the last factor's as `k` is from the first.
    pub(super) fn mix_with_mirror(&mut self, factors: &[Complex<T>]) {
        let (width, last) = (self.width, factors.len() - 1);
        self.step(|from, mut to| {
            vectorized!(simd => for (row, &factor) in factors.iter().enumerate() {
                let (a, b) = (from.load(simd, row * width), from.load(simd, (last - row) * width));
                to.store(simd, row * width, a + b.conj() + splat(simd, factor) * (a - b.conj()));
            })
        });
    }
}

#[derive(Clone, Copy)]
struct Source<'a, T>(&'a [T], &'a [T]);

impl<T: Float> Source<'_, T> {
    #[inline(always)]
    fn load<S: Simd<T>>(self, simd: S, at: usize) -> Complex<S::Vector> {
        Complex::new(simd.load(&self.0[at..]), simd.load(&self.1[at..]))
    }
}

struct Target<'a, T>(&'a mut [T], &'a mut [T]);

impl<T: Float> Target<'_, T> {
    #[inline(always)]
    fn store<S: Simd<T>>(&mut self, simd: S, at: usize, value: Complex<S::Vector>) {
        simd.store(value.re, &mut self.0[at..]);
        simd.store(value.im, &mut self.1[at..]);
    }
}

#[inline(always)]
fn splat<T: Float, S: Simd<T>>(simd: S, value: Complex<T>) -> Complex<S::Vector> {
    Complex::new(simd.splat(value.re), simd.splat(value.im))
}

/// Reads `[RADIX, groups, stride]`, and writes `[groups, RADIX, stride]`.
#[inline(always)]
fn pass<T: Float, S: Simd<T>, const RADIX: usize>(
    simd: S,
    roots: &[Complex<T>],
    [count, stride]: [usize; 2],
    from: Source<'_, T>,
    mut to: Target<'_, T>,
) {
    let zeros = [Complex::new(simd.zero(), simd.zero()); RADIX];
    let (groups, mut unit) = (roots.len() / count / RADIX, zeros);
    for (k, root) in unit.iter_mut().enumerate() {
        *root = splat(simd, roots[k * groups * count]);
    }
    for group in 0..groups {
        let mut twiddles = zeros;
        for (k, twiddle) in twiddles.iter_mut().enumerate().skip(1) {
            *twiddle = splat(simd, roots[k * group * count]);
        }
        for vector in 0..stride.div_ceil(S::LANES) {
            // The last vector overlaps the one before, since the next run may be written already.
            let start = (vector * S::LANES).min(stride.saturating_sub(S::LANES));
            let mut values = zeros;
            for (k, value) in values.iter_mut().enumerate() {
                *value = from.load(simd, (k * groups + group) * stride + start);
            }
            butterfly::<T, S, RADIX>(&mut values, &unit);
            for (k, &value) in values.iter().enumerate() {
                let value = if k == 0 || group == 0 { value } else { value * twiddles[k] };
                to.store(simd, (group * RADIX + k) * stride + start, value);
            }
        }
    }
}

/// Replaces `values` with their transform. `unit` has the roots of unity of their number.
#[inline(always)]
fn butterfly<T: Float, S: Simd<T>, const RADIX: usize>(
    values: &mut [Complex<S::Vector>; RADIX],
    unit: &[Complex<S::Vector>; RADIX],
) {
    match &mut values[..] {
        [a, b] => (*a, *b) = (*a + *b, *a - *b),
        [a, b, c, d] => {
            let (even, odd) = ([*a + *c, *a - *c], [*b + *d, (*b - *d).times_minus_i()]);
            (*a, *b) = (even[0] + odd[0], even[1] + odd[1]);
            (*c, *d) = (even[0] - odd[0], even[1] - odd[1]);
        }
        // For an odd radix, values and results pair up as `k` and `RADIX - k`, whose roots are conjugate.
        _ => {
            let (first, mut sums, mut differences) = (values[0], *values, *values);
            for j in 1..RADIX.div_ceil(2) {
                sums[j] = values[j] + values[RADIX - j];
                differences[j] = (values[j] - values[RADIX - j]).times_minus_i();
                values[0] = values[0] + sums[j];
            }
            for k in 1..RADIX.div_ceil(2) {
                let mut even = first + scaled(sums[1], unit[k].re);
                let mut odd = scaled(differences[1], unit[k].im);
                for j in 2..RADIX.div_ceil(2) {
                    even = even + scaled(sums[j], unit[j * k % RADIX].re);
                    odd = odd + scaled(differences[j], unit[j * k % RADIX].im);
                }
                (values[k], values[RADIX - k]) = (even - odd, even + odd);
            }
        }
    }
}

#[inline(always)]
fn scaled<V: Copy + std::ops::Mul<Output = V>>(value: Complex<V>, factor: V) -> Complex<V> {
    Complex::new(value.re * factor, value.im * factor)
}
