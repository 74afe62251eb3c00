//! The context that leaves only ops which ONNX has, on types that its runtimes have them for.

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{Binary, Compare, Enlarge, Locate, Math, Reduce, Scatter, Select, Unary};
use overdub_core::{DType, Result, Tensor};
use overdub_nn::layers::Recurrence;

use super::nodes::is_writable;

pub(super) struct Lower;

impl Context for Lower {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, inputs) = (call.op(), call.inputs());
        let is_narrow = |x: &&Tensor| matches!(x.dtype(), DType::U8 | DType::Bool);
        let needs_wide = matches!(op.downcast_ref(), Some(Compare::Lt | Compare::Le))
            || op.is::<Unary>()
            || op.is::<Enlarge>()
            || op.is::<Reduce>()
            || op.is::<Locate>()
            || op.is::<Scatter>();
        if needs_wide && inputs.iter().any(is_narrow) {
            let wide =
                inputs.iter().map(|x| x.cast(if is_narrow(x) { DType::I32 } else { x.dtype() }));
            let y =
                call.proceed_with(&Vec::from_iter(&wide.collect::<Result<Vec<_>>>()?))?.one()?;
            return Ok(y.cast(call.specs()[0].dtype())?.into());
        }
        match formula(call) {
            Some(result) => Ok(result?.into()),
            // ONNX Runtime has its recurrent layers only in `f32`.
            None if op.is::<Recurrence>() && inputs[0].dtype() == DType::F64 => call.recurse(),
            None if is_writable(op) => call.proceed(),
            None => call.recurse(),
        }
    }
}

/// A primitive that ONNX lacks, in others.
fn formula(call: Call<'_>) -> Option<Result<Tensor>> {
    let op = call.op();
    Some(match (*call.inputs().first()?, &call.inputs()[1..]) {
        (x, []) if op.downcast_ref() == Some(&Math::Expm1) => expm1(x),
        (x, []) if op.downcast_ref() == Some(&Math::Log1p) => log1p(x),
        (a, &[b]) if op.downcast_ref() == Some(&Binary::Quotient) && a.dtype().is_float() => {
            (a / b).and_then(|ratio| ratio.abs()?.floor() * ratio.sign()?)
        }
        (mask, &[a, b]) if op.is::<Select>() && a.dtype() == DType::Bool => {
            mask.not().and_then(|other| mask.minimum(a)?.maximum(other.minimum(b)))
        }
        _ => return None,
    })
}

/// No digits cancel in this form.
fn expm1(x: &Tensor) -> Result<Tensor> {
    (x * 0.5)?.tanh() * (x.exp()? + 1)?
}

/// The last factor makes up for the rounding of `1 + x`.
fn log1p(x: &Tensor) -> Result<Tensor> {
    let sum = (x + 1)?;
    let is_plain = sum.eq(1)?.maximum(sum.eq(f64::INFINITY))?;
    is_plain.select(x, sum.log() * (x / (&sum - 1))?)
}
