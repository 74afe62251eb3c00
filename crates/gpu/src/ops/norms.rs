//! Batch norm and layer norm, with their gradients.

use overdub_core::op::*;
use overdub_core::{Result, Tensor};

use super::elementwise::{gate, relu};
use super::fold::Fold;
use super::{Job, wide};
use crate::{Value, kernel};

/// The norms' scalar formulas. Each takes a slice of values, one from each tensor that it is mapped
/// over.
struct Formula {
    /// The number of values that each statistic is taken over.
    count: f64,
    epsilon: f64,
    /// Whether a ReLU follows.
    relu: bool,
    /// Whether the mean is subtracted.
    is_centred: bool,
}

#[kernel(crate = "crate")]
impl Formula {
    /// Subtracts the mean, given `[x, first, distances]`. `first` is the first of the values that
    /// are normalised together, and `distances` is the sum of their differences from it. Shifting
    /// by `first` keeps the accuracy when the mean is far from zero.
    fn centered(&self, x: &[Value]) -> Value {
        if self.is_centred { x[0] - x[1] - x[2] / self.count } else { x[0] }
    }

    fn distance(x: &[Value], _: Value) -> [Value; 1] {
        [x[0] - x[1]]
    }

    fn square(&self, x: &[Value]) -> [Value; 1] {
        let centered = self.centered(x);
        [centered * centered]
    }

    /// Returns the mean and the variance, given `[first, distances, squares]` from `moments`.
    fn statistics(&self, x: &[Value]) -> [Value; 2] {
        [x[0] + x[1] / self.count, x[2] / self.count]
    }

    /// Returns `x` at zero mean and unit variance, and the factor that scaled it, given
    /// `[x, mean, variance]`.
    fn batch_unit(&self, x: &[Value]) -> (Value, Value) {
        let factor = 1 / (x[2] + self.epsilon).sqrt();
        ((x[0] - x[1]) * factor, factor)
    }

    /// Returns batch norm's output, given `[x, mean, variance, weight, bias]`.
    fn normalized(&self, x: &[Value]) -> Value {
        let y = self.batch_unit(x).0 * x[3] + x[4];
        if self.relu { relu(y) } else { y }
    }

    /// Returns the terms of the weight's and the bias's gradients, given
    /// `[x, mean, variance, weight, bias, dy]`.
    fn batch_terms(&self, x: &[Value]) -> [Value; 2] {
        let dy = if self.relu { gate(x[5], self.normalized(x)) } else { x[5] };
        [dy * self.batch_unit(x).0, dy]
    }

    /// Returns the input's gradient, given the values of `batch_terms` and then the sums of its two
    /// terms.
    fn batch_gradient(&self, x: &[Value]) -> Value {
        let (unit, factor) = self.batch_unit(x);
        (self.batch_terms(x)[1] - (unit * x[6] + x[7]) / self.count) * (x[3] * factor)
    }

    /// Like `batch_unit`, but given `[x, first, distances, squares]`.
    fn layer_unit(&self, x: &[Value]) -> (Value, Value) {
        let factor = 1 / (x[3] / self.count + self.epsilon).sqrt();
        (self.centered(x) * factor, factor)
    }

    /// Returns layer norm's output, given the values of `layer_unit` and then a weight and a bias.
    fn layer_output(&self, x: &[Value]) -> Value {
        self.layer_unit(x).0 * x[4] + x[5]
    }

    /// Returns the two terms of the gradients, given the values of `layer_unit` and then a weight
    /// and the output's gradient.
    fn layer_terms(&self, x: &[Value], is_weighted: bool) -> [Value; 2] {
        let dy = if is_weighted { x[5] * x[4] } else { x[5] };
        [dy * self.layer_unit(x).0, dy]
    }

    /// Returns the input's gradient, given the values of `layer_terms` and then the row's sums of
    /// the weighted terms.
    fn layer_gradient(&self, x: &[Value]) -> Value {
        let (unit, factor) = self.layer_unit(x);
        let fit = if self.is_centred { unit * x[6] + x[7] } else { unit * x[6] };
        (x[5] * x[4] - fit / self.count) * factor
    }
}

