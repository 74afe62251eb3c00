//! Choosing one of the legacy API's algorithms for each convolution, and running it.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use overdub_core::op::{ConvPass, Convolution, Op};
use overdub_core::tuning::Timings;
use overdub_core::{Error, ErrorKind, Result, Tensor};
use overdub_gpu::driver::{Offer, Settings};

use super::pass::{Memory, Pass};
use super::problem::{Choice, Problem};
use super::trial::{convolution_name, sample_convolution, trial_settings};
use super::tuning::Measurements;
use super::{Dnn, Layout};
use crate::bindings::cudnn::cudnnHandle_t;
use crate::driver::{Cuda, queue};
use crate::lock;
use crate::trial::expect_matches_cpu;

/// An algorithm that cuDNN has accepted, with the size of its workspace in bytes.
pub(super) struct Plan {
    pass: Pass,
    choice: Choice,
    workspace: usize,
}

/// A problem, with its operands in cuDNN's order and its result.
struct Work<'a> {
    dnn: &'a Arc<Dnn>,
    offer: &'a Offer<'a, Cuda>,
    problem: Problem,
    tensors: [Tensor; 3],
    /// Where the timings go, if the problem is to be tuned.
    measurements: Option<&'a Measurements>,
}

/// Returns the shape of the result of `op`, whose operands are the first two of `inputs`.
pub(super) fn result_shape(op: &Convolution, inputs: &[&Tensor]) -> Result<Vec<usize>> {
    Ok(op.infer(&inputs[..2])?[0].shape().to_vec())
}

impl Dnn {
    /// Runs the offer's convolution, if cuDNN has passed its trial for that pass and type.
    pub(super) fn convolve(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        op: &Convolution,
    ) -> Result<Option<Tensor>> {
        let precision = self.precision(offer.inputs()[0].dtype());
        let trial = || {
            let (op, inputs) = sample_convolution(op, precision.dtype)?;
            expect_matches_cpu(offer, &op, &inputs, precision.tolerance(), |inputs| {
                self.run_convolution(offer, &op, inputs, trial_settings(), None).map(|(y, _)| y)
            })
        };
        if !offer.trusts(&convolution_name(op.pass, precision), trial)? {
            return Ok(None);
        }
        let (settings, measurements) = (Settings::current(), Measurements::current());
        let (y, choice) =
            self.run_convolution(offer, op, offer.inputs(), settings, measurements.as_ref())?;
        if choice.spreads_non_finite() {
            offer.spreads_non_finite();
        }
        Ok(Some(y))
    }

    /// Queues a convolution, and returns its result and its algorithm. Tensor cores prefer
    /// channels-last, so that layout is tried first for them. Plain arithmetic uses row-major.
    fn run_convolution(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        op: &Convolution,
        inputs: &[&Tensor],
        settings: Settings,
        measurements: Option<&Measurements>,
    ) -> Result<(Tensor, Choice)> {
        let (a, b, dtype) = (inputs[0], inputs[1], inputs[0].dtype());
        let shape = &result_shape(op, inputs)?[..];
        let (operands, output) = match op.pass {
            ConvPass::Forward => ([a, b], shape),
            ConvPass::InputGrad => ([b, a], a.shape()),
            ConvPass::WeightGrad => ([a, b], b.shape()),
        };
        let is_new = self.api.version.major >= 8;
        let uses_tensor_cores = self.uses_tensor_cores(self.precision(dtype));
        let first = (uses_tensor_cores && is_new).then_some(Layout::ChannelsLast);
        for layout in first.into_iter().chain([Layout::RowMajor]) {
            let problem = Problem {
                pass: op.pass,
                options: op.options.clone(),
                shapes: [op.input_shape(), op.weight.clone(), output.to_vec()],
                dtype,
                layout,
                uses_tensor_cores,
                is_deterministic: settings.is_deterministic,
                workspace_limit: settings.workspace_limit.unwrap_or(self.workspace_limit),
            };
            let known = lock(&self.plans).get(&problem).cloned();
            if let Some(None) = known {
                continue;
            }
            let [a, b] = operands.map(|x| layout.arrange(offer, x));
            let work = Work {
                dnn: self,
                offer,
                problem,
                tensors: [a?, b?, layout.blank(offer, shape, dtype)?],
                measurements,
            };
            if let Some(choice) = work.run(known.flatten())? {
                let [.., result] = work.tensors;
                return Ok((result, choice));
            }
        }
        Err(Error::new(ErrorKind::Unsupported, "cuDNN has no algorithm for it"))
    }
}

