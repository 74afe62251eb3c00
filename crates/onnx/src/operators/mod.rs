//! ONNX's operators, in terms of our ops. Each family's file has a table of its own.
//!
//! Each row of a table has a function that reads a node's attributes when the model is loaded, and
//! returns the node's kernel.

mod arrange;
mod attention;
mod bits;
mod boxes;
mod call;
mod control;
mod cumulative;
mod elementwise;
mod filter;
mod functions;
mod host;
mod index;
mod losses;
mod matrices;
mod microsoft;
mod norm;
mod packing;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod regions;
mod resize;
mod rotary;
mod scatter;
mod setup;
mod shape;
mod signal;
mod stateful;
mod statistics;
mod warp;
mod windows;

use std::ops::RangeInclusive;

pub(crate) use call::{Call, Operand};
use overdub_core::{Result, Tensor};
pub(crate) use setup::Setup;

/// The newest supported opset. A later one may have changed what an operator means.
pub(crate) const NEWEST_OPSET: i64 = 29;
/// For an operator that takes any number of inputs or gives any number of outputs.
const MANY: usize = usize::MAX;

pub(crate) type Kernel = Box<dyn Fn(&Call<'_>) -> Result<Vec<Tensor>> + Send + Sync>;

pub(crate) struct Operator {
    pub(crate) name: &'static str,
    /// The oldest opset whose form of the operator is supported.
    since: i64,
    inputs: RangeInclusive<usize>,
    outputs: usize,
    /// The index of the first input that is a setting. Inputs from there on configure the operator,
    /// and aren't trained.
    pub(crate) first_setting: usize,
    /// Whether the result depends only on the input's shape.
    pub(crate) reads_only_sizes: bool,
    /// Whether it may draw random numbers, so that its result isn't a constant even if its inputs are.
    pub(crate) is_random: bool,
    /// Whether it widens its input, so that even a constant should reach the compiler as it is stored.
    pub(crate) is_widening: bool,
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
        is_random: false,
        is_widening: false,
        build,
    }
}

impl Operator {
    const fn outputs(self, outputs: usize) -> Self {
        Self { outputs, ..self }
    }

    const fn random(self) -> Self {
        Self { is_random: true, ..self }
    }

    const fn widening(self) -> Self {
        Self { is_widening: true, ..self }
    }

    const fn settings_from(self, first_setting: usize) -> Self {
        Self { first_setting, ..self }
    }
}

/// The tables of the standard domain.
const STANDARD: &[&[Operator]] = &[
    arrange::OPERATORS,
    attention::OPERATORS,
    bits::OPERATORS,
    boxes::OPERATORS,
    control::OPERATORS,
    cumulative::OPERATORS,
    elementwise::OPERATORS,
    filter::OPERATORS,
    functions::OPERATORS,
    index::OPERATORS,
    losses::OPERATORS,
    matrices::OPERATORS,
    microsoft::IN_STANDARD_DOMAIN,
    norm::OPERATORS,
    packing::OPERATORS,
    quantized::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    regions::OPERATORS,
    resize::OPERATORS,
    rotary::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    stateful::OPERATORS,
    statistics::OPERATORS,
    warp::OPERATORS,
    windows::OPERATORS,
];

/// Returns the empty string for either name of the standard domain, and any other domain unchanged.
pub(crate) fn canonical_domain(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

/// Returns the form that an operator has at this opset of its domain. If all its forms are newer,
/// this returns the oldest, which then refuses the node.
pub(crate) fn find(domain: &str, name: &str, opset: i64) -> Option<&'static Operator> {
    let tables = match canonical_domain(domain) {
        "" => STANDARD,
        "com.microsoft" => microsoft::TABLES,
        _ => &[],
    };
    let forms = tables.iter().copied().flatten().filter(|operator| operator.name == name);
    let current = forms.clone().filter(|form| form.since <= opset).max_by_key(|form| form.since);
    current.or_else(|| forms.min_by_key(|form| form.since))
}

/// Builds the kernel of the standard operator `name`, for a node whose attributes include that
/// operator's.
fn standard(name: &str, node: &mut Setup<'_>) -> Kernel {
    let operator = find("", name, NEWEST_OPSET).expect("the name is that of a standard operator");
    (operator.build)(node)
}

/// The kernel of an operator with one output.
fn one(kernel: impl Fn(&Call<'_>) -> Result<Tensor> + Send + Sync + 'static) -> Kernel {
    Box::new(move |call| Ok(vec![kernel(call)?]))
}
