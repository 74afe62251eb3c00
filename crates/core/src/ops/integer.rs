//! A convolution or a matrix product of 8-bit levels, with what follows it, as one op.

use overdub_kernels::quantize as kernels;

use super::window::total;
use crate::backend::Storage;
use crate::error::ensure;
use crate::identity::{hash_with_floats, identified_by_value};
use crate::op::{
    ConvPass, Convolution, Dequantize, Epilogue, MatMul, Op, Outputs, Quantize, Spec, run,
};
use crate::{Adapt, DType, Result, Size, Tensor};

/// The 256 values `(level - zero) × scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Grid {
    /// The distance between neighbouring values.
    pub scale: f64,
    /// The level of zero.
    pub zero: i32,
    /// The type of the levels, `u8` or `i8`.
    pub dtype: DType,
}

hash_with_floats!(Grid { scale; zero, dtype });

impl Grid {
    /// Reads the grid from the scale and the zero of a [`Quantize`]. Returns `None` unless they are an
    /// `f32` and an 8-bit level.
    pub fn read(scale: &Tensor, zero: &Tensor) -> Option<Self> {
        if scale.dtype() != DType::F32
            || zero.dtype().size() > 1
            || !scale.count().is(1)
            || !zero.count().is(1)
        {
            return None;
        }
        let (scale, dtype) = (scale.item::<f32>().ok()?.into(), zero.dtype());
        let zero = if dtype == DType::I8 {
            zero.item::<i8>().ok()?.into()
        } else {
            zero.item::<u8>().ok()?.into()
        };
        Some(Self { scale, zero, dtype })
    }

    /// Applies [`Quantize`] or [`Dequantize`] with this grid.
    fn apply(self, op: &dyn Op, x: &Tensor) -> Result<Tensor> {
        let grid =
            (Tensor::full([], self.scale, DType::F32)?, Tensor::full([], self.zero, self.dtype)?);
        let (scale, zero) = grid.to(x.device())?;
        run(op, &[x, &scale, &zero])
    }

    pub(crate) fn kernel(self) -> kernels::Grid {
        let is_signed = self.dtype == DType::I8;
        kernels::Grid {
            scale: self.scale as f32,
            zero: (self.zero + 128 * i32::from(is_signed)) as u8,
            is_signed,
        }
    }
}

/// What an [`IntegerProduct`] does to its results, once they are floats.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub enum IntegerStep {
    /// Applies the activation of an epilogue that has nothing else.
    Activate(Epilogue),
    /// Moves each value to the nearest one of a grid.
    Round(Grid),
    /// Adds the next input, which holds `f32`s, or else the levels of this grid.
    Add(Option<Grid>),
}

/// A composite op that multiplies 8-bit levels, and sums the products exactly in `i32`.
///
/// Its first five inputs are:
/// - `x`, as levels or as the `f32`s that are to be quantised, with one scale and one zero;
/// - the weights' levels, which are `i8`, and a zero for each output channel.
///
/// If there are no others, the result is the sums. Otherwise the next two are a scale and a bias for
/// each output channel, which turn the sums into floats, and the rest are the terms of its `steps`.
#[derive(Clone, Debug, Hash)]
#[non_exhaustive]
pub struct IntegerProduct {
    /// The forward pass of a convolution, or `None` for a product of matrices.
    pub convolution: Option<Convolution>,
    /// What is done to the floats, in turn.
    pub steps: Vec<IntegerStep>,
    /// The grid to which they are quantised at the end, if they are.
    pub output: Option<Grid>,
}

impl IntegerProduct {
    /// The inputs that give the sums.
    pub const FACTORS: usize = 5;

    /// Makes the op with no steps.
    pub fn new(convolution: Option<Convolution>) -> Self {
        Self { convolution, steps: Vec::new(), output: None }
    }

    fn product(&self) -> &dyn Op {
        self.convolution.as_ref().map_or(&MatMul::PLAIN, |convolution| convolution)
    }

