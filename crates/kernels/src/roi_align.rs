//! RoI align: pooling boxes of channels-last images into grids of one size, by bilinear samples.
//!
//! A bilinear sample is the product of one weight along each axis, so each axis of a box is worked out
//! once, as a list of taps for each of its bins.

use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::{Error, Float, Result, threads};

/// The most samples along one axis of a box, which bounds the time that an absurd box can take.
const MAX_SAMPLES: usize = 1 << 16;

/// How boxes are sampled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// The height and the width of each box's grid of bins.
    pub bins: [usize; 2],
    /// The samples along each axis of a bin. By default there is about one for each pixel.
    pub samples: Option<usize>,
    /// What the boxes' coordinates are multiplied by.
    pub scale: f64,
    /// Whether pixel `i` has its centre at `i + ½`. If not it is at `i`, and no box is under a pixel wide.
    pub is_half_pixel: bool,
    /// Whether a bin takes the largest weighted pixel of its samples, as ONNX defines max mode,
    /// instead of the samples' mean.
    pub takes_max: bool,
}

precompiled!(
    /// Pools `images` of `[batch, height, width, channels]` into `[boxes, rows, columns, channels]`.
    /// Box `i` is `[left, top, right, bottom]`, and lies in the image `sources[i]`.
    pub fn roi_align<T: Float>(
        images: &[T],
        shape: [usize; 4],
        boxes: &[T],
        sources: &[i64],
        sampling: Sampling,
        out: &mut [T],
    ) -> Result<()> {
        let ([batch, height, width, channels], [rows, columns]) = (shape, sampling.bins);
        check_len("the images", images.len(), &shape)?;
        check_len("the boxes", boxes.len(), &[sources.len(), 4])?;
        check_len("the output", out.len(), &[sources.len(), rows, columns, channels])?;
        if let Some(&index) = sources.iter().find(|&&index| index as u64 >= batch as u64) {
            return Err(Error::Index { index, len: batch });
        }
        if out.is_empty() {
            return Ok(());
        }
        ensure!(height > 0 && width > 0, "the images are empty");

        let image_len = height * width * channels;
        let tasks = out.chunks_mut(rows * columns * channels).zip(boxes.chunks(4).zip(sources));
        threads::try_for_each(tasks, |(): &mut (), (out, (corners, &source))| {
            let image = &images[source as usize * image_len..][..image_len];
            let down = sampling.taps([corners[1], corners[3]], height, rows)?;
            let across = sampling.taps([corners[0], corners[2]], width, columns)?;
            vectorized!(for (bin, out) in out.chunks_mut(channels).enumerate() {
                let taps = [&down[bin / columns][..], &across[bin % columns]];
                pool(image, width, taps, sampling.takes_max, out);
            });
            Ok(())
        })
    }
);

/// A position along one axis of an image, and its weight.
type Tap<T> = (usize, T);

#[inline(always)]
fn pool<T: Float>(
    image: &[T],
    width: usize,
    [down, across]: [&[Tap<T>]; 2],
    takes_max: bool,
    out: &mut [T],
) {
    let has_samples = !down.is_empty() && !across.is_empty();
    out.fill(if takes_max && has_samples { T::LOWEST } else { T::ZERO });
    for &(row, row_weight) in down {
        for &(column, column_weight) in across {
            let pixel = &image[(row * width + column) * out.len()..][..out.len()];
            let weight = row_weight * column_weight;
            if takes_max {
                for (largest, &value) in out.iter_mut().zip(pixel) {
                    *largest = largest.larger(weight * value);
                }
            } else {
                for (sum, &value) in out.iter_mut().zip(pixel) {
                    *sum += weight * value;
                }
            }
        }
    }
}

impl Sampling {
    /// Returns the taps of each of `bins` bins between two ends of a box, along an axis of `size`
    /// pixels.
    fn taps<T: Float>(&self, ends: [T; 2], size: usize, bins: usize) -> Result<Vec<Vec<Tap<T>>>> {
        // The sample count and the test for being outside are discontinuous in the coordinates, so
        // this arithmetic is done in `T`, to round as `T` does.
        let number = |value: usize| T::from_f64(value as f64);
        let half = T::from_f64(0.5);
        let shift = if self.is_half_pixel { half } else { T::ZERO };
        let [start, end] = ends.map(|end| end * T::from_f64(self.scale) - shift);
        let extent = if self.is_half_pixel { end - start } else { T::ONE.larger(end - start) };
        ensure!(extent.to_f64().is_finite(), "a box runs from {:?} to {:?}", ends[0], ends[1]);
        let bin_size = extent / number(bins);
        let samples = self.samples.unwrap_or(bin_size.to_f64().ceil() as usize);
        ensure!(
            samples.saturating_mul(bins) <= MAX_SAMPLES,
            "a box would need more than {MAX_SAMPLES} samples along one axis"
        );

        let bin = |bin: usize| {
            let mut taps = Vec::<Tap<T>>::with_capacity(2 * samples);
            for sample in 0..samples {
                let offset = (number(sample) + half) * bin_size / number(samples);
                let position = (start + number(bin) * bin_size + offset).to_f64();
                let is_inside = (-1.0..=size as f64).contains(&position);
                let position = position.clamp(0.0, (size - 1) as f64);
                let (below, past) = (position as usize, position.fract());
                for (pixel, weight) in [(below, 1.0 - past), ((below + 1).min(size - 1), past)] {
                    if self.takes_max {
                        taps.push((pixel, T::from_f64(if is_inside { weight } else { 0.0 })));
                    } else if is_inside {
                        add_tap(&mut taps, pixel, T::from_f64(weight / samples as f64));
                    }
                }
            }
            taps
        };
        Ok((0..bins).map(bin).collect())
    }
}

/// Adds a tap, merging it with a recent one for the same pixel. Neighbouring samples share pixels,
/// and a mean need only read each once.
fn add_tap<T: Float>(taps: &mut Vec<Tap<T>>, pixel: usize, weight: T) {
    match taps.iter_mut().rev().take(2).find(|tap| tap.0 == pixel) {
        Some(tap) => tap.1 += weight,
        None => taps.push((pixel, weight)),
    }
}
