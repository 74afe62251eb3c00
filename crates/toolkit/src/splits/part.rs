//! The three kinds of split.

use std::fmt::{self, Display};

/// What a split is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    /// The model learns from it.
    Train,
    /// It chooses among the epochs.
    Validation,
    /// It is kept for the final score.
    Test,
}

impl Part {
    /// All three, in order.
    pub const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];
}

impl Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["training", "validation", "test"][*self as usize])
    }
}
