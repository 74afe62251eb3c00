//! Llama, with the names that its checkpoints use: RMS norms, rotary positions and grouped heads.

use overdub::checkpoint::Reader;
use overdub::nn::{Embedding, GroupedQueryAttention, KvCache, Linear, LlamaBlock, RmsNorm, Rotary};
use overdub::prelude::*;
use overdub::{ensure, hub, ops};
use serde::Deserialize;

use crate::Failure;

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    rms_norm_eps: f64,
    hidden_act: String,
    #[serde(default)]
    tie_word_embeddings: bool,
    /// Older files have the next two in its place.
    rope_parameters: Option<RotaryConfig>,
    rope_theta: Option<f64>,
    rope_scaling: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct RotaryConfig {
    rope_type: String,
    rope_theta: f64,
}

/// The language model.
#[derive(Clone, Debug, Adapt)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<LlamaBlock>,
    norm: RmsNorm,
    /// Without one, the table of tokens is the output layer too.
    lm_head: Option<Linear>,
    rotary: Rotary,
}

impl Llama {
    /// Loads a model as `f32`, by its name on huggingface.co or from a folder.
    pub fn load(model: &str) -> Result<Self, Failure> {
        let config = serde_json::from_slice(&std::fs::read(hub::file(model, "config.json")?)?)?;
        let without_prefix = |name: &str| Some(name.trim_start_matches("model.").to_owned());
        let reader = Reader::open(hub::file(model, "model.safetensors")?)?;
        Ok(reader.renamed(without_prefix)?.load(&Self::blank(&config)?)?)
    }

    /// Zeros take no memory, so a model that is loaded over these holds its weights only once.
    fn blank(config: &Config) -> Result<Self> {
        let (rotary, activation) = (config.rope_parameters.as_ref(), &config.hidden_act);
        let is_plain = rotary.is_none_or(|rotary| rotary.rope_type == "default");
        ensure!(is_plain && config.rope_scaling.is_none(), Unsupported, "its positions are scaled");
        ensure!(activation == "silu", Unsupported, "its activation is {activation}, not silu");

        let (width, heads) = (config.hidden_size, config.num_attention_heads);
        let key_heads = config.num_key_value_heads.unwrap_or(heads);
        let head_features = config.head_dim.unwrap_or(width / heads.max(1));
        let attention = GroupedQueryAttention::new(width, [heads, key_heads], head_features)?;
        let block = LlamaBlock::new(attention, config.intermediate_size)?;
        let block = block.epsilon(config.rms_norm_eps).adapt(|leaf| leaf.tensor().full_like(0))?;
        let table = Tensor::zeros([config.vocab_size, width], DType::F32)?;
        let head = Linear::from_weights(table.clone(), None)?;
        let base = rotary.map(|rotary| rotary.rope_theta).or(config.rope_theta);
        Ok(Self {
            embed_tokens: Embedding::from_weights(table)?,
            layers: vec![block; config.num_hidden_layers],
            norm: RmsNorm::new(width)?.epsilon(config.rms_norm_eps),
            lm_head: (!config.tie_word_embeddings).then_some(head),
            rotary: Rotary::new(head_features).base(base.unwrap_or(10_000.0)),
        })
    }

    /// An empty cache of keys and values for each block.
    pub fn caches(&self, batch: usize) -> Result<Vec<KvCache>> {
        self.layers.iter().map(|block| block.self_attn.cache(batch)).collect()
    }

    /// For tokens of `[batch, length]` that follow those in the caches, the logits of the token after each.
    pub fn decode(&self, caches: &mut [KvCache], tokens: &Tensor) -> Result<Tensor> {
        ensure!(caches.len() == self.layers.len(), Invalid, "each block needs a cache");
        self.logits(caches, tokens)
    }

    /// Without caches, the tokens are the first.
    fn logits(&self, caches: &mut [KvCache], tokens: &Tensor) -> Result<Tensor> {
        ensure!(tokens.rank() == 2, Invalid, "the tokens must be [batch, length]");
        let mut x = self.embed_tokens.forward(tokens)?;
        let first = caches.first().map_or(0.into(), KvCache::tokens);
        let rotation = self.rotary.starting_at(first, &x)?;
        let mut caches = caches.iter_mut();
        for block in &self.layers {
            x = block.decode(&x, &rotation, None, caches.next())?;
        }
        let x = self.norm.forward(&x)?;
        match &self.lm_head {
            Some(head) => head.forward(&x),
            None => ops::linear(&x, &self.embed_tokens.weight, None),
        }
    }
}

impl Layer for Llama {
    /// For tokens of `[batch, length]`, the logits of the token after each.
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.logits(&mut [], tokens)
    }
}
