//! Putting off a function that can't be captured for all sizes, until the graph runs.

use std::fmt;
use std::sync::Arc;

use overdub_core::context::{Handle, Outputs};
use overdub_core::op::{Op, Spec, apply};
use overdub_core::size::Guard;
use overdub_core::{Adapt, Device, ErrorKind, Result, Size, Tensor, ensure};

use crate::capture::{Recorder, example_of};
use crate::graph::is_plain;

type Function = Arc<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

/// Calls `function(inputs)` in a way that keeps a captured graph valid for other sizes and values.
///
/// If `function` reads elements of its inputs, or reads a size that varies as a plain number, it becomes one op
/// that calls it each time that the graph runs. The sizes of its results then depend on values. It may use no
/// tensor but its inputs and plain constants, and it may be called more than once during capture.
///
/// ```
/// use overdub::prelude::*;
///
/// let up_to = overdub::compile(|n: &Tensor| {
///     let count = |n: &[Tensor]| Ok(vec![Tensor::arange(n[0].item::<i64>()?)?]);
///     overdub::graph::deferrable("count", &[n.clone()], count)?[0].sum_all()
/// });
/// assert_eq!(up_to.call(&Tensor::from_vec(vec![4i64], [])?)?.item::<i64>()?, 6);
/// assert_eq!(up_to.call(&Tensor::from_vec(vec![5i64], [])?)?.item::<i64>()?, 10);
/// assert_eq!(up_to.compilations(), 1);
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn deferrable(
    name: &'static str,
    inputs: &[Tensor],
    function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let Some(recorder) = Recorder::current() else { return function(inputs) };
    let is_costly = |guard: &Guard| {
        guard.fixes_a_size() || (guard.formula().depends_on_values() && !guard.is_check())
    };
    let is_general = |outcome: &Result<_>, guards: &[Guard]| match outcome {
        Ok(_) => !guards.iter().any(is_costly),
        Err(error) => error.kind() != ErrorKind::Captured,
    };
    if let Some(outcome) = recorder.attempt(|| function(inputs), is_general) {
        return outcome;
    }

    let examples = inputs.iter().map(example_of).collect::<Result<Vec<_>>>()?;
    let found = Handle::default().enter(|| function(&examples))?;
    let op = Deferred {
        name,
        function: Arc::new(function),
        slots: inputs.iter().map(Slot::of).collect(),
        results: found.iter().map(|y| expected(y, inputs.first())).collect(),
    };
    // An op's inputs must be on one device.
    let varying = Vec::from_iter(inputs.iter().filter(|x| !is_plain(x)).cloned());
    let device = varying.iter().map(Tensor::device).find(|&device| *device != Device::cpu());
    let varying = varying.to(&device.cloned().unwrap_or_default())?;
    Ok(apply(&op, &Vec::from_iter(&varying))?.to_vec())
}

/// Returns the spec that a result is assumed to have at every call. An axis that has the first
/// input's constant size, as channels do, is assumed to keep it. If it doesn't, the function is
/// captured again with the new size.
fn expected(example: &Tensor, first_input: Option<&Tensor>) -> Spec {
    let same_rank = first_input.filter(|x| x.rank() == example.rank());
    let mut given = same_rank.into_iter().flat_map(|x| x.dims());
    Spec::like(example).map_sizes(|size| {
        if given.next().is_some_and(|given| given.is(size)) { size } else { Size::UNKNOWN }
    })
}

/// Where the function gets one of its inputs from.
#[derive(Clone)]
enum Slot {
    Constant(Tensor),
    /// The op's next input, on this device.
    Input(Device),
}

impl Slot {
    fn of(x: &Tensor) -> Self {
        if is_plain(x) { Self::Constant(x.uncounted()) } else { Self::Input(x.device().clone()) }
    }
}

/// A composite op whose decomposition is only known when it runs.
#[derive(Clone)]
pub(crate) struct Deferred {
    name: &'static str,
    function: Function,
    slots: Vec<Slot>,
    results: Vec<Spec>,
}

impl fmt::Debug for Deferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Deferred").field(&self.name).finish()
    }
}

impl Op for Deferred {
    fn name(&self) -> &str {
        self.name
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let count = self.slots.iter().filter(|slot| matches!(slot, Slot::Input(_))).count();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        Ok(self.results.iter().cloned().collect())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let mut given = 0..;
        let arguments = self.slots.iter().map(|slot| match slot {
            Slot::Constant(tensor) => Ok(tensor.clone()),
            Slot::Input(device) => inputs[given.next().unwrap_or_default()].to(device),
        });
        let results = (self.function)(&arguments.collect::<Result<Vec<_>>>()?)?;
        let fits = |(y, spec): (&Tensor, &Spec)| {
            let is_expected = |(found, size): (&Size, &Size)| size.is_unknown() || found == size;
            (y.dtype(), y.rank()) == (spec.dtype(), spec.dims().len())
                && y.dims().iter().zip(spec.dims()).all(is_expected)
        };
        ensure!(
            results.len() == self.results.len() && results.iter().zip(&self.results).all(fits),
            Guard,
            "its results {results:?} aren't like those that it gave when it was captured"
        );
        Ok(Some(results.into_iter().collect()))
    }
}
