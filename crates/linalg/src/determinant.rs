//! Determinants, and the matrices of cofactors that are their gradients.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::{Adapt, DType, Device, Result, Tensor};

use crate::diagonal::diagonal_mask;
use crate::host::{HostBatch, each_matrix, on_host, op_named, square_dims, with_element};
use crate::{dense, inv, svd, transposed};

/// Returns the determinant. Its derivatives are right at a singular matrix too.
///
/// That makes the second derivative of an `n × n` matrix's determinant factorise `n` matrices. For a
/// large matrix use [`slogdet`], which also can't overflow.
#[track_caller]
pub fn det(a: &Tensor) -> Result<Tensor> {
    let [det] = on_host("det", [a], |[a]| apply(&Determinant, &[a])?.array())?;
    Ok(det)
}

/// Returns the determinant's sign, and the logarithm of its absolute value. They are 0 and -∞ for a
/// singular matrix, whose derivative is an error.
#[track_caller]
pub fn slogdet(a: &Tensor) -> Result<(Tensor, Tensor)> {
    on_host("slogdet", [a], |[a]| apply(&LogDeterminant, &[a])?.array()).map(Into::into)
}

/// Returns numbers whose product along the last axis is the determinant, as `f64`. They are the pivots,
/// of which each is negated if it took a swap of rows.
fn signed_pivots(a: &Tensor) -> Result<Tensor> {
    let size = a.size(-1)?;
    let mut pivots = HostBatch::<f64>::for_each_of(a, &[size])?;
    with_element!(a, T => {
        // The rows serve as columns, since the transpose has the same determinant.
        let mut factors = HostBatch::<T>::copy_of(a, a)?;
        each_matrix(a, factors.runs().zip(pivots.runs()), |(factors, pivots)| {
            for (row, other) in dense::lu::factorize(factors, size)?.into_iter().enumerate() {
                let sign = if other == row { 1.0 } else { -1.0 };
                pivots[row] = sign * Into::<f64>::into(factors[row * size + row]);
            }
            Ok(())
        })?;
    });
    pivots.into_tensor(DType::F64)
}

/// Returns the spec of one number for each square matrix.
fn number_for_each(inputs: &[&Tensor]) -> Result<Spec> {
    let [a] = exactly(inputs)?;
    Ok(Spec::sized(square_dims(a)?.0, a))
}

/// Multiplies each matrix by its own number.
fn scaled(matrices: &Tensor, numbers: &Tensor) -> Result<Tensor> {
    matrices * numbers.unsqueeze(-1)?.unsqueeze(-1)
}

#[derive(Clone, Copy, Debug, Hash)]
struct Determinant;

impl Op for Determinant {
    op_named!("det");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(number_for_each(inputs)?.into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        Ok(Some(signed_pivots(a)?.prod(-1)?.cast(a.dtype())?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [a] = forward.inputs()?;
        Ok(Some(Derivative::new().input(0, move |dy| scaled(&cofactors(&a)?, dy))))
    }
}

#[derive(Clone, Copy, Debug, Hash)]
struct LogDeterminant;

impl Op for LogDeterminant {
    op_named!("slogdet");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let spec = number_for_each(inputs)?;
        Ok([spec.clone(), spec].into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let pivots = signed_pivots(a)?;
        let (sign, logarithm) = (pivots.sign()?.prod(-1)?, pivots.abs()?.log()?.sum(-1)?);
        Ok(Some([sign.cast(a.dtype())?, logarithm.cast(a.dtype())?].into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [a] = forward.inputs()?;
        Ok(Some(Derivative::joint(move |gradients| {
            let pull_back = |dy| scaled(&transposed(&inv(&a)?)?, dy);
            Ok(vec![gradients[1].as_ref().map(pull_back).transpose()?])
        })))
    }
}

fn cofactors(a: &Tensor) -> Result<Tensor> {
    apply(&Cofactors, &[a])?.one()
}

#[derive(Clone, Copy, Debug, Hash)]
struct Cofactors;

impl Op for Cofactors {
    op_named!("det_grad");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a] = exactly(inputs)?;
        square_dims(a)?;
        Ok(Spec::like(a).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let wide = a.to(&Device::cpu())?.cast(DType::F64)?;
        let determinants = det(&wide)?;
        let are_normal = determinants.to_vec::<f64>()?.iter().all(|det| det.is_normal());
        // This inverse comes from the same pivots as the determinant, so that their errors cancel.
        let cofactors = match are_normal.then(|| inv(&transposed(&wide)?)) {
            Some(Ok(inverse)) => scaled(&inverse, &determinants)?,
            _ => cofactors_at_any_rank(&wide)?,
        };
        Ok(Some(cofactors.cast(a.dtype())?.to(a.device())?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [a] = forward.inputs()?;
        // This map is the determinant's Hessian, so it is its own transpose.
        let rule = move |changes: &[Option<Tensor>]| {
            Ok(vec![changes[0].as_ref().map(|da| cofactors_change(&a, da)).transpose()?])
        };
        Ok(Some(Derivative::joint(rule.clone()).pushforward(rule)))
    }
}

/// In the bases of the singular vectors, each cofactor is the product of the other singular values.
fn cofactors_at_any_rank(a: &Tensor) -> Result<Tensor> {
    let ((u, s, vh), size) = (svd(a)?, a.dim(-1)?);
    let others = diagonal_mask(size, size)?.not()?.select(&s.unsqueeze(-2)?, 1)?.prod(-1)?;
    scaled(&(&u * others.unsqueeze(-2))?.matmul(&vh)?, &(det(&u)? * det(&vh))?.sign()?)
}

/// Returns how the cofactors change with `a`. Those of one row don't depend on that row, and are linear in
/// each of the others, so this sums over the row that changes.
fn cofactors_change(a: &Tensor, da: &Tensor) -> Result<Tensor> {
    let size = a.dim(-1)?;
    // The axes are the row that changes, and then a matrix's rows and columns.
    let is_kept = diagonal_mask(size, size)?.not()?.unsqueeze(-1)?;
    let changed = is_kept.select(&a.unsqueeze(-3)?, da.unsqueeze(-3))?;
    is_kept.select(&cofactors(&changed)?, 0)?.sum(-3)
}
