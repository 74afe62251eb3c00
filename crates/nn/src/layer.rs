//! The `Layer` trait, and the helpers that attribute a layer's ops to a field path and source line.

use std::panic::Location;
use std::path::Path;

use overdub_core::adapt::Walk;
use overdub_core::context::{as_field, attributed_to, caller, marked, marker};
use overdub_core::{Adapt, Frozen, Result, Tensor, Tied};

/// A function from one tensor to another, with parameters. It must derive `Clone` and `Adapt`.
///
/// ```
/// use overdub::nn;
/// use overdub::prelude::*;
///
/// #[derive(Clone, Adapt)]
/// struct Residual(nn::Linear);
///
/// impl Layer for Residual {
///     fn forward(&self, x: &Tensor) -> Result<Tensor> {
///         x + self.0.forward(x)?.relu()
///     }
/// }
///
/// let layer = Residual(nn::Linear::new(4, 4)?);
/// assert_eq!(layer.forward(&Tensor::ones([2, 4], DType::F32)?)?.shape(), [2, 4]);
/// # Ok::<(), overdub::Error>(())
/// ```
pub trait Layer: sealed::Boxed + Send + Sync + 'static {
    /// Applies the layer, in evaluation mode unless it is inside
    /// [`training`](overdub_core::training).
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

mod sealed {
    use super::{Adapt, Layer, Result, Walk};

    /// `Clone` and `Adapt` in a form that a `dyn Layer` can have.
    #[diagnostic::on_unimplemented(message = "a layer must derive `Clone` and `Adapt`")]
    pub trait Boxed: std::any::Any {
        fn clone_boxed(&self) -> Box<dyn Layer>;
        fn rebuild_boxed(&self, walk: &mut Walk<'_>) -> Result<Box<dyn Layer>>;
    }

    impl<L: Layer + Adapt + Clone> Boxed for L {
        fn clone_boxed(&self) -> Box<dyn Layer> {
            Box::new(self.clone())
        }

        fn rebuild_boxed(&self, walk: &mut Walk<'_>) -> Result<Box<dyn Layer>> {
            Ok(Box::new(walk.inner(self)?))
        }
    }
}

impl dyn Layer {
    /// Returns a reference to the layer if its type is `L`.
    pub fn downcast_ref<L: Layer>(&self) -> Option<&L> {
        (self as &dyn std::any::Any).downcast_ref()
    }

    /// Returns a mutable reference to the layer if its type is `L`.
    pub fn downcast_mut<L: Layer>(&mut self) -> Option<&mut L> {
        (self as &mut dyn std::any::Any).downcast_mut()
    }
}

impl Clone for Box<dyn Layer> {
    fn clone(&self) -> Self {
        (**self).clone_boxed()
    }
}

impl Adapt for Box<dyn Layer> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        (**self).rebuild_boxed(walk)
    }
}

impl Layer for Box<dyn Layer> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        container(self, || (**self).forward(x))
    }
}

impl<L: Layer + Adapt + Clone> Layer for Frozen<L> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (**self).forward(x)
    }
}

impl<L: Layer + Adapt> Layer for Tied<L> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (**self).forward(x)
    }
}

/// The line that called the innermost container.
#[derive(Clone, Copy)]
struct CalledAt(&'static Location<'static>);

/// Returns the caller's line or, if the caller is a built-in container, the line that called it.
#[track_caller]
fn users_line() -> &'static Location<'static> {
    let line = caller();
    // Where `file!` is relative, Rust 1.89 still gives a generic layer's lines with the whole path.
    let is_ours = || {
        let holds_line = |ours| Path::new(line.file()).ancestors().any(|path| path.ends_with(ours));
        Path::new(file!()).parent().is_some_and(holds_line)
    };
    marker().filter(|_| is_ours()).map_or(line, |CalledAt(outer)| outer)
}

/// Runs a built-in layer, so that its ops have its field path and its caller's line.
#[track_caller]
pub(crate) fn scoped<L, R>(layer: &L, body: impl FnOnce() -> R) -> R {
    let line = users_line();
    as_field(layer, || attributed_to(line, body))
}

/// Runs a container. A user's layer inside it still reports its own lines.
#[track_caller]
pub(crate) fn container<L, R>(layer: &L, body: impl FnOnce() -> R) -> R {
    let line = CalledAt(users_line());
    as_field(layer, || marked(line, body))
}
