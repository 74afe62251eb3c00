//! The op behind `sample` and `observe`, and the contexts that record it or give it a value.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{Binary, Derivative, Forward, Op, Spec, apply};
use overdub_core::{DType, Device, Result, Tensor, ensure, random, within};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use super::distribution::{Distribution, Family};
use crate::{host, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Drawn,
    /// A context has chosen its value.
    Given,
    Observed,
}

/// The op for a random choice, which is an effect. Its inputs are the distribution's parameters,
/// and then its value if that is given or observed.
#[derive(Clone, Debug)]
pub(super) struct Site {
    pub(super) name: String,
    pub(super) family: Family,
    pub(super) role: Role,
}

/// A generator that is seeded from the current one.
pub(super) fn next_random() -> Result<Xoshiro256PlusPlus> {
    let draw =
        overdub_core::context::without_contexts(|| random::uniform([], DType::F64)?.item::<f64>())?;
    Ok(Xoshiro256PlusPlus::seed_from_u64(draw.to_bits()))
}

impl Site {
    pub(super) fn of<'a>(call: Call<'a>) -> Option<&'a Self> {
        call.op().downcast_ref()
    }

    fn parameters<'a>(&self, inputs: &'a [&'a Tensor]) -> &'a [&'a Tensor] {
        &inputs[..inputs.len() - usize::from(self.role != Role::Drawn)]
    }

    pub(super) fn distribution(&self, call: Call<'_>) -> Distribution {
        Distribution {
            family: self.family,
            parameters: self.parameters(call.inputs()).iter().copied().cloned().collect(),
        }
    }

    /// Passes this site on to the outer contexts, with its value fixed to `value`.
    pub(super) fn with_value(&self, call: Call<'_>, role: Role, value: &Tensor) -> Result<Outputs> {
        let value = value.cast(DType::F64)?;
        apply(&Self { role, ..self.clone() }, &[call.inputs(), &[&value]].concat())
    }

    /// The shape of one draw.
    fn shape(&self, parameters: &[&Tensor]) -> Result<Vec<usize>> {
        if self.family == Family::Categorical {
            ensure!(parameters[0].size(-1)? > 0, Invalid, "a categorical needs a weight");
            return Ok(parameters[0].shape()[..parameters[0].rank() - 1].to_vec());
        }
        parameters.iter().try_fold(Vec::new(), |shape, x| broadcast(&shape, x))
    }
}

fn broadcast(shape: &[usize], x: &Tensor) -> Result<Vec<usize>> {
    let like = overdub_core::backend::Storage::placeholder(&Spec::shaped(shape, x), ())?;
    Ok(Binary::Add.infer(&[&like, x])?[0].shape().to_vec())
}

impl Op for Site {
    fn name(&self) -> &str {
        if self.role == Role::Observed { "observe" } else { "sample" }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        ensure!(*inputs[0].device() == Device::cpu(), Device, "distributions are on the CPU");
        let shape = self.shape(self.parameters(inputs))?;
        let Some(value) = inputs.last().filter(|_| self.role != Role::Drawn) else {
            return Ok(Spec::shaped(&shape, inputs[0]).into());
        };
        let (name, found) = (&self.name, value.shape());
        let fits = if self.role == Role::Given {
            found == shape
        } else {
            broadcast(&shape, value)? == found
        };
        ensure!(
            fits,
            Invalid,
            "`{name}` has the shape {found:?}, but its distribution has {shape:?}"
        );
        Ok(Spec::like(value).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (parameters, in_site) = (self.parameters(inputs), |error: overdub_core::Error| {
            overdub_core::Error::new(error.kind(), format!("`{}`: {error}", self.name))
        });
        let shape = self.shape(parameters)?;
        let rows: Vec<Vec<f64>> = match self.family {
            Family::Categorical => host::values(parameters[0])?
                .chunks(parameters[0].size(-1)?)
                .map(<[_]>::to_vec)
                .collect(),
            _ => {
                let columns = parameters
                    .iter()
                    .map(|x| x.broadcast_to(&shape)?.to_vec())
                    .collect::<Result<Vec<Vec<f64>>>>()?;
                (0..columns[0].len())
                    .map(|at| columns.iter().map(|column| column[at]).collect())
                    .collect()
            }
        };
        rows.iter().try_for_each(|row| self.family.check(row)).map_err(in_site)?;
        if self.role != Role::Drawn {
            return Ok(Some(inputs[inputs.len() - 1].clone().into()));
        }
        let mut random = next_random()?;
        let draws = rows
            .iter()
            .map(|row| self.family.draw(row, &mut random))
            .collect::<Result<_>>()
            .map_err(in_site)?;
        Ok(Some(Tensor::from_vec::<f64>(draws, shape)?.into()))
    }

    /// A draw has no derivative, so a gradient through its parameters is an error, and not silently
    /// 0.
    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let value = forward.all_inputs().len() - 1;
        Ok((self.role != Role::Drawn)
            .then(|| Derivative::new().elementwise(value, |dy| Ok(dy.clone()))))
    }

