//! Converting between floats and the integer levels that stand for them.

use overdub_kernels::quantize::NAN_REFUSAL;

use crate::context::without_contexts;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly};
use crate::{DType, Device, Error, ErrorKind, Result, Tensor, size};

/// A composite op that rounds `x / scale + zero` to the nearest level, with ties to even, and
/// saturates. It takes those three tensors, and the last two broadcast to the first. The result has
/// the type of `zero`, which is `u8` or `i8`.
///
/// No level stands for NaN, so on the CPU a NaN is an error. Differentiating the op is an error too,
/// since every derivative through it would be zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Quantize;

/// A composite op that computes `(levels - zero) × scale`. It takes the levels, the scale and the
/// zero, and the last two broadcast to the first. The result has the type of `scale`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dequantize;

impl Quantize {
    /// Returns `level - zero` for the nearest level, as floats.
    pub fn steps(x: &Tensor, scale: &Tensor, zero: &Tensor) -> Result<Tensor> {
        let lowest = if zero.dtype() == DType::I8 { -128.0 } else { 0.0 };
        let lowest = (lowest - zero.cast(x.dtype())?)?;
        (x / scale)?.round()?.maximum(&lowest)?.minimum(&lowest + 255)
    }
}

fn check_grid(x: &Tensor, scale: &Tensor, zero: &Tensor) -> Result<()> {
    scale.expect_float()?;
    for part in [scale, zero] {
        let fits = size::must_match(&size::broadcast(x.dims(), part.dims())?, x.dims());
        ensure!(fits, Invalid, "the scale and the zero must broadcast to {:?}", x.dims());
    }
    Ok(())
}

impl Op for Quantize {
    identified_by_value!();

    fn name(&self) -> &str {
        "quantize"
    }

    fn encodes_reals(&self) -> bool {
        true
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, scale, zero] = exactly(inputs)?;
        check_grid(x, scale, zero)?;
        x.expect_dtype(scale.dtype())?;
        let dtype = zero.dtype();
        ensure!(matches!(dtype, DType::U8 | DType::I8), DType, "levels are u8 or i8, not {dtype}");
        Ok(Spec::with_dims(x.dims(), dtype, x.device()).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x, scale, zero] = exactly(inputs)?;
        if *x.device() == Device::cpu() && !x.storage().is_placeholder() {
            let nans: i64 = without_contexts(|| x.bare().is_nan()?.sum_all()?.item())?;
            ensure!(nans == 0, Invalid, "{NAN_REFUSAL}");
        }
        Ok(Some((Self::steps(x, scale, zero)? + zero.cast(x.dtype()))?.cast(zero.dtype())?.into()))
    }

    fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let message = "no gradient passes through a quantised layer; differentiate the float model";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.is_batched(0) { batch.elementwise(self) } else { Ok(None) }
    }
}

impl Op for Dequantize {
    identified_by_value!();

    fn name(&self) -> &str {
        "dequantize"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [levels, scale, zero] = exactly(inputs)?;
        check_grid(levels, scale, zero)?;
        ensure!(levels.dtype().is_integer(), DType, "levels are integers, not {}", levels.dtype());
        zero.expect_dtype(levels.dtype())?;
        Ok(Spec::sized(levels.dims(), scale).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [levels, scale, zero] = exactly(inputs)?;
        let dtype = scale.dtype();
        Ok(Some(((levels.cast(dtype)? - zero.cast(dtype))? * scale)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.is_batched(0) { batch.elementwise(self) } else { Ok(None) }
    }
}
