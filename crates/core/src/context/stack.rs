//! Each thread's current contexts, regions and line, and scopes that change them.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::Context;
use super::region::Region;

pub(crate) type Line = &'static Location<'static>;

/// A context, and those outside it.
pub(super) struct Frame<C: ?Sized = dyn Context> {
    pub(super) outer: Option<Arc<Frame>>,
    pub(super) context: C,
}

pub(super) struct Current {
    pub(super) contexts: RefCell<Option<Arc<Frame>>>,
    pub(super) regions: RefCell<Option<Arc<Region>>>,
    /// The line that ops report instead of their own caller's.
    pub(super) line: Cell<Option<Line>>,
}

thread_local! {
    static CURRENT: Current = const {
        Current { contexts: RefCell::new(None), regions: RefCell::new(None), line: Cell::new(None) }
    };
}

/// Reads this thread's state. A thread that is shutting down has none, and gets the default.
#[inline]
pub(super) fn current<R: Default>(read: impl FnOnce(&Current) -> R) -> R {
    CURRENT.try_with(read).unwrap_or_default()
}

/// Runs `body` with one part of the state replaced, and puts it back even if `body` panics.
#[inline]
fn replacing<T: Default, R>(swap: fn(&Current, T) -> T, value: T, body: impl FnOnce() -> R) -> R {
    struct Restore<T: Default>(fn(&Current, T) -> T, T);

    impl<T: Default> Drop for Restore<T> {
        #[inline]
        fn drop(&mut self) {
            current(|current| self.0(current, std::mem::take(&mut self.1)));
        }
    }

    let _restore = Restore(swap, current(|current| swap(current, value)));
    body()
}

#[inline]
pub(super) fn with_contexts<R>(contexts: Option<Arc<Frame>>, body: impl FnOnce() -> R) -> R {
    replacing(|current, contexts| current.contexts.replace(contexts), contexts, body)
}

pub(super) fn with_regions<R>(regions: Option<Arc<Region>>, body: impl FnOnce() -> R) -> R {
    replacing(|current, regions| current.regions.replace(regions), regions, body)
}

#[inline]
pub(super) fn contexts() -> Option<Arc<Frame>> {
    current(|current| current.contexts.borrow().clone())
}

/// Returns the innermost active context of type `C`.
pub(crate) fn innermost<C: Context + Copy>() -> Option<C> {
    std::iter::successors(contexts().as_deref(), |frame| frame.outer.as_deref())
        .find_map(|frame| (&frame.context as &dyn Any).downcast_ref().copied())
}

pub(super) fn regions() -> Option<Arc<Region>> {
    current(|current| current.regions.borrow().clone())
}

/// Runs `body` with every op that it makes on this thread passing through `context`.
pub fn within<R>(context: impl Context, body: impl FnOnce() -> R) -> R {
    with_contexts(Some(Arc::new(Frame { outer: contexts(), context })), body)
}

/// Whether an op made here would pass through any context.
pub fn is_intercepted() -> bool {
    contexts().is_some()
}

/// Runs `body` with its ops going straight to their back end. Use it for arithmetic on sizes and
/// other constants, which contexts shouldn't see.
pub fn without_contexts<R>(body: impl FnOnce() -> R) -> R {
    with_contexts(None, body)
}

/// Runs `body` with its ops and errors reporting `line`, instead of a line inside it.
///
/// `#[track_caller]` doesn't reach into closures, so a function that makes ops inside a closure
/// passes [`caller`] here.
pub fn attributed_to<R>(line: &'static Location<'static>, body: impl FnOnce() -> R) -> R {
    replacing(|current, line| current.line.replace(line), Some(line), body)
}

/// The line that an op made here would report.
#[inline]
#[track_caller]
pub fn caller() -> &'static Location<'static> {
    current(|current| current.line.get()).unwrap_or(Location::caller())
}

/// Where an op was made: its line and regions.
pub(crate) struct Origin {
    line: Line,
    regions: Option<Arc<Region>>,
}

impl Origin {
    pub(crate) fn new(line: Line) -> Self {
        Self { line, regions: regions() }
    }

    /// Runs `body` with this origin's line and regions, under the current contexts.
    pub(crate) fn revisit<R>(&self, body: impl FnOnce() -> R) -> R {
        with_regions(self.regions.clone(), || attributed_to(self.line, body))
    }
}

/// Carries a thread's contexts, regions and training mode to other threads.
///
/// ```
/// use overdub::context::Handle;
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![3.0f32], [])?;
/// let slope = grad(&x, |x| {
///     let handle = Handle::current();
///     std::thread::scope(|scope| scope.spawn(|| handle.enter(|| x * x)).join().unwrap())
/// })?;
/// assert_eq!(slope.item::<f32>()?, 6.0);
/// # Ok::<(), overdub::Error>(())
/// ```
///
/// The default handle has no contexts and no regions, and isn't in training mode.
#[derive(Clone, Default)]
pub struct Handle {
    contexts: Option<Arc<Frame>>,
    regions: Option<Arc<Region>>,
    line: Option<Line>,
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl Handle {
    /// Captures the contexts, regions and line that are active on this thread.
    pub fn current() -> Self {
        Self {
            contexts: contexts(),
            regions: regions(),
            line: current(|current| current.line.get()),
        }
    }

    /// Runs `body` under this handle's contexts, regions and line, instead of the thread's own.
    pub fn enter<R>(&self, body: impl FnOnce() -> R) -> R {
        let body = || replacing(|current, line| current.line.replace(line), self.line, body);
        with_contexts(self.contexts.clone(), || with_regions(self.regions.clone(), body))
    }
}
