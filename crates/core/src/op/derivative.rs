//! How an op states its derivative: as closures that keep only what they need.

use std::fmt;

use smallvec::SmallVec;

use super::{Op, Outputs, apply};
use crate::context::Call;
use crate::error::ensure;
use crate::ops::mask_nan;
use crate::{Error, ErrorKind, Result, Size, Tensor, size};

/// The call that a derivative rule is asked about.
#[derive(Debug)]
pub struct Forward<'a> {
    pub(crate) op: &'a dyn Op,
    pub(crate) inputs: &'a [&'a Tensor],
    /// The intercepted call. It is `None` when the op is being recomputed.
    pub(crate) call: Option<Call<'a>>,
    pub(crate) wanted: &'a [bool],
    pub(crate) pushes_forward: bool,
    pub(crate) outputs: Option<Outputs>,
}

impl<'a> Forward<'a> {
    pub(crate) fn new(call: Call<'a>, wanted: &'a [bool], pushes_forward: bool) -> Self {
        let (op, inputs) = (call.op(), call.inputs());
        Self { op, inputs, call: Some(call), wanted, pushes_forward, outputs: None }
    }

    /// The inputs, or an error if there aren't `N`.
    pub fn inputs<const N: usize>(&self) -> Result<[Tensor; N]> {
        Ok(super::exactly(self.inputs)?.map(Tensor::clone))
    }

    /// The inputs, however many there are.
    pub fn all_inputs(&self) -> Vec<Tensor> {
        self.inputs.iter().copied().cloned().collect()
    }

    /// Whether this input is being differentiated. A joint rule may leave the others out.
    pub fn wants(&self, index: usize) -> bool {
        self.wanted.get(index) == Some(&true)
    }

    /// Whether the rule is wanted by [`jvp`](crate::jvp). A rule that only saves memory or time in
    /// the backward pass can then return `None`, so that the op's parts are used.
    pub fn pushes_forward(&self) -> bool {
        self.pushes_forward
    }

    /// Returns one of the results. The op runs only once, the first time that any result is asked
    /// for.
    pub fn output(&mut self, index: usize) -> Result<Tensor> {
        let outputs = self.finish()?;
        let output = self.outputs.insert(outputs).get(index).cloned();
        output.ok_or_else(|| Error::new(ErrorKind::Invalid, format!("there is no result {index}")))
    }

    /// Supplies the results, for a rule that has computed them in a way of its own.
    pub fn provide(&mut self, outputs: Outputs) {
        self.outputs = Some(outputs);
    }

    /// Returns the results, running the op first if it hasn't run yet.
    pub(crate) fn finish(&mut self) -> Result<Outputs> {
        match (self.outputs.take(), self.call) {
            (Some(outputs), _) => Ok(outputs),
            (None, Some(call)) => call.proceed(),
            (None, None) => apply(self.op, self.inputs),
        }
    }
}

/// A gradient or a tangent for each input or each result, where `None` is zero.
pub(crate) type Changes = Vec<Option<Tensor>>;
type InputRule = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
type JointRule = Box<dyn Fn(&[Option<Tensor>]) -> Result<Changes> + Send + Sync>;

/// The linear map between small changes at an op's inputs and at its results.
///
/// State it backwards, forwards or both: the one that is missing is found by transposing the other.
/// Whatever the closures capture stays in memory until the backward pass has used them, and nothing
/// else of the forward pass does.
#[must_use]
#[derive(Default)]
pub struct Derivative {
    inputs: SmallVec<[Input; 2]>,
    joint: Option<JointRule>,
    pub(crate) forwards: Option<Forwards>,
    /// See [`masking_nothing`](Self::masking_nothing).
    pub(crate) masks_nothing: bool,
}

impl fmt::Debug for Derivative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Derivative").finish_non_exhaustive()
    }
}

/// The backward rule for one input.
pub(crate) struct Input {
    pub(crate) index: usize,
    form: Form,
    rule: InputRule,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    General,
    /// The rule is element-wise, and multiplies a gradient or tangent by a slope that may not be
    /// finite.
    Scaling,
    /// The rule is element-wise, and only passes a gradient or tangent on, negates it or drops it.
    Routing,
}

impl Input {
    /// Applies the rule to a gradient or tangent. If `is_masked` is set, zeros in `change` stay
    /// zeros even where the slope is infinite or NaN.
    pub(crate) fn apply(&self, change: &Tensor, is_masked: bool) -> Result<Tensor> {
        let result = (self.rule)(change)?;
        let is_product = self.form == Form::Scaling && result.rank() >= change.rank();
        if is_masked && is_product { mask_nan(&result, change) } else { Ok(result) }
    }
}

/// How tangents pass through an op.
pub(crate) enum Forwards {
    Linear,
    Bilinear,
    Rule(JointRule),
}

impl Derivative {
    /// Returns a derivative with no rules, which is right for an op whose results don't change with
    /// its inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the backward rule for one input. The rule maps the gradient at the first result to that
    /// input's gradient. It is dropped at once if that gradient isn't wanted.
    pub fn input(
        mut self,
        index: usize,
        rule: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.inputs.push(Input { index, form: Form::General, rule: Box::new(rule) });
        self
    }

