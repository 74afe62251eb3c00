//! Crops, resizes and rotates RGB pictures.
//!
//! This crate is optimised for speed, which lets the much larger `overdub-vision` be optimised for build
//! time. `fast_image_resize` is generic, so it is compiled in the crate that calls it.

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

/// Rotates a picture anticlockwise about its centre, with bilinear interpolation. The corners that come
/// into view are `blank`.
///
/// ```
/// let [black, white, red] = [[0; 3], [200; 3], [255, 0, 0]];
/// let mut picture = [black; 9];
/// picture[1] = white;
/// let turned = overdub_resize::rotated(&picture, 3, 45.0, red);
/// // The white has moved to between the top and the left. Each of those has (1 - √½) × √½ of it.
/// assert_eq!(turned[..5], [red, [41; 3], red, [41; 3], black]);
/// ```
pub fn rotated(pixels: &[[u8; 3]], width: usize, degrees: f32, blank: [u8; 3]) -> Vec<[u8; 3]> {
    let height = pixels.len().checked_div(width).unwrap_or(0);
    let ((sin, cos), [right, bottom]) =
        (degrees.to_radians().sin_cos(), [width, height].map(|side| side as f32 - 1.0));
    let sample = |x: f32, y: f32| {
        if !(0.0..=right).contains(&x) || !(0.0..=bottom).contains(&y) {
            return blank;
        }
        let (left, top) = (x as usize, y as usize);
        let (across, down) = (x - left as f32, y - top as f32);
        let along_row = |row: usize| {
            let [a, b] =
                [left, (left + 1).min(width - 1)].map(|column| pixels[row * width + column]);
            [0, 1, 2].map(|i| f32::from(a[i]) + (f32::from(b[i]) - f32::from(a[i])) * across)
        };
        let (upper, lower) = (along_row(top), along_row((top + 1).min(height - 1)));
        [0, 1, 2].map(|i| (upper[i] + (lower[i] - upper[i]) * down + 0.5) as u8)
    };
    let mut turned = Vec::with_capacity(pixels.len());
    for y in (0..height).map(|row| row as f32 - bottom / 2.0) {
        turned.extend((0..width).map(|column| {
            let x = column as f32 - right / 2.0;
            sample(right / 2.0 + x * cos - y * sin, bottom / 2.0 + x * sin + y * cos)
        }));
    }
    turned
}
