//! Decoding an image file into the pixels that a person would see.

use std::io::Cursor;
use std::path::Path;

use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{
    DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, Limits, Luma, Rgb, RgbImage,
};
use overdub_core::{DType, Error, Result, Tensor};

use crate::malformed;

/// A decoded image: upright, with 8 bits a colour, and laid over white where it was transparent.
#[derive(Clone, Debug)]
pub struct Picture(RgbImage);

impl Picture {
    /// Reads a PNG or JPEG file. The format is told from the content, whatever the name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let bytes = std::fs::read(&path).map_err(Error::from);
        bytes.and_then(|bytes| Self::decode(&bytes)).map_err(|error| error.in_file(&path))
    }

    /// Decodes the bytes of a PNG or JPEG file.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let format = match image::guess_format(bytes) {
            Ok(ImageFormat::Jpeg) if !is_whole_jpeg(bytes) => {
                return Err(malformed("the JPEG is cut short; copy it again"));
            }
            Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg)) => format,
            _ if bytes.is_empty() => return Err(malformed("it is empty")),
            _ => return Err(malformed("it isn't a PNG or JPEG image; convert it to one")),
        };
        let decode = || {
            let mut decoder =
                ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
            Limits::default().reserve(decoder.total_bytes())?;
            let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
            let mut image = DynamicImage::from_decoder(decoder)?;
            image.apply_orientation(orientation);
            Ok(image)
        };
        let undecodable = |error: image::ImageError| {
            malformed(format!(
                "it can't be decoded ({})",
                error.to_string().trim().replace('\n', " ")
            ))
        };
        decode().map(over_white).map(Self).map_err(undecodable)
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

fn over_white(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb(colour.map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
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