    /// Adds the rule for one input of an element-wise op. The rule multiplies a gradient or tangent
    /// by the slope, so it serves both reverse and forward mode. Broadcasting is handled
    /// automatically. An element that contributes nothing gets zero, even if its slope is infinite
    /// or NaN.
    pub fn elementwise(
        mut self,
        index: usize,
        rule: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.inputs.push(Input { index, form: Form::Scaling, rule: Box::new(rule) });
        self
    }

    /// Like [`elementwise`](Self::elementwise), but for a rule that doesn't multiply by a slope,
    /// and so can't create a NaN.
    pub(crate) fn routing(
        mut self,
        index: usize,
        rule: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.inputs.push(Input { index, form: Form::Routing, rule: Box::new(rule) });
        self
    }

    /// Makes a derivative from one backward rule, which maps the gradients at all results to those
    /// at all inputs. `None` stands for zero.
    pub fn joint(
        rule: impl Fn(&[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Self {
        Self { joint: Some(Box::new(rule)), ..Self::new() }
    }

    /// Like [`joint`](Self::joint), but the rule gets zeros where a result has no gradient.
    pub fn dense<G: Into<Option<Tensor>>>(
        forward: &Forward<'_>,
        rule: impl Fn(Vec<Tensor>) -> Result<Vec<G>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let specs = forward.op.infer(forward.inputs)?;
        Ok(Self::joint(move |at_outputs| {
            let all = specs
                .iter()
                .zip(at_outputs)
                .map(|(spec, dy)| spec.or_zeros(dy))
                .collect::<Result<_>>()?;
            Ok(rule(all)?.into_iter().map(Into::into).collect())
        }))
    }

    /// Adds the forward rule, from the tangents at all inputs to those at all results. `None` is zero.
    pub fn pushforward(
        self,
        rule: impl Fn(&[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Self {
        Self { forwards: Some(Forwards::Rule(Box::new(rule))), ..self }
    }

    /// Declares that the op never masks an element out, unlike `select`, a slice or a product with
    /// a mask.
    ///
    /// After an op that may mask, a zero in a gradient or tangent stands for an element that
    /// contributes nothing, so it stays zero even if the slope isn't finite. Anywhere else a zero
    /// is an accident, such as an underflow, and the NaN must show.
    pub(crate) fn masking_nothing(self) -> Self {
        Self { masks_nothing: true, ..self }
    }

    /// Says that the op is linear in its float inputs together, so that tangents pass through it.
    pub(crate) fn linear(self) -> Self {
        Self { forwards: Some(Forwards::Linear), ..self }
    }

    /// Says that the op is linear in each input while the others stay as they are.
    pub(crate) fn bilinear(self) -> Self {
        Self { forwards: Some(Forwards::Bilinear), ..self }
    }

    pub(crate) fn has_backward_rule(&self) -> bool {
        self.joint.is_some() || !self.inputs.is_empty()
    }

    /// Drops the backward rules of inputs that aren't wanted.
    pub(crate) fn keep(&mut self, wanted: &[bool]) {
        self.inputs.retain(|input| wanted.get(input.index) == Some(&true));
    }

    /// Returns each input's rule, if all the rules are element-wise.
    pub(crate) fn slopes(&self) -> Option<impl Iterator<Item = &Input>> {
        let all =
            self.joint.is_none() && self.inputs.iter().all(|input| input.form != Form::General);
        all.then(|| self.inputs.iter())
    }

    /// Runs the backward rules, and returns the gradient of each input that has a shape in `shapes`.
    pub(crate) fn gradients(
        &self,
        at_outputs: &[Option<Tensor>],
        is_masked: bool,
        shapes: &[Option<&[Size]>],
    ) -> Result<Changes> {
        let mut gradients: Changes = vec![None; shapes.len()];
        let shape = |index: usize| *shapes.get(index)?;
        self.pull_back(at_outputs, is_masked, shape, |index, gradient| {
            let earlier = gradients[index].take();
            gradients[index] = Some(earlier.map_or(Ok(gradient.clone()), |sum| sum + gradient)?);
            Ok(())
        })?;
        Ok(gradients)
    }

    /// Runs the backward rules, and calls `add` with the index and gradient of each input for which
    /// `shape` returns a shape.
    pub(crate) fn pull_back<'s>(
        &self,
        at_outputs: &[Option<Tensor>],
        is_masked: bool,
        shape: impl Fn(usize) -> Option<&'s [Size]>,
        mut add: impl FnMut(usize, Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut add = |index: usize, gradient: Tensor, is_elementwise: bool| {
            let Some(shape) = shape(index) else { return Ok(()) };
            let is_broadcast = is_elementwise && gradient.rank() >= shape.len();
            let gradient = if is_broadcast { gradient.sum_to(shape)? } else { gradient };
            let found = gradient.dims();
            ensure!(
                size::must_match(found, shape),
                Invalid,
                "a rule gave a gradient of {found:?} for input {index}, of {shape:?}"
            );
            add(index, gradient)
        };
        if let Some(rule) = &self.joint {
            for (index, gradient) in rule(at_outputs)?.into_iter().enumerate() {
                gradient.map_or(Ok(()), |gradient| add(index, gradient, false))?;
            }
        } else {
            let message = "a result other than the first changes, which needs `Derivative::joint`";
            ensure!(at_outputs[1..].iter().all(Option::is_none), Unsupported, "{message}");
        }
        let Some(first) = &at_outputs[0] else { return Ok(()) };
        self.inputs.iter().try_for_each(|input| {
            add(input.index, input.apply(first, is_masked)?, input.form != Form::General)
        })
    }
}
