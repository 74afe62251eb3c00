//! Running products in integers on the CPU, where both factors have been dequantised from 8 bits.
//!
//! Whatever follows such a product element by element joins it, up to the next quantisation, so that
//! only levels pass from one layer to the next.

use overdub_core::context::Outputs;
use overdub_core::op::*;
use overdub_core::{DType, Device, Result, Size, Tensor, size};

use super::pattern::{either, is_private, transposed};
use crate::{Node, Pass, Value, Values};

/// The most ops after a product that are looked through.
const REACH: usize = 10;
/// The most terms for which no sum of levels can overflow an `i32`.
const MAX_DEPTH: usize = i32::MAX as usize / (255 * 255);

pub(super) fn fuse_integers() -> impl Pass {
    FuseIntegers
}

struct FuseIntegers;

impl Pass for FuseIntegers {
    fn applies_to(&self, node: Node<'_>) -> bool {
        let op = node.op();
        (op.is::<Quantize>() || op.is::<Dequantize>() || op.is::<IntegerProduct>())
            && node.outputs().all(|y| *y.spec().device() == Device::cpu())
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        let Some(y) = node.outputs().next().filter(|y| *y.spec().device() == Device::cpu()) else {
            return Ok(None);
        };
        if let Some(product) = Product::ending_at(y) {
            return Ok(Some(product.apply(new)?.reshape(y.dims())?.into()));
        }
        // Without a product to join, rounding to a grid is still a chain of float ops.
        let Some([x, scale, zero]) = rounded(y).map(|inputs| inputs.map(|value| &new[value]))
        else {
            return Ok(None);
        };
        Ok(Some((Quantize::steps(x, scale, zero)? * scale)?.into()))
    }
}

/// Matches `dequantize(quantize(x))` on one grid of `f32`s, and returns `[x, scale, zero]`.
fn rounded(y: Value<'_>) -> Option<[Value<'_>; 3]> {
    let (_, [levels, scale, zero]) = y.made_by::<Dequantize, 3>()?;
    let (_, inputs @ [_, first_scale, first_zero]) = levels.made_by::<Quantize, 3>()?;
    let is_same = [scale, zero] == [first_scale, first_zero]
        || grid([scale, zero]).is_some_and(|found| Some(found) == grid([first_scale, first_zero]));
    (is_same && scale.spec().dtype() == DType::F32).then_some(inputs)
}

