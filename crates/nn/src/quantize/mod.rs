//! Making a trained model smaller and faster on a CPU.
//!
//! [`weights`] stores the weights in fewer bits, which speeds up whatever waits on memory, as
//! decoding does. A [`Calibration`] also quantises the activations, so that products run in integers.
//!
//! ```
//! use overdub::nn::{Linear, Sequential};
//! use overdub::prelude::*;
//! use overdub::quantize::Calibration;
//!
//! let net = Sequential::new().then(Linear::new(64, 32)?).then(Linear::new(32, 4)?);
//! let batch = overdub::random::uniform([100, 64], DType::F32)?;
//!
//! let calibration = Calibration::new(&net)?;
//! within(calibration.clone(), || net.forward(&batch))?;
//! let small = calibration.quantize(&net)?;
//!
//! let fast = overdub::compile(|x| small.forward(x));
//! assert!((fast.call(&batch)? - net.forward(&batch))?.abs()?.max(..)?.item::<f32>()? < 0.05);
//! # Ok::<(), overdub::Error>(())
//! ```

mod calibration;
mod quantized;

pub use calibration::Calibration;
use overdub_core::adapt::{Leaf, Role};
use overdub_core::context::{attributed_to, caller};
use overdub_core::op::{ConvPass, Convolution, Fused, MatMul, Op};
use overdub_core::{Adapt, DType, Narrow, Result, Tensor};
pub use quantized::Quantized;

/// Returns the model with each float matrix [narrowed](Tensor::narrowed), and its other floats as `f32`.
///
/// Those matrices are the weights of its linear layers and its tables of embeddings. The model must
/// be on the CPU.
#[track_caller]
pub fn weights<M: Adapt>(model: &M, format: Narrow) -> Result<M> {
    let narrow = |leaf: Leaf<'_>| match leaf.tensor() {
        x if !x.dtype().is_float() => Ok(x.clone()),
        x if x.rank() == 2 && leaf.role() != Role::State => {
            x.narrowed(format).map_err(|error| error.in_part(format_args!("`{}`", leaf.path())))
        }
        x => x.cast(DType::F32),
    };
    attributed_to(caller(), || model.adapt(narrow))
}

/// For a product that could run in integers, returns the axis of its second input along which its
/// output channels lie.
fn output_axis(op: &dyn Op, inputs: &[&Tensor]) -> Option<usize> {
    let product = op.downcast_ref().map_or(op, Fused::product);
    match product.downcast_ref::<Convolution>() {
        // A depthwise convolution has too few terms to gain.
        Some(op) => (op.pass == ConvPass::Forward
            && (op.weight[1] > 1 || op.options.group_count() == 1))
            .then_some(0),
        None => (product.is::<MatMul>() && inputs[1].rank() == 2).then_some(1),
    }
}
