//! Running element-wise ops, reductions and norms, alone or as a [`Fusion`], in as few kernels as possible.
//!
//! Each op adds its formula to a circuit, and nothing is launched until a reduction or the end needs it.

use overdub_core::op::*;
use overdub_core::{ErrorKind, Result, Tensor};

use super::circuit::{Circuit, Wire};
use super::fold::Fold;
use super::fold_kernel::Domain;
use super::streams::stride;
use super::{
    Job, cross_entropy, elementwise, features, norms, optim, order, reduce, row_kernel, wide,
};

/// The most buffers that a kernel binds besides an op's inputs and results, for its statistics.
const STATISTICS: usize = 4;

/// Adds an op's formula, given its operands and its results' specs, and returns the results.
type Formula<'a> = Box<dyn Fn(&mut Builder<'_>, &[Wire], &[Spec]) -> Result<Vec<Wire>> + 'a>;

/// Returns an op's formula, if each element of its results follows from the same one of its inputs.
fn elementwise_formula(op: &dyn Op) -> Option<Formula<'_>> {
    if let Some(op) = op.downcast_ref::<AdamStep>() {
        return Some(Box::new(|builder, x, _| Ok(optim::adam(op, &mut builder.circuit, x))));
    }
    if let Some(op) = op.downcast_ref::<SgdStep>() {
        return Some(Box::new(|builder, x, _| Ok(optim::sgd(op, &mut builder.circuit, x))));
    }
    let function = elementwise::function(op)?;
    Some(Box::new(move |builder, operands, specs| {
        let function = function.clone();
        Ok(vec![builder.circuit.computed(specs[0].dtype(), operands, move |x| function(x))])
    }))
}

/// Returns the formula of an op that passes over the shape of its first input.
fn reducing_formula(op: &dyn Op) -> Option<Formula<'_>> {
    macro_rules! formulas {
        ($($op:ty => $formula:path,)*) => {$(
            if let Some(op) = op.downcast_ref::<$op>() {
                return Some(Box::new(|builder, operands, specs| $formula(op, builder, operands, specs)));
            }
        )*};
    }
    formulas! {
        Locate => reduce::locate,
        Softmax => reduce::softmax,
        SoftmaxGrad => reduce::softmax_grad,
        LogSumExp => reduce::log_sum_exp,
        ClassLosses => cross_entropy::losses,
        ClassLossesGrad => cross_entropy::gradient,
        Normalize => norms::normalize,
        BatchNorm => norms::batch_norm,
        BatchNormGrad => norms::batch_norm_grad,
        BatchMoments => norms::batch_moments,
        BatchNormParameterGrad => norms::batch_norm_parameter_grad,
        BatchNormInputGrad => norms::batch_norm_input_grad,
        LayerNorm => norms::layer_norm,
        LayerNormGrad => norms::layer_norm_grad,
    }
    let op = op.downcast_ref().filter(|op| reduce::has_fold(op))?;
    Some(Box::new(|builder, operands, specs| reduce::reduce(op, builder, operands, specs)))
}

/// Whether one element-wise kernel can write all of the op's results.
pub(super) fn runs_as_one_map(op: &dyn Op, job: Job<'_>) -> Result<bool> {
    let is_elementwise = match op.is::<Fusion>() {
        true => {
            let has_its_shape = |steps: Steps<'_>| {
                !steps.reduces && job.specs.iter().all(|spec| spec.shape() == steps.shape)
            };
            Steps::of(op, job)?.is_some_and(has_its_shape) && features::trusts_fusion(job)?
        }
        false => elementwise_formula(op).is_some(),
    };
    Ok(is_elementwise && job.fits(0))
}

struct Step<'a> {
    formula: Formula<'a>,
    operands: Vec<usize>,
    specs: Outputs<Spec>,
}

/// The steps of an op, which all pass over one shape. Values are numbered as in a [`Fusion`].
pub(super) struct Steps<'a> {
    steps: Vec<Step<'a>>,
    results: Vec<usize>,
    shape: Vec<usize>,
    reduces: bool,
}

