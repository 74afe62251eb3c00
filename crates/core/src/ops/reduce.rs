//! Reductions over axes.

use super::cumulative::product_of_others;
use super::mask_nan;
use crate::error::{InOp, ensure};
use crate::identity::{hash_with_floats, identified_by_value};
use crate::op::{
    Batch, Derivative, Extreme, Forward, Op, Outputs, Reduction, Spec, exactly, function, run,
};
use crate::size::{self, Size, Sizes};
use crate::{Axes, Axis, DType, Keep, Operand, Result, Tensor};

/// Reduces some axes of one input to size 1. `Prod` is a composite, and the rest are primitives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Reduce {
    /// How elements are combined.
    pub reduction: Reduction,
    /// The axes, without repeats.
    pub axes: Vec<usize>,
}

impl Op for Reduce {
    identified_by_value!();

    fn name(&self) -> &str {
        self.reduction.label()
    }

    fn accumulates(&self) -> bool {
        self.reduction == Reduction::Prod
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        let is_extreme = matches!(self.reduction, Reduction::Max | Reduction::Min);
        ensure!(is_extreme || x.dtype() != DType::Bool, DType, "bools have no arithmetic");
        let mut shape = Sizes::from(x.dims());
        for &axis in &self.axes {
            ensure!(x.dim(axis)?.hint() > 0 || !is_extreme, Invalid, "axis {axis} is empty");
            shape[axis] = 1.into();
        }
        Ok(Spec::sized(&shape, x).into())
    }

    /// A product is a tree of multiplications.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        if self.reduction != Reduction::Prod {
            return Ok(None);
        }
        let mut x = inputs[0].clone();
        for &axis in &self.axes {
            let mut product = x.scalar(1)?.broadcast_to(size::resized(x.dims(), axis, 1))?;
            while let size @ 1.. = x.size(axis)? {
                if size % 2 == 1 {
                    product = (product * x.slice(axis, size - 1..))?;
                }
                x = (x.slice(axis, ..size / 2)? * x.slice(axis, size / 2..size / 2 * 2))?;
            }
            x = product;
        }
        Ok(Some(x.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([x], rule) = (forward.inputs()?, Derivative::new());
        Ok(match self.reduction {
            Reduction::Prod => {
                let axes = self.axes.clone();
                Some(rule.input(0, move |dy| {
                    let (mut factors, mut dx) = (x.promoted()?, dy.promoted()?);
                    for &axis in &axes {
                        dx = (dx * product_of_others(&factors, axis))?;
                        factors = factors.prod(Keep(axis))?;
                    }
                    mask_nan(&dx, &dy.promoted()?)?.cast(dy.dtype())
                }))
            }
            Reduction::Sum => {
                let shape = Sizes::from(x.dims());
                Some(rule.input(0, move |dy| dy.broadcast_to(&shape)).linear().masking_nothing())
            }
            Reduction::Max | Reduction::Min => {
                let y = forward.output(0)?;
                Some(rule.input(0, move |dy| {
                    let (winners, share) = (x.eq(&y)?, dy.promoted()?);
                    let winners = winners.cast(share.dtype())?;
                    // If the result is NaN, no element equals it, so this divides by zero.
                    let share = mask_nan(&(&share / winners.sum_to(y.dims()))?, &share)?;
                    (share * winners)?.cast(dy.dtype())
                }))
            }
        })
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let axes = self.axes.iter().map(|axis| axis + 1).collect();
        batch.leading(&Self { axes, ..*self }, ..)
    }
}

/// The primitive that finds an extreme along one axis, which it reduces to size 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Locate {
    /// Which extreme to find. The first NaN is chosen if there is one, and ties go to the first
    /// element.
    pub extreme: Extreme,
    /// The axis.
    pub axis: usize,
}

impl Op for Locate {
    identified_by_value!();

    fn name(&self) -> &str {
        self.extreme.label()
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        ensure!(x.dim(self.axis)?.hint() > 0, Invalid, "axis {} is empty", self.axis);
        Ok(Spec::with_dims(&size::resized(x.dims(), self.axis, 1), DType::I64, x.device()).into())
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1, ..*self }, ..)
    }
}

