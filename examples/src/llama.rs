//! Llama, with the names that its checkpoints use: RMS norms, rotary positions and grouped heads.

use overdub::checkpoint::Reader;
use overdub::nn::KvCache;
use overdub::ops::{self, Attend};
use overdub::prelude::*;
use overdub::{ensure, hub, nn};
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
    embed_tokens: Matrix,
    layers: Vec<Block>,
    norm: nn::RmsNorm,
    /// Without one, the table of tokens is the output layer too.
    lm_head: Option<Matrix>,
    head_features: usize,
    rotary_base: f64,
}

#[derive(Clone, Debug, Adapt)]
struct Block {
    input_layernorm: nn::RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: nn::RmsNorm,
    mlp: Mlp,
}

#[derive(Clone, Debug, Adapt)]
struct Attention {
    q_proj: Matrix,
    k_proj: Matrix,
    v_proj: Matrix,
    o_proj: Matrix,
    head_features: usize,
}

#[derive(Clone, Debug, Adapt)]
struct Mlp {
    gate_proj: Matrix,
    up_proj: Matrix,
    down_proj: Matrix,
}

/// A linear layer with no bias, or a table.
#[derive(Clone, Debug, Adapt)]
struct Matrix {
    weight: Tensor,
}

impl Matrix {
    /// Zeros take no memory, so a model that is loaded over these holds its weights only once.
    fn blank(inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self { weight: Tensor::zeros([outputs, inputs], DType::F32)? })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::linear(x, &self.weight, None)
    }
}

impl Llama {
    /// Loads a model as `f32`, by its name on huggingface.co or from a folder.
    pub fn load(model: &str) -> Result<Self, Failure> {
        let config = serde_json::from_slice(&std::fs::read(hub::file(model, "config.json")?)?)?;
        let without_prefix = |name: &str| Some(name.trim_start_matches("model.").to_owned());
        let reader = Reader::open(hub::file(model, "model.safetensors")?)?;
        Ok(reader.renamed(without_prefix)?.load(&Self::blank(&config)?)?)
    }

    fn blank(config: &Config) -> Result<Self> {
        let (rotary, activation) = (config.rope_parameters.as_ref(), &config.hidden_act);
        let is_plain = rotary.is_none_or(|rotary| rotary.rope_type == "default");
        ensure!(is_plain && config.rope_scaling.is_none(), Unsupported, "its positions are scaled");
        ensure!(activation == "silu", Unsupported, "its activation is {activation}, not silu");

        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let heads = config.num_attention_heads;
        let key_heads = config.num_key_value_heads.unwrap_or(heads);
        let head_features = config.head_dim.unwrap_or(width / heads.max(1));
        let norm = nn::RmsNorm::new(width)?.epsilon(config.rms_norm_eps);
        let block = |_| {
            Ok(Block {
                input_layernorm: norm.clone(),
                self_attn: Attention {
                    q_proj: Matrix::blank(width, heads * head_features)?,
                    k_proj: Matrix::blank(width, key_heads * head_features)?,
                    v_proj: Matrix::blank(width, key_heads * head_features)?,
                    o_proj: Matrix::blank(heads * head_features, width)?,
                    head_features,
                },
                post_attention_layernorm: norm.clone(),
                mlp: Mlp {
                    gate_proj: Matrix::blank(width, hidden)?,
                    up_proj: Matrix::blank(width, hidden)?,
                    down_proj: Matrix::blank(hidden, width)?,
                },
            })
        };
        let table = || Matrix::blank(width, config.vocab_size);
        let rotary_base = rotary.map(|rotary| rotary.rope_theta).or(config.rope_theta);
        Ok(Self {
            embed_tokens: table()?,
            layers: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm,
            lm_head: (!config.tie_word_embeddings).then(table).transpose()?,
            head_features,
            rotary_base: rotary_base.unwrap_or(10_000.0),
        })
    }
}

