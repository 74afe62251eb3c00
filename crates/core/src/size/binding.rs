//! Giving symbols their values, and working formulas out from those.

use std::collections::HashMap;

use super::{Part, Size};

/// The values of some symbols. They are numbers when a graph runs, and may be the formulas of an outer
/// capture when it runs inside that.
#[derive(Clone, Debug, Default)]
pub struct Binding(
    /// The value of each bound symbol and each evaluated formula, keyed by the `Size`'s raw bits.
    HashMap<usize, Size>,
);

impl Binding {
    /// Whether `found` matches the size that a graph knows as `expected`. If `expected` is a symbol
    /// that has no value yet, it is bound to `found`.
    pub fn unify(&mut self, expected: Size, found: Size) -> bool {
        let is_new =
            || !self.0.contains_key(&expected.0) && matches!(expected.part(), Part::Symbol);
        if expected.is_symbolic() && is_new() {
            self.0.insert(expected.0, found);
            return true;
        }
        self.evaluate(expected) == found
    }

    /// Returns `size` with each symbol replaced by its value. An unbound symbol stays as it is.
    pub fn evaluate(&mut self, size: Size) -> Size {
        if !size.is_symbolic() {
            return size;
        }
        if let Some(&known) = self.0.get(&size.0) {
            return known;
        }
        let Part::Apply(function, [a, b]) = size.part() else { return size };
        let value = function.of(self.evaluate(a), self.evaluate(b));
        self.0.insert(size.0, value);
        value
    }
}

impl Size {
    /// Returns the symbols in the size's formula, each once.
    pub fn symbols(self) -> Vec<Self> {
        let (mut symbols, mut pending) = (Vec::new(), vec![self]);
        let mut seen = std::collections::HashSet::new();
        while let Some(size) = pending.pop() {
            match size.part() {
                _ if !seen.insert(size.0) => {}
                Part::Number(_) => {}
                Part::Symbol => symbols.push(size),
                Part::Apply(_, operands) => pending.extend(operands),
            }
        }
        symbols
    }
}
