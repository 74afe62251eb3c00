//! Weight initialisers. They return `f32` tensors on the CPU, drawn from the current
//! [`Generator`](overdub_core::random::Generator).
//!
//! A weight is `[outputs, inputs, …]`. Its *fan-in* is its inputs times the further sizes, and its
//! *fan-out* is its outputs times those. For a ReLU the `gain` is √2, and for no activation it is 1.
//!
//! ```
//! use overdub::{init, nn};
//!
//! let mut layer = nn::Linear::new(64, 32)?;
//! layer.weight = init::kaiming_normal(layer.weight.shape(), 2f64.sqrt())?;
//! # Ok::<(), overdub::Error>(())
//! ```

use overdub_core::op::function;
use overdub_core::{DType, Result, Tensor, ensure, random};

/// Draws values uniformly between `low` and `high`.
#[track_caller]
pub fn uniform(shape: impl AsRef<[usize]>, low: f64, high: f64) -> Result<Tensor> {
    function("uniform", &[], || {
        ensure!(
            low <= high && (high - low).is_finite(),
            Invalid,
            "{low} to {high} isn't a finite range"
        );
        (random::uniform(shape.as_ref(), DType::F32)? * (high - low))? + low
    })
}

/// Draws normal values with mean 0 and this standard deviation.
#[track_caller]
pub fn normal(shape: impl AsRef<[usize]>, deviation: f64) -> Result<Tensor> {
    function("normal", &[], || {
        check_deviation(deviation)?;
        random::normal(shape.as_ref(), DType::F32)? * deviation
    })
}

/// Draws normal values with mean 0, and redraws each until it is within two standard deviations.
#[track_caller]
pub fn truncated_normal(shape: impl AsRef<[usize]>, deviation: f64) -> Result<Tensor> {
    function("truncated_normal", &[], || {
        check_deviation(deviation)?;
        let mut values = random::normal(shape.as_ref(), DType::F32)?;
        loop {
            let is_far = values.abs()?.gt(2)?;
            if is_far.sum_all()?.item::<i64>()? == 0 {
                return values * deviation;
            }
            values = is_far.select(&random::normal(shape.as_ref(), DType::F32)?, values)?;
        }
    })
}

/// Draws uniform values with a standard deviation of `gain × √(2 / (fan-in + fan-out))` (Glorot and
/// Bengio, 2010).
#[track_caller]
pub fn xavier_uniform(shape: impl AsRef<[usize]>, gain: f64) -> Result<Tensor> {
    let [fan_in, fan_out] = fans(shape.as_ref())?;
    centred(shape, gain * (6.0 / (fan_in + fan_out)).sqrt())
}

/// Draws normal values with the standard deviation of [`xavier_uniform`].
#[track_caller]
pub fn xavier_normal(shape: impl AsRef<[usize]>, gain: f64) -> Result<Tensor> {
    let [fan_in, fan_out] = fans(shape.as_ref())?;
    normal(shape.as_ref(), gain * (2.0 / (fan_in + fan_out)).sqrt())
}

/// Draws uniform values with a standard deviation of `gain / √fan-in` (He, Zhang, Ren and Sun,
/// 2015).
#[track_caller]
pub fn kaiming_uniform(shape: impl AsRef<[usize]>, gain: f64) -> Result<Tensor> {
    let [fan_in, _] = fans(shape.as_ref())?;
    centred(shape, gain * (3.0 / fan_in).sqrt())
}

/// Draws normal values with the standard deviation of [`kaiming_uniform`].
#[track_caller]
pub fn kaiming_normal(shape: impl AsRef<[usize]>, gain: f64) -> Result<Tensor> {
    let [fan_in, _] = fans(shape.as_ref())?;
    normal(shape.as_ref(), gain / fan_in.sqrt())
}

/// Draws [truncated](truncated_normal) values whose standard deviation, after the truncation, is
/// `gain / √fan-in` (LeCun and others, 1998). Networks of SELUs need these, with a gain of 1.
#[track_caller]
pub fn lecun_normal(shape: impl AsRef<[usize]>, gain: f64) -> Result<Tensor> {
    /// The standard deviation of a standard normal distribution that is truncated at ±2.
    const TRUNCATED_DEVIATION: f64 = 0.879_625_661_034_239_8;
    let [fan_in, _] = fans(shape.as_ref())?;
    truncated_normal(shape.as_ref(), gain / fan_in.sqrt() / TRUNCATED_DEVIATION)
}

