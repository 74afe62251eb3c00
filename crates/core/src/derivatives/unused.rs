//! The gradient of a parameter that the function didn't use. It reads as zeros, but tells an
//! optimiser to skip the parameter.
//!
//! PyTorch has `None` there. A gradient has its model's type, so here the mark is on the zeros' storage.

use crate::context::without_contexts;
use crate::op::{Binary, ComplexView, Op, Primitive, Spec, Transfer, Unary};
use crate::{Result, Tensor};

impl Tensor {
    /// Whether this is the gradient of a parameter that the function didn't depend on, and not one that
    /// came out as zeros. An optimiser leaves such a parameter and its moments as they are.
    ///
    /// The mark survives when the gradient is moved, cast, negated, multiplied, divided, clamped,
    /// or added to another unused gradient.
    pub fn is_unused_gradient(&self) -> bool {
        self.storage().is_unused_gradient()
    }
}

/// Makes zeros that are marked as an unused gradient. They bypass all contexts, so that no cache
/// shares them with plain zeros, and a graph holds them as a constant.
pub(super) fn gradient(spec: &Spec) -> Result<Tensor> {
    let zeros = if spec.dims().iter().any(|size| size.is_symbolic()) {
        // Sizes that vary can't be a constant's. A view has the mark of its storage at each run.
        gradient(&Spec::new(&[], spec.dtype(), spec.device()))?.broadcast_to(spec.dims())?
    } else {
        without_contexts(|| spec.filled(0))?
    };
    zeros.storage().mark_as_unused_gradient();
    Ok(zeros)
}

/// For an op with an unused gradient among its inputs, returns the result if that is an unused
/// gradient too. Returns `None` if the op must run as usual.
#[cold]
pub(crate) fn passed_on(op: &dyn Op, inputs: &[&Tensor], specs: &[Spec]) -> Result<Option<Tensor>> {
    let is_unused = |index: usize| inputs[index].is_unused_gradient();
    let stays_unused = match op.primitive() {
        Some(Primitive::Binary(Binary::Add | Binary::Sub)) => is_unused(0) && is_unused(1),
        Some(Primitive::Binary(Binary::Div)) => is_unused(0),
        Some(
            Primitive::Binary(Binary::Mul) | Primitive::Unary(Unary::Neg) | Primitive::Cast(_),
        ) => true,
        _ => op.is::<Transfer>() || op.is::<ComplexView>(),
    };
    match specs {
        [spec] if stays_unused && spec.dtype().is_differentiable() => gradient(spec).map(Some),
        _ => Ok(None),
    }
}
