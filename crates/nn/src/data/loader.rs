//! Batches as a function of their position, and workers that make them ahead of time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use overdub_core::context::Handle;
use overdub_core::random::{self, Generator};
use overdub_core::{Result, ensure};

use super::Dataset;

/// Cuts a data set into batches, epoch after epoch.
///
/// A batch's *position* counts those before it, over all epochs. What it holds depends only on that
/// and the seed, whatever the number of workers. So a position is all that a checkpoint needs.
#[must_use]
pub struct Loader<D> {
    data: Arc<D>,
    plan: Plan,
    workers: usize,
}

#[derive(Clone, Copy)]
struct Plan {
    examples: usize,
    size: usize,
    seed: Option<u64>,
    remainder: Remainder,
}

#[derive(Clone, Copy, PartialEq)]
enum Remainder {
    Kept,
    Dropped,
    Spread,
}

impl Plan {
    fn batches(self) -> usize {
        if self.remainder == Remainder::Dropped {
            self.examples / self.size
        } else {
            self.examples.div_ceil(self.size)
        }
    }

    /// Where a batch starts in its epoch's order.
    fn start(self, batch: usize) -> usize {
        match self.remainder {
            Remainder::Spread => {
                batch * (self.examples / self.batches()) + batch.min(self.examples % self.batches())
            }
            _ => batch.saturating_mul(self.size).min(self.examples),
        }
    }

    /// One of many generators that share no key with each other, or with `Generator::new(seed)`.
    fn generator(self, stream: u64, index: u64) -> Generator {
        Generator::resume(
            self.seed.unwrap_or(0) ^ stream.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            index << 28,
        )
    }
}

impl<D: Dataset> Loader<D> {
    /// Batches of `size` examples in their own order, made by one worker. An epoch's last may be smaller.
    pub fn new(data: D, size: usize) -> Result<Self> {
        let examples = data.count()?;
        ensure!(
            size > 0 && examples > 0,
            Invalid,
            "{examples} examples can't be loaded in batches of {size}"
        );
        let plan = Plan { examples, size, seed: None, remainder: Remainder::Kept };
        Ok(Self { data: Arc::new(data), plan, workers: 1 })
    }

    /// Takes the examples in a new random order in each epoch.
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.plan.seed = Some(seed);
        self
    }

    /// Leaves out an epoch's last batch if it is smaller.
    pub fn drop_last(mut self) -> Self {
        self.plan.remainder = Remainder::Dropped;
        self
    }

    /// Shrinks all batches so that they differ by one example at most, and none is too small for batch norm.
    pub fn even(mut self) -> Self {
        self.plan.remainder = Remainder::Spread;
        self
    }

    /// The threads that make batches, each up to two ahead. With 0, a batch is made when it is asked for.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// The number of batches in an epoch.
    pub fn batches_an_epoch(&self) -> u64 {
        self.plan.batches() as u64
    }

    /// The examples in all batches before a position.
    pub fn examples_before(&self, position: u64) -> u64 {
        let (plan, batches) = (self.plan, self.batches_an_epoch().max(1));
        (position / batches).saturating_mul(plan.start(plan.batches()) as u64)
            + plan.start((position % batches) as usize) as u64
    }

    /// The batches of one epoch, counted from 0.
    pub fn epoch(&self, epoch: u64) -> Batches<D> {
        let batches = self.batches_an_epoch();
        self.batches(epoch.saturating_mul(batches)..epoch.saturating_add(1).saturating_mul(batches))
    }

    /// The batches at a range of positions. Workers run under the contexts that are active here.
    pub fn batches(&self, positions: Range<u64>) -> Batches<D> {
        let positions = if self.plan.batches() == 0 { 0..0 } else { positions };
        let reader = || Reader { data: Arc::clone(&self.data), plan: self.plan, order: None };
        let start = |worker: usize| {
            let (sender, receiver) = sync_channel(1);
            let (mut reader, contexts) = (reader(), Handle::current());
            let mut own = positions.clone().skip(worker).step_by(self.workers);
            let work = move || {
                _ = contexts
                    .enter(|| own.try_for_each(|position| sender.send(reader.read(position)).ok()))
            };
            Some((receiver, thread::Builder::new().name("overdub-loader".into()).spawn(work).ok()?))
        };
        let count = self.workers.min(positions.size_hint().0);
        // If the system refuses a thread, the caller's does all the work.
        let workers = (0..count).map(start).collect::<Option<_>>().unwrap_or_default();
        Batches { reader: reader(), first: positions.start, positions, workers }
    }
}

/// Makes the batch at any position.
struct Reader<D> {
    data: Arc<D>,
    plan: Plan,
    /// The epoch that was read last, and its order.
    order: Option<(u64, Vec<i64>)>,
}

impl<D: Dataset> Reader<D> {
    fn read(&mut self, position: u64) -> Result<D::Item> {
        let (plan, batches) = (self.plan, self.plan.batches() as u64);
        let (epoch, batch) = (position / batches, (position % batches) as usize);
        if plan.seed.is_some() && self.order.as_ref().is_none_or(|(known, _)| *known != epoch) {
            let order = plan.generator(1, epoch).scope(|| random::permutation(plan.examples))?;
            self.order = Some((epoch, order.to_vec()?));
        }
        let index =
            |place: usize| self.order.as_ref().map_or(place, |(_, order)| order[place] as usize);
        let indices: Vec<_> = (plan.start(batch)..plan.start(batch + 1)).map(index).collect();
        plan.generator(2, position).scope(|| self.data.batch(&indices))
    }
}

/// Batches in order. One that fails is an error in its place. Dropping this stops its workers.
pub struct Batches<D: Dataset> {
    reader: Reader<D>,
    first: u64,
    positions: Range<u64>,
    workers: Vec<Worker<D::Item>>,
}

type Worker<T> = (Receiver<Result<T>>, JoinHandle<()>);

impl<D: Dataset> Iterator for Batches<D> {
    type Item = Result<D::Item>;

    fn next(&mut self) -> Option<Self::Item> {
        let position = self.positions.next()?;
        let Some(turn) = (position - self.first).checked_rem(self.workers.len() as u64) else {
            return Some(self.reader.read(position));
        };
        // A worker only ends early if the data set panics, and then that panic goes on here.
        self.workers[turn as usize].0.recv().ok().or_else(|| {
            self.positions = 0..0;
            std::panic::resume_unwind(self.workers.remove(turn as usize).1.join().err()?)
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.positions.size_hint()
    }
}

impl<D: Dataset> Drop for Batches<D> {
    fn drop(&mut self) {
        let threads: Vec<_> = self.workers.drain(..).map(|(_, thread)| thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
