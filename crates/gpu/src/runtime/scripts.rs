//! The cache that makes an op cheap for the host.
//!
//! What an op queues depends only on the op, its inputs' layouts and the settings. So the first run
//! is written down as a *script*, and later runs just allocate and launch. They build no views, trace
//! no kernel and look up no algorithm.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use overdub_core::backend::{Storage, Watch};
use overdub_core::op::{Op, Outputs, Signature};
use overdub_core::{DType, Device, Result, Tensor};
use smallvec::SmallVec;

use super::command::Command;
use super::{Runtime, View, lock, rehearsal};
use crate::driver::{Driver, Settings};

/// The most scripts in each of the cache's two generations. A network has a few hundred, and a
/// program whose sizes keep changing mustn't fill the host's memory.
const GENERATION: usize = 8192;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key {
    op: Signature,
    is_in_place: bool,
    settings: Settings,
    revision: u64,
    /// The inputs' types and layouts, and which of them share storage.
    layouts: SmallVec<[usize; 32]>,
}

impl Key {
    /// Returns `None` for an op without a signature, which may do something else at each call.
    pub(super) fn new(
        op: &dyn Op,
        inputs: &[&Tensor],
        is_in_place: bool,
        revision: u64,
    ) -> Option<Self> {
        let (op, mut layouts) = (op.signature()?, SmallVec::new());
        for (x, first) in inputs.iter().zip(first_sharers(inputs)) {
            layouts.extend([first, x.dtype() as usize, x.storage().len(), x.offset(), x.rank()]);
            layouts.extend_from_slice(x.shape());
            layouts.extend_from_slice(x.strides());
        }
        Some(Self { op, is_in_place, settings: Settings::current(), revision, layouts })
    }
}

/// Returns, for each tensor, the position of the first that has the same storage.
fn first_sharers(tensors: &[&Tensor]) -> SmallVec<[usize; 8]> {
    let mut sorted =
        SmallVec::<[_; 8]>::from_iter(tensors.iter().map(|x| x.storage().address()).zip(0..));
    sorted.sort_unstable();
    let mut firsts = SmallVec::from_elem(0, tensors.len());
    for sharers in sorted.chunk_by(|a, b| a.0 == b.0) {
        sharers.iter().for_each(|&(_, position)| firsts[position] = sharers[0].1);
    }
    firsts
}

/// Storage is named by a *slot*: its position among the op's inputs, followed by what it allocates.
pub(super) struct Script<D: Driver> {
    /// The type and length of each allocation, or `None` if the op ended up not using it.
    allocations: Vec<Option<(DType, usize)>>,
    /// Each command, with the slots of its operands.
    commands: Vec<(Arc<Command<D>>, Vec<usize>)>,
    /// The results' slots and layouts, or `None` if the op is declined.
    results: Option<Vec<(usize, View)>>,
}

impl<D: Driver> Script<D> {
    pub(super) fn run(
        &self,
        runtime: &Runtime<D>,
        device: &Device,
        inputs: &[&Tensor],
    ) -> Result<Option<Outputs>> {
        let mut allocated = SmallVec::<[_; 4]>::new();
        for allocation in &self.allocations {
            allocated.push(
                allocation.map(|(dtype, len)| runtime.allocate(device, dtype, len)).transpose()?,
            );
        }
        let storage = |slot: usize| match inputs.get(slot) {
            Some(x) => x.storage(),
            None => {
                allocated[slot - inputs.len()].as_ref().expect("the slots in use are allocated")
            }
        };
        let commands = if rehearsal::is_running() { &[][..] } else { &self.commands };
        for (command, slots) in commands {
            let operands = SmallVec::<[_; 8]>::from_iter(slots.iter().map(|&slot| storage(slot)));
            runtime.submit(command, &operands)?;
        }
        let result = |(slot, view): &(usize, View)| view.onto(storage(*slot).clone());
        self.results.as_ref().map(|results| results.iter().map(result).collect()).transpose()
    }
}

/// A script that is being written down while its op runs.
pub(super) struct Draft<D: Driver> {
    /// The slot of each storage, by its address.
    slots: HashMap<usize, usize>,
    inputs: usize,
    /// Each allocation's type and length, with a watch that stops its address from being reused.
    allocations: Vec<(DType, usize, Watch)>,
    pub(super) commands: Vec<(Arc<Command<D>>, Vec<usize>)>,
    /// Whether the op has done something that a script would miss, or might do better next time.
    pub(super) is_spoiled: bool,
}

impl<D: Driver> Draft<D> {
    pub(super) fn new(inputs: &[&Tensor]) -> Self {
        let slots = inputs.iter().enumerate().rev().map(|(slot, x)| (x.storage().address(), slot));
        let (allocations, commands) = (Vec::new(), Vec::new());
        Self {
            slots: slots.collect(),
            inputs: inputs.len(),
            allocations,
            commands,
            is_spoiled: false,
        }
    }

    pub(super) fn add_allocation(&mut self, storage: &Storage) {
        self.slots.insert(storage.address(), self.inputs + self.allocations.len());
        self.allocations.push((storage.dtype(), storage.len(), storage.watch()));
    }

    /// Storage without a slot came from an upload or from another op, which the script would miss.
    fn slot(&self, storage: &Storage) -> Option<usize> {
        self.slots.get(&storage.address()).copied()
    }

    pub(super) fn add_command(&mut self, command: Arc<Command<D>>, operands: &[&Storage]) {
        match operands.iter().map(|storage| self.slot(storage)).collect() {
            Some(slots) => self.commands.push((command, slots)),
            None => self.is_spoiled = true,
        }
    }

    /// Returns the script of an op that ended with these results, unless the draft is spoiled.
    pub(super) fn finish(self, results: Option<&Outputs>) -> Option<Script<D>> {
        let located = |y: &Tensor| Some((self.slot(y.storage())?, View::of(y)));
        let results = match results {
            _ if self.is_spoiled => return None,
            Some(results) => Some(results.iter().map(located).collect::<Option<Vec<_>>>()?),
            None => None,
        };
        let mut allocations = vec![None; self.allocations.len()];
        let operands = self.commands.iter().flat_map(|(_, slots)| slots);
        for slot in operands.chain(results.iter().flatten().map(|(slot, _)| slot)) {
            if let Some(position) = slot.checked_sub(self.inputs) {
                let (dtype, len, _) = self.allocations[position];
                allocations[position] = Some((dtype, len));
            }
        }
        Some(Script { allocations, commands: self.commands, results })
    }
}

/// The newer generation of scripts, and then the older. A script that isn't used for two is dropped.
pub(super) struct Scripts<D: Driver>(Mutex<[HashMap<Key, Arc<Script<D>>>; 2]>);

impl<D: Driver> Scripts<D> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(super) fn get(&self, key: &Key) -> Option<Arc<Script<D>>> {
        let [newer, older] = &mut *lock(&self.0);
        newer.get(key).cloned().or_else(|| {
            let (key, script) = older.remove_entry(key)?;
            newer.insert(key, Arc::clone(&script));
            Some(script)
        })
    }

    pub(super) fn insert(&self, key: Key, script: Script<D>) {
        let [newer, older] = &mut *lock(&self.0);
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(key, Arc::new(script));
    }
}