impl Formula {
    fn of_batch(op: Normalize, x: &Tensor) -> Self {
        let (epsilon, relu) = (op.epsilon, op.has_relu());
        Self { count: (x.len() / x.shape()[1]) as f64, epsilon, relu, is_centred: true }
    }

    fn of_layer(LayerNorm { epsilon, centered, .. }: LayerNorm, x: &Tensor) -> Self {
        Self { count: x.shape()[x.rank() - 1] as f64, epsilon, relu: false, is_centred: centered }
    }

    /// Returns three statistics along `axes`: the first value, the sum of the differences from it,
    /// and the sum of the centred squares.
    fn moments(&self, job: Job<'_>, x: &Tensor, axes: &[usize]) -> Result<[Tensor; 3]> {
        let first = axes.iter().try_fold(x.clone(), |x, &axis| x.slice(axis, ..1))?;
        let sums = Fold::sums(wide(x.dtype()));
        let [distances] = match self.is_centred {
            true => job.fold(&[x, &first], axes, &Self::distance, sums)?,
            false => [first.clone()],
        };
        let [squares] = job.fold(&[x, &first, &distances], axes, &|x, _| self.square(x), sums)?;
        Ok([first, distances, squares])
    }

    /// Each channel's mean and variance, before any rounding to 16 bits.
    fn batch_statistics(&self, job: Job<'_>, x: &Tensor) -> Result<[Tensor; 2]> {
        let moments = self.moments(job, x, &all_but_channels(x))?;
        let blank = || job.blank(moments[2].shape(), moments[2].dtype());
        let (mean, variance) = (blank()?, blank()?);
        job.map_into([&mean, &variance], &moments.each_ref(), |x| self.statistics(x))?;
        Ok([mean, variance])
    }

    /// Returns each channel's gradients of the weight and the bias, before any rounding to 16 bits.
    fn batch_sums(&self, job: Job<'_>, inputs: &[&Tensor]) -> Result<[Tensor; 2]> {
        let (axes, sums) = (all_but_channels(inputs[0]), Fold::sums(wide(inputs[0].dtype())));
        job.fold(inputs, &axes, &|x, _| self.batch_terms(x), sums)
    }
}

/// The most bindings that any of these kernels needs, including the buffer for failed checks.
const BINDINGS: usize = 10;

/// Whether these kernels can run the op. An empty input has no first value, so it is left to the
/// op's decomposition.
fn accepts(job: Job<'_>) -> bool {
    let x = job.inputs[0];
    let extra = job.target().pieces(x.storage().len().max(x.len()) * x.dtype().size()) - 1;
    !x.is_empty() && BINDINGS + 3 * extra <= job.target().max_bindings
}

/// The inputs, with each vector shaped to broadcast along the channels.
fn by_channel(job: Job<'_>) -> Result<Vec<Tensor>> {
    let shaped = |x: &Tensor| x.per_channel(job.inputs[0].rank());
    job.inputs.iter().map(|&x| if x.rank() == 1 { shaped(x) } else { Ok(x.clone()) }).collect()
}

fn all_but_channels(x: &Tensor) -> Vec<usize> {
    (0..x.rank()).filter(|&axis| axis != 1).collect()
}

pub(super) fn normalize(op: &Normalize, job: Job<'_>) -> Result<Tensor> {
    let formula = Formula::of_batch(*op, job.inputs[0]);
    job.map_result(&Vec::from_iter(&by_channel(job)?), |x| formula.normalized(x))
}

pub(super) fn batch_norm(op: &BatchNorm, job: Job<'_>) -> Result<Option<[Tensor; 3]>> {
    let (true, [x, weight, bias]) = (accepts(job), &by_channel(job)?[..]) else { return Ok(None) };
    let formula = Formula::of_batch(op.normalize, x);
    let [mean, variance] = formula.batch_statistics(job, x)?;
    let y = job.map_result(&[x, &mean, &variance, weight, bias], |x| formula.normalized(x))?;
    Ok(Some([y, job.rounded(mean, 1)?, job.rounded(variance, 2)?]))
}

