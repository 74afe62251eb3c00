//! A device's memory, which tensors are views of.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use crate::error::ensure;
use crate::layout::{self, Layout};
use crate::op::Spec;
use crate::tensor::View;
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// A flat array of elements on a device, in whatever form its back end keeps them.
#[derive(Clone)]
pub struct Storage(Arc<Block<dyn Any + Send + Sync>>);

/// Tells whether a [`Storage`] still exists, without keeping it.
#[derive(Clone, Debug)]
pub struct Watch(Weak<Block<dyn Any + Send + Sync>>);

impl Watch {
    /// Whether any handle or tensor still has the storage.
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

/// How the CPU holds a storage's elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain,
    /// As `f32`s in fewer bits.
    Narrow,
    /// As a few rows of a matrix, whose other rows are all the same.
    Sparse,
}

struct Block<D: ?Sized> {
    device: Device,
    dtype: DType,
    len: usize,
    is_placeholder: bool,
    form: Form,
    is_unused_gradient: AtomicBool,
    data: D,
}

/// What complex storage holds: a back end's real storage, with the two parts of each element side
/// by side. No back end knows this type, so none can take complex elements for real ones.
struct Pairs(Storage);

#[expect(clippy::len_without_is_empty, reason = "nothing asks that of storage")]
impl Storage {
    /// Wraps a back end's `data`, which holds `len` elements.
    #[inline(always)]
    pub fn new(device: &Device, dtype: DType, len: usize, data: impl Any + Send + Sync) -> Self {
        Self::with_form(device, dtype, len, Form::Plain, data)
    }

    #[inline(always)]
    pub(crate) fn with_form(
        device: &Device,
        dtype: DType,
        len: usize,
        form: Form,
        data: impl Any + Send + Sync,
    ) -> Self {
        Self(Arc::new(Block {
            device: device.clone(),
            dtype,
            len,
            is_placeholder: false,
            form,
            is_unused_gradient: false.into(),
            data,
        }))
    }

    /// Returns this storage of `dtype.real()` as storage of `dtype`, over the same memory.
    pub(crate) fn viewed_as(self, dtype: DType) -> Self {
        match dtype.is_complex() {
            true => Self::new(&self.device().clone(), dtype, self.len() / 2, Pairs(self)),
            false => self,
        }
    }

    /// Returns the real storage that holds complex storage's parts.
    pub(crate) fn reals(&self) -> Option<&Self> {
        self.data().map(|Pairs(reals)| reals)
    }

    /// Makes a tensor that stands for a result that hasn't been computed. A context recognises it
    /// by `data`. It is an error to read the tensor, or for it to reach a back end.
    pub fn placeholder(spec: &Spec, data: impl Any + Send + Sync) -> Result<Tensor> {
        spec.check()?;
        let view = View::row_major(spec.dims());
        let storage = Self(Arc::new(Block {
            device: spec.device().clone(),
            dtype: spec.dtype(),
            len: view.layout.len(),
            is_placeholder: true,
            form: Form::Plain,
            is_unused_gradient: false.into(),
            data,
        }));
        Ok(Tensor::with_view(storage, view.into()))
    }

    /// Whether it is a [`placeholder`](Self::placeholder).
    #[inline]
    pub fn is_placeholder(&self) -> bool {
        self.0.is_placeholder
    }

    /// Whether it belongs to a [narrow](Tensor::narrowed) tensor.
    #[inline]
    pub fn is_narrow(&self) -> bool {
        self.0.form == Form::Narrow
    }

    #[inline]
    pub(crate) fn form(&self) -> Form {
        self.0.form
    }

    #[inline]
    pub(crate) fn expect_elements(&self) -> Result<()> {
        if self.is_placeholder() { Err(self.lack_of_elements()) } else { Ok(()) }
    }

    #[cold]
    fn lack_of_elements(&self) -> Error {
        if self.is_sample() {
            let message = "a tensor that differs between the samples of a `vmap` has no one value, and \
                 can't be used outside that call, or on a thread without its `context::Handle`; \
                 return it and read it afterwards";
            return Error::new(ErrorKind::Context, message);
        }
        let message = "a tensor has no value while its function is being captured; return it and read it afterwards";
        Error::new(ErrorKind::Captured, message)
    }

    /// See [`Tensor::is_unused_gradient`].
    #[inline]
    pub(crate) fn is_unused_gradient(&self) -> bool {
        self.0.is_unused_gradient.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_as_unused_gradient(&self) {
        self.0.is_unused_gradient.store(true, Ordering::Relaxed);
    }

    /// The back end's data, if it is a `D`.
    #[inline]
    pub fn data<D: Any>(&self) -> Option<&D> {
        (&self.0.data as &dyn Any).downcast_ref()
    }

    /// The back end's data, if it is a `D` and no other handle or tensor shares it.
    pub fn data_mut<D: Any>(&mut self) -> Option<&mut D> {
        let block = Arc::get_mut(&mut self.0)?;
        // The caller is about to overwrite the elements, so they stop being an unused gradient.
        *block.is_unused_gradient.get_mut() = false;
        (&mut block.data as &mut dyn Any).downcast_mut()
    }

    /// Whether another handle, a tensor or a [`Watch`] also refers to this storage, in which case
    /// it must not be written.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1 || Arc::weak_count(&self.0) > 0
    }

    /// Returns the device that holds the elements.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether both are handles on the same memory.
    pub fn is(&self, other: &Self) -> bool {
        self.address() == other.address()
    }

    /// Returns a weak handle that tells when this storage has been freed.
    pub fn watch(&self) -> Watch {
        Watch(Arc::downgrade(&self.0))
    }

    /// A number that no other storage has while this one exists.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// A row-major tensor over the first elements.
    pub fn into_tensor(self, shape: &[usize]) -> Result<Tensor> {
        layout::count(shape)?;
        self.into_view(shape, &Layout::row_major(shape).strides, 0)
    }

    /// A tensor with any strides. It is an error if it reaches past the end.
    pub fn into_view(self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Tensor> {
        layout::count(shape)?;
        let mut layout = Layout { shape: shape.into(), strides: strides.into(), offset };
        ensure!(
            shape.len() == strides.len() && layout.span().end <= self.len(),
            Invalid,
            "{layout:?} doesn't fit storage of {} elements",
            self.len()
        );
        // The check above doesn't bound the stride of an axis of size 1, or of an empty tensor.
        // Such strides are clamped, so that arithmetic on them can't overflow.
        for (&size, stride) in shape.iter().zip(&mut layout.strides) {
            if size == 1 || shape.contains(&0) {
                *stride = self.len().min(*stride);
            }
        }
        Ok(Tensor::new(self, layout))
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} × {} on {})", self.len(), self.dtype(), self.device())
    }
}
