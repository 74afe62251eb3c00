//! Continues a text with GPT-2.

use std::process::ExitCode;

use clap::Parser;
use overdub::hub;
use overdub::random::Generator;
use overdub_examples::gpt2::{Cache, Gpt2};
use overdub_examples::{Continuation, Failure, exit};
use tokenizers::Tokenizer;

/// Continues a text with GPT-2.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    text: Continuation,
    /// A model on huggingface.co, or a folder
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The seed of the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

const END_OF_TEXT: u32 = 50256;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    exit(Generator::new(arguments.seed).scope(|| run(&arguments)))
}

fn run(arguments: &Arguments) -> Result<(), Failure> {
    let tokenizer = Tokenizer::from_file(hub::file(&arguments.model, "tokenizer.json")?)?;
    let (model, mut cache) = (Gpt2::load(&arguments.model)?, Cache::default());
    let read = |tokens: &[i64]| model.forward(tokens, &mut cache)?.at(0, -1);
    arguments.text.print(&tokenizer, END_OF_TEXT, read)
}
