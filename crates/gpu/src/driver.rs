//! What a GPU's back end provides: memory, a compiler and a queue. [`device`] adds the ops, a pool of
//! memory, a cache of kernels, and the errors of failed checks.

use std::ptr;
use std::sync::Mutex;

use overdub_core::op::Outputs;
use overdub_core::{Device, Error, ErrorKind, Result};

use crate::grid::WARP;
use crate::ir::interpret;
pub use crate::ir::{Binding, Program};
pub use crate::ops::features::{sample, samples};
use crate::runtime::{Gpu, lock};
pub use crate::runtime::{Offer, expect_agreement};
pub use crate::settings::Settings;
use crate::{Language, Target};

/// One GPU. Its writes, launches and reads take effect in the order of the calls, but only a read needs to
/// wait for them. It must keep a buffer alive while earlier calls still use it.
///
/// Launches, an [`Offer`]'s work and a [`Recorder`]'s work are never queued concurrently. The other
/// methods may be called at any moment.
pub trait Driver: Sized + Send + Sync + 'static {
    /// Memory on the device.
    type Buffer: Send + Sync;
    /// A compiled program.
    type Kernel: Send + Sync;

    /// The name that users know the device by, such as `wgpu:0`.
    fn name(&self) -> &str;

    /// Returns a human-readable line about the hardware.
    fn description(&self) -> String;

    /// Returns the device's kernel language and limits.
    fn target(&self) -> Target;

    /// Whether matrix products and convolutions are faster in `bf16` than in `f32`.
    fn has_fast_bf16(&self) -> bool {
        false
    }

    /// Allocates an uninitialised buffer. `bytes` is a multiple of 64. If there is no room, the
    /// error's kind must be [`OutOfMemory`](ErrorKind::OutOfMemory).
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Copies `bytes` to the start of a buffer. It may also overwrite up to three bytes after them.
    fn write(&self, buffer: &Self::Buffer, bytes: &[u8]) -> Result<()>;

    /// Copies from a buffer, starting at any byte.
    fn read(&self, buffer: &Self::Buffer, start: usize, bytes: &mut [u8]) -> Result<()>;

    /// Compiles a program. The runtime caches the result, so it asks for a program twice only if
    /// two threads first need it at the same time.
    fn compile(&self, program: &Program) -> Result<Self::Kernel>;

    /// Queues a kernel. `buffers` has one buffer for each of the program's
    /// [`bindings`](Program::bindings), paired with the number of its bytes that are in use. One
    /// that is only read may appear twice. `parameters[0]` is the number of groups, which is never 0.
    fn launch(
        &self,
        kernel: &Self::Kernel,
        buffers: &[(&Self::Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()>;

    /// Runs an op in a vendor's library, or declines it with `None`. The results must be dense. A
    /// fused matrix product or convolution is also offered alone, without its epilogue.
    fn accept(&self, _offer: &Offer<'_, Self>) -> Result<Option<Outputs>> {
        Ok(None)
    }

    /// Returns a number that changes whenever [`accept`](Self::accept) would run an op in another
    /// way than before, as it does after tuning.
    fn revision(&self) -> u64 {
        0
    }

    /// Whether each fast path must pass a trial before its first use. Only a driver that is itself
    /// the reference, or that computes nothing, should say no.
    fn needs_trials(&self) -> bool {
        true
    }

    /// Returns the recorder that replays compiled graphs, or `None` if the driver can't replay
    /// them.
    fn recorder(&self) -> Option<&dyn Recorder<Self::Buffer>> {
        None
    }
}

/// A function that queues all of the recorded work again.
pub type Replay = Box<dyn Fn() -> Result<()> + Send>;

/// Records a sequence of work, so that it can be queued again for the cost of one launch.
pub trait Recorder<Buffer> {
    /// Records the launches and library calls that `queue` makes, without running them. After an
    /// error, the device must work as before.
    fn record(&self, queue: &dyn Fn() -> Result<()>) -> Result<Replay>;

    /// Queues a copy of `bytes` bytes. `from` and `to` are each a buffer and a byte offset into it.
    fn copy(&self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) -> Result<()>;
}

/// Creates a device that runs every op and kernel through `driver`.
pub fn device(driver: impl Driver) -> Device {
    Device::new(Gpu::new(driver))
}

/// A driver that interprets programs on the CPU, slowly. With it, GPU code is tested without a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Interpreter(Target);

impl Interpreter {
    /// Creates an interpreter that reports `target` as its own, so it has that target's limits and
    /// receives the programs that the target would.
    pub fn posing_as(target: Target) -> Self {
        Self(target)
    }
}

/// The default interpreter supports every type and has generous limits.
impl Default for Interpreter {
    fn default() -> Self {
        Self(Target {
            has_f64: true,
            has_i64: true,
            has_subgroups: true,
            subgroup_size: WARP,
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

    fn needs_trials(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Self::Buffer> {
        let mut buffer = Vec::new();
        let full =
            |_| Error::new(ErrorKind::OutOfMemory, format!("could not allocate {bytes} bytes"));
        buffer.try_reserve_exact(bytes).map_err(full)?;
        // These bytes are NaNs as floats, which exposes reads of uninitialised memory.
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
        // A buffer can be locked only once, so its later bindings get copies.
        let copy = |(position, &(buffer, _)): (usize, &(&Self::Buffer, usize))| {
            let is_repeat = buffers[..position].iter().any(|(other, _)| ptr::eq(*other, buffer));
            is_repeat.then(|| Mutex::new(lock(buffer).clone()))
        };
        let copies = Vec::from_iter(buffers.iter().enumerate().map(copy));
        let sources = buffers.iter().zip(&copies);
        let mut held = Vec::from_iter(
            sources.map(|(&(buffer, used), copy)| (lock(copy.as_ref().unwrap_or(buffer)), used)),
        );
        // An index that failed its check reads element 0, so even an empty tensor needs one.
        let buffers = held.iter_mut().map(|(buffer, used)| &mut buffer[..(*used).max(8)]);
        interpret::run(program, buffers.collect(), parameters)
    }
}
