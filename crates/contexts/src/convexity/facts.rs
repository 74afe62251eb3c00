//! What is known of every element of a tensor, as a function of the variables, and how that composes.

use std::sync::Arc;

/// Two claims that are each other's mirror image, such as *convex* and *concave*. Both or neither may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pair {
    pub(super) up: bool,
    pub(super) down: bool,
}

pub(super) const BOTH: Pair = Pair { up: true, down: true };
pub(super) const UP: Pair = Pair { up: true, down: false };
pub(super) const DOWN: Pair = Pair { up: false, down: true };
pub(super) const NEITHER: Pair = Pair { up: false, down: false };

impl Pair {
    pub(super) fn and(self, other: Self) -> Self {
        Self { up: self.up && other.up, down: self.down && other.down }
    }

    pub(super) fn or(self, other: Self) -> Self {
        Self { up: self.up || other.up, down: self.down || other.down }
    }

    /// Returns the claims that still hold after multiplying by a factor whose sign is `direction`,
    /// or applying a function with that monotonicity.
    pub(super) fn through(self, direction: Self) -> Self {
        match direction {
            _ if self == BOTH => BOTH,
            BOTH => BOTH,
            UP => self,
            DOWN => Self { up: self.down, down: self.up },
            _ => NEITHER,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Facts {
    /// `up` means convex, and `down` means concave.
    pub(super) curvature: Pair,
    /// `up` means nonnegative, and `down` means nonpositive.
    pub(super) sign: Pair,
    /// `up` means nondecreasing in every variable, and `down` means nonincreasing.
    pub(super) slope: Pair,
    /// Whether its square root is convex, as that of a sum of squares is.
    pub(super) has_convex_root: bool,
    /// Whether its logarithm is convex, as that of a sum of exponentials is.
    pub(super) has_convex_log: bool,
    /// A description of the op at which the curvature became unknown.
    pub(super) culprit: Option<Arc<str>>,
}

/// The properties of a function of one input, over the values that this input may have.
#[derive(Clone, Copy)]
pub(super) struct Atom {
    pub(super) curvature: Pair,
    pub(super) direction: Pair,
    pub(super) sign: Pair,
}

impl Facts {
    pub(super) fn new(curvature: Pair, sign: Pair, slope: Pair) -> Self {
        Self {
            curvature,
            sign,
            slope,
            has_convex_root: false,
            has_convex_log: false,
            culprit: None,
        }
    }

    pub(super) fn constant(values: &[f64]) -> Self {
        let sign =
            Pair { up: values.iter().all(|&x| x >= 0.0), down: values.iter().all(|&x| x <= 0.0) };
        Self { has_convex_root: sign.up, has_convex_log: sign.up, ..Self::new(BOTH, sign, BOTH) }
    }

    /// Returns the facts for a sum of the two, or for a choice between them that doesn't depend on
    /// the variables.
    pub(super) fn plus(&self, other: &Self) -> Self {
        Self {
            has_convex_root: self.has_convex_root && other.has_convex_root,
            has_convex_log: self.has_convex_log && other.has_convex_log,
            ..Self::new(
                self.curvature.and(other.curvature),
                self.sign.and(other.sign),
                self.slope.and(other.slope),
            )
        }
    }

    /// Returns the facts after a linear map whose weights have this sign.
    pub(super) fn scaled(&self, weights: Pair) -> Self {
        Self {
            has_convex_root: self.has_convex_root && weights.up,
            has_convex_log: self.has_convex_log && weights.up,
            ..Self::new(
                self.curvature.through(weights),
                self.sign.through(weights),
                self.slope.through(weights),
            )
        }
    }

    /// The composition rule of disciplined convex programming (Grant, Boyd and Ye, 2006).
    pub(super) fn under(&self, Atom { curvature, direction, sign }: Atom) -> Self {
        Self::new(
            curvature.and(self.curvature.through(direction)),
            sign,
            self.slope.through(direction),
        )
    }
}
