//! Making tensors on the CPU without a second copy of their elements.

use std::io::Read;

use overdub_kernels::CACHE_LINE;

use crate::error::{InOp, ensure};
use crate::layout::{self, Layout};
use crate::{DType, Device, Element, Result, Tensor, cpu};

/// Buffers smaller than this are copied. Copying them is as quick as keeping their owner, and gives
/// them the alignment that kernels are fastest on while their data is in the L1 cache.
const MIN_BORROWED_BYTES: usize = 16 << 10;

impl Tensor {
    /// A tensor on the CPU over bytes that `owner` keeps alive, such as a `bytes::Bytes` or another library's
    /// array. They are the elements in row-major and native byte order.
    ///
    /// They are never written, and must never change. They are only copied if there are few, or if they
    /// aren't aligned for `dtype`. The owner is dropped with the last view.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use overdub::prelude::*;
    ///
    /// let pixels: Arc<[u8]> = vec![7; 480 * 640].into();
    /// let picture = Tensor::from_owner(pixels.clone(), DType::U8, [480, 640])?;
    /// assert_eq!(picture.max(..)?.item::<u8>()?, 7);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    #[track_caller]
    pub fn from_owner(
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let bytes = owner.as_ref();
        if bytes.len() < MIN_BORROWED_BYTES || !is_aligned(bytes, dtype) {
            return Self::from_bytes(bytes, dtype, shape);
        }
        borrow(Box::new(owner), false, dtype, shape.as_ref()).in_op("tensor", &[])
    }

    /// Like [`from_owner`](Self::from_owner), but for bytes that their owner may change, such as a
    /// camera's frame. Each op reads the bytes as they are when it runs. They are never copied, so
    /// they must be aligned, and nothing that is computed from them is cached.
    ///
    /// They must not change while an op runs, nor between a forward pass and its backward pass.
    #[track_caller]
    pub fn from_changing_owner(
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let make = || {
            ensure!(dtype != DType::Bool, DType, "bools that may change can't be checked; use u8");
            if owner.as_ref().is_empty() {
                return Self::from_bytes(&[], dtype, shape);
            }
            ensure!(
                is_aligned(owner.as_ref(), dtype),
                Invalid,
                "the bytes aren't aligned for {dtype}"
            );
            borrow(Box::new(owner), true, dtype, shape.as_ref())
        };
        make().in_op("tensor", &[])
    }

    /// A tensor on the CPU, whose elements are read straight into its memory. They are in row-major and
    /// little-endian order, as files have them. It is an error if the reader ends before they do.
    pub fn from_reader(
        mut reader: impl Read,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        let storage = cpu::filled(dtype, layout::count(shape)?, |bytes| {
            let outcome = reader.read_exact(bytes);
            let has_ended =
                |error: &std::io::Error| error.kind() == std::io::ErrorKind::UnexpectedEof;
            ensure!(
                !outcome.as_ref().is_err_and(has_ended),
                Format,
                "it is cut short; copy it again"
            );
            outcome?;
            if cfg!(target_endian = "big") {
                bytes.chunks_mut(dtype.real().size()).for_each(<[u8]>::reverse);
            }
            check(bytes, dtype, shape)
        })?;
        storage.into_tensor(shape)
    }
}

/// Makes a tensor that takes ownership of `values`. A short vector is copied instead.
#[track_caller]
pub(crate) fn adopt<T: Element>(mut values: Vec<T>, shape: &[usize]) -> Result<Tensor> {
    /// The elements are those from `start` on.
    struct Elements<T> {
        values: Vec<T>,
        start: usize,
    }

    impl<T: Element> AsRef<[u8]> for Elements<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.values[self.start..])
        }
    }

    let (len, mut start) = (values.len(), 0);
    if size_of_val(&values[..]) >= MIN_BORROWED_BYTES {
        // Kernels lose up to a tenth on vectors that straddle cache lines, so the elements are
        // moved up, within their own allocation, to the start of a line.
        let room = CACHE_LINE / size_of::<T>();
        values.shrink_to(len + room);
        if values.try_reserve_exact(room).is_ok() {
            start = values.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
            values.extend_from_within(..start);
            values.copy_within(..len, start);
        }
    }
    Tensor::from_owner(Elements { values, start }, T::DTYPE, shape)
}

/// A tensor with a copy of some bytes.
pub(crate) fn copy(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    check(bytes, dtype, shape)?;
    Ok(Tensor::new(Device::cpu().upload(dtype, bytes)?, Layout::row_major(shape)))
}

fn borrow(owner: cpu::Owner, may_change: bool, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    check((*owner).as_ref(), dtype, shape)?;
    cpu::foreign(dtype, owner, may_change).into_tensor(shape)
}

fn is_aligned(bytes: &[u8], dtype: DType) -> bool {
    bytes.as_ptr().addr().is_multiple_of(dtype.real().size())
}

/// Checks that `bytes` has the right length for this type and shape, and that each bool is 0 or 1.
fn check(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<()> {
    let (needed, given) = (layout::count(shape)?, bytes.len() as f64 / dtype.size() as f64);
    let fits = bytes.len() == needed * dtype.size();
    ensure!(fits, Invalid, "the shape {shape:?} needs {needed} elements, but there are {given}");
    let valid = dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1);
    ensure!(valid, Invalid, "the byte of a bool must be 0 or 1");
    Ok(())
}
