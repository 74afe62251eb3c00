//! What the programs in `src/bin` share with each other and with their tests.
#![forbid(unsafe_code)]

pub mod gpt2;
pub mod llama;

use std::process::ExitCode;

use overdub::prelude::*;
use overdub::random;

/// Any error, since these programs use other libraries too.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Prints an error as one line.
pub fn exit(outcome: Result<(), Failure>) -> ExitCode {
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Draws a class from a vector of logits. At temperature 0 it is the likeliest.
pub fn sample(logits: &Tensor, temperature: f64) -> Result<i64> {
    overdub::ensure!(temperature >= 0.0, Invalid, "the temperature can't be {temperature}");
    if temperature == 0.0 {
        return logits.argmax(0)?.item();
    }
    // The largest logit after Gumbel noise has the softmax's distribution.
    let noise = (-random::uniform(logits.shape(), logits.dtype())?.log()?)?.log()?;
    (logits - noise * temperature)?.argmax(0)?.item()
}
