//! What becomes of the integer sums while they are in cache.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::Weights;
use crate::Result;
use crate::elementwise::activation::Activation;
use crate::error::check_len;
use crate::gemm::Output;
use crate::quantize::{Grid, Values};
use crate::simd::{LINE, prefetch, vectorized};

/// Where the results go, and in which form.
#[derive(Debug)]
pub enum Destination<'a> {
    /// The sums themselves.
    Sums(&'a mut [i32]),
    /// The values.
    Floats(Requantization<'a>, &'a mut [f32]),
    /// The levels that are nearest to the values.
    Levels(Requantization<'a>, &'a mut [u8], Grid),
}

/// Makes a value of each sum: `sum × scale + bias`, and then the steps in turn.
#[derive(Clone, Copy, Debug)]
pub struct Requantization<'a> {
    /// One for each output channel.
    pub scales: &'a [f32],
    /// One for each output channel.
    pub biases: &'a [f32],
    /// What is done next.
    pub steps: &'a [Step<'a>],
}

/// An element-wise function of the results.
#[derive(Clone, Copy, Debug)]
pub enum Step<'a> {
    /// Applies an activation.
    Activate(Activation),
    /// Moves each value to the nearest one of a grid.
    Round(Grid),
    /// Adds values that are laid out as the output is.
    Add(Values<'a>),
}

pub(super) struct Finisher<'a> {
    /// For each channel, what its sums hold because the input's zero isn't the term 0.
    offsets: Vec<i32>,
    weight_zeros: &'a [i8],
    requantization: Option<Requantization<'a>>,
    grid: Option<Grid>,
    channels: usize,
}

/// The sums of some consecutive pixels.
pub(super) struct Sums<'a> {
    /// A row of `pitch` sums for each pixel.
    pub(super) data: &'a mut [i32],
    pub(super) pitch: usize,
    /// The position in the whole output of the first pixel.
    pub(super) first_pixel: usize,
    /// The channels that each row starts with.
    pub(super) channels: Range<usize>,
}

impl<'a> Finisher<'a> {
    /// Returns the finisher, and the destination's bytes with a row for each pixel. `padding` is the
    /// term that stands for zero.
    pub(super) fn new(
        destination: Destination<'a>,
        shape: &[usize; 5],
        weights: &Weights,
        weight_zeros: &'a [i8],
        padding: i32,
    ) -> Result<(Self, Output<'a, u8>)> {
        let (requantization, grid, len, bytes) = match destination {
            Destination::Sums(sums) => (None, None, sums.len(), cast_slice_mut(sums)),
            Destination::Floats(how, values) => {
                (Some(how), None, values.len(), cast_slice_mut(values))
            }
            Destination::Levels(how, levels, grid) => (Some(how), Some(grid), levels.len(), levels),
        };
        let channels = shape[4];
        check_len("the output", len, shape)?;
        if let Some(Requantization { scales, biases, steps }) = requantization {
            check_len("the scales", scales.len(), &[channels])?;
            check_len("the biases", biases.len(), &[channels])?;
            for step in steps {
                if let Step::Add(values) = step {
                    check_len("the residual", values.len(), shape)?;
                }
            }
        }
        let offset = |(channel, &total): (usize, &i32)| {
            let zero = weight_zeros.get(channel).map_or(0, |&zero| i32::from(zero));
            total.wrapping_sub(zero.wrapping_mul(weights.depth() as i32)).wrapping_mul(padding)
        };
        let offsets = weights.totals.iter().enumerate().map(offset).collect();
        let finisher = Self { offsets, weight_zeros, requantization, grid, channels };
        let output = Output::new(bytes, channels * finisher.element_size());
        Ok((finisher, output))
    }

    fn element_size(&self) -> usize {
        if self.grid.is_some() { 1 } else { 4 }
    }

    /// Returns where some channels lie in a pixel's bytes.
    pub(super) fn bytes(&self, channels: Range<usize>) -> Range<usize> {
        channels.start * self.element_size()..channels.end * self.element_size()
    }

    /// Takes from the sums what the weights' zeros added to them. `totals` has the sum of each
    /// pixel's terms.
    pub(super) fn remove_weight_zeros(
        &self,
        sums: &mut Sums<'_>,
        totals: impl Iterator<Item = i32>,
    ) {
        let zeros = &self.weight_zeros[sums.channels.clone()];
        vectorized!(for (row, total) in sums.data.chunks_mut(sums.pitch).zip(totals) {
            for (sum, &zero) in row.iter_mut().zip(zeros) {
                *sum = sum.wrapping_sub(total.wrapping_mul(zero.into()));
            }
        });
    }

