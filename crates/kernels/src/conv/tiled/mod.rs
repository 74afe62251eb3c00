//! Winograd and FFT convolution, which differ only in their one-dimensional transforms.
//!
//! The output is cut into tiles over height and width. Each tile's input, and each kernel, is
//! transformed to a grid of *points*, at which convolving is multiplying. So the sum over channels
//! is one matrix product for each point, and transforming the products back gives the tile. Taps
//! along the depth of a 3-D kernel are further terms of those sums.
//!
//! A transform mixes a whole tile, so it would spread a NaN too far and turn an infinity into a
//! NaN. Each pass reports whether its results are finite. If not, its caller reruns it with a
//! direct algorithm.

mod convolve;
mod fourier;
mod kernels;
mod sweep;
mod transform;
mod weight_gradient;
mod winograd;

use std::ops::Range;

pub(super) use convolve::convolve;
use sweep::Map;
pub(super) use transform::Scheme;
use transform::{Source, Target, Transformer};
pub(super) use weight_gradient::weight_gradient;

use super::patch::Images;
use super::{Pass, Problem};
use crate::block::{Extent, pitches};
use crate::gemm::{Output, stretch};
use crate::simd::staggered;
use crate::{Float, Result};

/// How a pass is cut into tiles. The input gradient is itself a convolution, and is tiled as one.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The transforms along the height and along the width.
    pub(super) schemes: [Scheme; 2],
    /// The taps along the depth, the height and the width.
    taps: [usize; 3],
    /// Where the window of the first pixel starts.
    origin: [isize; 3],
    /// The pixels that the tiles cover.
    extent: Extent,
    /// The height and width of a tile.
    size: [usize; 2],
    /// The number of tiles along each axis.
    counts: Extent,
}

impl Tiling {
    /// Returns `None` if the convolution has a stride or a dilation, if its kernel doesn't fit the
    /// tile or is 1×1, or if its padding is as wide as the kernel.
    pub(super) fn new(problem: &Problem, pass: Pass, scheme: Scheme) -> Option<Self> {
        let taps @ [_, height, width] = problem.axes.map(|axis| axis.size);
        let is_dense = problem.axes.iter().all(|axis| axis.stride == 1 && axis.dilation == 1);
        // A window of nothing but padding would get its neighbours' rounding errors instead of a
        // zero.
        let sees_input = problem.axes.iter().all(|axis| axis.before.max(axis.after) < axis.size);
        if !is_dense || !sees_input || !(2..scheme.samples()).contains(&height.max(width)) {
            return None;
        }
        let schemes = [height, width].map(|taps| if taps == 1 { Scheme::Plain } else { scheme });
        let size = [0, 1].map(|a| schemes[a].samples() + 1 - taps[a + 1]);
        let before = problem.axes.map(|axis| axis.before as isize);
        let (extent, origin) = match pass {
            Pass::InputGradient => {
                (problem.input_extent(), [0, 1, 2].map(|a| before[a] + 1 - taps[a] as isize))
            }
            _ => (problem.output_extent(), before.map(|before| -before)),
        };
        let counts =
            [extent[0], extent[1], extent[2].div_ceil(size[0]), extent[3].div_ceil(size[1])];
        Some(Self { schemes, taps, origin, extent, size, counts })
    }

    pub(super) fn tiles(&self) -> usize {
        self.counts.iter().product()
    }

    pub(super) fn points(&self) -> usize {
        self.schemes[0].points() * self.schemes[1].points()
    }

    /// The image, depth, row and column of a tile's first pixel.
    fn corner(&self, tile: usize) -> [usize; 4] {
        let [_, planes, rows, columns] = self.counts;
        let (row, plane) = (tile / columns, tile / columns / rows);
        [plane / planes, plane % planes, row % rows * self.size[0], tile % columns * self.size[1]]
    }

    /// Returns the flat index of a tile's first pixel. One past the last tile gives the pixel
    /// count.
    fn first_pixel(&self, tile: usize) -> usize {
        self.corner(tile).iter().zip(pitches(self.extent, 1)).map(|(at, pitch)| at * pitch).sum()
    }

    /// Returns how many consecutive tiles share lines of pixels, and so must go to one task.
    fn row(&self) -> usize {
        if self.size[0] == 1 { 1 } else { self.counts[3] }
    }

