//! The context that lowers a function to ops that ONNX has, on types that its runtimes support.

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{Binary, Compare, Enlarge, InOnnx, Primitive, View};
use overdub_core::{DType, Result, Tensor};
use overdub_nn::layers::Recurrence;

use super::nodes::is_writable;

pub(super) struct Lower;

impl Context for Lower {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, inputs) = (call.op(), call.inputs());
        // ONNX Runtime's optimiser takes an `Expand` from 1 to 0 for one that changes nothing.
        if let (Some(View::Broadcast { .. }), [spec]) = (op.downcast_ref(), call.specs())
            && spec.dims().iter().any(|size| size.is(0))
        {
            return Ok(Tensor::zeros(spec.dims(), spec.dtype())?.into());
        }
        if let Some(&fourier) = op.downcast_ref() {
            return Ok(super::fourier::lowered(fourier, inputs[0])?.into());
        }
        let is_narrow = |x: &&Tensor| matches!(x.dtype(), DType::I8 | DType::U8 | DType::Bool);
        let needs_wide = match op.primitive() {
            Some(Primitive::Compare(op)) => matches!(op, Compare::Lt | Compare::Le),
            Some(
                Primitive::Unary(_)
                | Primitive::Reduce(_)
                | Primitive::Locate(_)
                | Primitive::Scatter(_),
            ) => true,
            _ => op.is::<Enlarge>(),
        };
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
            None if is_writable(op, inputs) => call.proceed(),
            None => call.recurse(),
        }
    }
}

/// Computes a primitive that ONNX lacks from other ops. Returns `None` if no such formula is
/// needed.
fn formula(call: Call<'_>) -> Option<Result<Tensor>> {
    Some(match (call.op().primitive()?, call.inputs()) {
        (Primitive::Math(function), &[x]) => match function.properties().onnx {
            InOnnx::Formula(formula) => formula(x),
            InOnnx::Operator(_) => return None,
        },
        (Primitive::Binary(Binary::Quotient), &[a, b]) if a.dtype().is_float() => {
            (a / b).and_then(|ratio| ratio.abs()?.floor() * ratio.sign()?)
        }
        (Primitive::Select(_), &[mask, a, b]) if a.dtype() == DType::Bool => {
            mask.not().and_then(|other| mask.minimum(a)?.maximum(other.minimum(b)))
        }
        _ => return None,
    })
}
