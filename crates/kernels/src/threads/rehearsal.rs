//! Finding out, on a machine with few cores, how work would be divided among many.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::{CHOSEN, count, lock};
use crate::Result;

/// The parallel loops of some work. All the rest of its time is serial.
#[derive(Clone, Copy, Debug, Default)]
pub struct Division {
    /// How many loops had more than one task.
    pub loops: usize,
    /// The time of all their tasks.
    pub shared: Duration,
    /// The sum over those loops of the busiest thread's time, if each task goes to the first that is free.
    pub longest: Duration,
}

static IS_ON: AtomicBool = AtomicBool::new(false);
/// It is locked during a loop, so that any loop inside that counts as part of its task.
static DIVISION: Mutex<Option<Division>> = Mutex::new(None);

/// Runs `work` on this thread, with its kernels cut into tasks as they would be for `threads`, and times
/// each task. Nothing else in the process may be running kernels.
pub fn rehearse<R>(threads: usize, work: impl FnOnce() -> R) -> (R, Division) {
    let before = CHOSEN.swap(threads, Ordering::Relaxed);
    IS_ON.store(true, Ordering::Relaxed);
    let result = work();
    IS_ON.store(false, Ordering::Relaxed);
    CHOSEN.store(before, Ordering::Relaxed);
    (result, lock(&DIVISION).take().unwrap_or_default())
}

#[inline]
pub(super) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// Runs a loop of this many tasks, one at each call of `next`.
#[cold]
pub(super) fn run(tasks: usize, next: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    let (division, mut loads) = (DIVISION.try_lock(), vec![Duration::ZERO; count()]);
    for _ in 0..tasks {
        let start = Instant::now();
        next()?;
        *loads.iter_mut().min().expect("there is a thread") += start.elapsed();
    }
    if let Ok(mut division) = division {
        let division = division.get_or_insert_default();
        division.loops += 1;
        division.shared += loads.iter().sum();
        division.longest += loads.into_iter().max().unwrap_or_default();
    }
    Ok(())
}
