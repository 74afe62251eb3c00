//! Telling an image's format from its content, and decoding it upright.

use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage};
use overdub_core::{Error, Result};
use tiff::tags::Tag;

use super::heic;
use crate::geometry::Size;
use crate::malformed;

pub(crate) const FOREIGN: &str =
    "it isn't a JPEG, PNG, WebP, BMP, TIFF, GIF or HEIC image; convert it to one";
/// Two and a half times a phone's largest photos.
const MAX_PIXELS: u64 = 500_000_000;
/// What a decoder may allocate beyond two copies of the pixels.
const SPARE_BYTES: u64 = 256 << 20;

/// How an image lies in its file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    /// Once it is upright.
    pub(crate) size: Size,
    /// What makes it upright.
    pub(crate) orientation: Orientation,
}

/// The image, or the first frame or page of several.
pub(super) fn upright(bytes: &[u8]) -> Result<(RgbImage, Orientation)> {
    let Some(format) = format_of(bytes)? else {
        return Ok((heic::decode(bytes)?, Orientation::NoTransforms));
    };
    guarded(|| {
        let (decoder, orientation) = open(bytes, format)?;
        let mut image = DynamicImage::from_decoder(decoder).map_err(undecodable)?;
        image.apply_orientation(orientation);
        let is_premultiplied = format == ImageFormat::Tiff && is_premultiplied_tiff(bytes);
        Ok((over_white(image, is_premultiplied), orientation))
    })
}

/// Checks that a file can be decoded. A JPEG that has its end and a sound header is taken on trust,
/// because decoding a camera's photos takes longer than running a network on them.
pub(crate) fn inspect(bytes: &[u8]) -> Result<Header> {
    if format_of(bytes)? != Some(ImageFormat::Jpeg) {
        let (image, orientation) = upright(bytes)?;
        return Ok(Header { size: Size::new(image.width(), image.height()), orientation });
    }
    guarded(|| {
        let (decoder, orientation) = open(bytes, ImageFormat::Jpeg)?;
        let (width, height) = decoder.dimensions();
        let stored = Size::new(width, height);
        let is_sideways = matches!(orientation.to_exif(), 5..);
        Ok(Header { size: if is_sideways { stored.transposed() } else { stored }, orientation })
    })
}

/// Whether a file that starts with these bytes has a format that we read.
pub(crate) fn is_image(start: &[u8]) -> bool {
    // A text may well start with "BM", but has no zeros.
    decoder_for(start).is_some() && start.contains(&0) || heic::is_heic(start)
}

fn decoder_for(bytes: &[u8]) -> Option<ImageFormat> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Tiff, WebP};
    match image::guess_format(bytes) {
        Ok(format @ (Jpeg | Png | WebP | Bmp | Tiff | Gif)) => Some(format),
        _ => (bytes.starts_with(b"II+\0") || bytes.starts_with(b"MM\0+")).then_some(Tiff),
    }
}

/// `None` for HEIC.
fn format_of(bytes: &[u8]) -> Result<Option<ImageFormat>> {
    match decoder_for(bytes) {
        Some(ImageFormat::Jpeg) if !is_whole_jpeg(bytes) => {
            Err(malformed("the JPEG is cut short; copy it again"))
        }
        None if bytes.is_empty() => Err(malformed("it is empty")),
        None if !heic::is_heic(bytes) => Err(malformed(FOREIGN)),
        format => Ok(format),
    }
}

/// One odd photo must not end a run over thousands, even if it trips a decoder up.
fn guarded<T>(decode: impl FnOnce() -> Result<T> + UnwindSafe) -> Result<T> {
    catch_unwind(decode).unwrap_or_else(|_| Err(undecodable("the decoder failed on it")))
}

fn open(bytes: &[u8], format: ImageFormat) -> Result<(impl ImageDecoder, Orientation)> {
    let mut decoder =
        ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(undecodable)?;
    check_size(decoder.dimensions())?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(2 * decoder.total_bytes() + SPARE_BYTES);
    decoder.set_limits(limits).map_err(undecodable)?;
    let orientation = orientation(&mut decoder).unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// Whether its colours are stored multiplied by its alpha, which `image` doesn't tell.
fn is_premultiplied_tiff(bytes: &[u8]) -> bool {
    const ASSOCIATED_ALPHA: u16 = 1;
    tiff::decoder::Decoder::new(Cursor::new(bytes))
        .and_then(|mut tiff| tiff.get_tag_u16_vec(Tag::ExtraSamples))
        .is_ok_and(|samples| samples.first() == Some(&ASSOCIATED_ALPHA))
}

pub(super) fn over_white(image: DynamicImage, is_premultiplied: bool) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image.get_pixel(x, y).0.map(u32::from);
        let weight = if is_premultiplied { 255 } else { alpha };
        Rgb(colour.map(|value| ((value * weight + 127) / 255 + 255 - alpha).min(255) as u8))
    })
}

fn orientation(decoder: &mut impl ImageDecoder) -> Option<Orientation> {
    // Many writers copy JPEG's header along with the EXIF data into formats that don't have one.
    match decoder.exif_metadata().ok().flatten().as_deref() {
        Some([b'E', b'x', b'i', b'f', 0, 0, exif @ ..]) => Orientation::from_exif_chunk(exif),
        _ => decoder.orientation().ok(),
    }
}

/// Refuses a size from a header, before anything is allocated for it.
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

/// Whether the end-of-image marker is there. The decoder would fill what is missing with grey.
fn is_whole_jpeg(mut bytes: &[u8]) -> bool {
    while let Some(start) = bytes.iter().position(|&byte| byte == 0xFF) {
        bytes = &bytes[start + 1..];
        match *bytes {
            [0xD9, ..] => return true,
            // Stuffing, padding, restarts and the start have no length.
            [0x00 | 0x01 | 0xD0..=0xD8 | 0xFF, ..] => {}
            // Any other segment is skipped whole, because a thumbnail in it has an end of its own.
            [_, high, low, ..] => {
                bytes = bytes
                    .get(1 + usize::from(u16::from_be_bytes([high, low]))..)
                    .unwrap_or_default();
            }
            _ => break,
        }
    }
    false
}
