//! Random orders, by the shuffle of Fisher and Yates.

use super::uniform;
use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, exactly, run};
use crate::{DType, Result, Tensor};

/// The `i64`s from 0 up to `len` in a random order, on the CPU.
#[track_caller]
pub fn permutation(len: usize) -> Result<Tensor> {
    run(&Shuffle, &[&uniform([len], DType::F64)?])
}

/// Turns each row of uniform draws into a permutation of its positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shuffle;

impl Op for Shuffle {
    identified_by_value!();

    fn name(&self) -> &str {
        "permutation"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [draws] = exactly(inputs)?;
        Ok(Spec::with_dims(draws.dims(), DType::I64, draws.device()).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [draws] = exactly(inputs)?;
        let (len, mut orders) = (draws.size(-1)?, Vec::new());
        for row in draws.to_vec::<f64>()?.chunks(len.max(1)) {
            let start = orders.len();
            for (last, draw) in row.iter().enumerate() {
                orders.push(last as i64);
                orders[start..].swap(last, ((draw * (last + 1) as f64) as usize).min(last));
            }
        }
        Ok(Some(Tensor::from_vec(orders, draws.shape())?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(self, ..)
    }
}