/// The composite behind [`Tensor::logsumexp`], which reduces some axes of one input to size 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LogSumExp {
    /// The axes, without repeats.
    pub axes: Vec<usize>,
}

impl Op for LogSumExp {
    identified_by_value!();

    fn name(&self) -> &str {
        "logsumexp"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        inputs.iter().try_for_each(|x| x.expect_float())?;
        Reduce { reduction: Reduction::Sum, axes: self.axes.clone() }.infer(inputs)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (x, axes) = (inputs[0], || Keep(self.axes.clone()));
        if x.is_empty() {
            return Ok(Some(x.sum(axes())?.log()?.into()));
        }
        let top = x.stop_gradient()?.max(axes())?;
        let top = top.is_finite()?.select(&top, 0)?;
        Ok(Some(((x - &top)?.exp()?.sum(axes())?.log() + top)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axes: self.axes.iter().map(|axis| axis + 1).collect() }, ..)
    }
}

/// A composite op that takes the final root of a norm or a standard deviation. Its gradient at zero
/// is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Root {
    /// The degree of the root, which is 2 for the square root.
    pub degree: f64,
}

hash_with_floats!(Root { degree });

impl Op for Root {
    identified_by_value!();

    fn name(&self) -> &str {
        "root"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.expect_float().map(|()| Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let moving = inputs[0].ne(0)?;
        let base = moving.select(inputs[0], 1)?;
        let root = if self.degree == 2.0 { base.sqrt() } else { base.pow(self.degree.recip()) }?;
        Ok(Some(moving.select(&root, 0)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

/// Reductions. They remove their axes, unless those are wrapped in [`Keep`](crate::Keep).
impl Tensor {
    /// The sum. Integers and bools are summed as `i64`.
    #[track_caller]
    pub fn sum(&self, axes: impl Axes) -> Result<Self> {
        self.widened()?.reduce(Reduction::Sum, &axes)
    }

    /// The sum of all elements: the same as `sum(..)`.
    #[track_caller]
    pub fn sum_all(&self) -> Result<Self> {
        self.sum(..)
    }

    /// The product. Integers and bools are multiplied as `i64`.
    #[track_caller]
    pub fn prod(&self, axes: impl Axes) -> Result<Self> {
        self.widened()?.reduce(Reduction::Prod, &axes)
    }

    /// Returns the mean of floats. The mean of no elements is NaN.
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Result<Self> {
        self.complex_formula("mean", |x| {
            let count = x.count_along(&axes)?;
            x.sum(axes)? / count
        })
    }

    /// Returns the variance of floats: the sum of squared distances from the mean, divided by the
    /// count minus `correction`. PyTorch's default correction is 1, and NumPy's is 0.
    #[track_caller]
    pub fn var(&self, axes: impl Axes, correction: usize) -> Result<Self> {
        self.complex_formula("var", |x| {
            let centred = (x - x.mean(Keep(axes.resolve_all(x.rank())?.to_vec())))?;
            let count = (x.count_along(&axes)? - correction).max(0);
            centred.abs_squared()?.sum(axes)? / count
        })
    }

    /// The square root of [`var`](Self::var). Its gradient at zero is zero.
    #[track_caller]
    pub fn std(&self, axes: impl Axes, correction: usize) -> Result<Self> {
        self.complex_formula("std", |x| x.var(axes, correction)?.root(2.0))
    }

    /// `log Σ exp(x)`, which large values can't overflow.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Result<Self> {
        self.formula("logsumexp", |x| x.reduce_by(&axes, "logsumexp", |axes| LogSumExp { axes }))
    }

    /// The largest element, or NaN if there is one. Ties share the gradient equally. For bools this
    /// is *any*.
    #[track_caller]
    pub fn max(&self, axes: impl Axes) -> Result<Self> {
        self.reduce(Reduction::Max, &axes)
    }

    /// The smallest element, or NaN if there is one. Ties share the gradient equally. For bools this
    /// is *all*.
    #[track_caller]
    pub fn min(&self, axes: impl Axes) -> Result<Self> {
        self.reduce(Reduction::Min, &axes)
    }

    /// The Euclidean norm of floats. Its gradient at zero is zero.
    #[track_caller]
    pub fn norm(&self, axes: impl Axes) -> Result<Self> {
        self.complex_formula("norm", |x| x.abs_squared()?.sum(axes)?.root(2.0))
    }

    /// The position of the first NaN along an axis, or else of the first largest element.
    #[track_caller]
    pub fn argmax(&self, axis: impl Axis) -> Result<Self> {
        let axis = self.axis("argmax", axis)?;
        run(&Locate { extreme: Extreme::Max, axis }, &[self])?.squeeze(axis)
    }

    /// The position of the first NaN along an axis, or else of the first smallest element.
    #[track_caller]
    pub fn argmin(&self, axis: impl Axis) -> Result<Self> {
        let axis = self.axis("argmin", axis)?;
        run(&Locate { extreme: Extreme::Min, axis }, &[self])?.squeeze(axis)
    }

    /// Returns the number of elements that a reduction over these axes combines into each result.
    fn count_along(&self, axes: &impl Axes) -> Result<Size> {
        Ok(axes.resolve_all(self.rank())?.iter().map(|&axis| self.dims()[axis]).product())
    }

    /// The `degree`th root, with a gradient of zero at zero.
    pub(crate) fn root(&self, degree: f64) -> Result<Self> {
        run(&Root { degree }, &[self])
    }

    /// Runs a function of floats called `name`, in `f32` at least, and rounds its result once.
    #[track_caller]
    pub(crate) fn formula(
        &self,
        name: &str,
        body: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        function(name, &[self], || {
            self.expect_float()?;
            body(&self.promoted()?)?.cast(self.dtype())
        })
    }

    /// Like [`formula`](Self::formula), for a function of two floats of one type.
    #[track_caller]
    pub(crate) fn binary_formula(
        &self,
        name: &str,
        other: impl Operand,
        body: impl FnOnce(&Self, &Self) -> Result<Self>,
    ) -> Result<Self> {
        let other = other.beside(self)?;
        function(name, &[self, &other], || {
            self.expect_float()?;
            other.expect_dtype(self.dtype())?;
            body(&self.promoted()?, &other.promoted()?)?.cast(self.dtype())
        })
    }

    /// Like [`formula`](Self::formula), for a function that holds for complex numbers too.
    #[track_caller]
    pub(crate) fn complex_formula(
        &self,
        name: &str,
        body: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        match self.dtype().is_complex() {
            true => function(name, &[self], || body(self)),
            false => self.formula(name, body),
        }
    }

    /// Sums over the axes that were broadcast from `shape`. This is the transpose of broadcasting.
    pub(crate) fn sum_to(&self, shape: &[Size]) -> Result<Self> {
        let leading = self.rank() - shape.len();
        let size = |axis: usize| axis.checked_sub(leading).map_or(1.into(), |axis| shape[axis]);
        // Summing an axis of 1 changes nothing, so that case needs no guard.
        let is_repeated = |&axis: &usize| match (size(axis), self.dims()[axis]) {
            (wanted, found) if wanted.is(1) => !found.is(1),
            (wanted, found) => wanted != found,
        };
        let axes = Vec::from_iter((0..self.rank()).filter(is_repeated));
        if axes.is_empty() {
            return self.reshape(shape);
        }
        run(&Reduce { reduction: Reduction::Sum, axes }, &[self])?.reshape(shape)
    }

    #[track_caller]
    pub(super) fn widened(&self) -> Result<Self> {
        self.cast(if self.dtype().is_differentiable() { self.dtype() } else { DType::I64 })
    }

    #[track_caller]
    fn reduce<A: Axes>(&self, reduction: Reduction, axes: &A) -> Result<Self> {
        self.reduce_by(axes, reduction.label(), |axes| Reduce { reduction, axes })
    }

    #[track_caller]
    fn reduce_by<A: Axes, O: Op>(
        &self,
        axes: &A,
        name: &str,
        op: impl FnOnce(Vec<usize>) -> O,
    ) -> Result<Self> {
        let axes = axes.resolve_all(self.rank()).in_op(name, &[self])?;
        let kept = run(&op(axes.to_vec()), &[self])?;
        let sizes =
            kept.dims().iter().enumerate().filter(|(axis, _)| A::KEEP || !axes.contains(axis));
        kept.reshape(sizes.map(|(_, &size)| size).collect::<Sizes>())
    }
}
