//! Non-maximum suppression, class by class, as both export formats do it.

use super::ScoredBox;

/// A box whose IoU with a more confident box of its class is above this is the same object.
pub(crate) const MAX_IOU: f32 = 0.55;
/// The most boxes of one class that a picture may have.
pub(crate) const MAX_PER_CLASS: usize = 300;

/// Removes overlapping boxes, and returns the rest, most confident first.
pub(super) fn suppress(mut candidates: Vec<ScoredBox>) -> Vec<ScoredBox> {
    candidates.sort_by(|a, b| a.class.cmp(&b.class).then(b.score.total_cmp(&a.score)));
    let mut kept = Vec::<ScoredBox>::new();
    for class in candidates.chunk_by(|a, b| a.class == b.class) {
        let first = kept.len();
        for next in class {
            let stronger = &kept[first..];
            if stronger.len() < MAX_PER_CLASS
                && stronger.iter().all(|other| other.bounds.iou(next.bounds) <= MAX_IOU)
            {
                kept.push(*next);
            }
        }
    }
    kept.sort_by(|a, b| b.score.total_cmp(&a.score));
    kept
}
