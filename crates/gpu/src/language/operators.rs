//! Operators, conversions and the methods of values. Operations on values that the host knows are
//! computed while tracing.

use overdub_core::{DType, ErrorKind};

use super::trace::{self, define, fail};
use super::value::{Known, Value, constant};
use super::{checks, kind_of, math};
use crate::ir::{Binary, Expression, Kind, Unary, scalar};
use crate::kernel;

/// `op x`.
#[track_caller]
pub fn unary(op: Unary, x: impl Into<Value>) -> Value {
    let x = x.into();
    let kind = if op == Unary::IsNan { Kind::Bool } else { x.kind() };
    let Some(function) = scalar::unary(op, x.kind()) else {
        fail(ErrorKind::DType, format_args!("{x:?} has no {op:?}"));
        return Value::zero(kind);
    };
    match x.known() {
        Some(known) => {
            let is_weak = known.is_weak && kind != Kind::Bool;
            Known { kind, bits: function(known.bits), is_weak, ..known }.into()
        }
        None => math::substitute(op, x).unwrap_or_else(|| native(op, x)),
    }
}

#[track_caller]
pub(super) fn native(op: Unary, x: Value) -> Value {
    define(
        if op == Unary::IsNan { Kind::Bool } else { x.kind() },
        Expression::Unary(op, x.operand()),
    )
}

/// `a op b`.
#[track_caller]
pub fn binary(op: Binary, a: impl Into<Value>, b: impl Into<Value>) -> Value {
    binary_of_values(op, a.into(), b.into())
}

/// `b op a`.
#[track_caller]
pub fn swapped(op: Binary, a: impl Into<Value>, b: impl Into<Value>) -> Value {
    binary_of_values(op, b.into(), a.into())
}

#[track_caller]
fn binary_of_values(op: Binary, a: Value, b: Value) -> Value {
    let shifts = matches!(op, Binary::Shl | Binary::Shr) && !b.is_weak() && b.kind().is_integer();
    let [a, mut b] = if shifts { [a.settled(), cast(b, a.settled().kind())] } else { a.unified(b) };
    let kind = if op.compares() { Kind::Bool } else { a.kind() };
    let Some(function) = scalar::binary(op, a.kind()) else {
        fail(ErrorKind::DType, format_args!("{a:?} has no `{}`", op.symbol()));
        return Value::zero(kind);
    };
    if matches!(op, Binary::Div | Binary::Rem) && kind.is_integer() {
        b = checks::divisor(b);
    }
    match [a, b].map(Value::known) {
        [Some(a), Some(b)] => Value::from(Known {
            kind,
            bits: function(a.bits, b.bits),
            is_weak: a.is_weak && kind != Kind::Bool,
            is_constant: a.is_constant && b.is_constant,
        }),
        [Some(known), None] if is_neutral(op, known) => b,
        [None, Some(known)] if is_neutral(op, known) => a,
        _ => match math::substitute_binary(op, a, b) {
            Some(result) => result,
            None => define(kind, Expression::Binary(op, a.operand(), b.operand())),
        },
    }
}

/// Whether this constant is the identity of `op`, as it often is in index arithmetic.
fn is_neutral(op: Binary, Known { kind, bits, is_constant, .. }: Known) -> bool {
    let is_exact = is_constant && !kind.is_float();
    is_exact
        && matches!(
            (op, bits, kind),
            (Binary::Add, 0, _) | (Binary::Mul, 1, _) | (Binary::And, 1, Kind::Bool)
        )
}

/// Returns `if_true` where the condition holds, and `if_false` elsewhere. Unlike `if`, it computes
/// both.
#[track_caller]
pub fn select(
    condition: impl Into<Value>,
    if_true: impl Into<Value>,
    if_false: impl Into<Value>,
) -> Value {
    let (condition, [a, b]) =
        (condition.into().typed(Kind::Bool), if_true.into().unified(if_false.into()));
    match condition.known() {
        Some(known) => [b, a][known.bits as usize],
        None => {
            let (a, b) = (a.settled(), b.settled().typed(a.settled().kind()));
            define(a.kind(), Expression::Select([condition.operand(), a.operand(), b.operand()]))
        }
    }
}

/// Implements the type annotation in `let x: kind`.
#[track_caller]
pub fn typed(x: impl Into<Value>, kind: Kind) -> Value {
    x.into().typed(kind)
}

/// `x as kind`.
#[track_caller]
pub fn cast(x: impl Into<Value>, kind: Kind) -> Value {
    let x = x.into();
    match (x.known(), x.kind()) {
        (Some(known), _) => known.converted(kind).into(),
        (_, source) if source == kind => x,
        (_, Kind::Bool) => select(x, constant(1).typed(kind), Value::zero(kind)),
        (_, source) if source.is_float() && kind.is_integer() => saturated(x, kind),
        _ => convert(x, kind),
    }
}

/// Implements `x as usize`, which is an `i32` in a kernel. An `i64` saturates, so that an index
/// that is out of range can't wrap round into range.
#[track_caller]
pub fn as_index(x: impl Into<Value>) -> Value {
    let x = x.into();
    let held = || x.max(constant(i32::MIN)).min(constant(i32::MAX));
    cast(if x.kind() == Kind::I64 { held() } else { x }, Kind::I32)
}

