//! Handing weights and their state to the ops that update them in place.

use std::collections::BTreeMap;

use overdub_core::op::{self, Op, Outputs};
use overdub_core::{Adapt, Result, Tensor};

use super::progress::{ByPath, Memory, Progress};
use super::step::for_parameter;

/// An update that has been checked, and waits for the other handles on its tensors to be dropped.
pub(super) struct Donation {
    pub(super) op: Box<dyn Op>,
    /// The weights, and then the rule's slots.
    pub(super) state: Vec<Tensor>,
    /// The gradient, and then the op's scalars.
    pub(super) others: Vec<Tensor>,
    /// The parameter's new index in [`Progress::counts`].
    pub(super) count: usize,
}

/// Everything that a step will change, once all checks have passed.
pub(super) struct Changes {
    pub(super) progress: Progress,
    /// The new weights that have been computed already.
    pub(super) weights: ByPath,
    pub(super) donations: BTreeMap<String, Donation>,
}

impl Changes {
    /// Applies all the changes. After an error, the model and the optimiser's progress are
    /// unchanged.
    pub(super) fn commit<M: Adapt>(mut self, model: &mut M, progress: &mut Progress) -> Result<()> {
        if !self.donations.is_empty() {
            // While the weights are donated, the model holds their gradient instead, which has the
            // same shape, type and device.
            *model = replaced(model, |path| Some(self.donations.get(path)?.others[0].clone()))?;
            let old_counts = Vec::from_iter(
                self.donations
                    .keys()
                    .map(|path| progress.memories.remove(path).map(|memory| memory.count)),
            );
            if let Err(error) = self.run_donations() {
                *model = replaced(model, |path| Some(self.donations.get(path)?.state[0].clone()))?;
                for ((path, mut donation), count) in self.donations.into_iter().zip(old_counts) {
                    let slots = donation.state.split_off(1);
                    progress.memories.extend(count.map(|count| (path, Memory { count, slots })));
                }
                return Err(error);
            }
        }
        for (path, Donation { state: mut slots, count, .. }) in self.donations {
            self.weights.insert(path.clone(), slots.remove(0));
            self.progress.memories.insert(path, Memory { count, slots });
        }
        *model = replaced(model, |path| self.weights.remove(path))?;
        self.progress.drop_unused_counts();
        *progress = self.progress;
        Ok(())
    }

    /// Runs the donated updates. Those that allocate, and so may fail, all run before any update
    /// overwrites its tensors.
    fn run_donations(&mut self) -> Result<()> {
        let mut allocated = Vec::<Option<Outputs>>::new();
        for (path, Donation { op, state, others, .. }) in &mut self.donations {
            let others = Vec::from_iter(&*others);
            allocated.push(if op::runs_in_place(&**op, state, &others) {
                None
            } else {
                let inputs = Vec::from_iter(state.iter().chain(others));
                Some(for_parameter(path, &state[0], || op::apply(&**op, &inputs))?)
            });
        }
        for (donation, results) in self.donations.values_mut().zip(&allocated) {
            if results.is_none() {
                let others = Vec::from_iter(&donation.others);
                op::apply_in_place(&*donation.op, &mut donation.state, &others)?;
            }
        }
        for (donation, results) in self.donations.values_mut().zip(allocated) {
            if let Some(results) = results {
                donation.state = results.to_vec();
            }
        }
        Ok(())
    }
}

/// A copy of `model` with other tensors at some paths.
fn replaced<M: Adapt>(model: &M, mut tensor_at: impl FnMut(&str) -> Option<Tensor>) -> Result<M> {
    model.adapt(|leaf| Ok(tensor_at(leaf.path()).unwrap_or_else(|| leaf.tensor().clone())))
}