/// Draws a matrix of [`normal`] values, and zeroes a random share of each column, rounded up
/// (Martens, 2010).
#[track_caller]
pub fn sparse([rows, columns]: [usize; 2], share: f64, deviation: f64) -> Result<Tensor> {
    function("sparse", &[], || {
        ensure!((0.0..=1.0).contains(&share), Invalid, "the share {share} isn't between 0 and 1");
        let permutations = random::uniform([rows, columns], DType::F64)?.argsort(0, false)?;
        let zeros = (share * rows as f64).ceil() as i64;
        permutations.ge(zeros)?.select(&normal([rows, columns], deviation)?, 0)
    })
}

/// Returns the weight with which a linear layer or a convolution multiplies its input by `gain`. It
/// is 0 but on the diagonal of the first two axes, at the middle of the kernel. So further outputs
/// are zeros, and further inputs are ignored.
#[track_caller]
pub fn identity(shape: impl AsRef<[usize]>, gain: f64) -> Result<Tensor> {
    let shape = shape.as_ref();
    fans(shape)?;
    function("identity", &[], || {
        let positions = |axis: usize| {
            let along_axis = [&[shape[axis]], &vec![1; shape.len() - 1 - axis][..]].concat();
            Tensor::arange(shape[axis])?.reshape(along_axis)
        };
        let mut weight =
            positions(0)?.eq(positions(1))?.select(&Tensor::full([], gain, DType::F32)?, 0)?;
        for (axis, size) in shape.iter().enumerate().skip(2) {
            weight = positions(axis)?.eq((size / 2) as i64)?.select(&weight, 0)?;
        }
        Ok(weight)
    })
}

/// Draws a weight that, as a matrix of `[outputs, fan-in]`, has orthogonal rows of length `gain`.
/// If it has fewer columns than rows, that holds for its columns instead.
#[track_caller]
pub fn orthogonal(shape: impl AsRef<[usize]>, gain: f64) -> Result<Tensor> {
    fans(shape.as_ref())?;
    function("orthogonal", &[], || {
        let draws = random::normal(shape.as_ref(), DType::F64)?.flatten(1)?;
        let is_tall = draws.shape()[0] > draws.shape()[1];
        let upright = |x: Tensor| if is_tall { x.transpose(0, 1) } else { Ok(x) };
        let draws = upright(draws)?;
        let (mut rows, len) = (draws.to_vec::<f64>()?, draws.shape()[1].max(1));
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        // The modified Gram-Schmidt process.
        for start in (0..rows.len()).step_by(len) {
            let (row, later) = rows[start..].split_at_mut(len);
            let norm = dot(row, row).sqrt();
            row.iter_mut().for_each(|value| *value /= norm);
            for other in later.chunks_mut(len) {
                let overlap = dot(row, other);
                other.iter_mut().zip(&*row).for_each(|(value, along)| *value -= overlap * along);
            }
        }
        (upright(Tensor::from_vec(rows, draws.shape())?)? * gain)?
            .cast(DType::F32)?
            .reshape(shape.as_ref())
    })
}

/// Draws a layer's default initial values, uniformly within `±1 / √fan_in`.
#[track_caller]
pub(crate) fn default(shape: &[usize], fan_in: f64) -> Result<Tensor> {
    centred(shape, fan_in.max(1.0).sqrt().recip())
}

#[track_caller]
fn centred(shape: impl AsRef<[usize]>, bound: f64) -> Result<Tensor> {
    uniform(shape.as_ref(), -bound, bound)
}

#[track_caller]
pub(crate) fn fans(shape: &[usize]) -> Result<[f64; 2]> {
    function("init", &[], || {
        ensure!(shape.len() >= 2, Invalid, "a weight needs [outputs, inputs, …], not {shape:?}");
        let taps: f64 = shape[2..].iter().map(|&size| size as f64).product();
        Ok([shape[1], shape[0]].map(|size| (size as f64 * taps).max(1.0)))
    })
}

fn check_deviation(deviation: f64) -> Result<()> {
    ensure!(
        (0.0..f64::INFINITY).contains(&deviation),
        Invalid,
        "the deviation can't be {deviation}"
    );
    Ok(())
}
