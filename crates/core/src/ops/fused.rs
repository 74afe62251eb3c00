//! A convolution or a matrix product with the element-wise ops that follow it, as one op.

use overdub_kernels::elementwise::activation::Activation as Kernel;

use crate::error::ensure;
use crate::op::{Activation, ConvPass, Convolution, MatMul, Op, Outputs, Spec, Unary, run};
use crate::{Result, Size, Tensor};

/// `activation(product + bias + residual)`: a composite of the product's two inputs, then any bias,
/// with one value for each position along axis 1, and then any residual, of the result's shape.
///
/// A back end may take its second input to be weights that it will meet again.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fused {
    convolution: Option<Convolution>,
    has_bias: bool,
    has_residual: bool,
    activation: Option<Box<dyn Op>>,
}

impl Fused {
    /// The product of two matrices.
    pub fn matmul() -> Self {
        Self { convolution: None, has_bias: false, has_residual: false, activation: None }
    }

    /// A convolution, if this is its forward pass.
    pub fn conv(convolution: &Convolution) -> Option<Self> {
        let is_forward = convolution.pass == ConvPass::Forward;
        is_forward.then(|| Self { convolution: Some(convolution.clone()), ..Self::matmul() })
    }

    /// Whether there is a bias, and whether there is a residual.
    pub fn adding(self, has_bias: bool, has_residual: bool) -> Self {
        Self { has_bias, has_residual, ..self }
    }

    /// Ends with this op, if it is an activation that can be fused.
    pub fn ending_with(self, activation: &dyn Op) -> Option<Self> {
        kernel(activation).map(|_| Self { activation: Some(activation.to_owned()), ..self })
    }

    /// The convolution, unless it is a product of matrices.
    pub fn convolution(&self) -> Option<&Convolution> {
        self.convolution.as_ref()
    }

    /// The bias and the residual, from among its inputs.
    pub fn terms<T: Copy>(&self, inputs: &[T]) -> [Option<T>; 2] {
        let mut rest = inputs.iter().skip(2).copied();
        [self.has_bias, self.has_residual].map(|has| has.then(|| rest.next()).flatten())
    }

    /// The activation.
    pub fn activation(&self) -> Option<&dyn Op> {
        self.activation.as_deref()
    }

    pub(crate) fn activation_kernel(&self) -> Option<Kernel> {
        self.activation().and_then(kernel)
    }

    fn product(&self) -> &dyn Op {
        self.convolution().map_or(&MatMul::PLAIN, |convolution| convolution)
    }
}

fn kernel(activation: &dyn Op) -> Option<Kernel> {
    match activation.downcast_ref() {
        Some(Unary::Relu) => Some(Kernel::Clamp([0.0, f64::INFINITY])),
        _ => activation.downcast_ref::<Activation>()?.kernel(),
    }
}

impl Op for Fused {
    fn name(&self) -> &str {
        if self.convolution.is_some() { "fused_conv" } else { "fused_matmul" }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let count = 2 + usize::from(self.has_bias) + usize::from(self.has_residual);
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let (specs, x) = (self.product().infer(&inputs[..2])?, inputs[0]);
        ensure!(
            self.convolution.is_some() || x.rank() == 2,
            Invalid,
            "both factors must be matrices"
        );
        let ([bias, residual], shape) = (self.terms(inputs), specs[0].dims());
        bias.map(|bias| bias.expect("the bias", &shape[1..2], x)).transpose()?;
        residual.map(|residual| residual.expect("the residual", shape, x)).transpose()?;
        Ok(specs)
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let convolution = Some(self.convolution()?.with_sizes(replace));
        Some(Box::new(Self { convolution, ..self.clone() }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let ([bias, residual], y) = (self.terms(inputs), run(self.product(), &inputs[..2])?);
        let y = bias.into_iter().try_fold(y, |y, bias| &y + bias.per_channel(y.rank()))?;
        let y = residual.into_iter().try_fold(y, |y, residual| y + residual)?;
        Ok(Some(self.activation().into_iter().try_fold(y, |y, op| run(op, &[&y]))?.into()))
    }
}
