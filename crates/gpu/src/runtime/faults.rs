//! Turning a check that failed on the device into an error, without waiting for each launch.
//!
//! A launch with checks gets a record in one shared buffer, which is read back only when a tensor
//! is. Until then its checks are *pending* for its results, and for whatever is computed from them.
//! So the error goes to whoever reads or uses a wrong value, and to nobody else.

use std::sync::{Arc, OnceLock};

use overdub_core::{Error, ErrorKind, Result};

use crate::driver::Driver;
use crate::language::{FAULT_WORDS, Site};

/// The most launches with checks in a round, which is the period between two read-backs of the
/// records. One more launch waits for the device.
pub(super) const SLOTS: usize = 512;
pub(super) const RECORD_BYTES: usize = 4 * (1 + FAULT_WORDS);
pub(crate) const FAULT_BYTES: usize = SLOTS * RECORD_BYTES;

/// The slots whose checks failed in a round, with their errors. It is set once the records have
/// been read.
type Round = Arc<OnceLock<Vec<(usize, ErrorKind, String)>>>;

/// The launches whose checks a tensor depends on.
#[derive(Clone, Default)]
pub(super) struct PendingChecks {
    round: Option<Round>,
    slots: [u64; SLOTS / 64],
}

impl PendingChecks {
    /// Returns whether the checks are still pending, or an error if one has failed.
    pub(super) fn are_open(&self) -> Result<bool> {
        let Some(round) = &self.round else { return Ok(false) };
        let Some(failures) = round.get() else { return Ok(true) };
        match failures.iter().find(|(slot, ..)| self.slots[slot / 64] >> (slot % 64) & 1 == 1) {
            Some((_, kind, message)) => Err(Error::new(*kind, message)),
            None => Ok(false),
        }
    }

    /// Adds another tensor's checks. All that are still pending belong to the round that is under way.
    pub(super) fn inherit(&mut self, other: &Self) -> Result<()> {
        if other.are_open()? {
            self.round.clone_from(&other.round);
            self.slots.iter_mut().zip(other.slots).for_each(|(slot, other)| *slot |= other);
        }
        Ok(())
    }
}

/// A launch that has checks, and so a record of whether one failed.
pub(super) struct CheckSite {
    pub(super) name: &'static str,
    pub(super) sites: Vec<Site>,
    /// Whether this is a user's kernel, whose source lines belong in the error message.
    pub(super) is_users: bool,
}

pub(super) struct Faults<B> {
    buffer: Option<B>,
    round: Round,
    check_sites: Vec<Arc<CheckSite>>,
}

impl<B> Faults<B> {
    pub(super) fn new() -> Self {
        Self { buffer: None, round: Round::default(), check_sites: Vec::new() }
    }

    pub(super) fn buffer(&self) -> Option<&B> {
        self.buffer.as_ref()
    }

    /// Reserves consecutive slots for some launches. Returns the first slot, and the launches'
    /// pending checks.
    pub(super) fn admit(
        &mut self,
        driver: &impl Driver<Buffer = B>,
        check_sites: &[Arc<CheckSite>],
    ) -> Result<(usize, PendingChecks)> {
        if check_sites.is_empty() {
            return Ok(Default::default());
        }
        if self.check_sites.len() + check_sites.len() > SLOTS {
            self.settle(driver)?;
        }
        if self.buffer.is_none() {
            let buffer = driver.allocate(FAULT_BYTES)?;
            driver.write(&buffer, &[0; FAULT_BYTES])?;
            self.buffer = Some(buffer);
        }
        let first = self.check_sites.len();
        self.check_sites.extend_from_slice(check_sites);
        let mut pending =
            PendingChecks { round: Some(Arc::clone(&self.round)), ..PendingChecks::default() };
        (first..self.check_sites.len())
            .for_each(|slot| pending.slots[slot / 64] |= 1 << (slot % 64));
        Ok((first, pending))
    }

    /// Waits for the launches of this round, and starts another.
    pub(super) fn settle(&mut self, driver: &impl Driver<Buffer = B>) -> Result<()> {
        let Some(buffer) = &self.buffer else { return Ok(()) };
        let mut bytes = vec![0; self.check_sites.len() * RECORD_BYTES];
        driver.read(buffer, 0, &mut bytes)?;
        let words =
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
        let records = words.as_chunks().0.iter().zip(&self.check_sites).enumerate();
        let failures = Vec::from_iter(records.filter_map(
            |(slot, (&[_, site, low, high, limit], check_site))| {
                let site = check_site.sites.get((site as usize).checked_sub(1)?)?;
                let (name, error) =
                    (check_site.name, site.error(i64::from(high) << 32 | i64::from(low), limit));
                let message = match check_site.is_users {
                    true => format!("the kernel `{name}` failed: {error}, at {}", site.line),
                    false => format!("an earlier {name} failed: {error}"),
                };
                Some((slot, error.kind(), message))
            },
        ));
        if !failures.is_empty() {
            driver.write(buffer, &vec![0; bytes.len()])?;
        }
        self.check_sites.clear();
        _ = std::mem::take(&mut self.round).set(failures);
        Ok(())
    }
}
