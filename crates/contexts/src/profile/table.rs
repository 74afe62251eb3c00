//! A profile's totals, as they print.

use std::fmt;
use std::time::Duration;

/// What a [`Table`] has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum By {
    /// A row for each op name.
    Op,
    /// A row for each [path](overdub_core::context::path). A backward op counts under its forward
    /// op's path.
    Layer,
    /// A row for each source line. A backward op counts under its forward op's line.
    Line,
}

/// The totals of some ops.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Row {
    /// The op name, layer or line that these ops share.
    pub name: String,
    /// The number of ops.
    pub calls: u64,
    /// The total time from each op's start until its results could be read.
    pub time: Duration,
    /// The number of FLOPs. A multiply-add counts as two, and any function of one element as one.
    pub flops: u64,
    /// The number of calls that `flops` leaves out, because their kernels have no known count.
    pub uncounted: u64,
    /// The bytes of the ops' inputs and results. A view counts as none.
    pub bytes: u64,
    /// The peak memory of all live results under the profile, measured just after each of these
    /// ops.
    pub peak_bytes: u64,
}

impl Row {
    pub(super) fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.time += other.time;
        self.flops += other.flops;
        self.uncounted += other.uncounted;
        self.bytes += other.bytes;
        self.peak_bytes = self.peak_bytes.max(other.peak_bytes);
    }
}

/// A profile's rows, slowest first. A precision, as in `{:.10}`, limits how many are printed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Table {
    /// One row for each op, layer or line.
    pub rows: Vec<Row>,
    /// The totals over all rows.
    pub total: Row,
    pub(super) by: By,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, hidden) =
            self.rows.split_at(self.rows.len().min(f.precision().unwrap_or(usize::MAX)));
        let mut rest = Row { name: format!("{} more", hidden.len()), ..Row::default() };
        hidden.iter().for_each(|row| rest.add(row));
        let rows = shown.iter().chain((!hidden.is_empty()).then_some(&rest)).chain([&self.total]);
        let width = rows.clone().map(|row| row.name.chars().count()).max().unwrap_or_default();
        write!(
            f,
            "{:width$}    Calls         ms  Share      MFLOP   MiB moved  Peak MiB",
            format!("{:?}", self.by)
        )?;
        for Row { name, calls, time, flops, uncounted, bytes, peak_bytes } in rows {
            let share = 100.0 * time.as_secs_f64() / self.total.time.as_secs_f64().max(1e-12);
            let [moved, peak] = [bytes, peak_bytes].map(|&count| count as f64 / f64::from(1 << 20));
            let flops =
                format!("{}{:.1}", if *uncounted > 0 { ">" } else { "" }, *flops as f64 / 1e6);
            let time = 1e3 * time.as_secs_f64();
            write!(
                f,
                "\n{name:width$} {calls:8} {time:10.2} {share:5.1}% {flops:>10} {moved:11.1} {peak:9.1}"
            )?;
        }
        Ok(())
    }
}
