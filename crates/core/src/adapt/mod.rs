//! One traversal that reaches every tensor in a value.
//!
//! `#[derive(Adapt)]` tells how to rebuild a type from its fields. An *adaptor* is a closure that
//! tells what to do with one tensor. Neither knows the other, and device moves, casts, gradients,
//! optimisers and checkpoints are all adaptors.
//!
//! ```
//! use overdub::prelude::*;
//!
//! #[derive(Adapt)]
//! struct Scaled<T> {
//!     inner: T,
//!     factor: f64,
//! }
//!
//! let ones = Tensor::ones([2], DType::F32)?;
//! let model = Scaled { inner: vec![ones.clone(), ones], factor: 0.5 };
//! let pruned = model.adapt(|leaf| match leaf.path() {
//!     "inner.1" => leaf.tensor().full_like(0),
//!     _ => Ok(leaf.tensor().clone()),
//! })?;
//! assert_eq!(pruned.inner[1].to_vec::<f32>()?, [0.0, 0.0]);
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! A field that the traversal can't reach is a compile error, unless it has `#[adapt(skip)]`:
//!
//! ```compile_fail,E0277
//! #[derive(overdub::Adapt)]
//! struct Hidden {
//!     weights: std::sync::Mutex<overdub::Tensor>,
//! }
//! ```

mod containers;
mod outline;
mod pattern;
pub(crate) mod state;
mod summary;
mod ties;
mod vector;
mod walk;
mod wrappers;

use std::collections::BTreeMap;

pub use outline::{Outline, skipped};
pub use pattern::is_inside;
pub use state::State;
pub use summary::Summary;
pub use vector::{from_vector, to_vector};
pub(crate) use walk::{FieldPaths, field_paths};
pub use walk::{Leaf, Role, Walk, edit_parts, lend, lending, with_sizes};
pub use wrappers::{Frozen, Tied};

use crate::context::{attributed_to, caller};
use crate::error::{InOp, ensure};
use crate::ops::transfer;
use crate::{DType, Device, Result, Size, Tensor};

/// A value that can be rebuilt with other tensors in it. Derive it.
///
/// It covers tensors, tuples, arrays, `Option`, `Vec`, `Box`, maps, and plain data such as numbers
/// and strings. Floating-point tensors are parameters, unless they are in [`Frozen`] or [`State`].
#[diagnostic::on_unimplemented(
    message = "the tensors in `{Self}` can't be reached",
    note = "derive `Adapt` for it, or mark the field `#[adapt(skip)]` if it holds no tensor",
    note = "in place of a reference to a tensor, give a clone, which is cheap"
)]
pub trait Adapt: Sized {
    /// Rebuilds the value, passing each part through [`Walk::field`] or [`Walk::inner`].
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self>;

    /// An independent copy, with each tensor replaced by what `adaptor` makes of it.
    /// A [`Tied`] tensor is visited once.
    fn adapt(&self, mut adaptor: impl FnMut(Leaf<'_>) -> Result<Tensor>) -> Result<Self> {
        Walk::new(&mut adaptor).inner(self)
    }

    /// Returns a clone that shares no [`Tied`] parameter with the original. Parameters that are
    /// tied within the model stay tied within the clone. No elements are copied.
    fn deep_clone(&self) -> Result<Self> {
        self.adapt(walk::unchanged)
    }

    /// Returns every tensor, by its field path. A [`Tied`] tensor is listed under its first path.
    #[track_caller]
    fn tensors(&self) -> Result<BTreeMap<String, Tensor>> {
        let (mut tensors, line) = (BTreeMap::new(), caller());
        self.adapt(|leaf| {
            let earlier = tensors.insert(
                leaf.path().to_owned(),
                attributed_to(line, || leaf.tensor().passed_through()),
            );
            ensure!(earlier.is_none(), Invalid, "two tensors have the path `{}`", leaf.path());
            Ok(leaf.tensor().clone())
        })?;
        Ok(tensors)
    }

    /// Returns only the [`tensors`](Self::tensors) that are trained. For a model that is [`Frozen`]
    /// except for its adapters, saving these saves only the adapters.
    fn parameters(&self) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = self.tensors()?;
        self.adapt(|leaf| {
            if leaf.role() != Role::Parameter {
                tensors.remove(leaf.path());
            }
            Ok(leaf.tensor().clone())
        })?;
        Ok(tensors)
    }

    /// Returns a summary of the value's structure and sizes, which prints as a tree.
    fn summary(&self) -> Result<Summary> {
        let mut adaptor = walk::unchanged;
        let mut walk = Walk::new(&mut adaptor);
        walk.summary = Some(Summary::new());
        walk.inner(self)?;
        Ok(walk.summary.unwrap_or_else(Summary::new))
    }

    /// A copy on `device`. Views of one storage stay views of one copy of it.
    #[track_caller]
    fn to(&self, device: &Device) -> Result<Self> {
        let (mut tensors, line) = (Vec::new(), caller());
        self.adapt(|leaf| {
            tensors.push(attributed_to(line, || leaf.tensor().passed_through()));
            Ok(leaf.tensor().clone())
        })?;
        let mut moved = transfer::all(tensors, device)?.into_iter();
        self.adapt(|leaf| moved.next().map_or_else(|| leaf.tensor().to(device), Ok))
    }

    /// A copy whose floating-point tensors have the type `dtype`. Integers and masks keep theirs,
    /// and complex tensors get the [complex type](DType::complex) of that precision.
    #[track_caller]
    fn cast_floats(&self, dtype: DType) -> Result<Self> {
        let check = || {
            ensure!(dtype.is_float(), DType, "{dtype} isn't a floating-point type");
            Ok(())
        };
        check().in_op("cast_floats", &[])?;
        attributed_to(caller(), || {
            self.adapt(|leaf| match leaf.tensor() {
                tensor if tensor.dtype().is_float() => tensor.cast(dtype),
                tensor if tensor.dtype().is_complex() => tensor.cast(dtype.complex()),
                tensor => Ok(tensor.clone()),
            })
        })
    }
}

impl Adapt for Tensor {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.leaf(self, None)
    }
}

/// A `Size` in a compiled function's argument may vary from call to call, like the size of an axis.
impl Adapt for Size {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        Ok(walk.size(*self))
    }
}
