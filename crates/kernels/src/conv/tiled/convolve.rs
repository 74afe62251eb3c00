//! The forward pass and the input gradient by tiles.
//!
//! With many tiles, the weights are transformed once, and each task takes a block of tiles through
//! all three steps (transform, product and inverse transform) while it is in cache. With few, that
//! would leave threads idle, and transformed weights far larger than the images would be written to
//! memory only to be read once. Then the tiles are transformed once instead, and each task takes
//! some destination channels, transforming their weights as it goes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::kernels::{self, Kernels};
use super::sweep::Map;
use super::transform::Target;
use super::{Points, Tiling, staggered};
use crate::conv::Job;
use crate::conv::patch::Images;
use crate::error::volume;
use crate::gemm::{
    Ahead, Gathered, Onto, Output, Packing, Piece, TILE_ROWS, multiples, multiply, share,
};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The destination channels whose products are transformed back together, while still in cache.
const CHANNELS: usize = 64;
/// The bytes of a block of transformed tiles and products: what a second-level cache can spare.
const BLOCK_BYTES: usize = 400 << 10;
/// The fewest tiles in a block that justify reading the weights: from the second-level cache, and
/// from beyond it.
const MIN_BLOCK: [usize; 2] = [24, 64];
const NEAR_BYTES: usize = 1 << 20;
/// The number of terms whose weights are transformed at a time, when a task transforms them on the
/// fly. Cached weights are summed in the same runs, so that caching changes no bit of the result.
const TERMS: usize = 128;
/// Transformed weights beyond this size are quicker to make again than to fetch from memory.
const MAX_KEPT_BYTES: usize = 20 << 20;

/// Runs a forward pass or an input gradient by tiles, and returns whether every result is finite.
pub(in crate::conv) fn convolve<T: Float>(
    job: &Job<'_, T>,
    tiling: Tiling,
    destination: &mut [T],
) -> Result<bool> {
    let Job { problem, pass, filter, .. } = *job;
    let kernels = Kernels { problem, pass, tiling, weights: filter.weights() };
    let (source, packing, points, tiles) =
        (job.images(), kernels.packing(), tiling.points(), tiling.tiles());
    let (channels, pitch) = (problem.groups * packing.width, tiling.taps[0] * source.channels);
    let weight_bytes = points * kernels.point_step() * size_of::<T>();
    let are_weights_far = weight_bytes > NEAR_BYTES;
    let least = MIN_BLOCK[usize::from(are_weights_far)];
    let (threads, tasks) = (
        threads::count(),
        threads::tasks_for((points * tiles).saturating_mul(packing.depth * channels)),
    );

    // Where bands of tiles can't occupy the threads, narrower chunks do.
    let shared = channels.div_ceil(threads.min(tasks).div_ceil(tiles.div_ceil(least)));
    let unit = problem.channel_unit::<T>(packing.width);
    let chunk = CHANNELS.min(shared).next_multiple_of(unit);
    // With more tiles than a group has channels, it costs more to share the tiles than the weights.
    let [fewest, most] = MIN_BLOCK.map(|block| block * threads.max(2));
    let enough_tiles = if are_weights_far { packing.width.clamp(fewest, most) } else { fewest };
    let few_tiles = tiles < enough_tiles && channels > chunk;
    let chunks = if few_tiles { channels.div_ceil(chunk) } else { 1 };
    let columns = split(channels, unit, chunks.next_multiple_of(threads.min(chunks)));
    let (bands, block) = if few_tiles {
        (threads.min(tasks).div_ceil(columns.len()), tiles)
    } else {
        let cached = BLOCK_BYTES / (points * (pitch + chunk.min(channels)) * size_of::<T>());
        (tasks.min((tiles / least).max(1).next_multiple_of(threads)), cached.max(least))
    };
    let bands: Vec<_> = split(tiles, tiling.row(), bands).collect();

    let keep = filter.is_kept() && weight_bytes <= MAX_KEPT_BYTES;
    let as_it_goes = few_tiles && bands.len() == 1 && problem.groups == 1 && !keep;
    let weights = (!as_it_goes).then(|| job.packed(|| kernels.transform_all())).transpose()?;
    let data = few_tiles.then(|| transform_all_data(&tiling, source, pitch)).transpose()?;
    let finite = AtomicBool::new(true);
    let convolution = Convolution { kernels, source, pitch, chunk, block, weights, data, finite };

    let pixels =
        bands.iter().map(|band| tiling.first_pixel(band.start)..tiling.first_pixel(band.end));
    let pieces = job.output(destination).grid(pixels, columns);
    threads::try_for_each(pieces.into_iter(), |scratch, piece| {
        convolution.piece(bands[piece.band].clone(), piece, scratch)
    })?;
    Ok(convolution.finite.into_inner())
}

