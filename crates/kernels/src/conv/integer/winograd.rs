//! Winograd's F(4×4, 3×3) in integers, which gives exactly the direct algorithm's sums.
//!
//! The weights' transform is scaled to whole numbers, so each result comes out 576 times too large,
//! and every sum on the way wraps modulo 2³². Since 576 is 9 × 2⁶, and 9 has an inverse modulo 2³²,
//! a result can be recovered as long as it has 26 bits or fewer.

use std::num::Wrapping;
use std::ops::{Add, Mul, Range, Sub};

use bytemuck::{cast_slice, cast_slice_mut};

use super::Weights;
use super::finish::{Finisher, Sums};
use super::source::Source;
use crate::conv::Problem;
use crate::error::volume;
use crate::gemm::{Ahead, DotKernel, Gathered, Output, multiples, stretch};
use crate::simd::vectorized;
use crate::threads::{self, split};
use crate::{Buffer, Result};

/// The side of a tile of outputs, and of the inputs that it reads.
const TILE: usize = 4;
const SIDE: usize = 6;
const POINTS: usize = SIDE * SIDE;
const INVERSE_OF_9: i32 = 954_437_177;
/// The channels that are transformed at a time.
const LANES: usize = 16;
/// The most tiles, and output channels, that go through all three steps together.
const BLOCK_TILES: usize = 18;
const BLOCK_CHANNELS: usize = 128;

pub(super) fn accepts(problem: &Problem) -> bool {
    let [depth, ..] = problem.axes;
    problem.groups == 1
        && problem.axes.map(|axis| [axis.size, axis.stride, axis.dilation])
            == [[1; 3], [3, 1, 1], [3, 1, 1]]
        && depth.before + depth.after == 0
}

/// Whether the algorithm is exact and faster, for weights whose magnitudes sum to at most `largest`
/// in any output channel. The transformed weights are eight times as large, so they need enough tiles.
pub(super) fn pays(problem: &Problem, largest: u64) -> bool {
    let [batch, depth, height, width] = problem.output_extent();
    accepts(problem)
        && 255 * largest < 1 << 25
        && problem.in_channels >= 128
        && height.min(width) >= TILE
        && batch * depth * height * width >= 128
}

/// Numbers that wrap, on which the transforms work lane by lane.
#[derive(Clone, Copy)]
struct Lanes<T>([Wrapping<T>; LANES]);

macro_rules! lanewise {
    ($($trait:ident::$name:ident($other:ident: $type:ty) => |$lane:ident| $right:expr;)*) => {$(
        impl<T: Copy> $trait<$type> for Lanes<T>
        where
            Wrapping<T>: $trait<Output = Wrapping<T>>,
        {
            type Output = Self;

            #[inline(always)]
            fn $name(mut self, $other: $type) -> Self {
                for $lane in 0..LANES {
                    self.0[$lane] = self.0[$lane].$name($right);
                }
                self
            }
        }
    )*};
}

lanewise! {
    Add::add(other: Self) => |lane| other.0[lane];
    Sub::sub(other: Self) => |lane| other.0[lane];
    Mul::mul(factor: T) => |lane| Wrapping(factor);
}

impl<T: bytemuck::Pod> Lanes<T> {
    #[inline(always)]
    fn load(from: &[T]) -> Self {
        Self(cast_slice(&from[..LANES]).try_into().expect("the slice has just been cut"))
    }

    #[inline(always)]
    fn store(self, to: &mut [T]) {
        to[..LANES].copy_from_slice(cast_slice(&self.0));
    }
}

/// No point is more than ten times the largest sample, so two rounds of this fit an `i16`.
#[inline(always)]
fn data_points([a, b, c, d, e, f]: [Lanes<i16>; SIDE]) -> [Lanes<i16>; SIDE] {
    let (even, odd, near, far) = (e - c * 4, d - b * 4, e - c, (d - b) * 2);
    [(a - c) * 4 + near, even + odd, even - odd, near + far, near - far, (b - d) * 4 + f - d]
}

/// 24 times the usual points, but for the last, which is 6 times so that two rounds fit an `i16`.
fn weight_points([a, b, c]: [i16; 3]) -> [i16; SIDE] {
    [6 * a, -4 * (a + b + c), -4 * (a - b + c), a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c]
}

#[inline(always)]
fn outputs([a, b, c, d, e, f]: [Lanes<i32>; SIDE]) -> [Lanes<i32>; TILE] {
    let (near_sum, near_gap, far_sum, far_gap) = (b + c, b - c, d + e, (d - e) * 2);
    [
        a + near_sum + far_sum,
        near_gap + far_gap,
        near_sum + far_sum * 4,
        near_gap + (far_gap + f) * 4,
    ]
}

