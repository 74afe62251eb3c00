//! Proving a function convex by the rules of disciplined convex programming, and minimising one that is.
//!
//! ```
//! use overdub::contexts::convexity::{Curvature, Sign, analyze, minimize};
//! use overdub::prelude::*;
//!
//! let (x, loss) = (Tensor::zeros([3], DType::F64)?, |x: &Tensor| (x - 2)?.norm(..)? + x.abs()?.max(0)? * 0.5);
//! assert_eq!(analyze(&x, Sign::Unknown, loss)?.curvature, Curvature::Convex);
//! let (best, value) = minimize(&x, 2000, loss)?;
//! assert!((value - 1.0).abs() < 1e-4 && (best.mean(0)?.item::<f64>()? - 2.0).abs() < 1e-4);
//!
//! let verdict = analyze(&x, Sign::Unknown, |x| x.exp()?.sqrt())?;
//! assert!(verdict.culprit.unwrap().starts_with("`sqrt` of convex breaks the rules"));
//! # Ok::<(), overdub::Error>(())
//! ```

mod facts;
mod rules;

use std::fmt;

use facts::{BOTH, DOWN, Facts, NEITHER, Pair, UP};
use overdub_core::adapt::Role;
use overdub_core::backend::Storage;
use overdub_core::op::Spec;
use overdub_core::{Adapt, Result, Tensor, ensure, value_and_grad, within};

use crate::host::{flattened, unflattened, values};

/// The length of a descent's last step, as a fraction of its first.
const FINAL_STEP: f64 = 1e-7;

macro_rules! verdicts {
    ($($(#[$doc:meta])* $name:ident from $field:ident: $($(#[$about:meta])* $variant:ident = $pair:ident,)*;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$about])* $variant,)*
        }

        impl $name {
            fn of(facts: &Facts) -> Self {
                match facts.$field {
                    $($pair => Self::$variant,)*
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}

verdicts! {
    /// The curvature that the rules prove for a function.
    Curvature from curvature:
        /// The function is both convex and concave.
        Affine = BOTH,
        /// The function curves upwards: it never lies above a chord.
        Convex = UP,
        /// The function curves downwards: it never lies below a chord.
        Concave = DOWN,
        /// The rules prove neither, though either may be true.
        Unknown = NEITHER,;
    /// Which side of zero some values are on.
    Sign from sign:
        /// All are 0.
        Zero = BOTH,
        /// None is below 0.
        Nonnegative = UP,
        /// None is above 0.
        Nonpositive = DOWN,
        /// The values may have either sign.
        Unknown = NEITHER,;
    /// What a function does as any one variable rises.
    Monotonicity from slope:
        /// The function doesn't change.
        Constant = BOTH,
        /// It never falls.
        Nondecreasing = UP,
        /// It never rises.
        Nonincreasing = DOWN,
        /// The rules prove neither.
        Unknown = NEITHER,;
}

/// What holds for every element of a function's result, wherever it is defined.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// Its curvature.
    pub curvature: Curvature,
    /// Its sign.
    pub sign: Sign,
    /// Its monotonicity.
    pub monotonicity: Monotonicity,
    /// If the curvature is unknown, the first op that made it so, with its source line.
    pub culprit: Option<String>,
}

/// Infers the curvature, sign and monotonicity of `function`. The variables are the parameters of
/// an argument like `example`, and are assumed to have `sign`. The function runs once, and can't
/// read a value that depends on them.
pub fn analyze<T: Adapt>(
    example: &T,
    sign: Sign,
    function: impl FnOnce(&T) -> Result<Tensor>,
) -> Result<Verdict> {
    let sign = Pair {
        up: matches!(sign, Sign::Zero | Sign::Nonnegative),
        down: matches!(sign, Sign::Zero | Sign::Nonpositive),
    };
    crate::symbolic::expect_real(example, "a convex problem")?;
    let argument = example.adapt(|leaf| match leaf.role() {
        Role::Parameter => {
            Storage::placeholder(&Spec::like(leaf.tensor()), Facts::new(BOTH, sign, UP))
        }
        _ => Ok(leaf.tensor().clone()),
    })?;
    let facts = rules::facts_of(&within(rules::Rules, || function(&argument))?)?;
    let (curvature, sign, monotonicity) =
        (Curvature::of(&facts), Sign::of(&facts), Monotonicity::of(&facts));
    Ok(Verdict { curvature, sign, monotonicity, culprit: facts.culprit.as_deref().map(Into::into) })
}

/// Takes `steps` subgradient steps from `start`, and returns the best point and its value. It is an
/// error unless [`analyze`] proves the function convex, so that any local minimum is global.
///
/// The steps shrink geometrically, from a length that an initial line search sets.
pub fn minimize<T: Adapt>(
    start: &T,
    steps: usize,
    function: impl Fn(&T) -> Result<Tensor>,
) -> Result<(T, f64)> {
    let Verdict { curvature, culprit, .. } = analyze(start, Sign::Unknown, &function)?;
    let cause = culprit.unwrap_or_else(|| format!("it is {curvature}"));
    ensure!(
        matches!(curvature, Curvature::Convex | Curvature::Affine),
        Invalid,
        "the function isn't proved convex: {cause}"
    );
    // Returns the value and the unit descent direction, or `None` if the point is outside the
    // domain.
    let survey = |point: &[f64]| {
        let (value, slope) = value_and_grad(&unflattened(start, point, None)?, &function)?;
        let (value, slope) = (values(&value)?[0], flattened(&slope)?);
        let length = slope.iter().map(|component| component * component).sum::<f64>().sqrt();
        let downhill = Vec::from_iter(
            slope.iter().map(|component| if length > 0.0 { -component / length } else { 0.0 }),
        );
        Result::<_>::Ok((value.is_finite() && length.is_finite()).then_some((value, downhill)))
    };
    let moved = |point: &[f64], way: &[f64], length: f64| {
        Vec::from_iter(point.iter().zip(way).map(|(x, way)| x + length * way))
    };

    let first = flattened(start)?;
    let Some((value, downhill)) = survey(&first)? else {
        return Err(overdub_core::Error::new(
            overdub_core::ErrorKind::Invalid,
            "the value or its slope isn't finite at the start",
        ));
    };
    let mut length = 1.0;
    while survey(&moved(&first, &downhill, length))?.is_some_and(|(lower, _)| lower < value) {
        length *= 2.0;
        ensure!(length < 1e30, Invalid, "the function falls without end");
    }
    let mut best = (value, first, downhill);
    let (mut point, mut downhill) = (best.1.clone(), best.2.clone());
    for _ in 0..steps {
        point = moved(&point, &downhill, length);
        length *= FINAL_STEP.powf(1.0 / steps as f64);
        match survey(&point)? {
            Some((value, direction)) if value < best.0 => {
                (best, downhill) = ((value, point.clone(), direction.clone()), direction)
            }
            Some((_, direction)) => downhill = direction,
            None => (point, downhill, length) = (best.1.clone(), best.2.clone(), length * 0.9),
        }
    }
    Ok((unflattened(start, &best.1, None)?, best.0))
}
