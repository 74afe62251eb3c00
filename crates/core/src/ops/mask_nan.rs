//! Keeping the NaN of zero times infinity out of derivatives.
//!
//! In `select(x > 0, log(x), x)`, the branch that isn't chosen at `x = 0` gets a gradient of zero, and has
//! an infinite slope. It adds nothing to the result, so it must add nothing to the derivative.

use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, exactly, run};
use crate::{Result, Tensor, cpu, size};

/// A composite op that replaces each NaN in a product with 0 where a factor was 0. It takes the
/// product and that factor, which broadcasts to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MaskNan;

impl Op for MaskNan {
    identified_by_value!();

    fn name(&self) -> &str {
        "mask_nan"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [product, factor] = exactly(inputs)?;
        product.expect_float_or_complex()?;
        Ok(Spec::sized(&size::broadcast(product.dims(), factor.dims())?, product).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [product, factor] = exactly(inputs)?;
        let is_masked = product.is_nan()?.minimum(factor.eq(0)?)?;
        Ok(Some(is_masked.select(&product.scalar(0)?, product)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

/// Applies [`MaskNan`] to `product`, which is a slope times `change`. If the product is known to
/// hold no NaN, no op is made, so a context that has rules only for arithmetic can still follow a
/// backward pass.
pub(crate) fn mask_nan(product: &Tensor, change: &Tensor) -> Result<Tensor> {
    if product.dtype().is_float() && cpu::is_free_of_nan(product) {
        return Ok(product.clone());
    }
    run(&MaskNan, &[product, change])
}
