//! L-BFGS, which estimates the loss's curvature from its last few steps.

use std::collections::{BTreeMap, VecDeque};

use overdub_core::op::function;
use overdub_core::{Adapt, DType, Error, ErrorKind, Result, Tensor, ensure, ops, value_and_grad};

use super::check_size;
use super::line_search::{LineSearch, Trial};
use super::progress::ByPath;
use super::step::beside;
use super::step::{as_reals, from_reals};

/// A step along which the slope grew by no more than this says nothing reliable about the curvature.
const LEAST_CURVATURE: f64 = 1e-10;

/// Limited-memory BFGS with a strong Wolfe line search, for a smooth loss that is the same at every
/// evaluation. It has the defaults and the iterates of PyTorch's `LBFGS(line_search_fn="strong_wolfe")`.
///
/// It keeps two copies of the parameters for each step of its [`history`](Self::history). It decides on the
/// host when to stop, so it can't be compiled, though [its loss can](Self::step_with).
///
/// ```
/// use overdub::optim::Lbfgs;
/// use overdub::prelude::*;
///
/// let rosenbrock = |(x, y): &(Tensor, Tensor)| {
///     ((y - x.square())?.square()? * 100)? + (1.0 - x)?.square()
/// };
/// let mut point = (Tensor::full([], -1.2, DType::F64)?, Tensor::ones([], DType::F64)?);
/// let loss = Lbfgs::new().iterations(100).step(&mut point, rosenbrock)?;
/// assert!(loss < 1e-8 && (point.0.item::<f64>()? - 1.0).abs() < 1e-3);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Lbfgs {
    rate: f64,
    iterations: usize,
    evaluations: Option<usize>,
    history: usize,
    gradient_tolerance: f64,
    change_tolerance: f64,
    memory: Memory,
}

/// What L-BFGS knows of the loss. Each vector has all the parameters, in the order of their paths.
#[derive(Clone, Debug, Default)]
struct Memory {
    /// Each step with the change in the gradient across it, oldest first.
    pairs: VecDeque<Pair>,
    /// The last step and the gradient at its start, which make a pair once the next gradient is known.
    last: Option<[Tensor; 2]>,
}

#[derive(Clone, Debug)]
struct Pair {
    step: Tensor,
    change: Tensor,
    /// The dot product of those two.
    curvature: f64,
}

/// The loss and its gradient, as a function of a vector.
type Objective<'a> = dyn FnMut(&Tensor) -> Result<(f64, Tensor)> + 'a;

impl Default for Lbfgs {
    fn default() -> Self {
        Self::new()
    }
}

impl Lbfgs {
    /// An optimiser that knows nothing of the loss yet.
    pub fn new() -> Self {
        Self {
            rate: 1.0,
            iterations: 20,
            evaluations: None,
            history: 100,
            gradient_tolerance: 1e-7,
            change_tolerance: 1e-9,
            memory: Memory::default(),
        }
    }

    /// The first length that each line search tries. The default is 1.
    pub fn rate(self, rate: f64) -> Self {
        Self { rate, ..self }
    }

    /// The most iterations in one [`step`](Self::step). The default is 20.
    pub fn iterations(self, iterations: usize) -> Self {
        Self { iterations, ..self }
    }

    /// A step stops once it has evaluated the loss this often, or once more to end a line search. The
    /// default is 1.25 times the iterations.
    pub fn evaluations(self, evaluations: usize) -> Self {
        Self { evaluations: Some(evaluations), ..self }
    }

    /// How many past iterations the curvature is estimated from. The default is 100.
    pub fn history(self, history: usize) -> Self {
        Self { history, ..self }
    }

    /// A step stops once no element of the gradient is larger than this. The default is 10⁻⁷.
    pub fn gradient_tolerance(self, gradient_tolerance: f64) -> Self {
        Self { gradient_tolerance, ..self }
    }

    /// A step stops once an iteration changes the loss, or every parameter, by less than this. The
    /// default is 10⁻⁹.
    pub fn change_tolerance(self, change_tolerance: f64) -> Self {
        Self { change_tolerance, ..self }
    }

    /// Runs up to [`iterations`](Self::iterations) on the parameters of `model`, and returns the loss where
    /// it stopped. The next step goes on from what this one has learnt.
    ///
    /// It is an error if the loss or its gradient isn't finite at the start. Further on, the line search
    /// backs away from such a point. Running state moves only in the first evaluation, and after an error
    /// nothing else has changed.
    #[track_caller]
    pub fn step<M: Adapt>(
        &mut self,
        model: &mut M,
        mut loss: impl FnMut(&M) -> Result<Tensor>,
    ) -> Result<f64> {
        self.step_with(model, |model| value_and_grad(model, &mut loss))
    }

