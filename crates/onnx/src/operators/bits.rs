//! Operators on the bits of integers.

use overdub_core::op::{Op, Outputs, Spec, apply, exactly};
use overdub_core::{DType, Result, Tensor, ensure};

use super::host::{Elements, written};
use super::{Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("BitwiseAnd", 18, 2..=2, |_| Bitwise::And.kernel()),
    op("BitwiseOr", 18, 2..=2, |_| Bitwise::Or.kernel()),
    op("BitwiseXor", 18, 2..=2, |_| Bitwise::Xor.kernel()),
    op("BitwiseNot", 18, 1..=1, |_| {
        one(|x| {
            expect_integers(&x[0])?;
            x[0].full_like(if x[0].dtype() == DType::U8 { 0xff } else { -1 })? - &x[0]
        })
    }),
    op("BitShift", 11, 2..=2, |node| match node.required("direction", Setup::text).as_str() {
        "LEFT" => Bitwise::ShiftLeft.kernel(),
        other => {
            if other != "RIGHT" {
                node.refuse(format_args!("`direction` \"{other}\""));
            }
            Bitwise::ShiftRight.kernel()
        }
    }),
    op("BitCast", 26, 1..=1, |node| {
        let code = node.required("to", Setup::int);
        let dtype = node.dtype(code);
        one(move |x| {
            let from = x[0].dtype();
            ensure!(from.size() == dtype.size(), DType, "{from} and {dtype} differ in width");
            x.place(&Tensor::from_bytes(&x[0].to_bytes()?, dtype, x[0].shape())?)
        })
    }),
];

fn expect_integers(x: &Tensor) -> Result<()> {
    let dtype = x.dtype();
    ensure!(dtype.is_integer(), DType, "it takes integers, not {dtype}");
    Ok(())
}

/// A function of two tensors of integers, of one type and shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Bitwise {
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
}

impl Bitwise {
    fn kernel(self) -> Kernel {
        one(move |x| {
            // Comparing the two finds the shape that they broadcast to.
            let both = x[0].eq(&x[1])?;
            let [a, b] = [0, 1].map(|input| x[input].broadcast_to(both.shape()));
            apply(&self, &[&a?, &b?])?.one()
        })
    }

    /// Applies the operation to two elements. A shift that is negative, or by the whole width or
    /// more, moves every bit out. Narrower types have been widened, and the conversion back drops
    /// the bits that overflowed them.
    fn of(self, a: i64, b: i64) -> i64 {
        let shift = u32::try_from(b).unwrap_or(u32::MAX);
        match self {
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::ShiftLeft => a.unbounded_shl(shift),
            Self::ShiftRight => a.unbounded_shr(shift),
        }
    }
}

impl Op for Bitwise {
    fn name(&self) -> &str {
        match self {
            Self::And => "bitwise_and",
            Self::Or => "bitwise_or",
            Self::Xor => "bitwise_xor",
            Self::ShiftLeft => "shift_left",
            Self::ShiftRight => "shift_right",
        }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a, b] = exactly(inputs)?;
        expect_integers(a)?;
        ensure!(Spec::like(a) == Spec::like(b), Invalid, "the inputs differ in type or shape");
        Ok(Spec::like(a).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a, b] = exactly(inputs)?;
        let [left, right] = [Elements::of(a, DType::I64)?, Elements::of(b, DType::I64)?];
        let result = written(a.shape(), a.device(), |out: &mut [i64]| {
            for (out, (&a, &b)) in out.iter_mut().zip(left.get()?.iter().zip(right.get()?)) {
                *out = self.of(a, b);
            }
            Ok(())
        })?;
        Ok(Some(result.cast(a.dtype())?.into()))
    }
}
