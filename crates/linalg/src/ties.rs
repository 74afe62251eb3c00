//! Gradients where eigenvalues or singular values repeat.
//!
//! Any orthonormal basis of a repeated value's subspace is as good as another. A loss that has a gradient
//! doesn't depend on the choice, so the usual quotient by the gap is `0 / 0`. The limits of those quotients
//! form a symmetric block `X`, of which the backward pass is only told the diagonal: it is the gradient at
//! the values.
//!
//! But `X` has a known form for most losses. If `M` is the same block of `Vᵀ dV`, then `X = r M + c I`:
//!
//! | The loss uses | `r` | `c` |
//! |---|---|---|
//! | The subspace alone, as `U Vᵀ` and projections do | 0 | 0 |
//! | The values alone | 0 | Their slope |
//! | `V f(Λ) Vᵀ` or `U f(S) Vᵀ` | `f′ / 2f` | 0 |
//!
//! So `r` and `c` are fitted to the diagonal. The forward pass has chosen a basis that is unrelated to the
//! loss, and in such a basis a symmetric matrix with a zero diagonal is zero. If the fit is exact, with
//! an equation to spare, it therefore holds for the whole block. Otherwise the gradient is refused.

use std::ops::Range;

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, exactly};
use overdub_core::{DType, Error, Keep, Result, Tensor};
use overdub_kernels::vectors::{add_scaled, dot};

use crate::dense::{flaw, largest_magnitude};
use crate::host::{HostBatch, each_matrix, epsilon, op_named};

/// Returns the relative gap below which two values count as one: 2 × 10⁻¹² in `f64`, and 6 × 10⁻⁶ in `f32`.
/// A quotient by a wider gap keeps at least a quarter of its digits.
pub(crate) fn tolerance(dtype: DType) -> f64 {
    epsilon(dtype).powf(0.75)
}

fn are_equal(a: f64, b: f64, dtype: DType) -> bool {
    (a - b).abs() <= tolerance(dtype) * a.abs().max(b.abs())
}

/// Cuts `0..len` into runs, between each position and the next unless the first `is_joined`.
fn runs(len: usize, is_joined: impl Fn(usize) -> bool) -> impl Iterator<Item = Range<usize>> {
    let ends = (1..=len).filter(move |&end| end == len || !is_joined(end - 1));
    ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
}

/// Which vectors [`scramble`] is given.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Eigen,
    Left,
    Right,
}

/// Reflects the vectors of each repeated value within their subspace, in a direction that is fixed but
/// has no pattern. `vectors` has a row for each of the sorted `values`.
///
/// A singular value of 0 leaves more freedom. Its left and right vectors are independent of each other,
/// and range over all that is orthogonal to the other values' vectors.
pub(crate) fn scramble(values: &[f64], vectors: &mut [f64], side: Side, dtype: DType) {
    let len = vectors.len() / values.len();
    for run in runs(values.len(), |index| are_equal(values[index], values[index + 1], dtype)) {
        let is_free = side != Side::Eigen && values[run.start] == 0.0;
        if run.len() == 1 && !is_free {
            continue;
        }
        let seed = if is_free && side == Side::Right { 2.0 } else { 1.0 };
        let weight = |index: usize| 1.5 + (index as f64 + seed).powi(2).sin();
        let mut normal = vec![0.0; len];
        if is_free {
            normal = Vec::from_iter((len..2 * len).map(weight));
            for vector in vectors.chunks(len) {
                let along = dot(&normal, vector);
                add_scaled(&mut normal, -along, vector);
            }
        }
        let members = &mut vectors[run.start * len..run.end * len];
        for (index, vector) in members.chunks(len).enumerate() {
            add_scaled(&mut normal, weight(index), vector);
        }
        let scale = 2.0 / dot(&normal, &normal);
        for vector in members.chunks_mut(len) {
            add_scaled(vector, -scale * dot(vector, &normal), &normal);
        }
    }
}

/// Takes `Vᵀ dV`, the values, the norms of the columns of `dV`, and the gradient at the values if there
/// is one. It gives the limits, which are zero on the diagonal and between values that aren't tied, and
/// a label for each value that only tied values share.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Ties;

