//! Sizes that are left free: checking that a graph holds for all of them, and writing their formulas as nodes.

use std::collections::HashMap;

use overdub_core::size::{Binding, Function, Origin, Part, Size, Symbols};
use overdub_core::{Error, ErrorKind, Result};
use overdub_graph::Graph;

use super::draft::Draft;
use super::draft::Setting::Int;
use crate::tensor;

/// An axis of an input that is left free.
pub(super) struct FreeAxis {
    /// The input's position.
    pub(super) input: usize,
    pub(super) axis: usize,
    pub(super) name: String,
}

/// Returns the name of each free axis's symbol. It fails if the captured ops are only right for
/// some sizes of those axes.
pub(super) fn name_symbols(graph: &Graph, axes: &[FreeAxis]) -> Result<Vec<(Size, String)>> {
    let inputs = Vec::from_iter(graph.inputs().map(|(_, value)| value));
    let mut named = Vec::<(Size, String)>::new();
    for FreeAxis { input, axis, name } in axes {
        let size = inputs[*input].dims()[*axis];
        let is_taken =
            named.iter().any(|(other, its_name)| other.is_identical(size) && its_name != name);
        if is_taken || !matches!(size.part(), Part::Symbol) {
            let history = graph.history();
            let culprit = history
                .iter()
                .find(|guard| guard.simplified().is_none() && mentions(guard.formula(), size));
            let line = culprit.map_or(String::new(), |guard| format!(", at {}", guard.location()));
            let (deed, advice) = match size.constant() {
                Some(_) => (
                    "reads it as a plain number, or needs it to be what it is in the example",
                    PASS_IT_ON,
                ),
                None => ("ties it to another free size", "give both axes one name"),
            };
            return Err(refusal(format_args!(
                "`{name}` can't be left free, because the function {deed}{line}; {advice}"
            )));
        }
        named.push((size, name.clone()));
    }
    // A function may treat empty inputs specially, as the library's own do, so guards need only
    // hold for sizes of at least 1.
    let (others, mut at_least_one) = (Symbols::default(), Binding::default());
    for (symbol, _) in &named {
        if at_least_one.evaluate(*symbol).is_identical(*symbol) {
            at_least_one.unify(*symbol, others.fresh(Origin::Input, 0) + 1);
        }
    }
    for guard in graph.guards().iter().filter(|guard| !guard.is_check()) {
        if guard.formula().depends_on_values()
            || !guard.always_holds_for(at_least_one.evaluate(guard.formula()))
        {
            let line = guard.location();
            let cause =
                format_args!("the function's ops depend on a comparison of a free size, at {line}");
            return Err(refusal(format_args!(
                "{cause}; choose with `cond`, or keep that size fixed"
            )));
        }
    }
    Ok(named)
}

const PASS_IT_ON: &str =
    "use `dim` in place of `size` or `shape`, or keep it fixed, as `fixed_batch` does";

/// Whether a formula has a symbol that has since been found to be `size`.
fn mentions(formula: Size, size: Size) -> bool {
    formula.symbols().into_iter().any(|symbol| symbol.is(size))
}

fn refusal(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

/// The sizes that are available to the next node that is written.
#[derive(Clone, Default)]
pub(super) struct Sizes {
    /// Each symbol, with a value and an axis that have that size.
    sources: Vec<(Size, String, usize)>,
    /// The value that holds each formula written so far, as a vector of one element. The keys are
    /// the formulas' text.
    written: HashMap<String, String>,
}

impl Sizes {
    /// Notes a value, from which later nodes can read its sizes.
    pub(super) fn offer(&mut self, name: &str, dims: &[Size]) {
        for (axis, size) in dims.iter().map(|size| size.simplified()).enumerate() {
            if matches!(size.part(), Part::Symbol) && self.source(size).is_none() {
                self.sources.push((size, name.to_owned(), axis));
            }
        }
    }

    fn source(&self, symbol: Size) -> Option<(String, usize)> {
        let (_, name, axis) = self.sources.iter().find(|(known, ..)| known.is_identical(symbol))?;
        Some((name.clone(), *axis))
    }
}

impl Draft {
    /// Writes a vector of `i64`s that holds these sizes, and returns its name.
    pub(super) fn dims(&mut self, dims: &[Size]) -> Result<String> {
        if let Some(numbers) = dims.iter().map(|size| size.constant()).collect() {
            return Ok(self.constant("sizes", tensor::ints(numbers)?));
        }
        let mut parts =
            dims.iter().map(|&size| self.formula(size.simplified())).collect::<Result<Vec<_>>>()?;
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        Ok(self.add("Concat", &Vec::from_iter(&parts), vec![("axis", Int(0))]))
    }

    /// Writes one size as a scalar, and returns its name.
    pub(super) fn size(&mut self, size: Size) -> Result<String> {
        let vector = self.dims(&[size])?;
        Ok(self.add("Squeeze", &[&vector], vec![]))
    }

    fn formula(&mut self, size: Size) -> Result<String> {
        let text = format!("{size:#}");
        if let Some(name) = self.sizes.written.get(&text) {
            return Ok(name.clone());
        }
        let name = match size.part() {
            Part::Number(_) => self.dims(&[size])?,
            Part::Symbol => {
                let source = self.sizes.source(size);
                let (value, axis) = source
                    .ok_or_else(|| refusal("ONNX can't hold a `Size` that is an argument"))?;
                self.add(
                    "Shape",
                    &[&value],
                    vec![("start", Int(axis as i64)), ("end", Int(axis as i64 + 1))],
                )
            }
            Part::Apply(function, [a, b]) => self.combine(function, a, b)?,
        };
        self.sizes.written.insert(text, name.clone());
        Ok(name)
    }

    fn combine(&mut self, function: Function, a: Size, b: Size) -> Result<String> {
        let (mut left, right) = (self.formula(a)?, self.formula(b)?);
        let op_type = match function {
            Function::Add => "Add",
            Function::Mul => "Mul",
            Function::Min => "Min",
            Function::Max => "Max",
            Function::Div => {
                // ONNX rounds towards zero, which is only the same as rounding down if nothing is negative.
                if !(a.min(0).is(0) && b.min(0).is(0)) {
                    let remainder = self.add("Mod", &[&left, &right], vec![]);
                    left = self.add("Sub", &[&left, &remainder], vec![]);
                }
                "Div"
            }
            Function::Broadcast => {
                let one = self.formula(1.into())?;
                let is_one = self.add("Equal", &[&left, &one], vec![]);
                return Ok(self.add("Where", &[&is_one, &right, &left], vec![]));
            }
        };
        Ok(self.add(op_type, &[&left, &right], vec![]))
    }
}
