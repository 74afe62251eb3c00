//! GPT-2 (Radford and others, 2019) at its smallest width, with random weights and no dropout.

use overdub_core::ops::{self, Attend};
use overdub_core::{Adapt, DType, Result, Tensor};
use overdub_nn::layers::{Embedding, LayerNorm, Linear};
use overdub_nn::{Layer, init};

const WIDTH: usize = 768;
const HEADS: usize = 12;
/// The standard deviation of the initial weights.
const DEVIATION: f64 = 0.02;

/// Takes tokens as `[batch, tokens]`, and returns the logits of each one's successor as
/// `[batch × tokens, vocabulary]`.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Gpt2 {
    /// The output layer is tied to this table.
    tokens: Embedding,
    /// `[context length, WIDTH]`.
    positions: Tensor,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

impl Gpt2 {
    /// Makes the network with random weights.
    pub fn new(vocabulary: usize, context_length: usize, layers: usize) -> Result<Self> {
        Ok(Self {
            tokens: Embedding::from_weights(init::normal([vocabulary, WIDTH], DEVIATION)?)?,
            positions: init::normal([context_length, WIDTH], DEVIATION)?,
            blocks: (0..layers).map(|_| Block::new()).collect::<Result<_>>()?,
            norm: LayerNorm::new(WIDTH)?,
        })
    }
}

impl Layer for Gpt2 {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let mut x = (self.tokens.forward(tokens)? + &self.positions)?;
        for block in &self.blocks {
            x = block.forward(&x)?;
        }
        ops::linear(&self.norm.forward(&x)?.reshape((-1, WIDTH))?, &self.tokens.weight, None)
    }
}

#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
struct Block {
    attention_norm: LayerNorm,
    query_key_value: Linear,
    projection: Linear,
    mlp_norm: LayerNorm,
    expand: Linear,
    contract: Linear,
}

impl Block {
    fn new() -> Result<Self> {
        let linear = |inputs, outputs| {
            let bias = Tensor::zeros([outputs], DType::F32)?;
            Linear::from_weights(init::normal([outputs, inputs], DEVIATION)?, Some(bias))
        };
        Ok(Self {
            attention_norm: LayerNorm::new(WIDTH)?,
            query_key_value: linear(WIDTH, 3 * WIDTH)?,
            projection: linear(WIDTH, WIDTH)?,
            mlp_norm: LayerNorm::new(WIDTH)?,
            expand: linear(WIDTH, 4 * WIDTH)?,
            contract: linear(4 * WIDTH, WIDTH)?,
        })
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, tokens) = (x.dim(0)?, x.dim(1)?);
        let by_head = |x: Tensor| x.reshape((batch, tokens, HEADS, WIDTH / HEADS))?.transpose(1, 2);
        let [query, key, value] = self.query_key_value.forward(x)?.chunk(2)?.map(by_head);
        let mixed = ops::attention(&query?, &key?, &value?, None, &Attend::new().causal())?;
        self.projection.forward(&mixed.transpose(1, 2)?.flatten(2)?)
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&self.attention_norm.forward(x)?))?;
        let hidden = self.expand.forward(&self.mlp_norm.forward(&x)?)?.gelu_tanh()?;
        x + self.contract.forward(&hidden)
    }
}
