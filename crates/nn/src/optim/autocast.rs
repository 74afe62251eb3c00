//! The context that runs products in 16 bits.

use overdub_core::context::{Call, Context, Outputs, attributed_to, marked};
use overdub_core::op::{
    Attention, Convolution, Fused, MatMul, Op, PoolKind, Pooling, Precision, Spec, Unary, apply,
    with_precision,
};
use overdub_core::{DType, Device, Error, ErrorKind, Result, Tensor};

/// A context that rounds the `f32` inputs of matrix products, convolutions and attention to 16 bits.
///
/// Their results are `f32` again, so the weights, norms, losses and the residual stream keep their precision.
/// In a step that is compiled for a GPU, it rounds the ReLUs and max pooling of feature maps too, as PyTorch does.
/// On a CPU, `bf16` only rounds the factors of the products that this makes faster, which on a
/// processor without `bf16` products is none.
///
/// Put it inside `grad`, and the products of the backward pass are in 16 bits too. [`MixedPrecision`](super::MixedPrecision)
/// does that, and scales the loss for `f16`.
///
/// It goes inside a function that is compiled, since a compiled function runs as written under any context.
///
/// ```
/// use overdub::optim::Autocast;
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![2049.0f32], [1, 1])?;
/// let y = within(Autocast::new(DType::F16)?, || x.matmul(&(&x / 1024)?)? + &x)?;
/// assert_eq!(y.item::<f32>()?, 2048.0 * 2.0 + 2049.0);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Autocast {
    dtype: DType,
}

/// The marker that [`Autocast::disabled`] sets to turn autocast off.
#[derive(Clone)]
struct Disabled;

impl Autocast {
    /// Creates the context for `DType::F16` or `DType::BF16`. Any other type is an error.
    #[track_caller]
    pub fn new(dtype: DType) -> Result<Self> {
        if !dtype.is_half() {
            let message = format!("mixed precision needs f16 or bf16, not {dtype}");
            return Err(Error::new(ErrorKind::DType, message).in_op("autocast", &[]));
        }
        Ok(Self { dtype })
    }

    /// Runs `body` with no autocast, for a product that needs all of its digits.
    pub fn disabled<R>(body: impl FnOnce() -> R) -> R {
        marked(Disabled, body)
    }
}

fn is_product(op: &dyn Op) -> bool {
    op.is::<MatMul>() || op.is::<Convolution>() || op.is::<Fused>() || op.is::<Attention>()
}

/// Whether the op picks among the values of a feature map, in a step that is being compiled for a GPU.
///
/// The largest tensors of a convolutional network are its ReLUs' results. Rounding them, as the next
/// convolution would, keeps the shortcuts in 16 bits too. That only pays where the casts are fused.
fn picks_features(op: &dyn Op, x: &Tensor) -> bool {
    let picks = op.downcast_ref() == Some(&Unary::Relu)
        || op.downcast_ref::<Pooling>().is_some_and(|pooling| pooling.kind == PoolKind::Max);
    picks && x.rank() >= 4 && x.storage().is_placeholder() && x.device().generates_kernels()
}

impl Context for Autocast {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, first) = (call.op(), call.inputs().first());
        let is_narrowed = first
            .is_some_and(|x| x.dtype() == DType::F32 && (is_product(op) || picks_features(op, x)))
            && call.marker::<Disabled>().is_none();
        if !is_narrowed {
            return call.proceed();
        }
        attributed_to(call.location(), || {
            let is_on_cpu = first.is_some_and(|x| *x.device() == Device::cpu());
            if let Some(op) = with_precision(op, Precision::Bf16)
                .filter(|_| is_on_cpu && self.dtype == DType::BF16)
            {
                return apply(&*op, call.inputs());
            }
            let narrowed =
                |x: &&Tensor| x.cast(if x.dtype() == DType::F32 { self.dtype } else { x.dtype() });
            let inputs = call.inputs().iter().map(narrowed).collect::<Result<Vec<_>>>()?;
            let outputs = call.proceed_with(&Vec::from_iter(&inputs))?;
            let widened = |(y, spec): (&Tensor, &Spec)| y.cast(spec.dtype());
            outputs.iter().zip(call.specs()).map(widened).collect()
        })
    }
}
