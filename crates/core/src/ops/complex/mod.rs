//! Complex tensors: making them, and taking them apart.
//!
//! A complex tensor's storage wraps a real one, which holds its parts in pairs. [`ComplexView`]
//! converts between the two, and the seam rewrites every other op on complex tensors as ops on real
//! ones. So no back end, derivative rule or context does complex arithmetic. The gradient at `a + bi`
//! comes out as `∂/∂a + i ∂/∂b`, which is PyTorch's convention.

mod functions;
mod lowering;

pub(crate) use lowering::{lowered, refusal};

use super::stack;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::layout::Layout;
use crate::op::{
    Batch, Contiguous, Derivative, Forward, Op, Outputs, Spec, exactly, function, run,
};
use crate::{DType, Result, Tensor, size};

/// A view of complex numbers as pairs of reals, or the reverse. The core runs it itself, for every
/// device. Contexts see any other op on complex tensors as real ops between two of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ComplexView {
    /// The op behind [`Tensor::view_as_real`].
    AsReal,
    /// The op behind [`Tensor::view_as_complex`].
    AsComplex,
}

impl Op for ComplexView {
    identified_by_value!();

    fn name(&self) -> &str {
        match self {
            Self::AsReal => "view_as_real",
            Self::AsComplex => "view_as_complex",
        }
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        let (dtype, device) = (x.dtype(), x.device());
        if *self == Self::AsReal {
            x.expect_complex()?;
            return Ok(Spec::with_dims(&with_parts(x.dims()), dtype.real(), device).into());
        }
        let is_part = matches!(dtype, DType::F32 | DType::F64);
        ensure!(is_part, DType, "the parts of a complex number are f32 or f64, not {dtype}");
        let has_pairs = x.dims().last().is_some_and(|parts| parts.must_equal(2));
        ensure!(has_pairs, Invalid, "the last axis must have size 2");
        Ok(Spec::with_dims(&x.dims()[..x.rank() - 1], dtype.complex(), device).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        if *self == Self::AsReal {
            return Ok(Some(x.unpaired()?.into()));
        }
        let (Layout { shape, strides, offset }, axes) = (x.layout(), x.rank() - 1);
        let is_aligned = |axis: usize| shape[axis] == 1 || strides[axis] % 2 == 0;
        if !(x.is_empty() || strides[axes] == 1 && offset % 2 == 0 && (0..axes).all(is_aligned)) {
            let dense = run(&Contiguous, &[x])?;
            ensure!(dense.view.is_slice, Device, "its copy isn't row-major");
            return self.evaluate(&[&dense]);
        }
        let strides = strides[..axes].iter().map(|stride| stride / 2).collect();
        let layout = Layout { shape: shape[..axes].into(), strides, offset: offset / 2 };
        Ok(Some(Tensor::new(x.storage().clone().viewed_as(x.dtype().complex()), layout).into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(self, ..)
    }

    fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let reverse = match self {
            Self::AsReal => Tensor::view_as_complex,
            Self::AsComplex => Tensor::view_as_real,
        };
        Ok(Some(Derivative::new().input(0, reverse).linear().masking_nothing()))
    }
}

/// Adds the axis that holds the two parts of each number.
pub(crate) fn with_parts(shape: &[size::Size]) -> Vec<size::Size> {
    [shape, &[2.into()]].concat()
}

/// Complex numbers.
impl Tensor {
    /// Makes complex numbers from their parts, which broadcast. `f64` gives `c128`, and any other
    /// float gives `c64`.
    ///
    /// ```
    /// use overdub::prelude::*;
    /// use overdub::Complex;
    ///
    /// let [real, imag] = [3.0f32, 4.0].map(|part| Tensor::from_vec(vec![part], []));
    /// let z = Tensor::complex(&real?, &imag?)?;
    /// assert_eq!((&z * &z)?.item::<Complex<f32>>()?, Complex::new(-7.0, 24.0));
    /// assert_eq!(z.abs()?.item::<f32>()?, 5.0);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    #[track_caller]
    pub fn complex(real: &Self, imag: &Self) -> Result<Self> {
        function("complex", &[real, imag], || {
            real.expect_float()?;
            let shape = size::broadcast(real.dims(), imag.dims())?;
            stack([real.broadcast_to(&shape)?, imag.broadcast_to(&shape)?], -1)?.view_as_complex()
        })
    }

    /// Makes complex numbers from their magnitudes and their angles, which broadcast.
    #[track_caller]
    pub fn polar(abs: &Self, angle: &Self) -> Result<Self> {
        function("polar", &[abs, angle], || {
            angle.expect_float()?;
            angle.expect_dtype(abs.dtype())?;
            let (abs, angle) = (abs.promoted()?, angle.promoted()?);
            Self::complex(&(&abs * angle.cos())?, &(&abs * angle.sin())?)
        })
    }

    /// Views complex numbers as reals, with a new last axis for the real and the imaginary part.
    #[track_caller]
    pub fn view_as_real(&self) -> Result<Self> {
        run(&ComplexView::AsReal, &[self])
    }

    /// The inverse of [`view_as_real`](Self::view_as_real). It copies only if the two parts aren't
    /// neighbours in storage, or have 16 bits.
    #[track_caller]
    pub fn view_as_complex(&self) -> Result<Self> {
        run(&ComplexView::AsComplex, &[&self.promoted()?])
    }

    /// A view of the real parts. A tensor that isn't complex is its own.
    #[track_caller]
    pub fn real(&self) -> Result<Self> {
        match self.dtype().is_complex() {
            true => self.view_as_real()?.at(-1, 0),
            false => Ok(self.passed_through()),
        }
    }

    /// A view of the imaginary parts of complex numbers.
    #[track_caller]
    pub fn imag(&self) -> Result<Self> {
        function("imag", &[self], || self.view_as_real()?.at(-1, 1))
    }

    /// The complex conjugate. A tensor that isn't complex is its own.
    #[track_caller]
    pub fn conj(&self) -> Result<Self> {
        if !self.dtype().is_complex() {
            return Ok(self.passed_through());
        }
        function("conj", &[self], || {
            let [real, imag] = self.parts()?;
            Self::complex(&real, &(-imag)?)
        })
    }

    /// The angle from the positive real axis, from -π to π. For a float it is 0 or π. Its gradient
    /// at zero is zero.
    #[track_caller]
    pub fn angle(&self) -> Result<Self> {
        self.complex_formula("angle", |x| {
            let [real, imag] = x.cast(x.dtype().complex())?.parts()?;
            imag.atan2(&real)
        })
    }

    /// Views of the real parts and the imaginary parts, whose gradients are joined in one copy.
    pub(crate) fn parts(&self) -> Result<[Self; 2]> {
        let [real, imag] = self.view_as_real()?.chunk(-1)?;
        Ok([real.squeeze(-1)?, imag.squeeze(-1)?])
    }

    /// `|x|²`, which is real.
    pub(crate) fn abs_squared(&self) -> Result<Self> {
        if !self.dtype().is_complex() {
            return self.square();
        }
        let [real, imag] = self.parts()?;
        real.square()? + imag.square()
    }

    /// Does what [`view_as_real`](Self::view_as_real) does, but without an op, so that no context
    /// sees it. A tensor that isn't complex stays as it is.
    pub(crate) fn unpaired(&self) -> Result<Self> {
        self.storage().expect_elements()?;
        let Some(reals) = self.storage().reals().cloned() else {
            return Ok(self.clone());
        };
        let Layout { shape, strides, offset } = self.layout();
        let strides = Vec::from_iter(strides.iter().map(|stride| 2 * stride).chain([1]));
        reals.into_view(&[shape, &[2][..]].concat(), &strides, 2 * offset)
    }

    pub(crate) fn expect_complex(&self) -> Result<()> {
        let found = self.dtype();
        ensure!(found.is_complex(), DType, "expected complex numbers but found {found}");
        Ok(())
    }
}
