//! The recurrent operators. PyTorch's cells are one op each, and any other is a scan.

use std::sync::Arc;

use overdub_core::op::{CellKind, RecurrentSteps, apply};
use overdub_core::{Result, Tensor, ensure, ops};
use overdub_graph::scan;

use super::elementwise::hard_sigmoid;
use super::{Call, Kernel, Operator, Setup, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("RNN", 7, 3..=6, |node| recurrent(node, Cell::Plain)).outputs(2),
    op("GRU", 7, 3..=6, |node| {
        let resets_product = node.flag("linear_before_reset", false);
        recurrent(node, Cell::Gru { resets_product })
    })
    .outputs(2),
    op("LSTM", 7, 3..=8, |node| {
        let is_coupled = node.flag("input_forget", false);
        recurrent(node, Cell::Lstm { is_coupled })
    })
    .outputs(3),
];

#[derive(Clone, Copy)]
enum Cell {
    Plain,
    /// Its gates are update, reset and new.
    Gru {
        resets_product: bool,
    },
    /// Its gates are input, output, forget and new.
    Lstm {
        is_coupled: bool,
    },
}

type Function = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// One direction of a node.
struct Direction {
    cell: Cell,
    is_reversed: bool,
    functions: Vec<Function>,
    clip: Option<f64>,
    /// Whether its activations are the default ones.
    is_usual: bool,
}

fn recurrent(node: &mut Setup<'_>, cell: Cell) -> Kernel {
    let senses: &[bool] = node.choice(
        "direction",
        &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])],
    );
    let usual: &[&str] = match cell {
        Cell::Plain => &["Tanh"],
        Cell::Gru { .. } => &["Sigmoid", "Tanh"],
        Cell::Lstm { .. } => &["Sigmoid", "Tanh", "Tanh"],
    };
    let ((functions, is_usual), clip) =
        (functions(node, &usual.repeat(senses.len())), node.float("clip"));
    let by_direction = senses.iter().zip(functions.chunks(usual.len()));
    let directions = Vec::from_iter(by_direction.map(|(&is_reversed, activations)| Direction {
        cell,
        is_reversed,
        functions: activations.to_vec(),
        clip,
        is_usual,
    }));
    let (hidden, is_batch_first) = (node.count("hidden_size"), node.flag("layout", false));

    Box::new(move |x| {
        let (count, size) = (directions.len(), x[2].size(-1)?);
        let fits = x[0].rank() == 3
            && x[2].rank() == 3
            && x[2].size(0)? == count
            && hidden.is_none_or(|stated| stated == size);
        ensure!(fits, Invalid, "its input and weights don't fit its direction and its hidden size");
        let by_time = |x: &Tensor| if is_batch_first { x.transpose(0, 1) } else { Ok(x.clone()) };
        let mut all = Vec::new();
        for (index, direction) in directions.iter().enumerate() {
            let zeros = || {
                x[2].full_like(0)?.at(0, 0)?.at(0, 0)?.broadcast_to((by_time(&x[0])?.dim(1)?, size))
            };
            let first = |input| {
                x.get(input).map_or_else(zeros, |state| {
                    by_time(state)?.at(0, index)?.reshape(zeros()?.dims())
                })
            };
            all.push(direction.run(x, index, &by_time(&x[0])?, [first(5)?, first(6)?])?);
        }
        let joined =
            |part: usize, axis: usize| ops::stack(all.iter().map(|results| &results[part]), axis);
        let outputs =
            if is_batch_first { joined(0, 1)?.permute([2, 0, 1, 3])? } else { joined(0, 1)? };
        Ok(vec![outputs, by_time(&joined(1, 0)?)?, by_time(&joined(2, 0)?)?])
    })
}

