//! Einstein summation, as a chain of batched matrix products.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use super::create::arange;
use crate::error::ensure;
use crate::op::function;
use crate::size::{self, Size};
use crate::{Error, ErrorKind, Result, Tensor};

/// The name of an axis.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis that `...` stands for, numbered from the last such axis.
    Unnamed(std::cmp::Reverse<usize>),
    Letter(char),
}

/// Multiplies floats, and sums over the axes whose letters the result lacks.
///
/// Without `->`, the result has the letters that appear once, in alphabetical order. `...` stands for
/// leading axes. An axis of size 1 broadcasts. Operands are taken from left to right.
///
/// ```
/// use overdub::ops::einsum;
/// use overdub::prelude::*;
///
/// let a = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// assert_eq!(einsum("ij,kj->ik", [&a, &a])?.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
/// assert_eq!(einsum("ii", [&a])?.item::<f32>()?, 5.0);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn einsum(equation: &str, operands: impl IntoIterator<Item: Borrow<Tensor>>) -> Result<Tensor> {
    let operands: Vec<_> = operands.into_iter().collect();
    let operands: Vec<&Tensor> = operands.iter().map(Borrow::borrow).collect();
    function("einsum", &operands, || {
        let (labels, result) = parse(equation, &operands)?;
        let sizes = sizes(&labels, &operands)?;
        let mut product: Option<Term> = None;
        for (index, (term_labels, x)) in labels.iter().zip(&operands).enumerate() {
            x.expect_float_or_complex()?;
            x.expect_dtype(operands[0].dtype())?;
            let shape: Vec<_> = term_labels.iter().map(|label| sizes[label]).collect();
            let term = Term { labels: term_labels.clone(), x: x.promoted()?.broadcast_to(shape)? }
                .diagonal()?;
            let needed = [&labels[index + 1..].concat()[..], &result].concat();
            product = Some(match product {
                Some(left) => left.times(term, &needed)?,
                None => term,
            });
        }
        let product = product.expect("an equation has at least one operand").keeping(&result)?;
        product.arranged(&result)?.cast(operands[0].dtype())
    })
}

/// The labels of each operand, and of the result.
fn parse(equation: &str, operands: &[&Tensor]) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let text: String = equation.split_whitespace().collect();
    let (left, right) =
        text.split_once("->").map_or((&text[..], None), |(left, right)| (left, Some(right)));
    let labels = |term: &str, unnamed: &dyn Fn(usize) -> usize| {
        let (before, after) = term.split_once("...").unwrap_or((term, ""));
        let is_plain = before.chars().chain(after.chars()).all(|c| c.is_ascii_alphabetic());
        ensure!(is_plain, Invalid, "`{term}` must be letters, with `...` once at most");
        let count = if term.contains("...") { unnamed(before.len() + after.len()) } else { 0 };
        let unnamed = (0..count).rev().map(|position| Label::Unnamed(std::cmp::Reverse(position)));
        Ok(Vec::from_iter(
            before
                .chars()
                .map(Label::Letter)
                .chain(unnamed)
                .chain(after.chars().map(Label::Letter)),
        ))
    };
    let terms: Vec<_> = left.split(',').collect();
    ensure!(
        terms.len() == operands.len(),
        Invalid,
        "`{equation}` has {} operands, not {}",
        terms.len(),
        operands.len()
    );
    let (mut inputs, mut counts) = (Vec::new(), BTreeMap::<Label, usize>::new());
    for (term, x) in terms.into_iter().zip(operands) {
        let term_labels = labels(term, &|letters| x.rank().saturating_sub(letters))?;
        ensure!(
            term_labels.len() == x.rank(),
            Invalid,
            "`{term}` doesn't name the axes of {:?}",
            x.dims()
        );
        term_labels.iter().for_each(|&label| *counts.entry(label).or_default() += 1);
        inputs.push(term_labels);
    }
    let is_unnamed = |label: &Label| matches!(label, Label::Unnamed(_));
    let result = match right {
        Some(term) => labels(term, &|_| counts.keys().filter(|label| is_unnamed(label)).count())?,
        None => {
            counts.keys().copied().filter(|label| is_unnamed(label) || counts[label] == 1).collect()
        }
    };
    let is_valid =
        |(at, label): (usize, &Label)| counts.contains_key(label) && !result[..at].contains(label);
    ensure!(
        result.iter().enumerate().all(is_valid),
        Invalid,
        "the result of `{equation}` repeats a letter, or has a new one"
    );
    Ok((inputs, result))
}

fn sizes(labels: &[Vec<Label>], operands: &[&Tensor]) -> Result<BTreeMap<Label, Size>> {
    let mut sizes = BTreeMap::new();
    for (&label, &size) in
        labels.iter().zip(operands).flat_map(|(term_labels, x)| term_labels.iter().zip(x.dims()))
    {
        let known = *sizes.entry(label).or_insert(size);
        match known.broadcast(size) {
            Some(joint) => drop(sizes.insert(label, joint)),
            None => {
                let name = if let Label::Letter(letter) = label {
                    letter.into()
                } else {
                    "...".to_owned()
                };
                return Err(Error::new(
                    ErrorKind::Invalid,
                    format!("`{name}` has both the sizes {known} and {size}"),
                ));
            }
        }
    }
    Ok(sizes)
}

/// A tensor with a label on each axis.
struct Term {
    labels: Vec<Label>,
    x: Tensor,
}

impl Term {
    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels
            .iter()
            .filter_map(|label| self.labels.iter().position(|other| other == label))
            .collect()
    }

    fn arranged(&self, labels: &[Label]) -> Result<Tensor> {
        self.x.permute(self.axes(labels))
    }

    /// Merges axes that have the same label, by taking their diagonal.
    fn diagonal(mut self) -> Result<Self> {
        for second in (0..self.labels.len()).rev() {
            if let [first] = self.axes(&self.labels[second..=second])[..]
                && first != second
            {
                let size = self.x.dims()[first];
                let shape = size::resized(self.x.dims(), second, 1);
                let same = arange(size, self.x.device())?.along(first, &shape)?;
                self.x = self.x.gather(second, &same)?.squeeze(second)?;
                self.labels.remove(second);
            }
        }
        Ok(self)
    }

    /// Sums over the axes that aren't `needed`.
    fn keeping(self, needed: &[Label]) -> Result<Self> {
        let (labels, summed): (Vec<_>, Vec<_>) =
            self.labels.iter().partition(|label| needed.contains(label));
        let x = if summed.is_empty() { self.x } else { self.x.sum(self.axes(&summed))? };
        Ok(Self { labels, x })
    }

    /// The product, summed over the axes that aren't `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Result<Self> {
        let left = self.keeping(&[needed, &other.labels].concat())?;
        let right = other.keeping(&[needed, &left.labels].concat())?;
        let (shared, rows): (Vec<Label>, Vec<_>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, depth): (Vec<Label>, Vec<_>) =
            shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<_> =
            right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let shape = |term: &Self, labels: &[Label]| {
            Vec::from_iter(term.axes(labels).into_iter().map(|axis| term.x.dims()[axis]))
        };
        let matrices = |term: &Self, groups: [&[Label]; 3]| {
            term.arranged(&groups.concat())?
                .reshape(groups.map(|group| size::product(&shape(term, group))))
        };
        let product = matrices(&left, [&batch, &rows, &depth])?
            .matmul(&matrices(&right, [&batch, &depth, &columns])?)?;
        let x = product.reshape(
            [shape(&left, &batch), shape(&left, &rows), shape(&right, &columns)].concat(),
        )?;
        Ok(Self { labels: [batch, rows, columns].concat(), x })
    }
}
