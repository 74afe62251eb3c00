//! What a context needs in order to record ops now and run them later, as graph capture does.

use std::fmt;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::region::{self, Label, marked, marker};
use super::stack::{Line, attributed_to};

/// The marker of one call of [`trace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Trace(u64);

/// Records the trace, if any, in which a stateful value was made or cloned. A value that changes as
/// it is used holds one as a field.
#[derive(Debug)]
#[doc(hidden)]
pub struct TraceOrigin(Option<Trace>);

impl TraceOrigin {
    /// Whether the value was made in the current trace. Each replay of the trace then starts with a
    /// fresh value.
    pub fn is_inside(&self) -> bool {
        self.0.is_some() && self.0 == marker()
    }

    /// Whether a trace is running and the value was made outside it. Only ops that are effects may
    /// then change the value.
    pub fn is_outside(&self) -> bool {
        marker().is_some_and(|current| self.0 != Some(current))
    }
}

impl Default for TraceOrigin {
    fn default() -> Self {
        Self(marker())
    }
}

impl Clone for TraceOrigin {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// Runs `body` as a function whose ops are being recorded, to be repeated many times.
///
/// Each replay must start afresh with any [`State`](crate::State) or
/// [`Generator`](crate::random::Generator) that `body` makes, so using those isn't recorded as an
/// effect. Copying state that was made outside `body` is recorded as an effect.
#[doc(hidden)]
pub fn trace<R>(body: impl FnOnce() -> R) -> R {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    marked(Trace(NEXT.fetch_add(1, Ordering::Relaxed)), body)
}

/// Whether this is inside a function that is being captured.
#[doc(hidden)]
pub fn is_tracing() -> bool {
    marker::<Trace>().is_some()
}

/// The innermost marker of type `M`, unless it was set outside the function that is being captured.
pub(crate) fn marker_in_trace<M: Clone + 'static>() -> Option<M> {
    region::marker_inside::<M, Trace>()
}

/// Where an op stands in a function that is being captured: its line, and the regions and markers around it.
#[derive(Clone)]
pub struct Site {
    line: Line,
    /// The labels around the op, innermost first.
    labels: SmallVec<[Label; 2]>,
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Site")
            .field("location", &self.line)
            .field("path", &self.path())
            .finish_non_exhaustive()
    }
}

impl Site {
    pub(super) fn new(line: Line) -> Self {
        Self { line, labels: region::labels_inside::<Trace>() }
    }

    /// The line of the program.
    pub fn location(&self) -> &'static Location<'static> {
        self.line
    }

    /// The names of the regions, joined by dots.
    pub fn path(&self) -> String {
        region::joined(self.labels.iter())
    }

    /// Runs `body` with this site's line and labels, inside the current regions and contexts.
    pub fn revisit<R>(&self, body: impl FnOnce() -> R) -> R {
        if self.labels.is_empty() {
            return attributed_to(self.line, body);
        }
        region::labelled(self.labels.iter().rev().cloned(), || attributed_to(self.line, body))
    }
}