/// Returns the node's activations, and whether they are the default ones. Each activation that
/// needs an alpha or a beta takes the next from the node's lists.
fn functions(node: &mut Setup<'_>, usual: &[&str]) -> (Vec<Function>, bool) {
    let names = node
        .texts("activations")
        .unwrap_or_else(|| usual.iter().map(|&name| name.to_owned()).collect());
    let [mut alphas, mut betas] = ["activation_alpha", "activation_beta"]
        .map(|name| node.floats(name).unwrap_or_default().into_iter());
    // The default for an RNN lists both directions, and some files keep both entries with only one
    // direction.
    if names.len() != usual.len()
        && (usual.len(), &names[..]) != (1, &["Tanh", "Tanh"].map(String::from)[..])
    {
        node.refuse(format_args!("{} activations", names.len()));
    }
    let mut function = |name: &String| -> Function {
        let mut alpha = |default: f32| f64::from(alphas.next().unwrap_or(default));
        let mut beta = |default: f32| f64::from(betas.next().unwrap_or(default));
        fn with<const N: usize>(
            settings: [f64; N],
            function: fn(&Tensor, [f64; N]) -> Result<Tensor>,
        ) -> Function {
            Arc::new(move |x| function(x, settings))
        }
        match &*name.to_lowercase() {
            "relu" => Arc::new(Tensor::relu),
            "tanh" => Arc::new(Tensor::tanh),
            "sigmoid" => Arc::new(Tensor::sigmoid),
            "softsign" => Arc::new(Tensor::softsign),
            "softplus" => Arc::new(Tensor::softplus),
            "leakyrelu" => with([alpha(0.01)], |x, [slope]| x.leaky_relu(slope)),
            "thresholdedrelu" => with([alpha(1.0)], |x, [least]| x.threshold_relu(least)),
            "elu" => with([alpha(1.0)], |x, [alpha]| x.elu(alpha)),
            "affine" => with([alpha(1.0), beta(0.0)], |x, [a, b]| (x * a)? + b),
            "scaledtanh" => with([alpha(1.0), beta(1.0)], |x, [a, b]| (x * b)?.tanh()? * a),
            "hardsigmoid" => with([alpha(0.2), beta(0.5)], |x, [a, b]| hard_sigmoid(x, a, b)),
            _ => {
                node.refuse(format_args!("the activation {name}"));
                Arc::new(Tensor::tanh)
            }
        }
    };
    let is_usual = names.iter().zip(usual).all(|(name, usual)| name.eq_ignore_ascii_case(usual));
    (names.iter().map(&mut function).collect(), is_usual)
}

/// Reorders the gates of a weight or a bias from ONNX's order to that of our op.
fn in_our_order(kind: CellKind, gates: &Tensor) -> Result<Tensor> {
    match kind {
        CellKind::Lstm => gates
            .chunk(0)
            .and_then(|[input, output, forget, new]| ops::concat([input, forget, new, output], 0)),
        CellKind::Gru => {
            gates.chunk(0).and_then(|[update, reset, new]| ops::concat([reset, update, new], 0))
        }
        _ => Ok(gates.clone()),
    }
}

/// One direction's recurrent weights, which apply to the hidden state.
struct Weights {
    /// `[hidden, gates × hidden]`.
    matrix: Tensor,
    bias: Option<Tensor>,
    peepholes: Option<[Tensor; 3]>,
}

