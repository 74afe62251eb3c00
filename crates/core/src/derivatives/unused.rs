//! The gradient of a parameter that took no part, which reads as zeros but tells an optimiser to pass over it.
//!
//! PyTorch has `None` there. A gradient has its model's type, so here the mark is on the zeros' storage.

use crate::context::without_contexts;
use crate::op::{Binary, Op, Primitive, Spec, Transfer, Unary};
use crate::{Result, Tensor};

impl Tensor {
    /// Whether this is the gradient of a parameter that the function didn't depend on, and not one that
    /// came out as zeros. An optimiser leaves such a parameter and its moments as they are.
    ///
    /// It stays so when it is moved, cast, negated, multiplied, divided, clamped, or added to another like it.
    pub fn is_unused_gradient(&self) -> bool {
        self.storage().is_unused_gradient()
    }
}

/// It is made beneath all contexts, so that no cache shares it with plain zeros, and a graph holds it as a constant.
pub(super) fn gradient(spec: &Spec) -> Result<Tensor> {
    let zeros = without_contexts(|| spec.filled(0))?;
    zeros.storage().mark_as_unused_gradient();
    Ok(zeros)
}

/// The result of an op that has an unused gradient among its inputs, if that is unused too.
#[cold]
pub(crate) fn passed_on(op: &dyn Op, inputs: &[&Tensor], specs: &[Spec]) -> Result<Option<Tensor>> {
    let is_unused = |index: usize| inputs[index].is_unused_gradient();
    let stays_unused = match op.primitive() {
        Some(Primitive::Binary(Binary::Add | Binary::Sub)) => is_unused(0) && is_unused(1),
        Some(Primitive::Binary(Binary::Div)) => is_unused(0),
        Some(
            Primitive::Binary(Binary::Mul) | Primitive::Unary(Unary::Neg) | Primitive::Cast(_),
        ) => true,
        _ => op.is::<Transfer>(),
    };
    match specs {
        [spec] if stays_unused && spec.dtype().is_differentiable() => gradient(spec).map(Some),
        _ => Ok(None),
    }
}
