//! Crops and resizes RGB pictures.
//!
//! `fast_image_resize` is generic, so it is compiled in the crate that calls it. This crate is
//! optimised for speed, which lets the much larger `overdub-vision` be optimised for build time.

use std::error::Error;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

/// Stretches a region of a picture to a new size, with an antialiased bilinear filter like Pillow's.
///
/// A size is a width and a height, and the region is its left, top, right and bottom edges.
///
/// ```
/// let black_grey_white = [0, 0, 0, 100, 100, 100, 255, 255, 255];
/// let mean = overdub_resize::bilinear(&black_grey_white, [3, 1], [0.5, 0.0, 1.5, 1.0], [1, 1])?;
/// assert_eq!(mean, [50, 50, 50]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn bilinear(
    pixels: &[u8],
    [width, height]: [u32; 2],
    [left, top, right, bottom]: [f64; 4],
    [new_width, new_height]: [u32; 2],
) -> Result<Vec<u8>, Box<dyn Error>> {
    let options = ResizeOptions::new()
        .resize_alg(ResizeAlg::Convolution(FilterType::Bilinear))
        .crop(left, top, right - left, bottom - top);
    let mut resized = vec![0; 3 * new_width as usize * new_height as usize];
    let from = TypedImageRef::<U8x3>::from_buffer(width, height, pixels)?;
    let mut to = TypedImage::from_buffer(new_width, new_height, &mut resized)?;
    Resizer::new().resize_typed(&from, &mut to, &options)?;
    Ok(resized)
}
