//! How many threads kernels use, and how work is shared among them.

mod pool;
mod rehearsal;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

pub use rehearsal::{Division, rehearse};

use crate::Result;

/// More threads than this are never started, whatever is asked for.
const MAX_THREADS: usize = 1024;

/// The elements that a memory-bound task should cover. They take about 10 µs, which is well above
/// the cost of handing a task to a worker. Anything smaller stays on the calling thread.
pub(crate) const GRAIN: usize = 1 << 15;

static CHOSEN: AtomicUsize = AtomicUsize::new(0);

/// The number of threads that a kernel may use, counting its caller.
///
/// Unless [`set_count`] was called, it is the positive integer in `OVERDUB_THREADS`, or else the
/// number of CPUs that the process's affinity mask and control group allow.
pub fn count() -> usize {
    static DEFAULT: LazyLock<NonZeroUsize> = LazyLock::new(|| {
        let asked = std::env::var("OVERDUB_THREADS").ok().and_then(|n| n.trim().parse().ok());
        asked.or_else(|| std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
    });
    #[cfg(feature = "simulation")]
    if let Some(machine) = crate::simulation::Machine::simulated() {
        return machine.threads;
    }
    NonZeroUsize::new(CHOSEN.load(Ordering::Relaxed)).unwrap_or(*DEFAULT).get().min(MAX_THREADS)
}

/// Sets the number of threads for the whole process. Zero restores the default.
pub fn set_count(threads: usize) {
    CHOSEN.store(threads, Ordering::Relaxed);
}

/// Returns how many tasks to cut `multiplies` multiply-adds into. It aims for four per thread, so
/// that a stalled thread causes little delay, but makes no task too short to be worth handing over.
pub(crate) fn tasks_for(multiplies: usize) -> usize {
    const MIN_MULTIPLIES: usize = 1 << 18;
    match count() {
        1 => 1,
        threads => (multiplies / MIN_MULTIPLIES).clamp(1, 4 * threads),
    }
}

/// Like [`tasks_for`], for work so short that the load only balances if every thread gets the same
/// number of tasks.
pub(crate) fn even_tasks_for(multiplies: usize) -> usize {
    let tasks = tasks_for(multiplies);
    tasks - tasks % count().min(tasks)
}

/// Returns the most parts, up to `limit`, that divide `threads` or are a multiple of it. Any other number
/// would leave some threads idle, even if each part is cut further.
pub(crate) fn fitting(limit: usize, threads: usize) -> usize {
    let fits = |parts: &usize| parts.is_multiple_of(threads) || threads.is_multiple_of(*parts);
    (1..=limit).rev().find(fits).unwrap_or(1)
}

/// Cuts `0..len` at multiples of `unit` into at most `parts` ranges of nearly equal length.
pub(crate) fn split(
    len: usize,
    unit: usize,
    parts: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let units = len.div_ceil(unit);
    let parts = parts.max(1).min(units);
    let (each, extra) = (units / parts.max(1), units % parts.max(1));
    let bound = move |part: usize| (part * each + part.min(extra)) * unit;
    (0..parts).map(move |part| bound(part)..bound(part + 1).min(len))
}

/// Cuts a slice into at most `parts` runs of nearly equal length.
pub(crate) fn split_mut<T>(
    mut items: &mut [T],
    parts: usize,
) -> impl ExactSizeIterator<Item = &mut [T]> {
    split(items.len(), 1, parts)
        .map(move |run| items.split_off_mut(..run.len()).expect("the runs cover it"))
}

/// Runs `task` on every item, on as many threads as are free. Kernels that `task` calls then stay
/// on the thread that calls them.
pub fn for_each<I>(items: I, task: impl Fn(I::Item) + Sync)
where
    I: ExactSizeIterator<Item: Send>,
{
    let done = try_for_each(items, |(): &mut (), item| {
        task(item);
        Ok(())
    });
    debug_assert!(done.is_ok());
}

/// Applies `task` to every item, and returns the results in the items' order.
///
/// This is for tasks that are long and uneven, such as decoding files, so each thread takes the next
/// item as soon as it is free. While another call has the pool, the caller works alone, and asks for
/// the pool again after each item.
pub fn map<T: Sync, R: Send>(items: &[T], task: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::with_capacity(items.len())));
    let run_next = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        let Some(item) = items.get(index) else { return false };
        let result = task(item);
        lock(&results).push((index, result));
        true
    };
    {
        let drain = |_| while run_next() {};
        #[cfg(feature = "simulation")]
        let drain = crate::simulation::Machine::carried(drain);
        match items.len().min(count()) {
            0 | 1 => drain(0),
            threads => while !pool::try_run(threads - 1, &drain) && run_next() {},
        }
    }
    let mut results = results.into_inner().unwrap_or_else(PoisonError::into_inner);
    results.sort_unstable_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The items that one thread starts with, on cache lines of their own.
