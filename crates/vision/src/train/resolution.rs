//! Choosing the size of a network's input.

use std::ops::RangeInclusive;

use overdub_core::{Result, ensure};

use super::Method;
use crate::Split;
use crate::geometry::Size;
use crate::model::Kind;

/// The sides that a backbone's input may have. Each is a multiple of the least, its coarsest stride.
pub(crate) const SIDES: RangeInclusive<u32> = 32..=2048;

/// Chooses the input's size. A classifier's is square, and a detector's has the photos' median
/// aspect ratio.
pub(super) fn size(longer: Option<u32>, kind: Kind, method: Method, train: &Split) -> Result<Size> {
    if let Some(pixels) = longer {
        ensure!(
            SIDES.contains(&pixels),
            Invalid,
            "the resolution is {pixels}, but must be from {} to {}",
            SIDES.start(),
            SIDES.end()
        );
    }
    let (wanted, sizes) =
        (longer.map(|pixels| pixels as f32), train.items.iter().map(|item| item.size.extent()));
    let square = |pixels| Size::new(side(wanted.unwrap_or(pixels)), side(wanted.unwrap_or(pixels)));
    Ok(match (kind, method) {
        (Kind::SmallCnn, _) => train.items[0].size,
        (Kind::Classifier, Method::FromScratch) => {
            square(quantile(sizes.map(|[width, height]| width.min(height)), 0.5).min(128.0))
        }
        (Kind::Probe | Kind::Classifier, _) => square(224.0),
        (Kind::Detector, _) => {
            let aspect =
                quantile(sizes.map(|[width, height]| width / height), 0.5).clamp(0.25, 4.0);
            let [wide, tall] = [aspect.sqrt(), aspect.sqrt().recip()];
            let scale =
                wanted.map_or_else(|| detector_side(train), |longer| longer / wide.max(tall));
            // Batch norm needs more than one cell, even in a batch of one.
            let [width, height] = [wide, tall].map(|share| side(scale * share));
            Size::new(width.max(if height > 32 { 32 } else { 64 }), height)
        }
    })
}

pub(super) fn side(pixels: f32) -> u32 {
    ((pixels / *SIDES.start() as f32).round() as u32 * SIDES.start())
        .clamp(*SIDES.start(), *SIDES.end())
}

fn quantile(values: impl Iterator<Item = f32>, share: f32) -> f32 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f32::total_cmp);
    values.get((values.len() as f32 * share) as usize).copied().unwrap_or(1.0)
}

/// The side of a square with the area of a detector's input. It is 320, or up to 640 if a tenth of
/// the boxes would otherwise be under 12 pixels. It is never more than twice the photos' size.
fn detector_side(train: &Split) -> f32 {
    let shares = train.items.iter().flat_map(|item| {
        item.truth
            .objects()
            .iter()
            .map(|object| (object.bounds.area() / item.size.bounds().area()).sqrt())
    });
    let photo_side = quantile(train.items.iter().map(|item| item.size.bounds().area().sqrt()), 0.5);
    (12.0 / quantile(shares, 0.1)).clamp(320.0, 640.0).min(2.0 * photo_side)
}
