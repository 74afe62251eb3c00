//! Everything that an optimiser's step changes.

use std::collections::BTreeMap;

use overdub_core::Tensor;
use overdub_core::op::RequireFinite;

pub(super) type ByPath = BTreeMap<String, Tensor>;

#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    pub(super) updates: u64,
    /// The batches whose gradients are in `sums`.
    pub(super) pending: u64,
    /// A parameter that none of those batches used has none.
    pub(super) sums: ByPath,
    pub(super) averages: ByPath,
    /// The `f32` values of 16-bit weights, in which updates that are too small for 16 bits add up.
    pub(super) masters: ByPath,
    pub(super) memories: BTreeMap<String, Memory>,
    /// The updates that are counted, though the device may yet tell that it skipped them.
    pub(super) unconfirmed: Vec<Unconfirmed>,
}

/// What the rule keeps for one parameter.
#[derive(Clone, Debug)]
pub(super) struct Memory {
    pub(super) steps: u64,
    pub(super) slots: Vec<Tensor>,
}

/// An update of the parameters at these paths.
#[derive(Clone, Debug)]
pub(super) struct Unconfirmed {
    pub(super) check: RequireFinite,
    pub(super) paths: Vec<String>,
}

impl Progress {
    fn skipped(&self) -> impl Iterator<Item = &Unconfirmed> {
        self.unconfirmed.iter().filter(|update| update.check.has_passed() == Some(false))
    }

    /// The updates, but for those that are known to have been skipped.
    pub(super) fn updates_made(&self) -> u64 {
        self.updates - self.skipped().count() as u64
    }

    /// A copy that doesn't count the updates which are known to have been skipped.
    pub(super) fn confirmed(&self) -> Self {
        let mut progress = Self { unconfirmed: Vec::new(), ..self.clone() };
        for update in &self.unconfirmed {
            match update.check.has_passed() {
                None => progress.unconfirmed.push(update.clone()),
                Some(true) => {}
                Some(false) => progress.uncount(&update.paths),
            }
        }
        progress
    }

    fn uncount(&mut self, paths: &[String]) {
        self.updates -= 1;
        if self.updates == 0 {
            self.averages.clear();
        }
        for path in paths {
            match self.memories.get_mut(path) {
                Some(memory) if memory.steps > 1 => memory.steps -= 1,
                _ => _ = self.memories.remove(path),
            }
        }
    }
}
