//! Telling two clones of a whole model from one model whose parts are tied.
//!
//! `derive(Clone)` clones each [`Tied`](super::Tied) field separately, so the clones of a model
//! share its tied weights. Side by side in a larger model, they would train as one. They are
//! recognised by their structure: two parts have the same type, each holds the same tie in several
//! places, and one of those places is the same in both.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, ErrorKind, Result};

/// Identifies one of the places where a tied parameter appears in a model. Cloning the handle that
/// `Tied::new` made creates a new place. Cloning any other handle keeps its place, which is what
/// happens when the model around it is cloned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place(u64);

impl Place {
    pub(super) const FIRST: Self = Self(0);

    /// Returns the place that a clone of a handle in this place gets.
    pub(super) fn cloned(self) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        if self == Self::FIRST { Self(NEXT.fetch_add(1, Ordering::Relaxed)) } else { self }
    }
}

/// The ties that a traversal has met, and the parts that hold them.
#[derive(Default)]
pub(super) struct TieLog {
    /// For each handle met, the address of its tied value, and its place.
    handles: Vec<(usize, Place)>,
    holders: Vec<Holder>,
}

/// A part that holds one tie in several places.
struct Holder {
    tie: usize,
    places: Vec<Place>,
    type_name: &'static str,
    path: String,
    /// The number of handles that had been met when the part ended.
    end: usize,
}

impl TieLog {
    pub(super) fn len(&self) -> usize {
        self.handles.len()
    }

    pub(super) fn push(&mut self, tie: usize, place: Place) {
        self.handles.push((tie, place));
    }

    /// Ends a part that holds the handles from index `start` on. It fails if the part is a clone of
    /// an earlier part.
    #[cold]
    pub(super) fn end_part(
        &mut self,
        start: usize,
        type_name: &'static str,
        path: &str,
    ) -> Result<()> {
        let mut handles = self.handles[start..].to_vec();
        handles.sort_by_key(|&(tie, _)| tie);
        for same_tie in handles.chunk_by(|a, b| a.0 == b.0).filter(|handles| handles.len() > 1) {
            let (tie, places) =
                (same_tie[0].0, Vec::from_iter(same_tie.iter().map(|&(_, place)| place)));
            let is_twin = |other: &&Holder| {
                (other.tie, other.type_name) == (tie, type_name)
                    && other.end <= start
                    && other.places.iter().any(|place| places.contains(place))
            };
            if let Some(Holder { path: twin, .. }) = self.holders.iter().find(is_twin) {
                let message = format!(
                    "`{twin}` and `{path}` are clones of one model, so they would share its tied weights; \
                     make one with `deep_clone`, or put the whole model in a `Tied` to share it"
                );
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            let (path, end) = (path.to_owned(), self.handles.len());
            self.holders.push(Holder { tie, places, type_name, path, end });
        }
        Ok(())
    }
}
