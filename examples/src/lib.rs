//! What the programs in `src/bin` share with each other and with their tests.
#![forbid(unsafe_code)]

pub mod gpt2;
pub mod llama;

use std::io::Write;
use std::process::ExitCode;

use overdub::prelude::*;
use overdub::{ops, random};
use tokenizers::Tokenizer;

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

/// The mean cross-entropy of a language model's guess at each token of `[batch, length]` but the first.
pub fn next_token_loss(model: &impl Layer, tokens: &Tensor) -> Result<Tensor> {
    let logits = model.forward(&tokens.slice(1, ..tokens.dim(1)? - 1)?)?;
    ops::cross_entropy(&logits.reshape((-1, logits.dim(2)?))?, &tokens.slice(1, 1..)?.flatten(0)?)
}

/// The options of a program that continues a text.
#[derive(Debug, clap::Args)]
pub struct Continuation {
    /// The start of the text
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// How adventurous to be. With 0, each token is the likeliest
    #[arg(long, default_value_t = 0.8)]
    temperature: f64,
}

impl Continuation {
    /// Prints the prompt, and then each token as it is drawn, until `end` is. `read` gives the model
    /// the tokens that it hasn't seen, and returns the logits of the next.
    pub fn print(
        &self,
        tokenizer: &Tokenizer,
        end: u32,
        mut read: impl FnMut(&[i64]) -> Result<Tensor>,
    ) -> Result<(), Failure> {
        let mut all = tokenizer.encode(&*self.prompt, false)?.get_ids().to_vec();
        let mut unread: Vec<i64> = all.iter().map(|&token| token.into()).collect();
        if unread.is_empty() {
            unread.push(end.into());
        }
        let (mut out, mut printed) = (std::io::stdout(), 0);
        for _ in 0..self.tokens {
            unread = vec![sample(&read(&unread)?, self.temperature)?];
            if unread == [i64::from(end)] {
                break;
            }
            all.push(unread[0].try_into()?);
            // A token may end inside a character, which waits for the next.
            let text = tokenizer.decode(&all, false)?;
            let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
            write!(out, "{}", whole.get(printed..).unwrap_or_default()).and(out.flush())?;
            printed = printed.max(whole.len());
        }
        Ok(writeln!(out)?)
    }
}