impl Llama {
    /// An empty cache of keys and values for each block.
    pub fn caches(&self, batch: usize) -> Result<Vec<KvCache>> {
        let cache = |Block { self_attn, .. }: &Block| {
            let (weight, features) = (&self_attn.k_proj.weight, self.head_features);
            KvCache::new(batch, self_attn.heads(&self_attn.k_proj)?, features, weight.dtype())?
                .to(weight.device())
        };
        self.layers.iter().map(cache).collect()
    }

    /// For tokens of `[batch, length]` that follow those in the caches, the logits of the token after each.
    pub fn decode(&self, caches: &mut [KvCache], tokens: &Tensor) -> Result<Tensor> {
        ensure!(caches.len() == self.layers.len(), Invalid, "each block needs a cache");
        self.logits(caches, tokens)
    }

    /// Without caches, the tokens are the first.
    fn logits(&self, caches: &mut [KvCache], tokens: &Tensor) -> Result<Tensor> {
        ensure!(tokens.rank() == 2, Invalid, "the tokens must be [batch, length]");
        let mut x = self.embed_tokens.weight.index_select(0, tokens)?;
        let first = caches.first().map_or(0.into(), KvCache::tokens);
        let positions = Tensor::progression(first, 1, tokens.dim(1)?)?;
        let rotation = Rotation::new(&positions, self.head_features, self.rotary_base, &x)?;
        let mut caches = caches.iter_mut();
        for block in &self.layers {
            let normalized = block.input_layernorm.forward(&x)?;
            x = (block.self_attn.forward(&normalized, &rotation, caches.next()) + x)?;
            x = (block.mlp.forward(&block.post_attention_layernorm.forward(&x)?) + x)?;
        }
        self.lm_head.as_ref().unwrap_or(&self.embed_tokens).forward(&self.norm.forward(&x)?)
    }
}

impl Layer for Llama {
    /// For tokens of `[batch, length]`, the logits of the token after each.
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.logits(&mut [], tokens)
    }
}

impl Attention {
    fn heads(&self, projection: &Matrix) -> Result<usize> {
        Ok(projection.weight.size(0)? / self.head_features.max(1))
    }

    fn forward(
        &self,
        x: &Tensor,
        rotation: &Rotation,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        let by_head = |projection: &Matrix| {
            let shape = (x.dim(0)?, x.dim(1)?, self.heads(projection)?, self.head_features);
            projection.forward(x)?.reshape(shape)?.transpose(1, 2)
        };
        let query = rotation.apply(&by_head(&self.q_proj)?)?;
        let (key, value) = (rotation.apply(&by_head(&self.k_proj)?)?, by_head(&self.v_proj)?);
        let (keys, values) = match cache {
            Some(cache) => cache.append(&key, &value)?,
            None => (key, value),
        };
        let mixed = ops::attention(&query, &keys, &values, None, &Attend::new().causal_at_end())?;
        self.o_proj.forward(&mixed.transpose(1, 2)?.flatten(2)?)
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down_proj.forward(&(self.gate_proj.forward(x)?.silu()? * self.up_proj.forward(x))?)
    }
}

/// How far each position turns each pair of a head's features, as `[length, features / 2]`.
struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    /// It has the type and the device of `like`.
    fn new(positions: &Tensor, features: usize, base: f64, like: &Tensor) -> Result<Self> {
        let frequency = |pair: usize| base.powf(-2.0 * pair as f64 / features as f64) as f32;
        let frequencies =
            Tensor::from_vec((0..features / 2).map(frequency).collect(), [features / 2])?;
        let angles = (positions.cast(DType::F32)?.unsqueeze(1)? * frequencies)?.to(like.device())?;
        Ok(Self { cos: angles.cos()?.cast(like.dtype())?, sin: angles.sin()?.cast(like.dtype())? })
    }

    /// A pair is one feature from each half of a head.
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let [first, second] = x.chunk(-1)?;
        let turned_first = ((&first * &self.cos)? - &second * &self.sin)?;
        let turned_second = ((&second * &self.cos)? + &first * &self.sin)?;
        ops::concat([turned_first, turned_second], -1)
    }
}
