//! Greedy non-maximum suppression of boxes.

use crate::simd::vectorized;
use crate::{Error, Result};

/// The low and the high end of a box along one axis, and then along the other.
pub type Extent = [[f32; 2]; 2];

/// The boxes that are compared with a candidate at once: enough to fill several vectors, and few enough
/// that an early match saves the rest.
const LANES: usize = 64;

/// Boxes that have been kept, one to a lane. A lane that is still all zeros overlaps nothing.
struct Block {
    lows: [[f32; LANES]; 2],
    highs: [[f32; LANES]; 2],
    areas: [f32; LANES],
}

impl Block {
    const EMPTY: Self =
        Self { lows: [[0.0; LANES]; 2], highs: [[0.0; LANES]; 2], areas: [0.0; LANES] };

    /// Returns the area of the intersection of `other` with the box in this lane.
    #[inline(always)]
    fn shared_area(&self, lane: usize, other: &Extent) -> f32 {
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let smaller = |a: f32, b: f32| if a < b { a } else { b };
        let side = |axis: usize| {
            let [low, high] = other[axis];
            larger(smaller(self.highs[axis][lane], high) - larger(self.lows[axis][lane], low), 0.0)
        };
        side(0) * side(1)
    }

    #[inline(always)]
    fn suppresses(&self, candidate: &Extent, area: f32, max_overlap: f32) -> bool {
        // Most boxes don't touch, and finding that out takes no division.
        let mut touches = false;
        for lane in 0..LANES {
            touches |= self.shared_area(lane, candidate) > 0.0;
        }
        if !touches {
            return false;
        }
        let mut overlaps = false;
        for lane in 0..LANES {
            let shared = self.shared_area(lane, candidate);
            overlaps |=
                (shared > 0.0) & (shared / (self.areas[lane] + area - shared) > max_overlap);
        }
        overlaps
    }
}

/// Returns the indices of the boxes that are kept. It goes through `candidates`, which index
/// `boxes` from best to worst, and keeps each whose intersection over union with every box kept so
/// far is at most `max_overlap`. It stops once it has kept `most`.
pub fn suppress(
    boxes: &[Extent],
    candidates: &[usize],
    max_overlap: f32,
    most: usize,
) -> Result<Vec<usize>> {
    if let Some(&index) = candidates.iter().find(|&&index| index >= boxes.len()) {
        return Err(Error::Index { index: index as i64, len: boxes.len() });
    }
    let (mut kept, mut blocks) = (Vec::new(), Vec::<Block>::new());
    vectorized!('candidates: for &index in candidates {
        if kept.len() == most {
            break;
        }
        let candidate = &boxes[index];
        let area = (candidate[0][1] - candidate[0][0]) * (candidate[1][1] - candidate[1][0]);
        for block in &blocks {
            if block.suppresses(candidate, area, max_overlap) {
                continue 'candidates;
            }
        }
        let lane = kept.len() % LANES;
        if lane == 0 {
            blocks.push(Block::EMPTY);
        }
        let block = &mut blocks[kept.len() / LANES];
        for (axis, &[low, high]) in candidate.iter().enumerate() {
            (block.lows[axis][lane], block.highs[axis][lane]) = (low, high);
        }
        block.areas[lane] = area;
        kept.push(index);
    });
    Ok(kept)
}
