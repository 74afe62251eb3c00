//! The quantised operators that ONNX Runtime's quantisers and optimisers write.

use overdub_core::op::{Dequantize, apply};
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure, ops};

use super::attention::projected_attention;
use super::{plus, refuse_inputs};
use crate::operators::quantized::{self, Spread, quantize_dynamically};
use crate::operators::{Call, Kernel, MANY, Operator, Setup, one, op, standard};

pub(super) const OPERATORS: &[Operator] = &[
    op("QuantizeLinear", 1, 2..=3, quantized::quantize_linear).settings_from(1),
    op("DequantizeLinear", 1, 2..=3, quantized::dequantize_linear).settings_from(1).widening(),
    op("QLinearConv", 1, 8..=9, |node| {
        node.among("channels_last", &[0]);
        quantized::linear_conv(node)
    })
    .settings_from(1),
    op("QLinearAdd", 1, 2..=8, |node| between_grids(standard("Add", node), 2)).settings_from(1),
    op("QLinearMul", 1, 2..=8, |node| between_grids(standard("Mul", node), 2)).settings_from(1),
    op("QLinearSigmoid", 1, 2..=5, |node| between_grids(standard("Sigmoid", node), 1))
        .settings_from(1),
    op("QLinearLeakyRelu", 1, 2..=5, |node| between_grids(standard("LeakyRelu", node), 1))
        .settings_from(1),
    op("QLinearAveragePool", 1, 2..=5, |node| pooling("AveragePool", node)).settings_from(1),
    op("QLinearGlobalAveragePool", 1, 5..=5, |node| pooling("GlobalAveragePool", node))
        .settings_from(1),
    op("QLinearSoftmax", 1, 2..=5, softmax).settings_from(1),
    op("QLinearWhere", 1, 9..=9, |_| {
        one(|x| {
            x.quantized(
                &x[0].select(
                    &x.dequantized(1, Spread::AsGiven)?,
                    &x.dequantized(4, Spread::AsGiven)?,
                )?,
                7,
            )
        })
    })
    .settings_from(1),
    op("QLinearConcat", 1, 5..=MANY, |node| {
        let concat = standard("Concat", node);
        one(move |x| {
            let parts = (2..x.tensors.len())
                .step_by(3)
                .map(|input| x.dequantized(input, Spread::AsGiven).map(Some));
            x.quantized(&concat(&x.with(parts.collect::<Result<Vec<_>>>()?))?[0], 0)
        })
    })
    .settings_from(0),
    op("QGemm", 1, 6..=9, gemm).settings_from(1),
    op("MatMulIntegerToFloat", 1, 4..=7, |_| {
        one(|x| float_product(x, &x.dequantized_by([0, 2, 4], Spread::AsGiven)?, [1, 3, 5], 6))
    })
    .settings_from(2),
    op("DynamicQuantizeMatMul", 1, 3..=5, |_| {
        one(|x| {
            let [levels, scale, zero] = quantize_dynamically(&x[0])?;
            float_product(x, &apply(&Dequantize, &[&levels, &scale, &zero])?.one()?, [1, 2, 3], 4)
        })
    })
    .settings_from(2),
    op("QAttention", 1, 5..=9, attention).outputs(2).settings_from(3),
    op("DynamicQuantizeLSTM", 1, 3..=12, lstm).outputs(3).settings_from(8),
    op("MatMulNBits", 1, 3..=6, matmul_in_blocks).settings_from(1),
];

/// Runs a float kernel on the first `count` inputs, each of which is followed by its grid, and
/// quantises its result by the grid after those.
fn between_grids(kernel: Kernel, count: usize) -> Kernel {
    one(move |x| {
        let inputs = (0..count).map(|input| x.dequantized(3 * input, Spread::AsGiven).map(Some));
        x.quantized(&kernel(&x.with(inputs.collect::<Result<Vec<_>>>()?))?[0], 3 * count)
    })
}

fn pooling(name: &str, node: &mut Setup<'_>) -> Kernel {
    node.among("channels_last", &[0]);
    between_grids(standard(name, node), 1)
}

fn softmax(node: &mut Setup<'_>) -> Kernel {
    let (axis, opset) = (node.int("axis").unwrap_or(-1), node.required("opset", Setup::int));
    let softmax = one(move |x| {
        // Before opset 13, all the axes from `axis` on count as one.
        let axis = crate::operators::call::axis(axis, x[0].rank())?;
        if opset < 13 { x[0].flatten(axis)? } else { x[0].clone() }
            .softmax(axis)?
            .reshape(x[0].dims())
    });
    between_grids(softmax, 1)
}

