//! Element-wise sums and products, and the broadcasting of their operands.
//!
//! Core ML broadcasts far less than tensors do. The result has the shape of the first input, and the
//! second must be `[1, 1, 1]`, `[channels, 1, 1]`, `[1, height, width]` or the whole shape. So operands
//! change places where that is enough, and are enlarged by layers of their own where it isn't.

use overdub_core::op::{Binary, Reduce};
use overdub_core::{Result, Tensor};
use overdub_graph::Value;

use crate::blobs::{Blobs, blob_shape, refusal, sizes, weights};
use crate::proto::Empty;
use crate::proto::layer::{Constant, Kind};

/// A blob's name, and the shape of the tensor that it holds.
pub(crate) type Operand<'a> = (&'a String, &'a [usize]);

/// The binary operations that Core ML has layers for. Both are commutative.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arithmetic {
    Sum,
    Product,
}

/// Returns whether Core ML broadcasts a second input of this shape without extra layers. It assumes
/// that the shapes are compatible under tensor broadcasting.
fn is_broadcastable(operand: [usize; 3], result: [usize; 3]) -> bool {
    operand[1..] == [1, 1] || operand[1..] == result[1..]
}

/// Returns `shape` with leading axes of size 1 added up to this rank, as broadcasting does.
fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank.saturating_sub(shape.len())], shape].concat()
}

impl Blobs {
    /// Adds the layers for a sum, difference, product or quotient whose result has this shape.
    pub(crate) fn binary(
        &mut self,
        op: Binary,
        a: Value<'_>,
        b: Value<'_>,
        shape: &[usize],
    ) -> Result<String> {
        let arithmetic = match op {
            Binary::Mul | Binary::Div => Arithmetic::Product,
            _ => Arithmetic::Sum,
        };
        let (blob, variable, constant) = match (a.constant(), b.constant(), op) {
            (_, Some(b), Binary::Sub) => (self.name(a)?, a, (-b)?),
            (_, Some(b), Binary::Div) => (self.name(a)?, a, (1.0 / b)?),
            (_, Some(b), _) => (self.name(a)?, a, b.clone()),
            (Some(a), None, _) => (self.second_operand(op, b)?, b, a.clone()),
            (None, None, _) => {
                let (first, second) = (self.name(a)?, self.second_operand(op, b)?);
                return self.combine(arithmetic, (&first, a.shape()), (&second, b.shape()), shape);
            }
        };
        let blob = self.broadcast((&blob, variable.shape()), shape)?;
        let is_mean = arithmetic == Arithmetic::Product
            && constant.len() == 1
            && matches!(variable.made_by(), Some((Reduce { .. }, [_])))
            && variable.readers().count() == 1
            && !variable.is_result();
        if is_mean && self.steepen(&blob, constant.item()?) {
            return Ok(blob);
        }
        self.adjust(arithmetic, &blob, shape, &constant)
    }

    /// Returns the blob to add or to multiply by for the right operand of `op`. It is negated for a
    /// subtraction, and a division is refused.
    fn second_operand(&mut self, op: Binary, operand: Value<'_>) -> Result<String> {
        let blob = self.name(operand)?;
        match op {
            Binary::Sub => Ok(self.line(&blob, -1.0, 0.0)),
            Binary::Div => Err(refusal("it divides only by constants")),
            _ => Ok(blob),
        }
    }

    /// Adds the layers for a sum or a product of two blobs, whose result has this shape.
    pub(crate) fn combine(
        &mut self,
        arithmetic: Arithmetic,
        a: Operand<'_>,
        b: Operand<'_>,
        shape: &[usize],
    ) -> Result<String> {
        let result = blob_shape(shape)?;
        let mut operands = [self.align(a, shape.len())?, self.align(b, shape.len())?];
        // An operand with the result's shape goes first. Failing that, the first is one that would
        // need enlarging in either position.
        operands
            .sort_by_key(|&(_, operand)| (operand != result, is_broadcastable(operand, result)));
        let [(first, first_shape), (mut second, second_shape)] = operands;
        let first = self.repeat(first, first_shape, result);
        if !is_broadcastable(second_shape, result) {
            second = self.repeat(second, second_shape, [second_shape[0], result[1], result[2]]);
        }
        let kind = match arithmetic {
            Arithmetic::Sum => Kind::Add(Empty {}),
            Arithmetic::Product => Kind::Multiply(Empty {}),
        };
        Ok(self.add(kind, &[&first, &second]))
    }

    /// Adds a bias or scale layer that applies a constant to the blob `x`, which holds a tensor of
    /// this shape. The constant must be no larger than that tensor.
    pub(crate) fn adjust(
        &mut self,
        arithmetic: Arithmetic,
        x: &String,
        shape: &[usize],
        constant: &Tensor,
    ) -> Result<String> {
        let mut constant = constant.reshape(with_rank(constant.shape(), shape.len()))?;
        if !is_broadcastable(blob_shape(constant.shape())?, blob_shape(shape)?) {
            constant = constant.broadcast_to(shape)?;
        }
        let stored_shape = match blob_shape(constant.shape())? {
            [channels, 1, 1] => sizes(&[channels]),
            whole => sizes(&whole),
        };
        let constant = Constant { shape: stored_shape, weights: weights(&constant)? };
        let kind = match arithmetic {
            Arithmetic::Sum => Kind::Bias(constant),
            Arithmetic::Product => Kind::Scale(constant),
        };
        Ok(self.add(kind, &[x]))
    }

    /// Returns a blob that holds the operand broadcast to `shape`.
    pub(crate) fn broadcast(&mut self, operand: Operand<'_>, shape: &[usize]) -> Result<String> {
        let (blob, aligned_shape) = self.align(operand, shape.len())?;
        Ok(self.repeat(blob, aligned_shape, blob_shape(shape)?))
    }

    /// Reshapes the operand's blob as if its tensor had this rank, and returns the blob and its
    /// shape. Broadcasting matches the last axes of tensors, whereas a blob keeps the first ones in
    /// their places.
    fn align(&mut self, (x, shape): Operand<'_>, rank: usize) -> Result<(String, [usize; 3])> {
        let aligned_shape = blob_shape(&with_rank(shape, rank))?;
        Ok((self.reshape(x, blob_shape(shape)?, aligned_shape), aligned_shape))
    }

    /// Repeats a blob along its axes of size 1, until it has the shape `to`.
    fn repeat(&mut self, mut x: String, from: [usize; 3], to: [usize; 3]) -> String {
        let [channels, height, width] = std::array::from_fn(|axis| to[axis] / from[axis]);
        if channels > 1 {
            // Upsampling can't repeat channels, so swap them with the height, upsample, and swap
            // back.
            x = self.swap(&x, 2);
            x = self.upsample(&x, [channels, 1]);
            x = self.swap(&x, 2);
        }
        self.upsample(&x, [height, width])
    }
}