#[repr(align(128))]
struct Share<T>(Mutex<VecDeque<T>>);

/// Runs `task` on every item, lending it scratch that each thread keeps from one item to the next.
///
/// Each thread works through its own run of the items, so it mostly reads what it wrote in the
/// previous kernel. It then steals items from the end of the other threads' runs. No result may
/// depend on which thread takes which item.
pub(crate) fn try_for_each<I, Scratch: Default>(
    mut items: I,
    task: impl Fn(&mut Scratch, I::Item) -> Result<()> + Sync,
) -> Result<()>
where
    I: ExactSizeIterator<Item: Send>,
{
    share_out(&mut items, &task)
}

/// The body of `try_for_each`. It takes trait objects, so that it is compiled once for each type of
/// item and each task is compiled only once.
#[inline(never)]
fn share_out<Item: Send, Scratch: Default>(
    mut items: &mut dyn ExactSizeIterator<Item = Item>,
    task: &(dyn Fn(&mut Scratch, Item) -> Result<()> + Sync),
) -> Result<()> {
    let threads = items.len().min(count());
    if threads <= 1 {
        let mut scratch = Scratch::default();
        return (&mut items).try_for_each(|item| task(&mut scratch, item));
    }
    if rehearsal::is_on() {
        let mut scratch = Scratch::default();
        return rehearsal::run(items.len(), &mut || {
            items.next().map_or(Ok(()), |item| task(&mut scratch, item))
        });
    }
    let runs = split(items.len(), 1, threads);
    let share = |run: Range<usize>| Share(Mutex::new((&mut items).take(run.len()).collect()));
    let (shares, outcome) = (Vec::from_iter(runs.map(share)), Mutex::new(Ok(())));
    let drain = |thread: usize| {
        let mut scratch = Scratch::default();
        for other in (thread..threads).chain(0..thread) {
            let next = || match (other == thread, &mut *lock(&shares[other].0)) {
                (true, items) => VecDeque::pop_front(items),
                (false, items) => items.pop_back(),
            };
            if let Err(error) =
                std::iter::from_fn(next).try_for_each(|item| task(&mut scratch, item))
            {
                return *lock(&outcome) = Err(error);
            }
        }
    };
    #[cfg(feature = "simulation")]
    let drain = crate::simulation::Machine::carried(drain);
    pool::run(threads - 1, &drain);
    std::mem::replace(&mut lock(&outcome), Ok(()))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn map_keeps_the_order_even_when_it_is_nested() {
        crate::simulation::Machine::each(4, || {
            let numbers = Vec::from_iter(0..50);
            let sum_below = |&end: &usize| map(&numbers[..end], |&n| n).iter().sum::<usize>();
            let triangular = numbers.iter().map(|&n| n * n.saturating_sub(1) / 2);
            assert_eq!(map(&numbers, sum_below), Vec::from_iter(triangular));
        });
    }

    #[test]
    fn a_failure_in_a_task_reaches_the_caller() {
        let failure = crate::Error::Invalid("seventy".into());
        let task = |(): &mut (), i| if i == 70 { Err(failure.clone()) } else { Ok(()) };
        crate::simulation::Machine::each(4, || {
            assert_eq!(try_for_each(0..100, task), Err(failure.clone()));
        });
    }
}
