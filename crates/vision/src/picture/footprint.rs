//! How much memory the libraries take to decode, resize and encode a picture.
//!
//! The figures are upper bounds, read from the sources of `image` 0.25, its decoders, `moxcms` 0.8 and
//! `fast_image_resize` 6. A decoder also trusts some lengths in a file, so those are read here first.
//! A TIFF's figure is worked out with its layout.

use image::{ColorType, ImageDecoder, ImageFormat};

use super::jpeg::{self, BASELINE_FRAME, PROGRESSIVE_FRAME};
use super::memory::Footprint;
use super::render::ImageInfo;
use crate::geometry::Size;

pub(super) fn pixel_count(size: Size) -> u64 {
    u64::from(size.width) * u64::from(size.height)
}

/// The memory needed to read a file's header and its metadata.
pub(super) fn of_header(bytes: &[u8], format: ImageFormat) -> Footprint {
    let file = bytes.len() as u64;
    match format {
        // The decoder copies the metadata, and then joins the parts of a colour profile.
        ImageFormat::Jpeg => {
            let headers = jpeg::segments(bytes).take_while(|segment| segment.coded.is_empty());
            let metadata = headers.map(|segment| segment.content.len() as u64).sum();
            Footprint { result: metadata, scratch: 3 * metadata }
        }
        // These collect their metadata in buffers that double as they grow, and copy a colour profile.
        ImageFormat::Png | ImageFormat::Gif => Footprint { result: 0, scratch: 6 * file },
        ImageFormat::WebP => {
            let declared_len = |wanted: &[u8; 4]| {
                webp_chunks(bytes).filter(|(name, ..)| *name == wanted).map(|(_, len, _)| len).sum()
            };
            Footprint { result: declared_len(b"ICCP"), scratch: declared_len(b"EXIF") }
        }
        _ => Footprint::default(),
    }
}

/// What one of `image`'s decoders holds beside the pixels that it gives.
pub(super) fn decoder_scratch(
    bytes: &[u8],
    format: ImageFormat,
    decoder: &impl ImageDecoder,
) -> u64 {
    let (width, height) = decoder.dimensions();
    let (pixels, file) = (pixel_count(Size::new(width, height)), bytes.len() as u64);
    match format {
        // A frame that isn't the whole image is decoded apart, as indices and then as RGBA.
        ImageFormat::Gif => 5 * pixels,
        // An animation's frame and canvas are RGBA. A lossy frame has its planes, and its alpha is
        // decoded as one more RGBA image.
        ImageFormat::WebP => 12 * pixels.max(webp_lossy_pixels(bytes)) + 2 * file,
        // Only a few rows.
        _ => 4 * u64::from(width) * u64::from(decoder.color_type().bytes_per_pixel()),
    }
}

/// What a JPEG's decoder holds beside the pixels. Inks that a profile converts are an image of their own.
pub(super) fn jpeg_scratch(bytes: &[u8], size: Size, keeps_inks: bool) -> u64 {
    pixel_count(size) * (jpeg_coefficient_bytes(bytes).unwrap_or(0) + 4 * u64::from(keeps_inks))
}

/// The memory needed to follow a JPEG's scans, which is a word for each block of up to four
/// components.
pub(super) fn of_jpeg_scans(size: Size) -> Footprint {
    let blocks = pixel_count(Size::new(size.width.div_ceil(8), size.height.div_ceil(8)));
    Footprint { result: 0, scratch: 4 * 8 * blocks }
}

/// The memory needed to make a conversion from a colour profile of this length. Up to seven tags
/// may share one table of bytes, and each gets a copy. The one that is used is widened to `f32`,
/// and the conversion may keep it.
pub(super) fn of_profile(len: usize) -> Footprint {
    const LOOKUP_TABLES_BYTES: u64 = 4 << 20;
    let kept = 4 * len as u64 + LOOKUP_TABLES_BYTES;
    Footprint { result: kept, scratch: 7 * len as u64 + 2 * kept }
}

