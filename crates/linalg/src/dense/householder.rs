//! Householder reflectors, and the QR factorisation that is made of them.

use std::ops::Range;

use overdub_core::Result;
use overdub_kernels::Buffer;
use overdub_kernels::vectors::{add_scaled, dot};

use super::{Block, FEW_ROWS, divide, normalize, product, subtract_product, zeros};

/// The reflectors that one pair of matrix products applies. The work between those products grows with
/// its square.
const BLOCK: usize = 48;

/// In a [normalised](normalize) matrix, a sum of squares below this is negligible, and may have lost
/// digits to underflow.
const NEGLIGIBLE_SQUARES: f64 = 1e-280;

/// An orthogonal matrix `Q = H₀ H₁ …`, in which each reflector is `I - scale × v vᵀ`. Its signs are
/// LAPACK's.
pub(super) struct Reflectors {
    /// A row of `len` elements for each `v`. Row `i` has `first + i` zeros, and then a 1.
    vectors: Buffer<f64>,
    scales: Vec<f64>,
    len: usize,
    first: usize,
}

impl Reflectors {
    /// Makes room for `count` reflectors of vectors with `len` elements, which all leave the `first`
    /// elements alone.
    pub(super) fn new(count: usize, len: usize, first: usize) -> Result<Self> {
        Ok(Self { vectors: zeros(count * len)?, scales: Vec::with_capacity(count), len, first })
    }

    /// Adds the reflector that zeroes `x` after the next position, and returns what it leaves there.
    pub(super) fn push(&mut self, x: &[f64]) -> f64 {
        let index = self.scales.len();
        let start = self.first + index;
        let (head, tail) = (x[start], &x[start + 1..]);
        let v = &mut self.vectors[index * self.len..][start..self.len];
        v[0] = 1.0;
        let squares = dot(tail, tail);
        if squares < NEGLIGIBLE_SQUARES {
            self.scales.push(0.0);
            return head;
        }
        let image = -(head * head + squares).sqrt().copysign(head);
        v[1..].copy_from_slice(tail);
        divide(&mut v[1..], head - image);
        self.scales.push((image - head) / image);
        image
    }

    /// Returns one reflector's scale, and its `v` without the leading zeros.
    pub(super) fn get(&self, index: usize) -> (f64, &[f64]) {
        (self.scales[index], &self.vectors[index * self.len..][self.first + index..self.len])
    }

    /// Applies some of the reflectors to each row, in the order in which they were added.
    pub(super) fn reflect(&self, indices: Range<usize>, rows: &mut [f64]) -> Result<()> {
        let mut starts = indices.clone().step_by(BLOCK);
        starts.try_for_each(|start| self.apply(start..indices.end.min(start + BLOCK), false, rows))
    }

    /// Replaces each row `x` with `Q x`.
    pub(super) fn multiply(&self, rows: &mut [f64]) -> Result<()> {
        let count = self.scales.len();
        let mut starts = (0..count).step_by(BLOCK).rev();
        starts.try_for_each(|start| self.apply(start..count.min(start + BLOCK), true, rows))
    }

    fn apply(&self, block: Range<usize>, is_reversed: bool, rows: &mut [f64]) -> Result<()> {
        let (count, height) = (block.len(), rows.len() / self.len);
        let order = (0..count).map(|step| if is_reversed { count - 1 - step } else { step });
        if count.min(height) < FEW_ROWS {
            for row in rows.chunks_mut(self.len) {
                for (scale, v) in order.clone().map(|index| self.get(block.start + index)) {
                    let tail = &mut row[self.len - v.len()..];
                    add_scaled(tail, -scale * dot(tail, v), v);
                }
            }
            return Ok(());
        }

        // Each row loses a weighted sum of the vectors. A vector's weight is its product with the row
        // as the earlier reflectors have left it, which follows from the vectors' own products.
        let start = self.first + block.start;
        let depth = self.len - start;
        let vectors = Block::by_rows(&self.vectors, self.len).starting_at(block.start, start);
        let overlaps = product(vectors, vectors.transposed(), [count, depth, count])?;
        let tails = Block::by_rows(&rows[start..], self.len);
        let mut weights = product(vectors, tails.transposed(), [count, depth, height])?;
        let mut weights_by_vector = Vec::from_iter(weights.chunks_mut(height));
        for (step, index) in order.clone().enumerate() {
            let current = std::mem::take(&mut weights_by_vector[index]);
            for earlier in order.clone().take(step) {
                add_scaled(current, -overlaps[index * count + earlier], weights_by_vector[earlier]);
            }
            current.iter_mut().for_each(|weight| *weight *= self.scales[block.start + index]);
            weights_by_vector[index] = current;
        }
        let factors = [Block::by_rows(&weights, height).transposed(), vectors];
        subtract_product(rows, [self.len, start], factors, count)
    }
}

/// Writes the reduced `Q` and `R` of a matrix whose columns have `height` elements, and which is
/// overwritten. All three are stored by columns.
pub(crate) fn qr(columns: &mut [f64], height: usize, q: &mut [f64], r: &mut [f64]) -> Result<()> {
    let scale = normalize(columns)?;
    let reflectors = triangularize(columns, height, r)?;
    r.iter_mut().for_each(|value| *value *= scale);
    q.fill(0.0);
    q.iter_mut().step_by(height + 1).for_each(|value| *value = 1.0);
    reflectors.multiply(q)
}

/// Like [`qr`], but takes a normalised matrix, and returns `Q` as its reflectors.
pub(super) fn triangularize(
    columns: &mut [f64],
    height: usize,
    r: &mut [f64],
) -> Result<Reflectors> {
    let size = height.min(columns.len() / height);
    let mut reflectors = Reflectors::new(size, height, 0)?;
    let (leading, rest) = columns.split_at_mut(size * height);
    triangularize_band(leading, &mut reflectors)?;
    reflectors.reflect(0..size, rest)?;
    for (to, column) in r.chunks_mut(size).zip(columns.chunks(height)) {
        to.copy_from_slice(&column[..size]);
    }
    Ok(reflectors)
}

/// Adds a reflector for each column of `band`, to which the earlier reflectors have been applied.
fn triangularize_band(band: &mut [f64], reflectors: &mut Reflectors) -> Result<()> {
    let (first, height) = (reflectors.scales.len(), reflectors.len);
    if band.len() == height {
        band[first] = reflectors.push(band);
        band[first + 1..].fill(0.0);
        return Ok(());
    }
    let width = BLOCK.min(band.len() / height / 2);
    let (left, right) = band.split_at_mut(width * height);
    triangularize_band(left, reflectors)?;
    reflectors.reflect(first..first + width, right)?;
    triangularize_band(right, reflectors)
}
