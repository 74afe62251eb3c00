//! The singular value decomposition.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::{Result, Tensor};

use crate::diagonal::diagonal_mask;
use crate::host::{HostBatch, each_matrix, matrix_dims, on_host, op_named};
use crate::spectrum::{self, Vectors, skew_part, symmetric_part};
use crate::ties::{Side, scramble};
use crate::{dense, diagonal, transposed};

/// Returns the reduced `(u, s, vh)`, for which `a = u × diag(s) × vh`.
///
/// For `a` of `[…, m, n]` and `k = min(m, n)`, `u` is `[…, m, k]`, `s` is `[…, k]` in descending order, and
/// `vh` is `[…, k, n]`. The sign of a pair of vectors is arbitrary, and so is the basis for a repeated
/// value. The manual says which derivatives can be had where values repeat.
///
/// ```
/// use overdub::prelude::*;
///
/// let a = Tensor::from_vec(vec![0.0f32, 2.0, 3.0, 0.0, 0.0, 0.0], [3, 2])?;
/// let (u, s, vh) = overdub::linalg::svd(&a)?;
/// assert_eq!(s.to_vec::<f32>()?, [3.0, 2.0]);
/// assert!(((u * s)?.matmul(&vh) - a)?.norm(..)?.item::<f32>()? < 1e-6);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn svd(a: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
    let factors = on_host("svd", [a], |[a]| {
        let [s, u, v] = apply(&Svd(Vectors::Plain), &[a])?.array()?;
        Ok([u, s, transposed(&v)?])
    });
    factors.map(Into::into)
}

/// Returns only the singular values of [`svd`], which is faster.
#[track_caller]
pub fn svdvals(a: &Tensor) -> Result<Tensor> {
    let [values] = on_host("svdvals", [a], |[a]| apply(&Svd(Vectors::None), &[a])?.array())?;
    Ok(values)
}

/// Gives the values, and then any vectors, as the columns of `u` and `v`.
#[derive(Clone, Copy, Debug, Hash)]
struct Svd(Vectors);

impl Op for Svd {
    op_named!("svd");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a] = exactly(inputs)?;
        let (batch, rows, columns) = matrix_dims(a)?;
        let size = rows.min(columns);
        let values = Spec::sized(&[batch, &[size]].concat(), a);
        let [u, v] = [rows, columns].map(|len| Spec::sized(&[batch, &[len, size]].concat(), a));
        Ok(if self.0 == Vectors::None { values.into() } else { [values, u, v].into() })
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let (height, width, dtype) = (a.size(-2)?, a.size(-1)?, a.dtype());
        let size = height.min(width);
        let count = if self.0 == Vectors::None { 0 } else { size };
        // A wide matrix's rows are the columns of a tall one, whose two sides are swapped.
        let is_wide = width > height;
        let mut columns = HostBatch::copy_of(a, &if is_wide { a.clone() } else { transposed(a)? })?;
        let mut values = HostBatch::for_each_of(a, &[size])?;
        let mut u = HostBatch::for_each_of(a, &[count, height])?;
        let mut v = HostBatch::for_each_of(a, &[count, width])?;
        let items = columns.runs().zip(values.runs()).zip(u.runs().zip(v.runs()));
        each_matrix(a, items, |((columns, values), (u, v))| {
            let (left, right) = if is_wide { (v, u) } else { (u, v) };
            dense::svd::decompose(columns, values, left, right)?;
            if self.0 == Vectors::Scrambled {
                scramble(values, left, Side::Left, dtype);
                scramble(values, right, Side::Right, dtype);
            }
            Ok(())
        })?;
        let values = values.into_tensor(dtype)?;
        if self.0 == Vectors::None {
            return Ok(Some(values.into()));
        }
        let [u, v] = [u, v].map(|vectors| transposed(&vectors.into_tensor(dtype)?));
        Ok(Some([values, u?, v?].into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [a] = forward.inputs()?;
        if a.is_empty() {
            return Ok(Some(Derivative::new()));
        }
        let [s, u, v] = apply(&Self(self.0.for_derivative()), &[&a])?.array()?;
        let has_vectors = self.0 != Vectors::None;
        let results = [s.clone(), u.clone(), v.clone()].into_iter();
        forward.provide(results.take(if has_vectors { 3 } else { 1 }).collect());
        let factors = Factors { s, u, v };
        Ok(Some(match forward.pushes_forward() {
            true => Derivative::new().pushforward(move |da| factors.push_forward(da, has_vectors)),
            false => Derivative::joint(move |gradients| Ok(vec![factors.pull_back(gradients)?])),
        }))
    }
}

