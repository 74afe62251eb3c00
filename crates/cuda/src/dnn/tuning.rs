//! Measuring cuDNN's algorithms, and remembering the winners.
//!
//! The file's heading names the format, the GPU and cuDNN's version, and it has a line of
//! `algorithm<TAB>convolution` for each winner.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use overdub_core::context::{Call, Context, Outputs, marked, marker};
use overdub_core::{Result, within};
use overdub_files::CacheFile;

use super::Dnn;
use super::problem::{Choice, Problem};
use crate::discovery::Version;
use crate::lock;

/// How cuDNN's algorithms did on one pass of one convolution.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timings {
    /// The pass, with its sizes.
    pub convolution: String,
    /// The algorithm that cuDNN suggests first.
    pub default: String,
    /// Each algorithm's time, from the fastest.
    pub times: Vec<(String, Duration)>,
}

/// Each convolution's algorithm, both as they print.
pub(super) struct Winners {
    file: CacheFile,
    all: Mutex<BTreeMap<String, String>>,
}

fn read(file: &CacheFile) -> BTreeMap<String, String> {
    let text = String::from_utf8(file.read().unwrap_or_default()).unwrap_or_default();
    let entries = text.lines().filter_map(|line| line.split_once('\t'));
    entries.map(|(algorithm, convolution)| (convolution.into(), algorithm.into())).collect()
}

impl Winners {
    pub(super) fn new(model: &str, version: Version) -> Self {
        let file = CacheFile::new(
            "cudnn-*.txt",
            format!("Overdub cuDNN tuning, format 1; {model}; cuDNN {version}"),
        );
        Self { all: read(&file).into(), file }
    }

    pub(super) fn get(&self, problem: &Problem) -> Option<Choice> {
        let all = lock(&self.all);
        let name = all.get(&problem.to_string())?;
        problem.choices().find(|choice| choice.to_string() == *name)
    }

    /// It keeps what other processes have added.
    fn save(&self) -> Result<PathBuf> {
        let mut all = read(&self.file);
        all.extend(lock(&self.all).clone());
        let lines =
            all.iter().map(|(convolution, algorithm)| format!("{algorithm}\t{convolution}\n"));
        Ok(self.file.write(String::from_iter(lines).as_bytes())?.into())
    }
}

/// What has been measured in one call of [`tune`](crate::tune).
#[derive(Clone, Default)]
pub(super) struct Tuner(Arc<Mutex<Vec<Timings>>>);

/// Under any context a compiled function runs op by op, and not as the replay that would hide them.
impl Context for Tuner {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        call.proceed()
    }
}

impl Tuner {
    pub(super) fn current() -> Option<Self> {
        marker()
    }

    pub(super) fn has(&self, problem: &Problem) -> bool {
        let name = problem.to_string();
        lock(&self.0).iter().any(|own| own.convolution == name)
    }

    pub(super) fn add(&self, dnn: &Dnn, timings: Timings) {
        let best =
            timings.times.first().map(|(name, _)| (timings.convolution.clone(), name.clone()));
        lock(&dnn.winners.all).extend(best);
        lock(&self.0).push(timings);
    }
}

impl Dnn {
    pub(crate) fn tune<R>(
        &self,
        body: impl FnOnce() -> Result<R>,
        report: impl FnMut(&Timings),
    ) -> Result<PathBuf> {
        // Fails now, and not after the timing, if the file can't be written.
        self.winners.save()?;
        let tuner = Tuner::default();
        marked(tuner.clone(), || within(tuner.clone(), body))?;
        lock(&tuner.0).iter().for_each(report);
        self.winners.save()
    }
}
