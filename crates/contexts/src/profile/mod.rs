//! Where the time, the arithmetic and the memory go.
//!
//! ```
//! use std::sync::Arc;
//!
//! use overdub::contexts::profile::{By, Profile};
//! use overdub::prelude::*;
//!
//! let (x, profile) = (Tensor::ones([10, 10], DType::F32)?, Arc::new(Profile::new()));
//! within(profile.clone(), || x.matmul(&x)?.exp())?;
//! assert_eq!(profile.table(By::Op).total.flops, 2100);
//! println!("{}", profile.table(By::Line));
//! # Ok::<(), overdub::Error>(())
//! ```

mod flops;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::panic::Location;
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use overdub_core::backend::Watch;
use overdub_core::context::{Backward, Call, Context, Outputs, without_contexts};
use overdub_core::op::Signature;
use overdub_core::{Adapt, Device, Result, Tensor};
use serde_json::json;
pub use table::{By, Row, Table};

use crate::lock;

/// A trace keeps this many ops. The tables have all of them.
const MAX_EVENTS: usize = 1 << 19;
/// The most FLOP counts that are cached. A limit is needed because an optimiser's step has
/// different settings each time.
const MAX_COUNTS: usize = 1 << 12;

/// A context that measures each op. It waits for a GPU after each, so that the time is that op's own.
///
/// The memory reported is that of the live results of ops that ran under this context. It leaves
/// out the kernels' scratch space.
#[derive(Debug)]
pub struct Profile {
    start: Instant,
    log: Mutex<Log>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Site {
    op: String,
    path: String,
    line: &'static Location<'static>,
    is_backward: bool,
}

#[derive(Debug)]
struct Event {
    site: usize,
    thread: ThreadId,
    start: Duration,
    time: Duration,
    live_bytes: u64,
}

#[derive(Debug, Default)]
struct Log {
    sites: HashMap<Site, (usize, Row)>,
    events: Vec<Event>,
    /// The storage of each live result, with its size in bytes.
    live: Vec<(Watch, u64)>,
    counts: HashMap<(Signature, Vec<Vec<usize>>), Option<u64>>,
}

fn bytes(len: usize, x: &Tensor) -> u64 {
    (len * x.dtype().size()) as u64
}

/// Waits for the device's queued work by reading one element of `x`. Any error is left for whoever
/// reads the tensor.
fn wait_for(x: &Tensor) {
    if *x.device() != Device::cpu() && !x.is_empty() && !x.storage().is_placeholder() {
        _ = without_contexts(|| {
            x.storage().clone().into_view(&[], &[], x.offset())?.to(&Device::cpu())
        });
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::new()
    }
}

impl Profile {
    /// Creates an empty profile.
    pub fn new() -> Self {
        Self { start: Instant::now(), log: Mutex::default() }
    }

    fn flops(&self, call: Call<'_>) -> Option<u64> {
        flops::direct(call).or_else(|| {
            let Some(signature) = call.op().signature() else { return flops::of_parts(call) };
            let key = (signature, Vec::from_iter(call.inputs().iter().map(|x| x.shape().to_vec())));
            let counts = &mut lock(&self.log).counts;
            if counts.len() == MAX_COUNTS {
                counts.clear();
            }
            *counts.entry(key).or_insert_with(|| flops::of_parts(call))
        })
    }

    /// The totals so far.
    pub fn table(&self, by: By) -> Table {
        let (mut rows, mut total) =
            (BTreeMap::new(), Row { name: "Total".into(), ..Row::default() });
        for (site, (_, tally)) in &lock(&self.log).sites {
            let name = match by {
                By::Op => site.op.clone(),
                By::Layer if site.path.is_empty() => "(no layer)".into(),
                By::Layer => site.path.clone(),
                By::Line => format!("{}:{}", site.line.file(), site.line.line()),
            };
            rows.entry(name.clone()).or_insert(Row { name, ..Row::default() }).add(tally);
            total.add(tally);
        }
        let mut rows = Vec::from_iter(rows.into_values());
        rows.sort_by_key(|row| std::cmp::Reverse(row.time));
        Table { rows, total, by }
    }

    /// JSON for Perfetto or `chrome://tracing`, with the first 524,288 ops and the memory after each.
    pub fn chrome_trace(&self) -> String {
        let log = lock(&self.log);
        let sites =
            HashMap::<_, _>::from_iter(log.sites.iter().map(|(site, (number, _))| (*number, site)));
        let (mut threads, microseconds) =
            (HashMap::new(), |time: Duration| time.as_secs_f64() * 1e6);
        let events = log.events.iter().map(|&Event { site, thread, start, time, live_bytes }| {
            let (Site { op, path, line, is_backward }, count) = (sites[&site], threads.len());
            let thread = *threads.entry(thread).or_insert(count);
            let op = json!({
                "name": op, "cat": if *is_backward { "backward" } else { "forward" }, "ph": "X",
                "ts": microseconds(start), "dur": microseconds(time), "pid": 0, "tid": thread,
                "args": { "layer": path, "line": line.to_string() },
            });
            let memory = json!({
                "name": "memory", "ph": "C", "ts": microseconds(start + time), "pid": 0,
                "args": { "bytes": live_bytes },
            });
            format!("{op},{memory}")
        });
        format!("{{\"traceEvents\":[\n{}\n]}}\n", Vec::from_iter(events).join(",\n"))
    }
}

impl Context for Profile {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (start, outputs) = (Instant::now(), call.proceed()?);
        let mut made = Vec::<&Tensor>::new();
        for y in outputs.iter().filter(|_| !call.op().is_effect()) {
            if !call.inputs().iter().chain(&made).any(|x| x.storage().is(y.storage())) {
                made.push(y);
            }
        }
        made.last().copied().map(wait_for);
        let (time, flops) = (start.elapsed(), self.flops(call));

        let touched = call.inputs().iter().chain(&made).filter(|_| !made.is_empty());
        let moved = touched.map(|x| bytes(x.len().min(x.storage().len()), x)).sum();
        let is_backward = call.marker::<Backward>().is_some();
        let site = Site {
            op: call.op().name().into(),
            path: call.path(),
            line: call.location(),
            is_backward,
        };
        let Log { sites, events, live, .. } = &mut *lock(&self.log);
        live.retain(|(storage, _)| storage.is_alive());
        live.extend(made.iter().map(|y| (y.storage().watch(), bytes(y.storage().len(), y))));
        let (live_bytes, count) = (live.iter().map(|(_, bytes)| bytes).sum(), sites.len());
        let (site, row) = sites.entry(site).or_insert((count, Row::default()));
        let (flops, uncounted) = (flops.unwrap_or_default(), flops.is_none().into());
        row.add(&Row {
            name: String::new(),
            calls: 1,
            time,
            flops,
            uncounted,
            bytes: moved,
            peak_bytes: live_bytes,
        });
        if events.len() < MAX_EVENTS {
            let (thread, start) = (thread::current().id(), start - self.start);
            events.push(Event { site: *site, thread, start, time, live_bytes });
        }
        Ok(outputs)
    }
}
