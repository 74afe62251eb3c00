//! The QR factorisation.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::ops::concat;
use overdub_core::{Result, Tensor};

use crate::Triangle::Upper;
use crate::host::{HostBatch, each_matrix, matrix_dims, on_host, op_named};
use crate::{dense, transposed};

/// Returns the reduced `(q, r)`, whose product is `a`.
///
/// For `a` of `[…, m, n]` and `k = min(m, n)`, `q` is `[…, m, k]` with orthonormal columns, and `r` is
/// `[…, k, n]` and upper triangular. There is only a derivative if the first `k` columns are independent.
#[track_caller]
pub fn qr(a: &Tensor) -> Result<(Tensor, Tensor)> {
    on_host("qr", [a], |[a]| apply(&Qr, &[a])?.array()).map(Into::into)
}

#[derive(Clone, Copy, Debug, Hash)]
struct Qr;

impl Op for Qr {
    op_named!("qr");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a] = exactly(inputs)?;
        let (batch, rows, columns) = matrix_dims(a)?;
        let size = rows.min(columns);
        let shapes = [[rows, size], [size, columns]];
        Ok(shapes.map(|shape| Spec::sized(&[batch, &shape].concat(), a)).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let (height, width) = (a.size(-2)?, a.size(-1)?);
        let mut columns = HostBatch::<f64>::copy_of(a, &transposed(a)?)?;
        let mut q = HostBatch::for_each_of(a, &[height.min(width), height])?;
        let mut r = HostBatch::for_each_of(a, &[width, height.min(width)])?;
        each_matrix(a, columns.runs().zip(q.runs()).zip(r.runs()), |((columns, q), r)| {
            dense::householder::qr(columns, height, q, r)
        })?;
        let factors = [q, r].map(|factor| transposed(&factor.into_tensor(a.dtype())?));
        factors.into_iter().collect::<Result<_>>().map(Some)
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (q, r) = (forward.output(0)?, forward.output(1)?);
        let rule = move |gradients: Vec<Tensor>| pull_back(&q, &r, &gradients[0], &gradients[1]);
        Derivative::dense(forward, move |gradients| Ok(vec![rule(gradients)?])).map(Some)
    }
}

fn pull_back(q: &Tensor, r: &Tensor, dq: &Tensor, dr: &Tensor) -> Result<Tensor> {
    // A wide matrix is a square one, beside further columns `y` for which `r` holds `qᵀ y`.
    let size = r.dim(-2)?;
    let (square, d_square) = (r.slice(-1, ..size)?, dr.slice(-1, ..size)?.triu(0)?);
    let (further, d_further) = (r.slice(-1, size..)?, dr.slice(-1, size..)?);
    let dq = (dq + q.matmul(&further.matmul(&transposed(&d_further)?)?))?;

    let inner = (square.matmul(&transposed(&d_square)?)? - transposed(&dq)?.matmul(q))?;
    let symmetric = (inner.tril(0)? + transposed(&inner.tril(-1)?))?;
    let leading = Upper.solve(&square, &transposed(&(dq + q.matmul(&symmetric))?)?)?;
    concat([transposed(&leading)?, q.matmul(&d_further)?], -1)
}