fn transform_all_data<T: Float>(
    tiling: &Tiling,
    source: Images<'_, T>,
    pitch: usize,
) -> Result<Buffer<T>> {
    let (points, step) = (tiling.points(), staggered::<T>(tiling.tiles() * pitch));
    let mut all = Buffer::new(volume(&[points, step])?)?;
    let parts = split(tiling.tiles(), 1, all.len() / threads::GRAIN);
    let places = parts.clone().map(|tiles| tiles.start * pitch..tiles.end * pitch);
    let pieces = Output::new(&mut all, step).grid(std::iter::once(0..points), places);
    threads::try_for_each(parts.zip(pieces), |transformer, (tiles, piece)| {
        let part = (tiles, 0..source.channels);
        tiling.transform_data(source, part, (piece.output, pitch), transformer)
    })?;
    Ok(all)
}

struct Convolution<'a, T> {
    kernels: Kernels<'a, T>,
    source: Images<'a, T>,
    /// The elements of one tile at one point of the transformed data.
    pitch: usize,
    /// The number of destination channels, and of tiles, that are processed together.
    chunk: usize,
    block: usize,
    /// The weights and the input tiles, if they were transformed beforehand. Both are ordered by
    /// point.
    weights: Option<Arc<Buffer<T>>>,
    data: Option<Buffer<T>>,
    finite: AtomicBool,
}

#[derive(Default)]
struct Scratch<T> {
    data: Buffer<T>,
    products: Buffer<T>,
    weights: Buffer<T>,
    kernels: kernels::Scratch<T>,
    tiles: Vec<usize>,
    terms: Vec<usize>,
}

