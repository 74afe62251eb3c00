//! Defines each operation on the bits of scalar values, held in a `u64`. A 32-bit value is
//! zero-extended.

use half::{bf16, f16};
use overdub_core::DType;

use super::{Binary, Kind, Unary};

pub(crate) trait Bits: Copy {
    fn of(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! bits {
    ($($type:ty: |$bits:ident| $of:expr, |$value:ident| $to:expr;)*) => {$(
        impl Bits for $type {
            fn of($bits: u64) -> Self {
                $of
            }

            fn bits(self) -> u64 {
                let $value = self;
                $to
            }
        }
    )*};
}

bits! {
    bool: |bits| bits != 0, |value| value.into();
    i32: |bits| bits as i32, |value| (value as u32).into();
    u32: |bits| bits as u32, |value| value.into();
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
    f64: |bits| f64::from_bits(bits), |value| value.to_bits();
}

/// Evaluates `$integer` or `$float` according to the kind, with `$T` as its Rust type. A bool is
/// treated as a `u32`.
macro_rules! by_kind {
    ($kind:expr, $T:ident => $integer:expr, $float:expr) => {
        match $kind {
            Kind::I32 => by_kind!(@ $T = i32, $integer),
            Kind::Bool | Kind::U32 => by_kind!(@ $T = u32, $integer),
            Kind::I64 => by_kind!(@ $T = i64, $integer),
            Kind::F32 => by_kind!(@ $T = f32, $float),
            Kind::F64 => by_kind!(@ $T = f64, $float),
        }
    };
    (@ $T:ident = $type:ty, $body:expr) => {{
        type $T = $type;
        $body
    }};
}

/// Looks `$op` up among the listed operations, and gives its function on the bits of `$T`s.
macro_rules! table {
    ($op:expr, $T:ident, { $($name:pat => |$($x:ident),*| $body:expr,)* }) => {
        match $op {
            $($name => Some(|$($x),*| {
                $(let $x = $T::of($x);)*
                Bits::bits($body)
            }),)*
            _ => None,
        }
    };
}

/// Returns the function that computes `op`, or `None` if the kind doesn't have the operation.
#[allow(unreachable_patterns, unused_comparisons, clippy::unnecessary_cast, reason = "generic")]
pub(crate) fn unary(op: Unary, kind: Kind) -> Option<fn(u64) -> u64> {
    if kind == Kind::Bool {
        return table!(op, bool, { Unary::Not => |x| !x, });
    }
    by_kind!(kind, T => table!(op, T, {
        Unary::Neg => |x| x.wrapping_neg(),
        Unary::Not => |x| !x,
        Unary::Abs => |x| (x as i64).wrapping_abs() as T,
    }), table!(op, T, {
        Unary::Neg => |x| -x,
        Unary::Abs => |x| x.abs(),
        Unary::IsNan => |x| x.is_nan(),
        Unary::Floor => |x| x.floor(),
        Unary::Sqrt => |x| x.sqrt(),
        Unary::FastRecip => |x| x.recip(),
        Unary::Exp => |x| x.exp(),
        Unary::Exp2 => |x| x.exp2(),
        Unary::Log => |x| x.ln(),
        Unary::Expm1 => |x| x.exp_m1(),
        Unary::Log1p => |x| x.ln_1p(),
        Unary::Sin => |x| x.sin(),
        Unary::Cos => |x| x.cos(),
        Unary::Tanh => |x| x.tanh(),
        Unary::Erf => |x| libm::erf(x as f64) as T,
    }))
}

/// Returns the function that computes `op`, or `None` if the kind doesn't have the operation. The
/// result of dividing an integer by 0 is arbitrary.
#[allow(clippy::unnecessary_cast, reason = "generic")]
pub(crate) fn binary(op: Binary, kind: Kind) -> Option<fn(u64, u64) -> u64> {
    if kind == Kind::Bool && !matches!(op, Binary::And | Binary::Or | Binary::Xor | Binary::Eq) {
        return None;
    }
    by_kind!(kind, T => table!(op, T, {
        Binary::Add => |a, b| a.wrapping_add(b),
        Binary::Sub => |a, b| a.wrapping_sub(b),
        Binary::Mul => |a, b| a.wrapping_mul(b),
        Binary::Div => |a, b| if b == 0 { 0 } else { a.wrapping_div(b) },
        Binary::Rem => |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) },
        Binary::And => |a, b| a & b,
        Binary::Or => |a, b| a | b,
        Binary::Xor => |a, b| a ^ b,
        Binary::Shl => |a, b| a.wrapping_shl(b as u32),
        Binary::Shr => |a, b| a.wrapping_shr(b as u32),
        Binary::Eq => |a, b| a == b,
        Binary::Lt => |a, b| a < b,
        Binary::Le => |a, b| a <= b,
    }), table!(op, T, {
        Binary::Add => |a, b| a + b,
        Binary::Sub => |a, b| a - b,
        Binary::Mul => |a, b| a * b,
        Binary::Div => |a, b| a / b,
        Binary::Rem => |a, b| a % b,
        Binary::Pow => |a, b| a.powf(b),
        Binary::Max => |a, b| a.max(b),
        Binary::Eq => |a, b| a == b,
        Binary::Lt => |a, b| a < b,
        Binary::Le => |a, b| a <= b,
    }))
}

/// Returns the function that converts to the numeric kind `to`, as Rust's `as` does.
#[allow(clippy::unnecessary_cast, reason = "generic")]
pub(crate) fn convert(from: Kind, to: Kind) -> fn(u64) -> u64 {
    macro_rules! from {
        ($T:ident) => {
            by_kind!(to, U => |x| ($T::of(x) as U).bits(), |x| ($T::of(x) as U).bits())
        };
    }
    by_kind!(from, T => from!(T), from!(T))
}

/// Converts the `f16` or `bf16` in the low bits of a word.
pub(crate) fn widened(dtype: DType, bits: u64) -> f32 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f32(),
        _ => bf16::from_bits(bits as u16).to_f32(),
    }
}

/// Returns the bits of the `f16` or `bf16` that is nearest to `x`.
pub(crate) fn narrowed(dtype: DType, x: f32) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(x).to_bits().into(),
        _ => bf16::from_f32(x).to_bits().into(),
    }
}
