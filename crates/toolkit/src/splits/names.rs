//! Recognising the splits in the names of files, folders and columns.

use std::collections::BTreeSet;
use std::path::Path;

use super::Part;
use crate::text;

/// Words that can accompany a split's name without changing its meaning, as in `train_set`.
const FILLERS: [&str; 7] = ["set", "sets", "data", "dataset", "split", "dir", "list"];

/// Tells which split a name refers to.
#[derive(Clone, Copy, Debug)]
pub struct SplitNames {
    nouns: &'static [&'static str],
}

impl SplitNames {
    /// `nouns` are what people call this medium's examples, such as the `clips` of `train_clips`.
    pub const fn new(nouns: &'static [&'static str]) -> Self {
        Self { nouns }
    }

    /// The split that a name mentions, if it mentions exactly one, and the name's other words apart
    /// from fillers.
    pub fn with_rest(self, name: &str) -> Option<(Part, Vec<String>)> {
        let (mut parts, mut rest) = (BTreeSet::new(), Vec::new());
        for word in text::words(name) {
            if let Some(part) = self.of_word(&word) {
                parts.insert(part);
            } else if !self.fillers().any(|filler| filler == word) {
                rest.push(word);
            }
        }
        match Vec::from_iter(parts)[..] {
            [part] => Some((part, rest)),
            // As in `train_val` and `test-dev`.
            [Part::Train, Part::Validation] => Some((Part::Train, rest)),
            [Part::Validation, Part::Test] => Some((Part::Test, rest)),
            _ => None,
        }
    }

    /// The split, if the name says nothing else, as with `Validation` or `train_data_2017`.
    pub fn exact(self, name: &str) -> Option<Part> {
        self.with_rest(name).filter(|(_, rest)| rest.is_empty()).map(|(part, _)| part)
    }

    /// The split that a name mentions among other things, as `instances_val2017` does.
    pub fn mentioned_in(self, name: &str) -> Option<Part> {
        self.with_rest(name).map(|(part, _)| part)
    }

    /// Whether a name is about splitting data in general, as `train_test_split` is.
    pub fn is_about_splits(self, name: &str) -> bool {
        self.mentioned_in(name).is_none()
            && text::words(name)
                .iter()
                .any(|word| ["split", "splits", "partition"].contains(&&**word))
    }

    /// The split that a file's name mentions, or else the nearest folder between it and `root`.
    pub fn of_file(self, root: &Path, file: &Path) -> Option<Part> {
        let inside = file.strip_prefix(root).unwrap_or(Path::new(file.file_name()?));
        inside.iter().rev().find_map(|name| self.mentioned_in(&name.to_string_lossy()))
    }

    fn fillers(self) -> impl Iterator<Item = &'static str> {
        FILLERS.into_iter().chain(self.nouns.iter().copied())
    }

    fn of_word(self, word: &str) -> Option<Part> {
        let word = self.fillers().find_map(|filler| word.strip_suffix(filler)).unwrap_or(word);
        // As in `Xtrain` and `ytest`.
        match word.strip_prefix(['x', 'y']).unwrap_or(word) {
            "train" | "training" | "trainval" => Some(Part::Train),
            "val" | "valid" | "validate" | "validation" | "dev" | "eval" => Some(Part::Validation),
            "test" | "testing" | "holdout" | "heldout" => Some(Part::Test),
            _ => None,
        }
    }
}