/// Returns the grid of a constant scale and zero, if one can divide by that scale.
fn grid([scale, zero]: [Value<'_>; 2]) -> Option<Grid> {
    Grid::read(scale.constant()?, zero.constant()?).filter(|grid| (grid.scale as f32).is_normal())
}

fn without_reshapes(mut x: Value<'_>) -> Value<'_> {
    while let Some((View::Reshape { .. }, [source])) = x.made_by() {
        x = source;
    }
    x
}

/// Whether an integer product reads these dequantised values, and so wants their levels.
fn feeds_product(x: Value<'_>) -> bool {
    x.readers().any(|reader| {
        let Some(y) = reader.outputs().next() else { return false };
        match reader.op().downcast_ref() {
            Some(View::Reshape { .. }) => feeds_product(y),
            _ => Product::making(y)
                .is_some_and(|product| product.input[0] == x || reader.inputs().next() == Some(x)),
        }
    })
}

/// How a product's result is scaled or shifted, channel by channel, before any step.
#[derive(Clone, Copy)]
enum Affine<'a> {
    Times(Value<'a>),
    Plus(Value<'a>),
    /// Batch norm's mean, variance, weight and bias.
    Normalize(f64, [Value<'a>; 4]),
}

#[derive(Clone)]
struct Product<'a> {
    op: IntegerProduct,
    /// The levels, the scale and the zero of each factor.
    input: [Value<'a>; 3],
    weights: [Value<'a>; 2],
    is_transposed: bool,
    /// The shapes of the left factor and of the result.
    shapes: [&'a [Size]; 2],
    affine: Vec<Affine<'a>>,
    terms: Vec<Value<'a>>,
}

impl<'a> Product<'a> {
    /// Matches a product and all that follows it, if no later op could join them too.
    fn ending_at(y: Value<'a>) -> Option<Self> {
        if let Some((_, [x, scale, zero])) = y.made_by::<Quantize, 3>() {
            let mut product = Self::behind(Some(x).filter(|&x| is_private(x))?, REACH)?;
            product.op.output = Some(grid([scale, zero])?);
            return Some(product);
        }
        Self::behind(y, REACH)
    }

    /// Matches a product behind `y`, looking through ops whose results nothing else reads.
    fn behind(y: Value<'a>, reach: usize) -> Option<Self> {
        let inner = |x| Self::behind(Some(x).filter(|&x| is_private(x))?, reach.checked_sub(1)?);
        let node = y.maker().filter(|_| y.spec().dtype() == DType::F32)?;
        if let Some((View::Reshape { .. }, [x])) = y.made_by() {
            return inner(x).filter(|product| product.op.convolution.is_none());
        }
        if let Some([x, scale, zero]) = rounded(y) {
            let is_alone = node.inputs().next().is_some_and(is_private) && !feeds_product(y);
            return inner(x).filter(|_| is_alone)?.then(IntegerStep::Round(grid([scale, zero])?));
        }
        if let Some((norm, [x, parameters @ ..])) = node.matching::<Normalize, 5>() {
            let product = inner(x).filter(|product| size::are_same(product.shapes[1], y.dims()))?;
            let product = product.with(Affine::Normalize(norm.epsilon, parameters))?;
            return product.then(IntegerStep::Activate(norm.epilogue));
        }
        if let Some(epilogue) = Epilogue::NONE.ending_with(node.op()) {
            return inner(node.inputs().next()?)?.then(IntegerStep::Activate(epilogue));
        }
        let times = |x, factor| {
            inner(x).filter(|product| product.is_by_channel(factor, y))?.with(Affine::Times(factor))
        };
        (either(y, Binary::Add, |x, term| inner(x)?.plus(term, y)))
            .or_else(|| either(y, Binary::Mul, times))
            .or_else(|| Self::making(y))
    }

    /// Matches the product that directly makes the floats `y`.
    fn making(y: Value<'a>) -> Option<Self> {
        let node = y.maker().filter(|_| y.spec().dtype() == DType::F32)?;
        if let Some((_, [cast])) = node.matching::<Cast, 1>() {
            return Self::summing(cast);
        }
        let (op, inputs) = (node.op(), Vec::from_iter(node.inputs()));
        let op = match op.downcast_ref::<Fused>() {
            Some(fused) => (*fused.epilogue() == Epilogue::BIAS).then(|| fused.product())?,
            None => op,
        };
        let convolution = op.downcast_ref::<Convolution>();
        // With one input channel in a group, words of levels would be mostly empty.
        let is_product = match convolution {
            Some(op) => {
                op.pass == ConvPass::Forward && (op.weight[1] > 1 || op.options.group_count() == 1)
            }
            None => op.is::<MatMul>() && y.dims().len() == 2,
        };
        let (&[x, weights, ref bias @ ..], true) = (&inputs[..], is_product) else { return None };
        let (_, input @ [levels, scale, zero]) = without_reshapes(x).made_by::<Dequantize, 3>()?;
        let source = transposed(weights).filter(|_| convolution.is_none());
        let (_, [stored, scales, zeros]) = source.unwrap_or(weights).made_by::<Dequantize, 3>()?;

        let (stored_shape, axis) =
            (stored.constant()?.shape(), usize::from(convolution.is_none() && source.is_none()));
        let is_by_output = |part: Value<'_>| {
            let mut sizes = part.dims().iter().rev().zip((0..stored_shape.len()).rev());
            sizes.all(|(size, position)| position == axis || size.is(1))
        };
        let fits = [levels, stored].iter().all(|levels| levels.spec().dtype().size() == 1)
            && scale.count().is(1)
            && zero.count().is(1)
            && is_by_output(scales)
            && is_by_output(zeros)
            && stored_shape.iter().product::<usize>() <= MAX_DEPTH * stored_shape[axis];
        let affine = [Affine::Times(scale), Affine::Times(scales)].into_iter();
        fits.then(|| Self {
            op: IntegerProduct::new(convolution.cloned()),
            input,
            weights: [stored, zeros],
            is_transposed: source.is_some(),
            shapes: [x.dims(), y.dims()],
            affine: affine.chain(bias.iter().copied().map(Affine::Plus)).collect(),
            terms: Vec::new(),
        })
    }

    /// Matches sums that a program computes in integers itself.
    fn summing(sums: Value<'a>) -> Option<Self> {
        let source = without_reshapes(sums);
        let (op, [x, scale, zero, weights, zeros]) = source.made_by::<IntegerProduct, 5>()?;
        let is_alone = is_private(sums) && is_private(source);
        (is_alone && (source == sums || op.convolution.is_none())).then(|| Self {
            op: op.clone(),
            input: [x, scale, zero],
            weights: [weights, zeros],
            is_transposed: false,
            shapes: [x.dims(), source.dims()],
            affine: Vec::new(),
            terms: Vec::new(),
        })
    }

    /// Whether `part` has one element, or one for each channel of the product where it is `y`.
    fn is_by_channel(&self, part: Value<'_>, y: Value<'_>) -> bool {
        let (channels, place) = (self.shapes[1][1], self.shapes[1].len() - 2);
        let is_there =
            |shape: &[Size]| shape.iter().rev().nth(place).is_some_and(|size| size.is(channels));
        part.count().is(1)
            || (part.count().is(channels) && is_there(part.dims()) && is_there(y.dims()))
    }

    fn with(mut self, affine: Affine<'a>) -> Option<Self> {
        self.affine.push(affine);
        self.op.steps.is_empty().then_some(self)
    }

    fn then(mut self, step: IntegerStep) -> Option<Self> {
        self.op
            .steps
            .extend(Some(step).filter(|&step| step != IntegerStep::Activate(Epilogue::NONE)));
        Some(self)
    }

    fn plus(mut self, term: Value<'a>, y: Value<'_>) -> Option<Self> {
        if self.is_by_channel(term, y) {
            return self.with(Affine::Plus(term));
        }
        // Levels are a quarter of the size, unless their floats are computed anyway.
        let as_levels = term.made_by::<Dequantize, 3>().and_then(|(_, [levels, scale, zero])| {
            let is_better = is_private(term) || feeds_product(term);
            Some((levels, grid([scale, zero]).filter(|_| is_better)?))
        });
        self.terms.push(as_levels.map_or(term, |(levels, _)| levels));
        self.then(IntegerStep::Add(as_levels.map(|(_, grid)| grid)))
            .filter(|_| term.is_shaped_like(y))
    }

    /// Returns the left factor with its scale and zero. Quantising it is left to the product, unless
    /// the product before does that.
    fn input(&self, new: &Values) -> Result<[Tensor; 3]> {
        let [levels, scale, zero] = self.input;
        let source = without_reshapes(levels);
        let floats =
            source.made_by::<Quantize, 3>().filter(|&(_, [_, first_scale, first_zero])| {
                // Sums need no scale, so they take that of the floats.
                let is_summed =
                    !matches!(self.affine.first(), Some(Affine::Times(first)) if *first == scale);
                let is_same = (is_summed
                    && first_scale.count().is(1)
                    && without_reshapes(first_zero) == without_reshapes(zero))
                    || [first_scale, first_zero] == [scale, zero]
                    || grid([scale, zero])
                        .is_some_and(|found| Some(found) == grid([first_scale, first_zero]));
                is_same
                    && first_scale.spec().dtype() == DType::F32
                    && Self::ending_at(source).is_none()
            });
        let [x, scale, zero] =
            floats.map_or([levels, scale, zero], |(_, inputs)| inputs).map(|value| &new[value]);
        let scalar = |x: &Tensor| x.reshape([0usize; 0]);
        Ok([x.reshape(self.shapes[0])?, scalar(scale)?, scalar(zero)?])
    }

    fn apply(&self, new: &Values) -> Result<Tensor> {
        let by_channel =
            |value: Value<'_>| new[value].reshape([-1])?.broadcast_to(&self.shapes[1][1..2]);
        let signed = |levels: Tensor| match levels.dtype() {
            DType::U8 => (levels - 128)?.cast(DType::I8),
            _ => Ok(levels),
        };
        let [levels, zeros] = self.weights;
        let levels =
            if self.is_transposed { new[levels].transpose(0, 1)? } else { new[levels].clone() };

        let mut scales = Tensor::ones(&self.shapes[1][1..2], DType::F32)?;
        let mut biases = scales.full_like(0)?;
        for &affine in &self.affine {
            (scales, biases) = match affine {
                Affine::Times(factor) => {
                    ((scales * by_channel(factor))?, (biases * by_channel(factor))?)
                }
                Affine::Plus(term) => (scales, (biases + by_channel(term))?),
                Affine::Normalize(epsilon, parameters) => {
                    let [mean, variance, weight, bias] = parameters.map(|value| &new[value]);
                    let gain = (weight / (variance + epsilon)?.sqrt())?;
                    ((scales * &gain)?, (((biases - mean)? * gain)? + bias)?)
                }
            };
        }
        let mut inputs = Vec::from(self.input(new)?);
        inputs.extend([signed(levels)?, signed(by_channel(zeros)?)?, scales, biases]);
        for &term in &self.terms {
            inputs.push(new[term].reshape(self.shapes[1])?);
        }
        apply(&self.op, &Vec::from_iter(&inputs))?.one()
    }
}
