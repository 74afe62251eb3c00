//! Batch normalisation of `[pixels, channels]` data, with an optional ReLU, and its gradient.
//!
//! These kernels are memory-bound, so what counts is the number of passes over the data: one for
//! the statistics, one to normalise, and two for the gradient. The ReLU adds no pass, and nothing
//! is saved for its gradient.

use std::ops::Range;

use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::simd::{Simd, Vector, for_lanes, vectorized};
use crate::threads::{self, GRAIN, split};
use crate::{Float, Result};

/// The rows that are summed in `T` before the sums move to `f64`.
const RUN: usize = 64;

/// The map `(x - mean) / √(variance + epsilon) × weight + bias` of each channel.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a, T> {
    parameters: [&'a [T]; 4],
    epsilon: f64,
    relu: bool,
}

impl<'a, T: Float> Norm<'a, T> {
    /// Builds the norm from `[mean, variance, weight, bias]`, which have one value for each
    /// channel.
    pub fn new(parameters: [&'a [T]; 4], epsilon: f64) -> Result<Self> {
        for values in parameters {
            check_len("a parameter of the norm", values.len(), &[parameters[0].len()])?;
        }
        Ok(Self { parameters, epsilon, relu: false })
    }

    /// Sets whether a ReLU follows the normalisation.
    #[must_use]
    pub fn relu(self, relu: bool) -> Self {
        Self { relu, ..self }
    }

    fn inverse_deviation(&self, channel: usize) -> f64 {
        (self.parameters[1][channel].to_f64() + self.epsilon).sqrt().recip()
    }

    fn affine(&self, rows: Rows) -> Affine<T> {
        let [mean, _, weight, bias] = self.parameters;
        Affine {
            mean: rows.spread(|c| mean[c].to_f64()),
            scale: rows.spread(|c| weight[c].to_f64() * self.inverse_deviation(c)),
            bias: rows.spread(|c| bias[c].to_f64()),
            relu: self.relu,
        }
    }
}

precompiled!(
    /// Writes the mean and the biased variance of each channel. They are NaN if there are no
    /// pixels.
    ///
    /// Squares are summed about a nearby value, so a mean far from zero costs no accuracy.
    pub fn statistics<T: Float>(x: &[T], mean: &mut [T], variance: &mut [T]) -> Result<()> {
        check_len("the variance", variance.len(), &[mean.len()])?;
        let rows = Rows::new(x.len(), mean.len())?;
        let origin: Vec<f64> = rows.spread(|c| x.get(c).map_or(0.0, |x| x.to_f64()));
        let [sums, squares] = rows.sum(|run, partial, totals| {
            vectorized!(simd => moments(simd, &x[run.clone()], &origin, partial, totals));
        });
        for c in 0..mean.len() {
            let offset = sums[c] / rows.pixels();
            mean[c] = T::from_f64(origin[c] + offset);
            variance[c] = T::from_f64(squares[c] / rows.pixels() - offset * offset).larger(T::ZERO);
        }
        Ok(())
    }
);

precompiled!(
    /// Applies `norm` to every pixel.
    pub fn normalize<T: Float>(norm: &Norm<'_, T>, x: &[T], out: &mut [T]) -> Result<()> {
        check_len("the output", out.len(), &[x.len()])?;
        let rows = Rows::new(x.len(), norm.parameters[0].len())?;
        let affine = norm.affine(rows);
        threads::for_each(x.chunks(rows.task()).zip(out.chunks_mut(rows.task())), |(x, out)| {
            vectorized!(simd => affine.apply(simd, x, out));
        });
        Ok(())
    }
);

precompiled!(
    /// Writes the gradients `[x, weight, bias]`, when `norm` holds the [`statistics`] of `x`
    /// itself.
    pub fn gradient<T: Float>(
        norm: &Norm<'_, T>,
        x: &[T],
        out_grad: &[T],
        gradients: [&mut [T]; 3],
    ) -> Result<()> {
        let [x_grad, weight_grad, bias_grad] = gradients;
        let backward = Backward::new(norm, x, out_grad)?;
        let [sums, products] = backward.correlate([weight_grad, bias_grad])?;
        let pixels = backward.rows.pixels();
        let slope = |c| products[c] * norm.inverse_deviation(c).powi(2) / pixels;
        backward.project(&|c| sums[c] / pixels, &slope, x_grad)
    }
);

precompiled!(
    /// Writes the gradients `[weight, bias]`, which is the first pass of [`gradient`].
    pub fn parameter_gradients<T: Float>(
        norm: &Norm<'_, T>,
        x: &[T],
        out_grad: &[T],
        gradients: [&mut [T]; 2],
    ) -> Result<()> {
        Backward::new(norm, x, out_grad)?.correlate(gradients).map(drop)
    }
);

precompiled!(
    /// Writes the input's gradient, which is the second pass of [`gradient`], for a part `x` of the
    /// batch whose statistics `norm` holds. `averages` are the whole batch's
    /// [`parameter_gradients`], divided by its pixels.
    pub fn input_gradient<T: Float>(
        norm: &Norm<'_, T>,
        x: &[T],
        out_grad: &[T],
        averages: [&[T]; 2],
        x_grad: &mut [T],
    ) -> Result<()> {
        let backward = Backward::new(norm, x, out_grad)?;
        for values in averages {
            check_len("an average gradient", values.len(), &[backward.rows.channels])?;
        }
        let slope = |c: usize| averages[0][c].to_f64() * norm.inverse_deviation(c);
        backward.project(&|c| averages[1][c].to_f64(), &slope, x_grad)
    }
);

/// What both passes of the gradient read.
struct Backward<'a, T> {
    norm: &'a Norm<'a, T>,
    rows: Rows,
    affine: Affine<T>,
    x: &'a [T],
    out_grad: &'a [T],
}

