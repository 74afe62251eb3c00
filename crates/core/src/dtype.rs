//! Element types, as run-time values and as Rust types.

use std::fmt;
use std::hash::{Hash, Hasher};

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
}

impl DType {
    /// Returns the size of one element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a type of whole numbers, which `bool` isn't.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::I8 | Self::U8)
    }

    /// Whether values of this type have gradients, and so are a model's parameters.
    pub fn is_differentiable(self) -> bool {
        self.is_float()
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
}

/// A float is hashed by its bits, so 0 and -0 differ.
impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match *self {
            Self::Float(value) => (true, value.to_bits()),
            Self::Int(value) => (false, value.cast_unsigned()),
        }
        .hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
        }
    }
}

impl Scalar {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
        }
    }

    /// Whether `dtype` can hold the value. A float may round, but an integer must be exact.
    pub(crate) fn fits(self, dtype: DType) -> bool {
        let range = match dtype {
            DType::F32 | DType::F64 | DType::F16 | DType::BF16 => return true,
            DType::I64 => i64::MIN..=i64::MAX,
            DType::I32 => i32::MIN.into()..=i32::MAX.into(),
            DType::I8 => -128..=127,
            DType::U8 => 0..=255,
            DType::Bool => 0..=1,
        };
        match self {
            Self::Int(value) => range.contains(&value),
            Self::Float(value) => {
                value.fract() == 0.0
                    && i64::try_from(value as i128).is_ok_and(|v| range.contains(&v))
            }
        }
    }
}

/// A Rust type that tensors hold: `f32`, `f64`, `i64`, `i32`, `i8`, `u8` or `bool`.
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
