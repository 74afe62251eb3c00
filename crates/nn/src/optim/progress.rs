//! Everything that an optimiser's step changes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use overdub_core::adapt::Walk;
use overdub_core::op::RequireFinite;
use overdub_core::{Adapt, Result, Tensor};

use super::host::OnHost;

pub(super) type ByPath = BTreeMap<String, Tensor>;

#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    /// The position in the schedule.
    pub(super) updates: OnHost<1>,
    /// The batches whose gradients are in `sums`.
    pub(super) pending: u64,
    /// The accumulated gradients. A parameter that none of the pending batches used has no entry.
    pub(super) sums: ByPath,
    pub(super) averages: ByPath,
    /// The `f32` values of 16-bit weights, in which updates that are too small for 16 bits add up.
    pub(super) masters: ByPath,
    pub(super) memories: BTreeMap<String, Memory>,
    /// The parameters' update counts, as `i32`s on their device, because the device may skip an
    /// update. Parameters that have always been updated together share a count, and so their bias
    /// corrections.
    pub(super) counts: Vec<Tensor>,
    /// The pending checks of updates that are already counted, but that the device may have
    /// skipped.
    pub(super) unconfirmed: Vec<RequireFinite>,
}

/// The optimiser's state for one parameter.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub(super) struct Memory {
    /// The index of the parameter's update count in [`Progress::counts`].
    pub(super) count: usize,
    pub(super) slots: Vec<Tensor>,
}

impl Progress {
    /// Returns the number of updates, less those known to have been skipped, or `None` during
    /// capture.
    pub(super) fn updates_made(&self) -> Option<f64> {
        let skipped = self.unconfirmed.iter().filter(|check| check.has_passed() == Some(false));
        self.updates.known().map(|[updates]| updates - skipped.count() as f64)
    }

    /// Returns this progress, with the updates that are known to have been skipped taken off its
    /// count.
    pub(super) fn confirmed(&self) -> Cow<'_, Self> {
        let Some([mut updates]) = self.updates.known().filter(|_| !self.unconfirmed.is_empty())
        else {
            return Cow::Borrowed(self);
        };
        let mut progress = self.clone();
        progress.unconfirmed.retain(|check| {
            let outcome = check.has_passed();
            updates -= f64::from(outcome == Some(false));
            outcome.is_none()
        });
        progress.updates = OnHost::Known([updates]);
        if updates == 0.0 {
            progress.averages.clear();
        }
        Cow::Owned(progress)
    }

    /// Drops unused counts, and renumbers the rest in the order that parameters use them, so that
    /// the numbering is the same after every step.
    pub(super) fn drop_unused_counts(&mut self) {
        let old = std::mem::take(&mut self.counts);
        let mut places = vec![None; old.len()];
        for memory in self.memories.values_mut() {
            memory.count = *places[memory.count].get_or_insert_with(|| {
                self.counts.push(old[memory.count].clone());
                self.counts.len() - 1
            });
        }
    }
}

impl Adapt for Progress {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        let old = self.confirmed();
        let updates = walk.field(&"updates", &old.updates)?;
        Ok(Self {
            // Pending checks are dropped during capture, or a graph would subtract their skipped
            // updates again at every call.
            unconfirmed: if updates.known().is_some() { old.unconfirmed.clone() } else { vec![] },
            updates,
            pending: walk.field(&"pending", &old.pending)?,
            sums: walk.field(&"sums", &old.sums)?,
            averages: walk.field(&"averages", &old.averages)?,
            masters: walk.field(&"masters", &old.masters)?,
            memories: walk.field(&"memories", &old.memories)?,
            counts: walk.field(&"counts", &old.counts)?,
        })
    }
}
