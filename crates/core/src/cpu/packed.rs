//! A cache of packed weights, which is kept with their storage. Storage that its owner may change
//! has no cache, and writing in place clears it.
//!
//! Packed weights are cached from the second time that a kernel uses the same weights. A training
//! step uses most weights only once, so it holds no packed form for longer than it needs it.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::memory::{may_change, uses_of};
use crate::layout::Layout;
use crate::op::{CellKind, ConvPass, Precision};
use crate::{Result, Tensor};

/// The most views of one storage that are remembered. Further views are packed on every call.
const MAX_VIEWS: usize = 256;

/// The views of one storage that have been used as weights.
#[derive(Default)]
pub(super) struct Uses(Mutex<Vec<Use>>);

struct Use {
    view: Layout,
    purpose: Purpose,
    kept: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Convolution(ConvPass),
    Product(Precision),
    IntegerProduct,
    Recurrence { kind: CellKind, for_gradient: bool },
}

/// Returns the cached packed form of `weights`, calling `pack` to make it if needed. Returns `None`
/// the first time that the weights are used for this purpose, or if they can't be cached.
pub(super) fn kept<P: Any + Send + Sync>(
    weights: &Tensor,
    purpose: Purpose,
    pack: impl FnOnce() -> Result<P>,
) -> Result<Option<Arc<P>>> {
    kept_if(weights, purpose, || pack().map(Some))
}

/// Like [`kept`], but `pack` may decline by returning `None`. It is then called again next time.
pub(super) fn kept_if<P: Any + Send + Sync>(
    weights: &Tensor,
    purpose: Purpose,
    pack: impl FnOnce() -> Result<Option<P>>,
) -> Result<Option<Arc<P>>> {
    if may_change(weights.storage()) {
        return Ok(None);
    }
    let mut uses = uses_of(weights.storage())?.0.lock().unwrap_or_else(PoisonError::into_inner);
    let is_same = |used: &&mut Use| used.purpose == purpose && used.view == *weights.layout();
    let Some(earlier) = uses.iter_mut().find(is_same) else {
        if uses.len() < MAX_VIEWS {
            uses.push(Use { view: weights.layout().clone(), purpose, kept: None });
        }
        return Ok(None);
    };
    if earlier.kept.is_none() {
        earlier.kept = pack()?.map(|packed| Arc::new(packed) as _);
    }
    Ok(earlier.kept.clone().and_then(|kept| kept.downcast().ok()))
}

/// The process-wide limit, in bytes, on packed weights that are optional for their matrix products.
///
/// Packing pays while a model's weights stay in the processor's caches, and this is about the most that
/// those hold. A larger model waits on memory either way.
const SPARE_BYTES: usize = 48 << 20;
static SPARE_BYTES_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// A share of [`SPARE_BYTES`], which is released when this value is dropped.
pub(super) struct Allowance(usize);

impl Allowance {
    pub(super) fn claim(bytes: usize) -> Option<Self> {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= SPARE_BYTES);
        let claimed = SPARE_BYTES_IN_USE.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add);
        claimed.ok().map(|_| Self(bytes))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        SPARE_BYTES_IN_USE.fetch_sub(self.0, Ordering::Relaxed);
    }
}
