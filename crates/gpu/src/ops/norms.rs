//! Batch norm and layer norm, with their gradients.

use overdub_core::op::*;
use overdub_core::{DType, Result};

use super::builder::Builder;
use super::circuit::{Circuit, Wire};
use super::elementwise::{gate, relu};
use super::fold::Fold;
use super::wide;
use crate::kernel;

/// An input that has been brought to zero mean and unit variance, in a type of at least 32 bits.
#[derive(Clone, Copy)]
struct Standardized {
    unit: Wire,
    /// What its distance from the mean was multiplied by.
    factor: Wire,
    dtype: DType,
}

#[kernel(crate = "crate")]
impl Standardized {
    /// `mean` is any number of wires, which add up to the mean.
    fn new(circuit: &mut Circuit, x: Wire, mean: &[Wire], variance: Wire, epsilon: f64) -> Self {
        let dtype = wide(circuit.dtype(x));
        let factor = circuit.computed(dtype, &[variance], move |x| 1 / (x[0] + epsilon).sqrt());
        let unit = circuit.computed(dtype, &[&[factor, x], mean].concat(), |x| {
            x[2..].iter().fold(x[1], |rest, part| rest - part) * x[0]
        });
        Self { unit, factor, dtype }
    }

    fn scaled(
        self,
        circuit: &mut Circuit,
        [weight, bias]: [Wire; 2],
        has_relu: bool,
        dtype: DType,
    ) -> Wire {
        circuit.computed(dtype, &[self.unit, weight, bias], move |x| {
            let y = x[0] * x[1] + x[2];
            if has_relu { relu(y) } else { y }
        })
    }

    fn product(self, circuit: &mut Circuit, factors: [Wire; 2]) -> Wire {
        circuit.computed(self.dtype, &factors, |x| x[0] * x[1])
    }

    /// Returns the terms of the weight's and the bias's gradients, given the gradient at the output.
    fn terms(self, circuit: &mut Circuit, dy: Wire) -> [Wire; 2] {
        [self.product(circuit, [dy, self.unit]), dy]
    }

    /// Returns the input's gradient. `sums` holds the sum of each of `dy`'s terms over the `count`
    /// elements that are normalised together. Without centring, the second is left out.
    fn at_input(
        self,
        circuit: &mut Circuit,
        [dy, gain]: [Wire; 2],
        sums: &[Wire],
        count: usize,
        dtype: DType,
    ) -> Wire {
        circuit.computed(dtype, &[&[dy, gain, self.unit], sums].concat(), move |x| {
            let fit = x[4..].iter().fold(x[2] * x[3], |fit, level| fit + level);
            (x[0] - fit * (1.0 / count)) * x[1]
        })
    }
}

/// Returns the fold for the mean and the variance. The mean comes in two parts, an element and the
/// distance from it, so that subtracting one far from zero loses no digits.
#[kernel(crate = "crate")]
fn split_moments(dtype: DType) -> Fold {
    Fold::moments(dtype).giving([dtype; 3], |state| [state[1], state[2], state[3] / state[0]])
}

#[kernel(crate = "crate")]
fn mean_and_variance(dtype: DType) -> Fold {
    Fold::moments(dtype).giving([dtype; 2], |state| [state[1] + state[2], state[3] / state[0]])
}

#[kernel(crate = "crate")]
fn mean_square(dtype: DType, count: usize) -> Fold {
    Fold::sums::<1>(dtype).of(|x| [x[0] * x[0]]).giving([dtype], move |sum| [sum[0] / count])
}

impl Builder<'_> {
    fn all_but_channels(&self) -> Vec<usize> {
        (0..self.shape.len()).filter(|&axis| axis != 1).collect()
    }

    /// Shapes vectors to broadcast along the channels.
    fn by_channel<const N: usize>(&mut self, vectors: &[Wire]) -> Result<[Wire; N]> {
        let shaped = |&vector: &Wire| {
            let shaped = self.tensor(vector).per_channel(self.shape.len())?;
            Ok(self.circuit.stored(&shaped))
        };
        vectors.iter().map(shaped).collect::<Result<Outputs<_>>>()?.array()
    }

    /// Returns each channel's mean and variance, before any rounding to 16 bits.
    fn batch_statistics(&mut self, x: Wire) -> Result<Vec<Wire>> {
        self.fold(&[x], &self.all_but_channels(), &mean_and_variance(wide(self.circuit.dtype(x))))
    }

    fn results(&mut self, folded: &[Wire], specs: &[Spec]) -> Result<Vec<Wire>> {
        folded.iter().zip(specs).map(|(&wire, spec)| self.result(wire, spec)).collect()
    }
}

pub(super) fn normalize(
    op: &Normalize,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let [mean, variance, weight, bias] = builder.by_channel(&x[1..])?;
    let standardized = Standardized::new(&mut builder.circuit, x[0], &[mean], variance, op.epsilon);
    Ok(vec![standardized.scaled(
        &mut builder.circuit,
        [weight, bias],
        op.has_relu(),
        specs[0].dtype(),
    )])
}

