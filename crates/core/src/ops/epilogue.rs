//! The element-wise ops that a kernel applies to its results before it stores them.

use overdub_kernels::elementwise::activation::Activation as Kernel;

use crate::op::{Activation, Op, Unary, run};
use crate::{Result, Size, Tensor};

/// `activation(y + bias + residual)`, for a result `y`. The default leaves `y` as it is.
///
/// The bias has one value for each position along axis 1, and the residual has the shape of `y`. They are an op's
/// last inputs, in that order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
#[must_use]
pub struct Epilogue {
    has_bias: bool,
    has_residual: bool,
    activation: Option<Nonlinearity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Nonlinearity {
    Relu,
    Other(Activation),
}

impl Epilogue {
    /// The epilogue that leaves the result as it is.
    pub const NONE: Self = Self { has_bias: false, has_residual: false, activation: None };
    /// The epilogue that only adds a bias.
    pub const BIAS: Self = Self { has_bias: true, ..Self::NONE };
    /// The epilogue that only applies a ReLU.
    pub const RELU: Self = Self { activation: Some(Nonlinearity::Relu), ..Self::NONE };

    /// Sets whether the epilogue adds a bias, and whether it adds a residual.
    pub fn adding(self, has_bias: bool, has_residual: bool) -> Self {
        Self { has_bias, has_residual, ..self }
    }

    /// Returns the epilogue with `op` as its activation, or `None` if `op` can't be fused as one.
    pub fn ending_with(self, op: &dyn Op) -> Option<Self> {
        let activation = match op.downcast_ref() {
            Some(Unary::Relu) => Nonlinearity::Relu,
            _ => Nonlinearity::Other(op.downcast_ref().copied().filter(Activation::has_kernel)?),
        };
        Some(Self { activation: Some(activation), ..self })
    }

    /// The bias and the residual, from the end of an op's inputs.
    pub fn terms<T: Copy>(&self, inputs: &[T]) -> [Option<T>; 2] {
        let mut rest = inputs[inputs.len().saturating_sub(self.input_count())..].iter().copied();
        [self.has_bias, self.has_residual].map(|has| has.then(|| rest.next()).flatten())
    }

    /// The activation.
    pub fn activation(&self) -> Option<&dyn Op> {
        Some(match self.activation.as_ref()? {
            Nonlinearity::Relu => &Unary::Relu,
            Nonlinearity::Other(activation) => activation,
        })
    }

    /// Applies the epilogue to `y` as separate ops. The bias and residual come from the end of
    /// `inputs`.
    pub fn apply(&self, mut y: Tensor, inputs: &[&Tensor]) -> Result<Tensor> {
        let [bias, residual] = self.terms(inputs);
        if let Some(bias) = bias {
            y = (&y + bias.per_channel(y.rank()))?;
        }
        if let Some(residual) = residual {
            y = (y + residual)?;
        }
        match self.activation() {
            Some(activation) => run(activation, &[&y]),
            None => Ok(y),
        }
    }

    pub(super) fn input_count(&self) -> usize {
        usize::from(self.has_bias) + usize::from(self.has_residual)
    }

    /// Checks the bias and the residual among an op's inputs, for a result of this shape.
    pub(super) fn check(&self, inputs: &[&Tensor], shape: &[Size]) -> Result<()> {
        let [bias, residual] = self.terms(inputs);
        bias.map(|bias| bias.expect("the bias", &shape[1..2], inputs[0])).transpose()?;
        residual.map(|residual| residual.expect("the residual", shape, inputs[0])).transpose()?;
        Ok(())
    }

    pub(crate) fn activation_kernel(&self) -> Option<Kernel> {
        match self.activation? {
            Nonlinearity::Relu => Some(Kernel::Clamp([0.0, f64::INFINITY])),
            Nonlinearity::Other(activation) => activation.kernel(),
        }
    }
}
