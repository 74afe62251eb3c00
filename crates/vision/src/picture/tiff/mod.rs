//! Decoding the first page of a TIFF.
//!
//! Its `directory` of tags says how its `samples` are stored, and what `colours` they stand for.

mod colours;
mod directory;
mod samples;

use std::fmt::Display;

use colours::Colours;
use directory::Directory;
use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ExtendedColorType, ImageBuffer, ImageFormat, RgbImage};
use overdub_core::{Error, Result};
use samples::Layout;
use tiff::tags::Tag;

use super::decode::{check_declared_size, undecodable};
use super::memory::{self, Footprint};
use super::profile::Profile;
use super::render::{ImageInfo, unmultiplied};
use crate::geometry::Size;
use crate::malformed;

/// What the sample after a pixel's colour means.
#[derive(Clone, Copy, PartialEq)]
enum Alpha {
    None,
    Straight,
    Premultiplied,
}

/// A page whose tags have been read and found valid.
pub(super) struct Tiff<'a> {
    pub(super) stored: ImageInfo,
    layout: Layout<'a>,
    colours: Colours,
    alpha: Alpha,
}

impl<'a> Tiff<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self> {
        let tags = Directory::first(bytes).ok_or_else(cut_short)?;
        let [Some(width), Some(height)] =
            [Tag::ImageWidth, Tag::ImageLength].map(|tag| tags.number(tag))
        else {
            return Err(undecodable("it doesn't say what size it has"));
        };
        let size = Size::new(width, height);
        check_declared_size(size, bytes.len(), Some(ImageFormat::Tiff))?;
        let is_reduced = tags.number(Tag::NewSubfileType).is_some_and(|flags| flags & 1 == 1);
        if is_reduced && tags.number(Tag::SubIfd).is_some() {
            return Err(unsupported("a thumbnail in front of a camera's raw data"));
        }
        let is_ycbcr = tags.number(Tag::PhotometricInterpretation) == Some(colours::YCBCR);
        let layout = Layout::new(tags, size, is_ycbcr)?;
        let mut colours = Colours::new(tags, &layout)?;
        let alpha = Alpha::of(tags, layout.bands, &colours)?;
        let mut profile = match tags.values(Tag::IccProfile) {
            Some((icc, _)) => {
                let footprint = Footprint { result: icc.len() as u64, scratch: 0 };
                memory::with_reserved(footprint, || Ok(Some(Profile::Icc(icc.to_vec()))))?
            }
            None => None,
        };
        if let Colours::Cmyk(conversion) = &mut colours
            && let Some(profile) = profile.take()
        {
            *conversion = profile.conversion(ExtendedColorType::Cmyk8)?;
        }
        use ColorType::{L8, L16, La8, La16, Rgb8, Rgb16, Rgba8, Rgba16};
        let types =
            if layout.bits > 8 { [L16, La16, Rgb16, Rgba16] } else { [L8, La8, Rgb8, Rgba8] };
        let color = types[colours.channels() + usize::from(alpha != Alpha::None) - 1];
        let orientation = tags
            .number(Tag::Orientation)
            .and_then(|code| Orientation::from_exif(code.try_into().ok()?))
            .unwrap_or(Orientation::NoTransforms);
        let stored = ImageInfo { size, color, orientation, profile, scratch: layout.scratch() };
        Ok(Self { stored, layout, colours, alpha })
    }

    pub(super) fn decode(&self) -> Result<RgbImage> {
        use ColorType::{L8, L16, La8, La16, Rgb8, Rgb16, Rgba8};
        use DynamicImage::*;
        let Size { width, height } = self.stored.size;
        self.stored.render(|| {
            let image = match self.stored.color {
                L8 => ImageBuffer::from_raw(width, height, self.bytes()?).map(ImageLuma8),
                La8 => ImageBuffer::from_raw(width, height, self.bytes()?).map(ImageLumaA8),
                Rgb8 => ImageBuffer::from_raw(width, height, self.bytes()?).map(ImageRgb8),
                Rgba8 => ImageBuffer::from_raw(width, height, self.bytes()?).map(ImageRgba8),
                L16 => ImageBuffer::from_raw(width, height, self.words()?).map(ImageLuma16),
                La16 => ImageBuffer::from_raw(width, height, self.words()?).map(ImageLumaA16),
                Rgb16 => ImageBuffer::from_raw(width, height, self.words()?).map(ImageRgb16),
                _ => ImageBuffer::from_raw(width, height, self.words()?).map(ImageRgba16),
            };
            image.ok_or_else(cut_short)
        })
    }

    /// The channels of each pixel in turn, with 8 bits.
    fn bytes(&self) -> Result<Vec<u8>> {
        let needs_no_conversion = self.layout.is_plain()
            && matches!(self.colours, Colours::BlackIsZero | Colours::Rgb)
            && self.alpha != Alpha::Premultiplied
            && self.layout.bands == usize::from(self.stored.color.channel_count());
        if needs_no_conversion { self.layout.decompress() } else { self.converted(colours::narrow) }
    }

    /// The channels of each pixel in turn, with 16 bits.
    fn words(&self) -> Result<Vec<u16>> {
        self.converted(|level| level)
    }

    fn converted<T>(&self, from_16_bits: impl Fn(u16) -> T) -> Result<Vec<T>> {
        let Self { stored, layout, colours, alpha } = self;
        let decompressed = layout.decompress()?;
        let ([height, width], max) = (stored.size.axes(), layout.max());
        let mut image =
            Vec::with_capacity(height * width * usize::from(stored.color.channel_count()));
        let mut samples = vec![0; width * layout.bands];
        let mut levels = vec![0; width * colours.channels()];
        for y in 0..stored.size.height {
            layout.unpack(&decompressed, y, &mut samples);
            if *alpha == Alpha::Premultiplied {
                for pixel in samples.chunks_exact_mut(layout.bands) {
                    let (colour, extra) = pixel.split_at_mut(colours.bands());
                    colour
                        .iter_mut()
                        .for_each(|sample| *sample = unmultiplied(*sample, extra[0], max));
                }
            }
            colours.convert(layout, &samples, &mut levels)?;
            if *alpha == Alpha::None {
                image.extend(levels.iter().copied().map(&from_16_bits));
                continue;
            }
            let pixels = samples.chunks_exact(layout.bands);
            for (colour, pixel) in levels.chunks_exact(colours.channels()).zip(pixels) {
                let opacity = pixel[colours.bands()] * (u16::MAX / max);
                image.extend(colour.iter().copied().chain([opacity]).map(&from_16_bits));
            }
        }
        Ok(image)
    }
}

impl Alpha {
    fn of(tags: Directory<'_>, bands: usize, colours: &Colours) -> Result<Self> {
        let can_be_multiplied = !matches!(colours, Colours::Palette(_) | Colours::YCbCr { .. });
        match (bands.checked_sub(colours.bands()), tags.number(Tag::ExtraSamples)) {
            (None, _) => Err(undecodable("it has too few samples in a pixel for its colours")),
            (Some(0), _) => Ok(Self::None),
            (_, Some(1)) if can_be_multiplied => Ok(Self::Premultiplied),
            (_, Some(1 | 2)) | (Some(1), None) => Ok(Self::Straight),
            // The first band of a satellite's or a microscope's image is no picture of the whole.
            _ if colours.channels() == 1 => {
                Err(unsupported(format!("{bands} bands that aren't marked as colours")))
            }
            _ => Ok(Self::None),
        }
    }
}

fn cut_short() -> Error {
    malformed("the TIFF is cut short; copy it again")
}

fn unsupported(feature: impl Display) -> Error {
    malformed(format!("it is a TIFF with {feature}, which can't be decoded; convert it to PNG"))
}