/// A cast of a number that is known to be in range.
#[track_caller]
pub(super) fn convert(x: Value, kind: Kind) -> Value {
    define(kind, Expression::Convert(x.operand()))
}

#[kernel(crate = "crate")]
fn saturated(x: Value, kind: Kind) -> Value {
    let (least, most) = match kind {
        Kind::I32 => (constant(i32::MIN), constant(i32::MAX)),
        Kind::U32 => (constant(0), constant(u32::MAX)),
        _ => (constant(i64::MIN), constant(i64::MAX)),
    };
    let [below, above] = [x <= least, x >= most];
    let within = convert(select(below | above | x.is_nan(), constant(0), x), kind);
    select(below, least, select(above, most, within))
}

/// Reinterprets the bits of `x` as another kind of the same size.
#[track_caller]
pub(super) fn bitcast(x: Value, kind: Kind) -> Value {
    match x.settled().known() {
        _ if x.settled().kind() == kind => x.settled(),
        Some(known) => Known { kind, ..known }.into(),
        None => define(kind, Expression::Bitcast(x.operand())),
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident = $op:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self) -> Self {
            unary(Unary::$op, self)
        }
    )*};
}

/// The methods of Rust's numbers. Each uses the device's native function, if there is one.
impl Value {
    functions! {
        /// `|x|`.
        abs = Abs;
        /// Whether a float is NaN.
        is_nan = IsNan;
        /// Rounds down.
        floor = Floor;
        /// The square root.
        sqrt = Sqrt;
        /// `eˣ`.
        exp = Exp;
        /// `2ˣ`, which is faster than `exp`.
        exp2 = Exp2;
        /// The natural logarithm.
        ln = Log;
        /// `eˣ - 1`, which is accurate near 0.
        exp_m1 = Expm1;
        /// `ln(1 + x)`, which is accurate near 0.
        ln_1p = Log1p;
        /// The sine.
        sin = Sin;
        /// The cosine.
        cos = Cos;
        /// The hyperbolic tangent.
        tanh = Tanh;
        /// The error function.
        erf = Erf;
    }

    /// Raises a float to a power.
    #[track_caller]
    pub fn powf(self, exponent: impl Into<Self>) -> Self {
        binary(Binary::Pow, self, exponent)
    }

    /// Returns the smaller value. If one of them is NaN, it returns the other.
    #[track_caller]
    pub fn min(self, other: impl Into<Self>) -> Self {
        let [a, b] = self.unified(other.into());
        select(binary(Binary::Or, binary(Binary::Lt, b, a), a.is_no_number()), b, a)
    }

    /// Returns the larger value. If one of them is NaN, it returns the other.
    #[track_caller]
    pub fn max(self, other: impl Into<Self>) -> Self {
        let [a, b] = self.unified(other.into());
        // WGSL doesn't say what its own `max` does with a NaN.
        if a.is_float() && !is_wgsl() {
            return binary(Binary::Max, a, b);
        }
        select(binary(Binary::Or, binary(Binary::Lt, a, b), a.is_no_number()), b, a)
    }

    /// `1 / x`, at nearly full precision and the cost of one instruction. `|x|` must be under 2¹²⁶.
    pub(crate) fn fast_recip(self) -> Self {
        unary(Unary::FastRecip, self)
    }

    /// Converts to `dtype` as `as` does. The result has the type that kernels compute `dtype` in:
    /// `f32` for 16-bit floats, and `i32` for 8-bit integers. As a bool, anything but 0 becomes
    /// `true`.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        match (dtype, self.kind()) {
            (DType::Bool, Kind::Bool) => self,
            (DType::Bool, _) => unary(Unary::Not, binary(Binary::Eq, self, constant(0))),
            (DType::U8, source) if source.is_float() => {
                cast(self, Kind::I32).max(constant(0)).min(constant(255))
            }
            (DType::U8, _) => binary(Binary::And, cast(self, Kind::I32), constant(255)),
            (DType::I8, source) if source.is_float() => {
                cast(self, Kind::I32).max(constant(-128)).min(constant(127))
            }
            (DType::I8, _) => {
                let raised = binary(Binary::Add, cast(self, Kind::I32), constant(128));
                binary(Binary::Sub, binary(Binary::And, raised, constant(255)), constant(128))
            }
            _ => cast(self, kind_of(dtype)),
        }
    }

    /// Returns `number` as a constant of this value's type, for code that is generic over types.
    #[track_caller]
    pub fn like(self, number: impl Into<Self>) -> Self {
        constant(number).typed(self.settled().kind())
    }

    /// Whether its type is `f32` or `f64`.
    pub fn is_float(self) -> bool {
        self.kind().is_float()
    }

    /// Like [`is_nan`](Self::is_nan), but for any type. It is false for all but floats.
    pub(crate) fn is_no_number(self) -> Self {
        if self.is_float() { self.is_nan() } else { constant(false) }
    }

    /// Converts a bool to 0 or 1, and returns a number unchanged.
    pub(crate) fn numeric(self) -> Self {
        if self.kind() == Kind::Bool { cast(self, Kind::I32) } else { self }
    }
}

/// Whether the target is given WGSL, which lacks much of C's library.
pub(super) fn is_wgsl() -> bool {
    trace::with(|trace| trace.target.language == crate::Language::Wgsl)
}
