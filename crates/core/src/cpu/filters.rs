//! Keeping a convolution's packed weights with their storage, which is safe because it never changes.
//!
//! They are kept from the second time that a pass meets the same weights. A training step meets each
//! only once, so it holds no packed form for longer than it uses it.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use overdub_kernels::Float;
use overdub_kernels::conv::Filter;

use super::memory::{dense, filters_of};
use crate::layout::Layout;
use crate::op::ConvPass;
use crate::{Result, Tensor};

/// The views of one storage that are remembered. Further ones are packed on every call.
const MAX_VIEWS: usize = 256;

/// The views of one storage that have been used as weights.
#[derive(Default)]
pub(super) struct Filters(Mutex<Vec<Use>>);

struct Use {
    view: Layout,
    pass: ConvPass,
    kept: Option<Arc<dyn Any + Send + Sync>>,
}

/// Calls `kernel` with `weights` as a filter, whose axes are stored in `order`.
pub(super) fn with_filter<T: Float, R>(
    weights: &Tensor,
    order: &[usize],
    pass: ConvPass,
    kernel: impl FnOnce(&Filter<'_, T>) -> Result<R>,
) -> Result<R> {
    match kept::<T>(weights, order, pass)?.as_deref().and_then(|kept| kept.downcast_ref()) {
        Some(filter) => kernel(filter),
        None => kernel(&Filter::new(&dense(weights, order)?)),
    }
}

fn kept<T: Float>(
    weights: &Tensor,
    order: &[usize],
    pass: ConvPass,
) -> Result<Option<Arc<dyn Any + Send + Sync>>> {
    let mut uses = filters_of(weights.storage())?.0.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(earlier) =
        uses.iter_mut().find(|used| used.pass == pass && used.view == *weights.layout())
    else {
        if uses.len() < MAX_VIEWS {
            uses.push(Use { view: weights.layout().clone(), pass, kept: None });
        }
        return Ok(None);
    };
    if earlier.kept.is_none() {
        earlier.kept = Some(Arc::new(Filter::<'static, T>::kept(&dense(weights, order)?)?));
    }
    Ok(earlier.kept.clone())
}
