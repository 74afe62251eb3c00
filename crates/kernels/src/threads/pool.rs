//! A fork-join pool in which the caller works too, and workers stay awake between kernels.
//!
//! A model is a chain of short parallel loops. A general-purpose pool puts the caller to sleep for
//! each one, and waking threads then takes longer than many of the loops do.
#![expect(unsafe_code, reason = "lends a closure on the caller's stack to the workers")]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long an idle worker waits for the next kernel before it sleeps.
const WAKEFUL: Duration = Duration::from_millis(1);

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const WORKING: u8 = 2;

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn work(&self, thread: usize) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| (self.work)(thread))) {
            *super::lock(&self.panic) = Some(payload);
        }
    }
}

/// Where a worker is offered jobs. Each has its own cache lines, because the worker spins on it.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    state: AtomicU8,
    job: AtomicPtr<Job<'static>>,
}

impl Mailbox {
    fn advance(&self, from: u8, to: u8) -> bool {
        self.state.load(Ordering::Relaxed) == from
            && self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    fn serve(&self, thread: usize) {
        loop {
            let idle_since = Instant::now();
            let mut backoff = Backoff::default();
            while !self.advance(OFFERED, WORKING) {
                if backoff.wait() && idle_since.elapsed() > WAKEFUL {
                    thread::park();
                }
            }
            // SAFETY: `run` stored the pointer before it made the offer, and keeps the job alive
            // until this mailbox has left the `WORKING` state.
            unsafe { &*self.job.load(Ordering::Relaxed) }.work(thread);
            self.state.store(IDLE, Ordering::Release);
        }
    }
}

/// Spins, and now and then gives the CPU to any thread that has real work.
#[derive(Default)]
struct Backoff(u8);

impl Backoff {
    /// Spins once, or yields the CPU on every 256th call. Returns whether it yielded.
    fn wait(&mut self) -> bool {
        self.0 = self.0.wrapping_add(1);
        if self.0 == 0 {
            thread::yield_now()
        } else {
            std::hint::spin_loop()
        }
        self.0 == 0
    }
}

/// Calls `work` on this thread, and at the same time on up to `helpers` others, each with
/// its own number from 0 on.
///
/// The caller may be the only thread to run `work`: when the pool is busy, as it is in a nested or
/// concurrent call, or when the caller finishes before a worker wakes. So no call waits for the
/// pool.
pub(super) fn run(helpers: usize, work: &(dyn Fn(usize) + Sync)) {
    if !try_run(helpers, work) {
        work(0);
    }
}

/// As [`run`], but if the pool is busy it returns `false` without calling `work`.
pub(super) fn try_run(helpers: usize, work: &(dyn Fn(usize) + Sync)) -> bool {
    static WORKERS: Mutex<Vec<(Arc<Mailbox>, Thread)>> = Mutex::new(Vec::new());
    let Ok(mut workers) = WORKERS.try_lock() else { return false };
    while workers.len() < helpers {
        let mailbox = Arc::new(Mailbox::default());
        let (served, number) = (Arc::clone(&mailbox), workers.len() + 1);
        let builder = thread::Builder::new().name(format!("overdub-{number}"));
        let Ok(handle) = builder.spawn(move || served.serve(number)) else { break };
        workers.push((mailbox, handle.thread().clone()));
    }

    let job = Job { work, panic: Mutex::new(None) };
    for (mailbox, thread) in workers.iter().take(helpers) {
        mailbox.job.store((&raw const job).cast_mut().cast(), Ordering::Relaxed);
        mailbox.state.store(OFFERED, Ordering::Release);
        thread.unpark();
    }
    job.work(0);
    for (mailbox, _) in workers.iter().take(helpers) {
        let mut backoff = Backoff::default();
        while !mailbox.advance(OFFERED, IDLE) && mailbox.state.load(Ordering::Acquire) != IDLE {
            backoff.wait();
        }
    }
    drop(workers);
    if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
    true
}
