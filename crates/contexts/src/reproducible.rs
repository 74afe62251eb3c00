//! The same bits at any thread count, on any instruction set, and in any order of a sum's terms.
//!
//! Each operand is cut into slices whose elements are small multiples of one power of two. Sums and products of
//! those are exact in `f64`, so the usual kernels may take them in any order (Ozaki, Ogita, Oishi and Rump, 2012).
//!
//! ```
//! use overdub::contexts::reproducible::Reproducible;
//! use overdub::prelude::*;
//!
//! let sum = |terms: [f32; 3]| within(Reproducible::new(), || Tensor::from_vec(terms.into(), [3])?.sum(0)?.item::<f32>());
//! assert_eq!([sum([1e8, 1.0, -1e8])?, sum([1e8, -1e8, 1.0])?], [1.0; 2]);
//! # Ok::<(), overdub::Error>(())
//! ```

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::*;
use overdub_core::tuning::{Algorithm, force};
use overdub_core::{DType, Device, Keep, Result, Tensor, ensure};

use crate::host::{self, precision};
use crate::symbolic::only_moves;

/// A sum keeps each term down to this many bits below the last bit of its largest term.
const EXTRA_BITS: u32 = 16;
/// Beyond 2 to this power, or below its inverse, the products of slices could leave `f64`'s range.
const MAX_EXPONENT: i32 = 400;

/// A context in which floats on the CPU don't depend on how a kernel shares out its work. Put it around `grad`,
/// so that it sees the backward pass too.
///
/// Sums, products and convolutions are at least as accurate as usual, relative to their largest terms. Functions
/// such as `exp` are computed in portable `f64`, and other composites run as their parts.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Reproducible;

impl Reproducible {
    /// Creates the context, which has no settings.
    pub fn new() -> Self {
        Self
    }
}

/// Returns a portable implementation of an element-wise op of one or two operands, if its kernels
/// are only approximate.
fn portable(op: &dyn Op) -> Option<Box<dyn Fn(f64, f64) -> f64>> {
    match op.primitive()? {
        Primitive::Math(&function) if function.properties().accuracy == Accuracy::Approximate => {
            Some(Box::new(move |x, _| function.portable(x)))
        }
        Primitive::Binary(Binary::Pow) => Some(Box::new(libm::pow)),
        _ => None,
    }
}

/// Returns the convolution in an op that only adds a bias to it. The two are rounded once, together.
fn biased_convolution(op: &dyn Op) -> Option<&Convolution> {
    op.downcast_ref::<Fused>().filter(|fused| *fused.epilogue() == Epilogue::BIAS)?.convolution()
}

/// For an op that is linear in each operand, returns the most terms in one result, and the axes of
/// each operand that are summed over.
fn sums(op: &dyn Op, inputs: &[&Tensor]) -> Option<(usize, Vec<Vec<usize>>)> {
    let (shape, last) = (inputs.first()?.shape(), inputs[0].rank().saturating_sub(1));
    let but = |kept: usize| Vec::from_iter((0..=last).filter(|&axis| axis != kept));
    if let Some(Reduce { reduction: Reduction::Sum, axes, .. }) = op.downcast_ref() {
        Some((axes.iter().map(|&axis| shape[axis]).product(), vec![axes.clone()]))
    } else if let Some(&Scatter { axis, .. }) = op.downcast_ref() {
        Some((shape[axis], vec![vec![axis]]))
    } else if matches!(op.downcast_ref(), Some(MatMul { promotes: false, .. })) {
        Some((shape[last], vec![vec![last], vec![last - 1]]))
    } else {
        let Convolution { pass, weight, .. } = op.downcast_ref().or(biased_convolution(op))?;
        let filter = weight[2..].iter().product::<usize>();
        Some(match pass {
            ConvPass::Forward => (weight[1] * filter, vec![but(0), but(0)]),
            ConvPass::InputGrad => (weight[0] * filter, vec![but(0), but(1)]),
            ConvPass::WeightGrad => (inputs[1].len() / weight[0].max(1), vec![but(1), but(1)]),
        })
    }
}

/// Splits finite `f64`s into `count` slices that sum to them. Along `axes`, a slice's elements are
/// multiples of one power of two, and at most `2^bits` times that power.
fn slices(x: &Tensor, axes: &[usize], bits: u32, count: u32) -> Result<Vec<Tensor>> {
    let largest = x.abs()?.max(Keep(axes.to_vec()))?;
    let exponents =
        Vec::from_iter(largest.to_vec()?.into_iter().map(|magnitude| libm::frexp(magnitude).1));
    let is_in_range = exponents.iter().all(|exponent| exponent.abs() <= MAX_EXPONENT);
    ensure!(
        is_in_range,
        Unsupported,
        "reproducible sums take values from 2^-{MAX_EXPONENT} to 2^{MAX_EXPONENT}"
    );
    let mut rest = x.clone();
    let slice = |number: u32| {
        // Adding this rounds to the slice's last bit.
        let shift =
            |exponent: &i32| libm::ldexp(1.5, exponent + 52 - (bits * number).cast_signed());
        let shifts = Tensor::from_vec(exponents.iter().map(shift).collect(), largest.shape())?;
        let slice = ((&rest + &shifts) - &shifts)?;
        if number < count {
            rest = (&rest - &slice)?;
        }
        Ok(slice)
    };
    (1..=count).map(slice).collect()
}