/// The input channels, with the zeros that make them whole runs of lanes.
fn padded_inputs(problem: &Problem) -> usize {
    problem.in_channels.next_multiple_of(LANES)
}

/// The output channels of a run of panels that is a whole number of [`LANES`].
fn chunk(kernel: DotKernel) -> usize {
    kernel.width.max(LANES)
}

/// Transforms the weights, to `[chunk][point][panel][word][column]`.
pub(super) fn pack(problem: &Problem, levels: &[i8], kernel: DotKernel) -> Result<Buffer<u8>> {
    let (inputs, outputs, padded) =
        (problem.in_channels, problem.out_channels, padded_inputs(problem));
    let (chunk, width) = (chunk(kernel), kernel.width);
    let chunk_bytes = 2 * POINTS * padded * chunk;
    let mut packed = Buffer::new(volume(&[outputs.div_ceil(chunk), chunk_bytes])?)?;
    threads::for_each(packed.chunks_mut(chunk_bytes).enumerate(), |(index, bytes)| {
        let points: &mut [i16] = cast_slice_mut(bytes);
        points.fill(0);
        for input in 0..inputs {
            for column in 0..chunk.min(outputs - index * chunk) {
                let level =
                    |tap: usize| levels[(tap * inputs + input) * outputs + index * chunk + column];
                let rows =
                    [0, 3, 6].map(|tap| weight_points([0, 1, 2].map(|j| level(tap + j).into())));
                let place = column / width * padded * width
                    + (input / 2 * width + column % width) * 2
                    + input % 2;
                for j in 0..SIDE {
                    for (i, point) in weight_points(rows.map(|row| row[j])).into_iter().enumerate()
                    {
                        points[(i * SIDE + j) * padded * chunk + place] = point;
                    }
                }
            }
        }
    });
    Ok(packed)
}

#[derive(Default)]
struct Scratch {
    patch: Buffer<i32>,
    /// `[point][tile][word]`.
    data: Buffer<i32>,
    /// `[point][tile][column]`, for one chunk.
    products: Buffer<i32>,
    /// `[tile][row][column of the tile][channel]`.
    sums: Buffer<i32>,
    tiles: Vec<usize>,
    terms: Vec<usize>,
}

