//! What the derivatives of eigenvectors and singular vectors share.
//!
//! A change of the matrix turns vector `j` towards vector `i`, by an angle that is inversely proportional
//! to the gap between their values. [`ties`](crate::ties) deals with gaps of zero.

use overdub_core::op::apply;
use overdub_core::{Keep, Result, Tensor};

use crate::diagonal::diagonal_mask;
use crate::ties::{Ties, tolerance};
use crate::{diag_embed, transposed};

/// Which vectors a decomposition computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Vectors {
    None,
    Plain,
    /// Those of a repeated value are [scrambled](crate::ties::scramble), as the derivative needs.
    Scrambled,
}

impl Vectors {
    /// Returns the vectors that the derivative needs. For that of the values alone, any basis will do.
    pub(crate) fn for_derivative(self) -> Self {
        if self == Self::None { Self::Plain } else { Self::Scrambled }
    }
}

pub(crate) fn symmetric_part(x: &Tensor) -> Result<Tensor> {
    (x + transposed(x))? * 0.5
}

pub(crate) fn skew_part(x: &Tensor) -> Result<Tensor> {
    (x - transposed(x))? * 0.5
}

/// Returns the matrix of `values[j] - values[i]`.
fn gaps(values: &Tensor) -> Result<Tensor> {
    values.unsqueeze(-2)? - values.unsqueeze(-1)
}

/// Divides by the gaps, but gives zero for each pair that `is_tied`. Each value is tied with itself.
fn over_gaps(x: &Tensor, values: &Tensor, is_tied: &Tensor) -> Result<Tensor> {
    let is_apart = is_tied.not()?;
    is_apart.select(&(x / is_apart.select(&gaps(values)?, 1))?, 0)
}

/// Returns the symmetric part of the matrix's gradient, in the basis of the vectors.
///
/// `projected` is `Vᵀ dV`, where `dV` is the gradient at the vectors, and `lengths` has the norm of each
/// column of `dV`. `slopes` is the gradient at the values.
pub(crate) fn pull_back(
    values: &Tensor,
    projected: &Tensor,
    lengths: &Tensor,
    slopes: Option<&Tensor>,
) -> Result<Tensor> {
    let lengths = lengths.stop_gradient()?;
    let inputs = Vec::from_iter([projected, values, &lengths].into_iter().chain(slopes));
    let [limits, labels] = apply(&Ties, &inputs)?.array()?;
    let is_tied = labels.unsqueeze(-1)?.eq(labels.unsqueeze(-2))?;
    let turning = (over_gaps(&skew_part(projected)?, values, &is_tied) + limits)?;
    match slopes {
        Some(slopes) => turning + diag_embed(slopes),
        None => Ok(turning),
    }
}

/// Returns the angles through which the vectors turn, for a symmetric `change` in their basis, and a row of
/// factors for their tangents.
///
/// The factor is NaN for the vectors of a repeated value, which jump, and 1 for the others.
pub(crate) fn push_forward(values: &Tensor, change: &Tensor) -> Result<[Tensor; 2]> {
    let (fixed, size) = (values.stop_gradient()?, values.dim(-1)?);
    let resolution = (fixed.abs()?.max(Keep(-1))? * tolerance(values.dtype()))?;
    let is_tied = gaps(&fixed)?.abs()?.le(resolution.unsqueeze(-1))?;
    let is_repeated = (&is_tied & diagonal_mask(size, size)?.not())?.max(Keep(-2))?;
    let factors = is_repeated.select(&resolution.full_like(f64::NAN)?.unsqueeze(-1)?, 1)?;
    Ok([over_gaps(change, values, &is_tied)?, factors])
}
