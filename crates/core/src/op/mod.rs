//! Ops as values: the [`Op`] trait, and the built-in ops as contexts and back ends see them.
//! The functions that programs call are methods of [`Tensor`], and in [`ops`](crate::ops).
//!
//! An op of your own makes a function visible to contexts, and can give it a derivative:
//!
//! ```
//! use overdub::op::{self, Forward, Op, Outputs, Derivative, Spec};
//! use overdub::prelude::*;
//!
//! /// Rounds down, but passes gradients through as if it hadn't.
//! #[derive(Clone, Debug)]
//! struct Quantize;
//!
//! impl Op for Quantize {
//!     fn name(&self) -> &str {
//!         "quantize"
//!     }
//!
//!     fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
//!         let [x] = op::exactly(inputs)?;
//!         Ok(Spec::like(x).into())
//!     }
//!
//!     fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
//!         Ok(Some(inputs[0].floor()?.into()))
//!     }
//!
//!     fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
//!         Ok(Some(Derivative::new().elementwise(0, |dy| Ok(dy.clone()))))
//!     }
//! }
//!
//! let x = Tensor::from_vec(vec![2.5f32], [])?;
//! let (y, slope) = value_and_grad(&x, |x| op::apply(&Quantize, &[x])?.one()? * 3.0)?;
//! assert_eq!((y.item::<f32>()?, slope.item::<f32>()?), (6.0, 3.0));
//! # Ok::<(), overdub::Error>(())
//! ```

mod batch;
pub(crate) mod derivative;
mod functions;
mod in_place;
mod outputs;
mod primitive;

use std::any::Any;
use std::fmt::Debug;

pub use batch::Batch;
pub use derivative::{Derivative, Forward};
pub use in_place::{InPlace, apply_in_place, runs_in_place};
pub use outputs::{Outputs, Spec};
pub use primitive::*;

pub use crate::adapt::state::{ReadState, WriteState};
pub use crate::batching::Mapped;
pub use crate::context::seam::{apply, apply_into};
use crate::context::{attributed_to, caller};
pub use crate::identity::Signature;
pub use crate::ops::scalar::{Accuracy, InOnnx, Properties, Sign, Trend};
pub use crate::ops::types::*;
pub use crate::random::keys::{NextKey, SetNextKey};
pub use crate::random::multinomial::Multinomial;
use crate::{Error, ErrorKind, Result, Size, Tensor};

/// An operation on tensors, as a value. It holds parameters, but never tensors.
///
/// An op must be `Clone`. It needs a kernel in the back end, or [`decompose`](Self::decompose), or
/// [`evaluate`](Self::evaluate). To be differentiated it needs [`derivative`](Self::derivative) or
/// `decompose`. Those three are only called with inputs that [`infer`](Self::infer) accepted.
pub trait Op: erased::Value + Debug + Send + Sync {
    /// Returns the op's readable name, in lower case.
    fn name(&self) -> &str;

    /// Validates the inputs, and tells what the results will be. It reads no element, so an axis that
    /// depends on their values is [`Size::UNKNOWN`].
    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>>;

    /// Computes the same results from simpler ops, which are called its parts. A primitive returns
    /// `None`.
    fn decompose(&self, _inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(None)
    }

    /// Computes the results without a back end's kernel. No context sees inside this method, so it
    /// may read the inputs' elements, and it is never differentiated.
    fn evaluate(&self, _inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(None)
    }

    /// The rule for gradients and tangents, written in ops so that it can be differentiated in turn.
    /// Without one, the op is decomposed.
    fn derivative(&self, _forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        Ok(None)
    }

    /// The rule for [`vmap`](crate::vmap), which computes the results for a whole batch of samples.
    /// [`Batch`] has the usual rules, each as one call. At least one input is batched, unless the op
    /// is an [effect](Self::is_effect).
    ///
    /// Without a rule, the op's parts are batched, or it runs once for each sample if it has none.
    /// Either way it keeps its derivative. An effect without a rule is refused.
    fn batch(&self, _batch: &Batch<'_>) -> Result<Option<Outputs>> {
        Ok(None)
    }

    /// Whether its integer results stand for real numbers, as quantised levels do. Other integers are
    /// constants, so an op that only makes those is never asked for its [`derivative`](Self::derivative).
    fn encodes_reals(&self) -> bool {
        false
    }

    /// Returns a copy of the op with `replace` applied to each [`Size`] in its settings. An op that
    /// holds a size must implement this, since a graph uses it to supply the sizes of each call.
    fn map_sizes(&self, _replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        None
    }

    /// Whether the op's decomposition would lose too much precision in 16 bits. If so, it gets
    /// 16-bit inputs as `f32`, and the results are rounded once.
    fn accumulates(&self) -> bool {
        false
    }

    /// Whether its own methods handle complex inputs and results. Otherwise, the seam rewrites a
    /// built-in op on complex tensors as real ops, and refuses any other.
    fn takes_complex(&self) -> bool {
        false
    }

    /// Whether it reads or changes something besides its inputs, so that it must not be cached,
    /// repeated or dropped.
    fn is_effect(&self) -> bool {
        false
    }

    /// Returns how many leading inputs the results can overwrite when [`apply_in_place`] is given
    /// them. If this isn't 0, the op must have exactly that many results.
    fn donated(&self) -> usize {
        0
    }

    /// Returns a key that is equal only for ops that compute the same thing, so that a repeated
    /// call can be eliminated. With a derived `Hash`, return `Some(Signature::of(self))`. An op
    /// without a signature is never eliminated as a repeat.
    fn signature(&self) -> Option<Signature> {
        None
    }
}

mod erased {
    use super::{Any, Op};

    #[diagnostic::on_unimplemented(message = "an op must derive `Clone`")]
    pub trait Value: Any {
        fn boxed(&self) -> Box<dyn Op>;
    }

    impl<T: Op + Clone> Value for T {
        fn boxed(&self) -> Box<dyn Op> {
            Box::new(self.clone())
        }
    }
}

impl dyn Op {
    /// Whether the op is a `T`.
    pub fn is<T: Op>(&self) -> bool {
        self.downcast_ref::<T>().is_some()
    }

    /// The op, if it is a `T`.
    #[inline]
    pub fn downcast_ref<T: Op>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}

impl ToOwned for dyn Op {
    type Owned = Box<dyn Op>;

    fn to_owned(&self) -> Box<dyn Op> {
        self.boxed()
    }
}

impl Clone for Box<dyn Op> {
    fn clone(&self) -> Self {
        (**self).boxed()
    }
}

/// The inputs as an array, or an error if there aren't `N`.
#[inline]
pub fn exactly<'a, const N: usize>(inputs: &[&'a Tensor]) -> Result<[&'a Tensor; N]> {
    inputs.try_into().map_err(|_| {
        Error::new(ErrorKind::Invalid, format!("expected {N} inputs, not {}", inputs.len()))
    })
}

/// Runs a function that is written in ops, so that they have its caller's line, and so that an error
/// in it names the function and its inputs.
#[track_caller]
pub fn function<R>(name: &str, inputs: &[&Tensor], body: impl FnOnce() -> Result<R>) -> Result<R> {
    let line = caller();
    attributed_to(line, body).map_err(|error| error.in_op_at(name, inputs, line))
}

/// Applies an op that has one result.
#[inline]
#[track_caller]
pub(crate) fn run(op: &dyn Op, inputs: &[&Tensor]) -> Result<Tensor> {
    apply(op, inputs)?.one()
}
