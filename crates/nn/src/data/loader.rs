//! Batches as a function of their position, and workers that make them ahead of time.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use overdub_core::context::Handle;
use overdub_core::random::{self, Generator};
use overdub_core::{Result, ensure};

use super::DataSource;
use crate::distributed::World;

/// Cuts a data set into batches, epoch after epoch.
///
/// A batch's *position* is the number of batches before it, over all epochs. Its contents depend
/// only on its position and the seed, whatever the number of workers, so a checkpoint only needs to
/// store the position.
#[must_use]
pub struct Loader<D> {
    data: Arc<D>,
    plan: Plan,
    workers: usize,
}

impl<D> fmt::Debug for Loader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("plan", &self.plan)
            .field("workers", &self.workers)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    examples: usize,
    size: usize,
    seed: Option<u64>,
    remainder: Remainder,
    rank: usize,
    ranks: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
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

    fn positions(self, epoch: u64) -> Range<u64> {
        let batches = self.batches() as u64;
        epoch.saturating_mul(batches)..epoch.saturating_add(1).saturating_mul(batches)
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

    /// Returns the range of this rank's examples in the epoch's order, and their fraction of the
    /// batch. A rank with no examples gets the batch's first one, with a share of 0.
    fn part(self, batch: usize) -> (Range<usize>, f64) {
        let start = self.start(batch);
        let len = self.start(batch + 1) - start;
        let cut = |rank: usize| start + rank * (len / self.ranks) + rank.min(len % self.ranks);
        let places = cut(self.rank)..cut(self.rank + 1);
        let share = places.len() as f64 / len as f64;
        (if places.is_empty() { start..start + 1 } else { places }, share)
    }

    /// Returns the generator for `stream` and `index`. These generators share no key with each
    /// other, or with `Generator::new(seed)`.
    fn generator(self, stream: u64, index: u64) -> Generator {
        Generator::resume(
            self.seed.unwrap_or(0) ^ stream.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            index << 28,
        )
    }
}

impl<D: DataSource> Loader<D> {
    /// Creates a loader of unshuffled batches of `size` examples, with one worker thread. The last
    /// batch of an epoch may be smaller.
    pub fn new(data: D, size: usize) -> Result<Self> {
        let examples = data.count()?;
        ensure!(
            size > 0 && examples > 0,
            Invalid,
            "{examples} examples can't be loaded in batches of {size}"
        );
        let plan =
            Plan { examples, size, seed: None, remainder: Remainder::Kept, rank: 0, ranks: 1 };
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

    /// Sets the number of worker threads, each of which prefetches up to two batches. With 0, a
    /// batch is made when it is requested.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Spreads each batch across the ranks. Batches and positions stay those of one process, so each
    /// example counts once an epoch, and a run can go on with another number of ranks.
    ///
    /// It is an error if the ranks differ in their settings or their number of examples.
    pub fn shard(mut self, world: &World) -> Result<Shards<D>> {
        let Plan { examples, size, seed, remainder, .. } = self.plan;
        let lines = format!(
            "{examples} examples\nbatches of {size}\nthe seed {seed:?}\nremainder: {remainder:?}"
        );
        world.agree_on_lines("the data", &lines)?;
        (self.plan.rank, self.plan.ranks) = (world.rank(), world.size());
        Ok(Shards(self))
    }

    /// The number of batches in an epoch.
    pub fn batches_per_epoch(&self) -> u64 {
        self.plan.batches() as u64
    }

    /// Returns the total number of examples in the batches before `position`.
    pub fn examples_before(&self, position: u64) -> u64 {
        let (plan, batches) = (self.plan, self.batches_per_epoch().max(1));
        (position / batches).saturating_mul(plan.start(plan.batches()) as u64)
            + plan.start((position % batches) as usize) as u64
    }

    /// The batches of one epoch, counted from 0.
    pub fn epoch(&self, epoch: u64) -> Batches<D> {
        self.batches(self.plan.positions(epoch))
    }

    /// The batches at a range of positions. Workers run under the contexts that are active here.
    pub fn batches(&self, positions: Range<u64>) -> Batches<D> {
        let positions = if self.plan.batches() == 0 { 0..0 } else { positions };
        let reader = || Reader { data: Arc::clone(&self.data), plan: self.plan, order: None };
        let start = |worker: usize| {
            let (sender, receiver) = sync_channel(1);
            let (mut reader, contexts) = (reader(), Handle::current());
            let mut turns = positions.clone().skip(worker).step_by(self.workers);
            let work = move || {
                _ = contexts.enter(|| {
                    turns.try_for_each(|position| sender.send(reader.read(position)).ok())
                })
            };
            Some((receiver, thread::Builder::new().name("overdub-loader".into()).spawn(work).ok()?))
        };
        let count = self.workers.min(positions.size_hint().0);
        // If the system can't spawn a worker, the calling thread makes all the batches.
        let workers = (0..count).map(start).collect::<Option<_>>().unwrap_or_default();
        Batches { reader: reader(), first: positions.start, positions, workers }
    }
}

/// One rank's parts of a [`Loader`]'s batches, each with its share of the whole batch.
///
/// If a batch has fewer examples than there are ranks, each rank left over gets one example with a
/// share of 0, so that all ranks run the same code. Weight whatever you add up by the share.
#[must_use]
pub struct Shards<D>(Loader<D>);

impl<D> fmt::Debug for Shards<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shards").field("loader", &self.0).finish_non_exhaustive()
    }
}