/// Wraps an op to compute it reproducibly. The derivative is that of the wrapped op.
#[derive(Clone, Debug)]
struct Exact(Box<dyn Op>);

impl Exact {
    fn sum(&self, inputs: &[&Tensor], terms: usize, axes: &[Vec<usize>]) -> Result<Tensor> {
        let (op, inputs, bias) = match (biased_convolution(&*self.0), inputs) {
            (Some(convolution), [factors @ .., bias]) => (convolution as _, factors, Some(bias)),
            _ => (&*self.0, inputs, None),
        };
        let (operands, indices) = inputs.split_at(axes.len());
        // Force GEMM, since a transform-based convolution wouldn't be exact.
        let run = |operands: &[&Tensor]| {
            force(Algorithm::Gemm, || apply(op, &[operands, indices].concat())?.one())
        };
        let bits = ((52 - terms.next_power_of_two().ilog2()) / operands.len() as u32).min(50);
        let count = (precision(inputs[0].dtype()) + EXTRA_BITS).div_ceil(bits);

        let operands = operands.iter().map(|x| x.cast(DType::F64)).collect::<Result<Vec<_>>>()?;
        let masks = operands.iter().map(Tensor::is_finite).collect::<Result<Vec<_>>>()?;
        let is_finite = masks
            .iter()
            .try_fold(true, |all, mask| mask.min(..)?.item::<bool>().map(|holds| all && holds))?;
        let cut = |((x, mask), axes): ((&Tensor, &Tensor), &Vec<usize>)| {
            slices(&if is_finite { x.clone() } else { mask.select(x, 0)? }, axes, bits, count)
        };
        let all = operands.iter().zip(&masks).zip(axes).map(cut).collect::<Result<Vec<_>>>()?;
        // Starting from +0 gives a sum of zeros one sign. The small terms go first.
        let mut total = Tensor::zeros([], DType::F64)?;
        for level in (0..count as usize).rev() {
            total = match &all[..] {
                [a, b] => {
                    (0..=level).try_fold(total, |total, i| total + run(&[&a[i], &b[level - i]]))
                }
                _ => total + run(&[&all[0][level]]),
            }?;
        }
        if !is_finite {
            // Which results are infinite or NaN depends only on the other terms' signs.
            let signs = operands
                .iter()
                .zip(&masks)
                .map(|(x, mask)| mask.select(&x.sign()?, x))
                .collect::<Result<Vec<_>>>()?;
            let pattern = run(&Vec::from_iter(&signs))?;
            total = pattern.is_finite()?.select(
                &total,
                pattern.is_nan()?.select(&pattern.full_like(f64::NAN)?, &pattern),
            )?;
        }
        if let Some(bias) = bias {
            total = (&total + bias.cast(DType::F64)?.per_channel(total.rank()))?;
        }
        total.cast(inputs[0].dtype())
    }
}

impl Op for Exact {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        self.0.infer(inputs)
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        if let Some((terms, axes)) = sums(&*self.0, inputs) {
            return Ok(Some(self.sum(inputs, terms, &axes)?.into()));
        }
        let (Some(function), spec) = (portable(&*self.0), self.infer(inputs)?.one()?) else {
            return Ok(None);
        };
        let all = inputs
            .iter()
            .map(|x| host::values(&x.broadcast_to(spec.shape())?))
            .collect::<Result<Vec<_>>>()?;
        let values = all[0].iter().zip(&all[all.len() - 1]).map(|(&a, &b)| function(a, b));
        Ok(Some(host::tensor(values.collect(), &spec)?.into()))
    }

    /// Forward-mode derivatives need these, since a convolution with a bias has no rule for them.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        match biased_convolution(&*self.0) {
            Some(_) => self.0.decompose(inputs),
            None => Ok(None),
        }
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        self.0.derivative(forward)
    }
}

/// Whether each of its results is one correctly rounded operation at most, or a choice.
fn is_already_exact(op: &dyn Op) -> bool {
    use Primitive::*;
    match op.primitive() {
        Some(Unary(_) | Math(_) | Binary(_) | Select(_) | Cast(_)) => true,
        Some(Reduce(op)) => op.reduction != Reduction::Prod,
        _ => {
            let is_max = matches!(op.downcast_ref(), Some(Pooling { kind: PoolKind::Max, .. }));
            is_max || only_moves(op) || op.is_effect()
        }
    }
}

impl Context for Reproducible {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, inputs, specs) = (call.op(), call.inputs(), call.specs());
        let has_floats = inputs.iter().any(|x| x.dtype().is_float())
            && specs.iter().any(|spec| spec.dtype().is_float());
        if !has_floats
            || op.is::<Transfer>()
            || specs.iter().all(|spec| host::len(spec) == 0)
            || inputs.iter().all(|x| x.is_empty())
        {
            return call.proceed();
        }
        let device = inputs[0].device();
        ensure!(
            *device == Device::cpu(),
            Unsupported,
            "`{}` is reproducible only on the CPU, not on {device}",
            op.name()
        );
        if sums(op, inputs).is_some() || portable(op).is_some() {
            return if inputs.iter().any(|x| x.is_empty()) {
                call.proceed()
            } else {
                apply(&Exact(op.to_owned()), inputs)
            };
        }
        if is_already_exact(op) {
            call.proceed()
        } else {
            crate::symbolic::through_parts(call, "reproducible results")
        }
    }
}
