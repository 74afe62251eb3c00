//! The weights of recurrent layers under PyTorch's names, and running a stack of them.

use overdub_core::adapt::Walk;
use overdub_core::{Result, Tensor, ensure, ops};

use super::Recurrent;
use super::unroll::{Kind, Unroll};
use crate::layers::Dropout;
use crate::{Layer, init};

const NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

/// One direction of one layer, in the order of [`NAMES`].
#[derive(Clone, Debug)]
pub(super) struct Weights([Tensor; 4]);

impl Weights {
    pub(super) fn new(kind: Kind, inputs: usize, hidden: usize) -> Result<Self> {
        let width = kind.gates().saturating_mul(hidden);
        let draw = |shape: &[usize]| init::default(shape, hidden as f64);
        Ok(Self([
            draw(&[width, inputs])?,
            draw(&[width, hidden])?,
            draw(&[width])?,
            draw(&[width])?,
        ]))
    }

    pub(super) fn rebuild(&self, walk: &mut Walk<'_>, suffix: &str) -> Result<Self> {
        let [a, b, c, d] =
            [0, 1, 2, 3].map(|i| walk.field(&format_args!("{}{suffix}", NAMES[i]), &self.0[i]));
        Ok(Self([a?, b?, c?, d?]))
    }

    /// The outputs for `x` of `[time, batch, inputs]`, and then the last state. The first is zeros by default.
    pub(super) fn run(
        &self,
        unroll: Unroll,
        x: &Tensor,
        state: Option<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let [input_weight, weight, input_bias, bias] = &self.0;
        let hidden = weight.size(1)?;
        let zeros = || {
            Result::<_>::Ok(vec![
                bias.full_like(0)?
                    .slice(0, ..hidden)?
                    .broadcast_to([x.size(1)?, hidden])?;
                unroll.kind.states()
            ])
        };
        let state = state.map_or_else(zeros, Ok)?;
        let sequences = if unroll.kind == Kind::Gru {
            // The reset gate scales the hidden part of the new gate, so the input's part stays apart.
            let parts =
                ops::linear(x, input_weight, Some(input_bias))?.split(2, [2 * hidden, hidden])?;
            vec![
                (ops::pad(&parts[0], [[0, hidden]], ops::Padding::Constant(0.0))? + bias)?,
                parts[1].clone(),
            ]
        } else {
            vec![ops::linear(x, input_weight, Some(&(input_bias + bias)?))?]
        };
        Ok(unroll.apply(weight, &state, &sequences)?.to_vec())
    }
}

/// Layers on top of each other, each in one direction or both.
#[derive(Clone, Debug)]
pub(super) struct Stack {
    pub(super) kind: Kind,
    options: Recurrent,
    /// By layer, and then by direction.
    weights: Vec<Weights>,
}

impl Stack {
    pub(super) fn new(
        kind: Kind,
        inputs: usize,
        hidden: usize,
        options: Recurrent,
    ) -> Result<Self> {
        let Recurrent { layers, directions, .. } = options;
        ensure!(layers > 0, Invalid, "there must be at least one layer");
        let inputs = |index| if index < directions { inputs } else { directions * hidden };
        let weights = (0..layers.saturating_mul(directions))
            .map(|index| Weights::new(kind, inputs(index), hidden));
        Ok(Self { kind, options, weights: weights.collect::<Result<_>>()? })
    }

    pub(super) fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.setting(&(self.kind, self.options));
        let directions = self.options.directions;
        let suffix = |index: usize| {
            format!("_l{}{}", index / directions, ["", "_reverse"][index % directions])
        };
        let weights =
            self.weights.iter().enumerate().map(|(index, own)| own.rebuild(walk, &suffix(index)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, ..*self })
    }

    /// The outputs, and the last state.
    pub(super) fn run(
        &self,
        x: &Tensor,
        state: Option<Vec<Tensor>>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        ensure!(x.rank() == 3, Invalid, "the input must be [batch, time, features]");
        let (count, directions) = (self.weights.len(), self.options.directions);
        let fits = state.iter().flatten().all(|part| part.rank() == 3 && part.shape()[0] == count);
        ensure!(
            fits,
            Invalid,
            "the state must be [{count}, batch, hidden], for each layer and direction"
        );
        let (mut x, mut last) = (x.transpose(0, 1)?, vec![Vec::new(); self.kind.states()]);
        for (layer, weights) in self.weights.chunks(directions).enumerate() {
            if layer > 0 {
                x = Dropout(self.options.dropout).forward(&x)?;
            }
            let mut outputs = Vec::new();
            for (direction, weights) in weights.iter().enumerate() {
                let own = |state: &Vec<Tensor>| {
                    state.iter().map(|all| all.at(0, layer * directions + direction)).collect()
                };
                let unroll = Unroll { kind: self.kind, is_reversed: direction == 1 };
                let mut results =
                    weights.run(unroll, &x, state.as_ref().map(own).transpose()?)?.into_iter();
                outputs.extend(results.next());
                last.iter_mut().zip(results).for_each(|(all, own)| all.push(own));
            }
            x = ops::concat(outputs, 2)?;
        }
        Ok((
            x.transpose(0, 1)?,
            last.into_iter().map(|all| ops::stack(all, 0)).collect::<Result<_>>()?,
        ))
    }
}
