//! The numbers that a kernel computes with.

use std::fmt;

use overdub_core::ErrorKind;

use super::children;
use super::trace::{self, fail};
use crate::ir::scalar::{self, Bits};
use crate::ir::{Kind, Operand, Source};

/// One thread's `bool`, `i32`, `u32`, `i64`, `f32` or `f64`. As with a tensor, the type is known
/// only at run time, and mixing two types is an error.
///
/// A number from the host takes the type of the value that it is combined with, and is otherwise an
/// `i32` or an `f32`. It is passed as a parameter of the launch, so changing it needs no
/// recompilation. Literals and `const`s are compiled into the code.
#[derive(Clone, Copy)]
pub struct Value(pub(super) Form);

#[derive(Clone, Copy)]
pub(super) enum Form {
    Known(Known),
    Computed(Computed),
}

/// A value that the host knows while tracing.
#[derive(Clone, Copy)]
pub(super) struct Known {
    pub(super) kind: Kind,
    pub(super) bits: u64,
    /// Whether the value is weakly typed. Until it takes a type, it is held as an `i64` or an
    /// `f64`.
    pub(super) is_weak: bool,
    pub(super) is_constant: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Computed {
    pub(super) kind: Kind,
    pub(super) register: u32,
    /// The number of the block that defines the value.
    pub(super) block: u64,
}

impl From<Known> for Value {
    fn from(known: Known) -> Self {
        Self(Form::Known(known))
    }
}

impl From<Computed> for Value {
    fn from(computed: Computed) -> Self {
        Self(Form::Computed(computed))
    }
}

impl From<&Self> for Value {
    fn from(value: &Self) -> Self {
        *value
    }
}

macro_rules! from_host {
    ($($kind:ident as $widest:ty: $($type:ty),*;)*) => {$($(
        impl From<$type> for Value {
            #[allow(clippy::unnecessary_cast, reason = "one of each row is the widest")]
            fn from(number: $type) -> Self {
                let (kind, bits) = (Kind::$kind, (number as $widest).bits());
                Known { kind, bits, is_weak: kind != Kind::Bool, is_constant: false }.into()
            }
        }

        impl From<&$type> for Value {
            fn from(number: &$type) -> Self {
                (*number).into()
            }
        }
    )*)*};
}

from_host! {
    Bool as bool: bool;
    I64 as i64: u8, i32, u32, i64, isize, usize;
    F64 as f64: f32, f64;
}

/// Makes a number from the host part of the kernel's code, which is then recompiled for each value.
pub fn constant(number: impl Into<Value>) -> Value {
    match number.into().0 {
        Form::Known(known) => Known { is_constant: true, ..known }.into(),
        computed => Value(computed),
    }
}

impl Known {
    pub(super) fn converted(self, kind: Kind) -> Self {
        Self { kind, bits: scalar::convert(self.kind, kind)(self.bits), is_weak: false, ..self }
    }

    fn fits(self, kind: Kind) -> bool {
        let is_kept = || self.converted(kind).converted(self.kind).bits == self.bits;
        kind.is_float() || kind.is_integer() && self.kind.is_integer() && is_kept()
    }

    fn can_be_spelt(self) -> bool {
        match self.kind {
            Kind::F32 => self.bits == 0 || f32::of(self.bits).is_normal(),
            Kind::F64 => self.bits == 0 || f64::of(self.bits).is_normal(),
            _ => true,
        }
    }
}

impl Value {
    pub(super) fn zero(kind: Kind) -> Self {
        Known { kind, bits: 0, is_weak: false, is_constant: true }.into()
    }

    pub(super) fn kind(self) -> Kind {
        match self.0 {
            Form::Known(Known { kind, .. }) | Form::Computed(Computed { kind, .. }) => kind,
        }
    }

    pub(super) fn known(self) -> Option<Known> {
        if let Form::Known(known) = self.0 { Some(known) } else { None }
    }

    pub(super) fn is_weak(self) -> bool {
        self.known().is_some_and(|known| known.is_weak)
    }

    pub(super) fn integer(self) -> Option<i64> {
        let known = self.known().filter(|known| known.kind.is_integer())?;
        Some(i64::of(known.converted(Kind::I64).bits))
    }

    /// Returns the value as a count, which the host must know before the kernel runs. `what` names
    /// it in the error.
    #[track_caller]
    pub(crate) fn count(self, what: &str) -> usize {
        self.integer().and_then(|count| count.try_into().ok()).unwrap_or_else(|| {
            fail(
                ErrorKind::Invalid,
                format_args!("{what} must be a count that the host knows, not {self:?}"),
            );
            0
        })
    }

    /// Returns the value as `kind`. It must have that kind already, or be weakly typed and fit it.
    #[track_caller]
    pub(super) fn typed(self, kind: Kind) -> Self {
        match self.0 {
            Form::Known(known) if known.is_weak && known.fits(kind) => known.converted(kind).into(),
            _ if self.kind() == kind => self,
            _ => {
                fail(
                    ErrorKind::DType,
                    format_args!("expected {kind} but found {self:?}; convert with `as` or `cast`"),
                );
                Self::zero(kind)
            }
        }
    }

    /// Gives a weakly typed value its default kind: `f32`, `i32`, or `i64` if it is too large for
    /// that.
    pub(super) fn settled(self) -> Self {
        match self.known().filter(|known| known.is_weak) {
            Some(known) if known.kind.is_float() => known.converted(Kind::F32).into(),
            Some(known) if known.fits(Kind::I32) => known.converted(Kind::I32).into(),
            Some(known) => known.converted(Kind::I64).into(),
            None => self,
        }
    }

    /// Returns both values with a common kind. If both are weakly typed, they stay so.
    #[track_caller]
    pub(super) fn unified(self, other: Self) -> [Self; 2] {
        let as_float = |known: Known| Known { is_weak: true, ..known.converted(Kind::F64) }.into();
        match [self, other].map(|operand| operand.known().filter(|known| known.is_weak)) {
            [Some(a), Some(b)] if a.kind != b.kind => [a, b].map(as_float),
            [Some(_), Some(_)] => [self, other],
            [Some(_), None] => [self.typed(other.kind()), other],
            [None, _] => [self, other.typed(self.kind())],
        }
    }

    /// Returns the operand by which statements of the innermost program refer to this value.
    #[track_caller]
    pub(super) fn operand(self) -> Operand {
        let computed = match self.settled().0 {
            Form::Computed(computed) => computed,
            Form::Known(known @ Known { kind, bits, .. }) => {
                trace::expect_kind(kind);
                return match known.is_constant && known.can_be_spelt() {
                    true => Operand { kind, source: Source::Constant(bits) },
                    false => trace::with(|trace| trace.frame().parameter(kind, bits)),
                };
            }
        };
        let holds =
            |frame: &trace::Frame| frame.blocks.iter().any(|block| block.number == computed.block);
        match trace::with(|trace| trace.frames.iter().rev().position(holds)) {
            Some(0) => Operand { kind: computed.kind, source: Source::Register(computed.register) },
            Some(_) => children::inherited(computed).operand(),
            None => {
                fail(ErrorKind::Invalid, "a value is used outside the block that computes it");
                Self::zero(computed.kind).operand()
            }
        }
    }
}

/// Prints the value's type, or the number itself if it is a weakly typed number from the host.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.known().filter(|known| known.is_weak) {
            Some(known) if known.kind.is_float() => write!(f, "{:?}", f64::of(known.bits)),
            Some(known) => write!(f, "{}", i64::of(known.bits)),
            None => write!(f, "{}", self.kind()),
        }
    }
}