impl Direction {
    /// Runs this direction. Returns the outputs as `[time, batch, hidden]`, the last hidden state
    /// and the last cell state.
    fn run(
        &self,
        call: &Call<'_>,
        index: usize,
        x: &Tensor,
        state: [Tensor; 2],
    ) -> Result<[Tensor; 3]> {
        let of_direction = |input: usize| call.get(input).map(|all| all.at(0, index)).transpose();
        let [input_bias, bias] = of_direction(3)?
            .map(|both| both.chunk(0))
            .transpose()?
            .map_or([None, None], |both| both.map(Some));
        let peepholes = of_direction(7)?.map(|all| all.chunk(0)).transpose()?;
        let (input_weight, weight) = (call[1].at(0, index)?, call[2].at(0, index)?);
        let kind = match self.cell {
            Cell::Plain => Some(CellKind::Tanh),
            Cell::Gru { resets_product } => resets_product.then_some(CellKind::Gru),
            Cell::Lstm { is_coupled } => {
                (!is_coupled && peepholes.is_none()).then_some(CellKind::Lstm)
            }
        };
        if let Some(kind) =
            kind.filter(|_| self.is_usual && self.clip.is_none() && call.get(4).is_none())
            && x.dim(0)?.hint() > 0
        {
            let ours = |gates: &Tensor| in_our_order(kind, gates);
            let [input_bias, bias] = [input_bias, bias]
                .map(|bias| bias.map_or_else(|| weight.full_like(0)?.at(1, 0), |bias| ours(&bias)));
            let terms = kind.terms(x, &ours(&input_weight)?, [&input_bias?, &bias?])?;
            let inputs = [&ours(&weight)?, &state[0], &state[kind.states() - 1], &terms];
            let results = apply(&RecurrentSteps::new(kind, self.is_reversed), &inputs)?;
            return Ok([0, 1, 2].map(|index| results[index].clone()));
        }

        let weights = Weights { matrix: weight.transpose(0, 1)?, bias, peepholes };
        let lengths = call.get(4).map(|lengths| lengths.reshape((x.dim(1)?, 1))).transpose()?;
        let in_turn =
            |sequence: Tensor| if self.is_reversed { sequence.flip(0) } else { Ok(sequence) };
        let times = call.place(&Tensor::arange(x.dim(0)?)?)?;
        let sequences =
            (in_turn(ops::linear(x, &input_weight, input_bias.as_ref())?)?, in_turn(times)?);
        let ([hidden, cell], outputs) = scan(&state, &sequences, |state, (terms, time)| {
            let [hidden, cell] = self.step(terms, &weights, state)?;
            let Some(lengths) = &lengths else { return Ok(([hidden.clone(), cell], hidden)) };
            let goes_on = lengths.gt(time.cast(lengths.dtype()))?;
            let next = [goes_on.select(&hidden, &state[0])?, goes_on.select(&cell, &state[1])?];
            Ok((next, goes_on.select(&hidden, 0)?))
        })?;
        Ok([in_turn(outputs)?, hidden, cell])
    }

    fn gate(&self, function: usize, x: Result<Tensor>) -> Result<Tensor> {
        let clipped = match self.clip {
            Some(bound) => x?.hard_tanh(-bound, bound),
            None => x,
        };
        self.functions[function](&clipped?)
    }

    fn step(
        &self,
        input: &Tensor,
        weights: &Weights,
        [hidden, cell]: &[Tensor; 2],
    ) -> Result<[Tensor; 2]> {
        let size = hidden.size(1)?;
        let product = |hidden: &Tensor, gates: std::ops::Range<usize>| {
            let columns = gates.start * size..gates.end * size;
            let bias =
                weights.bias.as_ref().map(|bias| bias.slice(0, columns.clone())).transpose()?;
            bias.into_iter()
                .try_fold(hidden.matmul(&weights.matrix.slice(1, columns)?)?, |y, bias| y + bias)
        };
        Ok(match self.cell {
            Cell::Plain => [self.gate(0, input + product(hidden, 0..1))?, cell.clone()],
            Cell::Gru { resets_product } => {
                let [update, reset] =
                    self.gate(0, input.slice(1, ..2 * size) + product(hidden, 0..2)?)?.chunk(1)?;
                let recalled = if resets_product {
                    product(hidden, 2..3) * reset
                } else {
                    product(&(hidden * reset)?, 2..3)
                };
                let new = self.gate(1, input.slice(1, 2 * size..) + recalled?)?;
                [((hidden - &new) * update + new)?, cell.clone()]
            }
            Cell::Lstm { is_coupled } => {
                let gates: [_; 4] = (input + product(hidden, 0..4))?.chunk(1)?;
                let peeping = |gate: usize, cell: &Tensor| {
                    self.gate(
                        0,
                        weights
                            .peepholes
                            .iter()
                            .try_fold(gates[gate].clone(), |x, all| x + &all[gate] * cell),
                    )
                };
                let admitted = peeping(0, cell)?;
                let kept = if is_coupled { 1.0 - &admitted } else { peeping(2, cell) }?;
                let cell = ((kept * cell)? + admitted * self.gate(1, Ok(gates[3].clone())))?;
                [(peeping(1, &cell)? * self.functions[2](&cell))?, cell]
            }
        })
    }
}
