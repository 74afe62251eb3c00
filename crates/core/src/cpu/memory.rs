//! CPU tensors as slices, and slices as CPU tensors.

use std::ops::Deref;
use std::sync::OnceLock;

use overdub_kernels::elementwise::copy;
use overdub_kernels::{Buffer, Number, Strided};

use super::narrow::{Stored, widened};
use super::packed::Uses;
use super::sparse::Sparse;
use super::typed;
use crate::backend::{Form, Storage, Task};
use crate::layout::Layout;
use crate::op::Outputs;
use crate::ops::transfer;
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// What a CPU [`Storage`] holds.
pub(super) struct Memory {
    /// The elements that the CPU allocated. This is empty if they are in `foreign` instead.
    bytes: Buffer<u8>,
    /// Most storage has none. Behind one pointer, they cost little to the result of a small op.
    extras: OnceLock<Box<Extras>>,
}

#[derive(Default)]
struct Extras {
    /// If there is one, it holds the elements, and the buffer is empty.
    foreign: Option<Foreign>,
    /// The same, for narrow storage.
    stored: Option<Stored>,
    /// The same, for sparse storage.
    sparse: Option<Sparse>,
    uses: Uses,
}

impl Memory {
    #[inline(always)]
    fn foreign(&self) -> Option<&Foreign> {
        self.extras.get()?.foreign.as_ref()
    }
}

/// An object that keeps alive some bytes that were allocated elsewhere.
pub(crate) type Owner = Box<dyn AsRef<[u8]> + Send + Sync>;

/// Elements that aren't ours, and so are never written.
struct Foreign {
    owner: Owner,
    may_change: bool,
}

#[inline(always)]
pub(super) fn storage(dtype: DType, bytes: Buffer<u8>) -> Storage {
    Storage::new(
        &Device::cpu(),
        dtype,
        bytes.len() >> dtype.size().ilog2(),
        Memory { bytes, extras: OnceLock::new() },
    )
}

pub(super) fn upload(dtype: DType, bytes: &[u8]) -> Result<Storage> {
    let mut buffer = Buffer::new(bytes.len())?;
    copy(&bytes.into(), &mut buffer)?;
    Ok(storage(dtype, buffer))
}

/// Storage for `len` elements, all of whose bytes `fill` writes.
pub(crate) fn filled(
    dtype: DType,
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Storage> {
    let mut buffer = Buffer::new(len * dtype.size())?;
    fill(&mut buffer)?;
    Ok(storage(dtype.real(), buffer).viewed_as(dtype))
}

/// Storage over an owner's bytes, which must be aligned for `dtype`.
pub(crate) fn foreign(dtype: DType, owner: Owner, may_change: bool) -> Storage {
    let len = (*owner).as_ref().len() / dtype.real().size();
    let extras = Extras { foreign: Some(Foreign { owner, may_change }), ..Extras::default() };
    let memory = Memory { bytes: Buffer::default(), extras: Box::new(extras).into() };
    Storage::new(&Device::cpu(), dtype.real(), len, memory).viewed_as(dtype)
}

/// Storage for `len` narrow elements.
pub(super) fn narrow(stored: Stored, len: usize) -> Storage {
    let extras = Extras { stored: Some(stored), ..Extras::default() };
    let memory = Memory { bytes: Buffer::default(), extras: Box::new(extras).into() };
    Storage::with_form(&Device::cpu(), DType::F32, len, Form::Narrow, memory)
}

/// Storage for the `len` elements of a sparse matrix.
pub(super) fn from_sparse(sparse: Sparse, dtype: DType, len: usize) -> Storage {
    let extras = Extras { sparse: Some(sparse), ..Extras::default() };
    let memory = Memory { bytes: Buffer::default(), extras: Box::new(extras).into() };
    Storage::with_form(&Device::cpu(), dtype, len, Form::Sparse, memory)
}

/// What the storage holds, if it is sparse.
pub(super) fn sparse(storage: &Storage) -> Option<&Sparse> {
    storage.data::<Memory>()?.extras.get()?.sparse.as_ref()
}

/// What narrow storage holds.
pub(super) fn stored(storage: &Storage) -> Result<&Stored> {
    let stored = memory(storage)?.extras.get().and_then(|extras| extras.stored.as_ref());
    stored.ok_or_else(|| Error::new(ErrorKind::Invalid, "this storage isn't narrow"))
}

/// Whether the storage's owner may change its elements, in which case nothing computed from them
/// may be cached.
pub(crate) fn may_change(storage: &Storage) -> bool {
    let foreign = storage.reals().unwrap_or(storage).data::<Memory>().and_then(Memory::foreign);
    foreign.is_some_and(|foreign| foreign.may_change)
}

#[inline(always)]
fn memory(storage: &Storage) -> Result<&Memory> {
    storage.data().ok_or_else(|| Error::new(ErrorKind::Device, "the CPU didn't make this storage"))
}

#[inline(always)]
pub(super) fn elements<T: Number>(storage: &Storage) -> Result<&[T]> {
    let memory = memory(storage)?;
    debug_assert!(!storage.is_narrow());
    match memory.extras.get().map(|extras| &**extras) {
        Some(Extras { foreign: Some(foreign), .. }) => foreign_elements(foreign, storage),
        Some(Extras { sparse: Some(sparse), .. }) => sparse.bytes().map(bytemuck::cast_slice),
        _ => Ok(bytemuck::cast_slice(&memory.bytes)),
    }
}

/// Returns the owner's bytes as elements. Their length and alignment are checked at every call,
/// because nothing forces the owner to return the same bytes each time.
fn foreign_elements<'a, T: Number>(foreign: &'a Foreign, storage: &Storage) -> Result<&'a [T]> {
    let bytes = (*foreign.owner).as_ref();
    let is_whole = bytes.len() == storage.len() * storage.dtype().size();
    let elements = bytemuck::try_cast_slice(bytes).ok().filter(|_| is_whole);
    let message = "the owner of a tensor's bytes has changed their length or their alignment";
    elements.ok_or_else(|| Error::new(ErrorKind::Invalid, message))
}

