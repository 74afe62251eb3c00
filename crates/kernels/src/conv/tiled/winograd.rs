//! Winograd's minimal filtering, by evaluation and interpolation at 0, ∞ and pairs of points `±p`.
//!
//! With `N` points it gives `N - r + 1` outputs of an `r`-tap filter from `N` multiplies. Only the
//! data's transform interpolates, so one set of points serves every kernel size.

use super::sweep::{Formulas, Line};
use crate::Float;
use crate::simd::{Simd, Vector};

/// The Winograd algorithm with `N` points, where `N` is 4, 6, 7 or 8. An odd `N` omits ∞.
#[derive(Clone, Copy)]
pub(super) struct Winograd<const N: usize>;

const MAX_PAIRS: usize = 3;

/// A polynomial in `x²`, lowest power first.
type Even = [f64; MAX_PAIRS + 1];

impl<const N: usize> Winograd<N> {
    const PAIRS: usize = (N - 1) / 2;
    const HAS_INFINITY: bool = N.is_multiple_of(2);

    /// The positive points. Rounding error grows with their powers and with their closeness, so
    /// they lie on both sides of 1. For six points, these have a third of the error of 1 and 2.
    const POINTS: [f64; MAX_PAIRS] = match N {
        4 => [1.0, 0.0, 0.0],
        6 => [0.625, 1.5, 0.0],
        _ => [0.5, 1.0, 2.0],
    };

    /// `∏ (x² - p²)` over every pair but `skipped`.
    const fn vanishing(skipped: usize) -> Even {
        let (mut product, mut pair) = ([1.0, 0.0, 0.0, 0.0], 0);
        while pair < Self::PAIRS {
            if pair != skipped {
                let ([a, b, c, d], root) = (product, Self::POINTS[pair] * Self::POINTS[pair]);
                product = [-root * a, a - root * b, b - root * c, c - root * d];
            }
            pair += 1;
        }
        product
    }

    /// The coefficients of the odd inputs for the point at ∞. Up to a factor, they are also the
    /// coefficients of the even inputs for the point at 0.
    const ENDS: Even = Self::vanishing(usize::MAX);

    /// For each pair, the weights of the inputs `2, 4, …` in the Lagrange polynomial of `±p`. Those
    /// of the inputs `1, 3, …` are `±p` times as much.
    const LAGRANGE: [Even; MAX_PAIRS] = {
        let (mut all, mut pair) = ([[0.0; MAX_PAIRS + 1]; MAX_PAIRS], 0);
        while pair < Self::PAIRS {
            let ([a, b, c, d], x) =
                (Self::vanishing(pair), Self::POINTS[pair] * Self::POINTS[pair]);
            let at_point = 2.0 * x * (a + x * (b + x * (c + x * d)));
            all[pair] = [a / at_point, b / at_point, c / at_point, d / at_point];
            pair += 1;
        }
        all
    };
}

/// `Σ weight(k) × term(k)` for `k` below `count`.
#[inline(always)]
fn combine<T: Float, S: Simd<T>>(
    count: usize,
    weight: impl Fn(usize) -> f64,
    term: impl Fn(usize) -> S::Vector,
) -> S::Vector {
    let mut sum = term(0) * T::from_f64(weight(0));
    for k in 1..count {
        sum = term(k).scale_add(T::from_f64(weight(k)), sum);
    }
    sum
}

/// Point 0 is at 0, points `2i + 1` and `2i + 2` are the `i`th pair, and any last is at ∞.
impl<const N: usize> Formulas for Winograd<N> {
    #[inline(always)]
    fn data<T: Float, S: Simd<T>>(line: &mut Line<'_, T, S>) {
        let x: [_; N] = line.load_all();
        let terms = Self::PAIRS + 1;
        line.store(0, combine::<T, S>(terms, |k| Self::ENDS[k] / Self::ENDS[0], |k| x[2 * k]));
        for pair in 0..Self::PAIRS {
            let (weights, p) = (Self::LAGRANGE[pair], Self::POINTS[pair]);
            let even = combine::<T, S>(Self::PAIRS, |k| weights[k], |k| x[2 * k + 2]);
            let odd = combine::<T, S>(Self::PAIRS, |k| weights[k] * p, |k| x[2 * k + 1]);
            line.store(2 * pair + 1, even + odd);
            line.store(2 * pair + 2, even - odd);
        }
        if Self::HAS_INFINITY {
            // Start from the highest power, whose coefficient is 1.
            let last = Self::PAIRS;
            line.store(
                N - 1,
                combine::<T, S>(terms, |k| Self::ENDS[last - k], |k| x[N - 1 - 2 * k]),
            );
        }
    }

    #[inline(always)]
    fn spread<T: Float, S: Simd<T>>(len: usize, line: &mut Line<'_, T, S>) {
        let x: [_; N] = line.load_all();
        line.store(0, x[0]);
        for pair in 0..Self::PAIRS {
            let p = Self::POINTS[pair];
            let even = combine::<T, S>(N / 2, |k| p.powi(2 * k as i32), |k| x[2 * k]);
            let odd = combine::<T, S>(Self::PAIRS, |k| p.powi(2 * k as i32 + 1), |k| x[2 * k + 1]);
            line.store(2 * pair + 1, even + odd);
            line.store(2 * pair + 2, even - odd);
        }
        if Self::HAS_INFINITY {
            line.store(N - 1, line.load(len - 1));
        }
    }

    #[inline(always)]
    fn collect<T: Float, S: Simd<T>>(len: usize, line: &mut Line<'_, T, S>) {
        let x: [_; N] = line.load_all();
        let (mut sums, mut differences) = ([x[0]; MAX_PAIRS], [x[0]; MAX_PAIRS]);
        for pair in 0..Self::PAIRS {
            sums[pair] = x[2 * pair + 1] + x[2 * pair + 2];
            differences[pair] = x[2 * pair + 1] - x[2 * pair + 2];
        }
        // The loop is unrolled by a macro, so that each power is a constant.
        macro_rules! outputs {
            ($($k:literal)*) => {$(
                if $k < N - 1 && line.wants($k) {
                    let terms = if $k % 2 == 0 { sums } else { differences };
                    let power = |pair: usize| Self::POINTS[pair].powi($k);
                    let value = combine::<T, S>(Self::PAIRS, power, |pair| terms[pair]);
                    let end = if $k == 0 { Some(x[0]) } else { (Self::HAS_INFINITY && $k + 1 == len).then_some(x[N - 1]) };
                    line.store_result($k, if let Some(end) = end { value + end } else { value });
                }
            )*};
        }
        outputs!(0 1 2 3 4 5 6);
    }
}
