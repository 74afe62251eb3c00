//! The depthwise filter, on lines whose padding has been written out.
//!
//! A strip of pixels is summed in registers. Their windows overlap, so each source pixel is loaded
//! once for all the taps that meet it.
#![expect(unsafe_code, reason = "bounds are checked once for each line, not for each load")]

use std::ops::Range;

use crate::simd::{Simd, Token, Vector, with_simd};
use crate::window::Axis;

/// The pixels of a strip. With their taps and one source pixel they fit 16 registers, and most
/// networks' images are a multiple of it wide.
const STRIP: usize = 7;

pub(super) fn has_kernel(width: Axis) -> bool {
    matches!([width.size, width.stride, width.dilation], [3 | 5, 1, _] | [3 | 5, 2, 1] | [7, 1, 1])
}

/// The channels that are filtered together, which is the distance between pixels in the source and in
/// the output. They are whole panels.
pub(super) fn chunk() -> usize {
    fn of<S: Simd<f32>>(_: S) -> usize {
        chunk_of::<S>()
    }
    with_simd!(simd => of(simd))
}

const fn chunk_of<S: Simd<f32>>() -> usize {
    if S::LANES > 8 { 64 } else { 32 }
}

/// The pixels that a source line needs: its padding, and whatever the last strips read past that.
pub(super) fn padded_width(width: Axis) -> usize {
    let read = width.span(&(0..width.output.next_multiple_of(STRIP * width.dilation))).len();
    read.max(width.before + width.input)
}

/// What one line of the output reads.
#[derive(Clone)]
pub(super) struct Line {
    /// Where the first line that a tap meets starts in the source.
    pub(super) start: usize,
    /// The kernel's rows that don't fall on padding.
    pub(super) rows: Range<usize>,
}

/// Some lines of the output, for up to one panel of channels.
#[derive(Clone, Copy)]
pub(super) struct Band<'a> {
    pub(super) width: Axis,
    pub(super) lines: &'a [Line],
    pub(super) source: &'a [f32],
    /// The distance in the source from one tap's line to the next one's.
    pub(super) line_step: usize,
    /// The weights, as `[row][tap][channel]` with taps `weight_step` apart.
    pub(super) weights: &'a [f32],
    pub(super) weight_step: usize,
    pub(super) channels: usize,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) bounds: Option<[f32; 2]>,
}

impl Band<'_> {
    /// Writes whole vectors, so `out` must have room past the last channel.
    pub(super) fn filter(&self, out: &mut [f32]) {
        with_simd!(simd => match [self.width.size, self.width.stride, self.width.dilation] {
            [3, 1, 1] => self.strips::<_, 3, 1, false>(simd, out),
            [3, 2, 1] => self.strips::<_, 3, 2, false>(simd, out),
            [5, 1, 1] => self.strips::<_, 5, 1, false>(simd, out),
            [5, 2, 1] => self.strips::<_, 5, 2, false>(simd, out),
            [7, 1, 1] => self.strips::<_, 7, 1, false>(simd, out),
            [3, 1, _] => self.strips::<_, 3, 1, true>(simd, out),
            [5, 1, _] => self.strips::<_, 5, 1, true>(simd, out),
            other => unreachable!("no kernel has the size, stride and dilation {other:?}"),
        });
    }

    fn strips<S: Simd<f32>, const TAPS: usize, const STRIDE: usize, const IS_DILATED: bool>(
        &self,
        simd: S,
        out: &mut [f32],
    ) {
        let pixel_step = chunk_of::<S>();
        let lanes = self.channels.next_multiple_of(S::LANES);
        let reach = (padded_width(self.width) - 1) * pixel_step + lanes;
        for Line { start, rows } in self.lines.iter().filter(|line| !line.rows.is_empty()) {
            assert!(start + (rows.len() - 1) * self.line_step + reach <= self.source.len());
            assert!(
                lanes <= self.weight_step
                    && rows.end * TAPS * self.weight_step <= self.weights.len()
            );
        }
        assert!((self.lines.len() * self.width.output - 1) * pixel_step + lanes <= out.len());

        simd.enter_apart(
            #[inline(always)]
            || {
                let Self { width, source, line_step, weights, weight_step, bounds, .. } = *self;
                // With a dilation, a strip takes the pixels that far apart, whose windows overlap.
                let pixel_step = chunk_of::<S>();
                let step = if IS_DILATED { width.dilation * pixel_step } else { pixel_step };
                let end = width.output * pixel_step;
                let mut out = out.as_mut_ptr();
                for Line { start, rows } in self.lines.iter().cloned() {
                    for channel in (0..lanes).step_by(S::LANES) {
                        let bias = self.bias.map(|bias| &bias[channel..self.channels]);
                        let bias = simd.load_some(bias.unwrap_or_default());
                        let (mut phase, mut first) = (0, 0);
                        while phase < step.min(end) {
                            let mut line =
                                source.as_ptr().wrapping_add(start + first * STRIDE + channel);
                            let mut weight = weights
                                .as_ptr()
                                .wrapping_add(rows.start * TAPS * weight_step + channel);
                            let mut sums = [bias; STRIP];
                            for _ in rows.clone() {
                                let mut taps = [simd.zero(); TAPS];
                                for tap in &mut taps {
                                    // SAFETY: the second assertion covers the last row's last tap.
                                    *tap = unsafe { simd.read(weight) };
                                    weight = weight.wrapping_add(weight_step);
                                }
                                // SAFETY: the first assertion covers the last strip of the last line.
                                unsafe {
                                    add_row::<S, TAPS, STRIDE>(simd, line, step, taps, &mut sums)
                                };
                                line = line.wrapping_add(line_step);
                            }
                            if let Some(bounds) = bounds {
                                for sum in &mut sums {
                                    *sum = simd.clamp(*sum, bounds);
                                }
                            }
                            for sum in &sums {
                                if first < end {
                                    // SAFETY: the third assertion covers the last pixel.
                                    unsafe { simd.write(*sum, out.add(first + channel)) };
                                }
                                first += step;
                            }
                            if first >= end {
                                phase += pixel_step;
                                first = phase;
                            }
                        }
                    }
                    out = out.wrapping_add(end);
                }
            },
        );
    }
}

/// Adds the products of one row of taps.
///
/// # Safety
///
/// A vector must be readable at each of the pixels that the strip's windows cover, `step` apart.
#[inline(always)]
unsafe fn add_row<S: Simd<f32>, const TAPS: usize, const STRIDE: usize>(
    simd: S,
    mut pixel: *const f32,
    step: usize,
    taps: [S::Vector; TAPS],
    sums: &mut [S::Vector; STRIP],
) {
    // Indexing `sums` with anything but a constant would move it from registers to the stack.
    macro_rules! add {
        ($($position:literal)*) => {$(
            if const { $position < (STRIP - 1) * STRIDE + TAPS } {
                // SAFETY: the caller guarantees the bounds.
                let values = unsafe { simd.read(pixel) };
                for (index, tap) in taps.into_iter().enumerate() {
                    let start = usize::wrapping_sub($position, index);
                    if start.is_multiple_of(STRIDE) && let Some(sum) = sums.get_mut(start / STRIDE) {
                        *sum = simd.token().pin(values.mul_add(tap, *sum));
                    }
                }
                pixel = pixel.wrapping_add(step);
            }
        )*};
    }
    add!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
    _ = pixel;
}