impl Op for Ties {
    op_named!("gradient_of_vectors");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [projected, values, _] = exactly(&inputs[..inputs.len().min(3)])?;
        let labels = Spec::with_dims(values.dims(), DType::I64, values.device());
        Ok([Spec::like(projected), labels].into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (a, size, dtype) = (inputs[0], inputs[0].size(-1)?, inputs[0].dtype());
        let given = inputs.iter().map(|x| x.cast(DType::F64)?.to_vec::<f64>());
        let given = given.collect::<Result<Vec<_>>>()?;
        let mut limits = HostBatch::<f64>::for_each_of(a, &[size, size])?;
        let mut labels = HostBatch::<i64>::for_each_of(a, &[size])?;
        let results = limits.runs().zip(labels.runs()).enumerate();
        each_matrix(a, results, |(index, (limits, labels))| {
            let vector = |input: usize| &given[input][index * size..][..size];
            let gradients = Gradients {
                projected: &given[0][index * size * size..][..size * size],
                values: vector(1),
                lengths: vector(2),
                slopes: (given.len() > 3).then(|| vector(3)),
                dtype,
            };
            gradients.write(limits, labels)
        })?;
        Ok(Some([limits.into_tensor(dtype)?, labels.into_tensor(DType::I64)?].into()))
    }

    /// Without slopes, the limits are zero at all matrices nearby too. With them, how the limits change
    /// can't be known, so a matrix with a tie gets NaN.
    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let inputs = forward.all_inputs();
        if inputs.len() < 4 {
            return Ok(Some(Derivative::new()));
        }
        let (limits, labels) = (forward.output(0)?, forward.output(1)?);
        let has_tie = labels.ne(Tensor::arange(labels.dim(-1)?))?.max(Keep(-1))?;
        let at_vector = has_tie.select(&inputs[1].full_like(f64::NAN)?, 0)?;
        let at_matrix = at_vector.unsqueeze(-1)?.broadcast_to(limits.dims())?;
        let tangents = vec![Some(at_matrix.clone()), None];
        let gradients = vec![Some(at_matrix), Some(at_vector.clone()), None, Some(at_vector)];
        let rule = Derivative::joint(move |_| Ok(gradients.clone()));
        Ok(Some(rule.pushforward(move |_| Ok(tangents.clone()))))
    }
}

/// The inputs of [`Ties`] for one matrix.
struct Gradients<'a> {
    projected: &'a [f64],
    values: &'a [f64],
    lengths: &'a [f64],
    slopes: Option<&'a [f64]>,
    dtype: DType,
}

