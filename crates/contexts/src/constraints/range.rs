//! An interval of real numbers, whose ends are rounded outwards.

use std::f64::consts::{PI, TAU};
use std::ops::{Add, Div, Mul, Neg, Sub};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Range(pub(super) f64, pub(super) f64);

impl Range {
    pub(super) const ALL: Self = Self(f64::NEG_INFINITY, f64::INFINITY);
    pub(super) const NONNEGATIVE: Self = Self(0.0, f64::INFINITY);

    /// Widens both ends by `units` units in the last place. An end that is NaN becomes infinite.
    fn outwards(self, units: usize) -> Self {
        let Self(low, high) =
            (0..units).fold(self, |Self(low, high), _| Self(low.next_down(), high.next_up()));
        Self(low.max(f64::NEG_INFINITY), high.min(f64::INFINITY))
    }

    pub(super) fn meet(self, other: Self) -> Option<Self> {
        Some(Self(self.0.max(other.0), self.1.min(other.1)))
            .filter(|overlap| overlap.0 <= overlap.1)
    }

    pub(super) fn hull(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    pub(super) fn is_within(self, other: Self) -> bool {
        other.0 <= self.0 && self.1 <= other.1
    }

    pub(super) fn holds(self, x: f64) -> bool {
        Self(x, x).is_within(self)
    }

    pub(super) fn width(self) -> f64 {
        self.1 - self.0
    }

    pub(super) fn abs(self) -> Self {
        Self(self.0.max(-self.1).max(0.0), self.1.max(-self.0))
    }

    /// Returns the range's image under a nondecreasing function, which `libm` must compute to
    /// within a few units in the last place.
    pub(super) fn under(self, function: fn(f64) -> f64) -> Self {
        Self(function(self.0), function(self.1)).outwards(4)
    }

    /// Returns the range's image under `function`, which is a cosine shifted right by `phase`.
    pub(super) fn wave(self, function: fn(f64) -> f64, phase: f64) -> Self {
        let reaches = |peak: f64| {
            let turns = (self - Self(peak, peak).outwards(2)) / Self(TAU, TAU).outwards(1);
            turns.1.floor() >= turns.0
        };
        let (a, b) = (function(self.0), function(self.1));
        let ends = Self(a.min(b), a.max(b)).outwards(4);
        Self(
            if reaches(phase + PI) { -1.0 } else { ends.0 },
            if reaches(phase) { 1.0 } else { ends.1 },
        )
    }

    /// Returns the hull of `function` at the four pairs of ends. A NaN, as from `0 × ∞`, counts as
    /// 0.
    fn corners(self, other: Self, function: fn(f64, f64) -> f64) -> Self {
        let all = [(self.0, other.0), (self.0, other.1), (self.1, other.0), (self.1, other.1)]
            .map(|(a, b)| function(a, b));
        let points = all.into_iter().map(|x| if x.is_nan() { Self(0.0, 0.0) } else { Self(x, x) });
        points.fold(Self(f64::INFINITY, f64::NEG_INFINITY), Self::hull).outwards(1)
    }
}

impl Neg for Range {
    type Output = Self;

    fn neg(self) -> Self {
        Self(-self.1, -self.0)
    }
}

impl Add for Range {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1).outwards(1)
    }
}

impl Sub for Range {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Mul for Range {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.corners(other, |a, b| a * b)
    }
}

impl Div for Range {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        if other.holds(0.0) { Self::ALL } else { self.corners(other, |a, b| a / b) }
    }
}