impl<'a, T: Float> Backward<'a, T> {
    fn new(norm: &'a Norm<'a, T>, x: &'a [T], out_grad: &'a [T]) -> Result<Self> {
        let rows = Rows::new(x.len(), norm.parameters[0].len())?;
        check_len("the output's gradient", out_grad.len(), &[x.len()])?;
        Ok(Self { norm, rows, affine: norm.affine(rows), x, out_grad })
    }

    /// Writes the parameters' gradients, and returns the sums of `dy` and of `dy × (x - mean)`.
    fn correlate(&self, [weight_grad, bias_grad]: [&mut [T]; 2]) -> Result<[Vec<f64>; 2]> {
        let Self { norm, rows, affine, x, out_grad } = self;
        check_len("the weight's gradient", weight_grad.len(), &[rows.channels])?;
        check_len("the bias's gradient", bias_grad.len(), &[rows.channels])?;
        let [sums, products] = rows.sum(|run, partial, totals| {
            let (x, dy) = (&x[run.clone()], &out_grad[run]);
            vectorized!(simd => affine.correlate(simd, x, dy, partial, totals));
        });
        for c in 0..rows.channels {
            bias_grad[c] = T::from_f64(sums[c]);
            weight_grad[c] = T::from_f64(products[c] * norm.inverse_deviation(c));
        }
        Ok([sums, products])
    }

    /// Writes the input's gradient, from each channel's fit of `dy` as `level + slope × (x - mean)`.
    fn project(
        &self,
        level: &dyn Fn(usize) -> f64,
        slope: &dyn Fn(usize) -> f64,
        x_grad: &mut [T],
    ) -> Result<()> {
        let Self { rows, affine, x, out_grad, .. } = self;
        check_len("the input's gradient", x_grad.len(), &[x.len()])?;
        let (level, slope) = (rows.spread(level), rows.spread(slope));
        // Go backwards: the end of the data was read last, so it is the likeliest to be in cache.
        let tasks = x.chunks(rows.task()).zip(out_grad.chunks(rows.task()));
        threads::for_each(tasks.zip(x_grad.chunks_mut(rows.task())).rev(), |((x, dy), dx)| {
            vectorized!(simd => affine.project(simd, [&level, &slope], x, dy, dx));
        });
        Ok(())
    }
}