    fn whole_rows(&self, tiles: &Range<usize>) -> Range<usize> {
        tiles.start - tiles.start % self.row()..tiles.end.next_multiple_of(self.row())
    }

    /// Returns the approximate address range that these tiles read, for prefetching.
    fn pixels_read<T>(&self, images: Images<'_, T>, tiles: &Range<usize>) -> Range<*const T> {
        let (from, rows) = (pitches(images.extent, images.channels), self.whole_rows(tiles));
        let at =
            |tile| self.corner(tile).iter().zip(from).map(|(at, pitch)| at * pitch).sum::<usize>();
        let end = at(rows.end) + if self.size[0] > 1 { from[2] } else { 0 };
        stretch(
            images.data,
            at(rows.start),
            if tiles.is_empty() { 0 } else { end.saturating_sub(at(rows.start)) },
        )
    }

    /// The height and width of the part of a tile that is inside the images.
    fn inside(&self, tile: usize) -> [usize; 2] {
        let corner = self.corner(tile);
        [0, 1].map(|a| self.size[a].min(self.extent[a + 2] - corner[a + 2]))
    }

    fn maps(&self, map: impl Fn(usize) -> Map) -> [(Scheme, Map); 2] {
        [0, 1].map(|a| (self.schemes[a], map(a)))
    }

    /// Views `output` as a transform's target: a grid of points, each of which is one row of
    /// `output`.
    fn to_points<'a, T>(self, output: Output<'a, T>) -> Target<'a, T> {
        let size = self.schemes.map(Scheme::points);
        Target { output, size, row_step: size[1] }
    }

    /// Views `data` as a transform's source: a grid of points that start `step` elements apart.
    fn points_at<'a, T>(&self, data: &'a [T], step: usize) -> Source<'a, T> {
        let size = self.schemes.map(Scheme::points);
        Source { data, present: size.map(|len| 0..len), steps: [size[1] * step, step] }
    }

    /// Transforms the input pixels of these tiles. Each row of `points` is
    /// `[tile][depth tap][channel]`, with tiles `pitch` apart.
    fn transform_data<T: Float>(
        &self,
        images: Images<'_, T>,
        (tiles, channels): (Range<usize>, Range<usize>),
        (mut points, pitch): (Output<'_, T>, usize),
        transformer: &mut Transformer<T>,
    ) -> Result<()> {
        let from = pitches(images.extent, images.channels);
        for (row, tile) in tiles.enumerate() {
            let corner = self.corner(tile);
            // Gives the image position of the first sample inside the image, and the range of such
            // samples.
            let clip = |axis: usize, samples: usize| {
                let start = corner[axis] as isize + self.origin[axis - 1];
                let position = |at: isize| (at - start).clamp(0, samples as isize) as usize;
                (start.max(0) as usize, position(0)..position(images.extent[axis] as isize))
            };
            let (plane, planes) = clip(1, self.taps[0]);
            let [(y, rows), (x, columns)] = [0, 1].map(|a| clip(a + 2, self.schemes[a].samples()));
            for tap in 0..self.taps[0] {
                let mut source =
                    Source { data: &[][..], present: [0..0, 0..0], steps: [from[2], from[3]] };
                if planes.contains(&tap) && !rows.is_empty() && !columns.is_empty() {
                    let image = corner[0] * from[0] + (plane + tap - planes.start) * from[1];
                    source.data =
                        &images.data[image + y * from[2] + x * from[3] + channels.start..];
                    source.present = [rows.clone(), columns.clone()];
                }
                let first = row * pitch + tap * channels.len();
                let target = points.part(0..self.points(), first..first + channels.len());
                transformer.apply(self.maps(|_| Map::Data), source, self.to_points(target))?;
            }
        }
        Ok(())
    }
}

/// Transformed data or weights, in which consecutive points start `step` elements apart.
#[derive(Clone, Copy)]
struct Points<'a, T> {
    data: &'a [T],
    step: usize,
}

impl<'a, T> Points<'a, T> {
    fn at(&self, point: usize) -> &'a [T] {
        &self.data[point * self.step..]
    }

    /// Returns the addresses of part of a point, for prefetching. They are empty past the last
    /// point.
    fn stretch(&self, point: usize, part: Range<usize>) -> Range<*const T> {
        stretch(self.data, point * self.step + part.start, part.len())
    }
}
