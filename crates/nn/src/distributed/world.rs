//! The processes of one job, and how they keep in step.
//!
//! Before each collective the ranks *meet*: they compare a hash of what each is about to do. A rank
//! that has failed comes to that meeting with its error. So neither a failure nor a disagreement
//! leaves anybody waiting, and no data is added to data of another meaning.

use std::fmt::{self, Debug};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use overdub_core::{Device, Error, ErrorKind, Result};

use super::transport::{Route, Router, Transport};

/// The prefix of the `purpose` with which a rank reports its failure to `meet`.
const FAILED: &str = "\0";

/// The processes that run one job together, each of which is a *rank*.
///
/// Its collectives must be called by every rank, in the same order. If they aren't, or if a rank
/// has failed, each rank gets an error that says so, and from then on the world is unusable.
#[derive(Clone)]
pub struct World {
    rank: usize,
    size: usize,
    neighbors: Arc<[usize]>,
    state: Arc<Mutex<State>>,
}

enum State {
    Open(Connection),
    /// The world can't be used, for this reason.
    Ended(String),
}

pub(super) struct Connection {
    pub(super) transport: Box<dyn Transport>,
    router: Router,
    routes: Vec<(Device, Route)>,
}

impl World {
    /// A world of this process only, whose collectives return what they are given.
    pub fn alone() -> Self {
        let state = State::Ended("this rank is alone".into());
        Self { rank: 0, size: 1, neighbors: [0].into(), state: Arc::new(Mutex::new(state)) }
    }

    /// Runs `body` in the world of a transport, tells the other ranks how that ended, and leaves.
    #[doc(hidden)]
    pub fn run<R>(
        transport: Box<dyn Transport>,
        router: Router,
        body: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<R> {
        let world = Self {
            rank: transport.rank(),
            size: transport.size(),
            neighbors: transport.neighbors().into(),
            state: Arc::new(Mutex::new(State::Open(Connection {
                transport,
                router,
                routes: Vec::new(),
            }))),
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&world))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            world.report(&format_args!("it panicked: {text}"));
            resume_unwind(panic)
        });
        let value = outcome.inspect_err(|error| world.report(error))?;
        world.meet("the end", |_| Ok(()))?;
        let ended = State::Ended("`distributed::run` has returned".into());
        if let State::Open(connection) = std::mem::replace(&mut *world.state(), ended) {
            connection.transport.close();
        }
        Ok(value)
    }

    /// Returns this process's rank, counted from 0. Rank 0 is the one to print and to save.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The ranks on this host, in order, with this one among them.
    pub fn neighbors(&self) -> &[usize] {
        &self.neighbors
    }

    /// Waits for all ranks, and fails unless their values have the same `Debug` text. `what` names
    /// the value in the error, as in `"the vocabulary"`.
    pub fn agree(&self, what: &str, value: &impl Debug) -> Result<()> {
        self.agree_on_lines(what, &format!("{value:#?}"))
    }

    pub(crate) fn agree_on_lines(&self, what: &str, lines: &str) -> Result<()> {
        if self.size == 1 { Ok(()) } else { self.meet(&format!("{what}\n{lines}"), |_| Ok(())) }
    }

    /// Every rank's bytes, in the order of the ranks. They may differ in length.
    pub fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.size == 1 {
            return Ok(vec![bytes.to_vec()]);
        }
        self.meet("a gather", |connection| connection.transport.gather(bytes))
    }

    /// Describes, for display, how a device's tensors are summed. All ranks must call this
    /// together.
    #[doc(hidden)]
    pub fn route(&self, device: &Device) -> Result<String> {
        if self.size == 1 {
            return Ok("nowhere".into());
        }
        self.meet(&format!("the device\n{}", kind(device)), |connection| {
            Ok(match connection.route(device)? {
                Route::Direct(name, _) => name.clone(),
                Route::Host(None) => "MPI".into(),
                Route::Host(Some(reason)) => format!("MPI and host memory, since {reason}"),
            })
        })
    }

    /// Runs `work` once all ranks have called this with the same `purpose`. The first line of
    /// `purpose` is its subject, and any further lines are details.
    pub(super) fn meet<R>(
        &self,
        purpose: &str,
        work: impl FnOnce(&mut Connection) -> Result<R>,
    ) -> Result<R> {
        self.connected(|connection| {
            let transport = &mut connection.transport;
            let mut hasher = DefaultHasher::new();
            purpose.hash(&mut hasher);
            let digest = hasher.finish().cast_signed();
            if transport.greatest([digest, !digest])? == [digest, !digest] {
                return work(connection);
            }
            let all = transport.gather(purpose.as_bytes())?;
            let all: Vec<_> = all.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
            Err(discord(&all.iter().map(|text| &**text).collect::<Vec<_>>()))
        })
    }

    /// Runs `work` on the transport without synchronising the ranks first, for background sums.
    pub(super) fn in_background<R>(&self, work: impl FnOnce(&mut dyn Transport) -> R) -> Result<R> {
        self.connected(|connection| Ok(work(&mut *connection.transport)))
    }

    /// Runs `work` on the connection. If it fails, this rank is permanently out of step with the
    /// others, so the world ends.
    fn connected<R>(&self, work: impl FnOnce(&mut Connection) -> Result<R>) -> Result<R> {
        let mut state = self.state();
        match &mut *state {
            State::Open(connection) => {
                work(connection).inspect_err(|error| *state = State::Ended(error.to_string()))
            }
            State::Ended(why) => {
                Err(Error::new(ErrorKind::Invalid, format!("the ranks have parted: {why}")))
            }
        }
    }

    /// Ends the world, and passes the cause to the other ranks at their next call of `meet`.
    pub(super) fn report(&self, cause: &dyn fmt::Display) {
        let cause = cause.to_string();
        _ = self.meet(&format!("{FAILED}{cause}"), |_| Ok(()));
        *self.state() = State::Ended(cause);
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank, self.size)
    }
}

