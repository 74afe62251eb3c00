//! Rotary embeddings and the blocks of decoders: what the oracle's cases don't show.

use overdub::nn::*;
use overdub::prelude::*;
use overdub::random::{self, Generator};

use crate::{assert_fails, assert_near, ones, values};

#[test]
fn a_score_depends_only_on_the_distance_between_its_tokens() -> Result<()> {
    let pair = Generator::new(0).scope(|| random::normal([1, 1, 2, 8], DType::F32))?;
    for pairing in [Pairing::Halves, Pairing::Interleaved] {
        let score = |positions: [i64; 2]| {
            let positions = Tensor::from_vec(positions.to_vec(), [2])?;
            let rotation = Rotary::new(8).pairing(pairing).at(&positions, DType::F32)?;
            rotation.apply(&pair)?.prod(2)?.sum_all()
        };
        assert_near(&score([40, 43])?, &values(&score([0, 3])?), 1e-4);
        assert!((score([0, 4])? - score([0, 3]))?.abs()?.item::<f32>()? > 1e-2);
    }
    Ok(())
}

/// In `bf16`, 1001 would round to 1000.
#[test]
fn sixteen_bits_keep_late_positions_apart() -> Result<()> {
    let x = crate::tensor(&[1.0, 0.0], [1, 1, 1, 2]).cast(DType::BF16)?;
    let y = Rotary::new(2).starting_at(1001, &x)?.apply(&x)?;
    assert_eq!(y.dtype(), DType::BF16);
    assert_near(&y.cast(DType::F32)?, &[1001f32.cos(), 1001f32.sin()], 0.01);
    Ok(())
}

#[test]
fn decoding_with_a_cache_compiles_once_and_gives_what_the_whole_sequence_does() -> Result<()> {
    let (block, x) = Generator::new(0).scope(|| {
        let block = LlamaBlock::new(GroupedQueryAttention::new(6, [4, 2], 4)?, 5)?;
        Result::<_>::Ok((block, random::normal([2, 9, 6], DType::F32)?))
    })?;
    let rotary = Rotary::new(2).pairing(Pairing::Interleaved);
    let whole = block.decode(&x, &rotary.starting_at(0, &x)?, None, None)?;
    let step = overdub::compile_mut(|cache: &mut KvCache, x: &Tensor| {
        block.decode(x, &rotary.starting_at(cache.tokens(), x)?, None, Some(cache))
    });
    let mut cache = block.self_attn.cache(2)?;
    for tokens in [0..4, 4..5, 5..6, 6..9] {
        let y = step.call(&mut cache, &x.slice(1, tokens.clone())?)?;
        assert_near(&y, &values(&whole.slice(1, tokens)?), 1e-5);
    }
    assert_eq!(step.compilations(), 1);
    Ok(())
}

#[test]
fn per_sample_gradients_of_an_adapted_block_equal_a_loop() -> Result<()> {
    let (block, samples) = Generator::new(0).scope(|| {
        let block = LlamaBlock::new(GroupedQueryAttention::new(6, [4, 2], 4)?, 5)?;
        let block = overdub::lora::Lora::new().rank(2).add_to(&block, ["*.k_proj"])?;
        Result::<_>::Ok((block, random::normal([3, 1, 4, 6], DType::F32)?))
    })?;
    let gradient = |x: &Tensor| {
        let rotation = Rotary::new(4).starting_at(0, x)?;
        let all =
            grad(&block, |block| block.decode(x, &rotation, None, None)?.square()?.sum_all())?;
        Ok(all.parameters()?["self_attn.k_proj.lora_B.weight"].clone())
    };
    let mapped = overdub::vmap(&samples, gradient)?;
    assert!(mapped.norm(..)?.item::<f32>()? > 0.01);
    for (found, sample) in mapped.unstack(0)?.iter().zip(samples.unstack(0)?) {
        assert_near(found, &values(&gradient(&sample)?), 1e-5);
    }
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let (x, positions) = (ones([1, 2, 3, 4]), Tensor::arange(3)?);
    assert_fails(Rotary::new(3).starting_at(0, &x), "3 features can't be paired");
    assert_fails(Rotary::new(1 << 40).starting_at(0, &x), "at most 1048576 features");
    assert_fails(Rotary::new(4).base(0.0).starting_at(0, &x), "the base can't be 0");
    assert_fails(Rotary::new(6).starting_at(0, &x)?.apply(&x), "at least 6 features");
    let rotation = Rotary::new(4).at(&positions, DType::F32)?;
    assert_fails(rotation.apply(&x.transpose(1, 2)?), "the rotation is for 3 tokens");
    assert_fails(rotation.apply(&x.squeeze(0)?), "must be [batch, heads, tokens, features]");
    assert_fails(GroupedQueryAttention::new(8, [4, 3], 2), "can't share 3 key heads");
    assert_fails(GroupedQueryAttention::new(8, [4, 0], 2), "can't share 0 key heads");

    let (block, x) = (TransformerDecoderBlock::new(4, 2, 6)?, ones([1, 2, 4]));
    let mut cache = block.self_attn.cache(1)?;
    assert_fails(block.decode(&x, &x, [None, None], Some(&mut cache)), "needs `causal`");
    Ok(())
}
