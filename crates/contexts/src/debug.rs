//! Finding the first op that goes wrong. That op then fails, with its layer and its line.
//!
//! ```
//! use overdub::contexts::debug::CheckFinite;
//! use overdub::prelude::*;
//!
//! let x = Tensor::from_vec(vec![0f32, 4.0], [2])?;
//! let error = within(CheckFinite::new(), || grad(&x, |x| x.sqrt()?.sum_all())).unwrap_err();
//! assert!(error.to_string().contains("`div` made 1 infinity in the backward pass of this line"));
//! # Ok::<(), overdub::Error>(())
//! ```

use overdub_core::context::{Backward, Call, Context, Key, Outputs, without_contexts};
use overdub_core::op::{Cast, ComplexView, Full, Transfer, View, apply};
use overdub_core::{Adapt, DType, Device, Error, ErrorKind, Result, Tensor, ensure};

use crate::host::{bare, values};

struct Statistics {
    nans: usize,
    infinities: usize,
    finite: Vec<f64>,
}

fn counted(count: usize, [one, many]: [&str; 2]) -> Option<String> {
    (count > 0).then(|| format!("{count} {}", if count == 1 { one } else { many }))
}

impl Statistics {
    fn of(x: &Tensor) -> Result<Self> {
        let (finite, rest): (Vec<_>, Vec<_>) =
            values(x)?.into_iter().partition(|value| value.is_finite());
        let nans = rest.iter().filter(|value| value.is_nan()).count();
        Ok(Self { nans, infinities: rest.len() - nans, finite })
    }

    fn faults(&self) -> impl Iterator<Item = String> + use<> {
        [counted(self.nans, ["NaN", "NaNs"]), counted(self.infinities, ["infinity", "infinities"])]
            .into_iter()
            .flatten()
    }

    fn describe(&self) -> String {
        let all = || self.finite.iter().copied();
        let range = all().reduce(f64::min).zip(all().reduce(f64::max)).map(|(least, most)| {
            let mean = all().sum::<f64>() / self.finite.len() as f64;
            match least == most {
                true => format!("{least:.3e}"),
                false => format!("{least:.3e} to {most:.3e} with mean {mean:.3e}"),
            }
        });
        Vec::from_iter(range.into_iter().chain(self.faults())).join(" and ")
    }
}

/// Builds an error that says what an op did wrong and in which pass, with statistics of its inputs.
fn fault(call: Call<'_>, what: String) -> Result<Error> {
    let pass =
        if call.marker::<Backward>().is_some() { " in the backward pass of this line" } else { "" };
    let inputs = call.inputs().iter().map(|x| Ok(format!("[{}]", Statistics::of(x)?.describe())));
    let inputs = inputs.collect::<Result<Vec<_>>>()?.join(", ");
    Ok(Error::new(
        ErrorKind::Invalid,
        format!("`{}` {what}{pass}, from inputs of {inputs}", call.op().name()),
    ))
}

/// A context that fails at the first op whose result has a NaN, or has an infinity when no input does. An
/// infinite constant, such as a mask's, is allowed.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CheckFinite;

impl CheckFinite {
    /// Creates the context, which has no settings.
    pub fn new() -> Self {
        Self
    }
}

/// Returns whether the sum of `x` is finite. This one pass on the device shows nearly every tensor
/// to be finite, without reading its elements.
fn has_finite_sum(x: &Tensor) -> Result<bool> {
    let sum = without_contexts(|| bare(x)?.promoted()?.sum_all())?;
    Ok(values(&sum)?[0].is_finite())
}

impl Context for CheckFinite {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, outputs) = (call.op(), call.proceed()?);
        let is_view = op.is::<View>() || op.is::<ComplexView>();
        let computes = !is_view && !op.is::<Full>() && !op.is::<Transfer>() && !op.is_effect();
        for y in outputs.iter().filter(|y| computes && y.dtype().is_float()) {
            if has_finite_sum(y)? {
                continue;
            }
            let mut statistics = Statistics::of(y)?;
            for x in call.inputs() {
                statistics.infinities *= usize::from(Statistics::of(x)?.infinities == 0);
            }
            let faults = Vec::from_iter(statistics.faults()).join(" and ");
            if !faults.is_empty() {
                return Err(fault(call, format!("made {faults}"))?);
            }
        }
        Ok(outputs)
    }
}