    fn is_effect(&self) -> bool {
        true
    }
}

/// One call of `sample` or `observe`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The value that was sampled or observed.
    pub value: Tensor,
    /// The value's log density, summed over its elements.
    pub log_density: Tensor,
    /// Whether the value was observed rather than sampled.
    pub is_observed: bool,
}

/// The choices of one run, by name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// The choices by name. Each name may be used once in a run.
    pub choices: BTreeMap<String, Choice>,
}

impl Trace {
    /// Returns the joint log density of all the choices.
    pub fn log_density(&self) -> Result<Tensor> {
        self.choices
            .values()
            .try_fold(Tensor::zeros([], DType::F64)?, |sum, choice| sum + &choice.log_density)
    }

    /// Returns the values of the choices that weren't observed, in the form that [`replay`] takes.
    pub fn samples(&self) -> BTreeMap<String, Tensor> {
        let samples = self.choices.iter().filter(|(_, choice)| !choice.is_observed);
        samples.map(|(name, choice)| (name.clone(), choice.value.clone())).collect()
    }
}

#[derive(Default)]
struct Recorder(Mutex<Trace>);

impl Context for Recorder {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let outputs = call.proceed()?;
        if let Some(site @ Site { name, role, .. }) = Site::of(call) {
            let (value, is_observed) = (outputs[0].clone(), *role == Role::Observed);
            let log_density = site.distribution(call).log_density(&value)?.sum_all()?;
            let earlier = lock(&self.0)
                .choices
                .insert(name.clone(), Choice { value, log_density, is_observed });
            ensure!(earlier.is_none(), Context, "`{name}` names two choices in one run");
        }
        Ok(outputs)
    }
}

/// Runs a model, and records its choices. Put it around [`replay`] and [`condition`].
pub fn trace<R>(model: impl FnOnce() -> Result<R>) -> Result<(R, Trace)> {
    let recorder = Arc::new(Recorder::default());
    let result = within(Arc::clone(&recorder), model)?;
    Ok((result, std::mem::take(&mut lock(&recorder.0))))
}

/// A context that supplies values for named samples, and removes each value as it is used.
struct Supplier(Mutex<BTreeMap<String, Tensor>>, Role);

impl Context for Supplier {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let site = Site::of(call).filter(|site| site.role == Role::Drawn);
        match site.and_then(|site| Some((site, lock(&self.0).remove(&site.name)?))) {
            Some((site, value)) => site.with_value(call, self.1, &value),
            None => call.proceed(),
        }
    }
}

/// Runs a model in which each `sample` that has one of these names returns that value.
pub fn replay<R>(
    values: &BTreeMap<String, Tensor>,
    model: impl FnOnce() -> Result<R>,
) -> Result<R> {
    within(Supplier(values.clone().into(), Role::Given), model)
}

/// Runs a model in which each `sample` named in `data` becomes an observation of that value. It is
/// an error if the model has no sample for one of the names.
pub fn condition<R>(
    data: &BTreeMap<String, Tensor>,
    model: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let supplier = Arc::new(Supplier(data.clone().into(), Role::Observed));
    let result = within(Arc::clone(&supplier), model)?;
    let unused = Vec::from_iter(lock(&supplier.0).keys().cloned());
    ensure!(unused.is_empty(), Context, "the model samples nothing called {unused:?}");
    Ok(result)
}
