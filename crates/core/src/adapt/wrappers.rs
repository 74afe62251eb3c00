//! Wrappers that change how parameters are trained: tied together, or not at all.

use std::ops::Deref;
use std::sync::Arc;

use super::walk::{Cells, Walk, unchanged};
use crate::error::ensure;
use crate::{Adapt, Result, Tensor};

/// A parameter that stands in several places of a model.
///
/// Clones of one `Tied` within a model are one parameter: adaptors visit it once, its gradient is
/// the sum over its uses, and it is moved, saved and updated once. It may not hold running state.
///
/// ```
/// use overdub::prelude::*;
///
/// let w = Tied::new(Tensor::ones([], DType::F32)?);
/// let (first, _) = grad(&(w.clone(), w), |(a, b)| &**a + &**b)?;
/// assert_eq!(first.item::<f32>()?, 2.0);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Debug)]
pub struct Tied<T = Tensor>(Arc<T>);

impl<T> Tied<T> {
    /// A new parameter, tied to its own clones and to nothing else.
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Clone for Tied<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Deref for Tied<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Adapt + 'static> Adapt for Tied<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        let address = Arc::as_ptr(&self.0).addr();
        if let Some(&(frozen, number, ref rebuilt)) = walk.ties.get(&address)
            && let Some(rebuilt) = rebuilt.downcast_ref::<Self>().cloned()
        {
            let path = &walk.path;
            ensure!(
                frozen == walk.frozen,
                Invalid,
                "`{path}` is frozen in only some of its tied places"
            );
            walk.setting(&number);
            return Ok(rebuilt);
        }
        let outer = std::mem::replace(&mut walk.tied, true);
        let rebuilt = Self::new(walk.inner(&*self.0)?);
        walk.tied = outer;
        walk.ties.insert(address, (walk.frozen, walk.ties.len(), Box::new(rebuilt.clone())));
        Ok(rebuilt)
    }
}

/// A part of a model that isn't trained. It is still moved, cast and saved.
///
/// Its parameters get no gradient, and its running state is never written.
#[derive(Clone, Debug)]
pub struct Frozen<T = Tensor>(T);

impl<T: Adapt> Frozen<T> {
    /// Freezes `value`.
    pub fn new(value: T) -> Self {
        marked(Self(value))
    }

    /// Thaws it.
    pub fn into_inner(self) -> T {
        marked(self.0)
    }
}

/// Tells each cell of running state whether it is inside a `Frozen`, so that it knows however its
/// layer comes to be called.
fn marked<T: Adapt>(value: T) -> T {
    let mut adaptor = unchanged;
    let mut walk = Walk::new(&mut adaptor);
    walk.cells = Cells::Mark;
    // Only a malformed tie fails, and it fails again, visibly, in the next traversal.
    _ = walk.inner(&value);
    value
}

impl<T> Deref for Frozen<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Adapt> Adapt for Frozen<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        let outer = std::mem::replace(&mut walk.frozen, true);
        let rebuilt = walk.inner(&self.0)?;
        walk.frozen = outer;
        Ok(Self(rebuilt))
    }
}
