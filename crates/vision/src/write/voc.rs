//! Pascal VOC's XML: an `annotation` with the photo's `size`, and an `object` for each box.

use quick_xml::escape::partial_escape;

use super::record::{Object, Record};
use crate::geometry::Size;

/// Whether XML 1.0 can hold the text. A parser would turn a carriage return into a line feed.
pub(super) fn can_hold(text: &str) -> bool {
    text.chars().all(|c| matches!(c, '\t' | '\n' | ' '..='\u{fffd}' | '\u{10000}'..))
}

/// One photo's XML. It is UTF-8, so it needs no declaration.
pub(super) fn text(record: &Record<'_>) -> String {
    let (folder, filename) = record.file.rsplit_once('/').unwrap_or(("", &record.file));
    let [folder, filename] = [folder, filename].map(partial_escape);
    let Size { width, height } = record.size;
    let objects =
        String::from_iter(record.objects.iter().map(|object| element(object, record.size)));
    format!(
        "<annotation>
  <folder>{folder}</folder>
  <filename>{filename}</filename>
  <size>
    <width>{width}</width>
    <height>{height}</height>
    <depth>3</depth>
  </size>
  <segmented>0</segmented>
{objects}</annotation>
"
    )
}

/// Edges count from 0, as labelImg and CVAT read them.
fn element(object: &Object<'_>, photo: Size) -> String {
    let (name, score) = (partial_escape(object.label), object.score);
    let [left, top, right, bottom] = object.edges;
    let [xmin, xmax] = whole_pixels(left, right, photo.width);
    let [ymin, ymax] = whole_pixels(top, bottom, photo.height);
    format!(
        "  <object>
    <name>{name}</name>
    <pose>Unspecified</pose>
    <truncated>0</truncated>
    <difficult>0</difficult>
    <score>{score}</score>
    <bndbox>
      <xmin>{xmin}</xmin>
      <ymin>{ymin}</ymin>
      <xmax>{xmax}</xmax>
      <ymax>{ymax}</ymax>
    </bndbox>
  </object>
"
    )
}

/// Two opposite edges as the integers that VOC has, at least a pixel apart on a side of this length.
fn whole_pixels(start: f64, end: f64, side: u32) -> [u32; 2] {
    let start = (start.round() as u32).min(side - 1);
    [start, (end.round() as u32).max(start + 1)]
}
