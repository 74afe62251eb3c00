//! What a GPU's back end provides: memory, a compiler and a queue. [`device`] adds the ops, a pool of
//! memory, a cache of kernels, and the errors of failed checks.

use std::sync::Mutex;

use overdub_core::op::Outputs;
use overdub_core::{Device, Error, ErrorKind, Result};

use crate::ir::interpret;
pub use crate::ir::{Binding, Program};
pub use crate::runtime::Offer;
use crate::runtime::{Gpu, lock};
pub use crate::settings::Settings;
use crate::{Language, Target};

/// One GPU. Its writes, launches and reads take effect in the order of the calls, but only a read needs to
/// wait for them. It must keep a buffer alive while earlier calls still use it.
///
/// Launches, an [`Offer`]'s work and a [`Recorder`]'s come one at a time. The rest may come at any moment.
pub trait Driver: Sized + Send + Sync + 'static {
    /// Memory on the device.
    type Buffer: Send + Sync;
    /// A compiled program.
    type Kernel: Send + Sync;

    /// The name that users know the device by, such as `wgpu:0`.
    fn name(&self) -> &str;

    /// A line about the hardware, for people.
    fn description(&self) -> String;

    /// Its language and limits.
    fn target(&self) -> Target;

    /// A buffer with anything in it, of a multiple of 64 bytes. If there is no room, the error's kind must
    /// be [`OutOfMemory`](ErrorKind::OutOfMemory).
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Copies to the start of a buffer. It may also change up to three bytes after those.
    fn write(&self, buffer: &Self::Buffer, bytes: &[u8]) -> Result<()>;

    /// Copies from a buffer, starting at any byte.
    fn read(&self, buffer: &Self::Buffer, start: usize, bytes: &mut [u8]) -> Result<()>;

    /// Compiles a program, which is asked for only once.
    fn compile(&self, program: &Program) -> Result<Self::Kernel>;

    /// Queues a kernel. It has a buffer for each of its [`bindings`](Program::bindings), with the bytes of it
    /// that are in use. The first of the `parameters` is its number of groups, which isn't 0.
    fn launch(
        &self,
        kernel: &Self::Kernel,
        buffers: &[(&Self::Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()>;

    /// Runs an op in a vendor's library, or declines it with `None`. The results must be dense. A product or
    /// a convolution is also offered bare, without what is added to it.
    fn accept(&self, _offer: &Offer<'_, Self>) -> Result<Option<Outputs>> {
        Ok(None)
    }

    /// What compiled graphs are replayed with, if they can be.
    fn recorder(&self) -> Option<&dyn Recorder<Self::Buffer>> {
        None
    }
}

/// Queues all of the work that was recorded.
pub type Replay = Box<dyn Fn() -> Result<()> + Send>;

/// A driver's way to queue much work for the price of one launch.
pub trait Recorder<Buffer> {
    /// Records the launches and the offers' work that `queue` makes, and doesn't run them. After an error, the
    /// device must work as before.
    fn record(&self, queue: &dyn Fn() -> Result<()>) -> Result<Replay>;

    /// Queues a copy between two buffers, each from some byte on.
    fn copy(&self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) -> Result<()>;
}

/// A device that runs every op and kernel through a driver.
pub fn device(driver: impl Driver) -> Device {
    Device::new(Gpu::new(driver))
}

/// A driver that interprets programs on the CPU, slowly. With it, GPU code is tested without a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Interpreter(Target);

impl Interpreter {
    /// One that has a target's limits, and is given the programs that it would be.
    pub fn posing_as(target: Target) -> Self {
        Self(target)
    }
}

/// One that has every type, and generous limits.
impl Default for Interpreter {
    fn default() -> Self {
        Self(Target {
            has_f64: true,
            has_i64: true,
            has_subgroups: true,
            max_group_size: 1024,
            max_shared_bytes: 48 << 10,
            max_bindings: 256,
            max_binding_bytes: usize::MAX,
            ..Target::new(Language::Interpreted)
        })
    }
}

impl Driver for Interpreter {
    type Buffer = Mutex<Vec<u8>>;
    type Kernel = Program;

    fn name(&self) -> &str {
        "interpreter"
    }

    fn description(&self) -> String {
        "interpreter (GPU kernels on the CPU)".into()
    }

    fn target(&self) -> Target {
        self.0
    }

    fn allocate(&self, bytes: usize) -> Result<Self::Buffer> {
        let mut buffer = Vec::new();
        let full =
            |_| Error::new(ErrorKind::OutOfMemory, format!("could not allocate {bytes} bytes"));
        buffer.try_reserve_exact(bytes).map_err(full)?;
        // These are NaNs, so that reading what was never written shows.
        buffer.resize(bytes, u8::MAX);
        Ok(buffer.into())
    }

    fn write(&self, buffer: &Self::Buffer, bytes: &[u8]) -> Result<()> {
        lock(buffer)[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, buffer: &Self::Buffer, start: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&lock(buffer)[start..start + bytes.len()]);
        Ok(())
    }

    fn compile(&self, program: &Program) -> Result<Program> {
        Ok(program.clone())
    }

    fn launch(
        &self,
        program: &Program,
        buffers: &[(&Self::Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()> {
        let mut held = Vec::from_iter(buffers.iter().map(|&(buffer, used)| (lock(buffer), used)));
        // A position that failed its check is read as the first, even in an empty tensor.
        let buffers = held.iter_mut().map(|(buffer, used)| &mut buffer[..(*used).max(8)]);
        interpret::run(program, buffers.collect(), parameters)
    }
}