impl<T: Float> Convolution<'_, T> {
    fn piece(
        &self,
        band: Range<usize>,
        mut piece: Piece<'_, T>,
        scratch: &mut Scratch<T>,
    ) -> Result<()> {
        let (tiling, points) = (&self.kernels.tiling, self.kernels.tiling.points());
        let sources = self.source.channels / self.kernels.problem.groups;
        scratch.terms.clear();
        scratch.terms.extend(
            (0..self.pitch).step_by(self.source.channels).flat_map(|plane| plane..plane + sources),
        );

        for tiles in split(band.len(), TILE_ROWS, band.len().div_ceil(self.block)) {
            let tiles = band.start + tiles.start..band.start + tiles.end;
            let data = if let Some(all) = &self.data {
                Points { data: &all[tiles.start * self.pitch..], step: all.len() / points }
            } else {
                let step = staggered::<T>(tiles.len() * self.pitch);
                let data = scratch.data.resized(points * step)?;
                let (part, to) =
                    ((tiles.clone(), 0..self.source.channels), Output::new(data, step));
                tiling.transform_data(
                    self.source,
                    part,
                    (to, self.pitch),
                    &mut scratch.kernels.transformer,
                )?;
                Points { data, step }
            };
            let rows = multiples(&mut scratch.tiles, tiles.len(), self.pitch);

            for local_columns in split(piece.columns.len(), self.chunk, usize::MAX) {
                let columns = piece.columns.start + local_columns.start
                    ..piece.columns.start + local_columns.end;
                let step = staggered::<T>(tiles.len() * local_columns.len());
                let sums = scratch.products.resized(points * step)?;
                let images = self.images_ahead(&mut piece, &local_columns, &tiles, band.end);
                let mut products = Products {
                    data,
                    rows,
                    terms: &scratch.terms,
                    sources,
                    sums,
                    step,
                    columns: columns.clone(),
                    images,
                    run: if self.data.is_some() { TERMS } else { self.pitch },
                };
                self.multiply(&mut products, &mut scratch.weights, &mut scratch.kernels)?;

                for (row, tile) in tiles.clone().enumerate() {
                    let pixels = tiling.first_pixel(tile) - piece.rows.start..piece.rows.len();
                    let to = Target {
                        output: piece.output.part(pixels, local_columns.clone()),
                        size: tiling.inside(tile),
                        row_step: tiling.extent[3],
                    };
                    let from = tiling.points_at(&sums[row * local_columns.len()..], step);
                    if !scratch.kernels.transformer.apply(
                        tiling.maps(|a| Map::Collect(tiling.size[a])),
                        from,
                        to,
                    )? {
                        self.finite.store(false, Ordering::Relaxed);
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns the memory to prefetch while multiplying: the results' destination, and then the
    /// next tiles' pixels.
    fn images_ahead(
        &self,
        piece: &mut Piece<'_, T>,
        local_columns: &Range<usize>,
        tiles: &Range<usize>,
        end: usize,
    ) -> [Range<*const T>; 2] {
        let (tiling, (start, pitch)) = (&self.kernels.tiling, piece.output.as_raw());
        let address = |tile| {
            start.wrapping_add((tiling.first_pixel(tile) - piece.rows.start) * pitch).cast_const()
        };
        let rows = tiling.whole_rows(tiles);
        let results = address(rows.start)..address(if local_columns.len() == pitch {
            rows.end
        } else {
            rows.start
        });
        let next = if local_columns.end == piece.columns.len() && self.data.is_none() {
            tiles.len()
        } else {
            0
        };
        [results, tiling.pixels_read(self.source, &(tiles.end..end.min(tiles.end + next)))]
    }

    fn multiply(
        &self,
        products: &mut Products<'_, T>,
        buffer: &mut Buffer<T>,
        scratch: &mut kernels::Scratch<T>,
    ) -> Result<()> {
        let (packing, points, columns) =
            (self.kernels.packing(), self.kernels.tiling.points(), products.columns.clone());
        if let Some(all) = &self.weights {
            for group in columns.start / packing.width..columns.end.div_ceil(packing.width) {
                let first = group * packing.width;
                let weights =
                    Points { data: &all[group * packing.len()..], step: self.kernels.point_step() };
                let in_group = columns.start.max(first)..columns.end.min(first + packing.width);
                products.add(group, 0..packing.depth, in_group, (weights, packing, first));
            }
            return Ok(());
        }
        for terms in split(packing.depth, TERMS, usize::MAX) {
            let part = Packing::new::<T>(terms.len(), columns.len());
            let step = staggered::<T>(part.len());
            let data = buffer.resized(points * step)?;
            for rows in split(terms.len(), kernels::TERMS, usize::MAX) {
                for panel in part.panels() {
                    let to = Output::new(data, step)
                        .into_part(0..points, part.offset(rows.start, panel.start)..step);
                    let sources = terms.start + rows.start..terms.start + rows.end;
                    let task = (0, sources, columns.start + panel.start..columns.start + panel.end);
                    self.kernels.transform(task, to, part.pitch, scratch)?;
                }
            }
            products.add(0, terms, columns.clone(), (Points { data, step }, part, columns.start));
        }
        Ok(())
    }
}

/// The product at every point, for a block of tiles and some destination channels.
struct Products<'a, T> {
    data: Points<'a, T>,
    /// The offsets in `data` of each tile, and of each term of the first group.
    rows: &'a [usize],
    terms: &'a [usize],
    /// The source channels of one group.
    sources: usize,
    /// `[point][tile][column]`, with points `step` apart.
    sums: &'a mut [T],
    step: usize,
    columns: Range<usize>,
    /// Two address ranges to prefetch: one during the first half of the points, and one during the
    /// rest.
    images: [Range<*const T>; 2],
    /// The terms that are summed at a time.
    run: usize,
}

impl<T: Float> Products<'_, T> {
    /// Accumulates the given terms of the product, for the given columns of one group. The weights
    /// are packed from column `first` on.
    fn add(
        &mut self,
        group: usize,
        terms: Range<usize>,
        columns: Range<usize>,
        (weights, packing, first): (Points<'_, T>, Packing, usize),
    ) {
        let packed = columns.start - first..columns.end - first;
        let panels = packing.offset(0, packed.start)
            ..packing.offset(0, packed.end.next_multiple_of(packing.pitch));
        let local_columns = columns.start - self.columns.start..columns.end - self.columns.start;
        let (tiles, half) = (self.rows.len(), (self.sums.len() / self.step).div_ceil(2));
        let read = if terms.len() == self.terms.len() && local_columns.start == 0 {
            self.rows[tiles - 1]
        } else {
            0
        };
        for (point, sums) in self.sums.chunks_mut(self.step).enumerate() {
            let data = &self.data.at(point)[group * self.sources..];
            let ahead = &mut Ahead::new([
                weights.stretch(point + 1, panels.clone()),
                self.data.stretch(point + 1, 0..read),
                share(&self.images[point / half], point % half, half),
            ]);
            ahead.spread_over(terms.len().div_ceil(self.run));
            for run in split(terms.len(), self.run, usize::MAX) {
                let offsets = &self.terms[terms.start..][run.clone()];
                multiply(
                    Gathered { data, rows: self.rows, columns: offsets },
                    packing.view(weights.at(point)).part(run.clone(), packed.clone()),
                    if terms.start + run.start == 0 { Onto::Zero } else { Onto::Output },
                    Output::new(sums, self.columns.len())
                        .into_part(0..tiles, local_columns.clone()),
                    None,
                    ahead,
                );
            }
        }
    }
}