impl<'a> Steps<'a> {
    /// Returns `None` if a step has no formula, or if the steps pass over different shapes.
    pub(super) fn of(op: &'a dyn Op, job: Job<'_>) -> Result<Option<Self>> {
        let count = job.inputs.len();
        let (steps, results): (Vec<_>, _) = match op.downcast_ref::<Fusion>() {
            Some(fusion) => {
                let steps = fusion.steps().map(|(op, operands)| (op, operands.to_vec()));
                (steps.zip(fusion.step_specs(job.inputs)?).collect(), fusion.results().to_vec())
            }
            None => {
                let step = ((op, (0..count).collect()), job.specs.iter().cloned().collect());
                (vec![step], (count..count + job.specs.len()).collect())
            }
        };
        let mut shapes = Vec::from_iter(job.inputs.iter().map(|x| x.shape().to_vec()));
        let mut all = Self { steps: Vec::new(), results, shape: Vec::new(), reduces: false };
        for ((op, operands), specs) in steps {
            let (formula, shape) = match (elementwise_formula(op), reducing_formula(op)) {
                (Some(formula), _) => (formula, specs[0].shape()),
                (_, Some(formula)) => {
                    all.reduces = true;
                    (formula, &shapes[operands[0]][..])
                }
                _ => return Ok(None),
            };
            if !all.steps.is_empty() && all.shape != shape {
                return Ok(None);
            }
            all.shape = shape.to_vec();
            shapes.extend(specs.iter().map(|spec| spec.shape().to_vec()));
            all.steps.push(Step { formula, operands, specs });
        }
        Ok(Some(all))
    }

    /// Adds every step to a new circuit, whose first wires are the inputs. Returns the results' wires too.
    pub(super) fn build<'b>(&'b self, job: Job<'b>) -> Result<(Builder<'b>, Vec<Wire>)> {
        let mut builder =
            Builder { job, circuit: Circuit::default(), shape: &self.shape, results: Vec::new() };
        let mut values = Vec::from_iter(job.inputs.iter().map(|x| builder.circuit.stored(x)));
        for Step { formula, operands, specs } in &self.steps {
            let operands = Vec::from_iter(operands.iter().map(|&operand| values[operand]));
            let sums = operands
                .iter()
                .copied()
                .filter(|&wire| builder.circuit.column_term(wire).is_some());
            builder.store(&Vec::from_iter(sums))?;
            values.extend(formula(&mut builder, &operands, specs)?);
            builder.results =
                self.results.iter().filter_map(|&result| values.get(result).copied()).collect();
        }
        let results = builder.results.clone();
        Ok((builder, results))
    }
}

/// Runs an op that has a formula, or a fusion of such ops. It declines any other.
pub(super) fn run(op: &dyn Op, job: Job<'_>) -> Result<Option<Outputs>> {
    let Some(steps) = Steps::of(op, job)? else { return Ok(None) };
    // A composite's parts take fewer buffers each, and know what the statistics of nothing are.
    let has_room = job.fits(if steps.reduces { STATISTICS } else { 0 });
    let is_declined = !has_room || steps.reduces && steps.shape.contains(&0);
    if op.primitive().is_none() && is_declined
        || op.is::<Fusion>() && !features::trusts_fusion(job)?
    {
        return Ok(None);
    }
    let outputs = steps.build(job).and_then(|(mut builder, results)| {
        builder.store(&results)?;
        Ok(results.iter().map(|&wire| builder.tensor(wire).clone()).collect())
    });
    match outputs {
        // The statistics of several reductions may together exceed what one kernel can be given.
        Err(error) if error.kind() == ErrorKind::Unsupported && op.is::<Fusion>() => Ok(None),
        outputs => outputs.map(Some),
    }
}

/// Runs an op [as one map](runs_as_one_map), into tensors that may be its inputs.
pub(super) fn run_into(op: &dyn Op, job: Job<'_>, outputs: &[&Tensor]) -> Result<()> {
    let steps = Steps::of(op, job)?.expect("it has been accepted");
    let (builder, results) = steps.build(job)?;
    job.map_wires(&builder.circuit, &results, outputs)
}

/// A circuit whose computed wires all have one shape, with the means to launch parts of it.
pub(super) struct Builder<'a> {
    pub(super) job: Job<'a>,
    pub(super) circuit: Circuit<'static>,
    pub(super) shape: &'a [usize],
    /// The op's results that have been added so far.
    results: Vec<Wire>,
}

