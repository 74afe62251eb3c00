//! The tensor: a view of some storage, and whatever contexts have attached to this handle.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use crate::backend::Storage;
use crate::context::Attachments;
use crate::error::{InOp, ensure};
use crate::layout::{self, Layout};
use crate::op::Spec;
use crate::ops::complex;
use crate::size::{self, Shape, Size};
use crate::{DType, Device, Element, Result, cpu, foreign};

/// An immutable array whose rank, element type and device are run-time values.
///
/// Cloning is cheap, and views share their storage. Shapes and conventions are PyTorch's.
///
/// An operator gives a `Result`, and takes one on either side, but the other side must then be a tensor.
/// So `&a * &b + &c` needs no `?`, while `(&a * &b)? / 2.0` and `(&a * &b)? + &c * &d` do.
/// [`math!`](crate::math!) takes any formula as it stands.
///
/// ```
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
/// let centred = (&x - x.mean(Keep(-1)))?;
/// assert_eq!(centred.transpose(0, 1)?.to_vec::<f32>()?, [-1.0, -1.0, 0.0, 0.0, 1.0, 1.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    storage: Storage,
    pub(crate) view: Arc<View>,
    pub(crate) attachments: Attachments,
}

/// A layout, with the properties that every op needs computed in advance. A result shares its
/// input's `View` where it can.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) layout: Layout,
    len: usize,
    /// Whether the elements are the first of their storage, in row-major order.
    pub(crate) is_slice: bool,
    /// The symbolic sizes of a placeholder, if any of its sizes is a formula. The layout then holds
    /// their hints, which are their values in the call being captured.
    formulas: Option<Box<[Size]>>,
}

impl View {
    /// Returns the row-major view of a placeholder with these sizes.
    pub(crate) fn row_major(sizes: &[Size]) -> Self {
        let formulas = sizes.iter().any(|size| size.is_symbolic()).then(|| sizes.into());
        let shape = size::hints(sizes);
        // Sizes that overflow are refused when the op is validated.
        let len = layout::count(&shape).ok();
        let layout = match len {
            Some(_) => Layout::row_major(&shape),
            None => Layout { strides: shape.clone(), shape, offset: 0 },
        };
        Self { layout, len: len.unwrap_or(usize::MAX), is_slice: true, formulas }
    }

    #[inline]
    pub(crate) fn dims(&self) -> &[Size] {
        self.formulas.as_deref().unwrap_or(size::of_shape(&self.layout.shape))
    }

    #[inline]
    #[track_caller]
    pub(crate) fn shape(&self) -> &[usize] {
        if let Some(formulas) = &self.formulas {
            size::pinned(formulas);
        }
        &self.layout.shape
    }

    pub(crate) fn has_formulas(&self) -> bool {
        self.formulas.is_some()
    }
}

impl Tensor {
    /// A tensor on the CPU, from its elements in row-major order. A long vector's memory is kept, so
    /// the elements aren't held twice.
    #[track_caller]
    pub fn from_vec<T: Element>(values: Vec<T>, shape: impl AsRef<[usize]>) -> Result<Self> {
        foreign::adopt(values, shape.as_ref())
    }

