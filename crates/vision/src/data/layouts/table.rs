//! A table of files, with a class or a box in each row.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::columns::{Class, Columns, Geometry};
use super::{Frame, Labels, Layout, Mark, Reading, Record, originals_first};
use crate::data::parts::Part;
use crate::data::survey::{File, Survey};
use crate::data::{Notice, text};
use crate::geometry::Bounds;

/// With boxes, and with classes.
pub(super) fn read(survey: &Survey, notices: &mut Vec<Notice>) -> [Reading; 2] {
    let [mut boxes, mut classes] = [Layout::Csv; 2].map(Reading::new);
    // A table that the user names may be a spreadsheet's export as text.
    let extensions = &["csv", "tsv", "txt"][..2 + usize::from(survey.has_chosen())];
    for file in originals_first(survey.label_files(extensions)) {
        if text::extension(file) == "txt" && survey.namesake(file).is_ok() {
            continue;
        }
        if text::stem(file).contains("submission") && !survey.has_chosen() {
            notices.push(Notice::remark(file, "ignored, being a submission and not labels"));
            continue;
        }
        match table(survey, file) {
            Ok((columns, rows)) => {
                let reading = if columns.boxes.is_some() { &mut boxes } else { &mut classes };
                let frame = columns.frame(&rows);
                let (named, nameless): (Vec<_>, Vec<_>) =
                    rows.iter().partition(|row| !cell(row, columns.file).is_empty());
                for row in nameless {
                    reading.note(Notice::fault(
                        file,
                        format_args!("line {} names no photo, and is left out", line(row)),
                    ));
                }
                reading.add_listing(
                    survey,
                    file,
                    named.into_iter().map(|row| columns.record(row, frame)),
                );
            }
            Err(cause) => notices.push(Notice::skipped(file, cause)),
        }
    }
    [boxes, classes]
}

pub(super) fn cell(row: &StringRecord, column: usize) -> &str {
    row.get(column).unwrap_or_default()
}

fn line(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::line)
}

/// Its separator is the one under which its columns make sense.
fn table(survey: &Survey, file: &File) -> Result<(Columns, Vec<StringRecord>), String> {
    let text = text::read(file).map_err(|error| error.to_string())?;
    let mut separators = [b',', b';', b'\t', b'|'];
    separators.sort_by_key(|&separator| {
        std::cmp::Reverse(
            text.lines().take(20).filter(|line| line.as_bytes().contains(&separator)).count(),
        )
    });
    let mut first_failure = None;
    for separator in separators {
        let mut reader = ReaderBuilder::new();
        let reader = reader
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .from_reader(text.as_bytes());
        let rows = reader
            .into_records()
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| error.to_string())?;
        let rows =
            Vec::from_iter(rows.into_iter().filter(|row| row.iter().any(|cell| !cell.is_empty())));
        match Columns::of(rows, |name| survey.find(name, file).is_ok()) {
            Ok(found) => return Ok(found),
            Err(cause) => _ = first_failure.get_or_insert(cause),
        }
    }
    Err(first_failure.unwrap_or_default())
}

impl Columns {
    /// Numbers that never pass 1, or barely, are shares of the photo's sides.
    fn frame(&self, rows: &[StringRecord]) -> Frame {
        let columns = self.boxes.iter().flat_map(|(_, columns)| columns);
        let mut numbers = columns
            .flat_map(|&column| rows.iter().filter_map(move |row| text::number(cell(row, column))));
        if numbers.all(|number| number < 1.5) { Frame::Shares } else { Frame::Pixels }
    }

    fn record(&self, row: &StringRecord, frame: Frame) -> Record {
        let split = self.split.map(|column| cell(row, column)).filter(|split| !split.is_empty());
        let part = split.and_then(Part::named_in);
        let labels = match split {
            Some(split) if part.is_none() => Err(format!("has the unknown split `{split}`")),
            _ => self.labels(row, frame).map_err(str::to_owned),
        };
        Record {
            name: cell(row, self.file).to_owned(),
            labels: labels.map_err(|cause| format!("line {} {cause}", line(row))),
            part,
        }
    }

    fn labels(&self, row: &StringRecord, frame: Frame) -> Result<Labels, &'static str> {
        if row.iter().skip(self.count).any(|cell| !cell.is_empty()) {
            return Err("has more cells than the others; quote any that holds the separator");
        }
        let class = match &self.class {
            Class::Named(column) => {
                Some(cell(row, *column)).filter(|class| !class.is_empty()).ok_or("has no class")
            }
            Class::Ticked(options) => {
                let mut ticked = options
                    .iter()
                    .filter(|(column, _)| text::number(cell(row, *column)) == Some(1.0));
                ticked
                    .next()
                    .filter(|_| ticked.next().is_none())
                    .map(|(_, name)| &**name)
                    .ok_or("needs exactly one class")
            }
            Class::Unnamed => Ok("object"),
        };
        let Some((geometry, columns)) = self.boxes else {
            return Ok(Labels::Class(class?.to_owned()));
        };
        let number = |column| text::number(cell(row, column));
        let frame = match self.size {
            Some([width, height]) if frame == Frame::Pixels => {
                Frame::of(number(width), number(height))
            }
            _ => frame,
        };
        let mark = match (columns.map(number), geometry) {
            ([Some(x0), Some(y0), Some(x1), Some(y1)], Geometry::Corners) => {
                Mark::between(class?, [x0, y0, x1, y1])
            }
            ([Some(x), Some(y), Some(width), Some(height)], Geometry::CornerAndSize) => {
                Mark::new(class?, Bounds::from_corner([x, y], [width, height]))
            }
            ([Some(x), Some(y), Some(width), Some(height)], Geometry::CentreAndSize) => {
                Mark::new(class?, Bounds::from_centre([x, y], [width, height]))
            }
            // A row with no numbers stands for a photo with nothing in it.
            _ if columns.iter().all(|&column| cell(row, column).is_empty()) => {
                return Ok(Labels::Boxes(Vec::new(), frame));
            }
            _ => return Err("needs four numbers for its box"),
        };
        Ok(Labels::Boxes(vec![mark], frame))
    }
}
