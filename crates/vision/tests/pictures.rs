//! Image files as cameras and editors write them.

use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, GrayImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, RgbaImage};
use overdub_vision::Picture;

fn png(image: impl Into<DynamicImage>) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, ImageFormat::Png).unwrap();
    bytes.into_inner()
}

/// Three by two squares of 8 pixels, of brightness 0, 40, … 200, with an EXIF orientation.
fn jpeg(orientation: u8) -> Vec<u8> {
    let image = GrayImage::from_fn(24, 16, |x, y| Luma([(y / 8 * 3 + x / 8) as u8 * 40]));
    // The last two bytes would end a thumbnail, which must not pass for the end of the file.
    let exif = [
        &b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..],
        &[orientation],
        &[0; 7],
        b"\xFF\xD9",
    ];
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut bytes, 100);
    encoder.set_exif_metadata(exif.concat()).unwrap();
    image.write_with_encoder(encoder).unwrap();
    bytes
}

/// The colour of every `step`th pixel, row by row.
fn colours(bytes: &[u8], step: usize) -> Vec<[u8; 3]> {
    let pixels = Picture::decode(bytes).unwrap().pixels().unwrap().permute([1, 2, 0]).unwrap();
    let sampled =
        pixels.slice_by(0, step / 2.., step).unwrap().slice_by(1, step / 2.., step).unwrap();
    sampled.to_vec().unwrap().as_chunks().0.to_vec()
}

#[test]
fn every_exif_orientation_comes_out_upright() {
    let upright = [
        [0, 1, 2, 3, 4, 5],
        [2, 1, 0, 5, 4, 3],
        [5, 4, 3, 2, 1, 0],
        [3, 4, 5, 0, 1, 2],
        [0, 3, 1, 4, 2, 5],
        [3, 0, 4, 1, 5, 2],
        [5, 2, 4, 1, 3, 0],
        [2, 5, 1, 4, 0, 3],
    ];
    for (orientation, squares) in (1..).zip(upright) {
        let found: Vec<_> =
            colours(&jpeg(orientation), 8).iter().map(|colour| (colour[0] + 20) / 40).collect();
        assert_eq!(found, squares, "orientation {orientation}");
    }
}

#[test]
fn sixteen_bits_are_scaled_rather_than_clipped() {
    let image = ImageBuffer::<Luma<u16>, _>::from_raw(3, 1, vec![0, 32896, 65535]).unwrap();
    assert_eq!(colours(&png(image), 1), [[0; 3], [128; 3], [255; 3]]);
}

#[test]
fn transparency_is_laid_over_white_whatever_it_hides() {
    let image = RgbaImage::from_raw(3, 1, vec![255, 0, 0, 0, 0, 9, 0, 0, 0, 0, 255, 51]).unwrap();
    assert_eq!(colours(&png(image), 1), [[255; 3], [255; 3], [204, 204, 255]]);
}

#[test]
fn the_content_decides_the_format_and_trailing_bytes_are_ignored() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("really-a-png.JPG");
    std::fs::write(&path, png(GrayImage::new(5, 2))).unwrap();
    assert_eq!(Picture::open(path).unwrap().pixels().unwrap().shape(), [3, 2, 5]);
    assert_eq!(colours(&[&jpeg(1)[..], b"trailer\xFF"].concat(), 1), colours(&jpeg(1), 1));
}

#[test]
fn a_file_cut_anywhere_in_its_pixels_is_refused() {
    let (jpeg, png) = (jpeg(1), png(GrayImage::from_fn(9, 9, |x, y| Luma([(x * y) as u8]))));
    // After a PNG's pixels come only checksums and its closing chunk.
    for whole in [&jpeg[..], &png[..png.len() - 24]] {
        assert!((0..whole.len()).all(|len| Picture::decode(&whole[..len]).is_err()));
    }
    assert!(Picture::decode(b"GIF89a").unwrap_err().to_string().contains("isn't a PNG or JPEG"));
}

#[test]
fn cmyk_and_ycck_have_libjpegs_colours() {
    for name in ["cmyk", "ycck"] {
        let [ours, libjpeg] = ["jpg", "png"].map(|extension| {
            let path = format!("{}/tests/fixtures/{name}.{extension}", env!("CARGO_MANIFEST_DIR"));
            colours(&std::fs::read(path).unwrap(), 1).concat()
        });
        assert!(
            ours.len() == 768 && ours.iter().zip(libjpeg).all(|(a, b)| a.abs_diff(b) <= 3),
            "{name}"
        );
    }
}
