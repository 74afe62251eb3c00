//! Handing weights and their state to the ops that update them in place.

use std::collections::BTreeMap;

use overdub_core::op::{self, ForEach, Op, Outputs};
use overdub_core::{Adapt, Result, Tensor};

use super::progress::{ByPath, Memory, Progress};
use super::step::{for_parameter, from_reals};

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

impl Donation {
    /// Whether both updates are the same op on the same device, so that one launch can do both.
    fn is_like(&self, other: &Self) -> bool {
        let outline = |update: &Self| {
            Some((update.op.signature()?, update.state[0].device().clone(), update.others.len()))
        };
        outline(self).is_some_and(|mine| Some(mine) == outline(other))
    }
}

/// Runs updates that are [alike](Donation::is_like) in place.
fn run_in_place(batch: &mut [&mut Donation]) -> Result<()> {
    if let [Donation { op, state, others, .. }] = batch {
        return op::apply_in_place(&**op, state, &Vec::from_iter(&*others));
    }
    let (op, each) = (ForEach::new(&*batch[0].op, batch.len()), batch[0].state.len());
    let mut state = Vec::from_iter(batch.iter_mut().flat_map(|update| update.state.drain(..)));
    let outcome = op::apply_in_place(
        &op,
        &mut state,
        &Vec::from_iter(batch.iter().flat_map(|update| &update.others)),
    );
    batch
        .iter_mut()
        .zip(state.chunks(each))
        .for_each(|(update, state)| update.state = state.to_vec());
    outcome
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
        let in_place =
            self.donations.values_mut().zip(&allocated).filter(|(_, results)| results.is_none());
        let mut batches = Vec::<Vec<&mut Donation>>::new();
        for (donation, _) in in_place {
            let batches_well = donation.state[0].device().generates_kernels();
            let earlier = if batches_well { &mut batches[..] } else { &mut [] };
            match earlier.iter_mut().find(|batch| batch[0].is_like(donation)) {
                Some(batch) => batch.push(donation),
                None => batches.push(vec![donation]),
            }
        }
        batches.iter_mut().try_for_each(|batch| run_in_place(batch))?;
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
    model.adapt(|leaf| match tensor_at(leaf.path()) {
        Some(new) => from_reals(new, leaf.tensor()),
        None => Ok(leaf.tensor().clone()),
    })
}