pub(super) fn batch_moments(
    _: &BatchMoments,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let statistics = builder.batch_statistics(x[0])?;
    builder.results(&statistics, specs)
}

pub(super) fn batch_norm(
    op: &BatchNorm,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let statistics = builder.batch_statistics(x[0])?;
    let y = normalize(&op.normalize, builder, &[&x[..1], &statistics, &x[1..]].concat(), specs)?;
    Ok([y, builder.results(&statistics, &specs[1..])?].concat())
}

/// What the parts of batch norm's gradient share.
struct Backward {
    standardized: Standardized,
    /// The gradient before any ReLU.
    dy: Wire,
    weight: Wire,
}

impl Backward {
    /// `x` starts with the inputs of a [`BatchNormGrad`].
    fn new(op: Normalize, builder: &mut Builder<'_>, x: &[Wire]) -> Result<Self> {
        let [mean, variance, weight, bias] = builder.by_channel(&x[1..5])?;
        let (circuit, mut dy) = (&mut builder.circuit, x[5]);
        let standardized = Standardized::new(circuit, x[0], &[mean], variance, op.epsilon);
        if op.has_relu() {
            let y = standardized.scaled(circuit, [weight, bias], false, standardized.dtype);
            dy = circuit.computed(standardized.dtype, &[dy, y], |x| gate(x[0], x[1]));
        }
        Ok(Self { standardized, dy, weight })
    }

    /// Returns each channel's gradients of the weight and the bias, before any rounding to 16 bits.
    fn sums(&self, builder: &mut Builder<'_>) -> Result<Vec<Wire>> {
        let terms = self.standardized.terms(&mut builder.circuit, self.dy);
        builder.fold(&terms, &builder.all_but_channels(), &Fold::sums::<2>(self.standardized.dtype))
    }

    fn at_input(&self, circuit: &mut Circuit, sums: &[Wire], count: usize, spec: &Spec) -> Wire {
        let gain = self.standardized.product(circuit, [self.weight, self.standardized.factor]);
        self.standardized.at_input(circuit, [self.dy, gain], sums, count, spec.dtype())
    }
}

pub(super) fn batch_norm_grad(
    op: &BatchNormGrad,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let backward = Backward::new(op.normalize, builder, x)?;
    let (sums, count) =
        (backward.sums(builder)?, builder.shape.iter().product::<usize>() / builder.shape[1]);
    let dx = backward.at_input(&mut builder.circuit, &sums, count, &specs[0]);
    Ok([vec![dx], builder.results(&sums, &specs[1..])?].concat())
}

pub(super) fn batch_norm_parameter_grad(
    op: &BatchNormParameterGrad,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let sums = Backward::new(op.0, builder, x)?.sums(builder)?;
    builder.results(&sums, specs)
}

pub(super) fn batch_norm_input_grad(
    op: &BatchNormInputGrad,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    // This op's sums have already been divided by the count.
    let (backward, means) = (Backward::new(op.0, builder, x)?, builder.by_channel::<2>(&x[6..])?);
    Ok(vec![backward.at_input(&mut builder.circuit, &means, 1, &specs[0])])
}

fn standardized_rows(op: LayerNorm, builder: &mut Builder<'_>, x: Wire) -> Result<Standardized> {
    let (dtype, last) = (wide(builder.circuit.dtype(x)), builder.shape.len() - 1);
    let fold =
        if op.centered { split_moments(dtype) } else { mean_square(dtype, builder.shape[last]) };
    let statistics = builder.fold_along(&[x], last, &fold)?;
    let (&variance, mean) = statistics.split_last().expect("each fold has results");
    Ok(Standardized::new(&mut builder.circuit, x, mean, variance, op.epsilon))
}

pub(super) fn layer_norm(
    op: &LayerNorm,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let standardized = standardized_rows(*op, builder, x[0])?;
    Ok(vec![standardized.scaled(&mut builder.circuit, [x[1], x[2]], false, specs[0].dtype())])
}

pub(super) fn layer_norm_grad(
    op: &LayerNormGrad,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let (standardized, weight, dy) = (standardized_rows(op.norm, builder, x[0])?, x[1], x[2]);
    let (last, at_unit) =
        (builder.shape.len() - 1, standardized.product(&mut builder.circuit, [dy, weight]));
    let terms = standardized.terms(&mut builder.circuit, at_unit);
    let sums = builder.fold_along(&terms, last, &Fold::sums::<2>(standardized.dtype))?;
    let (sums, count) = (&sums[..1 + usize::from(op.norm.centered)], builder.shape[last]);
    let dx = standardized.at_input(
        &mut builder.circuit,
        [at_unit, standardized.factor],
        sums,
        count,
        specs[0].dtype(),
    );
    let terms = standardized.terms(&mut builder.circuit, dy);
    let [dw, db] = builder.column_sums(terms, &specs[1])?;
    Ok(vec![dx, dw, db])
}
