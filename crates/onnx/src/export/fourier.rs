//! Fourier transforms, as ONNX's `DFT`.

use overdub_core::fft::Norm;
use overdub_core::op::{Fourier, apply};
use overdub_core::{Result, Size, Tensor, ops, size};

use super::draft::Draft;
use super::draft::Setting::Int;

/// Computes a transform from one that `DFT` has: with the default norm, and not from a one-sided
/// spectrum.
pub(super) fn lowered(op: Fourier, x: &Tensor) -> Result<Tensor> {
    let mut plain = op;
    (plain.norm, plain.is_real) = (Norm::Backward, op.is_real && !op.is_inverse);
    let y = if op.is_real && op.is_inverse {
        let mirrored = x.slice(-2, Size::from(1)..(op.length + 1) / 2)?.flip(-2)?;
        let conjugates = (mirrored * Tensor::from_vec(vec![1, -1], [2])?.cast(x.dtype()))?;
        apply(&plain, &[&ops::concat([x, &conjugates], -2)?])?.one()?.at(-1, 0)?
    } else {
        apply(&plain, &[x])?.one()?
    };
    if op.norm == Norm::Backward {
        return Ok(y);
    }
    let length = Tensor::from_sizes(&[op.length], [])?.cast(y.dtype())?;
    y * length.pow(plain.divisor_exponent() - op.divisor_exponent())
}

impl Draft {
    /// Writes an op that [`lowered`] has made. `DFT` takes `[signals, samples, 1 or 2]`.
    pub(super) fn dft(&mut self, op: &Fourier, x: &String, shape: &[Size]) -> Result<String> {
        let (signals, parts) =
            (size::product(&shape[..shape.len() - 2]), if op.is_real { 1 } else { 2 });
        let rows = self.reshape(x, &[signals, op.length, parts.into()])?;
        let flags = [("inverse", op.is_inverse), ("onesided", op.is_real)];
        let settings = flags.map(|(name, flag)| (name, Int(flag.into())));
        let spectra = self.add("DFT", &[&rows], settings.into());
        self.reshape(&spectra, shape)
    }
}
