//! What a product or a convolution does to its sums while they are still in registers or in cache.

use crate::elementwise::activation::Activation;
use crate::error::check_len;
use crate::{Float, Result};

/// Makes each result `activation(sum + bias + residual)`. The default leaves the sums as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a, T> {
    /// One value for each column or channel.
    pub bias: Option<&'a [T]>,
    /// One value for each result, laid out as the output is.
    pub residual: Option<&'a [T]>,
    /// The activation, which is applied last.
    pub activation: Option<Activation>,
}

impl<T: Float> Epilogue<'_, T> {
    pub(crate) fn check(&self, columns: usize, results: usize) -> Result<()> {
        self.bias.map_or(Ok(()), |bias| check_len("the bias", bias.len(), &[columns]))?;
        self.residual.map_or(Ok(()), |all| check_len("the residual", all.len(), &[results]))
    }

    pub(crate) fn is_identity(&self) -> bool {
        self.bias.is_none() && self.residual.is_none() && self.activation.is_none()
    }

    /// Returns the bounds if the activation is a clamp, which is cheap enough to apply in
    /// registers.
    #[inline(always)]
    pub(crate) fn bounds(&self) -> Option<[T; 2]> {
        /// If this were inlined, the conversion would run before the match below, on the stale bits
        /// that other activations leave in place of the bounds. Those are often subnormal, and so
        /// slow to convert.
        #[inline(never)]
        fn rounded<T: Float>(bounds: [f64; 2]) -> [T; 2] {
            bounds.map(T::from_f64)
        }
        match self.activation {
            Some(Activation::Clamp(bounds)) => Some(rounded(bounds)),
            _ => None,
        }
    }

    /// Returns the activation unless it is a clamp. The caller applies it after storing the
    /// results.
    #[inline(always)]
    pub(crate) fn late_activation(&self) -> Option<Activation> {
        self.activation.filter(|activation| !matches!(activation, Activation::Clamp(_)))
    }
}
