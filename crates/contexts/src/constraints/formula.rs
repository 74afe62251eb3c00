//! A function as a list of operations on single numbers, and narrowing a box through it.

use std::f64::consts::FRAC_PI_2;

use super::range::Range;

/// One scalar operation of a formula. Its operands are the indices of earlier terms.
#[derive(Clone, Copy, Debug)]
pub(super) enum Term {
    Variable,
    Constant(f64),
    Neg(usize),
    Abs(usize),
    Square(usize),
    Sqrt(usize),
    Exp(usize),
    Log(usize),
    Tanh(usize),
    Sin(usize),
    Cos(usize),
    Add(usize, usize),
    Mul(usize, usize),
    Div(usize, usize),
    Max(usize, usize),
}

/// A list of terms, with the variables first, and the ranges that its results must lie in.
#[derive(Debug)]
pub(super) struct Formula {
    pub(super) terms: Vec<Term>,
    /// Each result's term, and the range that it must lie in.
    pub(super) goals: Vec<(usize, Range)>,
}

impl Formula {
    /// Builds a formula in which each term that no result depends on becomes 0. Otherwise such a
    /// term would rule out the points where it is undefined.
    pub(super) fn pruned(mut terms: Vec<Term>, goals: Vec<(usize, Range)>) -> Self {
        use Term::*;
        let mut is_needed = vec![false; terms.len()];
        goals.iter().for_each(|&(term, _)| is_needed[term] = true);
        for (number, term) in terms.iter_mut().enumerate().rev() {
            match *term {
                Variable => {}
                _ if !is_needed[number] => *term = Constant(0.0),
                Constant(_) => {}
                Neg(x) | Abs(x) | Square(x) | Sqrt(x) | Exp(x) | Log(x) | Tanh(x) | Sin(x)
                | Cos(x) => is_needed[x] = true,
                Add(a, b) | Mul(a, b) | Div(a, b) | Max(a, b) => {
                    (is_needed[a], is_needed[b]) = (true, true)
                }
            }
        }
        Self { terms, goals }
    }

    /// Returns each term's range over a box, and whether all terms are defined throughout the box.
    /// Returns `None` if some term is defined nowhere in it.
    fn forward(&self, variables: &[Range]) -> Option<(Vec<Range>, bool)> {
        let (mut all, mut is_total) = (variables.to_vec(), true);
        for &term in &self.terms[variables.len()..] {
            is_total &= match term {
                Term::Sqrt(x) => all[x].0 >= 0.0,
                Term::Log(x) => all[x].0 > 0.0,
                Term::Div(_, x) => !all[x].holds(0.0),
                _ => true,
            };
            let nonnegative = |x: Range| x.meet(Range::NONNEGATIVE);
            all.push(match term {
                Term::Variable => Range::ALL,
                Term::Constant(value) => Some(Range(value, value)).filter(|_| !value.is_nan())?,
                Term::Neg(x) => -all[x],
                Term::Abs(x) => all[x].abs(),
                Term::Square(x) => nonnegative(all[x].abs() * all[x].abs())?,
                Term::Sqrt(x) => nonnegative(nonnegative(all[x])?.under(libm::sqrt))?,
                Term::Exp(x) => nonnegative(all[x].under(libm::exp))?,
                Term::Log(x) => nonnegative(all[x])?.under(libm::log),
                Term::Tanh(x) => all[x].under(libm::tanh),
                Term::Sin(x) => all[x].wave(libm::sin, FRAC_PI_2),
                Term::Cos(x) => all[x].wave(libm::cos, 0.0),
                Term::Add(a, b) => all[a] + all[b],
                Term::Mul(a, b) => all[a] * all[b],
                Term::Div(a, b) => all[a] / all[b],
                Term::Max(a, b) => Range(all[a].0.max(all[b].0), all[a].1.max(all[b].1)),
            });
        }
        Some((all, is_total))
    }

    /// Whether every point of a box meets every goal.
    pub(super) fn holds_throughout(&self, variables: &[Range]) -> bool {
        let meets =
            |all: &[Range]| self.goals.iter().all(|&(term, goal)| all[term].is_within(goal));
        self.forward(variables).is_some_and(|(all, is_total)| is_total && meets(&all))
    }

    /// Narrows a box with one forward and one backward pass (Benhamou, Goualard, Granvilliers and
    /// Puget's HC4, 1999). Returns `None` if that shows that no point of the box meets the goals.
    pub(super) fn narrowed(&self, variables: &[Range]) -> Option<Vec<Range>> {
        let (mut all, _) = self.forward(variables)?;
        for &(term, goal) in &self.goals {
            all[term] = all[term].meet(goal)?;
        }
        for (number, &term) in self.terms.iter().enumerate().rev() {
            let y = all[number];
            let mut narrow = |x: usize, allowed: &dyn Fn(&[Range]) -> Option<Range>| {
                all[x] = all[x].meet(allowed(&all)?)?;
                Some(())
            };
            let either_sign = |x: Range, size: Range| {
                [x.meet(size), x.meet(-size)].into_iter().flatten().reduce(Range::hull)
            };
            match term {
                Term::Variable | Term::Constant(_) | Term::Sin(_) | Term::Cos(_) => Some(()),
                Term::Neg(x) => narrow(x, &|_| Some(-y)),
                Term::Abs(x) => narrow(x, &|all| either_sign(all[x], y)),
                Term::Square(x) => narrow(x, &|all| either_sign(all[x], y.under(libm::sqrt))),
                Term::Sqrt(x) => narrow(x, &|_| (y * y).meet(Range::NONNEGATIVE)),
                Term::Exp(x) => narrow(x, &|_| Some(y.under(libm::log))),
                Term::Log(x) => narrow(x, &|_| Some(y.under(libm::exp))),
                Term::Tanh(x) => narrow(x, &|_| Some(y.under(libm::atanh))),
                Term::Add(a, b) => {
                    narrow(a, &|all| Some(y - all[b])).and(narrow(b, &|all| Some(y - all[a])))
                }
                Term::Mul(a, b) => {
                    narrow(a, &|all| Some(y / all[b])).and(narrow(b, &|all| Some(y / all[a])))
                }
                Term::Div(a, b) => {
                    narrow(a, &|all| Some(y * all[b])).and(narrow(b, &|all| Some(all[a] / y)))
                }
                Term::Max(a, b) => [(a, b), (b, a)].into_iter().try_for_each(|(operand, other)| {
                    narrow(operand, &|all| {
                        Some(if all[other].1 < y.0 { y } else { Range(f64::NEG_INFINITY, y.1) })
                    })
                }),
            }?;
        }
        all.truncate(variables.len());
        Some(all)
    }
}
