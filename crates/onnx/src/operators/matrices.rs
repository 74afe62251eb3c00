//! Determinants and grouped matrix products.

use overdub_core::op::{Op, Outputs, Spec, apply, exactly};
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure, ops};

use super::call::invalid;
use super::host::{Elements, expect_floats, written};
use super::{Kernel, Operator, Setup, one, op};
use crate::tensor::read;

pub(super) const OPERATORS: &[Operator] = &[
    op("Det", 11, 1..=1, |_| one(|x| apply(&Determinant, &[&x[0]])?.one())),
    op("GroupedMatMul", 29, 3..=4, grouped_matmul),
];

/// The determinant of each matrix in the last two axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Determinant;

impl Op for Determinant {
    fn name(&self) -> &str {
        "determinant"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        expect_floats(x)?;
        ensure!(x.size(-2)? == x.size(-1)?, Invalid, "the matrices must be square");
        Ok(Spec::shaped(&x.shape()[..x.rank() - 2], x).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        let (side, batch) = (x.size(-1)?, &x.shape()[..x.rank() - 2]);
        let matrices = Elements::of(x, DType::F64)?;
        let determinants = written(batch, &Device::cpu(), |out: &mut [f64]| {
            for (index, out) in out.iter_mut().enumerate() {
                let matrix = &matrices.get()?[index * side * side..][..side * side];
                *out = determinant(&mut matrix.to_vec(), side);
            }
            Ok(())
        })?;
        Ok(Some(determinants.cast(x.dtype())?.to(x.device())?.into()))
    }
}

/// Gaussian elimination with partial pivoting.
fn determinant(matrix: &mut [f64], side: usize) -> f64 {
    let mut rows = Vec::from_iter(matrix.chunks_mut(side.max(1)));
    let mut product = 1.0;
    for column in 0..side {
        let magnitude = |row: usize| rows[row][column].abs();
        let largest = (column..side).max_by(|&a, &b| magnitude(a).total_cmp(&magnitude(b)));
        if let Some(largest) = largest.filter(|&row| row != column) {
            rows.swap(column, largest);
            product = -product;
        }
        let (done, rest) = rows.split_at_mut(column + 1);
        let pivots = &done[column][column..];
        product *= pivots[0];
        for row in rest.iter_mut().filter(|row| row[column] != 0.0) {
            let factor = row[column] / pivots[0];
            for (value, pivot) in row[column..].iter_mut().zip(pivots) {
                *value -= factor * pivot;
            }
        }
    }
    product
}

/// Builds a mixture-of-experts product, in which each token is multiplied by the matrices that it
/// has chosen. The tokens that chose a matrix are gathered into one product, so that no matrix is
/// copied.
fn grouped_matmul(node: &mut Setup<'_>) -> Kernel {
    let is_transposed = node.int("transB").is_some_and(|flag| flag != 0);
    one(move |x| {
        let weights = if is_transposed { x[1].clone() } else { x[1].transpose(-1, -2)? };
        let (&[tokens, _], &[groups, outputs, _], &[rows, choices]) =
            (x[0].shape(), weights.shape(), x[2].shape())
        else {
            return Err(invalid("the tokens, the weights and the indices need 2, 3 and 2 axes"));
        };
        ensure!(rows == tokens, Invalid, "it needs one row of indices for each token");
        ensure!(!x[2].dtype().is_float(), DType, "the indices must be integers");
        if x[2].is_empty() {
            return x.place(&Tensor::zeros([tokens, choices, outputs], x[0].dtype())?);
        }

        let chosen = read::<i64>(&x[2])?;
        let mut order = Vec::from_iter(0..chosen.len());
        order.sort_by_key(|&slot| chosen[slot]);
        let mut products = Vec::new();
        for slots in order.chunk_by(|&a, &b| chosen[a] == chosen[b]) {
            let group = chosen[slots[0]];
            ensure!((0..groups as i64).contains(&group), Invalid, "there is no group {group}");
            let members = x.table(slots.len(), |i| (slots[i] / choices) as i64)?;
            let bias = x.get(3).map(|bias| bias.at(0, group as usize)).transpose()?;
            let weight = weights.at(0, group as usize)?;
            products.push(ops::linear(&x[0].index_select(0, &members)?, &weight, bias.as_ref())?);
        }
        let inverse = x.table(order.len(), |i| order[i] as i64)?.argsort(0, false)?;
        ops::concat(products, 0)?.index_select(0, &inverse.reshape([tokens, choices])?)
    })
}
