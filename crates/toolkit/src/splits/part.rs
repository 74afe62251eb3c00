//! The three kinds of split, and recognising them in the names of files, folders and columns.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::Path;

use crate::text;

/// Words that can accompany a split's name without changing its meaning, as in `train_set`.
const FILLERS: [&str; 12] = [
    "set", "sets", "data", "dataset", "split", "images", "image", "imgs", "img", "photos", "dir",
    "list",
];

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

    fn of_word(word: &str) -> Option<Self> {
        let word = FILLERS.iter().find_map(|filler| word.strip_suffix(filler)).unwrap_or(word);
        // As in `Xtrain` and `ytest`.
        match word.strip_prefix(['x', 'y']).unwrap_or(word) {
            "train" | "training" | "trainval" => Some(Self::Train),
            "val" | "valid" | "validate" | "validation" | "dev" | "eval" => Some(Self::Validation),
            "test" | "testing" | "holdout" | "heldout" => Some(Self::Test),
            _ => None,
        }
    }

    /// The split that a name mentions, if it mentions exactly one, and the name's other words apart
    /// from fillers.
    pub fn with_rest(name: &str) -> Option<(Self, Vec<String>)> {
        let (named, mut rest): (Vec<_>, Vec<_>) =
            text::words(name).into_iter().partition(|word| Self::of_word(word).is_some());
        rest.retain(|word| !FILLERS.contains(&&**word));
        let parts = BTreeSet::from_iter(named.iter().filter_map(|word| Self::of_word(word)));
        match Vec::from_iter(parts)[..] {
            [part] => Some((part, rest)),
            // As in `train_val` and `test-dev`.
            [Self::Train, Self::Validation] => Some((Self::Train, rest)),
            [Self::Validation, Self::Test] => Some((Self::Test, rest)),
            _ => None,
        }
    }

    /// The split, if the name says nothing else, as with `Validation` or `train_data_2017`.
    pub fn called(name: &str) -> Option<Self> {
        Self::with_rest(name).filter(|(_, rest)| rest.is_empty()).map(|(part, _)| part)
    }

    /// The split that a name mentions among other things, as `instances_val2017` does.
    pub fn named_in(name: &str) -> Option<Self> {
        Self::with_rest(name).map(|(part, _)| part)
    }

    /// Whether a name is about splitting data in general, as `train_test_split` is.
    pub fn is_about_splits(name: &str) -> bool {
        let words = text::words(name);
        Self::named_in(name).is_none()
            && words.iter().any(|word| ["split", "splits", "partition"].contains(&&**word))
    }

    /// The split that a file's name mentions, or else the nearest folder between it and `root`.
    pub fn of_document(root: &Path, document: &Path) -> Option<Self> {
        let inside = document.strip_prefix(root).unwrap_or(Path::new(document.file_name()?));
        inside.iter().rev().find_map(|name| Self::named_in(&name.to_string_lossy()))
    }
}

impl Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["training", "validation", "test"][*self as usize])
    }
}
