//! A convolution or a matrix product with its epilogue, as one op.

use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{
    Batch, ConvPass, Convolution, Derivative, Epilogue, Forward, MatMul, Op, Outputs, Precision,
    Spec, run,
};
use crate::{Result, Size, Tensor};

/// A composite op that runs a matrix product or a convolution, and then its [`Epilogue`]. It takes
/// the product's two inputs, followed by the epilogue's.
///
/// A layer with a bias makes this op under the name `affine` or `conv`. The compiler makes it under
/// the name `fused_matmul` or `fused_conv`, and a back end may then assume that the second input is
/// a weight that it will see again.
#[derive(Clone, Debug, Hash)]
#[must_use]
pub struct Fused {
    convolution: Option<Convolution>,
    /// The product, if there is no convolution.
    matmul: MatMul,
    epilogue: Epilogue,
    is_compiled: bool,
}

impl Fused {
    /// The product of two matrices.
    pub fn matmul(epilogue: Epilogue) -> Self {
        Self { convolution: None, matmul: MatMul::PLAIN, epilogue, is_compiled: false }
    }

    /// A convolution, whose pass must be the forward one.
    pub fn conv(convolution: Convolution, epilogue: Epilogue) -> Self {
        Self { convolution: Some(convolution), ..Self::matmul(epilogue) }
    }

    /// Marks the op as made by the compiler.
    pub fn compiled(self) -> Self {
        Self { is_compiled: true, ..self }
    }

    /// Sets how exactly the product takes its factors.
    pub fn with_precision(mut self, precision: Precision) -> Self {
        *self.convolution.as_mut().map_or(&mut self.matmul.precision, |op| &mut op.precision) =
            precision;
        self
    }

    /// How exactly the product takes its factors.
    pub fn precision(&self) -> Precision {
        self.convolution().map_or(self.matmul.precision, |op| op.precision)
    }

    pub(super) fn with_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Self {
        Self { convolution: self.convolution().map(|op| op.with_sizes(replace)), ..*self }
    }

    /// Whether the compiler made it.
    pub fn is_compiled(&self) -> bool {
        self.is_compiled
    }

    /// Returns the convolution, or `None` if the op is a matrix product.
    pub fn convolution(&self) -> Option<&Convolution> {
        self.convolution.as_ref()
    }

    /// Returns the convolution or matrix product that takes the first two inputs.
    pub fn product(&self) -> &dyn Op {
        self.convolution().map_or(&self.matmul, |convolution| convolution)
    }

    /// What follows the product.
    pub fn epilogue(&self) -> &Epilogue {
        &self.epilogue
    }
}

impl Op for Fused {
    identified_by_value!();

    fn name(&self) -> &str {
        match (self.convolution.is_some(), self.is_compiled) {
            (false, false) => "affine",
            (true, false) => "conv",
            (false, true) => "fused_matmul",
            (true, true) => "fused_conv",
        }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let count = 2 + self.epilogue.input_count();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let pass = self.convolution().map(|convolution| convolution.pass);
        ensure!(pass.is_some() || inputs[0].rank() == 2, Invalid, "both factors must be matrices");
        let is_forward = pass.is_none_or(|pass| pass == ConvPass::Forward);
        ensure!(is_forward, Invalid, "only the forward pass has an epilogue");
        let specs = self.product().infer(&inputs[..2])?;
        self.epilogue.check(inputs, specs[0].dims())?;
        Ok(specs)
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        self.convolution().map(|_| Box::new(self.with_sizes(replace)) as _)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.epilogue.apply(run(self.product(), &inputs[..2])?, inputs)?.into()))
    }

    /// The gradient of a bias needs no saved activation, so with only a bias the forward pass can
    /// stay one op.
    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if self.epilogue != Epilogue::BIAS || forward.pushes_forward() {
            return Ok(None);
        }
        let [a, b, _] = forward.inputs()?;
        let rule = match self.convolution() {
            Some(convolution) => convolution.backward_rules([a, b]),
            None => self.matmul.backward_rules([a, b]),
        };
        Ok(Some(rule.input(2, Tensor::channel_sums)))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let convolution = self.convolution().map(|op| op.repeated(batch.size()));
        let mut axes = vec![None; batch.inputs().len()];
        let [_, residual] = self.epilogue.terms(&Vec::from_iter(0..axes.len()));
        [0].into_iter().chain(residual).for_each(|index| axes[index] = Some(0));
        match batch.merged_along(&Self { convolution, ..*self }, &axes, &[0])? {
            None => batch.decomposed(self),
            results => Ok(results),
        }
    }
}
