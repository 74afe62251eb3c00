//! The layers of recurrent language models, which take a state and give the next: linear attention, and
//! a causal convolution.

use overdub_core::ops::{self, Conv};
use overdub_core::{DType, Result, Tensor, ensure};

use super::attention::split_heads;
use super::{Call, Kernel, Operator, Setup, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("LinearAttention", 27, 3..=6, |node| {
        let attention = LinearAttention::of(node);
        Box::new(move |x| attention.run(x))
    })
    .outputs(3),
    op("CausalConvWithState", 27, 2..=4, causal_conv).outputs(2),
];

struct LinearAttention {
    query_heads: usize,
    key_heads: usize,
    /// The number of heads in the values, and in the state.
    value_heads: usize,
    scale: f64,
}

impl LinearAttention {
    fn of(node: &mut Setup<'_>) -> Self {
        let rules = [
            ("gated_delta", [true, true]),
            ("linear", [false, false]),
            ("gated", [true, false]),
            ("delta", [false, true]),
        ];
        if node.choice("update_rule", &rules) != [node.has_input(4), node.has_input(5)] {
            node.refuse("a decay and a beta that aren't those of its `update_rule`");
        }
        // This is a hint on speed, and changes no result.
        node.int("chunk_size");
        let [query_heads, key_heads] =
            ["q_num_heads", "kv_num_heads"].map(|name| node.required(name, Setup::count));
        let (value_heads, fits) = match usize::try_from(node.int("v_num_heads").unwrap_or(0)) {
            Ok(0) => (key_heads, query_heads.is_multiple_of(key_heads)),
            Ok(heads) => (heads, query_heads == key_heads && heads.is_multiple_of(key_heads)),
            Err(_) => (0, false),
        };
        if !fits {
            node.refuse("counts of heads that don't divide each other");
        }
        Self { query_heads, key_heads, value_heads, scale: node.float_or("scale", 0.0) }
    }

    fn run(&self, x: &Call<'_>) -> Result<Vec<Tensor>> {
        // Each of these is `[batch, heads, steps, features]`.
        let by_head = |input: usize, heads: usize| split_heads(&x[input].promoted()?, heads);
        let (heads, copies) = (self.value_heads, self.value_heads / self.key_heads);
        let (queries, values) = (by_head(0, self.query_heads)?, by_head(2, heads)?);
        let keys = by_head(1, self.key_heads)?.repeat_interleave(1, copies)?;
        let decays = x.get(4).map(|_| by_head(4, heads)?.exp()).transpose()?;
        let rates = x.get(5).map(|rates| by_head(5, rates.size(-1)?)).transpose()?;
        let [batch, steps, key_size] = [queries.size(0)?, queries.size(2)?, queries.size(3)?];
        let value_size = values.size(3)?;
        for given in [&keys, &values].into_iter().chain(&decays).chain(&rates) {
            let fits = [given.size(0)?, given.size(2)?] == [batch, steps];
            ensure!(fits, Invalid, "its inputs differ in their batch or their length");
        }

        let scale = if self.scale == 0.0 { (key_size as f64).sqrt().recip() } else { self.scale };
        let queries = (queries.repeat_interleave(1, copies)? * scale)?;
        let readers = queries.size(1)? / heads;
        let queries = queries.reshape([batch, heads, readers, steps, key_size])?;
        let shape = [batch, heads, key_size, value_size];
        let mut state = match x.get(3) {
            Some(past) => past.cast(queries.dtype())?,
            None => x.place(&Tensor::zeros(shape, DType::F32)?)?.cast(queries.dtype())?,
        };
        ensure!(state.shape() == shape, Invalid, "the state must be {shape:?}");

        // Starting with empty tensors gives an empty sequence the right output shapes.
        let mut outputs =
            vec![state.slice(2, ..0)?.reshape([batch, 0, heads, readers, value_size])?];
        let mut states = vec![state.unsqueeze(1)?.slice(1, ..0)?];
        for step in 0..steps {
            let row = |sequence: &Tensor| sequence.slice(2, step..=step);
            if let Some(decays) = &decays {
                state = (state * row(decays)?.transpose(2, 3))?.reshape(shape)?;
            }
            let (key, mut update) = (row(&keys)?, row(&values)?);
            if let Some(rates) = &rates {
                update = ((update - key.matmul(&state))? * row(rates))?;
            }
            state = (state + key.transpose(2, 3)? * update)?;
            outputs.push(queries.at(3, step)?.matmul(&state)?.unsqueeze(1)?);
            if x.outputs > 2 {
                states.push(state.unsqueeze(1)?);
            }
        }
        let state_dtype = x.get(3).unwrap_or(&x[0]).dtype();
        Ok(vec![
            ops::concat(outputs, 1)?.flatten(2)?.cast(x[0].dtype())?,
            state.cast(state_dtype)?,
            ops::concat(states, 1)?.cast(state_dtype)?,
        ])
    }
}

/// A depthwise convolution of `[batch, channels, steps]`, whose state is the steps that the next call needs.
fn causal_conv(node: &mut Setup<'_>) -> Kernel {
    let dilation = node.count("dilation").unwrap_or(1);
    let activates = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)]);
    Box::new(move |x| {
        let fits = x[0].rank() == 3 && x[1].rank() == 3 && x[1].size(2)? > 0;
        ensure!(fits, Invalid, "the input and the weight need three axes, and the kernel a tap");
        let (channels, steps) = (x[0].size(1)?, x[0].size(2)?);
        let shape = [x[0].size(0)?, channels, (x[1].size(2)? - 1).saturating_mul(dilation)];
        let past = match x.get(3) {
            Some(past) => past.clone(),
            None => x.place(&Tensor::zeros(shape, x[0].dtype())?)?,
        };
        ensure!(past.shape() == shape, Invalid, "the state must be {shape:?}");
        if x[0].is_empty() {
            return Ok(vec![x[0].clone(), past]);
        }

        let history = ops::concat([&past, &x[0]], 2)?;
        let bias = x.get(2).map(Tensor::promoted).transpose()?;
        let options = Conv::new().dilation([dilation]).groups(channels);
        let y =
            ops::conv_with_bias(&history.promoted()?, &x[1].promoted()?, bias.as_ref(), &options)?;
        let y = if activates { y.silu()? } else { y };
        Ok(vec![y.cast(x[0].dtype())?, history.slice(2, steps..)?])
    })
}