pub(super) fn uses_of(storage: &Storage) -> Result<&Uses> {
    Ok(&memory(storage)?.extras.get_or_init(Box::default).uses)
}

/// Returns a tensor's storage as a slice that starts at the tensor's first element.
#[inline(always)]
pub(super) fn data<T: Number>(x: &Tensor) -> Result<&[T]> {
    Ok(&elements(x.storage())?[x.offset()..])
}

/// Whether this is the last handle on memory that the CPU may write.
pub(super) fn is_writable(storage: &Storage) -> bool {
    !storage.is_shared()
        && storage.form() == Form::Plain
        && memory(storage).is_ok_and(|memory| memory.foreign().is_none())
}

/// Returns the mutable [`data`] of a tensor whose storage [`is_writable`], and drops any packed
/// weights that were cached from its old elements.
pub(super) fn data_mut<T: Number>(x: &mut Tensor) -> Result<&mut [T]> {
    let offset = x.offset();
    let shared = || Error::new(ErrorKind::Invalid, "this storage may not be written");
    let memory =
        x.data_mut::<Memory>().filter(|memory| memory.foreign().is_none()).ok_or_else(shared)?;
    memory.extras.take();
    Ok(&mut bytemuck::cast_slice_mut(&mut memory.bytes)[offset..])
}

/// The elements of `x` broadcast to `shape`, with the axes taken in `order`.
pub(super) fn strided<'a, T: Number>(
    x: &'a Tensor,
    shape: &[usize],
    order: &[usize],
) -> Result<Strided<'a, T>> {
    let axes =
        order.iter().map(|&axis| (shape[axis], x.layout().broadcast_stride(shape.len(), axis)));
    Ok(Strided::new(data(x)?, axes)?)
}

/// Contiguous elements, which are either borrowed from a tensor or copied from it.
pub(super) enum Dense<'a, T> {
    Own(&'a [T]),
    Copy(Buffer<T>),
}

impl<T: Number> Deref for Dense<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Own(elements) => elements,
            Self::Copy(elements) => elements,
        }
    }
}

