//! The ops that quantised and mobile networks compile to.

use overdub_core::op::{Convolution, Dequantize, Fused, IntegerProduct, Quantize, Separable};

use super::*;

pub(super) const CASES: &[Case] = cases! {
    "quantize and dequantize": F32, [Any(&[5, 37])], round_trip;
    "integer products": F32, [Any(&[2, 5, 6, 7]), Any(&[3, 5, 3, 3])], integer_sums;
    "separable convolution": F32, [Any(&[2, 3, 6, 7]), Any(&[5, 3, 1, 1]), Any(&[5, 1, 3, 3]), Any(&[2, 5, 1, 1])], separable;
};

/// Returns levels with their scale and their zero. Dividing by this scale is exact on any device.
fn quantized(x: &Tensor, dtype: DType) -> Result<[Tensor; 3]> {
    let grid = (Tensor::full([], 0.015625, DType::F32)?, Tensor::full([], 100, dtype)?);
    let (scale, zero) = grid.to(x.device())?;
    Ok([op::apply(&Quantize, &[&x.stop_gradient()?, &scale, &zero])?.one()?, scale, zero])
}

fn round_trip(x: &[Tensor]) -> Result<Tensor> {
    joined([DType::U8, DType::I8].map(|dtype| applied(&Dequantize, &quantized(&x[0], dtype)?)))
}

fn integer_sums(x: &[Tensor]) -> Result<Tensor> {
    let ([levels, scale, zero], [weights, _, weight_zero]) =
        (quantized(&x[0], DType::U8)?, quantized(&x[1], DType::I8)?);
    let convolution = Convolution::forward(levels.dims(), weights.shape(), &Conv::new().padding(1));
    let inputs = [levels, scale, zero, weights, weight_zero.broadcast_to([3])?];
    applied(&IntegerProduct::new(Some(convolution)), &inputs)
}

fn separable(x: &[Tensor]) -> Result<Tensor> {
    let layer = |channels: usize, weights: &Tensor, options: Conv| {
        let input = [2, channels, 6, 7].map(Into::into);
        Fused::conv(Convolution::forward(&input, weights.shape(), &options), Epilogue::NONE)
    };
    let depthwise = layer(5, &x[2], Conv::new().padding(1).groups(5));
    applied(
        &Separable::new(
            Some(layer(3, &x[1], Conv::new())),
            depthwise,
            Some(layer(5, &x[3], Conv::new())),
        ),
        x,
    )
}
