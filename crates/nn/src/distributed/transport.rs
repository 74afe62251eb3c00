//! What a [`World`](super::World) needs of MPI and of NCCL, which live in crates of their own.

use overdub_core::{Device, Result, Tensor};

/// Collectives on host memory. Every rank makes the same calls in the same order, and a call that
/// waits too long for the others is an error.
pub trait Transport: Send {
    /// Returns this process's rank, counted from 0.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn size(&self) -> usize;

    /// The ranks on this host, in order, with this one among them.
    fn neighbors(&self) -> Vec<usize>;

    /// Returns the element-wise maximum of `values` over all ranks.
    fn greatest(&mut self, values: [i64; 2]) -> Result<[i64; 2]>;

    /// Returns every rank's bytes, which may differ in length.
    fn gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Returns rank 0's bytes. Every rank must pass the same number of bytes.
    fn broadcast(&mut self, bytes: &[u8]) -> Result<Vec<u8>>;

    /// Sums a vector of `f32`, `f64` or `i64` over the ranks. The result is on the CPU, whatever
    /// the input's device.
    fn sum(&mut self, flat: &Tensor) -> Result<Tensor>;

    /// Starts a sum in the background. Background sums are ordered only among themselves, so ranks
    /// may interleave them differently with other calls.
    fn start_sum(&mut self, flat: &Tensor) -> Result<()>;

    /// Lets the background sums make progress, without blocking.
    fn advance(&mut self);

    /// Waits for the oldest background sum.
    fn finish_sum(&mut self) -> Result<Tensor>;

    /// Shuts down cleanly. Dropping the transport instead skips the shutdown, which tells the
    /// launcher of a failure.
    fn close(self: Box<Self>);
}

/// Adds up a vector of `f32`, `f64` or `i64` across the ranks, without leaving its device.
pub type Link = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send>;

/// How one device's tensors are summed across ranks.
#[expect(missing_debug_implementations, reason = "it holds a closure, and users never meet it")]
pub enum Route {
    /// The sum goes through the device's own library, such as NCCL. The string is its name.
    Direct(String, Link),
    /// The sum goes through host memory. If a direct route was unavailable, the string says why.
    Host(Option<String>),
}

/// A borrowed [`Transport::gather`], for the code that sets up a [`Route`].
pub type Gather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

/// Finds a device's route. All ranks call it at once, and must come to the same kind of route.
pub type Router = fn(device: &Device, rank: usize, Gather<'_>) -> Result<Route>;
