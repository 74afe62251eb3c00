//! GPT-2, with the names that its checkpoints use, and a cache of keys and values.

use overdub::checkpoint::Reader;
use overdub::ops::{self, Attend};
use overdub::prelude::*;
use overdub::{ensure, hub, nn};
use serde::Deserialize;

use crate::Failure;

#[derive(Deserialize)]
struct Config {
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
    n_positions: usize,
    vocab_size: usize,
    layer_norm_epsilon: f64,
}

/// The language model. Its output layer is its table of tokens.
#[derive(Debug, Adapt)]
pub struct Gpt2 {
    wte: Table,
    wpe: Table,
    h: Vec<Block>,
    ln_f: nn::LayerNorm,
}

#[derive(Debug, Adapt)]
struct Table {
    weight: Tensor,
}

#[derive(Debug, Adapt)]
struct Block {
    ln_1: nn::LayerNorm,
    attn: Attention,
    ln_2: nn::LayerNorm,
    mlp: Mlp,
}

#[derive(Debug, Adapt)]
struct Attention {
    c_attn: Dense,
    c_proj: Dense,
    heads: usize,
}

#[derive(Debug, Adapt)]
struct Mlp {
    c_fc: Dense,
    c_proj: Dense,
}

/// A linear layer whose weight is `[inputs, outputs]`.
#[derive(Debug, Adapt)]
struct Dense {
    weight: Tensor,
    bias: Tensor,
}

impl Dense {
    fn blank(inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            weight: Tensor::zeros([inputs, outputs], DType::F32)?,
            bias: Tensor::zeros([outputs], DType::F32)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::linear(x, &self.weight.transpose(0, 1)?, Some(&self.bias))
    }
}

/// The keys and values of the tokens so far: for each block, `[heads, tokens, features]` of each.
#[derive(Debug, Default)]
pub struct Cache {
    blocks: Vec<Option<[Tensor; 2]>>,
    tokens: usize,
}

impl Gpt2 {
    /// Loads a model by its name on huggingface.co, or from a folder.
    pub fn load(model: &str) -> Result<Self, Failure> {
        let config = serde_json::from_slice(&std::fs::read(hub::file(model, "config.json")?)?)?;
        // Some checkpoints have a prefix, and some store the causal mask.
        let field_path = |name: &str| {
            (!name.ends_with(".attn.bias"))
                .then(|| name.trim_start_matches("transformer.").to_owned())
        };
        Ok(Reader::open(hub::file(model, "model.safetensors")?)?
            .renamed(field_path)?
            .load(&Self::blank(&config)?)?)
    }

    fn blank(config: &Config) -> Result<Self> {
        let width = config.n_embd;
        let norm = nn::LayerNorm::new(width)?.epsilon(config.layer_norm_epsilon);
        let table =
            |entries| Tensor::zeros([entries, width], DType::F32).map(|weight| Table { weight });
        let block = |_| {
            let (c_attn, c_proj) = (Dense::blank(width, 3 * width)?, Dense::blank(width, width)?);
            let mlp = Mlp {
                c_fc: Dense::blank(width, 4 * width)?,
                c_proj: Dense::blank(4 * width, width)?,
            };
            Ok(Block {
                ln_1: norm.clone(),
                attn: Attention { c_attn, c_proj, heads: config.n_head },
                ln_2: norm.clone(),
                mlp,
            })
        };
        let h = (0..config.n_layer).map(block).collect::<Result<_>>()?;
        Ok(Self { wte: table(config.vocab_size)?, wpe: table(config.n_positions)?, h, ln_f: norm })
    }

    /// The logits of the token after each of `tokens`, which follow those in the cache and join them.
    pub fn forward(&self, tokens: &[i64], cache: &mut Cache) -> Result<Tensor> {
        let (positions, limit) =
            (cache.tokens..cache.tokens + tokens.len(), self.wpe.weight.size(0)?);
        ensure!(positions.end <= limit, Invalid, "the model reads {limit} tokens at most");
        let tokens = Tensor::from_vec(tokens.to_vec(), [tokens.len()])?;
        let mut x = (self.wte.weight.index_select(0, &tokens)?
            + self.wpe.weight.slice(0, positions.clone()))?;
        cache.blocks.resize(self.h.len(), None);
        for (block, past) in self.h.iter().zip(&mut cache.blocks) {
            x = (block.attn.forward(&block.ln_1.forward(&x)?, past, positions.start) + x)?;
            let hidden = block.mlp.c_fc.forward(&block.ln_2.forward(&x)?)?.gelu_tanh()?;
            x = (block.mlp.c_proj.forward(&hidden) + x)?;
        }
        cache.tokens = positions.end;
        ops::linear(&self.ln_f.forward(&x)?, &self.wte.weight, None)
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, past: &mut Option<[Tensor; 2]>, cached: usize) -> Result<Tensor> {
        let by_head = self.c_attn.forward(x)?.reshape([
            x.size(0)?,
            3 * self.heads,
            x.size(1)? / self.heads.max(1),
        ])?;
        let [query, mut key, mut value] = by_head.transpose(0, 1)?.chunk(0)?;
        if let Some([keys, values]) = past.take() {
            (key, value) = (ops::concat([keys, key], 1)?, ops::concat([values, value], 1)?);
        }
        let mixed =
            ops::attention(&query, &key, &value, None, &Attend::new().causal_after(cached))?;
        *past = Some([key, value]);
        self.c_proj.forward(&mixed.transpose(0, 1)?.flatten(1)?)
    }
}
