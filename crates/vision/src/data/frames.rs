//! Converting boxes from the coordinates that they were drawn in to the upright photo's, and
//! comparing them there.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use image::metadata::Orientation;
use overdub_core::Result;
use overdub_toolkit::classes::canonical;

use super::check;
use super::files::Storage;
use super::labels::{Frame, Labels};
use crate::geometry::{Bounds, Size};
use crate::malformed;
use crate::picture::Header;

/// How far two forms of one box may differ, in pixels. Some count from 1, and some round.
const TOLERANCE: f32 = 1.5;

/// Whether two sets of labels for a photo are the same, in whatever order and units.
pub(super) fn agree(first: &Labels, second: &Labels, storage: &Storage, photo: &Path) -> bool {
    if first == second {
        return true;
    }
    if first.box_labels.is_empty() && second.box_labels.is_empty() {
        let classes = |labels: &Labels| BTreeSet::from_iter(labels.names().map(canonical));
        return classes(first) == classes(second);
    }
    // A photo that can't be read is skipped under either.
    let Ok(check::Inspected { header, .. }) = check::inspect(storage, photo) else { return true };
    let placed = |labels: &Labels| {
        let place = to_photo(labels.frame, header).ok()?;
        let mut cells = Cells::new();
        for box_label in &labels.box_labels {
            let bounds = place(box_label.bounds).clipped_to(header.size.bounds());
            if bounds.extent().iter().all(|&side| side > TOLERANCE) {
                let corner = [bounds.xmin, bounds.ymin].map(|edge| (edge / TOLERANCE) as i32);
                cells.entry((canonical(&box_label.label), corner)).or_default().push(bounds);
            }
        }
        Some(cells)
    };
    let (Some(first), Some(second)) = (placed(first), placed(second)) else { return false };
    has_duplicates_of(&first, &second) && has_duplicates_of(&second, &first)
}

/// Boxes by their class, and by the square of a grid that their top left corner is in.
type Cells = HashMap<(String, [i32; 2]), Vec<Bounds>>;

/// Whether every box has a near-duplicate. Its corner must be in the same square of the grid or a
/// neighbouring one.
fn has_duplicates_of(duplicates: &Cells, boxes: &Cells) -> bool {
    let are_duplicates = |a: &Bounds, b: &Bounds| {
        a.edges().iter().zip(b.edges()).all(|(a, b)| (a - b).abs() <= TOLERANCE)
    };
    boxes.iter().all(|((label, [column, row]), boxes)| {
        let squares = (0..9).map(|step| [column + step % 3 - 1, row + step / 3 - 1]);
        let near = squares.filter_map(|square| duplicates.get(&(label.clone(), square))).flatten();
        boxes.iter().all(|bounds| near.clone().any(|duplicate| are_duplicates(bounds, duplicate)))
    })
}

/// Returns the function that maps a box from the frame that it was drawn in to the upright photo.
pub(super) fn to_photo(
    frame: Frame,
    Header { size, orientation }: Header,
) -> Result<impl Fn(Bounds) -> Bounds> {
    // Compares aspect ratios, allowing for each side of a resized copy being rounded.
    let is_like = |drawn: Size, other: Size| {
        let ([width, height], [other_width, other_height]) = (drawn.extent(), other.extent());
        (width * other_height - height * other_width).abs()
            <= width + height + other_width + other_height
    };
    let is_sideways = matches!(orientation.to_exif(), 5..);
    let (from, turn) = match frame {
        Frame::Normalized => (Bounds::UNIT, Orientation::NoTransforms),
        Frame::Pixels => (size.bounds(), Orientation::NoTransforms),
        Frame::Declared(drawn) if is_sideways && drawn != size && drawn.transposed() == size => {
            (drawn.bounds(), orientation)
        }
        Frame::Declared(drawn) if is_like(drawn, size) => {
            (drawn.bounds(), Orientation::NoTransforms)
        }
        Frame::Declared(drawn) if is_sideways && is_like(drawn.transposed(), size) => {
            (drawn.bounds(), orientation)
        }
        Frame::Declared(drawn) => {
            return Err(malformed(format!(
                "it is {size}, but its boxes are for an image of {drawn}"
            )));
        }
    };
    Ok(move |bounds: Bounds| {
        let ([width, height], rotated) = (from.extent(), bounds.transposed());
        let upright = match turn {
            Orientation::Rotate90FlipH => rotated,
            Orientation::Rotate90 => rotated.mirrored(height),
            Orientation::Rotate270 => bounds.mirrored(width).transposed(),
            Orientation::Rotate270FlipH => bounds.mirrored(width).transposed().mirrored(height),
            _ => return bounds.remapped(from, size.bounds()),
        };
        upright.remapped(from.transposed(), size.bounds())
    })
}
