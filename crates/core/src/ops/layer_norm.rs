//! The norms that take their statistics from each example alone: layer, RMS, group and instance norm.

use overdub_kernels::layer_norm::Scaling;

use crate::derivatives::pull_back;
use crate::error::ensure;
use crate::identity::{hash_with_floats, identified_by_value};
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, apply, exactly, function, run};
use crate::{Keep, Result, Tensor, size};

/// A composite op for layer or RMS norm along the last axis. It takes `x`, a weight and a bias.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerNorm {
    /// What is added to the mean square.
    pub epsilon: f64,
    /// Whether the mean is subtracted first. RMS norm doesn't.
    pub centered: bool,
}

hash_with_floats!(LayerNorm { epsilon; centered });

impl LayerNorm {
    pub(crate) fn scaling(self) -> Scaling {
        Scaling { epsilon: self.epsilon, centered: self.centered }
    }

    fn parts(self, [x, weight, bias]: [&Tensor; 3]) -> Result<Tensor> {
        let mut x = x.clone();
        if self.centered {
            // Subtracting the first element first keeps a mean far from zero from costing accuracy.
            x = (&x - x.stop_gradient()?.slice(-1, ..1))?;
            x = (&x - x.mean(Keep(-1)))?;
        }
        &x / (x.square()?.mean(Keep(-1))? + self.epsilon)?.sqrt() * weight + bias
    }

    /// Normalises over the last axes, which have the weight's shape.
    fn over(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let fits = (1..=x.rank()).contains(&weight.rank())
            && size::must_match(&x.dims()[x.rank() - weight.rank()..], weight.dims());
        ensure!(fits, Invalid, "the input's last axes must have the weight's shape");
        let bias = bias.cloned().map_or_else(|| weight.full_like(0), Ok)?;
        bias.expect("the bias", weight.dims(), weight)?;
        let rows = x.flatten(x.rank() - weight.rank())?;
        run(&self, &[&rows, &weight.flatten(0)?, &bias.flatten(0)?])?.reshape(x.dims())
    }
}

impl Op for LayerNorm {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.centered { "layer_norm" } else { "rms_norm" }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, weight, bias] = exactly(inputs)?;
        x.expect_float()?;
        let len = x.dim(-1)?;
        ensure!(len.hint() > 0, Invalid, "there is nothing to normalise over");
        ensure!(self.epsilon >= 0.0, Invalid, "epsilon is {}, but can't be negative", self.epsilon);
        weight.expect("the weight", [len], x)?;
        bias.expect("the bias", [len], x)?;
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.parts(exactly(inputs)?)?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([x, weight, _], op) = (forward.inputs()?, LayerNormGrad { norm: *self });
        let rule = move |dy: Vec<Tensor>| Ok(apply(&op, &[&x, &weight, &dy[0]])?.to_vec());
        (!forward.pushes_forward()).then(|| Derivative::dense(forward, rule)).transpose()
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        match batch.leading(self, ..1)? {
            None => batch.decomposed(self),
            results => Ok(results),
        }
    }
}

/// A composite op that computes the gradients at the three inputs of a [`LayerNorm`]. It takes `x`,
/// the weight, and the gradient at the output.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct LayerNormGrad {
    /// The forward op.
    pub norm: LayerNorm,
}

impl Op for LayerNormGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "layer_norm_grad"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, weight, dy] = exactly(inputs)?;
        dy.expect("the output's gradient", self.norm.infer(&[x, weight, weight])?[0].dims(), x)?;
        Ok([x, weight, weight].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x, weight, dy] = exactly(inputs)?;
        let at = [x.clone(), weight.clone(), weight.full_like(0)?];
        Ok(Some(pull_back(&at, dy, |at| self.norm.parts(at.each_ref()))?.into()))
    }

    /// The kernel sums the parameters' gradients over all rows, so each sample's are summed here.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.is_batched(1) {
            return Ok(None);
        }
        let (x, weight, dy) = (batch.batched(0)?, batch.inputs()[1], batch.batched(2)?);
        let [dx, _, _] = apply(self, &[&x, weight, &dy])?.array()?;
        let (x, dy, rows) = (x.promoted()?, dy.promoted()?, Vec::from_iter(1..x.rank() - 1));
        let ones = x.scalar(1)?.broadcast_to(weight.dims())?;
        let unit = run(&self.norm, &[&x, &ones, &ones.full_like(0)?])?;
        let total = |terms: &Tensor| terms.sum(&rows[..])?.cast(weight.dtype());
        Ok(Some([dx, total(&(&dy * unit)?)?, total(&dy)?].into()))
    }
}

/// Brings the last axes of `x`, which have the weight's shape, to mean 0 and variance 1. Then it
/// multiplies by `weight` and adds `bias`.
#[track_caller]
pub fn layer_norm(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    function("layer_norm", &[x, weight], || {
        LayerNorm { epsilon, centered: true }.over(x, weight, bias)
    })
}

/// Divides the last axes of `x`, which have the weight's shape, by their root mean square. Then it
/// multiplies by `weight`.
#[track_caller]
pub fn rms_norm(x: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    function("rms_norm", &[x, weight], || {
        LayerNorm { epsilon, centered: false }.over(x, weight, None)
    })
}

/// Normalises each of `groups` groups of channels, in each example of `[batch, channels, …]`. Then it
/// applies each channel's `[weight, bias]`, if there are any.
#[track_caller]
pub fn group_norm(
    x: &Tensor,
    groups: usize,
    affine: Option<[&Tensor; 2]>,
    epsilon: f64,
) -> Result<Tensor> {
    x.formula("group_norm", |wide| {
        let channels = x.size(1)?;
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            Invalid,
            "{groups} groups don't divide {channels} channels"
        );
        let len = size::product(&x.dims()[1..]) / groups;
        ensure!(len.hint() != 1, Invalid, "a group of one value has no variance");
        let ones = wide.scalar(1)?.broadcast_to([len])?;
        let rows = wide.reshape((x.dims()[0], groups, len))?;
        let unit = layer_norm(&rows, &ones, None, epsilon)?.reshape(x.dims())?;
        let Some(affine) = affine else { return Ok(unit) };
        let [weight, bias] = affine.map(|values| {
            values.expect("each parameter", [channels], x)?;
            values.promoted()?.per_channel(x.rank())
        });
        (unit * weight)? + bias
    })
}

/// [`group_norm`] with a group for each channel.
#[track_caller]
pub fn instance_norm(x: &Tensor, affine: Option<[&Tensor; 2]>, epsilon: f64) -> Result<Tensor> {
    function("instance_norm", &[x], || group_norm(x, x.size(1)?, affine, epsilon))
}
