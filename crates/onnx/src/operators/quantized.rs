//! The standard quantised operators.
//!
//! All but the two that give integer sums are translated to float ops between dequantising and
//! quantising, as a file in the QDQ form has them. Compiling turns those into integer products.

use overdub_core::op::{Convolution, Dequantize, IntegerProduct, Op, Quantize, apply};
use overdub_core::{Adapt, DType, Result, Size, Tensor, ensure, size};

use super::call::{self, along};
use super::windows::conv_options;
use super::{Call, Kernel, Operator, Setup, one, op, standard};

pub(super) const OPERATORS: &[Operator] = &[
    op("QuantizeLinear", 10, 2..=3, quantize_linear).settings_from(1),
    op("DequantizeLinear", 10, 2..=3, dequantize_linear).settings_from(1).widening(),
    op("DynamicQuantizeLinear", 11, 1..=1, |_| {
        Box::new(|x| Ok(quantize_dynamically(&x[0])?.into()))
    })
    .outputs(3),
    op("QLinearMatMul", 10, 8..=8, |_| {
        one(|x| {
            let by_rows = if x[1].rank() == 1 && x[0].rank() > 1 {
                Spread::Along(-2)
            } else {
                Spread::AsGiven
            };
            let product = x.dequantized(0, by_rows)?.matmul(&x.dequantized(3, Spread::AsGiven)?)?;
            x.quantized(&product, 6)
        })
    })
    .settings_from(1),
    op("QLinearConv", 10, 8..=9, linear_conv).settings_from(1),
    op("MatMulInteger", 10, 2..=4, |_| {
        one(|x| integer_matmul([&x[0], &x[1]], [x.get(2), x.get(3)]))
    }),
    op("ConvInteger", 10, 2..=4, integer_conv),
];

/// How a scale or a zero with several elements is laid over its levels.
#[derive(Clone, Copy)]
pub(super) enum Spread {
    /// It broadcasts as it is.
    AsGiven,
    /// It is a vector along this axis.
    Along(i64),
}

impl Spread {
    fn over(self, part: &Tensor, rank: usize) -> Result<Tensor> {
        match self {
            _ if part.count().is(1) => part.reshape([0usize; 0]),
            Self::AsGiven => Ok(part.clone()),
            Self::Along(axis) => {
                ensure!(
                    part.rank() == 1,
                    Invalid,
                    "a scale or a zero must be one number, or a vector"
                );
                along(part, call::axis(axis, rank)?, rank)
            }
        }
    }
}

impl Call<'_> {
    /// Returns a scale in the file's own type, since a model's cast to 16 bits could make it underflow.
    pub(super) fn scale(&self, input: usize) -> Result<Tensor> {
        self.as_given(input)
            .ok_or_else(|| call::invalid(format!("input {input} must be a scale")))?
            .to(self.device)
    }

    /// Returns a zero, or 0 of this type if it is left out.
    pub(super) fn zero(&self, input: usize, dtype: DType) -> Result<Tensor> {
        self.get(input)
            .map_or_else(|| Tensor::zeros([], dtype)?.to(self.device), |zero| Ok(zero.clone()))
    }

    /// Dequantises an input by the two after it.
    pub(super) fn dequantized(&self, input: usize, spread: Spread) -> Result<Tensor> {
        self.dequantized_by([input, input + 1, input + 2], spread)
    }

    /// Dequantises the levels, scale and zero at these positions.
    pub(super) fn dequantized_by(
        &self,
        [levels, scale, zero]: [usize; 3],
        spread: Spread,
    ) -> Result<Tensor> {
        let levels =
            self.get(levels).ok_or_else(|| call::invalid(format!("input {levels} is missing")))?;
        let [scale, zero] = [self.scale(scale)?, self.zero(zero, levels.dtype())?]
            .map(|part| spread.over(&part, levels.rank()));
        apply(&Dequantize, &[levels, &scale?, &zero?])?.one()
    }

    /// Quantises a result by the scale at this position and the zero after it. Without a zero, the levels
    /// have the type of the first input that has any.
    pub(super) fn quantized(&self, y: &Tensor, scale: usize) -> Result<Tensor> {
        let dtype =
            self.all().map(Tensor::dtype).find(|dtype| dtype.is_integer()).unwrap_or(DType::U8);
        let [scale, zero] = [self.scale(scale)?, self.zero(scale + 1, dtype)?]
            .map(|part| Spread::AsGiven.over(&part, y.rank()));
        let scale = scale?;
        apply(&Quantize, &[&y.cast(scale.dtype())?, &scale, &zero?])?.one()
    }
}

