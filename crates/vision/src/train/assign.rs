//! Label assignment: choosing the cells that should predict each object.
//!
//! An object takes the cells that already describe it best, and more of them the better they do, as in
//! OTA (Ge and others, 2021), with the soft costs of RTMDet (Lyu and others, 2022). The host lists the
//! pairs that geometry allows, and the device chooses among them, so nothing is read back.

use overdub_core::{Adapt, DType, Keep, Result, Tensor};

use super::loss::overlap;
use crate::data::{GroundTruth, Object};
use crate::geometry::{Bounds, Size};
use crate::networks::Anchor;

/// How many cells each object chooses among. They are the nearest to its centre.
const CANDIDATES: usize = 64;
/// An object gets as many cells as the sum of this many of its highest IoUs.
const TOP_K: usize = 13;
/// The distance from an object's centre, in cells, at which distance starts to cost more than a
/// poor box.
const RADIUS: f32 = 3.0;
/// The smallest padded [`Pairs`] have room for this many objects in an average image, and this many
/// pairs in each cell.
const PADDED_OBJECTS: usize = 32;
const PADDED_PAIRS: usize = 8;

/// The training targets for each cell of a batch. Where `has_object` is false, the others mean
/// nothing.
pub(super) struct Targets {
    pub(super) has_object: Tensor,
    pub(super) classes: Tensor,
    /// The object's top left and bottom right, in normalised coordinates.
    pub(super) corners: [Tensor; 2],
    /// The IoU of the cell's predicted box with the object.
    pub(super) iou: Tensor,
}

/// Each object, paired with its candidate cells.
#[derive(Adapt)]
#[adapt(crate = "overdub_core")]
pub(super) struct Pairs {
    /// The objects' classes as `[objects]`, and their normalised edges as `[objects, 4]`.
    classes: Tensor,
    edges: Tensor,
    /// `[objects, CANDIDATES]`: a cell of the batch, and what its distance costs. That is infinite where
    /// an object has run out of candidates.
    cells: Tensor,
    penalties: Tensor,
    /// `[cells, most]`: the pairs that each cell is in, padded with the first pair.
    pairs_by_cell: Tensor,
}

impl Pairs {
    /// The first object is a placeholder with no candidates, which the padding points to.
    ///
    /// With `pads`, more placeholders and more padding round the sizes up, which changes no result.
    /// A run's batches then have only a few sets of sizes, so a GPU can replay its steps.
    pub(super) fn new(truths: &[GroundTruth], size: Size, pads: bool) -> Result<Self> {
        let (anchors, blank) = (Anchor::all(size), (0, f32::INFINITY));
        let (mut classes, mut edges, mut pairs) = (vec![0], vec![0.0; 4], vec![blank; CANDIDATES]);
        let mut pairs_by_cell = vec![Vec::new(); truths.len() * anchors.len()];
        for (image, truth) in truths.iter().enumerate() {
            for object in truth.objects().iter().filter(|object| object.is_counted()) {
                for (cell, distance) in candidates(object, &anchors) {
                    let cell = image * anchors.len() + cell;
                    pairs_by_cell[cell].push(pairs.len() as i64);
                    pairs.push((cell as i64, 10f32.powf(distance - RADIUS)));
                }
                classes.push(object.class as i64);
                edges.extend(object.bounds.remapped(size.bounds(), Bounds::UNIT).edges());
                pairs.resize(classes.len() * CANDIDATES, blank);
            }
        }
        let needed = (classes.len(), pairs_by_cell.iter().map(Vec::len).fold(1, usize::max));
        let (count, most) = if pads { padded_sizes(truths.len(), needed) } else { needed };
        classes.resize(count, 0);
        edges.resize(4 * count, 0.0);
        pairs.resize(count * CANDIDATES, blank);
        let (cells, penalties): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        pairs_by_cell.iter_mut().for_each(|pairs| pairs.resize(most, 0));
        Ok(Self {
            classes: Tensor::from_vec(classes, [count])?,
            edges: Tensor::from_vec(edges, [count, 4])?,
            cells: Tensor::from_vec(cells, [count, CANDIDATES])?,
            penalties: Tensor::from_vec(penalties, [count, CANDIDATES])?,
            pairs_by_cell: Tensor::from_vec(pairs_by_cell.concat(), [pairs_by_cell.len(), most])?,
        })
    }
}

