//! An image file's pixels, as a person would see them.

mod decode;
mod heic;

use std::path::Path;

use image::imageops::{self, FilterType};
use image::{GrayImage, Luma, RgbImage};
use overdub_core::{DType, Error, Result, Tensor};

/// A decoded image: upright, with 8 bits a colour, and laid over white where it was transparent.
#[derive(Clone, Debug)]
pub struct Picture(RgbImage);

impl Picture {
    /// Reads a JPEG, PNG, WebP, BMP, TIFF, GIF or HEIC file of up to 500 megapixels. The format is told
    /// from the content, whatever the name. HEIC needs the system's libheif.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let bytes = std::fs::read(&path).map_err(Error::from);
        bytes.and_then(|bytes| Self::decode(&bytes)).map_err(|error| error.in_file(&path))
    }

    /// Decodes the bytes of such a file.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        decode::upright(bytes).map(Self)
    }

    /// The pixels, as `u8[3, height, width]` in the order red, green, blue.
    pub fn pixels(&self) -> Result<Tensor> {
        let shape = [self.0.height() as usize, self.0.width() as usize, 3];
        Tensor::from_bytes(&self.0, DType::U8, shape)?.permute([2, 0, 1])
    }

    /// The brightness, stretched to `u8[1, height, width]`.
    pub(crate) fn grey(&self, [height, width]: [usize; 2]) -> Result<Tensor> {
        // The weights are those of ITU-R BT.601, as in JPEG and Pillow.
        let grey = GrayImage::from_fn(self.0.width(), self.0.height(), |x, y| {
            let [red, green, blue] = self.0.get_pixel(x, y).0.map(u32::from);
            Luma([((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8])
        });
        let grey = imageops::resize(&grey, width as u32, height as u32, FilterType::Triangle);
        Tensor::from_bytes(&grey, DType::U8, [1, height, width])
    }
}
