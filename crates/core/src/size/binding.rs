//! Giving symbols their values, and working formulas out from those.

use std::collections::HashMap;

use super::{Part, Size};

/// The values of some symbols. They are numbers when a graph runs, and may be the formulas of an outer
/// capture when it runs inside that.
#[derive(Clone, Debug, Default)]
pub struct Binding(
    /// By its word, each symbol that is bound, and each formula that has been worked out.
    HashMap<usize, Size>,
);

impl Binding {
    /// Whether `found` can be the size that a graph knows as `expected`. A symbol that has no value yet
    /// gets that one.
    pub fn unify(&mut self, expected: Size, found: Size) -> bool {
        let is_new =
            || !self.0.contains_key(&expected.0) && matches!(expected.part(), Part::Symbol);
        if expected.is_symbolic() && is_new() {
            self.0.insert(expected.0, found);
            return true;
        }
        self.evaluate(expected) == found
    }

    /// The size with each symbol replaced by its value. One that has none stays.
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
    /// The symbols of its formula, each once.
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
