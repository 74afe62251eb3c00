//! A model as a tree of its parts, with their tensors and parameter counts.

use std::fmt;

use super::{Leaf, Role};

/// What [`Adapt::summary`](super::Adapt::summary) returns. A tied tensor counts once.
///
/// ```
/// use overdub::nn::{Linear, Relu, Sequential};
/// use overdub::prelude::*;
///
/// let net = Sequential::new().then(Linear::new(784, 64)?).then(Relu);
/// let tree = "\
/// Sequential                                 50,240
/// ├─ 0: Linear (weight [64, 784], bias [64]) 50,240
/// └─ 1: Relu
/// 50,240 parameters";
/// assert_eq!(net.summary()?.to_string(), tree);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Summary {
    /// The parts in pre-order: the root comes first, and each part comes before those inside it.
    parts: Vec<Part>,
    /// The parts that enclose the traversal's position.
    open: Vec<usize>,
    frozen: u128,
}

#[derive(Clone, Debug, Default)]
struct Part {
    path: String,
    label: String,
    depth: usize,
    tensors: Vec<String>,
    parameters: u128,
}

impl Summary {
    pub(super) fn new() -> Self {
        Self { parts: vec![Part::default()], open: vec![0], frozen: 0 }
    }

    /// Returns the total number of elements in the tensors that are trained.
    pub fn parameters(&self) -> u64 {
        self.parts[0].parameters.try_into().unwrap_or(u64::MAX)
    }

    /// Closes the open parts that don't enclose `path`. Returns the index of the innermost part
    /// that does, and the rest of `path` within that part.
    fn enter<'a>(&mut self, path: &'a str) -> (usize, &'a str) {
        while let [_, .., innermost] = self.open[..] {
            let rest = path.strip_prefix(&self.parts[innermost].path);
            match rest.filter(|rest| rest.is_empty() || rest.starts_with('.')) {
                Some(rest) => return (innermost, rest.trim_start_matches('.')),
                None => self.open.pop(),
            };
        }
        (0, path)
    }

    pub(super) fn add_part(&mut self, path: &str, name: &str) {
        match self.enter(path) {
            (0, "") if self.parts[0].label.is_empty() => self.parts[0].label = name.to_owned(),
            // A wrapper with one unnamed field has already named the part at this path.
            (_, "") => {}
            (_, field) => {
                let (path, label) = (path.to_owned(), format!("{field}: {name}"));
                self.parts.push(Part { path, label, depth: self.open.len(), ..Part::default() });
                self.open.push(self.parts.len() - 1);
            }
        }
    }

    pub(super) fn add_leaf(&mut self, leaf: Leaf<'_>) {
        let ((part, field), len) = (self.enter(leaf.path()), leaf.tensor().len() as u128);
        let mut text = format!("{field} {:?}", leaf.tensor().dims()).trim_start().to_owned();
        match leaf.role() {
            Role::Parameter => {
                self.open.iter().for_each(|&part| self.parts[part].parameters += len)
            }
            Role::Frozen => (self.frozen, text) = (self.frozen + len, format!("frozen {text}")),
            Role::State | Role::Discrete => {}
        }
        self.parts[part].tensors.push(text);
    }

    /// Returns the tree-drawing characters that start a part's line.
    fn branches(&self, index: usize) -> String {
        let depth = self.parts[index].depth;
        let goes_on = |level: usize| {
            let later = self.parts[index + 1..].iter().map(|part| part.depth);
            later.take_while(|&later| later >= level).any(|later| later == level)
        };
        let branch = |level| {
            [["   ", "│  "], ["└─ ", "├─ "]][usize::from(level == depth)]
                [usize::from(goes_on(level))]
        };
        (1..=depth).map(branch).collect()
    }
}

fn grouped(count: u128) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// Lines longer than this are left out of the alignment, so that they don't push the other
        /// lines' counts to the right.
        const MAX_ALIGNED: usize = 100;
        let line = |(index, part): (usize, &Part)| {
            let tensors = format!(" ({})", part.tensors.join(", "));
            let tensors = if part.tensors.is_empty() { "" } else { &tensors };
            format!("{}{}{tensors}", self.branches(index), part.label)
        };
        let lines: Vec<_> = self.parts.iter().enumerate().map(line).collect();
        let widths = lines.iter().map(|line| line.chars().count());
        let width = widths.filter(|&width| width <= MAX_ALIGNED).max().unwrap_or(0);
        let total = grouped(self.parts[0].parameters);
        for (line, part) in lines.iter().zip(&self.parts) {
            match part.parameters {
                0 => writeln!(f, "{line}")?,
                count => writeln!(f, "{line:width$} {:>1$}", grouped(count), total.len())?,
            }
        }
        write!(f, "{total} parameters")?;
        if self.frozen > 0 { write!(f, ", and {} frozen", grouped(self.frozen)) } else { Ok(()) }
    }
}
