//! A language model on inputs whose sizes keep changing, with and without compiling.

use std::time::Instant;

use overdub::nn::KvCache;
use overdub::prelude::*;
use serde::{Deserialize, Serialize};

use crate::llama::Llama;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Job {
    /// Prompts of each length from 1 to 50.
    Lengths,
    /// One token at a time, 200 times.
    Decoding,
}

#[derive(Serialize)]
pub(crate) struct Outcome {
    /// The time for all of the job, eager and then compiled. The second includes that of compiling.
    seconds: [f64; 2],
    compilations: usize,
}

impl Job {
    /// Does the job both ways. They take turns at each step, so that noise falls on both alike.
    pub(crate) fn time(self, model: &Llama) -> Result<Outcome> {
        let tokens = (Tensor::arange(200)? * 37)?.unsqueeze(0)?;
        let (mut caches, mut seconds) = ([model.caches(1)?, model.caches(1)?], [0.0; 2]);
        let read = overdub::compile(|tokens| model.forward(tokens));
        let decode = overdub::compile_mut(|caches: &mut Vec<KvCache>, x| model.decode(caches, x));
        for step in 0..if matches!(self, Self::Lengths) { 50 } else { 200 } {
            let (prompt, token) = (tokens.slice(1, ..=step)?, tokens.slice(1, step..=step)?);
            for side in [step % 2, 1 - step % 2] {
                let (caches, is_compiled, start) = (&mut caches[side], side == 1, Instant::now());
                match (self, is_compiled) {
                    (Self::Lengths, true) => read.call(&prompt),
                    (Self::Lengths, false) => model.forward(&prompt),
                    (Self::Decoding, true) => decode.call(caches, &token),
                    (Self::Decoding, false) => model.decode(caches, &token),
                }?;
                seconds[side] += start.elapsed().as_secs_f64();
            }
        }
        Ok(Outcome { seconds, compilations: read.compilations() + decode.compilations() })
    }
}
