//! Sharing out work on photos.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use overdub_core::{ErrorKind, Result};

/// The results in the items' order, from as many threads as the kernels have. Those rest meanwhile,
/// which is faster than having both compete for the cores.
///
/// An item that runs out of memory is tried again once the others are done, so that whether a photo
/// is used doesn't depend on what the other threads happened to hold.
pub(crate) fn map<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Vec<Result<R>> {
    let next = AtomicUsize::new(0);
    let share = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(indices.map_while(|index| Some((index, work(items.get(index)?)))))
    };
    let mut results = thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        let start = |_| thread::Builder::new().spawn_scoped(scope, share).ok();
        let helpers =
            Vec::from_iter((1..overdub_core::threads().min(items.len())).map_while(start));
        let mut results = share();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|&(index, _)| index);
    let retry = |(index, result): (usize, Result<R>)| match result {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => work(&items[index]),
        result => result,
    };
    results.into_iter().map(retry).collect()
}
