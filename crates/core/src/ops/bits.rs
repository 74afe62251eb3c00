//! Operations on the bits of integers.

use super::create::table;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, exactly};
use crate::{DType, Device, Result, Tensor, size};

/// What a [`Bitwise`] op does. A shift that is negative, or by the whole width or more, moves every
/// bit out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BitOperator {
    /// `a & b`.
    And,
    /// `a | b`.
    Or,
    /// `a ^ b`.
    Xor,
    /// `a << b`.
    ShiftLeft,
    /// `a >> b`, which keeps the sign.
    ShiftRight,
}

impl BitOperator {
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

    /// Cuts both numbers into hexadecimal digits, and looks each pair of digits up in a table.
    fn by_digits(self, a: &Tensor, b: &Tensor, digits: usize) -> Result<Tensor> {
        let places = table(digits, |digit| 1i64 << (4 * digit), a.device())?;
        let results = table(256, |pair| self.of(pair as i64 / 16, pair as i64 % 16), a.device())?;
        let [a, b] = [a, b].map(|x| x.unsqueeze(-1)?.floor_divide(&places)?.remainder(16));
        (results.index_select(0, &((a? * 16)? + b)?)? * places)?.sum(-1)
    }
}

/// The composite behind `&`, `|`, `^`, `<<` and `>>`, of two inputs of integers, which broadcast.
///
/// It works on `i64`s. Converting the result back to a narrower type drops the bits that overflow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Bitwise {
    /// The operator.
    pub operator: BitOperator,
}

impl Op for Bitwise {
    identified_by_value!();

    fn name(&self) -> &str {
        match self.operator {
            BitOperator::And => "bitwise_and",
            BitOperator::Or => "bitwise_or",
            BitOperator::Xor => "bitwise_xor",
            BitOperator::ShiftLeft => "shift_left",
            BitOperator::ShiftRight => "shift_right",
        }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a, b] = exactly(inputs)?;
        let dtype = a.dtype();
        let is_shift = matches!(self.operator, BitOperator::ShiftLeft | BitOperator::ShiftRight);
        // The operators take masks too, though they run other ops for those.
        let expected = if is_shift { "integers" } else { "bools or integers" };
        ensure!(dtype.is_integer(), DType, "expected {expected} but found {dtype}");
        b.expect_dtype(dtype)?;
        Ok(Spec::sized(&size::broadcast(a.dims(), b.dims())?, a).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (dtype, device) = (inputs[0].dtype(), inputs[0].device());
        let (a, b) = (inputs[0].cast(DType::I64)?, inputs[1].cast(DType::I64)?);
        // Returns where `b` is from 0 to `most`, and `2ᵇ` there.
        let powers = |most: i64| -> Result<_> {
            let is_within = (b.ge(0)? & b.le(most))?;
            let powers = table(64, |bit| 1i64 << bit, device)?;
            Ok((powers.index_select(0, &is_within.select(&b, 0)?)?, is_within))
        };
        let result = match self.operator {
            BitOperator::ShiftLeft => {
                let (factors, is_within) = powers(63)?;
                is_within.select(&(&a * factors)?, 0)
            }
            BitOperator::ShiftRight => {
                let (divisors, is_within) = powers(62)?;
                is_within.select(&a.floor_divide(divisors)?, -a.lt(0)?.cast(DType::I64)?)
            }
            operator => operator.by_digits(&a, &b, 2 * dtype.size()),
        };
        Ok(Some(result?.cast(dtype)?.into()))
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a, b] = exactly(inputs)?;
        if *a.device() != Device::cpu() {
            return Ok(None);
        }
        let shape = size::broadcast(a.dims(), b.dims())?;
        let read = |x: &Tensor| x.cast(DType::I64)?.broadcast_to(&shape)?.to_vec();
        let (left, right) = (read(a)?, read(b)?);
        let result = table(left.len(), |at| self.operator.of(left[at], right[at]), a.device())?;
        Ok(Some(result.reshape(shape)?.cast(a.dtype())?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}