/// Rounds up a batch's number of objects, and the most pairs that one cell is in. Both grow
/// together, since every combination of them would need a recording of its own.
fn padded_sizes(images: usize, (objects, pairs): (usize, usize)) -> (usize, usize) {
    let (mut padded_objects, mut padded_pairs) = (PADDED_OBJECTS * images, PADDED_PAIRS);
    while padded_objects < objects || padded_pairs < pairs {
        padded_objects *= 4;
        padded_pairs *= 2;
    }
    (padded_objects, padded_pairs)
}

pub(super) fn is_inside([x, y]: [f32; 2], bounds: Bounds) -> bool {
    (bounds.xmin..=bounds.xmax).contains(&x) && (bounds.ymin..=bounds.ymax).contains(&y)
}

/// The cells in an object, or next to the centre of one that is too small to hold any, each with its
/// distance from that centre in cells.
fn candidates(object: &Object, anchors: &[Anchor]) -> Vec<(usize, f32)> {
    let (middle, extent) = (object.bounds.centre(), object.bounds.extent());
    let distance = |(cell, &Anchor { centre, stride })| {
        is_inside(centre, Bounds::from_centre(middle, extent.map(|side| side.max(stride))))
            .then(|| (cell, (centre[0] - middle[0]).hypot(centre[1] - middle[1]) / stride))
    };
    let mut near = Vec::from_iter(anchors.iter().enumerate().filter_map(distance));
    near.sort_by(|a, b| a.1.total_cmp(&b.1));
    near.truncate(CANDIDATES);
    near
}

/// Assigns objects to cells, given each cell's corners as `[cells, 2]` and its confidences as
/// `[cells, classes]`. A cell that two objects choose goes to the one with the lower cost.
pub(super) fn assign(
    Pairs { classes, edges, cells, penalties, pairs_by_cell }: &Pairs,
    corners: &[Tensor; 2],
    confidences: &Tensor,
) -> Result<Targets> {
    let predicted_at = |x: &Tensor, places: &Tensor| x.stop_gradient()?.index_select(0, places);
    let predicted = [predicted_at(&corners[0], cells)?, predicted_at(&corners[1], cells)?];
    let [iou, _] = overlap(&predicted, &edges.unsqueeze(1)?.chunk(2)?)?;
    let iou = penalties.is_finite()?.select(&iou, 0)?;
    let places = ((cells * confidences.size(1)? as i64)? + classes.unsqueeze(1))?;
    let confidence = predicted_at(&confidences.flatten(0)?, &places)?.clamp(1e-6, 1.0 - 1e-6)?;

    let likelihood = ((&iou * confidence.log())? + (1.0 - &iou)? * (1.0 - &confidence)?.log())?;
    let fit = ((likelihood * (&iou - &confidence)?.square())? + (&iou + 1e-7)?.log()? * 3)?;
    let costs = (penalties - fit)?;
    let counts = iou.top_k(1, TOP_K)?.0.sum(Keep(1))?.maximum(1)?.cast(DType::I64)?;
    let is_taken = costs.argsort(1, false)?.argsort(1, false)?.lt(counts)?;

    let candidate_costs =
        is_taken.select(&costs, f64::INFINITY)?.flatten(0)?.index_select(0, pairs_by_cell)?;
    let winners = pairs_by_cell.gather(1, &candidate_costs.argmin(1)?.unsqueeze(1)?)?.squeeze(1)?;
    let objects = winners.quotient(CANDIDATES as i64)?;
    Ok(Targets {
        has_object: candidate_costs.min(1)?.is_finite()?,
        classes: classes.index_select(0, &objects)?,
        corners: edges.index_select(0, &objects)?.chunk(1)?,
        iou: iou.flatten(0)?.index_select(0, &winners)?,
    })
}
