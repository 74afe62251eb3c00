//! Matrix products whose right operand is narrow.

use std::ops::Range;

use super::Narrow;
use super::dot::Outputs;
use crate::error::{check_len, ensure};
use crate::gemm::{Matrix, Output, Packing, Panels, Precision, Right, Runs, multiply_pairs};
use crate::threads::{self, GRAIN, split};
use crate::{Buffer, Epilogue, Error, Result};

/// Up to this many rows, widening the weights again for each beats packing them.
const FEW_ROWS: usize = 4;
/// Reading a weight takes about as long as this many multiply-adds.
const READ: usize = 8;

/// A matrix of narrow weights, whose rows or columns are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct NarrowMatrix<'a> {
    weights: Narrow<'a>,
    start: usize,
    size: [usize; 2],
    strides: [usize; 2],
}

impl<'a> NarrowMatrix<'a> {
    /// A view whose element `(i, j)` is weight `start + i * strides[0] + j * strides[1]`. It is an
    /// error if it is empty, if it reaches past the weights, or if neither stride is 1.
    pub fn new(
        weights: Narrow<'a>,
        start: usize,
        size: [usize; 2],
        strides: [usize; 2],
    ) -> Result<Self> {
        let reach = |axis: usize| size[axis].saturating_sub(1).saturating_mul(strides[axis]);
        let fits = start.saturating_add(reach(0)).saturating_add(reach(1)) < weights.len;
        ensure!(
            fits && !size.contains(&0) && strides.contains(&1),
            "a narrow matrix can't have the size {size:?} and the strides {strides:?}"
        );
        Ok(Self { weights, start, size, strides })
    }

    /// Writes the rows with these indices. The rows must be contiguous.
    pub fn gather(&self, indices: &[i64], out: &mut [f32]) -> Result<()> {
        let [len, width] = self.size;
        ensure!(self.strides[1] == 1, "the rows aren't contiguous");
        check_len("the output", out.len(), &[indices.len(), width])?;
        if let Some(&index) = indices.iter().find(|&&index| index as u64 >= len as u64) {
            return Err(Error::Index { index, len });
        }
        let rows = GRAIN.div_ceil(width);
        threads::for_each(
            indices.chunks(rows).zip(out.chunks_mut(rows * width)),
            |(indices, out)| {
                for (&index, out) in indices.iter().zip(out.chunks_mut(width)) {
                    self.weights.widen_runs(self.position(index as usize, 0), 0, width, out);
                }
            },
        );
        Ok(())
    }

    fn position(&self, term: usize, column: usize) -> usize {
        self.start + term * self.strides[0] + column * self.strides[1]
    }
}

impl Right<f32> for NarrowMatrix<'_> {
    fn columns(&self) -> usize {
        self.size[1]
    }

    fn panels<'s>(
        &'s self,
        [depth, columns]: [Range<usize>; 2],
        precision: Precision,
        _: bool,
        [packed, wide]: &'s mut [Buffer<f32>; 2],
    ) -> Result<Panels<'s, f32>> {
        let packing = Packing::new::<f32>(depth.len(), columns.len()).at(precision);
        let packed = packed.resized(packing.len())?;
        for (panel, local) in packed.chunks_mut(packing.panel_len()).zip(packing.panels()) {
            let start = self.position(depth.start, columns.start + local.start);
            let wide = wide.resized(depth.len() * local.len())?;
            let strides = if self.strides[0] == 1 {
                self.weights.widen_runs(start, self.strides[1], depth.len(), wide);
                [1, depth.len()]
            } else {
                self.weights.widen_runs(start, self.strides[0], local.len(), wide);
                [local.len(), 1]
            };
            packing.write_panel(Matrix::new(wide, [depth.len(), local.len()], strides)?, panel);
        }
        Ok(packing.view(packed))
    }

    fn runs(&self, block: [Range<usize>; 2]) -> Runs {
        let (start, along) =
            (self.position(block[0].start, block[1].start), usize::from(self.strides[0] != 1));
        let (first, step) =
            (self.weights.stretch(start, block[along].len()), self.strides[1 - along]);
        Runs::new(first, self.weights.bytes_of(step), block[1 - along].len())
    }
}

/// Writes the row-major product and applies the epilogue.
pub fn matmul(
    a: Matrix<'_, f32>,
    b: NarrowMatrix<'_>,
    precision: Precision,
    epilogue: Epilogue<'_, f32>,
    out: &mut [f32],
) -> Result<()> {
    let [depth, width] = b.size;
    ensure!(a.columns == depth, "the inner sizes {} and {depth} differ", a.columns);
    check_len("the output", out.len(), &[a.rows, width])?;
    epilogue.check(width, out.len())?;
    if out.is_empty() {
        return Ok(());
    }
    let c = Output::with_epilogue(out, width, &epilogue);
    let by_outputs = Some(b).filter(|b| a.rows <= FEW_ROWS && b.strides[0] == 1);
    let Some(outputs) =
        by_outputs.and_then(|b| Outputs::new(b.weights, b.start, b.strides[1], depth))
    else {
        let precision = precision.for_rows(a.rows).for_product::<f32>(depth, width);
        return multiply_pairs(&[(a, &b)], precision, c);
    };

    let mut copy = Buffer::default();
    let a = if a.strides[1] == 1 {
        a.without_subnormals(&mut copy)
    } else {
        a.flushed_copy(&mut copy)
    }?;
    // Later rows find the weights in the first-level cache.
    let run =
        if a.rows == 1 { width } else { (16 << 10) / b.weights.bytes_of(depth).max(1) }.max(16);
    let pieces = c
        .grid(split(a.rows, 1, 1), split(width, 16, threads::even_tasks_for(READ * width * depth)));
    threads::for_each(pieces.into_iter(), |mut piece| {
        for local in split(piece.columns.len(), run, usize::MAX) {
            let columns = piece.columns.start + local.start..piece.columns.start + local.end;
            for row in 0..a.rows {
                outputs.multiply(
                    a.row(row),
                    columns.clone(),
                    &mut piece.output.row(row)[local.clone()],
                );
            }
        }
        piece.output.apply_epilogue();
    });
    Ok(())
}
