//! The Fourier transform of `N` real samples, arranged so that spectra multiply as real numbers.
//!
//! A complex product takes three real ones: of the real parts, of the imaginary parts, and of their
//! sums. So each complex frequency becomes three points, and the two real frequencies one each.

use super::sweep::{Formulas, Line};
use crate::Float;
use crate::simd::{Simd, Vector};

/// The FFT algorithm for tiles of `N` samples, where `N` is 16 or 32.
#[derive(Clone, Copy)]
pub(super) struct Fourier<const N: usize>;

pub(super) const fn points(samples: usize) -> usize {
    2 + 3 * (samples / 2 - 1)
}

/// `cos(2πk / 32)`.
const COSINES: [f64; 9] = [
    1.0,
    0.980_785_280_403_230_4,
    0.923_879_532_511_286_7,
    0.831_469_612_302_545_2,
    std::f64::consts::FRAC_1_SQRT_2,
    0.555_570_233_019_602_2,
    0.382_683_432_365_089_8,
    0.195_090_322_016_128_25,
    0.0,
];

/// A loop that is certain to be unrolled, so that the vectors that it indexes stay in registers.
macro_rules! unrolled {
    ($index:ident < $end:ident, $body:block) => {
        unrolled!(@ $index, $end, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)
    };
    (@ $index:ident, $end:ident, $body:block, $($value:literal)*) => {$(
        if const { $value < $end } {
            let $index = $value % $end;
            $body
        }
    )*};
}

impl<const N: usize> Fourier<N> {
    /// The bit-reversal permutation that orders the samples for the first stage. It is its own
    /// inverse.
    const SCRAMBLED: [usize; N] = {
        let (mut places, mut index) = ([0; N], 0);
        while index < N {
            places[index] = index.reverse_bits() >> (usize::BITS - N.ilog2());
            index += 1;
        }
        places
    };

    /// Returns a line's spectrum, with frequency `f`'s real part at `f` and imaginary part at
    /// `N - f`.
    #[inline(always)]
    fn spectrum<T: Float, S: Simd<T>>(line: &Line<'_, T, S>) -> [S::Vector; N] {
        let mut x = [line.load(0); N];
        unrolled!(place < N, { x[place] = line.load(Self::SCRAMBLED[place]) });
        Self::stage::<T, S, 2, false>(&mut x);
        Self::stage::<T, S, 4, false>(&mut x);
        Self::stage::<T, S, 8, false>(&mut x);
        Self::stage::<T, S, 16, false>(&mut x);
        Self::stage::<T, S, 32, false>(&mut x);
        x
    }

    /// Runs one butterfly stage, which merges the spectra of even and odd samples into spectra of
    /// `SIZE`. With `TRANSPOSED`, it applies the transpose of that linear map.
    #[inline(always)]
    fn stage<T: Float, S: Simd<T>, const SIZE: usize, const TRANSPOSED: bool>(
        x: &mut [S::Vector; N],
    ) {
        let half = SIZE / 2;
        for x in x.as_chunks_mut::<SIZE>().0 {
            (x[0], x[half]) = (x[0] + x[half], x[0] - x[half]);
            if SIZE >= 4 {
                x[half + half / 2] = -x[half + half / 2];
            }
            for f in 1..half / 2 {
                let angle = f * 32 / SIZE;
                let (cos, sin) = (T::from_f64(COSINES[angle]), T::from_f64(COSINES[8 - angle]));
                let (a, b, c, d) = (x[f], x[half - f], x[half + f], x[SIZE - f]);
                (x[f], x[half - f], x[half + f], x[SIZE - f]) = if TRANSPOSED {
                    let (re, im) = (a - b, c + d);
                    (a + b, d - c, re.scale_add(cos, im * -sin), im.scale_add(cos, re * sin))
                } else {
                    let (re, im) = (c.scale_add(cos, d * sin), d.scale_add(cos, c * -sin));
                    (a + re, a - re, im - b, b + im)
                };
            }
        }
    }
}

/// Points 0 and 1 are the real frequencies, and `3f - 1` to `3f + 1` belong to frequency `f`.
impl<const N: usize> Formulas for Fourier<N> {
    #[inline(always)]
    fn data<T: Float, S: Simd<T>>(line: &mut Line<'_, T, S>) {
        let (x, scale) = (Self::spectrum(line), T::from_f64(1.0 / N as f64));
        line.store(0, x[0] * scale);
        line.store(1, x[N / 2] * scale);
        for f in 1..N / 2 {
            // The scale is doubled to account for the conjugate frequency, which isn't stored.
            let (re, im) = (x[f] * (scale + scale), x[N - f] * (scale + scale));
            line.store(3 * f - 1, re - im);
            line.store(3 * f, -re - im);
            line.store(3 * f + 1, im);
        }
    }

    #[inline(always)]
    fn spread<T: Float, S: Simd<T>>(_: usize, line: &mut Line<'_, T, S>) {
        let x = Self::spectrum(line);
        line.store(0, x[0]);
        line.store(1, x[N / 2]);
        for f in 1..N / 2 {
            line.store(3 * f - 1, x[f]);
            line.store(3 * f, x[N - f]);
            line.store(3 * f + 1, x[f] + x[N - f]);
        }
    }

    #[inline(always)]
    fn collect<T: Float, S: Simd<T>>(_: usize, line: &mut Line<'_, T, S>) {
        let mut x = [line.load(0); N];
        x[N / 2] = line.load(1);
        for f in 1..N / 2 {
            let both = line.load(3 * f + 1);
            (x[f], x[N - f]) = (line.load(3 * f - 1) + both, line.load(3 * f) + both);
        }
        Self::stage::<T, S, 32, true>(&mut x);
        Self::stage::<T, S, 16, true>(&mut x);
        Self::stage::<T, S, 8, true>(&mut x);
        Self::stage::<T, S, 4, true>(&mut x);
        Self::stage::<T, S, 2, true>(&mut x);
        unrolled!(index < N, {
            if line.wants(index) {
                line.store_result(index, x[Self::SCRAMBLED[index]]);
            }
        });
    }
}
