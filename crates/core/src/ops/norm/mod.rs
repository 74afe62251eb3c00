//! Batch normalisation of `[batch, channels, …]`, with an optional ReLU.

mod passes;

pub use passes::{BatchMoments, BatchNormInputGrad, BatchNormParameterGrad};

use crate::error::ensure;
use crate::identity::{hash_with_floats, identified_by_value};
use crate::op::{
    Batch, Binary, Derivative, Epilogue, Forward, Op, Outputs, Spec, apply, exactly, run,
};
use crate::size::{self, Size};
use crate::{DType, Result, Tensor};

/// A composite op that computes `(x - mean) / √(variance + epsilon) × weight + bias` for each
/// channel. It takes those five tensors in that order. This is batch norm in evaluation mode.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Normalize {
    /// What is added to the variance.
    pub epsilon: f64,
    /// The activation that is applied in the same pass over memory. It can only be a ReLU.
    pub epilogue: Epilogue,
}

hash_with_floats!(Normalize { epsilon; epilogue });

impl Normalize {
    /// Makes the op with this `epsilon` and no epilogue.
    pub fn new(epsilon: f64) -> Self {
        Self { epsilon, epilogue: Epilogue::NONE }
    }

    /// Whether its epilogue is a ReLU.
    pub fn has_relu(&self) -> bool {
        self.epilogue == Epilogue::RELU
    }

    /// Checks `x`, and tensors of its type that have one value for each of its channels.
    fn check(self, x: &Tensor, per_channel: &[&Tensor]) -> Result<()> {
        self.check_like(x, per_channel, x)
    }

    /// Like [`check`](Self::check), but those tensors may all be `f32` if `x` has 16 bits.
    fn check_mixed(self, x: &Tensor, per_channel: &[&Tensor]) -> Result<()> {
        let is_mixed = x.dtype().is_half() && per_channel[0].dtype() == DType::F32;
        self.check_like(x, per_channel, if is_mixed { per_channel[0] } else { x })
    }

    fn check_like(self, x: &Tensor, per_channel: &[&Tensor], like: &Tensor) -> Result<()> {
        let channels = channels(x)?;
        ensure!(self.epsilon >= 0.0, Invalid, "epsilon is {}, but can't be negative", self.epsilon);
        ensure!(
            self.has_relu() || self.epilogue == Epilogue::NONE,
            Unsupported,
            "its epilogue can only be a ReLU"
        );
        per_channel.iter().try_for_each(|values| values.expect("each parameter", [channels], like))
    }

    /// `x` at zero mean and unit variance, and the deviation that it was divided by.
    fn standardize(self, x: &Tensor, mean: &Tensor, variance: &Tensor) -> Result<[Tensor; 2]> {
        let deviation = (variance + self.epsilon)?.sqrt()?.per_channel(x.rank())?;
        Ok([((x - mean.per_channel(x.rank())) / &deviation)?, deviation])
    }
}

impl Op for Normalize {
    identified_by_value!();

    fn name(&self) -> &str {
        "normalize"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, per_channel @ ..] = exactly::<5>(inputs)?;
        self.check(x, &per_channel)?;
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x, mean, variance, weight, bias] = exactly(inputs)?;
        let [unit, _] = self.standardize(x, mean, variance)?;
        let y = ((unit * weight.per_channel(x.rank()))? + bias.per_channel(x.rank()))?;
        Ok(Some(self.epilogue.apply(y, inputs)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        match batch.merged(self, ..1)? {
            None => as_more_channels(self, batch, &[1]),
            results => Ok(results),
        }
    }
}

/// A composite op that applies [`Normalize`] with the batch's own statistics. It takes `x`, a
/// weight and a bias, and returns the output, the mean and the biased variance. The statistics of
/// an empty batch are NaN. If `x` has 16 bits, the other tensors may all be `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct BatchNorm {
    /// How the statistics are applied.
    pub normalize: Normalize,
}

impl BatchNorm {
    /// Applies the statistics with `normalize`.
    pub fn new(normalize: Normalize) -> Self {
        Self { normalize }
    }
}

impl Op for BatchNorm {
    identified_by_value!();

    fn name(&self) -> &str {
        "batch_norm"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, weight, bias] = exactly(inputs)?;
        self.normalize.check_mixed(x, &[weight, bias])?;
        let advice = "use a larger batch, or call it outside `training`";
        ensure!(pixels(x).hint() != 1, Invalid, "one value a channel has no variance; {advice}");
        Ok([x, weight, bias].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x, weight, bias] = exactly(inputs)?;
        let [mean, variance] = moments(x)?;
        let y = run(&self.normalize, &[x, &mean, &variance, weight, bias])?;
        Ok(Some([y, mean, variance].into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [x, weight, bias] = forward.inputs()?;
        if x.is_empty() {
            return Ok(Some(Derivative::new()));
        }
        let (mean, variance) = (forward.output(1)?, forward.output(2)?);
        let op = BatchNormGrad::new(self.normalize);
        Ok(Some(Derivative::joint(move |at_outputs| {
            let dy = at_outputs[0].clone().map_or_else(|| x.full_like(0), Ok)?;
            let [mut dx, dw, db] =
                apply(&op, &[&x, &mean, &variance, &weight, &bias, &dy])?.array()?;
            // The statistics only have gradients of their own in a higher derivative.
            let share = |gradient: &Tensor| (gradient / pixels(&x))?.per_channel(x.rank());
            if let Some(at_mean) = &at_outputs[1] {
                dx = (dx + share(at_mean)?.cast(x.dtype()))?;
            }
            if let Some(at_variance) = &at_outputs[2] {
                let centred = x.cast(mean.dtype())? - mean.per_channel(x.rank());
                dx = (dx + (centred? * (share(at_variance)? * 2))?.cast(x.dtype()))?;
            }
            Ok(vec![Some(dx), Some(dw), Some(db)])
        })))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        as_more_channels(self, batch, &[1, 0, 0])
    }
}

/// A composite op that computes the gradients at the three inputs of a [`BatchNorm`]. It takes the
/// five inputs of its [`Normalize`], and the gradient at its output.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct BatchNormGrad {
    /// How the statistics were applied.
    pub normalize: Normalize,
}

