//! Choosing the cells that should find each object.
//!
//! An object takes the cells that already describe it best, and more of them the better they do, as in
//! OTA (Ge and others, 2021), with the soft costs of RTMDet (Lyu and others, 2022).

use crate::data::Object;
use crate::geometry::Bounds;
use crate::networks::Anchor;

/// An object gets as many cells as the sum of its best overlaps, of which this many count.
const CANDIDATES: usize = 13;
/// The cells from an object's centre at which distance starts to cost more than a poor box.
const RADIUS: f32 = 3.0;

/// What the detector makes of one image now.
pub(super) struct Guesses<'a> {
    pub(super) anchors: &'a [Anchor],
    /// For each cell, in pixels.
    pub(super) boxes: &'a [Bounds],
    /// For each cell and class.
    pub(super) confidences: &'a [f32],
}

/// A cell's task.
#[derive(Clone, Copy)]
pub(super) struct Duty<'a> {
    pub(super) object: &'a Object,
    /// How well its box does that now.
    pub(super) iou: f32,
    cost: f32,
}

pub(super) fn is_inside([x, y]: [f32; 2], bounds: Bounds) -> bool {
    (bounds.xmin..=bounds.xmax).contains(&x) && (bounds.ymin..=bounds.ymax).contains(&y)
}

/// For each cell. One that two objects want goes to the one that it suits better.
pub(super) fn assign<'a>(objects: &'a [Object], guesses: &Guesses<'_>) -> Vec<Option<Duty<'a>>> {
    let mut duties = vec![None::<Duty<'a>>; guesses.anchors.len()];
    for object in objects.iter().filter(|object| !object.is_crowd) {
        let mut candidates = Vec::from_iter(
            (0..duties.len()).filter_map(|cell| Some((cell, duty(object, cell, guesses)?))),
        );
        candidates.sort_by(|a, b| b.1.iou.total_cmp(&a.1.iou));
        let count =
            candidates.iter().take(CANDIDATES).map(|(_, duty)| duty.iou).sum::<f32>().max(1.0);
        candidates.sort_by(|a, b| a.1.cost.total_cmp(&b.1.cost));
        for (cell, duty) in candidates.into_iter().take(count as usize) {
            if duties[cell].is_none_or(|other| duty.cost < other.cost) {
                duties[cell] = Some(duty);
            }
        }
    }
    duties
}

/// If the cell is in the object, or next to the centre of one that is too small to hold a cell.
fn duty<'a>(
    object: &'a Object,
    cell: usize,
    Guesses { anchors, boxes, confidences }: &Guesses<'_>,
) -> Option<Duty<'a>> {
    let (Anchor { centre, stride }, middle) = (anchors[cell], object.bounds.centre());
    if !is_inside(
        centre,
        Bounds::from_centre(middle, object.bounds.extent().map(|side| side.max(stride))),
    ) {
        return None;
    }
    let (iou, classes) = (boxes[cell].iou(object.bounds), confidences.len() / anchors.len());
    let confidence = confidences[cell * classes + object.class].clamp(1e-6, 1.0 - 1e-6);
    let surprise = -(iou * confidence.ln() + (1.0 - iou) * (1.0 - confidence).ln());
    let distance = (centre[0] - middle[0]).hypot(centre[1] - middle[1]) / stride;
    let cost = surprise * (iou - confidence).powi(2) - 3.0 * (iou + 1e-7).ln()
        + 10f32.powf(distance - RADIUS);
    Some(Duty { object, iou, cost })
}
