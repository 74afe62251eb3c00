//! Guards: a comparison of symbolic sizes is answered from their hints, which are their values in
//! the call being captured, and a guard records what that answer assumed.

use std::fmt;
use std::panic::Location;

use super::polynomial::Polynomial;
use super::symbols::facts;
use super::{Binding, Function, Size, Symbols, either_symbolic};
use crate::context::caller;

/// What a [`Guard`] says of its formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// It is zero.
    Zero,
    /// It isn't zero.
    NonZero,
    /// It is zero or more.
    NonNegative,
}

/// A condition on sizes that a function relied on while it was captured. Its graph is only valid
/// for sizes that satisfy the condition.
#[derive(Clone, Copy, Debug)]
pub struct Guard {
    formula: Size,
    relation: Relation,
    cause: Cause,
    line: &'static Location<'static>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    /// The function would have failed otherwise.
    Check,
    Comparison,
    /// The function read a size as a plain number.
    Number,
}

impl Guard {
    /// Returns the formula that the guard constrains.
    pub fn formula(&self) -> Size {
        self.formula
    }

    /// Returns how the formula must compare with zero.
    pub fn relation(&self) -> Relation {
        self.relation
    }

    /// Returns the line of the program that made the guard.
    pub fn location(&self) -> &'static Location<'static> {
        self.line
    }

    /// Whether the function would fail if the guard didn't hold, rather than take another path.
    pub fn is_check(&self) -> bool {
        self.cause == Cause::Check
    }

    /// Whether the function read a size as a plain number, so that the guard holds for no other
    /// value.
    pub fn fixes_a_size(&self) -> bool {
        self.cause == Cause::Number
    }

    /// Whether it holds for these values of its symbols.
    pub fn holds(&self, binding: &mut Binding) -> bool {
        let value = binding.evaluate(self.formula);
        match self.relation {
            Relation::Zero if self.is_check() => value.must_equal(0),
            Relation::Zero => value == 0,
            Relation::NonZero => value != 0,
            Relation::NonNegative => value >= 0,
        }
    }

    /// Whether the bounds of `formula` prove that it always satisfies this guard's relation.
    pub fn always_holds_for(&self, formula: Size) -> bool {
        let [low, high] = facts(formula).bounds;
        match self.relation {
            Relation::Zero => [low, high] == [0, 0],
            Relation::NonZero => low > 0 || high < 0,
            Relation::NonNegative => low >= 0,
        }
    }

    /// Returns the guard with replaced symbols substituted out, or `None` if it then always holds.
    pub fn simplified(self) -> Option<Self> {
        let formula = self.formula.simplified();
        (!self.always_holds_for(formula)).then_some(Self { formula, ..self })
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relation = match self.relation {
            Relation::Zero => "=",
            Relation::NonZero => "≠",
            Relation::NonNegative => "≥",
        };
        write!(f, "{:#} {relation} 0", self.formula)
    }
}

impl Symbols {
    /// Returns every guard recorded so far, oldest first.
    pub fn guards(&self) -> Vec<Guard> {
        self.lock().guards.clone()
    }

    /// Runs `body`, and returns its result if `accept` approves of that and of the guards it added.
    /// Otherwise it removes those guards and returns `None`.
    pub fn attempt<R>(
        &self,
        body: impl FnOnce() -> R,
        accept: impl FnOnce(&R, &[Guard]) -> bool,
    ) -> Option<R> {
        let (count, replacements) = {
            let contents = self.lock();
            (contents.guards.len(), contents.replacements.clone())
        };
        let result = body();
        let added = self.lock().guards[count..].to_vec();
        if accept(&result, &added) {
            return Some(result);
        }
        let contents = &mut *self.lock();
        contents.guards.truncate(count);
        contents.replacements = replacements;
        contents.simplified.clear();
        None
    }