pub(super) fn batch_norm_grad(op: &BatchNormGrad, job: Job<'_>) -> Result<Option<[Tensor; 3]>> {
    let (true, shaped) = (accepts(job), by_channel(job)?) else { return Ok(None) };
    let (formula, inputs) = (Formula::of_batch(op.normalize, &shaped[0]), Vec::from_iter(&shaped));
    let [dw, db] = formula.batch_sums(job, &inputs)?;
    let dx = job.map_result(&[&inputs[..], &[&dw, &db]].concat(), |x| formula.batch_gradient(x))?;
    Ok(Some([dx, job.rounded(dw, 1)?, job.rounded(db, 2)?]))
}

pub(super) fn batch_moments(_: &BatchMoments, job: Job<'_>) -> Result<Option<[Tensor; 2]>> {
    let (true, &[x]) = (accepts(job), job.inputs) else { return Ok(None) };
    let [mean, variance] = Formula::of_batch(Normalize::new(0.0), x).batch_statistics(job, x)?;
    Ok(Some([job.rounded(mean, 0)?, job.rounded(variance, 1)?]))
}

pub(super) fn batch_norm_parameter_grad(
    op: &BatchNormParameterGrad,
    job: Job<'_>,
) -> Result<Option<[Tensor; 2]>> {
    let (true, shaped) = (accepts(job), by_channel(job)?) else { return Ok(None) };
    let [dw, db] = Formula::of_batch(op.0, &shaped[0]).batch_sums(job, &Vec::from_iter(&shaped))?;
    Ok(Some([job.rounded(dw, 0)?, job.rounded(db, 1)?]))
}

pub(super) fn batch_norm_input_grad(
    op: &BatchNormInputGrad,
    job: Job<'_>,
) -> Result<Option<Tensor>> {
    let (true, shaped) = (accepts(job), by_channel(job)?) else { return Ok(None) };
    // This op's sums have already been divided by the count.
    let formula = Formula { count: 1.0, ..Formula::of_batch(op.0, &shaped[0]) };
    job.map_result(&Vec::from_iter(&shaped), |x| formula.batch_gradient(x)).map(Some)
}

pub(super) fn layer_norm(op: &LayerNorm, job: Job<'_>) -> Result<Option<Tensor>> {
    let (true, &[x, weight, bias]) = (accepts(job), job.inputs) else { return Ok(None) };
    let formula = Formula::of_layer(*op, x);
    let [first, distances, squares] = &formula.moments(job, x, &[x.rank() - 1])?;
    job.map_result(&[x, first, distances, squares, weight, bias], |x| formula.layer_output(x))
        .map(Some)
}

pub(super) fn layer_norm_grad(op: &LayerNormGrad, job: Job<'_>) -> Result<Option<[Tensor; 3]>> {
    let (true, &[x, weight, dy]) = (accepts(job), job.inputs) else { return Ok(None) };
    let (formula, last, sums) =
        (Formula::of_layer(op.norm, x), x.rank() - 1, Fold::sums(wide(x.dtype())));
    let [first, distances, squares] = &formula.moments(job, x, &[last])?;
    let inputs = [x, first, distances, squares, weight, dy];
    let [dw, db] =
        job.fold(&inputs, &Vec::from_iter(0..last), &|x, _| formula.layer_terms(x, false), sums)?;
    let rows = job.fold(&inputs, &[last], &|x, _| formula.layer_terms(x, true), sums)?;
    let dx =
        job.map_result(&[&inputs[..], &rows.each_ref()].concat(), |x| formula.layer_gradient(x))?;
    Ok(Some([dx, job.rounded(dw, 1)?, job.rounded(db, 2)?]))
}
