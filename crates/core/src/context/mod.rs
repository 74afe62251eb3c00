//! Running unchanged code under a *context*, which sees or replaces each of its ops.
//!
//! ```
//! use std::sync::Arc;
//! use std::sync::atomic::{AtomicUsize, Ordering};
//!
//! use overdub::context::{Call, Context, Outputs};
//! use overdub::prelude::*;
//!
//! #[derive(Default)]
//! struct Count(AtomicUsize);
//!
//! impl Context for Count {
//!     fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
//!         self.0.fetch_add(1, Ordering::Relaxed);
//!         call.proceed()
//!     }
//! }
//!
//! let x = Tensor::ones([3], DType::F32)?;
//! let count = Arc::new(Count::default());
//! within(count.clone(), || (&x * &x)?.exp())?;
//! assert_eq!(count.0.load(Ordering::Relaxed), 2);
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! The innermost context sees an op first. A context around [`grad`](crate::grad) sees the backward
//! pass too. It can change values but never derivative rules, so a context that replaces ops
//! belongs inside `grad`.

mod attach;
mod parts;
mod region;
pub(crate) mod seam;
mod stack;
mod trace;

use std::any::Any;
use std::sync::Arc;

pub use attach::Key;
pub(crate) use attach::{Attachments, Shared};
pub use region::{
    as_field, evaluating, is_training, marked, marker, path, region, training, with_paths,
};
pub use seam::Call;
pub use stack::{Handle, attributed_to, caller, is_intercepted, within, without_contexts};
pub(crate) use stack::{Line, Origin, innermost};
pub(crate) use trace::marker_in_trace;
pub use trace::{Site, TraceOrigin, is_tracing, trace};

use crate::Result;
pub use crate::batching::is_mapping;
use crate::op::Op;
pub use crate::op::Outputs;
pub use crate::tensor::Identity;

/// Something that every op inside [`within`] passes through.
pub trait Context: Any + Send + Sync {
    /// Produces the op's results, usually through [`Call::proceed`] or [`Call::recurse`].
    ///
    /// The results must match the op's own in number and shape. Ops that are made in this method go
    /// to the outer contexts: this context doesn't see them.
    fn intercept(&self, call: Call<'_>) -> Result<Outputs>;

    /// Chooses which ops [`intercept`](Self::intercept) gets. By default it gets each op as the
    /// program made it, so it sees a linear layer as one `affine`, and not as a product and a sum.
    ///
    /// A context that selects ops gets every one of them, even inside composites. A composite that
    /// contains a wanted op runs as its parts, and takes its derivative from them. Every other op
    /// bypasses the context without being decomposed.
    fn wants(&self, _op: &dyn Op) -> bool {
        true
    }
}

impl<C: Context + ?Sized> Context for Arc<C> {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        (**self).intercept(call)
    }

    fn wants(&self, op: &dyn Op) -> bool {
        (**self).wants(op)
    }
}

/// The [`marker`] of a backward pass. Its ops have the line and the path of their forward op.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Backward;
