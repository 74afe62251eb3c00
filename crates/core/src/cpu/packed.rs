//! Keeping packed weights with their storage, until that is written in place.
//!
//! They are kept from the second time that a kernel meets the same weights. A training step meets
//! most only once, so it holds no packed form for longer than it uses it.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use super::memory::uses_of;
use crate::layout::Layout;
use crate::op::ConvPass;
use crate::{Result, Tensor};

/// The views of one storage that are remembered. Further ones are packed on every call.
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
    Product,
    Lstm { for_gradient: bool },
}

/// What `pack` makes of `weights`, unless this is the first time that they serve this purpose.
pub(super) fn kept<P: Any + Send + Sync>(
    weights: &Tensor,
    purpose: Purpose,
    pack: impl FnOnce() -> Result<P>,
) -> Result<Option<Arc<P>>> {
    let mut uses = uses_of(weights.storage())?.0.lock().unwrap_or_else(PoisonError::into_inner);
    let is_same = |used: &&mut Use| used.purpose == purpose && used.view == *weights.layout();
    let Some(earlier) = uses.iter_mut().find(is_same) else {
        if uses.len() < MAX_VIEWS {
            uses.push(Use { view: weights.layout().clone(), purpose, kept: None });
        }
        return Ok(None);
    };
    if earlier.kept.is_none() {
        earlier.kept = Some(Arc::new(pack()?));
    }
    Ok(earlier.kept.clone().and_then(|kept| kept.downcast().ok()))
}
