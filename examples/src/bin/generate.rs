//! Continues a text with GPT-2.

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use overdub::hub;
use overdub::random::Generator;
use overdub_examples::gpt2::{Cache, Gpt2};
use overdub_examples::{Failure, exit, sample};
use tokenizers::Tokenizer;

/// Continues a text with GPT-2.
#[derive(Parser)]
struct Arguments {
    /// The start of the text
    prompt: String,
    /// A model on huggingface.co, or a folder
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// How adventurous to be. With 0, each token is the likeliest
    #[arg(long, default_value_t = 0.8)]
    temperature: f64,
    /// The seed of the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

const END_OF_TEXT: i64 = 50256;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    exit(Generator::new(arguments.seed).scope(|| run(&arguments)))
}

fn run(arguments: &Arguments) -> Result<(), Failure> {
    let tokenizer = Tokenizer::from_file(hub::file(&arguments.model, "tokenizer.json")?)?;
    let (model, mut cache) = (Gpt2::load(&arguments.model)?, Cache::default());
    let mut all = tokenizer.encode(&*arguments.prompt, false)?.get_ids().to_vec();
    let mut unread: Vec<i64> = all.iter().map(|&token| token.into()).collect();
    if unread.is_empty() {
        unread.push(END_OF_TEXT);
    }
    let (mut out, mut printed) = (std::io::stdout(), 0);
    for _ in 0..arguments.tokens {
        let logits = model.forward(&unread, &mut cache)?.at(0, unread.len() - 1)?;
        unread = vec![sample(&logits, arguments.temperature)?];
        if unread == [END_OF_TEXT] {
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