/// A context that runs each op a second time, on another device or in another type, and fails at
/// the first op whose two results differ. The second run builds on its own results, so it also
/// finds an error that accumulates, but it reuses the first run's masks, indices and random
/// numbers.
///
/// ```
/// use overdub::contexts::debug::CrossCheck;
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![1e-5f32], [])?;
/// let error = within(CrossCheck::with_dtype(DType::F64), || (&x + 1000)? - 1000).unwrap_err();
/// assert!(error.to_string().contains("`sub` differs from its result in f64"));
/// # Ok::<(), overdub::Error>(())
/// ```
#[must_use]
pub struct CrossCheck {
    device: Option<Device>,
    dtype: Option<DType>,
    tolerance: f64,
    twins: Key<Tensor>,
}

impl CrossCheck {
    fn new(device: Option<Device>, dtype: Option<DType>) -> Self {
        Self { device, dtype, tolerance: 1e-3, twins: Key::new() }
    }

    /// Creates a check whose second run is on this device.
    pub fn with_device(device: &Device) -> Self {
        Self::new(Some(device.clone()), None)
    }

    /// Creates a check whose second run uses floats of this type.
    pub fn with_dtype(dtype: DType) -> Self {
        Self::new(None, Some(dtype))
    }

    /// Sets the allowed error of an element, relative to the largest magnitude in its tensor. The
    /// default is 0.001.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    fn converted(&self, x: &Tensor) -> Result<Tensor> {
        let x = bare(x)?.to(self.device.as_ref().unwrap_or(x.device()))?;
        x.cast(self.dtype.filter(|_| x.dtype().is_float()).unwrap_or(x.dtype()))
    }

    fn twins_of(&self, call: Call<'_>) -> Result<Outputs> {
        let twin = |x: &&Tensor| self.twins.get(x).cloned().map_or_else(|| self.converted(x), Ok);
        let inputs = call.inputs().iter().map(twin).collect::<Result<Vec<_>>>()?;
        match call.op().is::<Transfer>() || call.op().is::<Cast>() && self.dtype.is_some() {
            true => Ok(inputs.into_iter().collect()),
            false => apply(call.op(), &Vec::from_iter(&inputs)),
        }
    }
}

/// Returns the largest difference, relative to the largest finite magnitude in `expected`.
fn difference(found: &[f64], expected: &[f64]) -> f64 {
    let largest = expected
        .iter()
        .filter(|value| value.is_finite())
        .fold(0.0, |most, value| value.abs().max(most));
    let unequal = found.iter().zip(expected).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
    unequal.map(|(a, b)| ((a - b).abs() / largest).min(f64::INFINITY)).fold(0.0, f64::max)
}

impl Context for CrossCheck {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        ensure!(self.tolerance >= 0.0, Invalid, "the tolerance can't be {}", self.tolerance);
        ensure!(
            self.dtype.is_none_or(DType::is_float),
            DType,
            "results are compared only as floats"
        );
        let outputs = call.proceed()?;
        let has_floats =
            |all: &mut dyn Iterator<Item = &Tensor>| all.map(Tensor::dtype).any(DType::is_float);
        if call.op().is_effect()
            || !has_floats(&mut call.inputs().iter().copied())
            || !has_floats(&mut outputs.iter())
        {
            return Ok(outputs);
        }
        let twins = without_contexts(|| self.twins_of(call))?;
        let compared = |(y, twin): (&Tensor, &Tensor)| {
            if !y.dtype().is_float() {
                return Ok(y.clone());
            }
            // A view's elements were compared when they were computed, and the largest of them may
            // be mere noise.
            let share =
                if call.op().is::<View>() { 0.0 } else { difference(&values(y)?, &values(twin)?) };
            if share > self.tolerance {
                let other = self.dtype.map_or_else(
                    || format!("on {}", twin.device()),
                    |element_type| format!("in {element_type}"),
                );
                return Err(fault(
                    call,
                    format!("differs from its result {other} by {share:.1e} of the largest"),
                )?);
            }
            Ok(self.twins.attach(y, twin.clone()))
        };
        outputs.iter().zip(twins.iter()).map(compared).collect()
    }
}

impl std::fmt::Debug for CrossCheck {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { device, dtype, tolerance, .. } = self;
        write!(f, "CrossCheck({device:?}, {dtype:?}, within {tolerance})")
    }
}