    /// Like [`step`](Self::step), but the function also gives the gradient, as [`value_and_grad`] does. So
    /// it may be a compiled one.
    #[track_caller]
    pub fn step_with<M: Adapt>(
        &mut self,
        model: &mut M,
        mut loss_and_gradient: impl FnMut(&M) -> Result<(Tensor, M)>,
    ) -> Result<f64> {
        let parameters = model.parameters()?;
        let start = function("lbfgs", &[], || {
            self.check(&parameters).and_then(|()| joined(&parameters, &parameters))
        })?;
        let mut evaluate = |model: &M| {
            let (loss, gradients) = loss_and_gradient(model)?;
            Ok((number(&loss)?, joined(&gradients.tensors()?, &parameters)?))
        };
        let (loss, gradient) = evaluate(model)?;
        let mut memory = function("lbfgs", &[], || {
            let is_finite = loss.is_finite() && largest(&gradient)?.is_finite();
            ensure!(is_finite, Invalid, "the loss, which is {loss}, or its gradient isn't finite");
            self.memory.beside(&start)
        })?;
        let mut objective = |point: &Tensor| evaluate(&with_vector(model, &parameters, point)?);
        let (end, loss) = self.minimize(&mut memory, start, (loss, gradient), &mut objective)?;
        (*model, self.memory) = (with_vector(model, &parameters, &end)?, memory);
        Ok(loss)
    }

    fn check(&self, parameters: &ByPath) -> Result<()> {
        check_size("learning rate", self.rate)?;
        check_size("gradient's tolerance", self.gradient_tolerance)?;
        check_size("change's tolerance", self.change_tolerance)?;
        ensure!(self.history > 0, Invalid, "the history must hold at least one step");
        ensure!(
            !parameters.values().any(|x| x.storage().is_placeholder()),
            Captured,
            "L-BFGS can't be compiled; compile the loss and its gradient, and give that to `step_with`"
        );
        ensure!(parameters.values().any(|x| !x.is_empty()), Invalid, "there are no parameters");
        Ok(())
    }

    /// Iterates from `point`, where the loss and its gradient are known. Returns the last point and its loss.
    fn minimize(
        &self,
        memory: &mut Memory,
        mut point: Tensor,
        (mut loss, mut gradient): (f64, Tensor),
        objective: &mut Objective<'_>,
    ) -> Result<(Tensor, f64)> {
        let most_evaluations = self.evaluations.unwrap_or(self.iterations.saturating_mul(5) / 4);
        let mut evaluations = 1;
        for _ in 0..self.iterations {
            if largest(&gradient)? <= self.gradient_tolerance {
                break;
            }
            let first_length = match memory.last.take() {
                Some([step, earlier]) => {
                    memory.learn(Pair::new(step, (&gradient - earlier)?)?, self.history);
                    self.rate
                }
                // Nothing is known of the loss's scale yet, so the first step is kept short.
                None => self.rate / number(&gradient.abs()?.sum_all()?)?.max(1.0),
            };
            let direction = memory.direction(&gradient)?;
            let slope = number(&dot(&gradient, &direction)?)?;
            if slope > -self.change_tolerance {
                memory.last = Some([gradient.full_like(0)?, gradient]);
                break;
            }

            let spare_trials = most_evaluations.saturating_sub(evaluations);
            let evaluate = &mut |length: f64| {
                evaluations += 1;
                let (loss, gradient) = objective(&(&point + &direction * length)?)?;
                let slope = number(&dot(&gradient, &direction)?)?;
                let is_finite = loss.is_finite() && slope.is_finite();
                let (loss, slope) =
                    if is_finite { (loss, slope) } else { (f64::INFINITY, f64::NAN) };
                Ok(Trial { length, loss, slope, gradient })
            };
            let (start, reach) = (
                Trial { length: 0.0, loss, slope, gradient: gradient.clone() },
                largest(&direction)?,
            );
            let least_width = self.change_tolerance / reach;
            let found =
                LineSearch { start, evaluate, spare_trials, least_width }.run(first_length)?;

            let step = (direction * found.length)?;
            let has_settled = reach * found.length <= self.change_tolerance
                || (found.loss - loss).abs() < self.change_tolerance;
            point = (point + &step)?;
            memory.last = Some([step, gradient]);
            (loss, gradient) = (found.loss, found.gradient);
            if has_settled || evaluations >= most_evaluations {
                break;
            }
        }
        Ok((point, loss))
    }

    /// Returns what the optimiser has learnt, which [`checkpoint::save`](crate::checkpoint::save) can store.
    pub fn state(&self) -> BTreeMap<String, Tensor> {
        let pairs = self.memory.pairs.iter().map(|pair| [pair.step.clone(), pair.change.clone()]);
        let vectors = pairs.chain(self.memory.last.clone()).flatten();
        vectors.enumerate().map(|(place, vector)| (format!("lbfgs/{place}"), vector)).collect()
    }

