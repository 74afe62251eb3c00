//! Scores by class, to print or to put in a report.

use std::fmt::{self, Display};

use crate::text::printable;

/// A longer name pushes its row's numbers to the right, and not the whole table's.
const MAX_NAME_WIDTH: usize = 40;

/// A row for each class, with a count and some metrics. It prints as aligned columns.
#[derive(Clone, Debug)]
pub struct Table {
    /// The headings come first.
    pub(crate) rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with no classes yet, given the headings of its count and of its metrics.
    pub fn new(count: &str, metrics: &[&str]) -> Self {
        let headings = ["class", count].into_iter().chain(metrics.iter().copied());
        Self { rows: vec![headings.map(str::to_owned).collect()] }
    }

    /// Adds one class's row.
    pub fn add(&mut self, class: &str, count: usize, metrics: &[f64]) {
        let mut row = vec![class.to_owned(), count.to_string()];
        row.extend(metrics.iter().map(|metric| format!("{metric:.3}")));
        self.rows.push(row);
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths = self.rows.iter().map(|row| printable(&row[0]).chars().count());
        let width = widths.max().unwrap_or(0).min(MAX_NAME_WIDTH);
        for row in &self.rows {
            write!(f, "{:width$}", printable(&row[0]))?;
            row[1..].iter().try_for_each(|cell| write!(f, "{cell:>13}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
