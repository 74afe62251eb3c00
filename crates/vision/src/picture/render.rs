//! The steps that every format shares, from a decoder's samples to upright, opaque pixels in sRGB.

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, Rgb, RgbImage, RgbaImage};
use overdub_core::Result;

use super::profile::Profile;
use super::{footprint, memory};
use crate::geometry::Size;

/// What a file's header says of the image that its decoder will give.
pub(super) struct ImageInfo {
    pub(super) size: Size,
    pub(super) color: ColorType,
    pub(super) orientation: Orientation,
    pub(super) profile: Option<Profile>,
    /// The bytes that the decoder will hold beside the pixels.
    pub(super) scratch: u64,
}

impl ImageInfo {
    pub(super) fn is_sideways(&self) -> bool {
        matches!(self.orientation.to_exif(), 5..)
    }

    /// Runs the decoder once there is room for it. Its colours must not be multiplied by its alpha.
    pub(super) fn render(&self, decode: impl FnOnce() -> Result<DynamicImage>) -> Result<RgbImage> {
        let conversion = match &self.profile {
            Some(profile) => profile.conversion(self.color.into())?,
            None => None,
        };
        memory::with_reserved(footprint::of_pixels(self), || {
            let mut decoded = decode()?;
            if let Some(conversion) = conversion {
                conversion.apply(&mut decoded)?;
            }
            // Turning makes a copy, which is smallest once the pixels are 8-bit RGB.
            let mut image = DynamicImage::from(opaque(decoded));
            image.apply_orientation(self.orientation);
            Ok(image.into_rgb8())
        })
    }
}

/// Lays an image over white, or over black if it would vanish on white.
fn opaque(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    let backdrop = if is_white_figure(&image) { 0 } else { 255 };
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb(colour.map(|value| ((value * alpha + backdrop * (255 - alpha) + 127) / 255) as u8))
    })
}

/// Whether its only content is the shape of something white, such as chalk strokes on a clear canvas.
fn is_white_figure(image: &RgbaImage) -> bool {
    let shows_on_white = |&[red, green, blue, alpha]: &[u8; 4]| {
        u32::from(255 - red.min(green).min(blue)) * u32::from(alpha) >= 16 * 255
    };
    let pixels = image.as_chunks::<4>().0;
    !pixels.iter().any(shows_on_white)
        && pixels.iter().any(|&[.., alpha]| alpha == 0)
        && pixels.iter().any(|&[.., alpha]| alpha >= 128)
}

/// A sample that was stored multiplied by its alpha, as it was before. Both are from 0 to `max`.
pub(super) fn unmultiplied(sample: u16, alpha: u16, max: u16) -> u16 {
    let [sample, alpha, max] = [sample, alpha, max].map(u32::from);
    (sample * max + alpha / 2).checked_div(alpha).unwrap_or(0).min(max) as u16
}
