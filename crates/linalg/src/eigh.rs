//! The eigendecomposition of symmetric matrices.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::{Result, Tensor};

use crate::host::{HostBatch, each_matrix, on_host, op_named, square_dims};
use crate::spectrum::{self, Vectors, symmetric_part};
use crate::ties::{Side, scramble};
use crate::{dense, diag_embed, diagonal, transposed};

/// Returns the eigenvalues in ascending order, and the eigenvectors as the columns of a matrix.
///
/// As in PyTorch, `a` is taken to be symmetric. Only its lower triangle is read, and its gradient is
/// symmetric. A vector's sign is arbitrary, and so is the basis for a repeated value. The manual says which
/// derivatives can be had where values repeat.
#[track_caller]
pub fn eigh(a: &Tensor) -> Result<(Tensor, Tensor)> {
    on_host("eigh", [a], |[a]| apply(&Eigh(Vectors::Plain), &[a])?.array()).map(Into::into)
}

/// Returns only the eigenvalues of [`eigh`], which is faster.
#[track_caller]
pub fn eigvalsh(a: &Tensor) -> Result<Tensor> {
    let [values] = on_host("eigvalsh", [a], |[a]| apply(&Eigh(Vectors::None), &[a])?.array())?;
    Ok(values)
}

/// Gives the values, and then any vectors.
#[derive(Clone, Copy, Debug, Hash)]
struct Eigh(Vectors);

impl Op for Eigh {
    op_named!("eigh");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a] = exactly(inputs)?;
        let (batch, size) = square_dims(a)?;
        let values = Spec::sized(&[batch, &[size]].concat(), a);
        Ok(if self.0 == Vectors::None { values.into() } else { [values, Spec::like(a)].into() })
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let (size, dtype) = (a.size(-1)?, a.dtype());
        let count = if self.0 == Vectors::None { 0 } else { size };
        let mut matrices = HostBatch::<f64>::copy_of(a, &transposed(a)?)?;
        let mut values = HostBatch::for_each_of(a, &[size])?;
        let mut vectors = HostBatch::for_each_of(a, &[count, size])?;
        let items = matrices.runs().zip(values.runs()).zip(vectors.runs());
        each_matrix(a, items, |((matrix, values), vectors)| {
            dense::eigen::decompose(matrix, values, vectors)?;
            if self.0 == Vectors::Scrambled {
                scramble(values, vectors, Side::Eigen, dtype);
            }
            Ok(())
        })?;
        let values = values.into_tensor(dtype)?;
        Ok(Some(match self.0 {
            Vectors::None => values.into(),
            _ => [values, transposed(&vectors.into_tensor(dtype)?)?].into(),
        }))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [a] = forward.inputs()?;
        if a.is_empty() {
            return Ok(Some(Derivative::new()));
        }
        let [values, vectors] = apply(&Self(self.0.for_derivative()), &[&a])?.array()?;
        let has_vectors = self.0 != Vectors::None;
        let results = [values.clone(), vectors.clone()].into_iter();
        forward.provide(results.take(if has_vectors { 2 } else { 1 }).collect());
        let eigen = Eigen { values, vectors };
        Ok(Some(match forward.pushes_forward() {
            true => Derivative::new().pushforward(move |da| eigen.push_forward(da, has_vectors)),
            false => Derivative::joint(move |gradients| Ok(vec![eigen.pull_back(gradients)?])),
        }))
    }
}

struct Eigen {
    values: Tensor,
    vectors: Tensor,
}

impl Eigen {
    fn pull_back(&self, gradients: &[Option<Tensor>]) -> Result<Option<Tensor>> {
        let (slopes, inverse) = (gradients[0].as_ref(), transposed(&self.vectors)?);
        let inner = match (gradients.get(1).and_then(Option::as_ref), slopes) {
            (Some(dv), _) => {
                spectrum::pull_back(&self.values, &inverse.matmul(dv)?, &dv.norm(-2)?, slopes)?
            }
            (None, Some(slopes)) => diag_embed(slopes)?,
            (None, None) => return Ok(None),
        };
        self.vectors.matmul(&inner)?.matmul(&inverse).map(Some)
    }

    fn push_forward(
        &self,
        tangents: &[Option<Tensor>],
        has_vectors: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let Some(da) = &tangents[0] else { return Ok(Vec::new()) };
        let change = transposed(&self.vectors)?.matmul(&da.matmul(&self.vectors)?)?;
        let mut results = vec![Some(diagonal(&change)?)];
        if has_vectors {
            let [angles, factors] =
                spectrum::push_forward(&self.values, &symmetric_part(&change)?)?;
            results.push(Some((self.vectors.matmul(&angles) * factors)?));
        }
        Ok(results)
    }
}
