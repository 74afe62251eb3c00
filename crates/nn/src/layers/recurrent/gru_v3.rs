//! The gated recurrent unit that resets its state before the product with the weight.

use overdub_core::op::function;
use overdub_core::{Adapt, Result, Tensor, ensure, ops, size};

use crate::layer::scoped;
use crate::{Layer, init};

/// Flux's `GRUv3`, from the third version of the paper by Cho and others (2014). Its reset gate
/// multiplies the state before the weight does, where that of [`Gru`](super::Gru) does so after.
///
/// It takes `[batch, time, inputs]`. As a [`Layer`], it starts from zeros and returns its outputs.
/// It has no fused kernel, so prefer `Gru` unless you must match a model.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub struct GruV3 {
    /// `[3 × hidden, inputs]`, for the reset gate, the update gate and the new state in that order.
    pub weight_ih: Tensor,
    /// `[3 × hidden, hidden]`, in the same order.
    pub weight_hh: Tensor,
    /// `[3 × hidden]`, in the same order.
    pub bias: Tensor,
}

impl GruV3 {
    /// A layer with random weights.
    #[track_caller]
    pub fn new(inputs: usize, hidden: usize) -> Result<Self> {
        let width = hidden.saturating_mul(3);
        Ok(Self {
            weight_ih: init::default(&[width, inputs], hidden as f64)?,
            weight_hh: init::default(&[width, hidden], hidden as f64)?,
            bias: init::default(&[width], hidden as f64)?,
        })
    }

    /// Returns the outputs, of shape `[batch, time, hidden]`, and the final state. A state is
    /// `[batch, hidden]`, and zeros by default.
    #[track_caller]
    pub fn run(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let body = || {
            ensure!(x.rank() == 3, Invalid, "the input must be [batch, time, features]");
            ensure!(x.size(1)? > 0, Invalid, "the sequence is empty");
            let terms = ops::linear(x, &self.weight_ih, Some(&self.bias))?;
            let shape = [x.dim(0)?, self.weight_hh.dim(1)?];
            let mut state = match state {
                Some(state) => state.clone(),
                None => Tensor::zeros(shape, terms.dtype())?.to(x.device())?,
            };
            let fits = size::must_match(state.dims(), &shape);
            ensure!(fits, Invalid, "the state must have the shape {shape:?}");

            let [reset_weight, update_weight, new_weight] = self.weight_hh.chunk(0)?;
            let mut outputs = Vec::new();
            for terms in terms.unstack(1)? {
                let [reset, update, new] = terms.chunk(1)?;
                let reset = (reset + ops::linear(&state, &reset_weight, None))?.sigmoid()?;
                let update = (update + ops::linear(&state, &update_weight, None))?.sigmoid()?;
                let new = (new + ops::linear(&(reset * &state)?, &new_weight, None))?.tanh()?;
                state = (update * (state - &new) + new)?;
                outputs.push(state.clone());
            }
            Ok((ops::stack(outputs, 1)?, state))
        };
        scoped(self, || function("GruV3", &[x], body))
    }
}

impl Layer for GruV3 {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.run(x, None)?.0)
    }
}
