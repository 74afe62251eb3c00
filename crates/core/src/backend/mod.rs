//! What a device must provide. The core names no GPU: a back end is a crate that implements
//! [`Backend`], and hands users a [`Device`].
//!
//! A back end must run each [`Primitive`](crate::op::Primitive), for the element types that it supports. It may
//! decline any other op, and is then sent that op's parts.
//! Views, transfers, effects and ops whose sizes depend on values never reach it, and its storage is
//! never complex. On 16-bit floats it must
//! compute in `f32`, and round each result once, to the type in the task's specs.

mod device;
mod storage;

use std::ops::Range;

pub use device::Device;
pub(crate) use storage::Form;
pub use storage::{Storage, Watch};

pub use crate::cpu::host::HostBytes;

#[cfg(doc)]
use crate::op::apply_into;
use crate::op::{InPlace, Op, Outputs, Spec};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// Memory and kernels for one device.
pub trait Backend: Send + Sync + 'static {
    /// The name that users know the device by, such as `cuda:0`.
    fn name(&self) -> &str;

    /// A line about the hardware, for people.
    fn description(&self) -> String {
        self.name().to_owned()
    }

    /// Whether matrix products and convolutions are faster in `bf16` than in `f32`.
    fn has_fast_bf16(&self) -> bool {
        false
    }

    /// Whether it compiles kernels at run time, so that a [`Fusion`](crate::op::Fusion) or a
    /// [`ForEach`](crate::op::ForEach) is faster than its parts.
    fn generates_kernels(&self) -> bool {
        false
    }

    /// Returns the fast paths that failed their trials on this device, and so aren't used.
    fn dropped_paths(&self) -> Vec<DroppedPath> {
        Vec::new()
    }

    /// Copies elements from the host to new storage. `device` is the one made from this back end.
    fn upload(&self, device: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage>;

    /// Copies a range of a storage's elements to the host.
    fn download(&self, storage: &Storage, elements: Range<usize>, bytes: &mut [u8]) -> Result<()>;

    /// Runs an op, or declines it with `None`. The results may have any strides.
    fn run(&self, task: &mut Task<'_>) -> Result<Option<Outputs>>;

    /// Whether the back end can write an op's results over the donated tensors. It must decline if
    /// it would have to write storage that is [shared](Storage::is_shared), or a view that repeats
    /// an element.
    fn accepts_in_place(&self, _job: &InPlace<'_>) -> bool {
        false
    }

    /// Runs a job that `accepts_in_place` has just accepted, and drops whatever the back end has
    /// cached about the storage that it writes. If it fails, it must have written nothing.
    fn run_in_place(&self, _job: &mut InPlace<'_>) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, format!("{} runs no op in place", self.name())))
    }

    /// Returns a new [`Repeater`] if the back end prefers to run a compiled graph as a whole,
    /// instead of being offered a buffer for each result.
    fn repeater(&self) -> Option<Box<dyn Repeater>> {
        None
    }
}

/// A faster way to run some ops, which a device doesn't use because it gave a wrong result or an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DroppedPath {
    /// What it is, such as `attention of bf16 on tensor cores`.
    pub name: String,
    /// What went wrong in its trial.
    pub reason: String,
}

impl DroppedPath {
    /// Describes a path that was dropped.
    pub fn new(name: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { name: name.into(), reason: reason.into() }
    }
}

/// A function that runs the same ops at every call, all on one device and with no effects.
///
/// It drains its inputs, and may overwrite those that nothing else holds. After an error, the list
/// holds each input again, or the value that took over its memory.
pub type Routine<'a> = &'a dyn Fn(&mut Vec<Tensor>) -> Result<Vec<Tensor>>;

/// Runs one [`Routine`] many times. It may record the routine's work, and replay the recording
/// instead of calling the routine.
pub trait Repeater: Send {
    /// Gets ready for a graph's first run, for instance by compiling its kernels. Of the graph's
    /// repeaters, which each serve one set of sizes, only the first is asked to.
    fn prepare(&self, _routine: Routine<'_>, _inputs: &[Tensor]) {}

    /// Does what the routine would. The inputs have the same shapes and types at every call.
    fn call(&mut self, routine: Routine<'_>, inputs: &mut Vec<Tensor>) -> Result<Vec<Tensor>>;
}

/// An op for a back end to run. It has been validated, and its inputs are on that device.
#[derive(Debug)]
pub struct Task<'a> {
    pub(crate) op: &'a dyn Op,
    pub(crate) inputs: &'a [&'a Tensor],
    pub(crate) specs: &'a [Spec],
    pub(crate) buffers: &'a mut [Option<Storage>],
}

impl<'a> Task<'a> {
    /// The op.
    pub fn op(&self) -> &'a dyn Op {
        self.op
    }

    /// Its inputs, which may be any views.
    pub fn inputs(&self) -> &'a [&'a Tensor] {
        self.inputs
    }

    /// Returns the shape, element type and device that each result must have.
    pub fn specs(&self) -> &'a [Spec] {
        self.specs
    }

    /// Takes the storage that the caller of [`apply_into`] offered for one result, if it is on this
    /// device, of the result's element type, and long enough. A back end is free to ignore the
    /// offer.
    #[inline]
    pub fn take_buffer(&mut self, output: usize) -> Option<Storage> {
        let (buffer, spec) = (self.buffers.get_mut(output)?.take()?, self.specs.get(output)?);
        let fits = buffer.dtype() == spec.dtype()
            && buffer.len() >= spec.shape().iter().product::<usize>().max(1);
        (fits && buffer.device() == spec.device()).then_some(buffer)
    }
}