impl<D: DataSource> Shards<D> {
    /// The number of batches in an epoch.
    pub fn batches_per_epoch(&self) -> u64 {
        self.0.batches_per_epoch()
    }

    /// Returns the total number of examples before `position`, over all ranks.
    pub fn examples_before(&self, position: u64) -> u64 {
        self.0.examples_before(position)
    }

    /// The parts of one epoch's batches.
    pub fn epoch(&self, epoch: u64) -> impl Iterator<Item = Result<(D::Item, f64)>> + use<D> {
        self.batches(self.0.plan.positions(epoch))
    }

    /// The parts of the batches at a range of positions.
    pub fn batches(
        &self,
        positions: Range<u64>,
    ) -> impl Iterator<Item = Result<(D::Item, f64)>> + use<D> {
        let plan = self.0.plan;
        self.0.batches(positions.clone()).zip(positions).map(move |(part, position)| {
            Ok((part?, plan.part((position % plan.batches() as u64) as usize).1))
        })
    }
}

/// Makes the batch at any position.
struct Reader<D> {
    data: Arc<D>,
    plan: Plan,
    /// The epoch that was read last, and its order.
    order: Option<(u64, Vec<i64>)>,
}

impl<D: DataSource> Reader<D> {
    fn read(&mut self, position: u64) -> Result<D::Item> {
        let (plan, batches) = (self.plan, self.plan.batches() as u64);
        let (epoch, batch) = (position / batches, (position % batches) as usize);
        if plan.seed.is_some() && self.order.as_ref().is_none_or(|(known, _)| *known != epoch) {
            let order = plan.generator(1, epoch).scope(|| random::permutation(plan.examples))?;
            self.order = Some((epoch, order.to_vec()?));
        }
        let index =
            |place: usize| self.order.as_ref().map_or(place, |(_, order)| order[place] as usize);
        let indices: Vec<_> = plan.part(batch).0.map(index).collect();
        plan.generator(2 + plan.rank as u64, position).scope(|| self.data.batch(&indices))
    }
}

/// An iterator over batches, in order. A batch that fails to load is yielded as an error. Dropping
/// the iterator stops its workers.
pub struct Batches<D: DataSource> {
    reader: Reader<D>,
    first: u64,
    positions: Range<u64>,
    workers: Vec<Worker<D::Item>>,
}

impl<D: DataSource> fmt::Debug for Batches<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("positions", &self.positions).finish_non_exhaustive()
    }
}

type Worker<T> = (Receiver<Result<T>>, JoinHandle<()>);

impl<D: DataSource> Iterator for Batches<D> {
    type Item = Result<D::Item>;

    fn next(&mut self) -> Option<Self::Item> {
        let position = self.positions.next()?;
        let Some(turn) = (position - self.first).checked_rem(self.workers.len() as u64) else {
            return Some(self.reader.read(position));
        };
        // A worker only ends early if the data set panics, so that panic is resumed here.
        self.workers[turn as usize].0.recv().ok().or_else(|| {
            self.positions = 0..0;
            std::panic::resume_unwind(self.workers.remove(turn as usize).1.join().err()?)
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.positions.size_hint()
    }
}

impl<D: DataSource> Drop for Batches<D> {
    fn drop(&mut self) {
        let threads: Vec<_> = self.workers.drain(..).map(|(_, thread)| thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
