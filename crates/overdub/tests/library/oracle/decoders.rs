//! Rotary embeddings, the blocks of decoders, and low-rank adapters.

use overdub::lora::{self, Lora};
use overdub::nn::*;
use overdub::prelude::*;
use overdub::{checkpoint, ops};

use super::layers::with;
use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("rotary", |x| rotary(6).starting_at(5, &x[0])?.apply(&x[0])),
    ("rotary_partial", |x| rotary(4).at(&x[1], x[0].dtype())?.apply(&x[0])),
    ("rotary_interleaved", |x| rotary(4).pairing(Pairing::Interleaved).at(&x[1], x[0].dtype())?.apply(&x[0])),
    ("TransformerDecoderBlock", |x| with(x, TransformerDecoderBlock::new(4, 2, 6))?.decode(&x[0], &x[1], [None, None], None)),
    ("TransformerDecoderBlock_cached", |x| {
        let block = with(x, TransformerDecoderBlock::new(4, 2, 6))?.causal().norm_first().activation(Tensor::gelu);
        let (mut cache, mask) = (block.self_attn.cache(2)?, ops::key_mask(&x[2])?);
        let mut next = |tokens| block.decode(&x[0].slice(1, tokens)?, &x[1], [None, Some(&mask)], Some(&mut cache));
        ops::concat([next(0..1)?, next(1..3)?], 1)
    }),
    ("LlamaBlock", |x| {
        let block = with(x, LlamaBlock::new(GroupedQueryAttention::new(3, [4, 2], 4)?, 5))?;
        block.decode(&x[0], &rotary(4).starting_at(0, &x[0])?, Some(&ops::key_mask(&x[1])?), None)
    }),
    ("lora", |x| adapted(x)?.forward(&x[0])),
    ("lora_merged", |x| lora::merge(&adapted(x)?)?.forward(&x[0])),
];

fn rotary(features: usize) -> Rotary {
    Rotary::new(features).base(100.0)
}

fn adapted(x: &[Tensor]) -> Result<Frozen<Linear>> {
    with(x, Lora::new().rank(2).alpha(3.0).add_to(&Linear::new(3, 4)?, ["*"]))
}

#[test]
fn the_decoder_block_has_pytorchs_names_and_shapes() -> Result<()> {
    checkpoint::load(fixture("pytorch_decoder"), &TransformerDecoderBlock::new(4, 2, 6)?).map(drop)
}