/// The attributes that say which elements share a scale.
#[derive(Clone, Copy)]
struct Granularity {
    axis: i64,
    /// The length of a block along the axis, or 0 without blocks.
    block: usize,
}

impl Granularity {
    fn of(node: &mut Setup<'_>) -> Self {
        let (axis, block) = (node.int("axis").unwrap_or(1), node.int("block_size").unwrap_or(0));
        if !(0..=i32::MAX.into()).contains(&block) {
            node.refuse(format_args!("`block_size` {block}"));
        }
        Self { axis, block: block as usize }
    }

    /// Applies [`Quantize`] or [`Dequantize`] to `x`.
    fn apply(self, op: &dyn Op, call: &Call<'_>, x: &Tensor, grid: [Tensor; 2]) -> Result<Tensor> {
        let run = |x: &Tensor, [scale, zero]: [Result<Tensor>; 2]| {
            apply(op, &[x, &scale?, &zero?])?.one()
        };
        if self.block == 0 {
            return run(x, grid.map(|part| Spread::Along(self.axis).over(&part, x.rank())));
        }
        let axis = call::axis(self.axis, x.rank())?;
        let (len, shape) = (x.size(axis)?, x.dims());
        let blocks = len.div_ceil(self.block);
        let expected = call::resized(shape, axis, blocks.into());
        ensure!(
            size::must_match(grid[0].dims(), &expected),
            Invalid,
            "the scales must be {expected:?}"
        );
        let grid = grid.map(|part| part.broadcast_to(&expected[..]));
        if !len.is_multiple_of(self.block) {
            let owners = call.table(len, |position| (position / self.block) as i64)?;
            return run(x, grid.map(|part| part?.index_select(axis, &owners)));
        }
        let split: [Size; 2] = [blocks.into(), self.block.into()];
        let in_blocks = x.reshape([&shape[..axis], &split, &shape[axis + 1..]].concat())?;
        run(&in_blocks, grid.map(|part| part?.unsqueeze(axis + 1)))?.reshape(shape)
    }
}

fn dtype_attribute(node: &mut Setup<'_>, name: &str) -> Option<DType> {
    node.int(name).filter(|&code| code != 0).map(|code| node.dtype(code))
}

pub(super) fn quantize_linear(node: &mut Setup<'_>) -> Kernel {
    let (granularity, _) = (Granularity::of(node), node.flag("saturate", true));
    let [dtype, precision] = ["output_dtype", "precision"].map(|name| dtype_attribute(node, name));
    one(move |x| {
        let (scale, zero) = (x.scale(1)?, x.zero(2, dtype.unwrap_or(DType::U8))?);
        ensure!(
            dtype.is_none_or(|dtype| dtype == zero.dtype()),
            DType,
            "its zero isn't of `output_dtype`"
        );
        let precision = precision.unwrap_or(scale.dtype());
        granularity.apply(&Quantize, x, &x[0].cast(precision)?, [scale.cast(precision)?, zero])
    })
}

pub(super) fn dequantize_linear(node: &mut Setup<'_>) -> Kernel {
    let (granularity, dtype) = (Granularity::of(node), dtype_attribute(node, "output_dtype"));
    one(move |x| {
        let scale = x.scale(1)?;
        let y = granularity.apply(
            &Dequantize,
            x,
            &x[0],
            [scale.promoted()?, x.zero(2, x[0].dtype())?],
        )?;
        x.place(&y.cast(dtype.unwrap_or(scale.dtype()))?)
    })
}