impl Gradients<'_> {
    fn write(&self, limits: &mut [f64], labels: &mut [i64]) -> Result<()> {
        let size = self.values.len();
        limits.fill(0.0);
        for run in runs(size, |index| self.is_tied_with_next(index)) {
            labels[run.clone()].fill(run.start as i64);
            if run.end < size && !self.is_quotient_sound(run.end - 1) {
                return Err(undetermined(run.end - 1, run.end));
            }
            if run.len() > 1 {
                let ratio = self.ratio(run.clone())?;
                for (row, column) in pairs(run) {
                    let limit = ratio * self.parts(row, column).0;
                    (limits[row * size + column], limits[column * size + row]) = (limit, limit);
                }
            }
        }
        Ok(())
    }

    /// Returns the symmetric part and the skew part of `projected` at one position.
    fn parts(&self, row: usize, column: usize) -> (f64, f64) {
        let at = |row: usize, column: usize| self.projected[row * self.values.len() + column];
        ((at(row, column) + at(column, row)) / 2.0, (at(row, column) - at(column, row)) / 2.0)
    }

    /// Whether the gap to the next value is nothing beside the largest value.
    fn is_close_to_next(&self, index: usize) -> bool {
        let values = self.values;
        let largest = values[0].abs().max(values[values.len() - 1].abs());
        (values[index] - values[index + 1]).abs() <= tolerance(self.dtype) * largest
    }

    /// Whether the quotient by the gap to the next value can be trusted, where the two aren't tied.
    ///
    /// The zero eigenvalues of a matrix of low rank come out as distinct tiny numbers. A function such as
    /// `log(1 + x)` of those is all rounding error, but its slope isn't. By the mean value theorem, a true
    /// quotient lies between what the slopes at the two values imply.
    fn is_quotient_sound(&self, index: usize) -> bool {
        let (size, next) = (self.values.len(), index + 1);
        let are_used = |slopes: &&[f64]| slopes[index] != 0.0 || slopes[next] != 0.0;
        let Some(slopes) = self.slopes.filter(are_used).filter(|_| self.is_close_to_next(index))
        else {
            return true;
        };
        let noise = 16.0 * epsilon(self.dtype) * largest_magnitude(&self.lengths[index..=next]);
        let gap = self.values[next] - self.values[index];
        let quotient = self.parts(index, next).1 / gap;
        let slack = epsilon(self.dtype).sqrt() * largest_magnitude(slopes) + noise / gap.abs();
        let (mut least, mut most) = (f64::INFINITY, f64::NEG_INFINITY);
        for (row, column) in [(index, next), (next, index)] {
            let [across, own] = [row, column].map(|row| self.projected[row * size + column]);
            if own == 0.0 || slopes[column] == 0.0 {
                continue;
            }
            let implied = across * slopes[column] / own;
            let error = (noise * (1.0 + (across / own).abs()) * slopes[column] / own).abs();
            (least, most) = (least.min(implied - error), most.max(implied + error));
            // A clamp is flat on one side, and on the other gives the value itself, with no rounding.
            if slopes[row] == 0.0
                && are_equal(own, 2.0 * slopes[column] * self.values[column], DType::F32)
            {
                (least, most) = (least.min(0.0), most.max(0.0));
            }
        }
        // A gradient that isn't finite speaks for itself.
        !(quotient + slack).is_finite() || (least - slack..=most + slack).contains(&quotient)
    }

    /// Whether the quotient by the gap to the next value would be rounding error. That is so if the two are
    /// equal, or if they are too close for the largest value's scale and the loss can't tell them apart.
    fn is_tied_with_next(&self, index: usize) -> bool {
        let (values, pair, tolerance) = (self.values, index..index + 2, tolerance(self.dtype));
        let gap = (values[index] - values[index + 1]).abs();
        let slope = self.slopes.map_or(0.0, |slopes| largest_magnitude(&slopes[pair.clone()]));
        let signal = self.parts(index, index + 1).1.abs().max(gap * slope);
        are_equal(values[index], values[index + 1], self.dtype)
            || self.is_close_to_next(index)
                && signal <= tolerance * largest_magnitude(&self.lengths[pair])
    }

    /// Returns `r` for a run of tied values.
    fn ratio(&self, run: Range<usize>) -> Result<f64> {
        let (first, last, slack) = (run.start, run.end - 1, epsilon(self.dtype).sqrt());
        let lengths = &self.lengths[run.clone()];
        if !lengths.iter().chain(self.slopes.unwrap_or_default()).all(|x| x.is_finite()) {
            return Ok(f64::NAN);
        }
        let noise = slack * largest_magnitude(lengths);
        if pairs(run.clone()).any(|(row, column)| self.parts(row, column).1.abs() > noise) {
            if self.slopes.is_some_and(|slopes| largest_magnitude(&slopes[run.clone()]) > 0.0) {
                return Err(undetermined(first, last));
            }
            return Err(flaw(format_args!(
                "has equal values at positions {first} to {last}, and there is no gradient, since the \
                 result depends on which vectors are chosen for them"
            )));
        }
        let Some(slopes) = self.slopes else { return Ok(0.0) };
        let diagonal = Vec::from_iter(run.clone().map(|index| self.parts(index, index).0));
        slope_of_line(&diagonal, &slopes[run], slack * largest_magnitude(slopes))
            .ok_or_else(|| undetermined(first, last))
    }
}

fn undetermined(first: usize, last: usize) -> Error {
    flaw(format_args!(
        "has equal values at positions {first} to {last}, where the gradient can't be found from those at \
         its values and vectors. That happens if a function of the values is 0 there or isn't \
         element-wise, or if several terms share one decomposition; make the values differ"
    ))
}

/// Returns each two positions of a run.
fn pairs(run: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    run.clone().flat_map(move |row| (run.start..row).map(move |column| (row, column)))
}

/// Returns `r` if `y = r x + c` within `slack`. Two points fit any line, so theirs must be level or pass
/// through the origin.
fn slope_of_line(x: &[f64], y: &[f64], slack: f64) -> Option<f64> {
    let centred = |values: &[f64]| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Vec::from_iter(values.iter().map(|value| value - mean))
    };
    let proportion = |x: &[f64], y: &[f64]| {
        let ratio = dot(x, y) / dot(x, x);
        x.iter().zip(y).all(|(x, y)| (y - ratio * x).abs() <= slack).then_some(ratio)
    };
    let level = (largest_magnitude(&centred(y)) <= slack).then_some(0.0);
    let any_line = || proportion(&centred(x), &centred(y)).filter(|_| x.len() > 2);
    level.or_else(|| proportion(x, y)).or_else(any_line)
}