/// The data as rows of several pixels, so that vectors are full however few the channels are.
#[derive(Clone, Copy)]
struct Rows {
    len: usize,
    channels: usize,
    width: usize,
}

impl Rows {
    fn new(len: usize, channels: usize) -> Result<Self> {
        const MIN_WIDTH: usize = 128;
        ensure!(
            channels > 0 && len.is_multiple_of(channels),
            "{len} elements aren't whole pixels of {channels} channels"
        );
        Ok(Self {
            len,
            channels,
            width: channels * MIN_WIDTH.div_ceil(channels).next_power_of_two(),
        })
    }

    fn pixels(self) -> f64 {
        (self.len / self.channels) as f64
    }

    /// Returns the number of elements in one task.
    fn task(self) -> usize {
        GRAIN.next_multiple_of(self.width)
    }

    /// Returns one row that repeats the per-channel values for each of its pixels.
    fn spread<T: Float>(self, value: impl Fn(usize) -> f64) -> Vec<T> {
        let pixel: Vec<T> = (0..self.channels).map(|c| T::from_f64(value(c))).collect();
        pixel.repeat(self.width / self.channels)
    }

    /// Computes two sums for each channel, in parallel. `add(run, partial, totals)` must add a
    /// range of elements to the two rows of `totals`, and gets two zeroed rows of scratch in
    /// `partial`. How the work is split depends only on the sizes.
    fn sum<T: Float>(
        self,
        add: impl Fn(Range<usize>, [&mut [T]; 2], [&mut [f64]; 2]) + Sync,
    ) -> [Vec<f64>; 2] {
        const MAX_TASKS: usize = 256;
        let (width, run) = (self.width, RUN * self.width);
        let tasks = split(self.len, run / 2, (self.len / GRAIN).min(MAX_TASKS));
        let mut totals = vec![0.0; tasks.len() * 2 * width];
        threads::for_each(tasks.zip(totals.chunks_mut(2 * width)), |(task, totals)| {
            let mut partial = vec![T::ZERO; 2 * width];
            for start in task.clone().step_by(run) {
                partial.fill(T::ZERO);
                let (partial, totals) = (partial.split_at_mut(width), totals.split_at_mut(width));
                add(start..task.end.min(start + run), partial.into(), totals.into());
            }
        });
        let mut sums = [vec![0.0; self.channels], vec![0.0; self.channels]];
        for (index, row) in totals.chunks(width).enumerate() {
            for pixel in row.chunks(self.channels) {
                sums[index % 2].iter_mut().zip(pixel).for_each(|(sum, value)| *sum += value);
            }
        }
        sums
    }
}

/// Adds the sums of `x - origin` and of its square to the totals.
#[inline(always)]
fn moments<T: Float, S: Simd<T>>(
    simd: S,
    x: &[T],
    origin: &[f64],
    [sums, squares]: [&mut [T]; 2],
    [total, total_squares]: [&mut [f64]; 2],
) {
    // Sums are taken relative to the run's first row, so cancellation loses at most a factor of
    // `RUN`.
    let width = origin.len();
    let first = &x[..width.min(x.len())];
    for row in x.chunks(width) {
        for_lanes!(S, row.len(), |lanes| {
            let offset = simd.load_some(&row[lanes()]) - simd.load_some(&first[lanes()]);
            simd.add_some(offset, &mut sums[lanes()]);
            simd.add_some(offset * offset, &mut squares[lanes()]);
        });
    }
    let (whole_rows, rest) = (x.len() / width, x.len() % width);
    for (i, first) in first.iter().enumerate() {
        let count = (whole_rows + usize::from(i < rest)) as f64;
        let (shift, sum) = (first.to_f64() - origin[i], sums[i].to_f64());
        total[i] += sum + count * shift;
        total_squares[i] += squares[i].to_f64() + shift * (2.0 * sum + count * shift);
    }
}

