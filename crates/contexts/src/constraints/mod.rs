//! Finding every point at which a function's results lie in given ranges, in exact real arithmetic.
//!
//! ```
//! use overdub::contexts::constraints::Constraint;
//! use overdub::prelude::*;
//!
//! let two = Constraint::new(&Tensor::zeros([], DType::F64)?, &[[2.0, 2.0]], |x| x.square())?;
//! let [low, high] = two.contract(&[[0.0, 100.0]])?.unwrap()[0];
//! assert!(low <= 2f64.sqrt() && 2f64.sqrt() <= high && high - low < 1e-14);
//! # Ok::<(), overdub::Error>(())
//! ```

mod formula;
mod range;
mod trace;

use formula::{Formula, Term};
use overdub_core::{Adapt, Result, ensure};
use range::Range;

/// The most boxes that a paving looks at.
const MAX_BOXES: usize = 1 << 22;
/// Narrowing is repeated while it shrinks some side to less than this fraction of its width.
const PROGRESS: f64 = 0.9;
const MAX_PASSES: usize = 50;

/// A box, given as the lower and upper bound of each variable.
pub type Region = Vec<[f64; 2]>;

/// The constraint `f(x) ∈ ranges` on a function's argument.
#[derive(Debug)]
pub struct Constraint(Formula);

/// Boxes that overlap only at their sides. Every solution is in one of them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Paving {
    /// The boxes in which every point is a solution.
    pub inner: Vec<Region>,
    /// The boxes that are too small to split, and may contain solutions.
    pub boundary: Vec<Region>,
}

impl Paving {
    /// Returns a lower and an upper bound on the volume of the solution set.
    pub fn volume(&self) -> [f64; 2] {
        let of = |region: &Region| region.iter().map(|[low, high]| high - low).product::<f64>();
        let [inner, boundary] =
            [&self.inner, &self.boundary].map(|all| all.iter().map(of).sum::<f64>());
        [inner, inner + boundary]
    }
}

fn checked(all: &[[f64; 2]]) -> Result<Vec<Range>> {
    ensure!(
        all.iter().all(|[low, high]| low <= high),
        Invalid,
        "each low bound must be at most its high one"
    );
    Ok(all.iter().map(|&[low, high]| Range(low, high)).collect())
}

fn region(sides: Vec<Range>) -> Region {
    sides.into_iter().map(|Range(low, high)| [low, high]).collect()
}

impl Constraint {
    /// Traces `function` into a constraint. The variables are the float elements of an argument
    /// like `example`, in order. `ranges` has a lower and an upper bound for each element of the
    /// result, or one pair for all of them.
    ///
    /// The function runs once, and can't read or compare a value that depends on its argument. An
    /// op that has neither a rule nor a decomposition is an error.
    pub fn new<T: Adapt, U: Adapt>(
        example: &T,
        ranges: &[[f64; 2]],
        function: impl FnOnce(&T) -> Result<U>,
    ) -> Result<Self> {
        let (ranges, (terms, results)) = (checked(ranges)?, trace::trace(example, function)?);
        let (count, given) = (results.len(), ranges.len());
        ensure!(
            given == 1 || given == count,
            Invalid,
            "there are {count} results, but {given} ranges"
        );
        let goals = Vec::from_iter(results.into_iter().zip(ranges.into_iter().cycle()));
        Ok(Self(Formula::pruned(terms, goals)))
    }

    fn sides(&self, region: &[[f64; 2]]) -> Result<Vec<Range>> {
        let count = self.0.terms.iter().filter(|term| matches!(term, Term::Variable)).count();
        ensure!(
            region.len() == count,
            Invalid,
            "there are {count} variables, but the box has {} sides",
            region.len()
        );
        checked(region)
    }

    fn contracted(&self, mut sides: Vec<Range>) -> Option<Vec<Range>> {
        for _ in 0..MAX_PASSES {
            let narrowed = self.0.narrowed(&sides)?;
            let has_shrunk =
                narrowed.iter().zip(&sides).any(|(new, old)| new.width() < PROGRESS * old.width());
            sides = narrowed;
            if !has_shrunk {
                break;
            }
        }
        Some(sides)
    }

    /// Shrinks a box without losing any solution. Returns `None` if the box is proved to have none.
    pub fn contract(&self, region: &[[f64; 2]]) -> Result<Option<Region>> {
        Ok(self.contracted(self.sides(region)?).map(self::region))
    }

    /// Contracts and bisects a finite box, until each part holds only solutions or has no side
    /// longer than `width`.
    pub fn pave(&self, region: &[[f64; 2]], width: f64) -> Result<Paving> {
        ensure!(width > 0.0, Invalid, "the width must be positive");
        ensure!(
            region.as_flattened().iter().all(|bound| bound.is_finite()),
            Invalid,
            "the box must be finite"
        );
        let (mut waiting, mut paving, mut count) =
            (vec![self.sides(region)?], Paving::default(), 0);
        while let Some(sides) = waiting.pop() {
            count += 1;
            ensure!(
                count <= MAX_BOXES,
                Invalid,
                "the paving needs over {MAX_BOXES} boxes; give a larger width"
            );
            let Some(sides) = self.contracted(sides) else { continue };
            let widest =
                (0..sides.len()).max_by(|&a, &b| sides[a].width().total_cmp(&sides[b].width()));
            let halves =
                widest.map(|axis| (axis, sides[axis], sides[axis].0.midpoint(sides[axis].1)));
            match halves.filter(|&(_, side, middle)| {
                side.width() > width && side.0 < middle && middle < side.1
            }) {
                _ if self.0.holds_throughout(&sides) => paving.inner.push(self::region(sides)),
                None => paving.boundary.push(self::region(sides)),
                Some((axis, Range(low, high), middle)) => {
                    waiting.extend([Range(middle, high), Range(low, middle)].map(|half| {
                        let mut sides = sides.clone();
                        sides[axis] = half;
                        sides
                    }))
                }
            }
        }
        Ok(paving)
    }
}
