//! A YOLO label file. Each line has a class's number, and then a box's centre and size, or the
//! points of an outline, in normalised coordinates.

use crate::data::labels::MAX_NORMALIZED;
use crate::data::syntax::numbers::{Notation, is_number};
use crate::data::syntax::text;
use crate::geometry::Bounds;

// What may be wrong with a line.
const UNKNOWN_FIFTH: &str = "ends in a number that isn't a confidence or a track's id; write a turned box as its four corners";
const TRIANGLE_OR_TRACK: &str = "may be a triangle, or a box with a confidence and a track's id; save just the first five numbers of a box";
const UNKNOWN_POINTS: &str = "has numbers after its box that aren't an outline's; for key points, give `kpt_shape` in data.yaml";

#[derive(Clone)]
pub(super) struct Line {
    pub(super) number: usize,
    pub(super) class: usize,
    /// The numbers after the class. There are at least four.
    values: Vec<f32>,
}

/// What a data set's lines have after their first four values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extras {
    /// The further points of an outline.
    Points,
    /// Key points, or a confidence and a track's id.
    Ignored,
    /// Six values are a triangle or else a tracked box, and nothing shows which.
    Unknown,
}

impl Extras {
    /// Infers what the extra values are. A track's id is a whole number, and a triangle's last
    /// corner is rarely on the photo's very edge.
    pub(super) fn of<'a>(lines: impl Iterator<Item = &'a Line>) -> Self {
        let long = Vec::from_iter(lines.filter(|line| line.values.len() > 5));
        // A key point is an x, a y and a whole number for whether it is visible.
        let is_posed = |line: &&Line| match line.values[4..].as_chunks() {
            (points @ [_, _, ..], []) => points.iter().all(|[_, _, seen]| seen.fract() == 0.0),
            _ => false,
        };
        if !long.is_empty() && long.iter().all(is_posed) {
            return Self::Ignored;
        }
        let ids = long.iter().map(|line| match line.values[..] {
            [_, _, _, _, _, id] if id.fract() == 0.0 => Some(id),
            _ => None,
        });
        match ids.collect::<Option<Vec<_>>>() {
            None => Self::Points,
            Some(ids) if ids.iter().any(|&id| id > 1.0) => Self::Ignored,
            Some(_) => Self::Unknown,
        }
    }
}

/// Splits a line into fields. If spaces separate them, a comma is a decimal mark. Otherwise
/// semicolons or commas separate them.
fn fields(line: &str) -> Vec<&str> {
    let line = line.split('#').next().unwrap_or(line);
    let separators: [fn(char) -> bool; 3] = [char::is_whitespace, |c| c == ';', |c| c == ','];
    let split = |is_separator| {
        let fields = line
            .split::<fn(char) -> bool>(is_separator)
            .map(|field| field.trim().trim_end_matches([',', ';']));
        Vec::from_iter(fields.filter(|field| !field.is_empty()))
    };
    separators.into_iter().map(split).find(|fields| fields.len() >= 5).unwrap_or_default()
}

/// Whether one of its first lines is five numbers or more.
pub(in crate::data::formats) fn starts_as_labels(text: &str) -> bool {
    let is_numbers = |fields: Vec<&str>| !fields.is_empty() && fields.into_iter().all(is_number);
    text::lines(text).take(3).any(|(_, line)| is_numbers(fields(line)))
}

pub(super) fn parse(text: &str) -> Result<Vec<Line>, String> {
    let line = |(number, line): (usize, &str)| {
        // A normalised coordinate has no thousands separator, so a comma is a decimal mark.
        let value = |field: &str| Notation::Point.parse(&field.replace(',', "."));
        let values = fields(line).into_iter().map(value).collect::<Result<Vec<_>, _>>();
        match values.as_deref() {
            Ok(&[class, ref values @ ..]) if class >= 0.0 && class.fract() == 0.0 => {
                Ok(Line { number, class: class as usize, values: values.to_vec() })
            }
            _ => Err(format!("line {number} isn't a class's number and four more")),
        }
    };
    text::lines(text).map(line).collect()
}

impl Line {
    pub(super) fn bounds(&self, extras: Extras) -> Result<Bounds, String> {
        let (bounds, shares) = match (&self.values[..], extras) {
            // A fifth value is a confidence, or a track's id.
            (&[_, _, _, _, fifth], _) if fifth.fract() != 0.0 && !(0.0..1.0).contains(&fifth) => {
                return Err(UNKNOWN_FIFTH.into());
            }
            (&[x, y, width, height] | &[x, y, width, height, _], _)
            | (&[x, y, width, height, ..], Extras::Ignored) => {
                (Bounds::from_centre([x, y], [width, height]), &self.values[..4])
            }
            (_, Extras::Unknown) => {
                return Err(TRIANGLE_OR_TRACK.into());
            }
            (points, _) if points.len() % 2 == 0 => (Bounds::around(points)?, points),
            _ => return Err(UNKNOWN_POINTS.into()),
        };
        match shares.iter().position(|&share| share > MAX_NORMALIZED) {
            Some(..4) => Err("is in pixels, not shares of the photo's sides".into()),
            Some(_) => Err(UNKNOWN_POINTS.into()),
            None => Ok(bounds),
        }
    }
}
