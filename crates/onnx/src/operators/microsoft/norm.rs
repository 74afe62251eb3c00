//! Norms that are fused with the additions before them.

use overdub_core::{DType, Result, Tensor, ensure, ops};

use super::plus;
use crate::operators::{Call, Kernel, Operator, Setup, op, standard};

pub(super) const OPERATORS: &[Operator] = &[
    op("SkipLayerNormalization", 1, 3..=5, |node| skip_norm(node, true)).outputs(4),
    op("SkipSimplifiedLayerNormalization", 1, 3..=4, |node| skip_norm(node, false)).outputs(4),
    op("EmbedLayerNormalization", 1, 1..=9, embed).outputs(3),
    op("GroupNorm", 1, 3..=3, group_norm),
    op("SkipGroupNorm", 1, 4..=5, group_norm).outputs(2),
];

/// ONNX Runtime puts this operator in the standard domain, though no opset has it.
pub(in crate::operators) const IN_STANDARD_DOMAIN: &[Operator] =
    &[op("SimplifiedLayerNormalization", 1, 2..=2, |node| {
        refuse_statistics(node, &[1]);
        let rms_norm = standard("RMSNormalization", node);
        Box::new(move |x| Ok(vec![rms_norm(x)?.swap_remove(0); x.outputs]))
    })
    .outputs(2)];

/// Refuses a node that outputs a norm's statistics. They are for ONNX Runtime's own training, and
/// its inference kernels omit them.
fn refuse_statistics(node: &mut Setup<'_>, outputs: &[usize]) {
    if outputs.iter().any(|&output| node.has_output(output)) {
        node.refuse("statistics as outputs");
    }
}

/// Builds a layer norm or an RMS norm of the sum of the input, the residual and a bias.
fn skip_norm(node: &mut Setup<'_>, is_centred: bool) -> Kernel {
    refuse_statistics(node, &[1, 2]);
    let epsilon = node.float_or("epsilon", 1e-12);
    Box::new(move |x| {
        // With the bias first, both additions can be fused into the product that made the input.
        let sum = (plus(&x[0], x.get(if is_centred { 4 } else { 3 }))? + &x[1])?;
        let y = match is_centred {
            true => ops::layer_norm(&sum, &x[2], x.get(3), epsilon)?,
            false => ops::rms_norm(&sum, &x[2], epsilon)?,
        };
        // The two middle outputs are the statistics, which are refused, so these are placeholders.
        Ok(vec![y.clone(), y.clone(), y, sum])
    })
}

/// BERT's first layer: a layer norm of the sum of the words', positions' and segments' embeddings.
/// It also counts each sample's real tokens, for the attention that follows.
fn embed(node: &mut Setup<'_>) -> Kernel {
    let epsilon = node.float_or("epsilon", 1e-12);
    // This only tells shape inference whether there is a second output.
    node.int("mask_index_type");
    if ![2, 3, 5, 6].into_iter().all(|input| node.has_input(input)) {
        node.refuse("an embedding, the weight or the bias left out");
    }
    if node.has_input(1) != node.has_input(4) {
        node.refuse("only one of the segments and their embedding");
    }
    Box::new(move |x| {
        ensure!(x[0].rank() == 2, Invalid, "the tokens must be [batch, length]");
        let positions = match x.get(8) {
            Some(positions) => x[3].index_select(0, positions)?,
            None => x[3].slice(0, ..x[0].dim(1)?)?,
        };
        let mut sum = (x[2].index_select(0, &x[0])? + positions)?;
        if let Some(segments) = x.get(1) {
            sum = (sum + x[4].index_select(0, segments))?;
        }
        let lengths = match x.get(7) {
            Some(mask) => mask.eq(1)?.cast(DType::I32)?.sum(1)?.cast(DType::I32)?,
            None => x[0].sum(1)?.cast(DType::I32)?.full_like(0)?,
        };
        Ok(vec![ops::layer_norm(&sum, &x[5], Some(&x[6]), epsilon)?, lengths, sum])
    })
}

/// A group norm of images, after any residual and bias, and before any SiLU.
fn group_norm(node: &mut Setup<'_>) -> Kernel {
    let (groups, epsilon) = (node.required("groups", Setup::count), node.float_or("epsilon", 1e-5));
    let (is_channels_last, activates) =
        (node.flag("channels_last", true), node.flag("activation", false));
    let [inwards, outwards] =
        if is_channels_last { [[0, 3, 1, 2], [0, 2, 3, 1]] } else { [[0, 1, 2, 3]; 2] };
    let summed = move |x: &Call<'_>| -> Result<Tensor> {
        let mut sum = x[0].permute(inwards)?;
        if let Some(skip) = x.get(3) {
            let skip = match skip.rank() {
                2 => skip.unsqueeze(-1)?.unsqueeze(-1)?,
                _ => skip.permute(inwards)?,
            };
            sum = (sum + skip)?;
        }
        plus(&sum, x.get(4).map(|bias| bias.per_channel(4)).transpose()?.as_ref())
    };
    Box::new(move |x| {
        let sum = summed(x)?;
        // The weight and the bias may be `f32` where the images are `f16`.
        let [weight, bias] = [1, 2].map(|input| x[input].cast(sum.dtype()));
        let y = ops::group_norm(&sum, groups, Some([&weight?, &bias?]), epsilon)?;
        let y = if activates { y.silu()? } else { y };
        Ok(vec![y.permute(outwards)?, sum.permute(outwards)?])
    })
}
