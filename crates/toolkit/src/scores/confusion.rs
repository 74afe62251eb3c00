//! A classifier's confusion matrix, and the metrics that follow from it.

use std::collections::BTreeMap;

use super::{Summary, Table};

/// How a classifier did on one class. A ratio with nothing to count is 0.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClassScores<'a> {
    /// The class's name.
    pub label: &'a str,
    /// The number of examples that belong to the class.
    pub examples: usize,
    /// How many of those were predicted correctly.
    pub correct: usize,
    /// The fraction of the predictions of this class that were correct.
    pub precision: f64,
    /// The fraction of the class's examples that were predicted correctly.
    pub recall: f64,
    /// The harmonic mean of the precision and the recall.
    pub f1: f64,
}

/// Counts examples by their true class and their predicted class.
#[derive(Clone, Debug)]
pub struct Confusion {
    /// A row for each true class. Rows are sparse, since there may be thousands of classes.
    rows: Vec<BTreeMap<usize, usize>>,
}

fn ratio(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

impl Confusion {
    /// An empty matrix for this many classes.
    pub fn new(classes: usize) -> Self {
        Self { rows: vec![BTreeMap::new(); classes] }
    }

    /// Counts one example.
    pub fn add(&mut self, class: usize, predicted: usize) {
        *self.rows[class].entry(predicted).or_default() += 1;
    }

    pub(crate) fn count(&self, class: usize, predicted: usize) -> usize {
        self.rows[class].get(&predicted).copied().unwrap_or(0)
    }

    fn examples_of(&self, class: usize) -> usize {
        self.rows[class].values().sum()
    }

    /// The number and the scores of each class that has examples or was predicted.
    pub(crate) fn numbered_scores<'a>(&self, names: &'a [String]) -> Vec<(usize, ClassScores<'a>)> {
        let mut predictions = vec![0; names.len()];
        for (&predicted, count) in self.rows.iter().flatten() {
            predictions[predicted] += count;
        }
        let scores_of = |(class, (label, predictions)): (usize, (&'a String, usize))| {
            let (examples, correct) = (self.examples_of(class), self.count(class, class));
            let scores = ClassScores {
                label,
                examples,
                correct,
                precision: ratio(correct, predictions),
                recall: ratio(correct, examples),
                f1: ratio(2 * correct, examples + predictions),
            };
            (examples + predictions > 0).then_some((class, scores))
        };
        names.iter().zip(predictions).enumerate().filter_map(scores_of).collect()
    }

    /// The scores of each class that has examples or was predicted.
    pub fn scores<'a>(&self, names: &'a [String]) -> Vec<ClassScores<'a>> {
        self.numbered_scores(names).into_iter().map(|(_, scores)| scores).collect()
    }

    /// The [`scores`](Self::scores) as a table, whose column of counts is headed `noun`.
    pub fn table(&self, names: &[String], noun: &str) -> Table {
        let mut table = Table::new(noun, &["precision", "recall", "F1"]);
        for class in self.scores(names) {
            table.add(class.label, class.examples, &[class.precision, class.recall, class.f1]);
        }
        table
    }

    /// The accuracy and the balanced accuracy.
    pub fn summary(&self) -> Summary {
        let (mut examples, mut correct, mut recalls, mut classes) = (0, 0, 0.0, 0);
        for class in (0..self.rows.len()).filter(|&class| !self.rows[class].is_empty()) {
            examples += self.examples_of(class);
            correct += self.count(class, class);
            recalls += ratio(self.count(class, class), self.examples_of(class));
            classes += 1;
        }
        let balanced_accuracy = recalls / f64::from(classes.max(1));
        Summary::Classes { accuracy: ratio(correct, examples), balanced_accuracy }
    }
}
