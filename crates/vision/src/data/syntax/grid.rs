//! Separated values as rows of cells.

use std::borrow::Cow;

use csv::{ReaderBuilder, Trim};

use super::numbers::Notation;

const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// The rows that are looked at to find the separator.
const SAMPLE: usize = 50;

pub(in crate::data) struct Row {
    /// Its line in the file, or its position in a list, from 1.
    pub(in crate::data) number: usize,
    /// Its cells, trimmed.
    pub(in crate::data) cells: Vec<String>,
}

impl Row {
    /// A short row is empty at its end.
    pub(in crate::data) fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    pub(in crate::data) fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(String::as_str).filter(|cell| !cell.is_empty())
    }
}

pub(in crate::data) struct Grid {
    /// The rows that aren't empty.
    pub(in crate::data) rows: Vec<Row>,
    /// The notation to assume for its numbers, unless they show another.
    pub(in crate::data) notation: Notation,
}

/// Parses a table. The separator is the one that splits the most keys from other cells, or else the
/// one that the most lines have.
pub(in crate::data) fn parse(text: &str, is_key: impl Fn(&str) -> bool) -> Result<Grid, String> {
    let start = &text[..text.match_indices('\n').nth(SAMPLE).map_or(text.len(), |(end, _)| end)];
    let rank = |&separator: &char| {
        let rows = rows(start, separator).unwrap_or_default();
        let divided = Vec::from_iter(rows.iter().filter(|row| row.cells.len() > 1));
        (divided.iter().filter(|row| row.filled().any(&is_key)).count(), divided.len())
    };
    let separator = SEPARATORS.into_iter().rev().max_by_key(rank).unwrap_or(',');
    let rows = rows(text, separator)?;
    match rows.last() {
        Some(last)
            if text.matches('"').count() % 2 == 1
                && last.filled().any(|cell| cell.contains('\n')) =>
        {
            Err(format!("line {} opens a quote that is never closed", last.number))
        }
        // Spreadsheets that write decimal commas divide their cells with something else.
        _ if separator == ',' => Ok(Grid { rows, notation: Notation::MachineWritten }),
        _ => Ok(Grid { rows, notation: Notation::Unknown }),
    }
}

fn rows(text: &str, separator: char) -> Result<Vec<Row>, String> {
    let text =
        String::from_iter(text.split_inclusive('\n').map(|line| with_list_quoted(line, separator)));
    let mut reader = ReaderBuilder::new();
    reader.delimiter(separator as u8).has_headers(false).flexible(true).trim(Trim::All);
    let (mut rows, mut number, mut counted) = (Vec::new(), 1, 0);
    for record in reader.from_reader(text.as_bytes()).into_records() {
        let record = record.map_err(|error| error.to_string())?;
        // A record's position is that of any blank lines before it.
        let position = record.position().map_or(counted, |position| position.byte() as usize);
        let start = text.len() - text[position..].trim_start_matches('\n').len();
        number += text[counted..start].matches('\n').count();
        counted = start;
        let row = Row {
            number,
            cells: record.iter().map(|cell| without_guard(cell).to_owned()).collect(),
        };
        if row.filled().next().is_some() {
            rows.push(row);
        }
    }
    Ok(rows)
}

/// Removes the apostrophe that keeps a spreadsheet from running a cell as a formula.
fn without_guard(cell: &str) -> &str {
    cell.strip_prefix('\'')
        .filter(|rest| rest.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\n']))
        .unwrap_or(cell)
}

/// Quotes a list of boxes in a line, since scripts for Turi Create write one into a cell without
/// quotes.
fn with_list_quoted(line: &str, separator: char) -> Cow<'_, str> {
    let quoted = || {
        let (before, list) = line.split_at(line.find(['"', '['])?);
        if !list.starts_with('[') || !before.trim_end_matches(' ').ends_with(separator) {
            return None;
        }
        let mut depth = 0;
        let (last, _) = list.char_indices().find(|&(_, c)| {
            depth += i32::from(c == '[') - i32::from(c == ']');
            depth == 0
        })?;
        let (list, after) = list.split_at(last + 1);
        Some(format!("{}\"{}\"{after}", before.trim_end_matches(' '), list.replace('"', "\"\"")))
    };
    quoted().map_or(Cow::Borrowed(line), Cow::Owned)
}