impl BatchNormGrad {
    /// Makes the gradient op for a batch norm that applied its statistics with `normalize`.
    pub fn new(normalize: Normalize) -> Self {
        Self { normalize }
    }
}

impl Op for BatchNormGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "batch_norm_grad"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, mean, variance, weight, bias, dy] = exactly(inputs)?;
        self.normalize.check_mixed(x, &[mean, variance, weight, bias])?;
        dy.expect("the output's gradient", x.dims(), x)?;
        Ok([x, weight, bias].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let backward = Backward::new(self.normalize, exactly(inputs)?)?;
        let [dw, db] = backward.at_parameters()?;
        let count = pixels(inputs[0]);
        let dx = backward.at_input([&(&dw / count)?, &(&db / count)?])?;
        Ok(Some([dx, dw, db].into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        as_more_channels(self, batch, &[1, 0, 0])
    }
}

/// What the parts of batch norm's gradient share.
struct Backward {
    /// The gradient before any ReLU.
    dy: Tensor,
    /// The input at zero mean and unit variance.
    unit: Tensor,
    /// The derivative of the output with respect to the input, if the statistics were constants.
    gain: Tensor,
}

impl Backward {
    /// Computes the shared values from the inputs of a [`BatchNormGrad`].
    fn new(normalize: Normalize, inputs: [&Tensor; 6]) -> Result<Self> {
        let [x, mean, variance, weight, _, dy] = inputs;
        let dy = match normalize.has_relu() {
            true => run(&Binary::Gate, &[dy, &run(&normalize, &inputs[..5])?])?,
            false => dy.clone(),
        };
        let [unit, deviation] = normalize.standardize(x, mean, variance)?;
        Ok(Self { dy, unit, gain: (weight.per_channel(x.rank()) / deviation)? })
    }

    fn at_parameters(&self) -> Result<[Tensor; 2]> {
        Ok([(&self.dy * &self.unit)?.channel_sums()?, self.dy.channel_sums()?])
    }

    /// Returns the gradient at the input. `averages` holds the batch's gradients at the weight and
    /// the bias, each divided by the number of values in a channel.
    fn at_input(&self, averages: [&Tensor; 2]) -> Result<Tensor> {
        let [slope, level] = averages.map(|values| values.per_channel(self.dy.rank()));
        (&self.dy - ((&self.unit * slope)? + level)?)? * &self.gain
    }
}

/// The batching rule of an op on images and on vectors with a value for each channel. Channels never
/// mix, so each sample keeps its own statistics. `result_axes` has each result's axis of channels.
fn as_more_channels(
    op: &dyn Op,
    batch: &Batch<'_>,
    result_axes: &[usize],
) -> Result<Option<Outputs>> {
    if batch.size().is(0) {
        return batch.looped(op);
    }
    let axis = |index: usize| Some(usize::from(batch.sample_dims(index).len() > 1));
    batch.merged_along(op, &Vec::from_iter((0..batch.inputs().len()).map(axis)), result_axes)
}

/// Each channel's mean and biased variance.
fn moments(x: &Tensor) -> Result<[Tensor; 2]> {
    let mean = (x.channel_sums()? / pixels(x))?;
    let centred = (x - mean.per_channel(x.rank()))?;
    Ok([mean, ((&centred * &centred)?.channel_sums()? / pixels(x))?])
}

/// Checks that `x` is a batch of floats with channels, and returns the number of channels.
fn channels(x: &Tensor) -> Result<Size> {
    x.expect_float()?;
    let channels = x.dims().get(1).copied().unwrap_or_default();
    let shape = "[batch, channels, …]";
    ensure!(channels.hint() > 0, Invalid, "the input must be {shape}, with at least one channel");
    Ok(channels)
}

/// Returns the number of values in each channel, over the whole batch.
fn pixels(x: &Tensor) -> Size {
    x.dims()[0] * size::product(&x.dims()[2..])
}

impl Tensor {
    /// Reshapes this vector to `[1, channels, 1, …]`, to broadcast against images of the given
    /// rank.
    #[doc(hidden)]
    pub fn per_channel(&self, rank: usize) -> Result<Self> {
        self.reshape(size::resized(&vec![1.into(); rank], 1, self.count()))
    }

    /// The sum over every axis but the channels.
    pub(crate) fn channel_sums(&self) -> Result<Self> {
        self.sum((0..self.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>())
    }
}
