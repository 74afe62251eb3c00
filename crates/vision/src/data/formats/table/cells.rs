//! What one cell may hold: classes or boxes.

use serde_json::Value;

use super::BoxFormat;
use super::box_columns::{self, BOXES, DeclaredFormat};
use crate::data::formats::target::{self, is_among, simplified};
use crate::data::syntax::json;
use crate::data::syntax::numbers::{Notation, is_number};
use crate::data::syntax::text::excerpt;

/// What a spreadsheet shows for a formula that failed.
const ERRORS: [&str; 9] =
    ["#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#DIV/0!", "#SPILL!", "#NV"];
/// What pandas, R, databases and people write for a missing value.
const MISSING: [&str; 9] = ["N/A", "n/a", "NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N"];

/// A box as it is written, before it is known what its numbers mean.
pub(super) struct RawBox {
    pub(super) label: Option<String>,
    /// Four numbers, or else the points of an outline.
    pub(super) numbers: Vec<f32>,
    /// The format, if the cell itself gives one.
    pub(super) format: Option<BoxFormat>,
}

pub(super) fn is_error(cell: &str) -> bool {
    ERRORS.contains(&cell)
}

pub(super) fn is_placeholder(cell: &str) -> bool {
    is_error(cell) || MISSING.contains(&cell)
}

/// Parses a cell of classes: a name, a list of names, or Label Studio's `choices`.
pub(super) fn classes(cell: &str) -> Result<Vec<String>, String> {
    let no_class = || format!("{} isn't a class", excerpt(cell));
    if let Some(value) = json::in_cell(cell) {
        let list = value.get("choices").unwrap_or(&value).as_array();
        return list.and_then(|list| list.iter().map(json::text).collect()).ok_or_else(no_class);
    }
    let numbers = words(cell).filter(|word| is_number(word)).count();
    match cell.starts_with("[{")
        || cell.starts_with("{\"")
        || numbers >= 4 && numbers + 1 >= words(cell).count()
    {
        true => Err(no_class() + ", and several classes for one photo aren't supported"),
        false if cell.contains('\n') => {
            Err(no_class() + ", since it runs over a line's end; check its quotes")
        }
        false => Ok(Vec::from_iter(Some(cell.to_owned()).filter(|cell| !cell.is_empty()))),
    }
}

fn words(cell: &str) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c.is_whitespace() || "[](),;".contains(c);
    cell.split(is_separator).filter(|word| {
        !word.is_empty() && !word.starts_with("np.") && !["array", "tensor"].contains(word)
    })
}

/// Whether a cell under this heading is a box or several. Four numbers under `label` are classes.
pub(super) fn holds_boxes(cell: &str, heading: &str) -> bool {
    let is_plain = !cell.contains('{');
    let is_allowed = !is_plain
        || is_among(BOXES, heading)
        || !is_among(target::CLASS, heading) && words(cell).count() == 4;
    is_allowed && boxes(cell).is_ok_and(|boxes| !boxes.is_empty())
        || cell.contains("coordinates") && cell.starts_with(['[', '{'])
}

pub(super) fn names_its_boxes(cell: &str) -> bool {
    boxes(cell)
        .map_or(cell.contains("label"), |boxes| boxes.iter().any(|written| written.label.is_some()))
}

/// Parses a cell of boxes: four numbers, a list of such lists, or objects such as Turi Create's.
pub(super) fn boxes(cell: &str) -> Result<Vec<RawBox>, String> {
    if cell.contains('{') {
        let value = json::in_cell(cell)
            .ok_or_else(|| format!("{} isn't a list of boxes", excerpt(cell)))?;
        let objects = json::one_or_many(&value);
        return Ok(objects
            .iter()
            .map(in_object)
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .flatten()
            .collect());
    }
    let mut groups = Vec::new();
    // Each innermost bracket is a box or a point.
    for group in cell.split(']').filter(|group| words(group).next().is_some()) {
        groups.push(
            words(group).map(|word| Notation::Point.parse(word)).collect::<Result<Vec<_>, _>>()?,
        );
    }
    in_groups(groups).ok_or_else(|| format!("{} isn't four numbers", excerpt(cell)))
}

fn in_groups(groups: Vec<Vec<f32>>) -> Option<Vec<RawBox>> {
    if groups.len() > 1 && groups.iter().all(|group| group.len() == 2) {
        return Some(vec![RawBox {
            label: None,
            numbers: groups.concat(),
            format: Some(BoxFormat::Corners),
        }]);
    }
    groups
        .into_iter()
        .map(|numbers| {
            (numbers.len() == 4).then_some(RawBox { label: None, numbers, format: None })
        })
        .collect()
}

/// One box with its `label`, or lists of boxes and of their classes, as in Hugging Face's `objects`.
fn in_object(object: &Value) -> Result<Vec<RawBox>, String> {
    let fields = Vec::from_iter(object.as_object().into_iter().flatten());
    let under =
        |headings| fields.iter().find(|(key, _)| is_among(headings, key)).map(|(_, value)| *value);
    let mut boxes = match under(BOXES) {
        // Turi Create's and Create ML's `x` and `y` are the centre.
        Some(inner) if inner.is_object() && object.get("coordinates").is_some() => {
            let numbers = json::numbers(inner, ["x", "y", "width", "height"])?.to_vec();
            vec![RawBox { label: None, numbers, format: Some(BoxFormat::CentreAndSize) }]
        }
        Some(inner) if inner.is_object() => vec![in_keys(inner)?],
        Some(list) => {
            let is_nested = json::items(list).first().is_none_or(Value::is_array);
            let groups = if is_nested { json::items(list) } else { std::slice::from_ref(list) };
            in_groups(groups.iter().map(json::flat_numbers).collect::<Result<_, _>>()?)
                .ok_or("a box isn't four numbers")?
        }
        None => vec![in_keys(object)?],
    };
    if let Some(labels) = under(target::CLASS).or(under("name")) {
        let labels = json::one_or_many(labels);
        if labels.len() != boxes.len() {
            return Err(format!(
                "it has {} boxes, but {} classes for them",
                boxes.len(),
                labels.len()
            ));
        }
        boxes.iter_mut().zip(labels).for_each(|(written, label)| written.label = json::text(label));
    }
    Ok(boxes)
}

/// An object whose keys are those that a table's headings might be.
fn in_keys(object: &Value) -> Result<RawBox, String> {
    let keys = Vec::from_iter(object.as_object().into_iter().flat_map(|fields| fields.keys()));
    let headings = Vec::from_iter(keys.iter().map(|key| simplified(key)).enumerate());
    let (positions, declared_format) = box_columns::box_headings(&headings)
        .ok_or("a box needs `coordinates` of x, y, width and height")?;
    let numbers = positions
        .iter()
        .map(|&position| json::number(object, keys[position]))
        .collect::<Result<_, _>>()?;
    let format = if let DeclaredFormat::Format(format) = declared_format {
        format
    } else {
        BoxFormat::CornerAndSize
    };
    Ok(RawBox { label: None, numbers, format: Some(format) })
}
