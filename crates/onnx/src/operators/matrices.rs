//! Determinants and grouped matrix products.

use overdub_core::{Result, Tensor, ensure, ops};

use super::call::invalid;
use super::{Kernel, Operator, Setup, one, op};
use crate::tensor::read;

pub(super) const OPERATORS: &[Operator] = &[
    op("Det", 11, 1..=1, |_| one(|x| determinant(&x[0]))),
    op("GroupedMatMul", 29, 3..=4, grouped_matmul),
];

/// Gives NaN for a matrix that isn't finite, where the library would refuse the whole batch.
fn determinant(x: &Tensor) -> Result<Tensor> {
    let is_finite = x.is_finite()?;
    is_finite.all([-2, -1])?.select(&overdub_linalg::det(&is_finite.select(x, 0)?)?, f64::NAN)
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
