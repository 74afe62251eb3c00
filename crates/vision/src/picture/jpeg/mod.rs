//! Decoding a JPEG, if all of its image is there.
//!
//! The end marker doesn't tell that: some phones leave it out of a whole photo, and what follows a cut
//! may happen to hold one. So wherever there is doubt, the coded data is followed to its end (`scans`).

mod scans;
mod segments;

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ExtendedColorType, GrayImage, ImageFormat, RgbImage};
use overdub_core::{Error, ErrorKind, Result};
use scans::ScanError;
pub(super) use segments::{
    BASELINE_FRAME, END_OF_IMAGE, PROGRESSIVE_FRAME, START_OF_SCAN, Segment, segments,
};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::decode::{check_declared_size, undecodable};
use super::footprint;
use super::memory::{self, Footprint};
use super::profile::{self, Profile};
use super::render::ImageInfo;
use crate::geometry::Size;
use crate::malformed;

/// A JPEG whose header has been read and found valid.
pub(super) struct Jpeg<'a> {
    bytes: &'a [u8],
    pub(super) stored: ImageInfo,
    /// The profile of a CMYK image. Inks without one are left to the decoder.
    inks: Option<Profile>,
    /// Whether its scans lead to an end marker, with nothing out of place on the way.
    is_well_formed: bool,
    is_progressive: bool,
}

impl<'a> Jpeg<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self> {
        let mut markers = segments(bytes).map(|segment| segment.marker);
        let has_scan = markers.any(|marker| marker == START_OF_SCAN);
        let is_well_formed = markers.find(|&marker| !may_follow_scan(marker)) == Some(END_OF_IMAGE);
        if !has_scan {
            return Err(cut_short());
        }
        memory::with_reserved(footprint::of_header(bytes, ImageFormat::Jpeg), || {
            let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options());
            decoder.decode_headers().map_err(undecodable)?;
            let (width, height) = decoder.dimensions().unwrap_or_default();
            let size = Size::new(width as u32, height as u32);
            check_declared_size(size, bytes.len(), Some(ImageFormat::Jpeg))?;
            let profile = decoder.icc_profile().map(Profile::Icc);
            let (color, profile, inks) = match decoder.input_colorspace() {
                Some(ColorSpace::Luma) => (ColorType::L8, profile, None),
                Some(ColorSpace::CMYK | ColorSpace::YCCK) => (ColorType::Rgb8, None, profile),
                _ => (ColorType::Rgb8, profile, None),
            };
            let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
            let orientation = orientation.unwrap_or(Orientation::NoTransforms);
            let scratch = footprint::jpeg_scratch(bytes, size, inks.is_some());
            let stored = ImageInfo { size, color, orientation, profile, scratch };
            let is_progressive = decoder.info().is_some_and(|info| info.sof.is_progressive());
            Ok(Self { bytes, stored, inks, is_well_formed, is_progressive })
        })
    }

    /// Checks that it isn't cut short. One that is well formed is taken on trust until it is decoded,
    /// because decoding a camera's photos takes longer than running a network on them.
    pub(super) fn check(&self) -> Result<()> {
        if self.is_well_formed { Ok(()) } else { self.image_len().map(drop) }
    }

    pub(super) fn decode(&self) -> Result<RgbImage> {
        // The decoder fills in what is missing, unless it is strict and the image isn't progressive.
        if self.is_well_formed && !self.is_progressive {
            match self.render(self.bytes, options().set_strict_mode(true)) {
                Err(error) if error.kind() == ErrorKind::Format => {}
                outcome => return outcome,
            }
        }
        let len = self.image_len()?;
        let closed = memory::with_reserved(Footprint { result: len as u64, scratch: 0 }, || {
            Ok([&self.bytes[..len], &[0xFF, END_OF_IMAGE]].concat())
        })?;
        self.render(&closed, options())
    }

    /// The length of the file without any trailer.
    fn image_len(&self) -> Result<usize> {
        let footprint = footprint::of_jpeg_scans(self.stored.size);
        memory::with_reserved(footprint, || match scans::end_of_last(self.bytes) {
            Ok(len) => Ok(len),
            // Viewers show such a file, with at worst a blemish.
            Err(ScanError::Irregular) if self.is_well_formed => Ok(self.bytes.len()),
            Err(_) => Err(cut_short()),
        })
    }

    fn render(&self, bytes: &[u8], options: DecoderOptions) -> Result<RgbImage> {
        let Size { width, height } = self.stored.size;
        let samples = |space: ColorSpace| {
            let options = options.jpeg_set_out_colorspace(space);
            JpegDecoder::new_with_options(ZCursor::new(bytes), options)
                .decode()
                .map_err(undecodable)
        };
        let separation = match &self.inks {
            Some(profile) => profile.conversion(ExtendedColorType::Cmyk8)?,
            None => None,
        };
        self.stored.render(|| {
            let image = if separation.is_some() {
                // Adobe's programs store inks with 255 for none, and all others follow them.
                let mut inks = samples(ColorSpace::CMYK)?;
                inks.iter_mut().for_each(|ink| *ink = !*ink);
                let mut colours = RgbImage::new(width, height);
                profile::inks_to_rgb(separation.as_ref(), &inks, &mut colours)?;
                Some(colours.into())
            } else if self.stored.color == ColorType::L8 {
                GrayImage::from_raw(width, height, samples(ColorSpace::Luma)?).map(Into::into)
            } else {
                RgbImage::from_raw(width, height, samples(ColorSpace::RGB)?).map(DynamicImage::from)
            };
            image.ok_or_else(cut_short)
        })
    }
}

/// Whether a segment may follow a scan. Tables, further scans, applications' data and comments may.
fn may_follow_scan(marker: u8) -> bool {
    use segments::{HUFFMAN_TABLES, RESTART_INTERVAL};
    matches!(marker, HUFFMAN_TABLES | START_OF_SCAN..=RESTART_INTERVAL | 0xE0..=0xEF | 0xFE)
}

fn options() -> DecoderOptions {
    let lenient = DecoderOptions::default().set_strict_mode(false);
    lenient.set_max_width(usize::MAX).set_max_height(usize::MAX)
}

fn cut_short() -> Error {
    malformed("the JPEG is cut short; copy it again")
}