/// Returns `u8` levels that span the values of `x` and zero, with their scale and their zero.
pub(super) fn quantize_dynamically(x: &Tensor) -> Result<[Tensor; 3]> {
    let x = x.cast(DType::F32)?;
    let scalar = |value: i32| Tensor::full([], value, DType::F32)?.to(x.device());
    let [low, high] = match x.is_empty() {
        true => [scalar(0)?, scalar(0)?],
        false => [x.min(..)?.minimum(0)?, x.max(..)?.maximum(0)?],
    };
    let step = ((high - &low)? / 255)?;
    let scale = step.eq(0)?.select(&scalar(1)?, &step)?;
    let zero = (-(low / &scale)?)?.round()?.cast(DType::U8)?;
    Ok([apply(&Quantize, &[&x, &scale, &zero])?.one()?, scale, zero])
}

pub(super) fn linear_conv(node: &mut Setup<'_>) -> Kernel {
    let conv = standard("Conv", node);
    one(move |x| {
        let (input, weights) =
            (x.dequantized(0, Spread::AsGiven)?, x.dequantized(3, Spread::Along(0))?);
        let bias = x
            .get(8)
            .map(|bias| bias.cast(input.dtype()) * (x.scale(1)? * x.scale(4))?.reshape([-1])?)
            .transpose()?;
        x.quantized(&conv(&x.with([Some(input), Some(weights), bias]))?[0], 6)
    })
}

/// Returns the sums of an [`IntegerProduct`], whose weights have `outputs` channels.
fn sums(
    op: &IntegerProduct,
    [x, weights]: [&Tensor; 2],
    zeros: [Tensor; 2],
    outputs: Size,
) -> Result<Tensor> {
    let signed = |levels: &Tensor| match levels.dtype() {
        DType::U8 => (levels - 128)?.cast(DType::I8),
        _ => Ok(levels.clone()),
    };
    let (scale, zero) =
        (Tensor::ones([], DType::F32)?.to(x.device())?, zeros[0].reshape([0usize; 0])?);
    apply(
        op,
        &[
            x,
            &scale,
            &zero,
            &signed(weights)?,
            &signed(&zeros[1].reshape([-1])?)?.broadcast_to([outputs])?,
        ],
    )?
    .one()
}

/// Checks both factors' types, and returns their zeros.
fn zeros_of(factors: [&Tensor; 2], zeros: [Option<&Tensor>; 2]) -> Result<[Tensor; 2]> {
    let zero = |index: usize| {
        let (dtype, device) = (factors[index].dtype(), factors[index].device());
        let zero = zeros[index]
            .map_or_else(|| Tensor::zeros([], dtype)?.to(device), |zero| Ok(zero.clone()))?;
        ensure!(
            matches!(dtype, DType::U8 | DType::I8),
            DType,
            "the factors must have 8 bits, and not be {dtype}"
        );
        ensure!(zero.dtype() == dtype, DType, "a zero must have its factor's type");
        Ok(zero)
    };
    Ok([zero(0)?, zero(1)?])
}

fn integer_matmul(factors @ [a, b]: [&Tensor; 2], zeros: [Option<&Tensor>; 2]) -> Result<Tensor> {
    let zeros = zeros_of(factors, zeros)?;
    if let ([leading @ .., depth], &[_, outputs], true) =
        (a.dims(), b.dims(), zeros[0].count().is(1))
    {
        let rows = a.reshape([size::product(leading), *depth])?;
        return sums(&IntegerProduct::new(None), [&rows, b], zeros, outputs)?
            .reshape([leading, &[outputs]].concat());
    }
    // Every product and partial sum is a whole number that an `f64` holds.
    let by_rows =
        if zeros[0].rank() == 1 && a.rank() > 1 { Spread::Along(-2) } else { Spread::AsGiven };
    let steps = |x: &Tensor, zero: &Tensor| x.cast(DType::F64)? - zero.cast(DType::F64);
    steps(a, &by_rows.over(&zeros[0], a.rank())?)?
        .matmul(&steps(b, &zeros[1])?)?
        .cast(DType::I64)?
        .cast(DType::I32)
}

fn integer_conv(node: &mut Setup<'_>) -> Kernel {
    let options = conv_options(node);
    one(move |x| {
        let options = options(&x[0], &x[1])?;
        let op =
            IntegerProduct::new(Some(Convolution::forward(x[0].dims(), x[1].shape(), &options)));
        sums(&op, [&x[0], &x[1]], zeros_of([&x[0], &x[1]], [x.get(2), x.get(3)])?, x[1].dim(0)?)
    })
}
