//! `If`, `Loop` and `Scan`, as our control flow.

use std::sync::Arc;

use overdub_core::{DType, Error, ErrorKind, Result, Tensor, ensure, ops};
use overdub_graph::{cond, scan, scan_while, while_loop};

use super::call;
use super::{Call, Kernel, MANY, Operand, Operator, Setup, op};
use crate::import::{Body, CAPTURED, Place};

pub(super) const OPERATORS: &[Operator] = &[
    op("If", 1, 1..=MANY, choice).outputs(MANY).random(),
    // `Loop`'s first two inputs may be left out.
    op("Loop", 1, 0..=MANY - 1, repetition).outputs(MANY).random(),
    op("Scan", 8, 1..=MANY - 1, batched_scan).outputs(MANY).random(),
    op("Scan", 9, 1..=MANY, |node| {
        let scan = Scan::of(node, 0, "scan_input_directions");
        Box::new(move |x| scan.run(x, x.all().take(scan.inputs).cloned().collect()))
    })
    .outputs(MANY)
    .random(),
];

/// A graph that an attribute holds, and how many of the node's last inputs are values that it reads from outside.
struct Subgraph {
    body: Option<Arc<Body>>,
    captured: usize,
}

impl Subgraph {
    /// Loads the subgraph `name`. It must take `inputs` inputs besides the captured ones, and
    /// return `outputs` outputs.
    fn of(
        node: &mut Setup<'_>,
        name: &str,
        captured: usize,
        [inputs, outputs]: [usize; 2],
    ) -> Self {
        let body = node.graph(name);
        if body.as_ref().is_none_or(|body| {
            [body.input_count(), body.output_count()] != [inputs + captured, outputs]
        }) {
            node.refuse(format_args!("no `{name}` of {inputs} inputs and {outputs} outputs"));
        }
        Self { body, captured }
    }

    fn run(&self, x: &Call<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let body = self.body.as_ref().expect("a node without its graph is refused");
        let given =
            inputs.iter().map(|tensor| Operand { tensor: tensor.clone(), is_on_host: false });
        let captured = x.operands[x.operands.len() - self.captured..].iter().flatten().cloned();
        body.translate(given.chain(captured), &Place { device: x.device.clone(), floats: x.floats })
    }
}

/// Returns the number of inputs that the node has in the file, and the number that were added for
/// its subgraphs' captured values.
fn input_counts(node: &mut Setup<'_>) -> [usize; 2] {
    let captured = usize::try_from(node.int(CAPTURED).unwrap_or(0)).unwrap_or(0).min(node.inputs());
    [node.inputs() - captured, captured]
}

/// Under capture, turns an error into `Captured`, which defers the node. A body may fail for the
/// sizes that it is captured with, and yet never run on those.
fn unless_captured<T>(x: &Call<'_>, outcome: Result<T>) -> Result<T> {
    let is_captured = x.all().any(|x| x.storage().is_placeholder());
    outcome
        .map_err(|error| if is_captured { Error::new(ErrorKind::Captured, error) } else { error })
}

fn choice(node: &mut Setup<'_>) -> Kernel {
    let ([inputs, captured], outputs) = (input_counts(node), node.outputs());
    if inputs != 1 {
        node.refuse(format_args!("{inputs} inputs"));
    }
    let [if_true, if_false] =
        ["then_branch", "else_branch"].map(|name| Subgraph::of(node, name, captured, [0, outputs]));
    Box::new(move |x| {
        let condition = x.as_given(0).unwrap_or(&x[0]);
        let outcome = cond(condition, || if_true.run(x, &[]), || if_false.run(x, &[]));
        if condition.storage().is_placeholder() { unless_captured(x, outcome) } else { outcome }
    })
}

/// The state that one step of a `Loop` passes to the next: whether to continue, the step's number,
/// and the loop-carried values.
type Carry = (Tensor, (Tensor, Vec<Tensor>));

fn repetition(node: &mut Setup<'_>) -> Kernel {
    let ([inputs, captured], outputs) = (input_counts(node), node.outputs());
    let carried = inputs.saturating_sub(2);
    if inputs < 2 || outputs < carried || !(2..inputs).all(|input| node.has_input(input)) {
        node.refuse(format_args!("{inputs} inputs and {outputs} outputs"));
    }
    if !node.has_input(0) && !node.has_input(1) {
        node.refuse("neither a count nor a condition, so that it never ends");
    }
    let body = Subgraph::of(node, "body", captured, [2 + carried, 1 + outputs]);
    Box::new(move |x| {
        let always = x.place(&Tensor::full([], true, DType::Bool)?)?;
        // If the node has no condition input, the body's condition is ignored.
        let goes_on = |condition: &Tensor, step: &Tensor| {
            let condition =
                if x.get(1).is_some() { condition.reshape([])? } else { always.clone() };
            x.get(0).map_or(Ok(condition.clone()), |count| {
                step.lt(count.reshape([]))?.minimum(&condition)
            })
        };
        let step = |(_, (step, values)): &Carry| {
            let mut next = body.run(x, &[&[step.clone(), always.clone()], &values[..]].concat())?;
            let (results, step) = (next.split_off(1 + carried), (step + 1)?);
            Ok(((goes_on(&next.remove(0), &step)?, (step, next)), results))
        };
        let zero = x.place(&Tensor::zeros([], DType::I64)?)?;
        let values = Vec::from_iter((2..inputs).map(|input| x[input].clone()));
        let first = (goes_on(x.get(1).unwrap_or(&always), &zero)?, (zero, values));
        let outcome = match outputs > carried {
            true => scan_while(&first, step),
            false => while_loop(&first, |carry| Ok(carry.0.clone()), |carry| Ok(step(carry)?.0))
                .map(|last| (last, Vec::new())),
        };
        let ((_, (_, last)), stacked) = unless_captured(x, outcome)?;
        Ok([last, stacked].concat())
    })
}

