//! Searching for inputs that give a value or a gradient which isn't finite.
//!
//! A context sees how near each risky op's input is to the edge of its domain, and the search follows the
//! gradient of that distance.
//!
//! ```
//! use overdub::contexts::fuzz::Fuzz;
//! use overdub::prelude::*;
//!
//! let (low, high) = (Tensor::full([3], -5, DType::F32)?, Tensor::full([3], 5, DType::F32)?);
//! let finding = Fuzz::new().run(&low, &high, |x| (x - 1.25)?.square()?.sum_all()?.sqrt())?.unwrap();
//! assert_eq!(finding.input.to_vec::<f32>()?, [1.25; 3]);
//! assert!(Fuzz::new().run(&low, &high, |x| (x - 1.25)?.norm(..))?.is_none());
//! # Ok::<(), overdub::Error>(())
//! ```

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{Binary, Convolution, MatMul, Math, Pooling, Primitive};
use overdub_core::random::Generator;
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure, value_and_grad, vjp, within};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::debug::CheckFinite;
use crate::host::{flattened, unflattened, values};
use crate::lock;
use crate::symbolic::only_moves;

/// The most descent steps from one starting point towards the edge of one op's domain.
const STEPS: usize = 12;
/// The step lengths to try, as multiples of the step that would reach the edge if the distance were
/// linear. A factor of 2 is right for a quadratic distance.
const STRETCHES: [f64; 4] = [2.0, 1.0, 8.0, 1e6];

/// A search, which gives the same outcome for the same seed.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fuzz {
    seed: u64,
    trials: usize,
}

/// An input that breaks a function.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding<T> {
    /// The input, shrunk to be as simple as possible: zeros where they work, and otherwise short
    /// numbers.
    pub input: T,
    /// The op that went wrong, with its line.
    pub cause: String,
}

/// A context that records each risky op's margin: the distance of its input from the edge of its
/// domain, which is 0 or less at or beyond the edge.
#[derive(Default)]
struct Margins(Mutex<Vec<Tensor>>);

fn margin(call: Call<'_>) -> Result<Option<Tensor>> {
    let (op, inputs) = (call.op(), call.inputs());
    let Some(x) =
        inputs.first().filter(|_| inputs.iter().all(|x| x.dtype().is_float() && !x.is_empty()))
    else {
        return Ok(None);
    };
    let largest = match x.dtype() {
        DType::F64 => f64::MAX,
        DType::F16 => 65_504.0,
        _ => f32::MAX.into(),
    };
    let each = match op.primitive() {
        Some(Primitive::Math(Math::Exp | Math::Expm1)) => (largest.ln() + 1.0) - *x,
        Some(Primitive::Math(function)) if function.properties().least_input.is_finite() => {
            *x - function.properties().least_input
        }
        Some(Primitive::Binary(Binary::Pow)) => Ok((*x).clone()),
        Some(Primitive::Binary(Binary::Div | Binary::Quotient | Binary::Rem)) => inputs[1].abs(),
        _ => return Ok(None),
    };
    each?.min(..)?.to(&Device::cpu())?.cast(DType::F64).map(Some)
}

impl Context for Margins {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, margin) = (call.op(), margin(call)?);
        lock(&self.0).extend(margin);
        let is_safe = op.is::<Convolution>() || op.is::<MatMul>() || op.is::<Pooling>();
        if is_safe || only_moves(op) { call.proceed() } else { call.recurse() }
    }
}

struct Search<'a, T, F> {
    function: F,
    model: &'a T,
    low: Vec<f64>,
    high: Vec<f64>,
    seed: u64,
    trials_left: Cell<usize>,
}

