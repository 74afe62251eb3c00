//! Ranks that are threads of this process, so that data parallelism is tested without MPI.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use overdub::distributed::World;
use overdub::prelude::*;
use overdub::{Error, ErrorKind};
use overdub_nn::distributed::transport::{Route, Transport};

/// One of two ranks.
struct Pipe {
    rank: usize,
    outgoing: Sender<Vec<u8>>,
    incoming: Receiver<Vec<u8>>,
    /// Background sums are only made when they are waited for.
    started: VecDeque<Tensor>,
}

impl Transport for Pipe {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    fn neighbors(&self) -> Vec<usize> {
        vec![0, 1]
    }

    fn greatest(&mut self, values: [i64; 2]) -> Result<[i64; 2]> {
        let both = self.both(&Tensor::from_vec(values.to_vec(), [2])?)?;
        let greatest = both[0].maximum(&both[1])?.to_vec()?;
        Ok([greatest[0], greatest[1]])
    }

    fn gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        _ = self.outgoing.send(bytes.to_vec());
        let gone = |_| Error::new(ErrorKind::Io, "the other rank has left");
        let mut both = vec![self.incoming.recv().map_err(gone)?];
        both.insert(self.rank, bytes.to_vec());
        Ok(both)
    }

    fn broadcast(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(self.gather(bytes)?.swap_remove(0))
    }

    fn sum(&mut self, flat: &Tensor) -> Result<Tensor> {
        let both = self.both(flat)?;
        &both[0] + &both[1]
    }

    fn start_sum(&mut self, flat: &Tensor) -> Result<()> {
        self.started.push_back(flat.clone());
        Ok(())
    }

    fn advance(&mut self) {}

    fn finish_sum(&mut self) -> Result<Tensor> {
        let flat = self.started.pop_front().unwrap();
        self.sum(&flat)
    }

    fn close(self: Box<Self>) {}
}

impl Pipe {
    fn both(&mut self, x: &Tensor) -> Result<Vec<Tensor>> {
        let both = self.gather(&x.to_bytes()?)?;
        both.iter().map(|bytes| Tensor::from_bytes(bytes, x.dtype(), x.shape())).collect()
    }
}

/// What `body` gives on each of two ranks.
pub(crate) fn on_two<R: Send>(body: impl Fn(&World) -> Result<R> + Sync) -> [Result<R>; 2] {
    let [(to_first, at_first), (to_second, at_second)] = [channel(), channel()];
    thread::scope(|scope| {
        let start = |(rank, outgoing, incoming)| {
            let pipe = Box::new(Pipe { rank, outgoing, incoming, started: VecDeque::new() });
            scope.spawn(|| World::run(pipe, |_, _, _| Ok(Route::Host(None)), &body))
        };
        let ranks = [(0, to_second, at_first), (1, to_first, at_second)].map(start);
        ranks.map(|rank| rank.join().unwrap())
    })
}
