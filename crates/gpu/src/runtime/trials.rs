//! Trying each fast path at its first use on a device, and dropping it if it is wrong.
//!
//! A trial is apart from the work around it: it is neither scripted nor recorded, and its reads
//! leave the program's deferred checks alone.

use std::cell::RefCell;
use std::collections::BTreeMap;

use foldhash::HashMap;
use overdub_core::backend::DroppedPath;
use overdub_core::context::without_contexts;
use overdub_core::{Adapt, DType, Device, ErrorKind, Result, Tensor, ensure};
use overdub_files::CacheFile;

use super::{Runtime, lock};
use crate::driver::Driver;

/// Whose fast path is on trial.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// A built-in kernel or feature. Its trial runs ordinary ops, which then take the path.
    Runtime,
    /// A driver's routine. Its trial calls the routine, and ordinary ops then give the plain result.
    Driver,
}

thread_local! {
    /// The trials that this thread is running, from the outermost.
    static RUNNING: RefCell<Vec<(String, Owner)>> = const { RefCell::new(Vec::new()) };
}

/// Returns the owner of the innermost trial that this thread is running.
pub(super) fn current_owner() -> Option<Owner> {
    RUNNING.with_borrow(|running| running.last().map(|&(_, owner)| owner))
}

/// A guard that ends a trial, even after a panic.
struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.with_borrow_mut(Vec::pop);
    }
}

/// Why each path that this process has tried was dropped, or `None` if it passed.
#[derive(Default)]
pub(super) struct Verdicts(HashMap<String, Option<String>>);

impl<D: Driver> Runtime<D> {
    /// Whether the fast path `name` may be used. The first call runs `trial`, which fails if the
    /// path is wrong. Running out of memory is an error, and settles nothing.
    pub(super) fn trusts(
        &self,
        name: &str,
        owner: Owner,
        trial: &dyn Fn() -> Result<()>,
    ) -> Result<bool> {
        if !self.driver.needs_trials() {
            return Ok(true);
        }
        if let Some(reason) = lock(&self.verdicts).0.get(name) {
            return Ok(reason.is_none());
        }
        // A trial may need another path, which is then tried without the first.
        let depth =
            RUNNING.with_borrow(|all| all.iter().rev().position(|(other, _)| other == name));
        if let Some(depth) = depth {
            return Ok(depth == 0 && owner == Owner::Runtime);
        }
        RUNNING.with_borrow_mut(|running| running.push((name.to_owned(), owner)));
        let _running = Running;
        let reason = match without_contexts(trial) {
            Ok(()) => None,
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
            Err(error) => Some(error.without_location().to_string().replace(char::is_control, " ")),
        };
        // Another thread may have run the same trial meanwhile, and one failure is enough.
        let mut verdicts = lock(&self.verdicts);
        let verdict = verdicts.0.entry(name.to_owned()).or_default();
        *verdict = verdict.take().or(reason);
        let is_trusted = verdict.is_none();
        drop(verdicts);
        self.log_dropped_paths();
        Ok(is_trusted)
    }

    /// The file in which a process tells later ones what it dropped. It has a line for each path:
    /// the name, a tab and the reason. It is only ever shown, so each process holds its own trials.
    fn log(&self) -> CacheFile {
        let (device, release) = (self.driver.description(), env!("CARGO_PKG_VERSION"));
        CacheFile::new(
            "dropped-*.txt",
            format!("Overdub dropped paths, format 1; {device}; {release}"),
        )
    }

    /// Returns the paths whose latest trial failed, in this process or in an earlier one.
    pub(super) fn dropped_paths(&self) -> Vec<DroppedPath> {
        let log = String::from_utf8(self.log().read().unwrap_or_default()).unwrap_or_default();
        let logged = log.lines().filter_map(|line| line.split_once('\t'));
        let mut latest = BTreeMap::from_iter(logged.map(|(name, reason)| (name, Some(reason))));
        let verdicts = lock(&self.verdicts);
        latest.extend(verdicts.0.iter().map(|(name, reason)| (&**name, reason.as_deref())));
        latest
            .into_iter()
            .filter_map(|(name, reason)| Some(DroppedPath::new(name, reason?)))
            .collect()
    }

    fn log_dropped_paths(&self) {
        let line = |DroppedPath { name, reason, .. }| format!("{name}\t{reason}\n");
        let (log, text) =
            (self.log(), String::from_iter(self.dropped_paths().into_iter().map(line)));
        if log.read().unwrap_or_default() != text.as_bytes() {
            // Without the file, the only loss is that another process can't show these.
            _ = log.write(text.as_bytes());
        }
    }
}

/// Checks a fast path's results against the plain path's, on any devices. An element may be off by
/// `tolerance` times the largest finite magnitude that is expected in its tensor.
pub fn expect_agreement(found: &[Tensor], expected: &[Tensor], tolerance: f64) -> Result<()> {
    let values = |x: &Tensor| x.to(&Device::cpu())?.cast(DType::F64)?.to_vec::<f64>();
    ensure!(found.len() == expected.len(), Invalid, "it gave {} results", found.len());
    for (result, (found, expected)) in found.iter().zip(expected).enumerate() {
        ensure!(found.shape() == expected.shape(), Invalid, "result {result} is {found:?}");
        let (found, expected) = (values(found)?, values(expected)?);
        let largest =
            expected.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
        for (element, (a, b)) in found.into_iter().zip(expected).enumerate() {
            ensure!(
                a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= tolerance * largest,
                Invalid,
                "element {element} of result {result} was {}, and {} on the plain path",
                a as f32,
                b as f32
            );
        }
    }
    Ok(())
}
