//! What the QR iterations for eigenvalues and for singular values share. Each rotates a matrix of two
//! diagonals until only the main one is left.

use std::ops::Range;

use overdub_core::Result;
use overdub_kernels::vectors::{Rotation, rotate_rows};
use overdub_kernels::{Buffer, threads};

use super::{flaw, largest_magnitude, zeros};

/// In a [normalised](super::normalize) matrix, anything this small is zero for every purpose.
pub(super) const NEGLIGIBLE: f64 = f64::EPSILON * f64::EPSILON;

/// LAPACK's limit on the sweeps for each value. About two are usual.
const MAX_SWEEPS: usize = 30;

/// Calls `sweep` on the last block that has no negligible element beside its diagonal, until there is no
/// such block. It gets the block's two diagonals and its first row.
pub(super) fn diagonalize(
    diagonal: &mut [f64],
    beside: &mut [f64],
    mut sweep: impl FnMut(&mut [f64], &mut [f64], usize),
) -> Result<()> {
    let (mut end, mut sweeps) = (diagonal.len(), 0);
    while end > 1 {
        let is_negligible = |&row: &usize| {
            let neighbours = diagonal[row - 1].abs() + diagonal[row].abs();
            beside[row - 1].abs() <= NEGLIGIBLE.max(f64::EPSILON * neighbours)
        };
        let start = (1..end).rev().find(is_negligible).unwrap_or(0);
        if start > 0 {
            beside[start - 1] = 0.0;
        }
        if start == end - 1 {
            end = start;
            continue;
        }
        sweeps += 1;
        if sweeps > MAX_SWEEPS * diagonal.len() {
            return Err(flaw("didn't converge"));
        }
        sweep(&mut diagonal[start..end], &mut beside[start..end - 1], start);
    }
    Ok(())
}

/// Returns Wilkinson's shift: the eigenvalue of `[first, beside; beside, last]` that is nearer `last`.
pub(super) fn shift(first: f64, beside: f64, last: f64) -> f64 {
    let half_gap = (first - last) / 2.0;
    last - beside * beside / (half_gap + half_gap.hypot(beside).copysign(half_gap))
}

/// Returns the cosine and sine of the rotation that takes `(x, y)` to `(length, 0)`, and that length.
pub(super) fn givens(x: f64, y: f64) -> (f64, f64, f64) {
    let length = x.hypot(y);
    if length < f64::MIN_POSITIVE { (1.0, 0.0, x) } else { (x / length, y / length, length) }
}

/// Returns the positions that sort `keys` into ascending order.
pub(super) fn ascending_order(keys: &[f64]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..keys.len());
    order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
    order
}

/// Returns the sign of a vector's first large element. Dividing by it gives nearby matrices nearby vectors,
/// however many sweeps each took.
pub(super) fn leading_sign(vector: &[f64]) -> f64 {
    let large = 0.9 * largest_magnitude(vector);
    vector.iter().find(|value| value.abs() >= large).map_or(1.0, |value| value.signum())
}

/// An orthogonal matrix that starts as the identity, and whose rows are rotated.
///
/// The rotations are saved up. Each thread then applies them all to a panel of columns that stays in
/// its cache.
pub(super) struct Basis {
    /// `[panel][row][column of the panel]`. Only the last panel may be narrower than `PANEL`.
    panels: Buffer<f64>,
    size: usize,
    pending: Vec<Rotation>,
}

impl Basis {
    /// A panel of a thousand rows then takes half a megabyte.
    const PANEL: usize = 64;
    const MAX_PENDING: usize = 1 << 14;

    /// Returns the identity. One of size 0 ignores rotations, and serves when no vectors are wanted.
    pub(super) fn identity(size: usize) -> Result<Self> {
        let mut basis = Self { panels: zeros(size * size)?, size, pending: Vec::new() };
        for row in 0..size {
            let run = basis.run(row, row - row % Self::PANEL);
            basis.panels[run][row % Self::PANEL] = 1.0;
        }
        Ok(basis)
    }

    /// Returns where one row lies within the panel that starts at `column`.
    fn run(&self, row: usize, column: usize) -> Range<usize> {
        let width = Self::PANEL.min(self.size - column);
        let start = column * self.size + row * width;
        start..start + width
    }

    pub(super) fn rotate(&mut self, rows: [usize; 2], cos: f64, sin: f64) {
        if self.size > 0 {
            self.pending.push(Rotation { rows, cos, sin });
        }
        if self.pending.len() == Self::MAX_PENDING {
            self.flush();
        }
    }

    fn flush(&mut self) {
        threads::for_each(self.panels.chunks_mut(Self::PANEL * self.size.max(1)), |panel| {
            rotate_rows(panel, panel.len() / self.size, &self.pending);
        });
        self.pending.clear();
    }

    /// Writes the rows in the given order, each padded with zeros to `len` elements.
    pub(super) fn write(mut self, order: &[usize], out: &mut [f64], len: usize) {
        self.flush();
        for (&row, to) in order.iter().zip(out.chunks_mut(len)) {
            let (to, padding) = to.split_at_mut(self.size);
            for (panel, to) in to.chunks_mut(Self::PANEL).enumerate() {
                to.copy_from_slice(&self.panels[self.run(row, panel * Self::PANEL)]);
            }
            padding.fill(0.0);
        }
    }
}
