//! The weights of recurrent layers under PyTorch's names, and running a stack of them.

use overdub_core::adapt::Walk;
use overdub_core::op::{CellKind, apply};
use overdub_core::{Result, Tensor, ensure, ops};

use super::Recurrent;
use super::padding::Padding;
use super::recurrence::Recurrence;
use crate::layers::Dropout;
use crate::{Layer, init};

const NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

/// The weights of one direction of one layer, in the order of [`NAMES`].
#[derive(Clone, Debug)]
pub(super) struct Weights([Tensor; 4]);

impl Weights {
    pub(super) fn new(kind: CellKind, inputs: usize, hidden: usize) -> Result<Self> {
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

    /// Returns the outputs for `x` of `[time, batch, inputs]`, followed by the final state. The
    /// initial state is zeros by default.
    pub(super) fn run(
        &self,
        op: Recurrence,
        x: &Tensor,
        state: Option<Vec<Tensor>>,
        padding: Option<&Padding>,
    ) -> Result<Vec<Tensor>> {
        let [_, weight, _, bias] = &self.0;
        let zeros = || {
            bias.full_like(0)?.slice(0, ..weight.dim(1)?)?.broadcast_to([x.dim(1)?, weight.dim(1)?])
        };
        let state = state.map_or_else(|| zeros().map(|zeros| vec![zeros; op.kind.states()]), Ok)?;
        match padding {
            Some(padding) => padding.run(op, x, self.0.each_ref(), &state),
            None => {
                Ok(apply(&op, &Vec::from_iter([x].into_iter().chain(&self.0).chain(&state)))?
                    .to_vec())
            }
        }
    }
}

/// Layers on top of each other, each in one direction or both.
#[derive(Clone, Debug)]
pub(super) struct Stack {
    pub(super) kind: CellKind,
    options: Recurrent,
    /// The weights, ordered by layer and then by direction.
    weights: Vec<Weights>,
}

impl Stack {
    pub(super) fn new(
        kind: CellKind,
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
        let weights = self
            .weights
            .iter()
            .enumerate()
            .map(|(index, weights)| weights.rebuild(walk, &suffix(index)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, ..*self })
    }

    /// Runs every layer, and returns the outputs and the final state.
    pub(super) fn run(
        &self,
        x: &Tensor,
        state: Option<Vec<Tensor>>,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        ensure!(x.rank() == 3, Invalid, "the input must be [batch, time, features]");
        let (count, directions) = (self.weights.len(), self.options.directions);
        let fits =
            state.iter().flatten().all(|part| part.rank() == 3 && part.dims()[0].must_equal(count));
        ensure!(
            fits,
            Invalid,
            "the state must be [{count}, batch, hidden], for each layer and direction"
        );
        let (mut x, mut last) = (x.transpose(0, 1)?, vec![Vec::new(); self.kind.states()]);
        let padding = lengths.map(|lengths| Padding::new(&x, lengths)).transpose()?;
        for (layer, weights) in self.weights.chunks(directions).enumerate() {
            if layer > 0 {
                x = Dropout(self.options.dropout).forward(&x)?;
            }
            let mut outputs = Vec::new();
            for (direction, weights) in weights.iter().enumerate() {
                let layer_state = |state: &Vec<Tensor>| {
                    state.iter().map(|all| all.at(0, layer * directions + direction)).collect()
                };
                let op = Recurrence { kind: self.kind, is_reversed: direction == 1 };
                let mut results = weights
                    .run(op, &x, state.as_ref().map(layer_state).transpose()?, padding.as_ref())?
                    .into_iter();
                outputs.extend(results.next());
                last.iter_mut().zip(results).for_each(|(all, result)| all.push(result));
            }
            x = ops::concat(outputs, 2)?;
        }
        Ok((
            x.transpose(0, 1)?,
            last.into_iter().map(|all| ops::stack(all, 0)).collect::<Result<_>>()?,
        ))
    }
}
