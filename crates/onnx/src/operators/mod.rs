//! ONNX's operators, in terms of our ops. Each family's file has a table of its own.
//!
//! A row's function reads a node's attributes when the model is loaded, and returns the node's kernel.

mod boxes;
mod call;
mod elementwise;
mod index;
mod norm;
mod recurrent;
mod reduce;
mod resize;
mod setup;
mod shape;
mod windows;

use std::ops::RangeInclusive;

pub(crate) use call::{Call, Operand};
use overdub_core::{Result, Tensor};
pub(crate) use setup::Setup;

/// Any later opset may have changed what an operator means.
pub(crate) const NEWEST_OPSET: i64 = 29;
/// For an operator that takes any number of inputs or gives any number of outputs.
const MANY: usize = usize::MAX;

pub(crate) type Kernel = Box<dyn Fn(&Call<'_>) -> Result<Vec<Tensor>> + Send + Sync>;

pub(crate) struct Operator {
    pub(crate) name: &'static str,
    /// The oldest opset whose form of it is supported.
    since: i64,
    inputs: RangeInclusive<usize>,
    outputs: usize,
    /// The inputs from this one on say how it works, and aren't trained.
    pub(crate) first_setting: usize,
    /// Whether its result is known from its input's shape.
    pub(crate) reads_only_sizes: bool,
    build: fn(&mut Setup<'_>) -> Kernel,
}

/// An operator with one output and no settings among its inputs.
const fn op(
    name: &'static str,
    since: i64,
    inputs: RangeInclusive<usize>,
    build: fn(&mut Setup<'_>) -> Kernel,
) -> Operator {
    Operator {
        name,
        since,
        inputs,
        outputs: 1,
        first_setting: MANY,
        reads_only_sizes: false,
        build,
    }
}

impl Operator {
    const fn outputs(self, outputs: usize) -> Self {
        Self { outputs, ..self }
    }

    const fn settings_from(self, first_setting: usize) -> Self {
        Self { first_setting, ..self }
    }
}

pub(crate) fn find(name: &str) -> Option<&'static Operator> {
    let families = [
        boxes::OPERATORS,
        elementwise::OPERATORS,
        index::OPERATORS,
        norm::OPERATORS,
        recurrent::OPERATORS,
        reduce::OPERATORS,
        resize::OPERATORS,
        shape::OPERATORS,
        windows::OPERATORS,
    ];
    families.into_iter().flatten().find(|operator| operator.name == name)
}

/// The kernel of an operator with one output.
fn one(kernel: impl Fn(&Call<'_>) -> Result<Tensor> + Send + Sync + 'static) -> Kernel {
    Box::new(move |call| Ok(vec![kernel(call)?]))
}
