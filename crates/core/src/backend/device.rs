//! A handle on a back end.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Backend, DroppedPath, Repeater, Storage};
use crate::cpu::Cpu;
use crate::{DType, Result};

/// Where a tensor's elements are, and where ops on it run. It prints as its name.
///
/// Clones of one device are equal. The default is the CPU.
#[derive(Clone, Default)]
pub struct Device(
    /// The CPU is `None`, so that its tensors share no reference count among threads.
    Option<Arc<dyn Backend>>,
);

impl Device {
    /// The CPU.
    pub const fn cpu() -> Self {
        Self(None)
    }

    /// Makes a device that runs on `backend`. It is equal only to its own clones.
    pub fn new(backend: impl Backend) -> Self {
        Self(Some(Arc::new(backend)))
    }

    /// Its name, such as `cpu`.
    pub fn name(&self) -> &str {
        self.backend().name()
    }

    /// A line about the hardware, such as `cpu (AVX2, 8 threads)`.
    pub fn description(&self) -> String {
        self.backend().description()
    }

    /// Whether matrix products and convolutions are faster in `bf16` than in `f32`, as they are on
    /// NVIDIA's GPUs from Ampere on, given cuBLAS and cuDNN.
    pub fn has_fast_bf16(&self) -> bool {
        self.backend().has_fast_bf16()
    }

    /// See [`Backend::generates_kernels`].
    pub fn generates_kernels(&self) -> bool {
        self.backend().generates_kernels()
    }

    /// Returns the fast paths that were tried on this device and found wrong, and so aren't used.
    pub fn dropped_paths(&self) -> Vec<DroppedPath> {
        self.backend().dropped_paths()
    }

    /// Returns a new [`repeater`](Backend::repeater) from the device's back end, if it has one.
    pub fn repeater(&self) -> Option<Box<dyn Repeater>> {
        self.backend().repeater()
    }

    #[inline]
    pub(crate) fn backend(&self) -> &dyn Backend {
        self.0.as_deref().unwrap_or(&Cpu)
    }

    pub(crate) fn upload(&self, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        Ok(self.backend().upload(self, dtype.real(), bytes)?.viewed_as(dtype))
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Some(a), Some(b)) => Arc::ptr_eq(a, b),
            (a, b) => a.is_none() && b.is_none(),
        }
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ref().map(|backend| Arc::as_ptr(backend).addr()).hash(state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