pub(super) fn convolve(
    problem: &Problem,
    source: &Source<'_>,
    weights: &Weights,
    finisher: &Finisher<'_>,
    output: Output<'_, u8>,
) -> Result<()> {
    let [batch, depth, height, width] = problem.output_extent();
    let threads = threads::count().min(threads::tasks_for(problem.multiplies() / 4));
    // A band is whole rows of tiles, in one plane of one image.
    let tiles = height.div_ceil(TILE) * width.div_ceil(TILE);
    let rows = Vec::from_iter(split(height, TILE, tiles.div_ceil(BLOCK_TILES)));
    let bands =
        (0..batch * depth).flat_map(|plane| rows.iter().map(move |rows| (plane, rows.clone())));
    let bands = Vec::from_iter(bands);
    let parts = match bands.len() {
        many if many >= 4 * threads || many.is_multiple_of(threads) => 1,
        _ => threads,
    };
    let parts = parts.max(problem.out_channels.div_ceil(BLOCK_CHANNELS));
    let channels = Vec::from_iter(split(problem.out_channels, chunk(weights.kernel), parts));
    let pixels = |(plane, rows): &(usize, Range<usize>)| {
        (plane * height + rows.start) * width..(plane * height + rows.end) * width
    };
    let pieces =
        output.grid(bands.iter().map(pixels), channels.iter().map(|c| finisher.bytes(c.clone())));

    threads::try_for_each(
        pieces.into_iter().enumerate(),
        |scratch: &mut Scratch, (index, mut piece)| {
            let ((plane, rows), channels) = (&bands[piece.band], &channels[index % channels.len()]);
            let (words, across) = (padded_inputs(problem) / 2, width.div_ceil(TILE));
            let [_, down, along] = problem.axes;
            let (image, plane) = ((plane / depth) as isize, (plane % depth) as isize);
            let lines = down.span(&(rows.start..rows.end.next_multiple_of(TILE)));
            let spans =
                [image..image + 1, plane..plane + 1, lines, along.span(&(0..across * TILE))];
            let line_step = spans[3].len() * 2 * words;
            let patch = cast_slice(&*source.patch(
                &spans,
                0..problem.in_channels,
                words,
                &mut scratch.patch,
            )?);
            let (kernel, pitch) =
                (weights.kernel, channels.len().next_multiple_of(chunk(weights.kernel)));
            let (chunk, count) = (chunk(kernel), rows.len().div_ceil(TILE) * across);
            multiples(&mut scratch.terms, words, 1);

            for tiles in split(count, 1, count.div_ceil(BLOCK_TILES)) {
                let corner = |tile: usize| [tile / across * TILE, tile % across * TILE];
                // Points a power of two apart would evict each other from the cache.
                let (data_step, product_step) =
                    (tiles.len() * words + LANES, (tiles.len() | 1) * chunk);
                let data = scratch.data.resized(POINTS * data_step)?;
                for (place, [y, x]) in tiles.clone().map(corner).enumerate() {
                    let samples = &patch[y * line_step + x * 2 * words..];
                    let points = cast_slice_mut(&mut data[place * words..]);
                    vectorized!(transform_data(
                        samples,
                        [line_step, 2 * words],
                        points,
                        2 * data_step
                    ));
                }

                let (offsets, point_bytes) =
                    (multiples(&mut scratch.tiles, tiles.len(), words), 4 * words * chunk);
                let products = scratch.products.resized(POINTS * product_step)?;
                let sums = scratch.sums.resized(tiles.len() * TILE * TILE * pitch)?;
                for column in (0..pitch).step_by(chunk) {
                    for (point, products) in products.chunks_mut(product_step).enumerate() {
                        let first =
                            ((channels.start + column) / chunk * POINTS + point) * point_bytes;
                        kernel.multiply(
                            Gathered {
                                data: &data[point * data_step..],
                                rows: offsets,
                                columns: &scratch.terms,
                            },
                            &weights.packed[first..first + point_bytes],
                            &mut products[..tiles.len() * chunk],
                            &mut Ahead::new([stretch(
                                &weights.packed,
                                first + 2 * point_bytes,
                                point_bytes,
                            )]),
                        );
                    }
                    vectorized!(for (place, sums) in
                        sums.chunks_mut(TILE * TILE * pitch).enumerate()
                    {
                        for lane in (0..chunk).step_by(LANES) {
                            let products = &products[place * chunk + lane..];
                            transform_products(
                                products,
                                product_step,
                                &mut sums[column + lane..],
                                pitch,
                            );
                        }
                    });
                }

                for ([y, x], sums) in tiles.map(corner).zip(sums.chunks_mut(TILE * TILE * pitch)) {
                    for (y, line) in (y..rows.len()).zip(sums.chunks_mut(TILE * pitch)) {
                        let pixels = y * width + x..y * width + width.min(x + TILE);
                        let (data, first_pixel) =
                            (&mut line[..pixels.len() * pitch], piece.rows.start + pixels.start);
                        let sums = Sums { data, pitch, first_pixel, channels: channels.clone() };
                        finisher.finish(sums, piece.output.part(pixels, 0..piece.columns.len()));
                    }
                }
            }
            Ok(())
        },
    )
}

/// Transforms every channel of one tile, whose lines and pixels start `steps` apart.
#[inline(always)]
fn transform_data(samples: &[i16], steps: [usize; 2], points: &mut [i16], point_step: usize) {
    for channel in (0..steps[1]).step_by(LANES) {
        let mut columns = [[Lanes([Wrapping(0); LANES]); SIDE]; SIDE];
        for (j, column) in columns.iter_mut().enumerate() {
            for (i, sample) in column.iter_mut().enumerate() {
                *sample = Lanes::load(&samples[i * steps[0] + j * steps[1] + channel..]);
            }
            *column = data_points(*column);
        }
        for i in 0..SIDE {
            let [a, b, c, d, e, f] = &columns;
            let row = data_points([a[i], b[i], c[i], d[i], e[i], f[i]]);
            for (j, point) in row.iter().enumerate() {
                point.store(&mut points[(i * SIDE + j) * point_step + channel..]);
            }
        }
    }
}

/// Transforms [`LANES`] channels of one tile's products back to the sums of its pixels.
#[inline(always)]
fn transform_products(products: &[i32], point_step: usize, sums: &mut [i32], pitch: usize) {
    let zero = Lanes([Wrapping(0); LANES]);
    let mut columns = [[zero; TILE]; SIDE];
    for (j, column) in columns.iter_mut().enumerate() {
        let mut points = [zero; SIDE];
        for (i, point) in points.iter_mut().enumerate() {
            *point = Lanes::load(&products[(i * SIDE + j) * point_step..]);
        }
        *column = outputs(points);
    }
    for i in 0..TILE {
        let [a, b, c, d, e, f] = &columns;
        for (j, scaled) in outputs([a[i], b[i], c[i], d[i], e[i], f[i]]).iter().enumerate() {
            let mut sum = *scaled * INVERSE_OF_9;
            sum.0.iter_mut().for_each(|lane| *lane >>= 6);
            sum.store(&mut sums[(i * TILE + j) * pitch..]);
        }
    }
}
