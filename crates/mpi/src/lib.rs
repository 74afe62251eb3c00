//! Collectives over MPI. Use them through `overdub::distributed`, with the feature `mpi`.

mod request;

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::time::Duration;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::traits::Group;
use overdub_core::{Error, ErrorKind, Result, Tensor, ensure};
use overdub_nn::distributed::transport::Transport;
use request::Request;

/// This process's membership of `MPI_COMM_WORLD`.
pub struct Mpi {
    /// Dropping the session is a collective, which would wait for ever for a rank that has failed.
    session: ManuallyDrop<Session>,
    sums: VecDeque<Request>,
    neighbors: Vec<usize>,
    patience: Duration,
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mpi").field("neighbors", &self.neighbors).finish_non_exhaustive()
    }
}

/// The fields drop in order, so MPI is finalised last.
struct Session {
    /// The communicator for collectives that are waited for immediately.
    foreground: SimpleCommunicator,
    background: SimpleCommunicator,
    _universe: Universe,
}

#[expect(unsafe_code)]
// SAFETY: MPI was initialised for calls from any one thread at a time, and each call takes `&mut self`.
unsafe impl Send for Mpi {}

impl Mpi {
    /// Initialises MPI and joins the other ranks. A process can only do this once. A collective
    /// that waits longer than `patience` is an error.
    pub fn join(patience: Duration) -> Result<Self> {
        let again = || Error::new(ErrorKind::Invalid, "MPI can only be started once in a process");
        let (universe, threading) =
            mpi::initialize_with_threading(Threading::Serialized).ok_or_else(again)?;
        ensure!(
            threading >= Threading::Serialized,
            Unsupported,
            "this MPI was built without support for threads"
        );
        let world = universe.world();
        let host = world.split_shared(world.rank()).group();
        let neighbors = (0..host.size()).filter_map(|n| host.translate_rank(n, &world.group()));
        let neighbors = neighbors.map(|rank| rank as usize).collect();
        drop(host);
        let (foreground, background) = (world.duplicate(), world.duplicate());
        let session = ManuallyDrop::new(Session { foreground, background, _universe: universe });
        Ok(Self { session, sums: VecDeque::new(), neighbors, patience })
    }
}

impl Transport for Mpi {
    fn rank(&self) -> usize {
        self.session.foreground.rank() as usize
    }

    fn size(&self) -> usize {
        self.session.foreground.size() as usize
    }

    fn neighbors(&self) -> Vec<usize> {
        self.neighbors.clone()
    }

    fn greatest(&mut self, values: [i64; 2]) -> Result<[i64; 2]> {
        let values = Tensor::from_vec(values.into(), [2])?;
        let request = Request::reduce(&self.session.foreground, &values, SystemOperation::max())?;
        let greatest = request.wait_idly(self.patience)?.to_vec()?;
        Ok([greatest[0], greatest[1]])
    }

    fn gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (this_rank, size) = (self.rank(), self.size());
        let mut lengths = vec![0; size];
        lengths[this_rank] = bytes.len() as i64;
        let lengths = self.sum(&Tensor::from_vec(lengths, [size])?)?.to_vec::<i64>()?;
        let start = |(rank, len): (usize, i64)| {
            let sent = (rank == this_rank).then_some(bytes);
            Request::broadcast(&self.session.foreground, rank, len as usize, sent)
        };
        let requests: Vec<_> = lengths.into_iter().enumerate().map(start).collect::<Result<_>>()?;
        requests.into_iter().map(|request| request.wait(self.patience)?.to_bytes()).collect()
    }

    fn broadcast(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let sent = (self.rank() == 0).then_some(bytes);
        let request = Request::broadcast(&self.session.foreground, 0, bytes.len(), sent)?;
        request.wait(self.patience)?.to_bytes()
    }

    fn sum(&mut self, flat: &Tensor) -> Result<Tensor> {
        Request::reduce(&self.session.foreground, flat, SystemOperation::sum())?.wait(self.patience)
    }

    fn start_sum(&mut self, flat: &Tensor) -> Result<()> {
        let request = Request::reduce(&self.session.background, flat, SystemOperation::sum())?;
        self.sums.push_back(request);
        Ok(())
    }

    fn advance(&mut self) {
        _ = self.sums.iter_mut().all(Request::is_done);
    }

    fn finish_sum(&mut self) -> Result<Tensor> {
        let none = || Error::new(ErrorKind::Invalid, "no sum has been started");
        self.sums.pop_front().ok_or_else(none)?.wait(self.patience)
    }

    fn close(self: Box<Self>) {
        drop(ManuallyDrop::into_inner(self.session));
    }
}
