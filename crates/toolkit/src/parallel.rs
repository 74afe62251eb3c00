//! Reading many files at once, on the kernels' threads.

use overdub_core::{ErrorKind, Result};
use overdub_kernels::threads;

/// Applies `work` to every item in parallel, and returns the results in the items' order.
///
/// An item that runs out of memory is tried again once the others are done, so that whether a file
/// is used doesn't depend on what the other threads happened to hold.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Vec<Result<R>> {
    let retry = |(result, item): (Result<R>, &T)| match result {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => work(item),
        result => result,
    };
    threads::map(items, &work).into_iter().zip(items).map(retry).collect()
}