/// A [`Norm`] as `(x - mean) × scale + bias`, each a row long.
struct Affine<T> {
    mean: Vec<T>,
    scale: Vec<T>,
    bias: Vec<T>,
    relu: bool,
}

impl<T: Float> Affine<T> {
    /// Returns `x - mean` and the result before any ReLU, for some lanes of a row.
    #[inline(always)]
    fn at<S: Simd<T>>(&self, simd: S, row: &[T], lanes: Range<usize>) -> [S::Vector; 2] {
        let centred =
            simd.load_some(&row[lanes.clone()]) - simd.load_some(&self.mean[lanes.clone()]);
        let scale = simd.load_some(&self.scale[lanes.clone()]);
        [centred, centred.mul_add(scale, simd.load_some(&self.bias[lanes]))]
    }

    /// Returns `value`, or zero in the lanes where there is a ReLU and `y` is at most zero.
    #[inline(always)]
    fn gate<S: Simd<T>>(&self, simd: S, y: S::Vector, value: S::Vector) -> S::Vector {
        if self.relu { value.unless(y.at_most(simd.zero()), simd.zero()) } else { value }
    }

    #[inline(always)]
    fn apply<S: Simd<T>>(&self, simd: S, x: &[T], out: &mut [T]) {
        for (x, out) in x.chunks(self.mean.len()).zip(out.chunks_mut(self.mean.len())) {
            for_lanes!(S, x.len(), |lanes| {
                let [_, y] = self.at(simd, x, lanes());
                simd.store_some(self.gate(simd, y, y), &mut out[lanes()]);
            });
        }
    }

    /// Adds the sums of `dy` and of `dy × (x - mean)` to the totals.
    #[inline(always)]
    fn correlate<S: Simd<T>>(
        &self,
        simd: S,
        x: &[T],
        dy: &[T],
        [sums, products]: [&mut [T]; 2],
        totals: [&mut [f64]; 2],
    ) {
        for (x, dy) in x.chunks(self.mean.len()).zip(dy.chunks(self.mean.len())) {
            for_lanes!(S, x.len(), |lanes| {
                let [centred, y] = self.at(simd, x, lanes());
                let dy = self.gate(simd, y, simd.load_some(&dy[lanes()]));
                simd.add_some(dy, &mut sums[lanes()]);
                simd.add_some(dy * centred, &mut products[lanes()]);
            });
        }
        for (totals, partial) in totals.into_iter().zip([sums, products]) {
            for (total, value) in totals.iter_mut().zip(partial) {
                *total += value.to_f64();
            }
        }
    }

    /// Writes `dx`: subtracts from `dy` its mean and its component along `x - mean`, and scales the
    /// rest.
    #[inline(always)]
    fn project<S: Simd<T>>(
        &self,
        simd: S,
        [level, slope]: [&[T]; 2],
        x: &[T],
        dy: &[T],
        dx: &mut [T],
    ) {
        let width = self.mean.len();
        for ((x, dy), dx) in x.chunks(width).zip(dy.chunks(width)).zip(dx.chunks_mut(width)) {
            for_lanes!(S, x.len(), |lanes| {
                let [centred, y] = self.at(simd, x, lanes());
                let dy = self.gate(simd, y, simd.load_some(&dy[lanes()]));
                let fit = centred
                    .mul_add(simd.load_some(&slope[lanes()]), simd.load_some(&level[lanes()]));
                simd.store_some(
                    (dy - fit) * simd.load_some(&self.scale[lanes()]),
                    &mut dx[lanes()],
                );
            });
        }
    }
}
