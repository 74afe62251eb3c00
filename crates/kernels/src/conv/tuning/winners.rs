//! The tuner that every back end shares: it keeps each convolution's fastest algorithm in a file.
//!
//! The file's heading names what the measurements hold for, such as a model of CPU or GPU. Each
//! line after it is `algorithm<TAB>convolution`.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use overdub_files::CacheFile;

/// The measured times of the algorithms on one pass of one convolution.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timings {
    /// The pass, with its sizes.
    pub convolution: String,
    /// The algorithm that is used without tuning.
    pub default: String,
    /// Each algorithm's time, fastest first. Those that were far behind may be left out.
    pub times: Vec<(String, Duration)>,
}

impl Timings {
    /// Collects the times and sorts them, so that the winner comes first.
    pub fn new<A: ToString>(
        convolution: impl ToString,
        default: A,
        times: impl IntoIterator<Item = (A, Duration)>,
    ) -> Self {
        let mut times: Vec<_> =
            times.into_iter().map(|(algorithm, time)| (algorithm.to_string(), time)).collect();
        times.sort_by_key(|&(_, time)| time);
        Self { convolution: convolution.to_string(), default: default.to_string(), times }
    }

    fn winner(&self) -> Option<(String, String)> {
        let (algorithm, _) = self.times.first()?;
        Some((self.convolution.clone(), algorithm.clone()))
    }
}

/// The name of the fastest algorithm, by the description of the convolution.
type Table = BTreeMap<String, String>;

/// The algorithms that tuning has chosen for one device. A back end asks it before it chooses.
#[derive(Debug)]
pub struct Winners {
    file: CacheFile,
    table: RwLock<Table>,
}

impl Winners {
    /// Reads the file in the cache folder that has this heading. The `*` in `name` is replaced so
    /// that each heading has its own file. A missing or damaged file counts as empty.
    pub fn open(name: &str, heading: String) -> Self {
        let file = CacheFile::new(name, heading);
        Self { table: RwLock::new(read(&file)), file }
    }

    /// Returns the name of the winning algorithm for a convolution. The closure, which describes
    /// the convolution, is only called if the table isn't empty.
    pub fn get(&self, convolution: impl FnOnce() -> String) -> Option<String> {
        let table = self.table();
        if table.is_empty() { None } else { table.get(&convolution()).cloned() }
    }

    /// Makes this process use a winner at once, before [`tune`](Self::tune) saves it.
    pub fn adopt(&self, timings: &Timings) {
        self.table_mut().extend(timings.winner());
    }

    /// Runs `measure`, saves its winners for this process and later ones, and returns the file's
    /// path.
    pub fn tune<E: From<io::Error>>(
        &self,
        measure: impl FnOnce() -> Result<Vec<Timings>, E>,
    ) -> Result<PathBuf, E> {
        // If the file can't be written, fail now and not after the slow measurements.
        self.save(&[])?;
        Ok(self.save(&measure()?)?)
    }

    fn save(&self, measured: &[Timings]) -> io::Result<PathBuf> {
        let mut table = self.table_mut();
        // Read again, to keep what other processes have added since.
        table.extend(read(&self.file));
        table.extend(measured.iter().filter_map(Timings::winner));
        let lines =
            table.iter().map(|(convolution, algorithm)| format!("{algorithm}\t{convolution}\n"));
        Ok(self.file.write(String::from_iter(lines).as_bytes())?.to_owned())
    }

    fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn table_mut(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }
}

fn read(file: &CacheFile) -> Table {
    let text = String::from_utf8(file.read().unwrap_or_default()).unwrap_or_default();
    let entries = text.lines().filter_map(|line| line.split_once('\t'));
    entries.map(|(algorithm, convolution)| (convolution.into(), algorithm.into())).collect()
}
