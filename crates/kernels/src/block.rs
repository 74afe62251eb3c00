//! Cutting a batch of images into blocks of pixels that are contiguous in memory.

use std::ops::Range;

use crate::threads::split;

/// The sizes of a batch of images: batch, depth, height and width.
pub(crate) type Extent = [usize; 4];

/// A box of pixels: a range along each axis of an [`Extent`].
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub(crate) ranges: [Range<usize>; 4],
    /// The same pixels, by their position in memory.
    pub(crate) pixels: Range<usize>,
}

impl Block {
    /// Returns the image, depth and height indices of each line of pixels, in memory order.
    pub(crate) fn lines(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [images, planes, lines, _] = self.ranges.clone();
        let planes = images.flat_map(move |n| planes.clone().map(move |d| (n, d)));
        planes.flat_map(move |(n, d)| lines.clone().map(move |h| [n, d, h]))
    }
}

/// Pairs each block with its part of `data`, in which a pixel has `channels` elements.
pub(crate) fn with_data<T>(
    blocks: Vec<Block>,
    channels: usize,
    mut data: &mut [T],
) -> impl ExactSizeIterator<Item = (Block, &mut [T])> {
    blocks.into_iter().map(move |block| {
        let (part, rest) = std::mem::take(&mut data).split_at_mut(block.pixels.len() * channels);
        data = rest;
        (block, part)
    })
}

/// Covers a non-empty extent, in memory order, with blocks of at most `pixels` pixels.
///
/// A block is several images, several planes of one image, several lines of one plane, or part of
/// one line: the first of these that fits.
pub(crate) fn blocks(extent: Extent, pixels: usize) -> Vec<Block> {
    even_blocks(extent, pixels, 1)
}

/// Like [`blocks`], but with up to a third more of them if the threads then get the same number each.
pub(crate) fn even_blocks(extent: Extent, pixels: usize, threads: usize) -> Vec<Block> {
    let inner = |axis: usize| extent[axis + 1..].iter().product::<usize>();
    let axis = (0..3).find(|&axis| inner(axis) <= pixels).unwrap_or(3);
    let fewest = extent[axis].div_ceil((pixels / inner(axis)).max(1));
    let outers: usize = extent[..axis].iter().product();
    let is_even = |parts: &usize| (outers * parts).is_multiple_of(threads);
    let parts = (fewest..=extent[axis].min(fewest + fewest / 3)).find(is_even).unwrap_or(fewest);
    let mut blocks = Vec::new();
    for outer in 0..outers {
        for range in split(extent[axis], 1, parts) {
            let mut ranges = extent.map(|len| 0..len);
            let mut rest = outer;
            for a in (0..axis).rev() {
                ranges[a] = rest % extent[a]..rest % extent[a] + 1;
                rest /= extent[a];
            }
            let first = (outer * extent[axis] + range.start) * inner(axis);
            let pixels = first..first + range.len() * inner(axis);
            ranges[axis] = range;
            blocks.push(Block { ranges, pixels });
        }
    }
    blocks
}

/// Returns the stride of each axis, in elements, when pixels start `pixel` elements apart.
pub(crate) fn pitches([_, depth, height, width]: Extent, pixel: usize) -> [usize; 4] {
    [depth * height * width * pixel, height * width * pixel, width * pixel, pixel]
}

/// Fills `table` with `first + Σ index[a] * steps[a]` for every index below `counts`, the last axis
/// running fastest.
pub(crate) fn lattice(
    table: &mut Vec<usize>,
    first: usize,
    counts: [usize; 4],
    steps: [usize; 4],
) -> &[usize] {
    table.clear();
    for a in 0..counts[0] {
        for b in 0..counts[1] {
            for c in 0..counts[2] {
                // Vectors of `usize`s add far faster than they multiply.
                let mut next = first + a * steps[0] + b * steps[1] + c * steps[2];
                table.extend((0..counts[3]).map(|_| {
                    let after = next.wrapping_add(steps[3]);
                    std::mem::replace(&mut next, after)
                }));
            }
        }
    }
    table
}
