//! Writing a picture as a PNG or a JPEG, and marking those that are drawings of predictions.

use std::io::Cursor;
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::{ImageFormat, ImageResult};
use overdub_core::Result;
use overdub_files::{Destination, Output, Seal};

use super::{Picture, footprint, memory};
use crate::malformed;

/// The chunk that ends every PNG.
const PNG_END: &[u8] = b"\0\0\0\0IEND\xAE\x42\x60\x82";
/// A comment as the last chunk before the end.
const PNG_SEAL: Seal = Seal(|checksum| {
    let chunk = format!("tEXtComment\0{checksum}").into_bytes();
    let (len, crc) = (chunk.len() as u32 - 4, crc32fast::hash(&chunk));
    [&len.to_be_bytes(), &chunk[..], &crc.to_be_bytes(), PNG_END].concat()
});
/// Decoders stop at the end marker, and phones put their own trailers after it too.
const JPEG_SEAL: Seal = Seal(|checksum| format!("\n{checksum}\n").into());

impl Picture {
    /// Writes it as a PNG or a JPEG, whichever the name ends in.
    pub fn save(&self, path: impl Destination) -> Result<()> {
        let output = path.output()?;
        Ok(output.write(&self.encoded_for(output.path())?[..])?)
    }

    /// [`save`](Self::save), with the checksum by which [`is_drawing`](Self::is_drawing) knows the file.
    #[doc(hidden)]
    pub fn save_drawing(&self, output: &Output) -> Result<()> {
        let bytes = self.encoded_for(output.path())?;
        Ok(match bytes.strip_suffix(PNG_END) {
            Some(chunks) => output.write_sealed(PNG_SEAL, chunks),
            None => output.write_sealed(JPEG_SEAL, &bytes[..]),
        }?)
    }

    /// Whether [`save_drawing`](Self::save_drawing) wrote the file, and nothing has changed it since.
    #[doc(hidden)]
    pub fn is_drawing(path: &Path) -> bool {
        path.is_file() && [PNG_SEAL, JPEG_SEAL].iter().any(|seal| seal.is_intact(path))
    }

    fn encoded_for(&self, path: &Path) -> Result<Vec<u8>> {
        let bytes = match ImageFormat::from_path(path) {
            Ok(ImageFormat::Jpeg) => self.jpeg(92),
            Ok(ImageFormat::Png) => self.png(),
            _ => Err(malformed("its format isn't known; name it .png or .jpg")),
        };
        bytes.map_err(|error| error.in_file(path))
    }

    fn png(&self) -> Result<Vec<u8>> {
        self.encode(|bytes| self.0.write_to(&mut Cursor::new(bytes), ImageFormat::Png))
    }

    pub(crate) fn jpeg(&self, quality: u8) -> Result<Vec<u8>> {
        self.encode(|bytes| JpegEncoder::new_with_quality(bytes, quality).encode_image(&self.0))
    }

    fn encode(&self, write: impl FnOnce(&mut Vec<u8>) -> ImageResult<()>) -> Result<Vec<u8>> {
        memory::with_reserved(footprint::of_encoding(self.size()), || {
            let mut bytes = Vec::new();
            write(&mut bytes).map_err(malformed)?;
            Ok(bytes)
        })
    }
}