/// The axis that each of some sequences runs along, and whether it runs backwards.
type Layouts = Vec<(i64, bool)>;

struct Scan {
    body: Subgraph,
    /// The number of state tensors and sequences together.
    inputs: usize,
    sequences: Layouts,
    results: Layouts,
}

impl Scan {
    fn of(node: &mut Setup<'_>, skipped_inputs: usize, directions: &str) -> Self {
        let ([inputs, captured], outputs) = (input_counts(node), node.outputs());
        let (inputs, sequences) =
            (inputs.saturating_sub(skipped_inputs), node.required("num_scan_inputs", Setup::count));
        let is_whole = (0..inputs).all(|input| node.has_input(skipped_inputs + input));
        let results = inputs
            .checked_sub(sequences)
            .and_then(|states| outputs.checked_sub(states))
            .filter(|_| is_whole);
        if results.is_none() {
            node.refuse(format_args!(
                "{sequences} sequences among {inputs} inputs, and {outputs} outputs"
            ));
        }
        let mut layouts = |count: usize, names: [&str; 2]| {
            let [axes, directions] =
                names.map(|name| node.ints(name).unwrap_or_else(|| vec![0; count]));
            if [axes.len(), directions.len()] != [count; 2] {
                node.refuse(format_args!("`{}` or `{}` of the wrong length", names[0], names[1]));
            }
            Vec::from_iter(
                axes.into_iter().zip(directions.into_iter().map(|direction| direction != 0)),
            )
        };
        let sequences = layouts(sequences.min(inputs), ["scan_input_axes", directions]);
        let results = layouts(results.unwrap_or(0), ["scan_output_axes", "scan_output_directions"]);
        Self {
            body: Subgraph::of(node, "body", captured, [inputs, outputs]),
            inputs,
            sequences,
            results,
        }
    }

    fn run(&self, x: &Call<'_>, mut state: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let oriented = |x: Tensor, is_reversed: bool| if is_reversed { x.flip(0) } else { Ok(x) };
        let sequences = state.split_off(self.inputs - self.sequences.len());
        let by_time =
            sequences.iter().zip(&self.sequences).map(|(sequence, &(axis, is_reversed))| {
                oriented(moved(sequence, call::axis(axis, sequence.rank())?, 0)?, is_reversed)
            });
        let outcome = scan(&state, &by_time.collect::<Result<Vec<_>>>()?, |state, slices| {
            let mut next = self.body.run(x, &[&state[..], slices].concat())?;
            let results = next.split_off(state.len());
            Ok((next, results))
        });
        let (last, stacked) = unless_captured(x, outcome)?;
        let results = stacked.into_iter().zip(&self.results).map(|(y, &(axis, is_reversed))| {
            let axis = call::axis(axis, y.rank())?;
            moved(&oriented(y, is_reversed)?, 0, axis)
        });
        last.into_iter().map(Ok).chain(results).collect()
    }
}

fn moved(x: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    let mut order = Vec::from_iter((0..x.rank()).filter(|&axis| axis != from));
    order.insert(to, from);
    x.permute(order)
}

/// In opset 8, every input and output starts with the batch, and the first input has each sample's length.
fn batched_scan(node: &mut Setup<'_>) -> Kernel {
    if node.has_input(0) {
        node.refuse("`sequence_lens`");
    }
    let scan = Scan::of(node, 1, "directions");
    Box::new(move |x| {
        let samples =
            x.all().take(scan.inputs).map(|x| x.unstack(0)).collect::<Result<Vec<_>>>()?;
        let batch = samples[0].len();
        ensure!(
            batch > 0 && samples.iter().all(|all| all.len() == batch),
            Invalid,
            "its inputs need one batch size"
        );
        let results = (0..batch)
            .map(|sample| scan.run(x, samples.iter().map(|all| all[sample].clone()).collect()));
        let results = results.collect::<Result<Vec<_>>>()?;
        (0..x.outputs).map(|output| ops::stack(results.iter().map(|all| &all[output]), 0)).collect()
    })
}