/// In the basis of these vectors, the symmetric part of a change turns `u` and `v` alike, as it would
/// eigenvectors, and the skew part turns them opposite ways. The longer side's vectors also leave their
/// span.
struct Factors {
    s: Tensor,
    u: Tensor,
    v: Tensor,
}

impl Factors {
    fn pull_back(&self, gradients: &[Option<Tensor>]) -> Result<Option<Tensor>> {
        let Self { s, u, v } = self;
        let slopes = gradients[0].as_ref();
        if gradients[1..].iter().all(Option::is_none) {
            let pull_back = |ds: &Tensor| (u * ds.unsqueeze(-2))?.matmul(&transposed(v)?);
            return slopes.map(pull_back).transpose();
        }
        let or_zeros =
            |dy: &Option<Tensor>, y: &Tensor| dy.clone().map_or_else(|| y.full_like(0), Ok);
        let (du, dv) = (or_zeros(&gradients[1], u)?, or_zeros(&gradients[2], v)?);
        let (left, right) = (transposed(u)?.matmul(&du)?, transposed(v)?.matmul(&dv)?);
        let lengths = (du.norm(-2)? + dv.norm(-2))?;
        let symmetric = spectrum::pull_back(s, &(&left + &right)?, &lengths, slopes)?;

        // Values of 0 add nothing if the loss ignores them and their vectors. Otherwise dividing by
        // them gives a gradient that isn't finite, rather than a wrong one.
        let is_used = (lengths + or_zeros(&gradients[0], s)?.abs())?.ne(0)?;
        let is_either_used = (is_used.unsqueeze(-1)? | is_used.unsqueeze(-2))?;
        let sums = pairwise_sums(s)?;
        let sums = (sums.ne(0)? | is_either_used)?.select(&sums, 1)?;
        let inner = (symmetric + skew_part(&(&left - &right)?)? / sums)?;
        let divisors = (s.ne(0)? | is_used)?.select(s, 1)?.unsqueeze(-2)?;
        let mut along_v = u.matmul(&inner)?;
        if u.dim(-2)? > v.dim(-2)? {
            along_v = (along_v + outside_span(&du, u, &left)? / &divisors)?;
        }
        let mut da = along_v.matmul(&transposed(v)?)?;
        if v.dim(-2)? > u.dim(-2)? {
            da = (da + u.matmul(&transposed(&(outside_span(&dv, v, &right)? / &divisors)?)?))?;
        }
        Ok(Some(da))
    }

    fn push_forward(
        &self,
        tangents: &[Option<Tensor>],
        has_vectors: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let Self { s, u, v } = self;
        let Some(da) = &tangents[0] else { return Ok(Vec::new()) };
        let moved_v = da.matmul(v)?;
        let change = transposed(u)?.matmul(&moved_v)?;
        let ds = diagonal(&change)?;
        if !has_vectors {
            return Ok(vec![Some(ds)]);
        }
        let [alike, factors] = spectrum::push_forward(s, &symmetric_part(&change)?)?;
        let opposite = (skew_part(&change)? / pairwise_sums(s))?;
        let (mut du, mut dv) = (u.matmul(&(&alike + &opposite)?)?, v.matmul(&(alike - opposite)?)?);
        if u.dim(-2)? > v.dim(-2)? {
            du = (du + outside_span(&moved_v, u, &change)? / s.unsqueeze(-2))?;
        } else if v.dim(-2)? > u.dim(-2)? {
            let moved_u = transposed(da)?.matmul(u)?;
            dv = (dv + outside_span(&moved_u, v, &transposed(&change)?)? / s.unsqueeze(-2))?;
        }
        Ok(vec![Some(ds), Some((du * &factors)?), Some((dv * factors)?)])
    }
}

/// Returns the matrix of `s[i] + s[j]`. It divides skew matrices, so its diagonal is ones, to avoid `0 / 0`.
fn pairwise_sums(s: &Tensor) -> Result<Tensor> {
    let (size, sums) = (s.dim(-1)?, (s.unsqueeze(-1)? + s.unsqueeze(-2))?);
    diagonal_mask(size, size)?.not()?.select(&sums, 1)
}

/// Returns the part of `x` that is orthogonal to `basis`, given `basisᵀ x`.
fn outside_span(x: &Tensor, basis: &Tensor, projected: &Tensor) -> Result<Tensor> {
    x - basis.matmul(projected)
}
