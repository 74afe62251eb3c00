//! Optimisers and learning-rate schedules.
//!
//! ```
//! use overdub::optim::Sgd;
//! use overdub::prelude::*;
//!
//! let mut w = Tensor::from_vec(vec![1.0f64], [])?;
//! let gradient = grad(&w, |w| w * w)?;
//! Sgd::new(0.25).step(&mut w, &gradient)?;
//! assert_eq!(w.item::<f64>()?, 0.5);
//! # Ok::<(), overdub::Error>(())
//! ```

pub mod rules;
mod schedule;

use std::collections::BTreeMap;

use overdub_core::adapt::{Leaf, Role};
use overdub_core::context::{attributed_to, caller, region};
use overdub_core::{Adapt, Error, ErrorKind, Result, Tensor};
use rules::Rule;
pub use schedule::OneCycle;

/// Stochastic gradient descent.
pub type Sgd = Optimizer<rules::Sgd>;
/// Adam (Kingma and Ba, 2015).
pub type Adam = Optimizer<rules::Adam>;

/// Applies a [`Rule`] to every parameter of a model.
///
/// What it remembers is keyed by field path, so it follows a model to another device or process.
#[derive(Clone, Debug)]
pub struct Optimizer<R> {
    rule: R,
    rate: f64,
    memories: BTreeMap<String, Memory>,
}

/// What is kept for one parameter.
#[derive(Clone, Debug)]
struct Memory {
    steps: u64,
    slots: Vec<Tensor>,
}

impl<R: Rule> Optimizer<R> {
    /// An optimiser with a rule of your own.
    pub fn with_rule(rule: R, rate: f64) -> Self {
        Self { rule, rate, memories: BTreeMap::new() }
    }

    /// Changes the learning rate, as a schedule does before each step.
    pub fn set_rate(&mut self, rate: f64) {
        self.rate = rate;
    }

    /// Moves each parameter of `model` against its gradient. After an error, nothing has changed.
    #[track_caller]
    pub fn step<M: Adapt>(&mut self, model: &mut M, gradients: &M) -> Result<()> {
        attributed_to(caller(), || {
            check_setting("learning rate", self.rate, 0.0..f64::INFINITY)?;
            let (mut gradients, mut memories) = (gradients.tensors()?, Vec::new());
            *model = model.adapt(|leaf| {
                if leaf.role() != Role::Parameter {
                    return Ok(leaf.tensor().clone());
                }
                let gradient = gradients.remove(leaf.path());
                let (weights, memory) = region(leaf.path(), || self.update(leaf, gradient))?;
                memories.push((leaf.path().to_owned(), memory));
                Ok(weights)
            })?;
            self.memories.extend(memories);
            Ok(())
        })
    }

    fn update(&self, leaf: Leaf<'_>, gradient: Option<Tensor>) -> Result<(Tensor, Memory)> {
        let weights = leaf.tensor();
        let invalid =
            |message: String| Error::new(ErrorKind::Invalid, message).in_op("step", &[weights]);
        let gradient =
            gradient.ok_or_else(|| invalid("the gradients lack this parameter".into()))?;
        let Memory { steps, slots } = match self.memories.get(leaf.path()) {
            Some(Memory { steps, slots }) => Memory {
                steps: *steps,
                slots: slots.to(weights.device())?.cast_floats(weights.dtype())?,
            },
            None => {
                Memory { steps: 0, slots: vec![weights.full_like(0)?; self.rule.slots().len()] }
            }
        };
        if let Some(other) = slots.iter().chain([&gradient]).find(|x| x.shape() != weights.shape())
        {
            return Err(invalid(format!(
                "its gradient or its state has the shape {:?}",
                other.shape()
            )));
        }
        let mut memory = Memory { steps: steps + 1, slots };
        let weights =
            self.rule.update(weights, &gradient, &mut memory.slots, self.rate, memory.steps)?;
        Ok((weights, memory))
    }

    /// Everything that it remembers, for a checkpoint: `PATH.step`, and `PATH.SLOT` for each slot.
    pub fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        let mut state = BTreeMap::new();
        for (path, Memory { steps, slots }) in &self.memories {
            state.insert(format!("{path}.step"), Tensor::from_vec(vec![*steps as i64], [])?);
            let names = self.rule.slots().iter().map(|name| format!("{path}.{name}"));
            state.extend(names.zip(slots.iter().cloned()));
        }
        Ok(state)
    }

    /// Goes on from the [`state`](Self::state) of an optimiser with the same rule.
    pub fn restore(&mut self, state: &BTreeMap<String, Tensor>) -> Result<()> {
        let foreign =
            || Error::new(ErrorKind::Format, "this is the state of another kind of optimiser");
        let mut memories = BTreeMap::new();
        for (name, steps) in state {
            let Some(path) = name.strip_suffix(".step") else { continue };
            let slot = |name| state.get(&format!("{path}.{name}")).cloned().ok_or_else(foreign);
            let slots = self.rule.slots().iter().map(slot).collect::<Result<_>>()?;
            let steps = steps.item::<i64>()?.try_into().map_err(|_| foreign())?;
            memories.insert(path.to_owned(), Memory { steps, slots });
        }
        if state.len() != memories.len() * (1 + self.rule.slots().len()) {
            return Err(foreign());
        }
        self.memories = memories;
        Ok(())
    }
}

fn check_setting(name: &str, value: f64, range: std::ops::Range<f64>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let message = format!("the {name} is {value}, but must be in {range:?}");
    Err(Error::new(ErrorKind::Invalid, message).in_op("step", &[]))
}
