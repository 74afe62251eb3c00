//! ONNX Runtime's own operators, in the domain `com.microsoft`, which its optimisers write into models.

mod activation;
mod norm;
mod products;

use overdub_core::{Result, Tensor};

use super::Operator;

pub(super) const TABLES: &[&[Operator]] =
    &[activation::OPERATORS, norm::OPERATORS, products::OPERATORS];

pub(super) use norm::IN_STANDARD_DOMAIN;

/// `x + term`, if there is a term.
fn plus(x: &Tensor, term: Option<&Tensor>) -> Result<Tensor> {
    match term {
        Some(term) => x + term,
        None => Ok(x.clone()),
    }
}
