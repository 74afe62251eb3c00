//! The weight gradient by tiles.
//!
//! At each point, the transformed input times the transformed output gradient is summed over all
//! tiles, and only that sum is transformed back. With many tiles, each task sums a share of them
//! into a gradient of its own. With few, those sums would be larger than the images, so the output
//! gradient is transformed once, and each task takes some input channels.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::sweep::Map;
use super::transform::{Source, Target, Transformer};
use super::{Points, Tiling, staggered};
use crate::conv::Problem;
use crate::error::volume;
use crate::gemm::{
    Ahead, BLOCK_DEPTH, Gathered, Onto, Output, Packing, multiples, multiply, share,
};
use crate::reduce::sum_of_shares;
use crate::simd::lanes;
use crate::threads::{self, GRAIN, split};
use crate::{Buffer, Float, Result};

/// The number of tiles in one product when a task transforms them on the fly: few enough to stay in
/// cache, and enough to justify loading and storing the sums.
const BLOCK: usize = 48;
/// The number of input channels per task when there are few tiles. It is a multiple of both the
/// vector length and the micro-kernel's rows.
const CHANNELS: usize = 48;

/// Writes the weight gradient by tiles, and returns whether every result is finite.
pub(in crate::conv) fn weight_gradient<T: Float>(
    problem: &Problem,
    tiling: Tiling,
    [input, output_grad]: [&[T]; 2],
    weight_grad: &mut [T],
) -> Result<bool> {
    let (tiles, inputs, outputs) = (tiling.tiles(), problem.group_in(), problem.out_channels);
    let multiplies = (tiling.points() * tiles).saturating_mul(tiling.taps[0] * inputs * outputs);
    let threads = threads::count().min(threads::tasks_for(multiplies));
    let few_tiles = problem.groups == 1 && inputs > CHANNELS && tiles < inputs * threads;
    let parts = if few_tiles { inputs.div_ceil(CHANNELS).next_multiple_of(threads) } else { 1 };
    let channels = split(inputs, 16, parts);
    let shares: Vec<_> = split(tiles, 1, threads.div_ceil(channels.len())).collect();

    let mut sum = Sum { problem, tiling, input, output_grad, all: None };
    if few_tiles {
        sum.all = Some(sum.transform_all_gradients()?);
    }
    let finite = AtomicBool::new(true);
    sum_of_shares(shares.len(), weight_grad, |copies| {
        let taps = problem.taps();
        let pieces = Output::new(copies, inputs * outputs).grid(
            (0..shares.len()).map(|share| share * taps..(share + 1) * taps),
            channels.clone().map(|channels| channels.start * outputs..channels.end * outputs),
        );
        threads::try_for_each(pieces.into_iter(), |scratch, piece| {
            let channels = piece.columns.start / outputs..piece.columns.end / outputs;
            if !sum.piece(shares[piece.band].clone(), channels, piece.output, scratch)? {
                finite.store(false, Ordering::Relaxed);
            }
            Ok(())
        })
    })?;
    Ok(finite.into_inner())
}

struct Sum<'a, T> {
    problem: &'a Problem,
    tiling: Tiling,
    input: &'a [T],
    output_grad: &'a [T],
    /// The whole output gradient, if it has been transformed beforehand.
    all: Option<Buffer<T>>,
}

#[derive(Default)]
struct Scratch<T> {
    transformer: Transformer<T>,
    data: Buffer<T>,
    gradients: Buffer<T>,
    /// `[point][depth tap][input channel][output channel]`.
    sums: Buffer<T>,
    rows: Vec<usize>,
    tiles: Vec<usize>,
}

