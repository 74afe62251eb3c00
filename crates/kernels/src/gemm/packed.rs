//! A right operand that is packed once, for many products with few rows.

use super::tile::panel_width;
use super::{Ahead, Gathered, Matrix, Onto, Output, Packing, multiples, multiply};
use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::simd::flushing_subnormals;
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// A matrix in the order that products read it. Packing takes as long as multiplying by some ten
/// rows, so this suits a recurrent layer, or a model that makes one token at a time.
#[derive(Debug)]
pub struct Packed<T> {
    data: Buffer<T>,
    packing: Packing,
}

precompiled!(
    /// Packs a matrix, which must not be empty.
    pub fn pack<T: Float>(b: Matrix<'_, T>) -> Result<Packed<T>> {
        ensure!(b.rows > 0 && b.columns > 0, "an empty matrix can't be packed");
        let packing = Packing::new::<T>(b.rows, b.columns);
        let data = packing.pack(1, |_, columns, panel| {
            b.block(0..b.rows, columns).copy_to(panel, packing.pitch);
        })?;
        Ok(Packed { data, packing })
    }
);

precompiled!(
    /// Writes the row-major product, plus any `bias` for each column. Packing changes no bit of it.
    pub fn matmul_packed<T: Float>(
        a: Matrix<'_, T>,
        b: &Packed<T>,
        bias: Option<&[T]>,
        out: &mut [T],
    ) -> Result<()> {
        let Packing { depth, width, .. } = b.packing;
        ensure!(a.columns == depth, "the inner sizes {} and {depth} differ", a.columns);
        check_len("the output", out.len(), &[a.rows, width])?;
        check_len("the bias", bias.map_or(width, <[T]>::len), &[width])?;
        let (mut rows, mut columns) = (Vec::new(), Vec::new());
        let left = Gathered {
            data: a.data,
            rows: multiples(&mut rows, a.rows, a.strides[0]),
            columns: multiples(&mut columns, depth, a.strides[1]),
        };
        // With fewer rows than this, the time goes on reading `b`.
        let tasks = threads::tasks_for((a.rows.max(8) * width).saturating_mul(depth));
        let parts = split(width, panel_width::<T>(), tasks);
        let pieces = Output::new(out, width).grid(std::iter::once(0..a.rows), parts);
        threads::for_each(pieces.into_iter(), |piece| {
            let onto = bias.map_or(Onto::Zero, |bias| Onto::Bias(&bias[piece.columns.clone()]));
            let right = b.packing.view(&b.data).part(0..depth, piece.columns);
            let ahead = &mut Ahead::default();
            flushing_subnormals(|| multiply(left, right, onto, piece.output, None, ahead));
        });
        Ok(())
    }
);
