//! An op's results, and their description before they exist.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use crate::layout;
use crate::size::{self, Size};
use crate::tensor::View;
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// One item for each of an op's results. Make it with `into` or `collect`, and read it as a slice.
#[derive(Clone, Debug)]
pub struct Outputs<T = Tensor>(Items<T>);

#[derive(Clone, Debug)]
enum Items<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> Outputs<T> {
    /// The only result. It is an error if there are more, or none.
    #[inline]
    pub fn one(self) -> Result<T> {
        match self.0 {
            Items::One(only) => Ok(only),
            many => Self(many).array().map(|[only]| only),
        }
    }

    /// The results as an array. It is an error if there aren't `N`.
    pub fn array<const N: usize>(self) -> Result<[T; N]> {
        let all = match self.0 {
            Items::One(only) => vec![only],
            Items::Many(all) => all,
        };
        all.try_into().map_err(|all: Vec<T>| {
            Error::new(ErrorKind::Invalid, format!("expected {N} results, not {}", all.len()))
        })
    }
}

impl<T> Default for Outputs<T> {
    fn default() -> Self {
        Self(Items::Many(Vec::new()))
    }
}

impl<T> Deref for Outputs<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.0 {
            Items::One(only) => std::slice::from_ref(only),
            Items::Many(all) => all,
        }
    }
}

impl<T> From<T> for Outputs<T> {
    #[inline]
    fn from(only: T) -> Self {
        Self(Items::One(only))
    }
}

impl<T, const N: usize> From<[T; N]> for Outputs<T> {
    fn from(all: [T; N]) -> Self {
        all.into_iter().collect()
    }
}

impl<T> FromIterator<T> for Outputs<T> {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        let mut all = all.into_iter().fuse();
        match (all.next(), all.next()) {
            (Some(only), None) => only.into(),
            (first, second) => {
                Self(Items::Many(first.into_iter().chain(second).chain(all).collect()))
            }
        }
    }
}

/// The shape, element type and device of a result.
#[derive(Clone)]
#[must_use]
pub struct Spec {
    shape: Shape,
    dtype: DType,
    device: Device,
}

#[derive(Clone)]
enum Shape {
    /// The view of an existing tensor, which avoids copying its shape, or a view with symbolic
    /// sizes.
    Of(Arc<View>),
    Numbers(Box<[usize]>),
}

impl PartialEq for Spec {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.device) == (other.dtype, &other.device) && self.dims() == other.dims()
    }
}

impl Eq for Spec {}

impl Hash for Spec {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dims(), self.dtype, &self.device).hash(state);
    }
}

/// Prints in the form `f32[2, 3] on cpu`.
impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype, self.dims(), self.device)
    }
}

impl Spec {
    /// Makes a spec from a shape, an element type and a device.
    #[inline]
    pub fn new(shape: &[usize], dtype: DType, device: &Device) -> Self {
        Self { shape: Shape::Numbers(shape.into()), dtype, device: device.clone() }
    }

    /// Like `new`, but with sizes that may [vary](crate::size).
    #[inline]
    pub fn with_dims(dims: &[Size], dtype: DType, device: &Device) -> Self {
        match dims.iter().any(|size| size.is_symbolic()) {
            true => Self {
                shape: Shape::Of(View::row_major(dims).into()),
                dtype,
                device: device.clone(),
            },
            false => Self::new(size::as_shape(dims), dtype, device),
        }
    }

    /// Makes a spec from sizes that may vary, with the element type and device of `like`.
    #[inline]
    pub fn sized(dims: &[Size], like: &Tensor) -> Self {
        Self::with_dims(dims, like.dtype(), like.device())
    }

    /// Returns a copy of this spec with `replace` applied to each size.
    pub fn map_sizes(&self, replace: impl FnMut(Size) -> Size) -> Self {
        let dims: size::Sizes = self.dims().iter().copied().map(replace).collect();
        Self::with_dims(&dims, self.dtype, &self.device)
    }

    /// Returns the spec of an existing tensor.
    #[inline]
    pub fn like(tensor: &Tensor) -> Self {
        let shape = Shape::Of(Arc::clone(&tensor.view));
        Self { shape, dtype: tensor.dtype(), device: tensor.device().clone() }
    }

    /// Makes a spec from a shape, with the element type and device of `like`.
    #[inline]
    pub fn shaped(shape: &[usize], like: &Tensor) -> Self {
        Self::new(shape, like.dtype(), like.device())
    }

    /// The size along each axis, as plain numbers: see [`Tensor::shape`].
    #[inline]
    #[track_caller]
    pub fn shape(&self) -> &[usize] {
        match &self.shape {
            Shape::Of(view) => view.shape(),
            Shape::Numbers(shape) => shape,
        }
    }

    /// The size along each axis, which may vary.
    #[inline]
    pub fn dims(&self) -> &[Size] {
        match &self.shape {
            Shape::Of(view) => view.dims(),
            // A number that is too large to be a `Size` is rejected by `check`.
            Shape::Numbers(shape) => size::of_shape(shape),
        }
    }

    /// Whether some size is [`Size::UNKNOWN`].
    #[inline]
    pub fn has_unknown_size(&self) -> bool {
        matches!(&self.shape, Shape::Of(view) if view.has_formulas() && view.dims().iter().any(|size| size.is_unknown()))
    }

    /// Checks that the sizes don't overflow.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match &self.shape {
            Shape::Of(view) if !view.has_formulas() => Ok(()),
            Shape::Of(view) => layout::count(&view.layout.shape).map(drop),
            Shape::Numbers(shape) => layout::count(shape).map(drop),
        }
    }

    /// Whether `tensor` has this shape.
    #[inline]
    pub(crate) fn fits(&self, tensor: &Tensor) -> bool {
        matches!(&self.shape, Shape::Of(view) if Arc::ptr_eq(view, &tensor.view))
            || self.has_sizes(tensor.dims())
    }

    fn has_sizes(&self, found: &[Size]) -> bool {
        let fits = |(size, &found): (&Size, &Size)| size.is_unknown() || size.must_equal(found);
        self.dims().len() == found.len() && self.dims().iter().zip(found).all(fits)
    }

    /// Returns the tensor that was given for the field at `path`. It is an error if the tensor is
    /// missing, or doesn't match this spec.
    pub fn matching(&self, path: &str, given: Option<Tensor>) -> Result<Tensor> {
        given.clone().filter(|given| Self::like(given) == *self).ok_or_else(|| {
            let name = if path.is_empty() { "the tensor".into() } else { format!("`{path}`") };
            let found = given.map_or("missing".into(), |given| format!("{given:?}"));
            Error::new(ErrorKind::Invalid, format!("{name} must be {self:?}, but is {found}"))
        })
    }

    /// Returns the given gradient or tangent, or zeros with this spec if it is `None`.
    pub(crate) fn or_zeros(&self, change: &Option<Tensor>) -> Result<Tensor> {
        change.clone().map_or_else(|| self.filled(0), Ok)
    }

    /// Returns a tensor with this spec that is filled with `value`.
    pub(crate) fn filled(&self, value: i32) -> Result<Tensor> {
        super::run(&super::Full { value: value.into(), spec: self.clone() }, &[])
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the device that will hold the elements.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }
}
