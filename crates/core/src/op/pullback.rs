//! How an op states its derivative: as closures that keep only what they need.

use smallvec::SmallVec;

use super::Outputs;
use crate::context::Call;
use crate::{Error, ErrorKind, Result, Tensor};

/// The call that a derivative rule is asked about.
pub struct Forward<'a> {
    pub(crate) call: Call<'a>,
    pub(crate) outputs: Option<Outputs>,
}

impl Forward<'_> {
    /// The inputs, or an error if there aren't `N`.
    pub fn inputs<const N: usize>(&self) -> Result<[Tensor; N]> {
        Ok(super::exactly(self.call.inputs())?.map(Tensor::clone))
    }

    /// One of the results. The op runs once, when the first is asked for.
    pub fn output(&mut self, index: usize) -> Result<Tensor> {
        if self.outputs.is_none() {
            self.outputs = Some(self.call.proceed()?);
        }
        let output = self.outputs.as_ref().and_then(|outputs| outputs.get(index)).cloned();
        output.ok_or_else(|| Error::new(ErrorKind::Invalid, format!("there is no result {index}")))
    }
}

type InputRule = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
type JointRule = Box<dyn Fn(&[Option<Tensor>]) -> Result<Gradients> + Send + Sync>;
/// A gradient for each input, where `None` is zero.
type Gradients = Vec<Option<Tensor>>;

/// The map from the gradients at an op's results to those at its inputs.
///
/// Whatever its closures capture stays in memory until the backward pass has used them, and nothing
/// else of the forward pass does.
#[must_use]
#[derive(Default)]
pub struct Pullback {
    inputs: SmallVec<[(usize, InputRule); 2]>,
    joint: Option<JointRule>,
}

impl Pullback {
    /// A pullback that passes no gradient to any input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the rule for one input, from the gradient at the first result. It is dropped at once if
    /// that input's gradient isn't wanted.
    pub fn input(
        mut self,
        index: usize,
        rule: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.inputs.push((index, Box::new(rule)));
        self
    }

    /// One rule from the gradients at all results to those at all inputs. `None` stands for zero.
    pub fn joint(
        rule: impl Fn(&[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Self {
        Self { inputs: SmallVec::new(), joint: Some(Box::new(rule)) }
    }

    /// Drops the rules of inputs that aren't wanted, and tells whether any rule is left.
    pub(crate) fn keep(&mut self, wanted: impl Fn(usize) -> bool) -> bool {
        self.inputs.retain(|(index, _)| wanted(*index));
        self.joint.is_some() || !self.inputs.is_empty()
    }

    /// Calls `add` with each input's position and gradient.
    pub(crate) fn run(
        &self,
        at_outputs: &[Option<Tensor>],
        mut add: impl FnMut(usize, Tensor) -> Result<()>,
    ) -> Result<()> {
        if let Some(rule) = &self.joint {
            for (index, gradient) in rule(at_outputs)?.into_iter().enumerate() {
                gradient.map_or(Ok(()), |gradient| add(index, gradient))?;
            }
        } else if at_outputs[1..].iter().any(Option::is_some) {
            let message =
                "a result other than the first has a gradient, which needs `Pullback::joint`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let Some(first) = &at_outputs[0] else { return Ok(()) };
        self.inputs.iter().try_for_each(|(index, rule)| add(*index, rule(first)?))
    }
}
