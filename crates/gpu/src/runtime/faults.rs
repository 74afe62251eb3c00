//! Turning a check that failed on the device into an error, without waiting for each launch.
//!
//! A launch with checks gets a record in one buffer, which is read back only when something is. Until
//! then its results are in *doubt*, and so is whatever is computed from them. So the error comes to
//! whoever reads or uses a wrong value, and to nobody else.

use std::sync::{Arc, OnceLock};

use overdub_core::{Error, ErrorKind, Result};

use crate::driver::Driver;
use crate::language::{FAULT_WORDS, Site};

/// The launches in a round. The next one waits for the device.
pub(super) const SLOTS: usize = 512;
pub(super) const RECORD_BYTES: usize = 4 * (1 + FAULT_WORDS);
pub(crate) const FAULT_BYTES: usize = SLOTS * RECORD_BYTES;

/// Once a round's records have been read, the slots whose checks failed, with their errors.
type Round = Arc<OnceLock<Vec<(usize, ErrorKind, String)>>>;

/// The launches whose checks a tensor depends on.
#[derive(Clone, Default)]
pub(super) struct Doubts {
    round: Option<Round>,
    slots: [u64; SLOTS / 64],
}

impl Doubts {
    /// Whether they are still open. It is an error if one has come true.
    pub(super) fn remain(&self) -> Result<bool> {
        let Some(round) = &self.round else { return Ok(false) };
        let Some(failures) = round.get() else { return Ok(true) };
        match failures.iter().find(|(slot, ..)| self.slots[slot / 64] >> (slot % 64) & 1 == 1) {
            Some((_, kind, message)) => Err(Error::new(*kind, message)),
            None => Ok(false),
        }
    }

    /// Takes on another's. All that remain are of the round that is under way.
    pub(super) fn inherit(&mut self, other: &Self) -> Result<()> {
        if other.remain()? {
            self.round.clone_from(&other.round);
            self.slots.iter_mut().zip(other.slots).for_each(|(slot, other)| *slot |= other);
        }
        Ok(())
    }
}

/// A launch that has a record.
pub(super) struct Suspect {
    pub(super) name: &'static str,
    pub(super) sites: Vec<Site>,
    /// Whether its lines mean anything to the user.
    pub(super) is_users: bool,
}

pub(super) struct Faults<B> {
    buffer: Option<B>,
    round: Round,
    suspects: Vec<Arc<Suspect>>,
}

impl<B> Faults<B> {
    pub(super) fn new() -> Self {
        Self { buffer: None, round: Round::default(), suspects: Vec::new() }
    }

    pub(super) fn buffer(&self) -> Option<&B> {
        self.buffer.as_ref()
    }

    /// The first of some launches' slots, which follow each other, and the doubt about them.
    pub(super) fn admit(
        &mut self,
        driver: &impl Driver<Buffer = B>,
        suspects: &[Arc<Suspect>],
    ) -> Result<(usize, Doubts)> {
        if suspects.is_empty() {
            return Ok(Default::default());
        }
        if self.suspects.len() + suspects.len() > SLOTS {
            self.settle(driver)?;
        }
        if self.buffer.is_none() {
            let buffer = driver.allocate(FAULT_BYTES)?;
            driver.write(&buffer, &[0; FAULT_BYTES])?;
            self.buffer = Some(buffer);
        }
        let first = self.suspects.len();
        self.suspects.extend_from_slice(suspects);
        let mut doubts = Doubts { round: Some(Arc::clone(&self.round)), ..Doubts::default() };
        (first..self.suspects.len()).for_each(|slot| doubts.slots[slot / 64] |= 1 << (slot % 64));
        Ok((first, doubts))
    }

    /// Waits for the launches of this round, and starts another.
    pub(super) fn settle(&mut self, driver: &impl Driver<Buffer = B>) -> Result<()> {
        let Some(buffer) = &self.buffer else { return Ok(()) };
        let mut bytes = vec![0; self.suspects.len() * RECORD_BYTES];
        driver.read(buffer, 0, &mut bytes)?;
        let words =
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
        let records = words.as_chunks().0.iter().zip(&self.suspects).enumerate();
        let failures = Vec::from_iter(records.filter_map(
            |(slot, (&[_, site, low, high, limit], suspect))| {
                let site = suspect.sites.get((site as usize).checked_sub(1)?)?;
                let (name, error) =
                    (suspect.name, site.error(i64::from(high) << 32 | i64::from(low), limit));
                let message = match suspect.is_users {
                    true => format!("the kernel `{name}` failed: {error}, at {}", site.line),
                    false => format!("an earlier {name} failed: {error}"),
                };
                Some((slot, error.kind(), message))
            },
        ));
        if !failures.is_empty() {
            driver.write(buffer, &vec![0; bytes.len()])?;
        }
        self.suspects.clear();
        _ = std::mem::take(&mut self.round).set(failures);
        Ok(())
    }
}