impl Builder<'_> {
    /// Returns the tensor of a wire that is in memory, as any is that has another shape than the circuit's.
    pub(super) fn tensor(&self, wire: Wire) -> &Tensor {
        self.circuit.tensor(wire).expect("it is an input, or has been stored")
    }

    /// Adds each element's index along an axis.
    pub(super) fn position(&mut self, axis: usize) -> Result<Wire> {
        self.circuit.position(self.shape, axis, self.job.device())
    }

    /// Pairs each wire that isn't in memory with a new tensor, which has the memory order of the inputs.
    fn destinations(&self, wires: impl Iterator<Item = Wire>) -> Result<Vec<(Wire, Tensor)>> {
        let mut wires = Vec::from_iter(wires.filter(|&wire| self.circuit.tensor(wire).is_none()));
        wires.sort_by_key(|wire| wire.0);
        wires.dedup();
        let reads = self.circuit.part(&wires).reads();
        let blank = |wire| self.job.blank_after(&reads, self.shape, self.circuit.dtype(wire));
        wires.into_iter().map(|wire| Ok((wire, blank(wire)?))).collect()
    }

    /// Writes these wires to memory, in one pass.
    fn store(&mut self, wires: &[Wire]) -> Result<()> {
        let (sums, wires): (Vec<_>, Vec<_>) =
            wires.iter().partition(|&&wire| self.circuit.column_term(wire).is_some());
        let (wires, mut tensors): (Vec<_>, Vec<_>) =
            self.destinations(wires.into_iter())?.into_iter().unzip();
        let outputs = Vec::from_iter(&tensors);
        if !sums.is_empty() || self.circuit.part(&wires).folds_rows() {
            let sums = self.job.map_rows(&self.circuit, self.shape, (&wires, &outputs), &sums)?;
            tensors.extend(sums);
        } else if !wires.is_empty() {
            self.job.map_wires(&self.circuit, &wires, &outputs)?;
        }
        wires.iter().chain(&sums).zip(&tensors).for_each(|(&wire, y)| self.circuit.store(wire, y));
        Ok(())
    }

    /// Launches a fold, whose results keep `axes` at size 1. The same pass writes the op's results so
    /// far, so that a later pass reads those in place of all that they are computed from.
    pub(super) fn fold(
        &mut self,
        operands: &[Wire],
        axes: &[usize],
        fold: &Fold,
    ) -> Result<Vec<Wire>> {
        if self.circuit.part(operands).folds_rows() {
            self.store(&[operands, &self.results].concat())?;
        }
        let is_plain = |&wire: &Wire| {
            self.circuit.column_term(wire).is_none() && !self.circuit.part(&[wire]).folds_rows()
        };
        let extras = self.destinations(self.results.iter().copied().filter(is_plain))?;
        let results = self.job.fold_wires(
            &self.circuit,
            operands,
            Domain { shape: self.shape, axes },
            fold,
            &extras,
        )?;
        extras.iter().for_each(|(wire, y)| self.circuit.store(*wire, y));
        Ok(results.iter().map(|y| self.circuit.stored(y)).collect())
    }

    /// Like [`fold`](Self::fold), for results that are only used beside the elements that they come
    /// from. If a kernel can hold each row, it folds them on the way, and nothing is launched now.
    pub(super) fn fold_along(
        &mut self,
        operands: &[Wire],
        axis: usize,
        fold: &Fold,
    ) -> Result<Vec<Wire>> {
        let leader = order::leader(&self.circuit.part(operands).reads(), self.shape);
        let is_contiguous = leader.is_none_or(|x| stride(x, self.shape, axis) == 1);
        let is_held =
            axis + 1 == self.shape.len() && is_contiguous && row_kernel::holds(self.shape[axis]);
        match is_held && features::trusts_rows(self.job)? {
            true => Ok(self.circuit.row_fold(operands, fold)),
            false => self.fold(operands, &[axis], fold),
        }
    }

    /// Sums two terms over every axis but the last, into results with this spec.
    pub(super) fn column_sums(&mut self, terms: [Wire; 2], spec: &Spec) -> Result<[Wire; 2]> {
        let dtype = spec.dtype();
        if self.circuit.part(&terms).folds_rows() {
            return Ok(terms.map(|term| self.circuit.column_sum(term, dtype)));
        }
        let fold = Fold::sums::<2>(wide(dtype)).giving([dtype; 2], |sums| [sums[0], sums[1]]);
        let sums = self.fold(&terms, &Vec::from_iter(0..self.shape.len() - 1), &fold)?;
        Ok([self.result(sums[0], spec)?, self.result(sums[1], spec)?])
    }

    /// Casts and reshapes what a [`fold`](Self::fold) gave, to be a result with this spec.
    pub(super) fn result(&mut self, folded: Wire, spec: &Spec) -> Result<Wire> {
        let y = self.job.conformed(self.tensor(folded), spec)?;
        Ok(self.circuit.stored(&y))
    }
}
