//! What a [`World`](super::World) needs of MPI and of NCCL, which live in crates of their own.

use overdub_core::{Device, Result, Tensor};

/// Collectives on host memory. Every rank makes the same calls in the same order, and a call that
/// waits too long for the others is an error.
pub trait Transport: Send {
    /// This process's place, from 0.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn size(&self) -> usize;

    /// The ranks on this host, in order, with this one among them.
    fn neighbors(&self) -> Vec<usize>;

    /// The greatest of the ranks' values at each of two places.
    fn greatest(&mut self, values: [i64; 2]) -> Result<[i64; 2]>;

    /// Every rank's bytes, which may differ in length.
    fn gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// The first rank's bytes. All ranks give as many.
    fn broadcast(&mut self, bytes: &[u8]) -> Result<Vec<u8>>;

    /// The sum over the ranks of a vector of `f32`, `f64` or `i64`. It is on the CPU, wherever that was.
    fn sum(&mut self, flat: &Tensor) -> Result<Tensor>;

    /// Starts a sum that runs in the background. These have an order of their own, so other calls
    /// may fall between them at different points on different ranks.
    fn start_sum(&mut self, flat: &Tensor) -> Result<()>;

    /// Moves the background sums on, without waiting.
    fn advance(&mut self);

    /// Waits for the oldest background sum.
    fn finish_sum(&mut self) -> Result<Tensor>;

    /// Leaves in good order. Dropping it leaves at once, which tells the launcher of a failure.
    fn close(self: Box<Self>);
}

/// Adds up a vector of `f32`, `f64` or `i64` across the ranks, without leaving its device.
pub type Link = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send>;

/// How sums of one device's tensors travel.
#[expect(missing_debug_implementations, reason = "it holds a closure, and users never meet it")]
pub enum Route {
    /// Through a library of the device's own, which is named.
    Direct(String, Link),
    /// Through host memory, with the reason if the device could have had better.
    Host(Option<String>),
}

/// [`Transport::gather`], lent to whoever sets up a [`Route`].
pub type Gather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

/// Finds a device's route. All ranks call it at once, and must come to the same kind of route.
pub type Router = fn(device: &Device, rank: usize, Gather<'_>) -> Result<Route>;