    /// Restores the [`state`](Self::state) of an earlier optimiser, but none of its settings.
    pub fn restore(&mut self, state: &BTreeMap<String, Tensor>) -> Result<()> {
        let vectors = (0..state.len()).map(|place| state.get(&format!("lbfgs/{place}")).cloned());
        let vectors = vectors.collect::<Option<Vec<_>>>().filter(|vectors| vectors.len() % 2 == 0);
        let foreign =
            || Error::new(ErrorKind::Format, "this is the state of another kind of optimiser");
        let mut twos = vectors.ok_or_else(foreign)?.as_chunks::<2>().0.to_vec();
        let last = twos.pop();
        let pairs = twos.into_iter().map(|[step, change]| Pair::new(step, change));
        self.memory = Memory { pairs: pairs.collect::<Result<_>>()?, last };
        Ok(())
    }
}

impl Pair {
    fn new(step: Tensor, change: Tensor) -> Result<Self> {
        Ok(Self { curvature: number(&dot(&step, &change)?)?, step, change })
    }
}

impl Memory {
    /// Returns a copy on the device and in the type of `point`, whose length its vectors must have.
    fn beside(&self, point: &Tensor) -> Result<Self> {
        let moved = |pair: &Pair| {
            let [step, change] = [beside(&pair.step, point)?, beside(&pair.change, point)?];
            Ok(Pair { step, change, curvature: pair.curvature })
        };
        let last = self.last.adapt(|leaf| beside(leaf.tensor(), point))?;
        Ok(Self { pairs: self.pairs.iter().map(moved).collect::<Result<_>>()?, last })
    }

    fn learn(&mut self, pair: Pair, history: usize) {
        if pair.curvature > LEAST_CURVATURE {
            self.pairs.push_back(pair);
            self.pairs.drain(..self.pairs.len().saturating_sub(history));
        }
    }

    /// Returns `-H⁻¹ × gradient` for the estimated Hessian `H`, by the two-loop recursion. It never
    /// waits for a device.
    fn direction(&self, gradient: &Tensor) -> Result<Tensor> {
        let (mut direction, mut shares) = ((-gradient)?, Vec::new());
        for Pair { step, change, curvature } in self.pairs.iter().rev() {
            let share = (dot(step, &direction)? / *curvature)?;
            direction = (direction - change * &share)?;
            shares.push(share);
        }
        if let Some(Pair { change, curvature, .. }) = self.pairs.back() {
            direction = (direction * (*curvature / dot(change, change)?))?;
        }
        for (Pair { step, change, curvature }, share) in self.pairs.iter().zip(shares.iter().rev())
        {
            let excess = (share - dot(change, &direction)? / *curvature)?;
            direction = (direction + step * excess)?;
        }
        Ok(direction)
    }
}

fn dot(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    (a * b)?.sum_all()
}

fn number(scalar: &Tensor) -> Result<f64> {
    match scalar.dtype() {
        DType::F64 => scalar.item(),
        _ => scalar.promoted()?.item::<f32>().map(f64::from),
    }
}

/// The largest magnitude in a vector.
fn largest(vector: &Tensor) -> Result<f64> {
    number(&vector.abs()?.max(0)?)
}

/// Joins the tensors at the paths of `parameters` into one vector. That is `f64` if any parameter is, and
/// otherwise `f32`.
fn joined(tensors: &ByPath, parameters: &ByPath) -> Result<Tensor> {
    let is_double = parameters.values().any(|x| x.dtype().real() == DType::F64);
    let part = |(path, parameter): (&String, &Tensor)| {
        let found = tensors.get(path).filter(|found| found.shape() == parameter.shape());
        let missing =
            || Error::new(ErrorKind::Invalid, format!("`{path}` has no gradient of its shape"));
        let reals = as_reals(found.ok_or_else(missing)?)?;
        reals.reshape([reals.len()])?.cast(if is_double { DType::F64 } else { DType::F32 })
    };
    ops::concat(parameters.iter().map(part).collect::<Result<Vec<_>>>()?, 0)
}

/// Returns a copy of `model` whose parameters are the parts of a vector that is laid out as by [`joined`].
fn with_vector<M: Adapt>(model: &M, parameters: &ByPath, vector: &Tensor) -> Result<M> {
    let len = |x: &Tensor| Ok(as_reals(x)?.len());
    let parts = vector.split(0, parameters.values().map(len).collect::<Result<Vec<_>>>()?)?;
    let parts = BTreeMap::from_iter(parameters.keys().map(String::as_str).zip(parts));
    model.adapt(|leaf| match (leaf.tensor(), parts.get(leaf.path())) {
        (old, Some(part)) => {
            from_reals(part.reshape(as_reals(old)?.shape())?.cast(old.dtype().real())?, old)
        }
        (old, None) => Ok(old.clone()),
    })
}
