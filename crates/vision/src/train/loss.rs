//! What training makes small.

use overdub_core::{Adapt, Element, Result, Tensor};
use overdub_nn::loss::{CrossEntropy, binary_cross_entropy};

use super::assign::{Guesses, assign, is_inside};
use crate::data::Truth;
use crate::geometry::{Bounds, Size};
use crate::networks::{Anchor, Raw};

/// How much a box's fit counts, beside its class and its objectness.
const BOX_WEIGHT: f64 = 2.0;
/// A detector's classes are balanced only in part, since a rare one's few boxes are soon learnt by heart.
const RARITY_POWER: f32 = 0.25;

/// A weight for each class that makes it count as much as any other, with a mean of 1 over the images.
pub(super) fn balancing(counts: &[usize]) -> Vec<f32> {
    let (all, classes) =
        (counts.iter().sum::<usize>(), counts.iter().filter(|&&count| count > 0).count());
    counts.iter().map(|&count| all as f32 / (classes * count.max(1)) as f32).collect()
}

/// Values from the host, in rows of `width`, beside another tensor.
fn rows<T: Element>(values: Vec<T>, width: usize, beside: &Tensor) -> Result<Tensor> {
    let shape = [values.len() / width, width];
    Tensor::from_vec(values, &shape[..1 + usize::from(width > 1)])?.to(beside.device())
}

/// The cross-entropy, with each image weighed by its class.
pub(super) fn of_classes(
    logits: &Tensor,
    truths: &[Truth],
    weights: &[f32],
    smoothing: f64,
) -> Result<Tensor> {
    let (classes, weights) =
        truths.iter().filter_map(Truth::class).map(|class| (class as i64, weights[class])).unzip();
    let each =
        CrossEntropy::new().smoothing(smoothing).of(logits, &rows(classes, 1, logits)?)?.each();
    (each * rows(weights, 1, logits)?)?.mean(..)
}

/// What the cells of a batch should give.
#[derive(Default)]
struct Targets {
    /// For each cell: how well its box fits its object, or 0 if it has none.
    objectness: Vec<f32>,
    /// For each cell: its weight, which is 0 if it lies in a crowd and has no object.
    counts: Vec<f32>,
    /// The cells that have an object, and for each its class, its weight, and its box as shares.
    cells: Vec<i64>,
    classes: Vec<i64>,
    weights: Vec<f32>,
    low: Vec<f32>,
    high: Vec<f32>,
}

impl Targets {
    fn new(
        raw: &Raw,
        corners: &[Tensor; 2],
        truths: &[Truth],
        size: Size,
        rarity: &[f32],
    ) -> Result<Self> {
        let read = |x: &Tensor| x.stop_gradient()?.to_vec::<f32>();
        let (anchors, confidences, [low, high]) =
            (Anchor::all(size), read(&raw.confidences()?)?, corners.each_ref().map(read));
        let in_pixels = |(&[x0, y0], &[x1, y1]): (&[f32; 2], &[f32; 2])| {
            Bounds::new([x0, y0, x1, y1]).carried(Bounds::UNIT, size.bounds())
        };
        let boxes =
            Vec::from_iter(low?.as_chunks().0.iter().zip(high?.as_chunks().0).map(in_pixels));
        let images =
            boxes.chunks(anchors.len()).zip(confidences.chunks(confidences.len() / truths.len()));
        let mut targets = Self::default();
        for (objects, (boxes, confidences)) in truths.iter().map(Truth::objects).zip(images) {
            let crowds = Vec::from_iter(objects.iter().filter(|object| object.is_crowd));
            for (duty, anchor) in
                assign(objects, &Guesses { anchors: &anchors, boxes, confidences })
                    .into_iter()
                    .zip(&anchors)
            {
                let stress = duty.map_or(1.0, |duty| rarity[duty.object.class].powf(RARITY_POWER));
                if let Some(duty) = duty {
                    let edges = duty.object.bounds.carried(size.bounds(), Bounds::UNIT).edges();
                    targets.cells.push(targets.objectness.len() as i64);
                    targets.classes.push(duty.object.class as i64);
                    targets.weights.push(duty.iou.max(0.1) * stress);
                    targets.low.extend(&edges[..2]);
                    targets.high.extend(&edges[2..]);
                }
                let is_excused = duty.is_none()
                    && crowds.iter().any(|crowd| is_inside(anchor.centre, crowd.bounds));
                targets.counts.push(if is_excused { 0.0 } else { stress });
                targets.objectness.push(duty.map_or(0.0, |duty| duty.iou));
            }
        }
        Ok(targets)
    }
}

/// The quality focal loss (Li and others, 2020) on every cell's objectness, and for the cells that have
/// an object, the generalised IoU loss (Rezatofighi and others, 2019) and the cross-entropy of its class.
pub(super) fn of_boxes(raw: &Raw, truths: &[Truth], size: Size, rarity: &[f32]) -> Result<Tensor> {
    let corners = raw.corners(size)?;
    let targets = Targets::new(raw, &corners, truths, size, rarity)?;
    let (logits, total) =
        (raw.objectness.flatten(0)?, targets.weights.iter().sum::<f32>().max(1.0));
    let wanted = rows(targets.objectness, 1, &logits)?;
    let focus = ((logits.sigmoid()? - &wanted)?.square()? * rows(targets.counts, 1, &logits)?)?;
    let mut loss = (binary_cross_entropy(&logits, &wanted)?.each() * focus)?.sum_all()?;
    if !targets.cells.is_empty() {
        let cells = rows(targets.cells, 1, &logits)?;
        let chosen = |x: &Tensor| x.reshape([logits.len(), x.size(2)?])?.index_select(0, &cells);
        let overlaps = generalized_iou(
            [chosen(&corners[0])?, chosen(&corners[1])?],
            [rows(targets.low, 2, &logits)?, rows(targets.high, 2, &logits)?],
        )?;
        let classes = CrossEntropy::new()
            .of(&chosen(&raw.classes)?, &rows(targets.classes, 1, &logits)?)?
            .each();
        let each = (((1.0 - overlaps)? * BOX_WEIGHT)? + classes)?;
        loss = (loss + (each * rows(targets.weights, 1, &logits)?)?.sum_all())?;
    }
    loss / f64::from(total)
}

/// The IoU of pairs of boxes, less the share of the box around both that neither covers. Each is given
/// as its top left and bottom right, of `[count, 2]`.
fn generalized_iou(
    [low, high]: [Tensor; 2],
    [other_low, other_high]: [Tensor; 2],
) -> Result<Tensor> {
    let area = |low: &Tensor, high: &Tensor| {
        let [width, height] = (high - low)?.relu()?.chunk(1)?;
        (width * height)?.squeeze(1)
    };
    let shared = area(&low.maximum(&other_low)?, &high.minimum(&other_high)?)?;
    let around = (area(&low.minimum(&other_low)?, &high.maximum(&other_high)?)? + 1e-12)?;
    let union = ((area(&low, &high)? + area(&other_low, &other_high) - &shared)? + 1e-12)?;
    (shared / &union)? - (&around - &union)? / around
}