impl Work<'_> {
    /// Tries each algorithm, and returns the first that runs. That one is cached, unless a better
    /// one failed only for lack of memory.
    fn run(&self, mut known: Option<Arc<Plan>>) -> Result<Option<Choice>> {
        if let Some(measurements) = self.measurements
            && !measurements.has(&self.problem)
        {
            self.offer.offer_again();
            // If measuring fails, the problem runs as it would without tuning.
            if let Some(timings) = self.measure() {
                measurements.add(self.dnn, timings);
            }
            known = None;
        }
        let is_first = known.is_none();
        let others = std::iter::once_with(|| self.plans()).flatten();
        let (mut winner, mut lacked_memory) = (None, false);
        for plan in known.into_iter().chain(others) {
            match self.attempt(&plan) {
                Ok(()) => winner = Some(plan),
                Err(error) if error.kind() == ErrorKind::Unsupported => continue,
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory && !self.problem.is_deterministic =>
                {
                    lacked_memory = true;
                    self.offer.offer_again();
                    continue;
                }
                Err(error) => return Err(error),
            }
            break;
        }
        if is_first && !lacked_memory {
            lock(&self.dnn.plans).insert(self.problem.clone(), winner.clone());
        }
        Ok(winner.map(|plan| plan.choice))
    }

    fn pass(&self, on_tensor_cores: bool) -> Result<Pass> {
        Pass::new(self.dnn.api, &self.problem, on_tensor_cores)
    }

    /// Returns the usable algorithms that cuDNN's heuristics suggest. cuDNN leaves out tensor cores
    /// unless the convolution descriptor asks for them.
    fn suggestions(&self) -> Vec<Choice> {
        let pass = self.pass(self.problem.uses_tensor_cores);
        let all = pass.and_then(|pass| self.dnn.with_handle(|dnn| pass.suggestions(dnn)));
        all.iter().flatten().filter_map(|result| self.problem.admitted(result)).collect()
    }

    /// Returns the plans that fit the workspace limit: first any tuned winner, and then cuDNN's
    /// suggestions.
    fn plans(&self) -> impl Iterator<Item = Arc<Plan>> {
        let winner = self.dnn.winner(&self.problem);
        winner.into_iter().chain(self.suggestions()).filter_map(|choice| {
            let pass = self.pass(choice.on_tensor_cores).ok()?;
            // The workspace size in a suggestion isn't always for the math type that we ask for.
            let workspace =
                self.dnn.with_handle(|dnn| pass.workspace_bytes(dnn, choice.number())).ok()?;
            (workspace <= self.problem.workspace_limit)
                .then(|| Arc::new(Plan { pass, choice, workspace }))
        })
    }

    fn queue(
        &self,
        bytes: usize,
        call: impl Fn(cudnnHandle_t, Memory) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (workspace, dnn) = (self.offer.workspace(bytes)?, Arc::clone(self.dnn));
        let [a, b, c] = &self.tensors;
        queue(self.offer, [c, &workspace], [a, b], move |[c, workspace], [a, b]| {
            dnn.with_handle(|dnn| call(dnn, Memory([a, b, c, workspace], bytes)))
        })
    }

    fn attempt(&self, plan: &Arc<Plan>) -> Result<()> {
        let held = Arc::clone(plan);
        // SAFETY: The tensors were arranged for the problem.
        self.queue(plan.workspace, move |dnn, memory| unsafe {
            held.pass.run(dnn, held.choice.number(), memory)
        })
    }

    fn measure(&self) -> Option<Timings> {
        let (bytes, pass) = (
            self.plans().map(|plan| plan.workspace).max()?,
            self.pass(self.problem.uses_tensor_cores).ok()?,
        );
        let results = Arc::new(Mutex::default());
        let out = Arc::clone(&results);
        let measure = move |dnn, memory| {
            // SAFETY: The tensors were arranged for the problem.
            unsafe { pass.measure(dnn, memory) }.map(|all| *lock(&out) = all)
        };
        self.queue(bytes, measure).ok()?;
        let results = lock(&results);
        let times = results.iter().filter(|result| result.memory <= bytes).filter_map(|result| {
            let time = Duration::try_from_secs_f32(result.time / 1e3).ok()?;
            Some((self.problem.admitted(result)?.to_string(), time))
        });
        let default = self.suggestions().first()?.to_string();
        Some(Timings::new(&self.problem, default, times))
    }
}
