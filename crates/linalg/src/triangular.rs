//! Triangular systems.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::{Element, Result, Tensor};

use crate::dense::{self, Block};
use crate::host::{HostBatch, bytes_of, each_matrix, on_host, op_named, square_dims, with_element};
use crate::system::{batch_solver, solve_with};
use crate::transposed;

/// The part of a matrix that [`solve_triangular`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Triangle {
    /// The diagonal, and what lies below it.
    Lower,
    /// The diagonal, and what lies above it.
    Upper,
    /// What lies below the diagonal, which is taken to be ones.
    UnitLower,
    /// What lies above the diagonal, which is taken to be ones.
    UnitUpper,
}

impl Triangle {
    pub(crate) fn is_upper(self) -> bool {
        matches!(self, Self::Upper | Self::UnitUpper)
    }

    pub(crate) fn is_unit(self) -> bool {
        matches!(self, Self::UnitLower | Self::UnitUpper)
    }

    /// Returns this part of `a`, with zeros elsewhere.
    pub(crate) fn of(self, a: &Tensor) -> Result<Tensor> {
        let offset = i64::from(self.is_unit());
        if self.is_upper() { a.triu(offset) } else { a.tril(-offset) }
    }

    /// Returns `T⁻¹ b`, where `T` is this part of `a`. Both have the same batch axes.
    pub(crate) fn solve(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        apply(&TriangularSolve(self), &[a, b])?.one()
    }

    /// Returns `T⁻ᵀ b`.
    pub(crate) fn solve_transposed(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let mirrored = match self {
            Self::Lower => Self::Upper,
            Self::Upper => Self::Lower,
            Self::UnitLower => Self::UnitUpper,
            Self::UnitUpper => Self::UnitLower,
        };
        mirrored.solve(&transposed(a)?, b)
    }

    /// Returns `b T⁻¹`.
    pub(crate) fn solve_on_the_right(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        transposed(&self.solve_transposed(a, &transposed(b)?)?)
    }
}

/// Solves `a × x = b` by substitution, reading only one triangle of `a`.
///
/// `b` is `[…, n, k]` or one vector, and the batches broadcast. It is an error if the diagonal holds a 0, or
/// isn't finite. To solve `x × a = b`, transpose all three.
#[track_caller]
pub fn solve_triangular(a: &Tensor, b: &Tensor, triangle: Triangle) -> Result<Tensor> {
    let [x] = on_host("solve_triangular", [a, b], |[a, b]| {
        Ok([solve_with(a, b, b.rank() == 1, &|a, b| triangle.solve(a, b))?])
    })?;
    Ok(x)
}

/// Takes a matrix and a right-hand side, with the same batch axes.
#[derive(Clone, Copy, Debug, Hash)]
struct TriangularSolve(Triangle);

impl Op for TriangularSolve {
    op_named!("solve_triangular", batch_solver);

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a, b] = exactly(inputs)?;
        square_dims(a)?;
        Ok(Spec::like(b).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a, b] = exactly(inputs)?;
        let (size, width) = (a.size(-1)?, b.size(-1)?);
        // Factors are stored by columns, and copying one would take longer than solving for a vector.
        let is_by_columns = a.strides()[a.rank() - 2] == 1;
        let by_rows = if is_by_columns { transposed(a)? } else { a.clone() };
        with_element!(a, T => {
            let stored = bytes_of(&by_rows, T::DTYPE)?;
            let mut x = HostBatch::<T>::copy_of(a, b)?;
            let matrices = bytemuck::cast_slice::<_, T>(stored.get()?).chunks(size.max(1).pow(2));
            each_matrix(a, matrices.zip(x.runs()), |(matrix, x)| {
                let matrix = Block::by_rows(matrix, size);
                let matrix = if is_by_columns { matrix.transposed() } else { matrix };
                dense::triangular::solve(matrix, self.0, x, width)
            })?;
            Ok(Some(x.into_tensor(a.dtype())?.into()))
        })
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([a, _], triangle) = (forward.inputs()?, self.0);
        let x = forward.wants(0).then(|| forward.output(0)).transpose()?;
        Ok(Some(Derivative::dense(forward, move |dx| {
            let db = triangle.solve_transposed(&a, &dx[0])?;
            let da = x.as_ref().map(|x| triangle.of(&(-&db)?.matmul(&transposed(x)?)?));
            Ok(vec![da.transpose()?, Some(db)])
        })?))
    }
}