impl<T: Adapt, U: Adapt, F: Fn(&T) -> Result<U>> Search<'_, T, F> {
    fn input(&self, point: &[f64]) -> Result<T> {
        unflattened(self.model, point, None)
    }

    /// Calls the function, with the same random numbers every time.
    fn call(&self, input: &T) -> Result<U> {
        Generator::new(self.seed).scope(|| (self.function)(input))
    }

    fn results(&self, point: &[f64]) -> Result<(U, T)> {
        let (value, pullback) = vjp(&self.input(point)?, |input| self.call(input))?;
        let gradient = pullback.apply_once(&value.adapt(|leaf| leaf.tensor().full_like(1))?)?;
        Ok((value, gradient))
    }

    /// Uses one trial to test whether the value or the gradient at `point` isn't finite. Returns
    /// false once no trials are left.
    fn breaks(&self, point: &[f64]) -> Result<bool> {
        let Some(left) = self.trials_left.get().checked_sub(1) else { return Ok(false) };
        self.trials_left.set(left);
        Ok(flattened(&self.results(point)?)?.iter().any(|value| !value.is_finite()))
    }

    fn margins(&self, input: &T) -> Result<Vec<Tensor>> {
        let margins = Arc::new(Margins::default());
        within(Arc::clone(&margins), || self.call(input))?;
        Ok(std::mem::take(&mut lock(&margins.0)))
    }

    /// Returns the margin of the risky op with index `op`, or infinity if the function takes
    /// another branch and doesn't reach it.
    fn margin(&self, input: &T, op: usize) -> Result<Tensor> {
        self.margins(input)?
            .get(op)
            .cloned()
            .map_or_else(|| Tensor::full([], f64::INFINITY, DType::F64), Ok)
    }

    /// Clamps a point to the bounds, and rounds it to the input's element types.
    fn inside(&self, point: impl Iterator<Item = f64>) -> Result<Vec<f64>> {
        let clamp = |(x, (&low, &high)): (f64, (&f64, &f64))| x.max(low).min(high);
        flattened(
            &self.input(&Vec::from_iter(point.zip(self.low.iter().zip(&self.high)).map(clamp)))?,
        )
    }

    /// Moves towards one op's edge, until the function breaks or it gets no nearer.
    fn descend(&self, mut point: Vec<f64>, op: usize) -> Result<Option<Vec<f64>>> {
        for _ in 0..STEPS {
            let (margin, slope) =
                value_and_grad(&self.input(&point)?, |input| self.margin(input, op))?;
            let (margin, slope) = (values(&margin)?[0], flattened(&slope)?);
            let (step, mut best) =
                (margin / slope.iter().map(|value| value * value).sum::<f64>(), (margin, None));
            for stretch in STRETCHES.into_iter().filter(|_| step.is_finite() && step > 0.0) {
                let next = self.inside(
                    point.iter().zip(&slope).map(|(x, slope)| x - stretch * step * slope),
                )?;
                if self.breaks(&next)? {
                    return Ok(Some(next));
                }
                let next_margin = values(&self.margin(&self.input(&next)?, op)?)?[0];
                best = if next_margin < best.0 { (next_margin, Some(next)) } else { best };
            }
            let Some(next) = best.1 else { break };
            point = next;
        }
        Ok(None)
    }

    fn find(&self) -> Result<Option<Vec<f64>>> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        for round in (0..).take_while(|_| self.trials_left.get() > 0) {
            // After the lowest corner, the highest and zero, a third of the starts are other corners.
            let start =
                self.inside(self.low.iter().zip(&self.high).map(|(&low, &high)| match round {
                    0..=2 => [low, high, 0.0][round],
                    _ if round % 3 == 0 => [low, high][usize::from(random.random::<bool>())],
                    _ => {
                        let share = random.random::<f64>();
                        low * (1.0 - share) + high * share
                    }
                }))?;
            if self.breaks(&start)? {
                return Ok(Some(start));
            }
            let ops = self.margins(&self.input(&start)?)?.len();
            if let Some(found) = (ops > 0)
                .then(|| self.descend(start, random.random_range(0..ops)))
                .transpose()?
                .flatten()
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Sets ever smaller blocks to zero, and then halves and rounds what is left, as long as it still breaks.
    fn shrink(&self, mut point: Vec<f64>) -> Result<Vec<f64>> {
        let len = point.len();
        let mut attempt = |block: std::ops::Range<usize>, simpler: &dyn Fn(f64) -> f64| {
            let next = self.inside(
                (0..len).map(|at| if block.contains(&at) { simpler(point[at]) } else { point[at] }),
            )?;
            let is_kept = next != point && self.breaks(&next)?;
            if is_kept {
                point = next;
            }
            Result::<_>::Ok(is_kept)
        };
        for size in
            std::iter::successors(Some(len.max(1)), |&size| (size > 1).then(|| size.div_ceil(2)))
        {
            for start in (0..len).step_by(size).take_while(|_| self.trials_left.get() > 0) {
                attempt(start..start + size, &|_| 0.0)?;
            }
        }
        for at in (0..len).take_while(|_| self.trials_left.get() > 0) {
            while attempt(at..at + 1, &|x| (x / 2.0).trunc())? {}
            for scale in [1.0, 10.0, 100.0, 1000.0] {
                if attempt(at..at + 1, &|x| (x * scale).round() / scale)? {
                    break;
                }
            }
        }
        Ok(point)
    }
}

impl Default for Fuzz {
    fn default() -> Self {
        Self::new()
    }
}

impl Fuzz {
    /// Creates a search with seed 0 and 1,000 trials.
    pub fn new() -> Self {
        Self { seed: 0, trials: 1000 }
    }

    /// Sets the seed, which decides the inputs that are tried.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the most inputs to try. As many trials again are used to shrink a finding.
    pub fn trials(self, trials: usize) -> Self {
        Self { trials, ..self }
    }

    /// Searches between two finite bounds for an input at which `function`, or the gradient of its
    /// sum, isn't finite. Tensors that aren't floats are taken from `low`. Finding none proves
    /// nothing.
    pub fn run<T: Adapt, U: Adapt>(
        self,
        low: &T,
        high: &T,
        function: impl Fn(&T) -> Result<U>,
    ) -> Result<Option<Finding<T>>> {
        let (model, [low, high]) = (low, crate::intervals::ends(low, high)?);
        ensure!(
            low.iter().chain(&high).all(|value| value.is_finite()),
            Invalid,
            "the bounds must be finite"
        );
        let search =
            Search { function, model, low, high, seed: self.seed, trials_left: self.trials.into() };
        let Some(point) = search.find()? else { return Ok(None) };
        search.trials_left.set(self.trials);
        let point = search.shrink(point)?;
        let error = within(CheckFinite::new(), || search.results(&point)).err();
        let cause = error
            .map_or("an infinite constant reaches the result".into(), |cause| cause.to_string());
        Ok(Some(Finding { input: search.input(&point)?, cause }))
    }
}