impl Connection {
    /// Returns the device's route. Call this only inside `meet`, since the first call for a device
    /// is a collective.
    pub(super) fn route(&mut self, device: &Device) -> Result<&Route> {
        let known = self.routes.iter().position(|(known, _)| known == device);
        let place = known.unwrap_or(self.routes.len());
        if known.is_none() {
            let (rank, transport) = (self.transport.rank(), &mut self.transport);
            let route = (self.router)(device, rank, &mut |bytes| transport.gather(bytes))?;
            self.routes.push((device.clone(), route));
        }
        Ok(&self.routes[place].1)
    }
}

/// A device's name without its number, which is what the ranks' devices have in common.
pub(super) fn kind(device: &Device) -> &str {
    device.name().split(':').next().unwrap_or_default()
}

/// Builds the error that explains why the ranks' purposes differ.
fn discord(purposes: &[&str]) -> Error {
    let failure = |(rank, purpose): (usize, &&str)| {
        Some(format!("rank {rank} failed: {}", purpose.strip_prefix(FAILED)?))
    };
    let first = purposes[0];
    let message = purposes.iter().enumerate().find_map(failure).unwrap_or_else(|| {
        let Some(rank) = purposes.iter().position(|&other| other != first) else {
            return "the ranks run different builds of the program".into();
        };
        let lines = |purpose| str::lines(purpose).map(str::trim).chain(["nothing more"]);
        let mut pairs = lines(first).zip(lines(purposes[rank]));
        match pairs.next().unwrap_or_default() {
            (subject, other) if subject == other => {
                let (ours, theirs) = pairs.find(|(a, b)| a != b).unwrap_or_default();
                let [ours, theirs] = [ours, theirs].map(|line| line.trim_end_matches(','));
                format!(
                    "the ranks disagree about {subject}: \
                     rank 0 has `{ours}`, but rank {rank} has `{theirs}`"
                )
            }
            (ours, theirs) => format!(
                "the ranks are out of step: rank 0 has come to {ours}, but rank {rank} to {theirs}"
            ),
        }
    });
    Error::new(ErrorKind::Invalid, message)
}
