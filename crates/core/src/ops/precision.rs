//! Letting a product round its factors.

pub use overdub_kernels::gemm::Precision;

use crate::op::{Attention, AttentionGrad, Convolution, Fused, MatMul, Op};

/// Returns the precision of a matrix product, a convolution or attention, or `None` for any other op.
pub fn precision_of(op: &dyn Op) -> Option<Precision> {
    let product = op.downcast_ref().map_or(op, Fused::product);
    (product.downcast_ref().map(|op: &MatMul| op.precision))
        .or_else(|| product.downcast_ref().map(|op: &Convolution| op.precision))
        .or_else(|| op.downcast_ref().map(|op: &Attention| op.precision))
        .or_else(|| op.downcast_ref().map(|op: &AttentionGrad| op.attention.precision))
}

/// Returns a matrix product, a convolution or attention at another precision, or `None` for any other op.
pub fn with_precision(op: &dyn Op, precision: Precision) -> Option<Box<dyn Op>> {
    if let Some(&op) = op.downcast_ref() {
        Some(Box::new(MatMul { precision, ..op }))
    } else if let Some(op) = op.downcast_ref::<Convolution>() {
        Some(Box::new(Convolution { precision, ..op.clone() }))
    } else if let Some(op) = op.downcast_ref::<Fused>() {
        Some(Box::new(op.clone().with_precision(precision)))
    } else if let Some(&op) = op.downcast_ref() {
        Some(Box::new(Attention { precision, ..op }))
    } else {
        let op = op.downcast_ref::<AttentionGrad>()?;
        Some(Box::new(AttentionGrad { attention: Attention { precision, ..op.attention }, ..*op }))
    }
}
