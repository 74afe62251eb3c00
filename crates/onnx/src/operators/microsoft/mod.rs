//! ONNX Runtime's own operators, in the domain `com.microsoft`, which its optimisers write into models.

mod activation;
mod attention;
mod group_query;
mod norm;
mod products;
mod quantized;

use overdub_core::{Result, Tensor};

use super::{Operator, Setup};

pub(super) const TABLES: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    group_query::OPERATORS,
    norm::OPERATORS,
    products::OPERATORS,
    quantized::OPERATORS,
];

pub(super) use norm::IN_STANDARD_DOMAIN;

/// `x + term`, if there is a term.
fn plus(x: &Tensor, term: Option<&Tensor>) -> Result<Tensor> {
    match term {
        Some(term) => x + term,
        None => Ok(x.clone()),
    }
}

/// Refuses a node that has any of these inputs, which are given by position and name.
fn refuse_inputs(node: &mut Setup<'_>, inputs: &[(usize, &str)]) {
    for &(input, name) in inputs {
        if node.has_input(input) {
            node.refuse(format_args!("the input `{name}`"));
        }
    }
}
