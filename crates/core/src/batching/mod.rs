//! `vmap`: a context that runs a function of one sample on a whole batch.
//!
//! The function holds *samples*: placeholders with one sample's shape, behind which lies the whole
//! batch. A placeholder has no elements, so nothing can mistake one sample's values for all, and an
//! op that bypasses the context fails.

mod level;
mod mapped;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use level::is_mapping;
pub(crate) use level::{Level, Moment, without_attachments};
pub use mapped::Mapped;

use crate::adapt::Leaf;
use crate::context::{attributed_to, caller};
use crate::error::ensure;
use crate::op::function;
use crate::{Adapt, Error, ErrorKind, Result, Size, Tensor, within};

/// Calls `function` on each slice of `batch` along the first axis, and stacks the results. It gives
/// what a loop would, but each op runs once, on the whole batch.
///
/// The argument and the result may be any [`Adapt`] values. Every tensor in the argument is mapped,
/// and whatever else `function` uses is shared by all samples. Calls nest, and combine with
/// derivatives and with compiling in either order.
///
/// ```
/// use overdub::prelude::*;
///
/// let weight = Tensor::from_vec(vec![1.0f32, 2.0], [2])?;
/// let xs = Tensor::from_vec(vec![1.0f32, 0.0, 3.0, 4.0], [2, 2])?;
/// let each = overdub::vmap(&xs, |x| grad(&weight, |weight| weight.matmul(x)?.square()))?;
/// assert_eq!(each.to_vec::<f32>()?, [2.0, 0.0, 66.0, 88.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
///
/// Each sample draws its own random numbers. It is an error for `function` to read the elements of
/// a tensor that differs between samples, to make one whose size depends on them, or to write
/// running state that is neither in its argument nor made by it.
#[track_caller]
pub fn vmap<T: Adapt, U: Adapt>(batch: &T, function: impl FnOnce(&T) -> Result<U>) -> Result<U> {
    let (line, mut entry) = (caller(), Entry::new());
    let sample = attributed_to(line, || batch.adapt(|leaf| entry.sample(leaf)))?;
    let level = entry.level()?;
    let result = within(level, || function(&sample))?;
    attributed_to(line, || {
        if !entry.states.is_empty() {
            let last = sample.tensors()?;
            batch.adapt(|leaf| entry.write_back(level, leaf, &last))?;
        }
        result.adapt(|leaf| level.batched(leaf.tensor()))
    })
}

/// Turns the argument of a [`vmap`] into one sample of it.
struct Entry {
    start: Moment,
    size: Option<Size>,
    /// The first value of each piece of running state, by path.
    states: BTreeMap<String, Tensor>,
}

impl Entry {
    fn new() -> Self {
        Self { start: Moment::advance(), size: None, states: BTreeMap::new() }
    }

    fn sample(&mut self, leaf: Leaf<'_>) -> Result<Tensor> {
        let (batch, path) = (leaf.tensor(), leaf.path());
        function("vmap", &[batch], || {
            let name = || if path.is_empty() { "the tensor".into() } else { format!("`{path}`") };
            let advice = "to share a tensor, use it from outside the function";
            ensure!(batch.rank() > 0, Invalid, "{} has no axis to map; {advice}", name());
            let found = batch.dims()[0];
            let size = *self.size.get_or_insert(found);
            ensure!(
                found.must_equal(size),
                Invalid,
                "{} has {found} samples, but those before it have {size}; {advice}",
                name()
            );
            if leaf.state().is_some() {
                self.states.insert(path.to_owned(), batch.clone());
            }
            Level { start: self.start, size }.sample(batch.passed_through())
        })
    }

    #[track_caller]
    fn level(&self) -> Result<Level> {
        match self.size {
            Some(size) => Ok(Level { start: self.start, size }),
            None => {
                Err(Error::new(ErrorKind::Invalid, "there is no tensor to map").in_op("vmap", &[]))
            }
        }
    }

    /// If `leaf` is running state that the function changed, stores each sample's last value there.
    fn write_back(
        &self,
        level: Level,
        leaf: Leaf<'_>,
        last: &BTreeMap<String, Tensor>,
    ) -> Result<Tensor> {
        if let Some(state) = leaf.state() {
            let (old, new) = (&self.states[leaf.path()], level.batched(&last[leaf.path()])?);
            if !(new.storage().is(old.storage()) && Arc::ptr_eq(&new.view, &old.view)) {
                state.set(&new)?;
            }
        }
        Ok(leaf.tensor().clone())
    }
}
