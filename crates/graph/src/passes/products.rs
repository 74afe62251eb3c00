//! Fusing the ops that follow a convolution or a matrix product into its epilogue.

use overdub_core::context::Outputs;
use overdub_core::op::{
    Binary, ConvPass, Convolution, Epilogue, Fused, MatMul, Normalize, Precision, View, apply,
};
use overdub_core::{Result, Size, Tensor, size};

use super::pattern::{either, is_private};
use crate::{Node, Pass, Value, Values};

/// A convolution or a matrix product, with the bias and the residual matched so far.
#[derive(Clone)]
struct Product<'a> {
    /// The convolution, or `None` for a matrix product.
    convolution: Option<&'a Convolution>,
    precision: Precision,
    epilogue: Epilogue,
    factors: [Value<'a>; 2],
    shape: &'a [Size],
    bias: Option<Value<'a>>,
    residual: Option<Value<'a>>,
}

impl<'a> Product<'a> {
    /// The most sums and reshapes that are looked through.
    const REACH: usize = 4;

    /// Matches the convolution or the matrix product that directly produces `y`.
    fn making(y: Value<'a>) -> Option<Self> {
        let node = y.maker()?;
        let (op, inputs) = (node.op(), Vec::from_iter(node.inputs()));
        let product = match op.downcast_ref::<Fused>() {
            Some(fused) => (*fused.epilogue() == Epilogue::BIAS).then(|| fused.product())?,
            None => op,
        };
        let convolution =
            product.downcast_ref().filter(|op: &&Convolution| op.pass == ConvPass::Forward);
        let matmul =
            product.downcast_ref().filter(|op: &&MatMul| !op.promotes && y.dims().len() == 2);
        let precision = convolution.map(|op| op.precision).or(matmul.map(|op| op.precision))?;
        let (factors, bias) = ([inputs[0], inputs[1]], inputs.get(2).copied());
        Some(Self {
            convolution,
            precision,
            epilogue: Epilogue::NONE,
            factors,
            shape: y.dims(),
            bias,
            residual: None,
        })
    }

    /// Matches a product behind `y`, looking through sums and reshapes that nothing else reads.
    fn behind(y: Value<'a>, reach: usize) -> Option<Self> {
        let inner = |x| Self::behind(Some(x).filter(|&x| is_private(x))?, reach.checked_sub(1)?);
        if let Some((View::Reshape { .. }, [x])) = y.made_by() {
            return inner(x).filter(|product| product.convolution.is_none());
        }
        either(y, Binary::Add, |x, term| inner(x)?.plus(term, y.dims())).or_else(|| Self::making(y))
    }

    /// Adds `term` as the bias or the residual, if it fits either. `shape` is the shape that the
    /// product has where the term is added.
    fn plus(self, term: Value<'a>, shape: &[Size]) -> Option<Self> {
        // The channels' axis, counted from the last.
        let (channels, place) = (self.shape[1], self.shape.len() - 2);
        let is_there =
            |shape: &[Size]| shape.iter().rev().nth(place).is_some_and(|size| size.is(channels));
        if self.bias.is_none()
            && term.count().is(channels)
            && is_there(term.dims())
            && is_there(shape)
        {
            return Some(Self { bias: Some(term), ..self });
        }
        (self.residual.is_none() && size::are_same(term.dims(), shape))
            .then_some(Self { residual: Some(term), ..self })
    }

    fn apply(&self, new: &Values) -> Result<Tensor> {
        let bias = self.bias.map(|bias| new[bias].reshape([self.shape[1]])).transpose()?;
        let residual =
            self.residual.map(|residual| new[residual].reshape(self.shape)).transpose()?;
        let inputs = self.factors.iter().map(|&factor| &new[factor]).chain(&bias).chain(&residual);
        let epilogue = self.epilogue.adding(bias.is_some(), residual.is_some());
        apply(&self.op(epilogue).compiled(), &Vec::from_iter(inputs))?.one()
    }

    fn op(&self, epilogue: Epilogue) -> Fused {
        match self.convolution {
            Some(convolution) => Fused::conv(convolution.clone(), epilogue),
            None => Fused::matmul(epilogue).with_precision(self.precision),
        }
    }
}

/// Fuses a bias, a residual and an activation into the convolution or the matrix product before them.
pub fn fuse_products() -> impl Pass {
    |node: Node<'_>, new: &Values| -> Result<Option<Outputs>> {
        let Some(y) = node.outputs().next() else { return Ok(None) };
        let activated = || {
            let x = node.inputs().next().filter(|&x| node.inputs().len() == 1 && is_private(x))?;
            let product = Product::behind(x, Product::REACH)?;
            Some(Product { epilogue: product.epilogue.ending_with(node.op())?, ..product })
        };
        // A product alone still gains if its weights are constant, because they then stay packed.
        let gains = |product: &Product<'_>| {
            product.bias.or(product.residual).is_some() || product.factors[1].constant().is_some()
        };
        let product = Product::behind(y, Product::REACH).filter(gains).or_else(activated);
        product.map(|product| Ok(product.apply(new)?.reshape(y.dims())?.into())).transpose()
    }
}

/// Returns a pass that folds a batch norm in evaluation mode into the constant weights before it.
pub fn fold_batch_norm() -> impl Pass {
    FoldBatchNorm
}

struct FoldBatchNorm;

impl Pass for FoldBatchNorm {
    fn applies_to(&self, node: Node<'_>) -> bool {
        node.op().is::<Normalize>()
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        let Some((norm, [x, rest @ ..])) = node.matching::<Normalize, 5>() else { return Ok(None) };
        let Some(product @ Product { factors: [input, weights], bias, .. }) = Product::making(x)
        else {
            return Ok(None);
        };
        let is_constant =
            rest.iter().chain([&weights]).chain(&bias).all(|x| x.constant().is_some());
        if !is_constant || !is_private(x) || x.spec().dtype().is_half() {
            return Ok(None);
        }
        let [mean, variance, scale, shift] = rest.map(|value| &new[value]);
        let scale = (scale / (variance + norm.epsilon)?.sqrt())?;
        let bias = (bias.map_or_else(|| -mean, |bias| &new[bias] - mean) * &scale + shift)?;
        let (input, weights) = (&new[input], &new[weights]);
        let by_output = match product.convolution {
            Some(_) => scale.reshape([&[-1], &vec![1; weights.rank() - 1][..]].concat())?,
            None => scale,
        };
        let y = apply(&product.op(Epilogue::BIAS), &[input, &(weights * by_output)?, &bias])?;
        Ok(Some(norm.epilogue.apply(y.one()?, &[])?.into()))
    }
}