    /// A tensor on the CPU, from its elements' bytes in row-major and native byte order.
    #[track_caller]
    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        foreign::copy(bytes, dtype, shape.as_ref()).in_op("tensor", &[])
    }

    /// The elements in row-major order. `T` must be the tensor's own element type.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let numbers = self.expect_dtype(T::DTYPE).and_then(|()| cpu::read(&self.unpaired()?));
        numbers.map(T::from_numbers).in_op("to_vec", &[self])
    }

    /// The elements' bytes, as [`from_bytes`](Self::from_bytes) takes them.
    #[track_caller]
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.unpaired().and_then(|reals| cpu::read_bytes(&reals)).in_op("to_bytes", &[self])
    }

    /// The value of a tensor that has exactly one element.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        let read = || {
            ensure!(self.len() == 1, Invalid, "there are {} elements, not 1", self.len());
            Ok(self.to_vec()?[0])
        };
        read().in_op("item", &[self])
    }

    /// The size along each axis, as plain numbers. A compiled function that reads these is compiled again
    /// for other sizes, which [`dims`](Self::dims) avoids.
    #[inline]
    #[track_caller]
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    /// The size along each axis, which may [vary](crate::size) in a compiled function.
    #[inline]
    pub fn dims(&self) -> &[Size] {
        self.view.dims()
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.layout().shape.len()
    }

    /// Returns the number of elements, over all axes. Like [`shape`](Self::shape), it gives a plain
    /// number, so a compiled function that reads it is compiled again when it changes.
    #[inline]
    #[track_caller]
    pub fn len(&self) -> usize {
        if self.view.has_formulas() { self.count().pinned() } else { self.view.len }
    }

    /// The number of elements, which may [vary](crate::size) in a compiled function.
    pub fn count(&self) -> Size {
        size::product(self.dims())
    }

    /// Whether some axis has size 0.
    #[inline]
    #[track_caller]
    pub fn is_empty(&self) -> bool {
        if self.view.has_formulas() { self.count() == 0 } else { self.view.len == 0 }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.storage().dtype()
    }

    /// Returns the device that holds the elements.
    #[inline]
    pub fn device(&self) -> &Device {
        self.storage().device()
    }

    /// For back ends: the memory that this tensor is a view of.
    #[inline]
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// For back ends: returns the back end's data in this tensor's storage, if that data is a `D`
    /// and nothing else shares the storage.
    pub fn data_mut<D: std::any::Any>(&mut self) -> Option<&mut D> {
        self.storage.data_mut()
    }

    /// For back ends: returns the distance in storage, in elements, between neighbours along each
    /// axis. Which strides an op's result has is the back end's choice, and may change between
    /// releases.
    pub fn strides(&self) -> &[usize] {
        &self.layout().strides
    }

    /// For back ends: the position of the first element in the storage.
    pub fn offset(&self) -> usize {
        self.layout().offset
    }

    /// Returns a key for caches, which is equal for the same view of the same storage. It returns
    /// `None` if the tensor carries a context's data, or if its owner may change it, because caches
    /// must skip such a tensor.
    pub fn identity(&self) -> Option<Identity> {
        (self.attachments.is_empty() && !cpu::may_change(&self.storage))
            .then(|| Identity(self.storage.clone(), self.layout().clone()))
    }

    /// Returns a counter of this tensor's clones, which doesn't keep the tensor alive.
    #[doc(hidden)]
    pub fn handles(&self) -> Handles {
        Handles(Arc::downgrade(&self.view))
    }

    /// Returns a clone that isn't counted among this tensor's [`handles`](Self::handles).
    #[doc(hidden)]
    #[must_use]
    pub fn uncounted(&self) -> Self {
        Self { view: Arc::new(View::clone(&self.view)), ..self.clone() }
    }

    #[inline]
    pub(crate) fn new(storage: Storage, mut layout: Layout) -> Self {
        let len = layout.len();
        if len == 0 {
            layout.offset = 0;
        }
        let is_slice = layout.offset == 0 && layout.is_row_major();
        Self::with_view(storage, Arc::new(View { len, is_slice, layout, formulas: None }))
    }

    #[inline]
    pub(crate) fn with_view(storage: Storage, view: Arc<View>) -> Self {
        Self { storage, view, attachments: Attachments::default() }
    }

    #[inline(always)]
    pub(crate) fn has_shape(&self, shape: &[usize]) -> bool {
        // For so few numbers, a loop is quicker than the call to `memcmp` that `==` makes.
        let found = self.shape();
        found.len() == shape.len() && found.iter().zip(shape).all(|(a, b)| a == b)
    }

    /// Returns a tensor with this layout over another storage.
    #[inline]
    pub(crate) fn with_storage(&self, storage: Storage) -> Self {
        Self::with_view(storage, Arc::clone(&self.view))
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.view.layout
    }

    /// Returns a handle on the same view and storage that carries `attachments` instead.
    pub(crate) fn with_attachments(&self, attachments: Attachments) -> Self {
        Self { attachments, ..self.with_storage(self.storage.clone()) }
    }

    /// A handle that carries no context's data.
    pub(crate) fn bare(&self) -> Self {
        self.with_attachments(Attachments::default())
    }

    #[inline]
    pub(crate) fn expect_dtype(&self, expected: DType) -> Result<()> {
        let found = self.dtype();
        ensure!(
            found == expected,
            DType,
            "expected {expected} but found {found}; convert with `cast`"
        );
        Ok(())
    }

    #[inline]
    pub(crate) fn expect_float(&self) -> Result<()> {
        if self.dtype().is_complex() {
            return Err(complex::refusal());
        }
        self.expect_float_or_complex()
    }

    #[inline]
    pub(crate) fn expect_float_or_complex(&self) -> Result<()> {
        let found = self.dtype();
        let fits = found.is_float() || found.is_complex();
        ensure!(fits, DType, "expected floats but found {found}; convert with `cast`");
        Ok(())
    }

    /// Checks that this tensor, called `name`, has the given shape and the element type of `like`.
    pub(crate) fn expect(&self, name: &str, shape: impl Shape, like: &Self) -> Result<()> {
        let (found, shape) = (self.dims(), &shape.sizes()[..]);
        let fits = size::must_match(found, shape);
        ensure!(fits, Invalid, "{name} must have the shape {shape:?}, not {found:?}");
        self.expect_dtype(like.dtype())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?})", Spec::like(self))
    }
}

/// What [`Tensor::handles`] returns.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Handles(Weak<View>);

impl Handles {
    /// Returns the current number of handles. An op's result that shares the tensor's layout counts
    /// as a handle too.
    pub fn count(&self) -> usize {
        self.0.strong_count()
    }
}

/// What [`Tensor::identity`] returns. It keeps the storage alive.
#[derive(Clone, Debug)]
pub struct Identity(Storage, Layout);

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.0.is(&other.0) && self.1 == other.1
    }
}

impl Eq for Identity {}

impl Hash for Identity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.address(), self.1.offset, &self.1.shape[..]).hash(state);
    }
}
