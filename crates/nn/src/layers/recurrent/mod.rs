//! Recurrent layers, over whole sequences and as cells for one step.

mod gru_v3;
mod padding;
mod recurrence;
mod stack;
mod unroll;

pub use gru_v3::GruV3;
use overdub_core::adapt::Walk;
pub use overdub_core::op::CellKind;
use overdub_core::op::function;
use overdub_core::{Adapt, Result, Tensor, ensure};
pub use recurrence::Recurrence;
use stack::{Stack, Weights};

use super::building;
use crate::Layer;
use crate::layer::scoped;

/// The options of [`Rnn`], [`Lstm`] and [`Gru`]. The default is one layer in one direction.
///
/// ```
/// use overdub::nn::{Lstm, Recurrent};
/// use overdub::prelude::*;
///
/// let lstm = Lstm::new(8, 16, Recurrent::new().layers(2).bidirectional())?;
/// let (outputs, (hidden, _)) = lstm.run(&Tensor::ones([5, 20, 8], DType::F32)?, None)?;
/// assert_eq!([outputs.shape(), hidden.shape()], [[5, 20, 32], [4, 5, 16]]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Recurrent {
    layers: usize,
    directions: usize,
    dropout: f64,
}

impl Default for Recurrent {
    fn default() -> Self {
        Self::new()
    }
}

impl Recurrent {
    /// The default options.
    pub fn new() -> Self {
        Self { layers: 1, directions: 1, dropout: 0.0 }
    }

    /// The number of layers, each of which takes the outputs of the one before.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Also runs each layer backwards in time, and joins the two outputs' features.
    pub fn bidirectional(self) -> Self {
        Self { directions: 2, ..self }
    }

    /// The chance that an output is dropped between layers, in training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

/// Converts a recurrent state between its public type and a list of tensors.
trait State {
    fn list(&self) -> Vec<Tensor>;
    fn from_list(list: &[Tensor]) -> Self;
}

impl State for Tensor {
    fn list(&self) -> Vec<Tensor> {
        vec![self.clone()]
    }

    fn from_list(list: &[Tensor]) -> Self {
        list[0].clone()
    }
}

impl State for (Tensor, Tensor) {
    fn list(&self) -> Vec<Tensor> {
        vec![self.0.clone(), self.1.clone()]
    }

    fn from_list(list: &[Tensor]) -> Self {
        (list[0].clone(), list[1].clone())
    }
}

macro_rules! layers {
    ($($(#[$doc:meta])* $layer:ident, $cell:ident: $kind:ident, $state:ty;)*) => {$(
        $(#[$doc])*
        ///
        /// It takes `[batch, time, inputs]`. As a [`Layer`], it starts from zeros and returns its outputs.
        #[derive(Clone, Debug)]
        pub struct $layer(Stack);

        impl $layer {
            /// A layer with random weights.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize, options: Recurrent) -> Result<Self> {
                building(stringify!($layer), || Stack::new(CellKind::$kind, inputs, hidden, options).map(Self))
            }

            /// Returns the outputs, of shape `[batch, time, directions × hidden]`, and the final
            /// state. Each tensor of a state is `[layers × directions, batch, hidden]`, and zeros
            /// by default.
            #[track_caller]
            pub fn run(&self, x: &Tensor, state: Option<&$state>) -> Result<(Tensor, $state)> {
                self.run_with(x, None, state)
            }

            /// [`run`](Self::run), for sequences that are padded at their ends, with each one's real length as integers
            /// of `[batch]`. The padding has no effect in either direction, and its outputs are zeros.
            #[track_caller]
            pub fn run_padded(&self, x: &Tensor, lengths: &Tensor, state: Option<&$state>) -> Result<(Tensor, $state)> {
                self.run_with(x, Some(lengths), state)
            }

            #[track_caller]
            fn run_with(&self, x: &Tensor, lengths: Option<&Tensor>, state: Option<&$state>) -> Result<(Tensor, $state)> {
                let run = || self.0.run(x, state.map(State::list), lengths);
                let (outputs, last) = scoped(self, || function(stringify!($layer), &[x], run))?;
                Ok((outputs, State::from_list(&last)))
            }
        }

        impl Layer for $layer {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                Ok(self.run(x, None)?.0)
            }
        }

        impl Adapt for $layer {
            fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
                walk.named(stringify!($layer));
                self.0.rebuild(walk).map(Self)
            }
        }

        #[doc = concat!("One step of one layer of [`", stringify!($layer), "`].")]
        #[derive(Clone, Debug)]
        pub struct $cell(CellKind, Weights);

        impl $cell {
            /// A cell with random weights.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize) -> Result<Self> {
                let weights = building(stringify!($cell), || Weights::new(CellKind::$kind, inputs, hidden))?;
                Ok(Self(CellKind::$kind, weights))
            }

            /// Returns the state after one step on `x`, which is `[batch, inputs]`. Each tensor of
            /// a state is `[batch, hidden]`, and zeros by default.
            #[track_caller]
            pub fn step(&self, x: &Tensor, state: Option<&$state>) -> Result<$state> {
                let run = || {
                    ensure!(x.rank() == 2, Invalid, "the input must be [batch, features]");
                    let op = Recurrence { kind: self.0, is_reversed: false };
                    self.1.run(op, &x.unsqueeze(0)?, state.map(State::list), None)
                };
                Ok(State::from_list(&scoped(self, || function(stringify!($cell), &[x], run))?[1..]))
            }
        }

        impl Adapt for $cell {
            fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
                walk.named(stringify!($cell));
                walk.setting(&self.0);
                Ok(Self(self.0, self.1.rebuild(walk, "")?))
            }
        }
    )*};
}

layers! {
    /// Elman's recurrent network, with `tanh`.
    Rnn, RnnCell: Tanh, Tensor;
    /// Long short-term memory. Its state is the hidden values and the cell.
    Lstm, LstmCell: Lstm, (Tensor, Tensor);
    /// The gated recurrent unit.
    Gru, GruCell: Gru, Tensor;
}

impl Rnn {
    /// Uses a ReLU in place of `tanh`.
    #[must_use]
    pub fn relu(mut self) -> Self {
        self.0.kind = CellKind::Relu;
        self
    }
}

impl RnnCell {
    /// Uses a ReLU in place of `tanh`.
    #[must_use]
    pub fn relu(self) -> Self {
        Self(CellKind::Relu, self.1)
    }
}
