//! The attention of encoders and of older decoders, and rotary embeddings.

use overdub_core::{DType, Result, Size, Tensor, ensure, ops};

use super::{plus, refuse_inputs};
use crate::operators::arrange::positions;
use crate::operators::attention::{
    Alignment, Heads, Scoring, Stage, appended, join_heads, split_heads,
};
use crate::operators::call::invalid;
use crate::operators::rotary::Rotary;
use crate::operators::{Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("Attention", 1, 2..=7, |node| {
        refuse_inputs(node, &[(6, "past_sequence_length")]);
        projected_attention(node)
    })
    .outputs(2),
    op("MultiHeadAttention", 1, 1..=10, multi_head_attention).outputs(4),
    op("RotaryEmbedding", 1, 4..=4, rotary_embedding).settings_from(2),
];

/// The attributes that `Attention` and `MultiHeadAttention` share.
#[derive(Clone, Copy)]
struct Settings {
    heads: usize,
    scoring: Scoring,
    /// What is added to the score of a key that is padding.
    penalty: f64,
}

impl Settings {
    fn of(node: &mut Setup<'_>) -> Self {
        let scoring = Scoring {
            scale: node.float("scale").filter(|&scale| scale != 0.0),
            is_causal: node.flag("unidirectional", false),
            ..Scoring::default()
        };
        let penalty = node.float_or("mask_filter_value", -10_000.0);
        Self { heads: node.required("num_heads", Setup::count), scoring, penalty }
    }

    /// Runs attention. Returns the output, the present keys and values, and the scores if they are
    /// wanted.
    fn attend(
        self,
        [query, key, value]: [Tensor; 3],
        past: Option<[Tensor; 2]>,
        [padding, bias]: [Option<&Tensor>; 2],
    ) -> Result<Vec<Tensor>> {
        let key = appended(past.as_ref().map(|past| &past[0]), key)?;
        let value = appended(past.as_ref().map(|past| &past[1]), value)?;
        let mask = match padding {
            Some(padding) => {
                let is_real = real_keys(padding, &key)?;
                let penalties = (is_real.not()?.cast(DType::F32)? * self.penalty)?;
                Some(plus(&penalties.cast(query.dtype())?, bias)?)
            }
            None => bias.cloned(),
        };
        let alignment = Alignment::After(past.map_or(Ok(0.into()), |[keys, _]| keys.dim(2))?);
        let heads = Heads { query, key, value, mask, lengths: None, alignment, sinks: None };
        let (y, scores) = self.scoring.attend(&heads)?;
        Ok([join_heads(&y)?, heads.key, heads.value].into_iter().chain(scores).collect())
    }
}

/// Converts any form of padding mask to bools of `[batch, 1, queries or 1, keys]`, which are `true`
/// for keys that aren't padding.
fn real_keys(mask: &Tensor, key: &Tensor) -> Result<Tensor> {
    let (batch, keys) = (key.dim(0)?, key.dim(2)?);
    match mask.rank() {
        // The mask holds each sample's end, optionally followed by each sample's start.
        1 => {
            let bounds = mask.cast(DType::I64)?;
            let bound =
                |first: Size| bounds.slice(0, first..first + batch)?.reshape((batch, 1, 1, 1));
            let positions = positions(key, keys, 3, 4)?;
            let is_before_end = positions.lt(bound(0.into()))?;
            if mask.dim(0)? == batch {
                return Ok(is_before_end);
            }
            let has_starts = mask.dim(0)?.must_equal(batch * 2);
            ensure!(
                has_starts,
                Unsupported,
                "a mask of one axis must hold ends, or ends and starts"
            );
            is_before_end.minimum(positions.ge(bound(batch)))
        }
        2 => mask.gt(0)?.unsqueeze(1)?.unsqueeze(1),
        3 => mask.gt(0)?.unsqueeze(1),
        rank => Err(invalid(format!("a padding mask can't have {rank} axes"))),
    }
}

/// Builds self-attention that includes the packed projection to queries, keys and values.
pub(super) fn projected_attention(node: &mut Setup<'_>) -> Kernel {
    let (settings, widths) = (Settings::of(node), node.sizes("qkv_hidden_sizes", 1));
    for name in ["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"] {
        node.among(name, &[0]);
    }
    Box::new(move |x| {
        let projected = ops::linear(&x[0], &x[1].transpose(0, 1)?, x.get(2))?;
        let widths = widths.clone().unwrap_or(vec![projected.size(-1)? / 3; 3]);
        ensure!(widths.len() == 3, Invalid, "`qkv_hidden_sizes` must have three entries");
        let parts = projected.split(-1, widths)?;
        let [query, key, value] = [0, 1, 2].map(|part| split_heads(&parts[part], settings.heads));
        let past = match x.get(4) {
            Some(past) => Some([past.at(0, 0)?, past.at(0, 1)?]),
            None => None,
        };
        let mut outputs = settings.attend([query?, key?, value?], past, [x.get(3), x.get(5)])?;
        let present = outputs.split_off(1);
        if x.outputs > 1 {
            outputs.push(ops::stack(present, 0)?);
        }
        Ok(outputs)
    })
}

fn multi_head_attention(node: &mut Setup<'_>) -> Kernel {
    let mut settings = Settings::of(node);
    settings.scoring.shown = node.has_output(3).then_some(Stage::Masked);
    refuse_inputs(node, &[(8, "past_sequence_length"), (9, "cache_indirection")]);
    if node.has_input(6) != node.has_input(7) {
        node.refuse("only one of the past keys and values");
    }
    Box::new(move |x| {
        // A packed input is `[batch, tokens, heads, parts, features]`.
        let part = |packed: &Tensor, index: usize| packed.at(3, index)?.flatten(2);
        let mut inputs = match (x.get(1), x.get(2)) {
            (Some(key), Some(value)) => [x[0].clone(), key.clone(), value.clone()],
            (Some(packed), None) => [x[0].clone(), part(packed, 0)?, part(packed, 1)?],
            (None, _) => [part(&x[0], 0)?, part(&x[0], 1)?, part(&x[0], 2)?],
        };
        let width = inputs[0].size(-1)?;
        for (index, input) in inputs.iter_mut().enumerate() {
            // Keys and values that are already split into heads are a cross-attention cache, and
            // already include their bias.
            if index > 0 && input.rank() == 4 {
                continue;
            }
            if let Some(bias) = x.get(3) {
                *input = (&*input + bias.slice(0, index * width..index * width + input.size(-1)?))?;
            }
            *input = split_heads(input, settings.heads)?;
        }
        let past = x.get(6).zip(x.get(7)).map(|(keys, values)| [keys.clone(), values.clone()]);
        settings.attend(inputs, past, [x.get(4), x.get(5)])
    })
}

fn rotary_embedding(node: &mut Setup<'_>) -> Kernel {
    let rotary = Rotary::of(node);
    node.among("is_packed_batching", &[0]);
    if node.float_or("scale", 1.0) != 1.0 {
        node.refuse("a `scale`");
    }
    one(move |x| {
        // A single number is the position of the first token.
        let positions = match x[1].rank() {
            2 => x[1].clone(),
            _ => (positions(&x[0], x[0].dim(-2)?, 1, 2)? + x[1].cast(DType::I64)?.reshape([]))?,
        };
        rotary.run(&x[0], [&x[2], &x[3]], Some(&positions))
    })
}