/// Returns the elements of `x` with the axes taken in `order`. They are copied only if they aren't
/// already stored that way.
pub(super) fn dense<'a, T: Number>(x: &'a Tensor, order: &[usize]) -> Result<Dense<'a, T>> {
    if x.layout().is_dense(order.iter().copied()) && !x.storage().is_narrow() {
        return Ok(Dense::Own(&data(x)?[..x.len()]));
    }
    let mut elements = Buffer::new(x.len())?;
    copy(&strided(&widened(x)?, x.shape(), order)?, &mut elements)?;
    Ok(Dense::Copy(elements))
}

pub(super) fn row_major(rank: usize) -> crate::layout::Dims {
    (0..rank).collect()
}

/// Memory for at least `len` elements of one of the task's results.
#[inline(always)]
pub(super) fn allocate(task: &mut Task<'_>, index: usize, len: usize) -> Result<Buffer<u8>> {
    let mut offered = task.take_buffer(index).filter(|storage| storage.form() == Form::Plain);
    match offered.as_mut().and_then(Storage::data_mut::<Memory>) {
        Some(memory) if memory.foreign().is_none() => Ok(std::mem::take(&mut memory.bytes)),
        _ => Ok(Buffer::new(len * task.specs()[index].dtype().size())?),
    }
}

/// A result that a kernel is yet to write.
pub(super) struct Unwritten {
    dtype: DType,
    bytes: Buffer<u8>,
    layout: Layout,
}

impl Unwritten {
    /// One of the task's results, to be stored with its axes in `order`.
    pub(super) fn new(task: &mut Task<'_>, index: usize, order: &[usize]) -> Result<Self> {
        let layout = Layout::dense(task.specs()[index].shape(), order.iter().copied());
        let bytes = allocate(task, index, layout.len())?;
        Ok(Self { dtype: task.specs()[index].dtype(), bytes, layout })
    }

    #[inline(always)]
    pub(super) fn elements<T: Number>(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.bytes)[..self.layout.len()]
    }

    #[inline(always)]
    pub(super) fn finish(self) -> Tensor {
        Tensor::new(storage(self.dtype, self.bytes), self.layout)
    }

    /// Runs `kernel` to fill this result, and returns it as the op's only output.
    #[inline(always)]
    pub(super) fn write<T: Number>(
        mut self,
        kernel: impl FnOnce(&mut [T]) -> overdub_kernels::Result<()>,
    ) -> Result<Outputs> {
        kernel(self.elements())?;
        Ok(self.finish().into())
    }
}

/// The elements of a tensor on any device, in row-major order.
pub(crate) fn read<T: Number>(x: &Tensor) -> Result<Vec<T>> {
    x.storage().expect_elements()?;
    if *x.device() != Device::cpu() {
        return read(&transfer::copy(&[x], &Device::cpu())?.one()?);
    }
    let mut elements = zeroed(x.len())?;
    copy(&strided(&widened(x)?, x.shape(), &row_major(x.rank()))?, &mut elements)?;
    Ok(elements)
}

pub(crate) fn read_bytes(x: &Tensor) -> Result<Vec<u8>> {
    x.storage().expect_elements()?;
    if *x.device() != Device::cpu() {
        return read_bytes(&transfer::copy(&[x], &Device::cpu())?.one()?);
    }
    let mut bytes = zeroed(x.len() * x.dtype().size())?;
    bytes.copy_from_slice(&bytes_in_order(x, &row_major(x.rank()))?);
    Ok(bytes)
}

/// The bytes of a tensor of any type, with the axes taken in `order`.
pub(super) fn bytes_in_order(x: &Tensor, order: &[usize]) -> Result<Buffer<u8>> {
    let mut bytes = Buffer::new(x.len() * x.dtype().size())?;
    if x.dtype().is_half() {
        let axes =
            order.iter().map(|&axis| (x.shape()[axis], 2 * x.strides()[axis])).chain([(2, 1)]);
        copy(&Strided::new(&elements(x.storage())?[2 * x.offset()..], axes)?, &mut bytes)?;
    } else {
        typed!(Number, x.dtype(), T => copy::<T>(&strided(&widened(x)?, x.shape(), order)?, bytemuck::cast_slice_mut(&mut bytes))?);
    }
    Ok(bytes)
}

fn zeroed<T: Number>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        Error::new(
            ErrorKind::OutOfMemory,
            format!("could not allocate {} bytes", len * size_of::<T>()),
        )
    })
}
