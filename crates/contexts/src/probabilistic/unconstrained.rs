//! A model as a smooth log density over all of ℝⁿ.

use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::{DType, ErrorKind, Result, Tensor, ensure, value_and_grad, within};

use super::distribution::Support;
use super::site::{Role, Site, trace};
use crate::{host, lock};

const ADVICE: &str = "use `metropolis` or `particles`";

/// Each sample's name and number of elements, in the order that they are drawn.
type Sites = Vec<(String, usize)>;

/// A context that takes the samples from a vector, each mapped onto its support.
struct Mapping {
    /// The unconstrained vector. With `None`, every element is taken as 0.
    position: Option<Tensor>,
    /// The sites so far, and the log Jacobian determinants of their maps.
    seen: Mutex<(Sites, Vec<Tensor>)>,
}

impl Context for Mapping {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let Some(site) = Site::of(call).filter(|site| site.role == Role::Drawn) else {
            return call.proceed();
        };
        let (spec, (sites, stretches)) = (&call.specs()[0], &mut *lock(&self.seen));
        let (start, len) = (sites.iter().map(|(_, len)| len).sum::<usize>(), host::len(spec));
        sites.push((site.name.clone(), len));
        let free = match self.position.as_ref().filter(|position| start + len <= position.len()) {
            Some(position) => position.slice(0, start..start + len)?.reshape(spec.shape())?,
            None => Tensor::zeros(spec.shape(), DType::F64)?,
        };
        let unit_stretch = || free.log_sigmoid() + (-&free)?.log_sigmoid()?;
        let support = site.family.support();
        ensure!(
            support != Support::Discrete,
            Unsupported,
            "`{}` is discrete, so it has no gradient; {ADVICE}",
            site.name
        );
        let (value, stretch) = match support {
            Support::Positive => (free.exp()?, Some(free.clone())),
            Support::Unit => (free.sigmoid()?, Some(unit_stretch()?)),
            Support::Between => {
                let (low, width) = (call.inputs()[0], (call.inputs()[1] - call.inputs()[0])?);
                ((low + free.sigmoid() * &width)?, Some((unit_stretch() + width.log()?)?))
            }
            _ => (free.clone(), None),
        };
        stretches.extend(stretch.map(|stretch| stretch.sum_all()).transpose()?);
        site.with_value(call, Role::Given, &value)
    }
}

pub(super) struct Density<'a, F> {
    model: &'a F,
    sites: Sites,
}

impl<'a, R, F: Fn() -> Result<R>> Density<'a, F> {
    fn mapped(model: &F, position: Option<&Tensor>) -> Result<(R, Sites, Vec<Tensor>)> {
        let mapping = Arc::new(Mapping { position: position.cloned(), seen: Mutex::default() });
        let result = within(Arc::clone(&mapping), model)?;
        let (sites, stretches) = std::mem::take(&mut *lock(&mapping.seen));
        Ok((result, sites, stretches))
    }

    /// Runs the model once to find its sites, so that a fault in the model isn't later mistaken for
    /// a bad position.
    pub(super) fn new(model: &'a F) -> Result<Self> {
        Ok(Self { model, sites: trace(|| Self::mapped(model, None))?.0.1 })
    }

    pub(super) fn len(&self) -> usize {
        self.sites.iter().map(|(_, len)| len).sum()
    }

    pub(super) fn result(&self, position: &[f64]) -> Result<R> {
        Ok(Self::mapped(self.model, Some(&Tensor::from_vec(position.to_vec(), [position.len()])?))?
            .0)
    }

    /// Returns the log density and its gradient. The log density is -∞ if either isn't finite, or
    /// if a parameter is out of range.
    pub(super) fn at(&self, position: &[f64]) -> Result<(f64, Vec<f64>)> {
        let outcome =
            value_and_grad(&Tensor::from_vec(position.to_vec(), [position.len()])?, |position| {
                let ((_, sites, stretches), trace) =
                    trace(|| Self::mapped(self.model, Some(position)))?;
                ensure!(
                    sites == self.sites,
                    Unsupported,
                    "which samples are drawn depends on their values; {ADVICE}"
                );
                stretches.iter().try_fold(trace.log_density()?, |sum, stretch| sum + stretch)
            });
        let (value, gradient) = match outcome {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                (f64::NAN, vec![0.0; position.len()])
            }
            outcome => outcome.and_then(|(value, gradient)| {
                Ok((host::values(&value)?[0], host::values(&gradient)?))
            })?,
        };
        let is_finite = gradient.iter().chain([&value]).all(|number| number.is_finite());
        Ok((if is_finite { value } else { f64::NEG_INFINITY }, gradient))
    }
}
