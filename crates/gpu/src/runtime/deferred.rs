//! Optimisers' checks of their gradients, which wait for the next read so that a step never waits for the device.
//!
//! The device skips an update whose gradients aren't finite, so no tensor is left wrong. The error
//! is therefore returned once, by the next read of any tensor. In contrast, an error from `faults`
//! is returned to every user of the affected results.

use std::sync::Arc;

use overdub_core::op::RequireFinite;
use overdub_core::{Error, Result};

use super::pool::Pooled;
use crate::driver::Driver;

/// The most checks that may be deferred. A program that reads nothing for this many steps waits for
/// the device, so that it still learns of a failure.
const MAX_CHECKS: usize = 256;

/// A check, the buffer of its `f32` values, and their count. It isn't a tensor, because a tensor
/// stored in the device would keep that device alive.
pub(super) type Check<B> = (RequireFinite, Arc<Pooled<B>>, usize);

pub(super) struct Deferred<B>(Vec<Check<B>>);

impl<B> Deferred<B> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    /// Concludes the checks so far, if there is no room for `count` more. A step calls this before
    /// it changes anything, so that it is left undone if that fails.
    pub(super) fn make_room(
        &mut self,
        driver: &impl Driver<Buffer = B>,
        count: usize,
    ) -> Result<()> {
        if self.0.len() + count > MAX_CHECKS { self.conclude(driver) } else { Ok(()) }
    }

    pub(super) fn push(&mut self, check: Check<B>) {
        self.0.push(check);
    }

    /// Reads back and evaluates every deferred check, and returns the first failure.
    pub(super) fn conclude(&mut self, driver: &impl Driver<Buffer = B>) -> Result<()> {
        let mut outcome = Ok(());
        for (check, buffer, len) in self.0.drain(..) {
            let mut bytes = vec![0; len * size_of::<f32>()];
            driver.read(buffer.get(), 0, &mut bytes)?;
            let values = bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
            let concluded = check.conclude(&Vec::from_iter(values));
            let explained = |error: Error| {
                Error::new(
                    error.kind(),
                    format!("in an earlier step, {}", error.without_location()),
                )
            };
            outcome = outcome.and(concluded.map_err(explained));
        }
        outcome
    }
}
