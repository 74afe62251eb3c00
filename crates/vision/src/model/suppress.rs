//! Non-maximum suppression, class by class, as both export formats do it.

use super::Found;

/// A box that overlaps a surer one of its class by more than this is the same object.
pub(crate) const MAX_IOU: f32 = 0.55;
/// The boxes of one class that one picture may have.
pub(crate) const MAX_PER_CLASS: usize = 300;

/// The boxes that are left, surest first.
pub(super) fn suppress(mut candidates: Vec<Found>) -> Vec<Found> {
    candidates.sort_by(|a, b| a.class.cmp(&b.class).then(b.score.total_cmp(&a.score)));
    let mut kept = Vec::<Found>::new();
    for class in candidates.chunk_by(|a, b| a.class == b.class) {
        let first = kept.len();
        for next in class {
            let surer = &kept[first..];
            if surer.len() < MAX_PER_CLASS
                && surer.iter().all(|own| own.bounds.iou(next.bounds) <= MAX_IOU)
            {
                kept.push(*next);
            }
        }
    }
    kept.sort_by(|a, b| b.score.total_cmp(&a.score));
    kept
}