    /// Solves `formula = 0` for its newest symbol, if possible. Returns that symbol, and its value
    /// in terms of earlier symbols.
    fn solve(&self, formula: Size) -> Option<(Size, Size)> {
        let newest = formula.symbols().into_iter().max_by_key(|symbol| symbol.0)?;
        let is_newest = |&(_, variables): &(isize, &[usize])| matches!(variables, &[only] if self.size(only).0 == newest.0);
        let (coefficient, _) = self.polynomial(formula).terms().find(is_newest)?;
        let rest = newest * coefficient - formula;
        let value = self.polynomial(rest).divided_exactly(&Polynomial::term(coefficient, &[]))?;
        let is_apart = rest.symbols().iter().all(|symbol| symbol.0 != newest.0);
        is_apart.then(|| (newest, self.intern(value)))
    }
}

#[track_caller]
fn record(formula: Size, relation: Relation, cause: Cause) {
    let Some(guard) = Guard { formula, relation, cause, line: caller() }.simplified() else {
        return;
    };
    let Some(table) = Symbols::of(guard.formula) else { return };
    // A symbol that depends on tensor values isn't replaced, so that its guards can be checked once
    // it is known.
    let can_replace = relation == Relation::Zero && !guard.formula.depends_on_values();
    let solution = can_replace.then(|| table.solve(guard.formula)).flatten();
    let contents = &mut *table.lock();
    let is_same = |other: &Guard| {
        (other.formula.0, other.relation, other.cause) == (guard.formula.0, relation, cause)
    };
    if !contents.guards.iter().any(is_same) {
        contents.guards.push(guard);
    }
    if let Some((symbol, value)) = solution {
        contents.replacements.insert(symbol.0, value);
        contents.simplified.clear();
    }
}

#[cold]
#[track_caller]
pub(super) fn pin(size: Size) {
    record(size - size.hint(), Relation::Zero, Cause::Number);
}

#[cold]
#[track_caller]
pub(super) fn is_zero(formula: Size) -> bool {
    let is_zero = formula.hint() == 0;
    record(formula, if is_zero { Relation::Zero } else { Relation::NonZero }, Cause::Comparison);
    is_zero
}

#[cold]
#[track_caller]
pub(super) fn require_zero(formula: Size) -> bool {
    if formula.hint() != 0 {
        // The function may recover from the error, so the mismatch needs a guard too.
        return is_zero(formula);
    }
    record(formula, Relation::Zero, Cause::Check);
    true
}

#[inline]
#[track_caller]
pub(super) fn is_at_least(a: Size, b: Size) -> bool {
    let holds = a.hint() >= b.hint();
    if either_symbolic(a, b) {
        record(if holds { a - b } else { b - a - 1 }, Relation::NonNegative, Cause::Comparison);
    }
    holds
}

/// Broadcasts two sizes, of which at least one is symbolic. Guards assume that sizes which are
/// equal in this call stay equal, and that a 1 which meets another size stays 1. Sizes that depend
/// on tensor values get no guard, because a guard on them is costly.
#[cold]
#[track_caller]
pub(super) fn broadcast(a: Size, b: Size) -> Option<Size> {
    let (a, b) = (a.simplified(), b.simplified());
    Size::from(a.hint()).broadcast(b.hint().into())?;
    let is_open = a.depends_on_values() || b.depends_on_values();
    Some(match () {
        () if a.0 == b.0 || b.0 == 1 => a,
        () if a.0 == 1 => b,
        () if is_open && a.is_symbolic() && b.is_symbolic() => Function::Broadcast.of(a, b),
        () if is_open => [a, b][usize::from(a.is_symbolic())],
        () if a.hint() == b.hint() => {
            record(a - b, Relation::Zero, Cause::Comparison);
            a.simplified()
        }
        () => {
            let [one, other] = if a.hint() == 1 { [a, b] } else { [b, a] };
            record(one - 1, Relation::Zero, Cause::Comparison);
            other
        }
    })
}
