//! Reading an image's file, and decoding it upright.

use std::fs::File;
use std::io::{Cursor, Read};
use std::panic::{UnwindSafe, catch_unwind};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use overdub_core::{Error, Result};

use super::jpeg::Jpeg;
use super::memory::{self, Footprint};
use super::profile::Profile;
use super::render::ImageInfo;
use super::tiff::Tiff;
use super::{footprint, format, heic, png};
use crate::geometry::Size;
use crate::malformed;

/// The most pixels in an image. It is two and a half times as many as a phone's largest photos
/// have.
const MAX_PIXELS: u64 = 500_000_000;
/// A page scanned at 600 dots an inch is within this, and a blank one can be a very small file.
const MAX_BLANK_PIXELS: u64 = 40_000_000;
/// What a decoder may allocate beyond its footprint. The headroom of [`memory`] covers it.
const SPARE_BYTES: u64 = 8 << 20;

/// An image's size and orientation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    /// Its size once it is upright.
    pub(crate) size: Size,
    /// The transformation that makes it upright.
    pub(crate) orientation: Orientation,
}

/// The first bytes of a file, which tell its format.
pub(crate) fn start_of(file: impl Read) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    file.take(format::SIGNATURE_BYTES).read_to_end(&mut start)?;
    Ok(start)
}

/// The bytes of an image's file. A large file that is something else is refused without being read.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    read_from(&file, file.metadata()?.len())
}

/// [`read`], for a file that is open and has `len` bytes.
pub(crate) fn read_from(mut file: impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = start_of(&mut file)?;
    if len > memory::SMALL_BYTES {
        format::from_start(&bytes)?;
    }
    memory::with_reserved(Footprint { result: len, scratch: 0 }, || {
        bytes.reserve_exact((len as usize).saturating_sub(bytes.len()));
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    })
}

/// Decodes the image, or the first frame or page of several, and turns it upright.
pub(super) fn upright(bytes: &[u8]) -> Result<(RgbImage, Orientation)> {
    guarded(|| match format::from_start(bytes)? {
        None => Ok((heic::decode(bytes)?, Orientation::NoTransforms)),
        Some(ImageFormat::Jpeg) => {
            let jpeg = Jpeg::open(bytes)?;
            Ok((jpeg.decode()?, jpeg.stored.orientation))
        }
        Some(ImageFormat::Tiff) => {
            let tiff = Tiff::open(bytes)?;
            Ok((tiff.decode()?, tiff.stored.orientation))
        }
        Some(format) => {
            let (decoder, stored) = open(bytes, format)?;
            let image =
                stored.render(|| DynamicImage::from_decoder(decoder).map_err(undecodable))?;
            Ok((image, stored.orientation))
        }
    })
}

/// Checks that a file can be decoded. A JPEG is only [checked](Jpeg::check) for being whole.
pub(crate) fn inspect(bytes: &[u8]) -> Result<Header> {
    if format::from_start(bytes)? != Some(ImageFormat::Jpeg) {
        let (image, orientation) = upright(bytes)?;
        return Ok(Header { size: Size::new(image.width(), image.height()), orientation });
    }
    guarded(|| {
        let jpeg = Jpeg::open(bytes)?;
        jpeg.check()?;
        let ImageInfo { size, orientation, .. } = jpeg.stored;
        let size = if jpeg.stored.is_sideways() { size.transposed() } else { size };
        Ok(Header { size, orientation })
    })
}

/// Turns a decoder's panic into an error, so that one odd photo doesn't end a run over thousands.
fn guarded<T>(decode: impl FnOnce() -> Result<T> + UnwindSafe) -> Result<T> {
    catch_unwind(decode).unwrap_or_else(|_| Err(undecodable("the decoder failed on it")))
}

/// Reads the header of a PNG, a WebP, a BMP or a GIF, which `image` decodes.
fn open(bytes: &[u8], format: ImageFormat) -> Result<(impl ImageDecoder, ImageInfo)> {
    let limited_to = |max_bytes: u64| {
        let mut limits = Limits::default();
        limits.max_alloc = Some(max_bytes.saturating_add(SPARE_BYTES));
        limits
    };
    memory::with_reserved(footprint::of_header(bytes, format), || {
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        // A PNG's colour profile is inflated with its header, and is dropped if it outgrows this.
        reader.limits(limited_to(2 * bytes.len() as u64));
        let mut decoder = reader.into_decoder().map_err(undecodable)?;
        let (width, height) = decoder.dimensions();
        let size = Size::new(width, height);
        check_declared_size(size, bytes.len(), Some(format))?;
        let scratch = footprint::decoder_scratch(bytes, format, &decoder);
        decoder.set_limits(limited_to(scratch)).map_err(undecodable)?;
        let orientation = orientation(&mut decoder).unwrap_or(Orientation::NoTransforms);
        let profile = png::code_points(bytes)
            .or_else(|| decoder.icc_profile().ok().flatten().map(Profile::Icc));
        let stored = ImageInfo { size, color: decoder.color_type(), orientation, profile, scratch };
        Ok((decoder, stored))
    })
}

fn orientation(decoder: &mut impl ImageDecoder) -> Option<Orientation> {
    // Many writers copy JPEG's header along with the EXIF data into formats that don't have one.
    match decoder.exif_metadata().ok().flatten().as_deref() {
        Some([b'E', b'x', b'i', b'f', 0, 0, exif @ ..]) => Orientation::from_exif_chunk(exif),
        _ => decoder.orientation().ok(),
    }
}

/// Refuses a size from a header, before anything is allocated for it, if the file is too short to hold
/// such a picture. The format is `None` for HEIC.
pub(super) fn check_declared_size(
    size: Size,
    file_len: usize,
    format: Option<ImageFormat>,
) -> Result<()> {
    check_size((size.width, size.height))?;
    let max_pixels = match format {
        // Each block of 64 samples takes at least a bit, and there is a sample for every two pixels.
        Some(ImageFormat::Jpeg) => 8 * 64 * 2 * file_len as u64,
        // This is the most that a PNG can hold: a bit for each pixel, deflated 1,032 times. The other
        // formats can go further, but only for an image with next to nothing in it.
        _ => MAX_BLANK_PIXELS.max(8 * 1032 * file_len as u64),
    };
    if footprint::pixel_count(size) > max_pixels {
        return Err(malformed(format!(
            "it declares {size} pixels in only {file_len} bytes, so it is damaged or blank"
        )));
    }
    Ok(())
}

/// Refuses a size that has no pixels, or too many.
pub(super) fn check_size((width, height): (u32, u32)) -> Result<()> {
    match u64::from(width) * u64::from(height) {
        0 => Err(malformed(format!("it has no pixels, being {width}×{height}"))),
        1..=MAX_PIXELS => Ok(()),
        _ => Err(malformed(format!(
            "it is {width}×{height}, which is over the limit of {} megapixels; scale it down",
            MAX_PIXELS / 1_000_000
        ))),
    }
}

pub(super) fn undecodable(reason: impl ToString) -> Error {
    malformed(format!("it can't be decoded ({})", reason.to_string().trim().replace('\n', " ")))
}