    /// Writes the results of these sums to `output`, which has a row for each of their pixels.
    pub(super) fn finish(&self, sums: Sums<'_>, mut output: Output<'_, u8>) {
        let Sums { data, pitch, first_pixel, channels } = sums;
        let (width, offsets) = (channels.len(), &self.offsets[channels.clone()]);
        let Some(Requantization { scales, biases, steps }) = self.requantization else {
            for (pixel, row) in data.chunks(pitch).enumerate() {
                let results = cast_slice_mut::<_, i32>(output.row(pixel)).iter_mut();
                for ((result, sum), &offset) in results.zip(row).zip(offsets) {
                    *result = sum.wrapping_sub(offset);
                }
            }
            return;
        };
        let (scales, biases) = (&scales[channels.clone()], &biases[channels.clone()]);
        vectorized!(to_values(data, pitch, offsets, scales, biases));

        // What pads each row is never stored, and a step on all rows at once is one long loop.
        let values: &mut [f32] = cast_slice_mut(data);
        let places = (first_pixel * self.channels + channels.start..).step_by(self.channels);
        for &step in steps {
            match step {
                Step::Activate(activation) => activation.apply(values),
                Step::Round(grid) => vectorized!(grid.round(values)),
                Step::Add(Values::Floats(terms)) => vectorized!({
                    for (row, at) in values.chunks_mut(pitch).zip(places.clone()) {
                        for (value, &term) in row.iter_mut().zip(&terms[at..at + width]) {
                            *value += term;
                        }
                    }
                }),
                Step::Add(Values::Levels(levels, grid)) => vectorized!({
                    for (row, at) in values.chunks_mut(pitch).zip(places.clone()) {
                        grid.add(&levels[at..at + width], row);
                    }
                }),
            }
        }
        match self.grid {
            Some(grid) => {
                vectorized!(simd => for (pixel, row) in values.chunks(pitch).enumerate() {
                    grid.requantize(simd, &row[..width], output.row(pixel));
                })
            }
            None => {
                for (pixel, row) in values.chunks(pitch).enumerate() {
                    cast_slice_mut(output.row(pixel)).copy_from_slice(&row[..width]);
                }
            }
        }
    }

    /// Starts to fetch what finishing some sums will read and write.
    pub(super) fn prefetch(
        &self,
        first_pixel: usize,
        channels: &Range<usize>,
        output: &mut Output<'_, u8>,
    ) {
        let fetch = |bytes: &[u8]| {
            bytes.iter().step_by(LINE).for_each(|byte| prefetch((&raw const *byte).addr()))
        };
        for pixel in 0..output.rows() {
            fetch(output.row(pixel));
            let first = (first_pixel + pixel) * self.channels;
            for step in self.requantization.map_or(&[][..], |how| how.steps) {
                match *step {
                    Step::Add(Values::Floats(terms)) => {
                        fetch(cast_slice(&terms[first..][channels.clone()]))
                    }
                    Step::Add(Values::Levels(levels, _)) => {
                        fetch(&levels[first..][channels.clone()])
                    }
                    _ => {}
                }
            }
        }
    }
}

/// Replaces each sum by the bits of `(sum - offset) × scale + bias`. It goes down a few columns at a
/// time, so that their constants stay in registers.
#[inline(always)]
fn to_values(sums: &mut [i32], pitch: usize, offsets: &[i32], scales: &[f32], biases: &[f32]) {
    const COLUMNS: usize = 16;
    let value = |sum: i32, offset, scale: f32, bias: f32| {
        cast(sum.wrapping_sub(offset) as f32 * scale + bias)
    };
    let constants = offsets.as_chunks::<COLUMNS>().0.iter().zip(scales.as_chunks::<COLUMNS>().0);
    for (index, ((&offsets, &scales), &biases)) in
        constants.zip(biases.as_chunks::<COLUMNS>().0).enumerate()
    {
        for row in sums.chunks_exact_mut(pitch) {
            let sums = &mut row.as_chunks_mut::<COLUMNS>().0[index];
            for i in 0..COLUMNS {
                sums[i] = value(sums[i], offsets[i], scales[i], biases[i]);
            }
        }
    }
    for i in offsets.len() - offsets.len() % COLUMNS..offsets.len() {
        for row in sums.chunks_exact_mut(pitch) {
            row[i] = value(row[i], offsets[i], scales[i], biases[i]);
        }
    }
}
