//! Converting each example once, before the first step, into the form that is quickest to train on.

use overdub_core::{Result, ensure};

use super::{DiskCache, Event, Session, ranks};
use crate::splits::{Part, Split, fixed_shuffle};
use crate::{Notice, malformed};

/// The fractions of a time limit after which no more examples of each split are read.
const VALIDATION_DEADLINE: f64 = 0.15;
const TRAINING_DEADLINE: f64 = 0.8;

/// The last byte of what a rank sends the others about an example, after its entry or its error.
const USABLE: u8 = 1;
const SKIPPED: u8 = 0;

/// Fills [`DiskCache`]s, with the work shared among the ranks, and reports its progress.
#[derive(Debug)]
pub struct Preprocessor<'a, 'b> {
    session: &'a mut Session<'b>,
    batch: usize,
    done: usize,
    total: usize,
}

impl<'a, 'b> Preprocessor<'a, 'b> {
    /// Prepares to convert `total` examples over all splits, `batch` at a time on each rank.
    pub fn new(session: &'a mut Session<'b>, total: usize, batch: usize) -> Self {
        Self { session, batch, done: 0, total }
    }

    /// Converts a split. Returns the examples that are usable, and a cache with an entry for each.
    ///
    /// `convert` gives an entry or an error for each example of a batch, and an error skips only that
    /// example. Convert the validation split first, since it gets the start of any time limit.
    pub fn cache<S: Split>(
        &mut self,
        split: &S,
        convert: impl Fn(&[S::Example]) -> Result<Vec<Result<Vec<u8>>>>,
    ) -> Result<(S, DiskCache)> {
        let (part, noun, all) = (split.part(), S::NOUN, split.items());
        let deadline = if part == Part::Train { TRAINING_DEADLINE } else { VALIDATION_DEADLINE };
        let (mut cache, mut kept, mut skipped) = (DiskCache::new()?, Vec::new(), Vec::new());
        let world = self.session.world().clone();
        // They are shuffled, so that a time limit leaves some of every class.
        for indices in fixed_shuffle(all.len())?.chunks(self.batch * world.size()) {
            self.session.poll()?;
            ensure!(
                !self.session.is_told_to_stop,
                Interrupted,
                "training was stopped while the {noun} were being read"
            );
            if kept.len() > 1 && self.session.time_used > deadline {
                let (read, all) = (kept.len() + skipped.len(), all.len());
                let line = format!("The time limit allows only {read} of the {all} {part} {noun}");
                self.session.note(line);
                break;
            }
            let examples = Vec::from_iter(indices.iter().map(|&index| all[index].clone()));
            let local = examples.chunks(self.batch).nth(world.rank()).unwrap_or_default();
            let messages = convert(local)?.into_iter().map(to_message).collect();
            for (example, message) in examples.into_iter().zip(ranks::all_gather(&world, messages)?)
            {
                match from_message(message) {
                    Ok(entry) => {
                        cache.push(&entry)?;
                        kept.push(example);
                    }
                    Err(cause) => {
                        let notice = Notice::skipped(&split.name(&example), cause);
                        self.session.report(Event::Skipped(&notice));
                        skipped.push(notice);
                    }
                }
            }
            self.done += indices.len();
            self.session.report(Event::Read { examples: self.done, of: self.total });
        }
        if kept.is_empty() {
            let message =
                format!("none of its {part} {noun} can be decoded{}", Notice::hint(&skipped));
            return Err(malformed(message).in_file(split.source()));
        }
        Ok((split.with_items(kept), cache))
    }
}

fn to_message(entry: Result<Vec<u8>>) -> Vec<u8> {
    let (mut message, tag) = match entry {
        Ok(entry) => (entry, USABLE),
        Err(error) => (error.to_string().into_bytes(), SKIPPED),
    };
    message.push(tag);
    message
}

fn from_message(mut message: Vec<u8>) -> Result<Vec<u8>, String> {
    match message.pop() {
        Some(USABLE) => Ok(message),
        _ => Err(String::from_utf8_lossy(&message).into_owned()),
    }
}
