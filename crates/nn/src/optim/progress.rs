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
    /// A parameter that none of those batches used has none.
    pub(super) sums: ByPath,
    pub(super) averages: ByPath,
    /// The `f32` values of 16-bit weights, in which updates that are too small for 16 bits add up.
    pub(super) masters: ByPath,
    pub(super) memories: BTreeMap<String, Memory>,
    /// How often parameters have been updated, as `i32`s on their device, which may skip an update.
    /// Parameters that have always moved together share one, and so share their bias corrections.
    pub(super) counts: Vec<Tensor>,
    /// The checks of the updates that are counted, though the device may yet tell that it skipped them.
    pub(super) unconfirmed: Vec<RequireFinite>,
}

/// What is kept for one parameter.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub(super) struct Memory {
    /// Its place in [`Progress::counts`].
    pub(super) count: usize,
    pub(super) slots: Vec<Tensor>,
}

impl Progress {
    /// The updates, but for those that are known to have been skipped.
    pub(super) fn updates_made(&self) -> Option<f64> {
        let skipped = self.unconfirmed.iter().filter(|check| check.has_passed() == Some(false));
        self.updates.known().map(|[updates]| updates - skipped.count() as f64)
    }

    /// The same, without counting the updates that are known to have been skipped.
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

    /// Numbers the counts in the order that parameters use them, so that one step leaves them as the last did.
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
            // A graph would repeat their correction at every call.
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
