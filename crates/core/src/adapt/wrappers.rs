//! Wrappers that change how parameters are trained: tied together, or not at all.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::is_inside;
use super::ties::Place;
use super::walk::{Cells, Walk, unchanged};
use crate::error::ensure;
use crate::{Adapt, Result, Tensor};

/// A parameter that stands in several places of a model.
///
/// Clones of one `Tied` within a model are one parameter: adaptors visit it once, its gradient is
/// the sum over its uses, and it is moved, saved and updated once. It may not hold running state.
///
/// A clone of a whole model has the same ties. So two that stand in one larger model are an error, unless
/// one is a [`deep_clone`](Adapt::deep_clone).
///
/// ```
/// use overdub::prelude::*;
///
/// let w = Tied::new(Tensor::ones([], DType::F32)?);
/// let (first, _) = grad(&(w.clone(), w), |(a, b)| &**a + &**b)?;
/// assert_eq!(first.item::<f32>()?, 2.0);
/// # Ok::<(), overdub::Error>(())
/// ```
pub struct Tied<T = Tensor> {
    value: Arc<T>,
    place: Place,
}

impl<T> Tied<T> {
    /// A new parameter, tied to its own clones and to nothing else.
    pub fn new(value: T) -> Self {
        Self { value: Arc::new(value), place: Place::FIRST }
    }
}

impl<T> Clone for Tied<T> {
    fn clone(&self) -> Self {
        Self { value: Arc::clone(&self.value), place: self.place.cloned() }
    }
}

impl<T> Deref for Tied<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: fmt::Debug> fmt::Debug for Tied<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tied").field(&self.value).finish()
    }
}

impl<T: Adapt + 'static> Adapt for Tied<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        let (address, place) = (Arc::as_ptr(&self.value).addr(), self.place);
        walk.tie_log.push(address, place);
        if let Some(&(frozen, number, ref rebuilt)) = walk.ties.get(&address)
            && let Some(value) = rebuilt.downcast_ref::<Arc<T>>().cloned()
        {
            let path = &walk.path;
            ensure!(
                frozen == walk.is_frozen(),
                Invalid,
                "`{path}` is frozen in only some of its tied places; to untie a clone of a model, use `deep_clone`"
            );
            walk.hashed(&number);
            return Ok(Self { value, place });
        }
        let outer = std::mem::replace(&mut walk.tied, true);
        let value = Arc::new(walk.inner(&*self.value)?);
        walk.tied = outer;
        walk.ties
            .insert(address, (walk.is_frozen(), walk.ties.len(), Box::new(Arc::clone(&value))));
        Ok(Self { value, place })
    }
}

/// A part of a model that isn't trained. It is still moved, cast and saved.
///
/// Its parameters get no gradient, and its running state is never written.
#[derive(Clone, Debug)]
pub struct Frozen<T = Tensor> {
    value: T,
    freeze: Freeze,
}

/// Which parts are frozen.
#[derive(Clone, Debug, Hash)]
pub(super) enum Freeze {
    All,
    Only(Arc<[String]>),
    Except(Arc<[String]>),
}

impl Freeze {
    pub(super) fn covers(&self, path: &str) -> bool {
        let is_named =
            |patterns: &[String]| patterns.iter().any(|pattern| is_inside(path, pattern));
        match self {
            Self::All => true,
            Self::Only(patterns) => is_named(patterns),
            Self::Except(patterns) => !is_named(patterns),
        }
    }
}

impl<T: Adapt> Frozen<T> {
    /// Freezes `value`.
    pub fn new(value: T) -> Self {
        marked(Self { value, freeze: Freeze::All })
    }

    /// Freezes only the parts at these field paths, as for the early layers of a network whose fields
    /// are private. A `*` in a path stands for any text. A path that has no tensor is an error.
    ///
    /// ```
    /// use overdub::nn::{Linear, Sequential};
    /// use overdub::prelude::*;
    ///
    /// let net = Sequential::new().then(Linear::new(2, 2)?).then(Linear::new(2, 1)?);
    /// let net = Frozen::only(net, ["0"])?;
    /// let gradients = grad(&net, |net| net.forward(&Tensor::ones([2], DType::F32)?))?.tensors()?;
    /// assert_eq!(gradients["0.bias"].to_vec::<f32>()?, [0.0, 0.0]);
    /// assert_eq!(gradients["1.bias"].to_vec::<f32>()?, [1.0]);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    pub fn only(value: T, paths: impl IntoIterator<Item: Into<String>>) -> Result<Self> {
        Self::partly(value, paths.into_iter().map(Into::into).collect(), Freeze::Only)
    }

    /// Freezes everything but the parts at these field paths, which are written as for [`only`](Self::only).
    /// `Frozen::except(model, ["*.lora_*"])` trains only a model's adapters.
    pub fn except(value: T, paths: impl IntoIterator<Item: Into<String>>) -> Result<Self> {
        Self::partly(value, paths.into_iter().map(Into::into).collect(), Freeze::Except)
    }

    fn partly(
        value: T,
        patterns: Arc<[String]>,
        freeze: fn(Arc<[String]>) -> Freeze,
    ) -> Result<Self> {
        let tensors = value.tensors()?;
        for pattern in patterns.iter() {
            let is_there = tensors.keys().any(|path| is_inside(path, pattern));
            ensure!(is_there, Invalid, "there is no tensor at `{pattern}`");
        }
        let frozen = marked(Self { value, freeze: freeze(patterns) });
        // Freezing may have covered only some places of a tied parameter. A traversal checks that.
        frozen.tensors().map(|_| frozen)
    }

    /// Unfreezes the value and returns it.
    pub fn into_inner(self) -> T {
        marked(self.value)
    }
}

/// Tells each cell of running state whether it is inside a `Frozen`, so that frozen state ignores
/// writes however its layer is called.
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
        &self.value
    }
}

impl<T: Adapt> Adapt for Frozen<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.hashed(&self.freeze);
        walk.freezes.push((self.freeze.clone(), walk.path.len()));
        let value = walk.inner(&self.value)?;
        walk.freezes.pop();
        Ok(Self { value, freeze: self.freeze.clone() })
    }
}