impl<T: Float> Sum<'_, T> {
    /// Sums the gradient over the tiles `all`, for the channels `inputs` of each group, and writes
    /// one row for each tap. Returns whether every result is finite.
    fn piece(
        &self,
        all: Range<usize>,
        inputs: Range<usize>,
        mut taps: Output<'_, T>,
        scratch: &mut Scratch<T>,
    ) -> Result<bool> {
        let (problem, tiling, transformer) = (self.problem, &self.tiling, &mut scratch.transformer);
        let (points, [planes, height, width], outputs) =
            (tiling.points(), tiling.taps, problem.out_channels);
        let images = [problem.input(self.input), problem.output(self.output_grad)];
        let channels = if problem.groups == 1 { inputs.clone() } else { 0..problem.in_channels };
        let pitch = staggered::<T>(planes * channels.len());
        let sum_step = staggered::<T>(planes * inputs.len() * outputs);
        let sums = scratch.sums.resized(volume(&[points, sum_step])?)?;
        scratch.rows.clear();
        scratch
            .rows
            .extend((0..planes).flat_map(|plane| (plane * channels.len()..).take(inputs.len())));

        for block in split(
            all.len(),
            1,
            all.len().div_ceil(if self.all.is_some() { BLOCK_DEPTH } else { BLOCK }),
        ) {
            let tiles = all.start + block.start..all.start + block.end;
            let step = staggered::<T>(tiles.len() * pitch);
            let data = scratch.data.resized(points * step)?;
            tiling.transform_data(
                images[0],
                (tiles.clone(), channels.clone()),
                (Output::new(data, step), pitch),
                transformer,
            )?;
            let (data, columns) =
                (Points { data, step }, multiples(&mut scratch.tiles, tiles.len(), pitch));
            let (gradients, packing, terms) =
                self.gradients(&tiles, &mut scratch.gradients, transformer)?;

            // The next tiles' input is fetched during half of the points, and their gradient during the rest.
            let (next, half) =
                (tiles.end..all.end.min(tiles.end + tiles.len()), points.div_ceil(2));
            let next = images.map(|images| tiling.pixels_read(images, &next));
            let onto = if block.start == 0 { Onto::Zero } else { Onto::Output };
            for (point, sums) in sums.chunks_mut(sum_step).enumerate() {
                let mut ahead = Ahead::new([
                    data.stretch(point + 1, 0..data.step),
                    gradients.stretch(point + 1, 0..gradients.step),
                    share(&next[point / half], point % half, half),
                ]);
                for group in 0..problem.groups {
                    let in_group = group * packing.width..(group + 1) * packing.width;
                    multiply(
                        Gathered {
                            data: &data.at(point)[group * inputs.len()..],
                            rows: &scratch.rows,
                            columns,
                        },
                        packing
                            .view(&gradients.at(point)[group * packing.len()..])
                            .part(terms.clone(), 0..packing.width),
                        onto,
                        Output::new(sums, outputs).into_part(0..scratch.rows.len(), in_group),
                        None,
                        &mut ahead,
                    );
                }
            }
        }

        let mut finite = true;
        for plane in 0..planes {
            let from = tiling.points_at(&sums[plane * inputs.len() * outputs..], sum_step);
            let output = taps.part(plane * height * width..taps.rows(), 0..taps.columns());
            let to = Target { output, size: [height, width], row_step: width };
            finite &=
                transformer.apply(tiling.maps(|a| Map::Collect(tiling.taps[a + 1])), from, to)?;
        }
        Ok(finite)
    }

    /// Returns the layout of one group's transformed gradients for `tiles` tiles, and the distance
    /// between points, each of which holds one such matrix for each group.
    fn packing(&self, tiles: usize) -> (Packing, usize) {
        let packing = Packing::new::<T>(tiles, self.problem.group_out());
        (packing, staggered::<T>(self.problem.groups * packing.len()))
    }

    /// Allocates a buffer for transformed gradients, with points `step` apart.
    fn gradient_buffer(&self, step: usize) -> Result<Buffer<T>> {
        let mut buffer = Buffer::new(volume(&[self.tiling.points(), step])?)?;
        // The rest of a partial vector is multiplied too, and stale bits there are often subnormal.
        if !self.problem.group_out().is_multiple_of(lanes::<T>()) {
            buffer.fill(T::ZERO);
        }
        Ok(buffer)
    }

    /// Returns transformed output gradients that include these tiles, their layout, and the rows
    /// that these tiles occupy. They are computed into `buffer` unless all were transformed
    /// beforehand.
    fn gradients<'s>(
        &'s self,
        tiles: &Range<usize>,
        buffer: &'s mut Buffer<T>,
        transformer: &mut Transformer<T>,
    ) -> Result<(Points<'s, T>, Packing, Range<usize>)> {
        if let Some(all) = &self.all {
            let (packing, step) = self.packing(self.tiling.tiles());
            return Ok((Points { data: all, step }, packing, tiles.clone()));
        }
        let ((packing, step), points) = (self.packing(tiles.len()), self.tiling.points());
        if buffer.len() < points * step {
            *buffer = self.gradient_buffer(step)?;
        }
        let data = &mut buffer[..points * step];
        for group in 0..self.problem.groups {
            for panel in packing.panels() {
                let first = group * packing.len() + packing.offset(0, panel.start);
                let to = Output::new(data, step).into_part(0..points, first..step);
                let channels =
                    group * packing.width + panel.start..group * packing.width + panel.end;
                self.transform_gradients(
                    (tiles.clone(), channels),
                    (to, packing.pitch),
                    transformer,
                )?;
            }
        }
        Ok((Points { data, step }, packing, 0..tiles.len()))
    }

    fn transform_all_gradients(&self) -> Result<Buffer<T>> {
        let (tiles, points) = (self.tiling.tiles(), self.tiling.points());
        let (packing, step) = self.packing(tiles);
        let mut all = self.gradient_buffer(step)?;
        let parts = split(tiles, 1, tiles * packing.pitch * points / GRAIN);
        let tasks = packing
            .panels()
            .flat_map(|panel| parts.clone().map(move |tiles| (tiles, panel.clone())));
        let tasks: Vec<_> = tasks.collect();
        let places = tasks.iter().map(|(tiles, panel)| {
            packing.offset(tiles.start, panel.start)..packing.offset(tiles.end, panel.start)
        });
        let pieces = Output::new(&mut all, step).grid(std::iter::once(0..points), places);
        threads::try_for_each(tasks.into_iter().zip(pieces), |transformer, (task, piece)| {
            self.transform_gradients(task, (piece.output, packing.pitch), transformer)
        })?;
        Ok(all)
    }

    /// Transforms some channels of some tiles of the output gradient, to rows `pitch` apart.
    fn transform_gradients(
        &self,
        (tiles, channels): (Range<usize>, Range<usize>),
        (mut points, pitch): (Output<'_, T>, usize),
        transformer: &mut Transformer<T>,
    ) -> Result<()> {
        let (tiling, pixel) = (&self.tiling, self.problem.out_channels);
        for (row, tile) in tiles.enumerate() {
            let from = Source {
                data: &self.output_grad[tiling.first_pixel(tile) * pixel + channels.start..],
                present: tiling.inside(tile).map(|len| 0..len),
                steps: [tiling.extent[3] * pixel, pixel],
            };
            let to = points.part(0..tiling.points(), row * pitch..row * pitch + channels.len());
            transformer.apply(
                tiling.maps(|a| Map::Spread(tiling.size[a])),
                from,
                tiling.to_points(to),
            )?;
        }
        Ok(())
    }
}
