//! Identifying a photo by its content, without decoding it.

use std::hash::Hasher;

use image::metadata::Orientation;
use twox_hash::XxHash3_64;

use super::jpeg::{self, Segment};
use super::png;

/// A number that is the same for copies of a photo, even if a JPEG's or a PNG's metadata was changed.
/// The EXIF orientation counts as content. Any other bytes are hashed whole.
///
/// Models store these numbers, so what is hashed must never change.
pub(crate) fn fingerprint(bytes: &[u8]) -> u64 {
    let of_content = match bytes {
        [0xFF, 0xD8, 0xFF, ..] => of_jpeg(bytes),
        _ if bytes.starts_with(png::SIGNATURE) => of_png(bytes),
        _ => None,
    };
    of_content.unwrap_or_else(|| XxHash3_64::oneshot(bytes))
}

/// Hashes a JPEG's image data. Returns `None` if it has no scan.
fn of_jpeg(bytes: &[u8]) -> Option<u64> {
    const COMMENT: u8 = 0xFE;
    let (mut hasher, mut exif, mut has_pixels) = (XxHash3_64::new(), None, false);
    for Segment { marker, content, coded, .. } in jpeg::segments(bytes) {
        match marker {
            0xE1 => exif = exif.or(content.strip_prefix(b"Exif\0\0")),
            0xE0..=0xEF | COMMENT | jpeg::END_OF_IMAGE => {}
            _ => [&[marker], content, coded].iter().for_each(|part| hasher.write(part)),
        }
        has_pixels |= marker == jpeg::START_OF_SCAN;
    }
    has_pixels.then(|| finish(hasher, exif))
}

/// Hashes a PNG's image data. Returns `None` if it has none.
fn of_png(bytes: &[u8]) -> Option<u64> {
    let (mut hasher, mut exif, mut has_pixels) = (XxHash3_64::new(), None, false);
    for (name, content) in png::chunks(bytes) {
        match name {
            b"eXIf" => exif = exif.or(content.strip_prefix(b"Exif\0\0")).or(Some(content)),
            b"IHDR" | b"PLTE" | b"tRNS" | b"IDAT" => hasher.write(content),
            _ => {}
        }
        has_pixels |= name == b"IDAT";
    }
    has_pixels.then(|| finish(hasher, exif))
}

fn finish(mut hasher: XxHash3_64, exif: Option<&[u8]>) -> u64 {
    let orientation = exif.and_then(Orientation::from_exif_chunk);
    hasher.write(&[orientation.unwrap_or(Orientation::NoTransforms).to_exif()]);
    hasher.finish()
}