/// The memory needed to decode pixels, convert them to 8-bit RGB, and turn that upright. A colour
/// profile is applied in place.
pub(super) fn of_pixels(stored: &ImageInfo) -> Footprint {
    let ImageInfo { size, color, scratch: decoder_scratch, .. } = *stored;
    let pixels = pixel_count(size);
    let (decoded, rgb, rgba) =
        (pixels * u64::from(color.bytes_per_pixel()), 3 * pixels, 4 * pixels);
    let converting = match color {
        ColorType::Rgb8 => rgb,
        ColorType::Rgba8 => rgba + rgb,
        _ if color.has_alpha() => rgba + decoded.max(rgb),
        _ => decoded + rgb,
    };
    let turning = if stored.is_sideways() { 2 * rgb } else { rgb };
    let peak = decoded.saturating_add(decoder_scratch).max(converting).max(turning);
    Footprint { result: rgb, scratch: peak - rgb }
}

/// What libheif holds beside our copy of the pixels. It has up to three images of 16-bit planes at a
/// time, and starts threads, each with a stack and an arena.
pub(super) fn heic_scratch(size: Size) -> u64 {
    const THREADS_BYTES: u64 = 256 << 20;
    24 * pixel_count(size) + THREADS_BYTES
}

/// The memory needed to resize a region of this size. Heights are resized first, into an image as
/// wide as the region.
pub(super) fn of_resizing(from: Size, to: Size) -> Footprint {
    let between = 3 * pixel_count(Size::new(from.width, to.height));
    // Each row or column that is read has two weights, and each that is written has a list of them.
    let [read, written] = [from, to].map(|size| u64::from(size.width) + u64::from(size.height));
    Footprint { result: 3 * pixel_count(to), scratch: between + 24 * read + 128 * written }
}

/// The memory needed to encode a picture. Noise hardly compresses, and the file grows in a buffer
/// that doubles, so it may take twice the pixels' room, and as much again while it is moved or
/// copied.
pub(super) fn of_encoding(size: Size) -> Footprint {
    let buffer = 2 * 3 * pixel_count(size);
    Footprint { result: buffer, scratch: buffer }
}

/// The bytes for each pixel that are kept between scans, if the first scan doesn't hold everything.
fn jpeg_coefficient_bytes(bytes: &[u8]) -> Option<u64> {
    let mut segments = jpeg::segments(bytes).map(|segment| (segment.marker, segment.content));
    let (kind, frame) =
        segments.find(|(marker, _)| (BASELINE_FRAME..=PROGRESSIVE_FRAME).contains(marker))?;
    let (_, scan) = segments.find(|&(marker, _)| marker == jpeg::START_OF_SCAN)?;
    let (components, in_first_scan) = (*frame.get(5)?, *scan.first()?);
    (kind == PROGRESSIVE_FRAME || in_first_scan < components)
        .then_some(2 * u64::from(components) + 1)
}

/// Each chunk's name, its declared length, and the rest of the file from its content on. The chunks
/// inside an animation's frames are included.
fn webp_chunks(bytes: &[u8]) -> impl Iterator<Item = (&[u8; 4], u64, &[u8])> {
    const FILE_HEADER_LEN: usize = 12;
    const FRAME_HEADER_LEN: usize = 16;
    let mut rest = bytes.get(FILE_HEADER_LEN..);
    std::iter::from_fn(move || {
        let (name, after_name) = rest?.split_first_chunk()?;
        let (len, content) = after_name.split_first_chunk()?;
        let len = u32::from_le_bytes(*len);
        rest = match name {
            b"ANMF" => content.get(FRAME_HEADER_LEN..),
            _ => len.checked_next_multiple_of(2).and_then(|len| content.get(len as usize..)),
        };
        Some((name, len.into(), content))
    })
}

/// A lossy frame is decoded at the size that it declares itself, and only then compared with the file's.
fn webp_lossy_pixels(bytes: &[u8]) -> u64 {
    let side = |bytes: [u8; 2]| u64::from(u16::from_le_bytes(bytes) & 0x3FFF);
    let frames = webp_chunks(bytes).filter(|(name, ..)| *name == b"VP8 ");
    let sides = frames.filter_map(|(.., frame)| frame.get(6..)?.as_chunks().0.first_chunk());
    sides.map(|&[width, height]| side(width) * side(height)).max().unwrap_or(0)
}