    /// Multiplies digits of four bits, so that every partial sum is a whole number that a float holds.
    fn sums(&self, [x, scale, zero, weights, weight_zeros]: [&Tensor; 5]) -> Result<Tensor> {
        let levels =
            if x.dtype().is_float() { run(&Quantize, &[x, scale, zero])? } else { x.clone() };
        let by_output = match self.convolution {
            Some(_) => weight_zeros.per_channel(weights.rank())?.transpose(0, 1)?,
            None => weight_zeros.clone(),
        };
        let dtype = if weights.len() <= weight_zeros.len() << 16 { DType::F32 } else { DType::F64 };
        let digits = |levels: &Tensor, zero: &Tensor| -> Result<_> {
            let steps = (levels.cast(dtype)? - zero.cast(dtype))?;
            let high = (&steps / 16)?.floor()?;
            Ok([(steps - &high * 16)?, high])
        };
        let (x, weights) = (digits(&levels, zero)?, digits(weights, &by_output)?);
        total([(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().map(|(left, right)| {
            let sums = run(self.product(), &[&x[left], &weights[right]])?;
            sums.round()?.cast(DType::I64)?.cast(DType::I32)? * (1 << (4 * (left + right)))
        }))
    }
}

impl Op for IntegerProduct {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.convolution.is_some() { "integer_conv" } else { "integer_matmul" }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let terms = self
            .steps
            .iter()
            .filter_map(|step| if let IntegerStep::Add(grid) = step { Some(grid) } else { None });
        let count = Self::FACTORS + 2 + terms.clone().count();
        let gives_sums =
            inputs.len() == Self::FACTORS && self.steps.is_empty() && self.output.is_none();
        ensure!(
            gives_sums || inputs.len() == count,
            Invalid,
            "expected {count} inputs, not {}",
            inputs.len()
        );
        let [x, scale, zero, weights, weight_zeros] = [0, 1, 2, 3, 4].map(|index| inputs[index]);
        let is_level = |x: &Tensor| matches!(x.dtype(), DType::U8 | DType::I8);
        ensure!(
            is_level(zero) && scale.rank() + zero.rank() == 0,
            Invalid,
            "x needs one scale, and one zero of 8 bits"
        );
        scale.expect_dtype(DType::F32)?;
        x.expect_dtype(if x.dtype().is_float() { DType::F32 } else { zero.dtype() })?;
        weights.expect_dtype(DType::I8)?;
        let is_forward =
            self.convolution.as_ref().map_or(x.rank() == 2, |op| op.pass == ConvPass::Forward);
        ensure!(is_forward, Invalid, "it needs two matrices, or the forward pass of a convolution");

        let [x, floats] =
            [x, weights].map(|x| Storage::placeholder(&Spec::sized(x.dims(), scale), ()));
        let result = self.product().infer(&[&x?, &floats?])?.one()?;
        let (shape, channels) = (result.dims(), &result.dims()[1..2]);
        weight_zeros.expect("the weights' zeros", channels, weights)?;
        if gives_sums {
            return Ok(Spec::with_dims(shape, DType::I32, result.device()).into());
        }
        let (affine, added) = inputs[Self::FACTORS..].split_at(2);
        affine
            .iter()
            .try_for_each(|values| values.expect("each scale and bias", channels, scale))?;
        for (term, grid) in added.iter().zip(terms) {
            term.expect("each term", shape, term)?;
            term.expect_dtype(grid.map_or(DType::F32, |grid| grid.dtype))?;
        }
        Ok(Spec::with_dims(
            shape,
            self.output.map_or(DType::F32, |grid| grid.dtype),
            result.device(),
        )
        .into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let convolution = Some(self.convolution.as_ref()?.with_sizes(replace));
        Some(Box::new(Self { convolution, ..self.clone() }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let sums = self.sums([0, 1, 2, 3, 4].map(|index| inputs[index]))?;
        let [scales, biases, terms @ ..] = &inputs[Self::FACTORS..] else {
            return Ok(Some(sums.into()));
        };
        let scaled = (sums.cast(DType::F32)? * scales.per_channel(sums.rank()))?;
        let (mut y, mut terms) = ((scaled + biases.per_channel(sums.rank()))?, terms.iter());
        for step in &self.steps {
            y = match *step {
                IntegerStep::Activate(epilogue) => epilogue.adding(false, false).apply(y, &[])?,
                IntegerStep::Round(grid) => grid.apply(&Dequantize, &grid.apply(&Quantize, &y)?)?,
                IntegerStep::Add(grid) => {
                    let term = *terms.next().expect("validation counted the terms");
                    (y + grid
                        .map_or_else(|| Ok(term.clone()), |grid| grid.apply(&Dequantize, term)))?
                }
            };
        }
        Ok(Some(self.output.map_or(Ok(y.clone()), |grid| grid.apply(&Quantize, &y))?.into()))
    }
}
