//! A classifier's confusion matrix, and the figures that follow from it.

use std::collections::BTreeMap;

use crate::Summary;

/// How a classifier did on one class. A share of nothing is 0.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClassScores<'a> {
    /// The class.
    pub label: &'a str,
    /// The images that are of it.
    pub images: usize,
    /// Those of them that were called it.
    pub correct: usize,
    /// The share of the images which were called it that are of it.
    pub precision: f64,
    /// The share of its images that were called it.
    pub recall: f64,
    /// The harmonic mean of the two.
    pub f1: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct Confusion {
    /// The images, by their true class and then by the one that they were called.
    pub(crate) counts: Vec<BTreeMap<usize, usize>>,
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

impl Confusion {
    pub(super) fn new(classes: usize) -> Self {
        Self { counts: vec![BTreeMap::new(); classes] }
    }

    pub(super) fn add(&mut self, class: usize, called: usize) {
        *self.counts[class].entry(called).or_default() += 1;
    }

    /// For each class, its images and those of them that were right.
    fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        self.counts
            .iter()
            .enumerate()
            .map(|(class, row)| (row.values().sum(), row.get(&class).copied().unwrap_or(0)))
    }

    /// For each class that an image is of, or was called.
    pub(super) fn scores<'a>(&self, names: &'a [String]) -> Vec<ClassScores<'a>> {
        let mut calls = vec![0; names.len()];
        self.counts.iter().flatten().for_each(|(&called, count)| calls[called] += count);
        let classes = names
            .iter()
            .zip(self.rows())
            .zip(calls)
            .filter(|&((_, (images, _)), calls)| images + calls > 0);
        let scores = classes.map(|((label, (images, correct)), calls)| ClassScores {
            label,
            images,
            correct,
            precision: share(correct, calls),
            recall: share(correct, images),
            f1: share(2 * correct, images + calls),
        });
        scores.collect()
    }

    pub(super) fn summary(&self) -> Summary {
        let rows = Vec::from_iter(self.rows().filter(|&(images, _)| images > 0));
        let (images, correct) = rows.iter().fold((0, 0), |sum, row| (sum.0 + row.0, sum.1 + row.1));
        let recalls: f64 = rows.iter().map(|&(images, correct)| share(correct, images)).sum();
        Summary::Classes {
            accuracy: share(correct, images),
            balanced_accuracy: recalls / rows.len().max(1) as f64,
        }
    }
}
