//! Dropout, whose mask is a function of a random key.

use crate::error::ensure;
use crate::identity::{hash_with_floats, identified_by_value};
use crate::op::{Op, Outputs, Spec, Uniform, exactly, run};
use crate::random::keys::{check_key, next_key};
use crate::{Adapt, DType, Result, Tensor};

/// The composite behind [`dropout`], of an input and a key.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Dropout {
    /// The chance that an element is dropped.
    pub probability: f64,
}

hash_with_floats!(Dropout { probability });

impl Op for Dropout {
    identified_by_value!();

    fn name(&self) -> &str {
        "dropout"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([x, key], p) = (exactly(inputs)?, self.probability);
        x.expect_float()?;
        check_key(key)?;
        ensure!((0.0..=1.0).contains(&p), Invalid, "the probability {p} isn't between 0 and 1");
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let ([x, key], p) = (exactly(inputs)?, self.probability);
        let draws = run(&Uniform { shape: x.dims().to_vec(), dtype: DType::F32 }, &[key])?;
        let scale = x.scalar(if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })?;
        Ok(Some((x * draws.ge(p)?.select(&scale, 0))?.into()))
    }
}

/// Zeroes each element with the given probability, and scales the rest to keep the expected value.
/// It does so in any mode, so the calling layer must check whether it is training.
#[track_caller]
pub fn dropout(x: &Tensor, probability: f64) -> Result<Tensor> {
    run(&Dropout { probability }, &[x, &next_key()?.to(x.device())?])
}
