//! Telling filters that were written by hand from those that were learned.
//!
//! Box filters, Sobel's and the like are *stencils*. They count neighbours, dilate masks and take
//! differences, so their results get compared with zero or with whole numbers. A direct algorithm
//! gives those exactly, where Winograd's and the FFT leave rounding errors all over a tile.

use crate::Float;

/// The most distinct magnitudes that one output channel of a stencil may have. That admits any
/// constant times the integers up to 31, and a 13×13 Gaussian. A learned layer with so few weights
/// per channel passes too, but it is too small to gain from a transform.
const MAX_MAGNITUDES: usize = 32;

/// Whether the weights, with the output channels last, are whole numbers or have few magnitudes.
///
/// Each channel has its own magnitudes, since folding a batch norm scales each differently. Learned
/// weights are ruled out after the first few dozen are read. All-zero weights, with which some
/// layers start, don't count as a stencil, because every algorithm is exact for them.
pub(super) fn is_stencil<T: Float>(weights: &[T], out_channels: usize) -> bool {
    let is_whole = |weight: &T| f64::from(weight.to_f64() as i32) == weight.to_f64();
    if weights.iter().all(is_whole) {
        return weights.iter().any(|&weight| weight != T::ZERO);
    }
    (0..out_channels)
        .all(|channel| has_few_magnitudes(weights[channel..].iter().step_by(out_channels).copied()))
}

fn has_few_magnitudes<T: Float>(weights: impl Iterator<Item = T>) -> bool {
    let (mut seen, mut count) = ([T::ZERO; MAX_MAGNITUDES], 0);
    for magnitude in weights.map(T::magnitude) {
        if !seen[..count].contains(&magnitude) {
            let Some(free) = seen.get_mut(count) else { return false };
            (*free, count) = (magnitude, count + 1);
        }
    }
    true
}
