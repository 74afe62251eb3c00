//! Giving a photo the tones of the IDX images that a model was trained on.
//!
//! MNIST and its like show light ink on a background of 0, while people photograph dark ink on paper.

use overdub_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::geometry::Size;

/// A background within this many levels of the training images' needs no change.
const TOLERANCE: u8 = 16;
/// Anything fainter is more likely the grain of blank paper than ink, and isn't stretched in full.
const MIN_CONTRAST: f32 = 32.0;
/// The share of the training images that must have the usual tones for those to count as the rule.
const MIN_AGREEMENT: f64 = 0.98;
/// Enough training images to measure that share.
const SAMPLE_COUNT: usize = 2000;

/// The grey levels that the images of an IDX file have in common.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Tones {
    /// Something drawn on a plain background, with the usual level of each.
    Plain { background: u8, ink: u8 },
    /// They have no background in common, so photos keep their tones.
    Varied,
}

impl Tones {
    /// Measures the tones of images of `u8[count, 1, height, width]`.
    pub(crate) fn of_images(images: &Tensor, size: Size) -> Result<Self> {
        let count = images.shape()[0];
        let sampled = images.slice_by(0, .., count.div_ceil(SAMPLE_COUNT))?.to_bytes()?;
        let each = sampled.chunks_exact(size.axes().iter().product());
        let measured = Vec::from_iter(each.map(|levels| Measured::of(levels, size)));
        let background = median(measured.iter().map(|image| image.background));
        let ink = median(measured.iter().map(|image| image.ink));
        let agreeing = measured.iter().filter(|image| image.is_like(background, ink)).count();
        let is_plain = has_margin(size)
            && background.abs_diff(ink) > TOLERANCE
            && agreeing as f64 >= MIN_AGREEMENT * measured.len() as f64;
        Ok(if is_plain { Self::Plain { background, ink } } else { Self::Varied })
    }

    /// The tones to assume for images that weren't measured. As in MNIST, 0 is background and 255
    /// is ink.
    pub(super) fn presumed(size: Size) -> Self {
        if has_margin(size) { Self::Plain { background: 0, ink: 255 } } else { Self::Varied }
    }

    /// Maps a grey image's background and ink to these, unless it is like them already.
    pub(super) fn impose(self, levels: &mut [u8], size: Size) {
        let Self::Plain { background, ink } = self else { return };
        let photo = Measured::of(levels, size);
        if photo.is_like(background, ink) {
            return;
        }
        let paper = f32::from(photo.background);
        let towards_ink = f32::from(photo.ink) - paper;
        let contrast = towards_ink.abs().max(MIN_CONTRAST);
        // Paper is never evenly lit, so all that is within its own variation becomes background.
        let floor = (2.0 * f32::from(photo.unevenness)).min(contrast / 2.0);
        let [background, ink] = [background, ink].map(f32::from);
        for level in levels {
            let depth = (f32::from(*level) - paper) * towards_ink.signum();
            let coverage = (depth - floor).max(0.0) / (contrast - floor);
            *level = (background + coverage * (ink - background) + 0.5) as u8;
        }
    }
}

/// The tones of one grey image.
struct Measured {
    /// The median of its border.
    background: u8,
    /// The median distance of its border from that.
    unevenness: u8,
    /// Its darkest or its lightest level, whichever is further from the background.
    ink: u8,
}

impl Measured {
    fn of(levels: &[u8], size: Size) -> Self {
        let [height, width] = size.axes();
        let is_on_border = |index: usize| {
            [0, height - 1].contains(&(index / width)) || [0, width - 1].contains(&(index % width))
        };
        let indices = (0..levels.len()).filter(|&index| is_on_border(index));
        let border = Vec::from_iter(indices.map(|index| levels[index]));
        let background = median(border.iter().copied());
        let unevenness = median(border.iter().map(|level| level.abs_diff(background)));
        let ink = levels.iter().copied().max_by_key(|&level| (level.abs_diff(background), level));
        Self { background, unevenness, ink: ink.unwrap_or(background) }
    }

    /// Whether it has about that background, and its ink is on the same side of it.
    fn is_like(&self, background: u8, ink: u8) -> bool {
        self.background.abs_diff(background) <= TOLERANCE
            && (self.ink == self.background || (self.ink > self.background) == (ink > background))
    }
}

/// A border that is most of an image shows its subject, and tells nothing of a background.
fn has_margin(size: Size) -> bool {
    let [height, width] = size.axes();
    2 * height.saturating_sub(2) * width.saturating_sub(2) > height * width
}

/// Of an even number of levels, it is the greater of the middle two.
fn median(levels: impl Iterator<Item = u8>) -> u8 {
    let mut levels = Vec::from_iter(levels);
    levels.sort_unstable();
    levels.get(levels.len() / 2).copied().unwrap_or_default()
}
