//! Element types, as run-time values and as Rust types.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::Complex;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// IEEE 754's 16-bit float, which reaches 65,504 with 11 bits of precision. Rust has no such
    /// type, so values get in and out through [`cast`](crate::Tensor::cast).
    F16,
    /// The upper 16 bits of an `f32`: the same range, with 8 bits of precision.
    BF16,
    /// `i64`.
    I64,
    /// `i32`.
    I32,
    /// `i8`.
    I8,
    /// `u8`.
    U8,
    /// `bool`, stored as a byte that is 0 or 1.
    Bool,
    /// [`Complex<f32>`](Complex), which is PyTorch's `complex64`.
    C64,
    /// [`Complex<f64>`](Complex), which is PyTorch's `complex128`.
    C128,
}

impl DType {
    /// Returns the size of one element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::C128 => 16,
            Self::F64 | Self::I64 | Self::C64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a type of real floating-point numbers.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a type of complex numbers.
    #[inline]
    pub fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// Returns the type of each part of a complex number. Any other type is its own.
    #[must_use]
    pub fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            real => real,
        }
    }

    /// Returns the complex type of this precision: `c128` for `f64` and itself, and otherwise `c64`.
    #[must_use]
    pub fn complex(self) -> Self {
        if self.real() == Self::F64 { Self::C128 } else { Self::C64 }
    }

    /// Whether this is a type of whole numbers, which `bool` isn't.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::I8 | Self::U8)
    }

    /// Whether values of this type have gradients, and so are a model's parameters.
    pub fn is_differentiable(self) -> bool {
        self.is_float() || self.is_complex()
    }

    /// Whether this is a floating-point type of 16 bits. Ops on those compute in `f32`, and round once.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Returns the type that ops compute in: `f32` for a 16-bit float, and otherwise this type.
    #[must_use]
    pub fn promoted(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A number that isn't in a tensor yet. Any [`Element`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A float.
    Float(f64),
    /// An integer, or a `bool` as 0 or 1.
    Int(i64),
    /// A complex number, which only a complex tensor can hold.
    Complex(Complex<f64>),
}

/// A float is hashed by its bits, so 0 and -0 differ.
impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match *self {
            Self::Float(value) => (0u8, value.to_bits()).hash(state),
            Self::Int(value) => (1u8, value).hash(state),
            Self::Complex(Complex { re, im }) => (2u8, re.to_bits(), im.to_bits()).hash(state),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Complex(value) => value.fmt(f),
        }
    }
}

impl Scalar {
    /// The nearest `f64`, or NaN for a complex number.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
            Self::Complex(_) => f64::NAN,
        }
    }

    /// Whether `dtype` can hold the value. A float may round, but an integer must be exact.
    pub(crate) fn fits(self, dtype: DType) -> bool {
        let range = match dtype {
            DType::C64 | DType::C128 => return true,
            DType::F32 | DType::F64 | DType::F16 | DType::BF16 => {
                return !matches!(self, Self::Complex(_));
            }
            DType::I64 => i64::MIN..=i64::MAX,
            DType::I32 => i32::MIN.into()..=i32::MAX.into(),
            DType::I8 => -128..=127,
            DType::U8 => 0..=255,
            DType::Bool => 0..=1,
        };
        match self {
            Self::Complex(_) => false,
            Self::Int(value) => range.contains(&value),
            Self::Float(value) => {
                value.fract() == 0.0
                    && i64::try_from(value as i128).is_ok_and(|v| range.contains(&v))
            }
        }
    }
}

/// A Rust type that tensors hold: `f32`, `f64`, `i64`, `i32`, `i8`, `u8`, `bool`, or a [`Complex`] of
/// either float.
pub trait Element: sealed::Stored + Into<Scalar> {
    /// The `DType` that corresponds to this Rust type.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    pub trait Stored: bytemuck::NoUninit + Send + Sync {
        /// The type that kernels see.
        type Number: overdub_kernels::Number;
        fn from_numbers(numbers: Vec<Self::Number>) -> Vec<Self>;
    }
}

macro_rules! elements {
    ($($type:ty: $dtype:ident, $scalar:ident, $number:ty, $convert:expr;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Stored for $type {
            type Number = $number;

            fn from_numbers(numbers: Vec<$number>) -> Vec<Self> {
                $convert(numbers)
            }
        }

        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$scalar(value.into())
            }
        }
    )*};
}

elements! {
    f32: F32, Float, f32, std::convert::identity;
    f64: F64, Float, f64, std::convert::identity;
    i64: I64, Int, i64, std::convert::identity;
    i32: I32, Int, i32, std::convert::identity;
    i8: I8, Int, i8, std::convert::identity;
    u8: U8, Int, u8, std::convert::identity;
    bool: Bool, Int, u8, |bytes: Vec<u8>| bytes.into_iter().map(|byte| byte != 0).collect();
}

macro_rules! complex_elements {
    ($($part:ty: $dtype:ident),*) => {$(
        impl Element for Complex<$part> {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Stored for Complex<$part> {
            type Number = $part;

            fn from_numbers(parts: Vec<$part>) -> Vec<Self> {
                bytemuck::try_cast_vec(parts)
                    .unwrap_or_else(|(_, parts)| bytemuck::cast_slice(&parts).to_vec())
            }
        }

        impl From<Complex<$part>> for Scalar {
            fn from(Complex { re, im }: Complex<$part>) -> Self {
                Self::Complex(Complex::new(re.into(), im.into()))
            }
        }
    )*};
}

complex_elements!(f32: C64, f64: C128);