fn gemm(node: &mut Setup<'_>) -> Kernel {
    let (alpha, transposes) =
        (node.float_or("alpha", 1.0), ["transA", "transB"].map(|name| node.flag(name, false)));
    one(move |x| {
        let factor = |input: usize, spread| {
            let factor = x.dequantized(3 * input, spread)?;
            ensure!(factor.rank() == 2, Invalid, "both factors must be matrices");
            if transposes[input] { factor.transpose(0, 1) } else { Ok(factor) }
        };
        let product = factor(0, Spread::AsGiven)?
            .matmul(&factor(1, Spread::Along(i64::from(!transposes[1])))?)?;
        let bias = x
            .get(6)
            .map(|bias| bias.cast(product.dtype()) * (x.scale(1)? * x.scale(4))?)
            .transpose()?;
        let y = (plus(&product, bias.as_ref())? * alpha)?;
        if x.get(7).is_some() { x.quantized(&y, 7) } else { x.place(&y) }
    })
}

/// Multiplies `a` by the quantised weights at these positions, and adds any bias.
fn float_product(x: &Call<'_>, a: &Tensor, weights: [usize; 3], bias: usize) -> Result<Tensor> {
    plus(&x.place(&a.matmul(&x.dequantized_by(weights, Spread::AsGiven)?)?)?, x.get(bias))
}

fn attention(node: &mut Setup<'_>) -> Kernel {
    let attention = projected_attention(node);
    Box::new(move |x| {
        let [input, weights] = [[0, 3, 6], [1, 4, 7]]
            .map(|inputs| x.place(&x.dequantized_by(inputs, Spread::AsGiven)?));
        let others = [2, 5, 8].map(|input| x.get(input).cloned());
        attention(&x.with([Some(input?), Some(weights?)].into_iter().chain(others)))
    })
}

/// Only the weights are quantised here. ONNX Runtime also rounds each step's inputs.
fn lstm(node: &mut Setup<'_>) -> Kernel {
    let lstm = standard("LSTM", node);
    Box::new(move |x| {
        let weights = |levels: usize, scale: usize| {
            let by_direction = |part: Tensor| part.reshape((x[levels].dim(0)?, 1, -1));
            let (scale, zero) = (
                by_direction(x.scale(scale)?)?,
                by_direction(x.zero(scale + 1, x[levels].dtype())?)?,
            );
            x.place(&apply(&Dequantize, &[&x[levels], &scale, &zero])?.one()?.transpose(1, 2)?)
        };
        let others = (3..8).map(|input| x.get(input).cloned());
        lstm(&x.with(
            [x[0].clone(), weights(1, 8)?, weights(2, 10)?].map(Some).into_iter().chain(others),
        ))
    })
}

/// Builds `MatMulNBits`, whose weights stay as the file has them.
fn matmul_in_blocks(node: &mut Setup<'_>) -> Kernel {
    let [depth, outputs, block] =
        ["K", "N", "block_size"].map(|name| node.required(name, Setup::count).max(1));
    let (bits, _) = (node.among("bits", &[4, 8]) as usize, node.int("accuracy_level"));
    refuse_inputs(node, &[(4, "g_idx")]);
    if !block.is_multiple_of(2) {
        node.refuse(format_args!("`block_size` {block}"));
    }
    one(move |x| {
        let (blocks, on_cpu) = (depth.div_ceil(block), |input: usize| {
            x.as_given(input).map(|x| x.to(&Device::cpu())).transpose()
        });
        let by_block = |values: Tensor| values.reshape([outputs, blocks])?.cast(DType::F32);
        let (Some(bytes), Some(scales)) = (on_cpu(1)?, on_cpu(2)?) else {
            unreachable!("both inputs are required")
        };
        ensure!(
            bytes.dtype() == DType::U8,
            DType,
            "the weights must be bytes, and not {}",
            bytes.dtype()
        );
        let weights = overdub_core::context::without_contexts(|| {
            let zeros = on_cpu(3)?.map(|zeros| match (zeros.dtype(), bits) {
                (DType::U8, 4) => by_block(
                    crate::tensor::nibbles(&zeros.reshape((outputs, -1))?)?.slice(1, ..blocks)?,
                ),
                _ => by_block(zeros),
            });
            let (bytes, zeros) =
                (bytes.reshape([outputs, blocks, block * bits / 8])?, zeros.transpose()?);
            let (bytes, zeros) = match bits {
                4 => (bytes, zeros),
                _ => ((bytes - 128)?.cast(DType::I8)?, zeros.map(|zeros| zeros - 128).transpose()?),
            };
            Tensor::from_blocks(&bytes, &by_block(scales)?, zeros.as_ref())?
                .flatten(1)?
                .slice(1, ..depth)
        })?;
        let y = ops::linear(
            &x[0].promoted()?,
            &weights.to(x.device)?.cast(x[0].promoted()?.dtype())?,
            None,
        )?;
        plus(&y.cast(x[0].dtype())?, x.get(5))
    })
}
