//! Converting to and from 8-bit levels, and their products.

use std::sync::Arc;

use overdub_kernels::Window;
use overdub_kernels::conv::Problem;
use overdub_kernels::conv::integer::{self, Destination, Requantization, Step, Weights};
use overdub_kernels::quantize::{self, Values};

use super::images::{channels_last, weight_order};
use super::memory::{Dense, Unwritten, dense};
use super::packed::{Purpose, kept};
use crate::backend::Task;
use crate::op::{Grid, IntegerProduct, IntegerStep, Outputs, exactly};
use crate::{Result, Tensor};

/// An image or a matrix, with each pixel's or row's elements together.
enum Operand<'a> {
    Floats(Dense<'a, f32>),
    Levels(Dense<'a, u8>, quantize::Grid),
}

impl<'a> Operand<'a> {
    fn of(x: &'a Tensor, grid: Option<Grid>) -> Result<Self> {
        let order = channels_last(x.rank());
        Ok(match grid.filter(|_| !x.dtype().is_float()) {
            Some(grid) => Self::Levels(dense(x, &order)?, grid.kernel()),
            None => Self::Floats(dense(x, &order)?),
        })
    }

    fn values(&self) -> Values<'_> {
        match self {
            Self::Floats(values) => Values::Floats(values),
            Self::Levels(levels, grid) => Values::Levels(levels, *grid),
        }
    }
}

/// Runs `Quantize` or `Dequantize`, if it has one grid of `f32`s whose scale has a finite reciprocal.
pub(super) fn convert(task: &mut Task<'_>) -> Result<Option<Outputs>> {
    let [x, scale, zero] = exactly(task.inputs())?;
    let Some(grid) =
        Grid::read(scale, zero).map(Grid::kernel).filter(|grid| grid.scale.is_normal())
    else {
        return Ok(None);
    };
    let order = x.layout().order();
    let result = Unwritten::new(task, 0, &order)?;
    if x.dtype().is_float() {
        let values = dense(x, &order)?;
        return result.write(|bytes| quantize::quantize(grid, &values, bytes)).map(Some);
    }
    let bytes = dense(x, &order)?;
    result.write(|values| quantize::dequantize(grid, &bytes, values)).map(Some)
}

/// Runs the op, unless it is empty or its input's scale has no finite reciprocal.
pub(super) fn product(op: &IntegerProduct, task: &mut Task<'_>) -> Result<Option<Outputs>> {
    let (factors, rest) = task.inputs().split_at(IntegerProduct::FACTORS);
    let (x, weights) = (factors[0], factors[3]);
    let is_usable = |grid: &Grid| !x.dtype().is_float() || (grid.scale as f32).is_normal();
    let Some(grid) = Grid::read(factors[1], factors[2]).filter(is_usable) else { return Ok(None) };
    if x.is_empty() || weights.is_empty() {
        return Ok(None);
    }
    let problem = match &op.convolution {
        Some(convolution) => convolution.problem()?.0,
        None => {
            Problem::new(1, [x.shape()[1], weights.shape()[1]], 1, &[Window::new(x.shape()[0], 1)])?
        }
    };
    let zeros = dense::<i8>(factors[4], &[0])?;
    let zeros = if zeros.iter().all(|&zero| zero == 0) { &[] } else { &*zeros };
    let pack = || {
        let order =
            if op.convolution.is_some() { weight_order(weights.rank()) } else { [0, 1][..].into() };
        Ok(Weights::pack(&problem, &dense::<i8>(weights, &order)?, !zeros.is_empty())?)
    };
    let packed = kept(weights, Purpose::IntegerProduct, pack)?
        .filter(|kept| kept.suit(&problem, !zeros.is_empty()));
    let packed = packed.map_or_else(|| pack().map(Arc::new), Ok)?;

    let (input, mut result) =
        (Operand::of(x, Some(grid))?, Unwritten::new(task, 0, &channels_last(x.rank()))?);
    let run = |to: Destination<'_>| {
        integer::forward(&problem, (input.values(), grid.kernel()), (&packed, zeros), to)
    };
    let [scales, biases, terms @ ..] = rest else {
        run(Destination::Sums(result.elements()))?;
        return Ok(Some(result.finish().into()));
    };
    let grids = op
        .steps
        .iter()
        .filter_map(|step| if let IntegerStep::Add(grid) = step { Some(*grid) } else { None });
    let terms = terms
        .iter()
        .zip(grids)
        .map(|(term, grid)| Operand::of(term, grid))
        .collect::<Result<Vec<_>>>()?;
    let mut terms = terms.iter();
    let steps = Vec::from_iter(op.steps.iter().filter_map(|step| match step {
        IntegerStep::Activate(epilogue) => epilogue.activation_kernel().map(Step::Activate),
        IntegerStep::Round(grid) => Some(Step::Round(grid.kernel())),
        IntegerStep::Add(_) => terms.next().map(|term| Step::Add(term.values())),
    }));
    let (scales, biases) = (dense::<f32>(scales, &[0])?, dense::<f32>(biases, &[0])?);
    let requantization = Requantization { scales: &scales, biases: &biases, steps: &steps };
    run(match op.output {
        Some(grid) => Destination::Levels(requantization, result.elements(), grid.kernel()),
        None => Destination::Floats(requantization, result.elements()),
    })?;
    Ok(Some(result.finish().into()))
}
