//! Saving and restoring an optimiser's state, as named tensors.

use std::collections::BTreeMap;
use std::fmt::Debug;

use overdub_core::{Error, ErrorKind, Result, Tensor};

use super::host::OnHost;
use super::progress::{Memory, Progress};
use super::rules::Rule;
use super::{Optimizer, Schedule};

fn count(value: u64) -> Result<Tensor> {
    Tensor::from_vec(vec![value as i64], [])
}

impl<R: Rule> Optimizer<R> {
    /// Returns the optimiser's state and schedule. [`Run`](crate::checkpoint::Run) saves this.
    ///
    /// The names are `updates`, `pending`, `schedule/KIND` and perhaps `plateau`, and for each parameter `steps/PATH`,
    /// `slot/NAME/PATH`, `sum/PATH`, `average/PATH` and `master/PATH`.
    pub fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        let Progress { updates, pending, sums, averages, masters, memories, counts, .. } =
            &*self.progress.confirmed();
        let [updates] = updates.read()?;
        let counts = counts.iter().map(Tensor::item::<i32>).collect::<Result<Vec<_>>>()?;
        let mut state = BTreeMap::from([
            ("updates".into(), count(updates as u64)?),
            ("pending".into(), count(*pending)?),
        ]);
        self.schedule.store(&mut state)?;
        for (kind, tensors) in [("sum", sums), ("average", averages), ("master", masters)] {
            state.extend(tensors.iter().map(|(path, x)| (format!("{kind}/{path}"), x.clone())));
        }
        for (path, Memory { count: place, slots }) in memories {
            // The device has skipped all of this parameter's updates.
            let Ok(steps @ 1..) = u64::try_from(counts[*place]) else { continue };
            state.insert(format!("steps/{path}"), count(steps)?);
            let names = self.rule.slots().iter().map(|name| format!("slot/{name}/{path}"));
            state.extend(names.zip(slots.iter().cloned()));
        }
        Ok(state)
    }

    /// Restores the [`state`](Self::state) of an optimiser with the same rule. That includes its
    /// schedule, but no other setting.
    pub fn restore(&mut self, state: &BTreeMap<String, Tensor>) -> Result<()> {
        let foreign =
            || Error::new(ErrorKind::Format, "this is the state of another kind of optimiser");
        let number = |x: &Tensor| u64::try_from(x.item::<i64>()?).map_err(|_| foreign());
        let under = |kind: &str| -> BTreeMap<String, Tensor> {
            state
                .iter()
                .filter_map(|(name, x)| Some((name.strip_prefix(kind)?.to_owned(), x.clone())))
                .collect()
        };
        let mut rest = state.clone();
        let schedule = Schedule::take(&mut rest)?;
        let mut take = |name: String| rest.remove(&name).ok_or_else(foreign);
        let (updates, pending) =
            (number(&take("updates".into())?)?, number(&take("pending".into())?)?);
        let mut progress = Progress {
            updates: OnHost::Known([updates as f64]),
            pending,
            sums: under("sum/"),
            averages: under("average/"),
            masters: under("master/"),
            ..Progress::default()
        };
        let mut places = BTreeMap::new();
        for (path, steps) in under("steps/") {
            let slots = self
                .rule
                .slots()
                .iter()
                .map(|name| take(format!("slot/{name}/{path}")))
                .collect::<Result<_>>()?;
            let steps = i32::try_from(number(&steps)?).map_err(|_| foreign())?;
            let count = *places.entry(steps).or_insert(progress.counts.len());
            if count == progress.counts.len() {
                progress.counts.push(Tensor::from_vec(vec![steps], [])?);
            }
            progress.memories.insert(path, Memory { count, slots });
        }
        let Progress { sums, averages, masters, memories, .. } = &progress;
        if rest.len() != sums.len() + averages.len() + masters.len() + memories.len() {
            return Err(foreign());
        }
        self.progress = progress;
        if let Some(schedule) = schedule {
            self.schedule = schedule;
        }
        Ok(())
    }
}

impl<R: Debug> Optimizer<R> {
    /// Describes the optimiser's settings as text, one to a line.
    pub(crate) fn settings(&self) -> String {
        let Self { rule, schedule, weight_decay, sign_decay, groups, .. } = self;
        let clipping = [self.max_value, self.max_each_norm, self.max_norm];
        let (batches, average) = (self.batches, self.average);
        format!(
            "{rule:?}\n{schedule:?}\nweight decay {weight_decay} and sign decay {sign_decay}\n{groups:?}\n\
             clipping at {clipping:?}\n{batches} batches a step\naverage: {average:?}"
        )
    }
}
