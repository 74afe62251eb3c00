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
//! pass too, and changes values but never rules, so one that replaces ops belongs inside `grad`.

mod attach;
mod region;
mod rehearsal;
pub(crate) mod seam;
mod stack;

use std::sync::Arc;

pub use attach::Key;
pub(crate) use attach::{Attachments, Shared};
pub use region::{as_field, is_training, marked, marker, path, region, training, with_paths};
pub use rehearsal::{Birthplace, Site, rehearse};
pub use seam::Call;
pub(crate) use stack::Origin;
pub use stack::{Handle, attributed_to, caller, is_intercepted, within, without_contexts};

use crate::Result;
pub use crate::op::Outputs;
pub use crate::tensor::Identity;

/// Something that every op inside [`within`] passes through.
pub trait Context: Send + Sync + 'static {
    /// Produces the op's results, usually through [`Call::proceed`] or [`Call::recurse`].
    ///
    /// The results must be as many, and of the same shapes, as the op's own. Ops made in here go
    /// outwards: this context doesn't see them.
    fn intercept(&self, call: Call<'_>) -> Result<Outputs>;
}

impl<C: Context + ?Sized> Context for Arc<C> {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        (**self).intercept(call)
    }
}

/// The [`marker`] of a backward pass. Its ops have the line and the path of their forward op.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Backward;
