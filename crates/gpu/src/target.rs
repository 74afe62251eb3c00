//! The language and limits of the device that a kernel is built for.

use overdub_core::DType;

use crate::grid::{GROUP_SIZE, WARP};

/// The source language that a kernel is emitted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Language {
    /// No source is emitted, because the CPU interprets the program.
    Interpreted,
    /// WGSL, for Metal and Vulkan.
    Wgsl,
    /// CUDA C.
    Cuda,
}

/// A device's language and limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Target {
    /// The language that the device's kernels are emitted in.
    pub language: Language,
    /// For CUDA, the compute capability, such as 90. It is 0 for other languages.
    pub generation: u32,
    /// Whether it has `f64`.
    pub has_f64: bool,
    /// Whether it has `i64`.
    pub has_i64: bool,
    /// Whether its subgroups have more than one thread.
    pub has_subgroups: bool,
    /// The fewest threads in a subgroup, which is a power of two. They are neighbours in their
    /// group, and exchange values without shared memory.
    pub subgroup_size: usize,
    /// Whether one instruction reads or writes several neighbouring elements.
    pub has_vector_access: bool,
    /// Whether it has NVIDIA's instructions that convert to and from 16-bit floats: `f16`, and
    /// `bf16` from generation 80.
    pub has_half_conversions: bool,
    /// Whether it has NVIDIA's `mma` and `ldmatrix` instructions, for the same types.
    pub has_tensor_cores: bool,
    /// The most threads in a group.
    pub max_group_size: usize,
    /// The most memory that a group can share.
    pub max_shared_bytes: usize,
    /// The most buffers, or pieces of them, that a kernel can use.
    pub max_bindings: usize,
    /// The most bytes of arguments to a launch, counting 8 for each buffer.
    pub max_argument_bytes: usize,
    /// The most bytes in one binding. A larger buffer is bound in pieces, whose size is the highest
    /// power of two up to this.
    pub max_binding_bytes: usize,
    /// The most loop iterations that a thread can safely run in total, if the driver cuts long
    /// loops short.
    pub max_rounds: Option<u32>,
}

impl Target {
    /// Returns a target with the minimum features and limits that every device must have.
    pub fn new(language: Language) -> Self {
        Self {
            language,
            generation: 0,
            has_f64: false,
            has_i64: false,
            has_subgroups: false,
            subgroup_size: 1,
            has_vector_access: true,
            has_half_conversions: false,
            has_tensor_cores: false,
            max_group_size: GROUP_SIZE,
            max_shared_bytes: 16 << 10,
            max_bindings: 8,
            max_argument_bytes: 16 << 10,
            max_binding_bytes: 128 << 20,
            max_rounds: None,
        }
    }

    /// Returns the target of an NVIDIA GPU of this compute capability, such as 90. It assumes a
    /// compiler from CUDA 11 on.
    pub fn cuda(generation: u32) -> Self {
        Self {
            generation,
            has_f64: true,
            has_i64: true,
            has_subgroups: true,
            subgroup_size: WARP,
            has_half_conversions: true,
            has_tensor_cores: generation >= 75,
            max_group_size: 1024,
            max_shared_bytes: 48 << 10,
            max_bindings: 256,
            max_argument_bytes: 4 << 10,
            max_binding_bytes: usize::MAX,
            ..Self::new(Language::Cuda)
        }
    }

    /// Returns the size in bytes of each piece of a buffer, except its last.
    pub fn piece_bytes(&self) -> usize {
        1 << self.max_binding_bytes.max(256).ilog2()
    }

    pub(crate) fn pieces(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.piece_bytes()).max(1)
    }

    /// Whether the instructions for 16-bit floats, if the device has them, take this type.
    pub(crate) fn knows_half(&self, dtype: DType) -> bool {
        dtype == DType::F16 || dtype == DType::BF16 && self.generation >= 80
    }

    pub(crate) fn has(&self, dtype: DType) -> bool {
        match dtype {
            DType::F64 => self.has_f64,
            DType::I64 => self.has_i64,
            _ => true,
        }
    }
}
