//! Telling an image's format from its content, and decoding it upright.

use std::io::Cursor;
use std::panic::catch_unwind;

use image::metadata::Orientation;
use image::{
    DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, Rgb, RgbImage,
};
use overdub_core::{Error, Result};
use tiff::tags::Tag;

use super::heic;
use crate::malformed;

/// Two and a half times a phone's largest photos.
const MAX_PIXELS: u64 = 500_000_000;
/// What a decoder may allocate beyond two copies of the pixels.
const SPARE_BYTES: u64 = 256 << 20;

/// The image, or the first frame or page of several.
pub(super) fn upright(bytes: &[u8]) -> Result<RgbImage> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Tiff, WebP};
    let format = match image::guess_format(bytes) {
        Ok(Jpeg) if !is_whole_jpeg(bytes) => {
            return Err(malformed("the JPEG is cut short; copy it again"));
        }
        Ok(format @ (Jpeg | Png | WebP | Bmp | Tiff | Gif)) => format,
        _ if bytes.starts_with(b"II+\0") || bytes.starts_with(b"MM\0+") => Tiff,
        _ if heic::is_heic(bytes) => return heic::decode(bytes),
        _ if bytes.is_empty() => return Err(malformed("it is empty")),
        _ => {
            return Err(malformed(
                "it isn't a JPEG, PNG, WebP, BMP, TIFF, GIF or HEIC image; convert it to one",
            ));
        }
    };
    // One odd photo must not end a run over thousands, even if it trips a decoder up.
    catch_unwind(|| decode(bytes, format))
        .unwrap_or_else(|_| Err(undecodable("the decoder failed on it")))
}

fn decode(bytes: &[u8], format: ImageFormat) -> Result<RgbImage> {
    let failed = |error: ImageError| undecodable(error);
    let mut decoder =
        ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(failed)?;
    check_size(decoder.dimensions())?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(2 * decoder.total_bytes() + SPARE_BYTES);
    decoder.set_limits(limits).map_err(failed)?;
    let orientation = orientation(&mut decoder).unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).map_err(failed)?;
    image.apply_orientation(orientation);
    Ok(over_white(image, format == ImageFormat::Tiff && is_premultiplied_tiff(bytes)))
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
