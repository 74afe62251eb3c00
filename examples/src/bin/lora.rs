//! Fine-tunes a Llama on a text file with LoRA, saves only the adapters, and writes with them.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use overdub::data::Loader;
use overdub::lora::{self, Lora};
use overdub::nn::KvCache;
use overdub::optim::{AdamW, Schedule};
use overdub::prelude::*;
use overdub::random::Generator;
use overdub::{Error, hub};
use overdub_examples::llama::Llama;
use overdub_examples::{Continuation, Failure, exit, next_token_loss};
use tokenizers::Tokenizer;

/// Fine-tunes a Llama with LoRA, and writes with the result.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// A model on huggingface.co, or a folder
    #[arg(long, global = true, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The seed of all that is random
    #[arg(long, global = true, default_value_t = 0)]
    seed: u64,
}

#[derive(Subcommand)]
enum Command {
    /// Trains adapters on a text, and reports the loss on its last tenth, which is held out
    Train(Training),
    /// Continues a text
    Generate {
        #[command(flatten)]
        text: Continuation,
        /// A file that `train` wrote. Without one, the model is as it was published
        #[arg(long)]
        adapters: Option<PathBuf>,
    },
}

#[derive(Args)]
struct Training {
    /// A UTF-8 file
    text: PathBuf,
    /// The safetensors file to write the adapters to
    #[arg(long)]
    out: PathBuf,
    /// The paths of the layers to adapt
    #[arg(long, num_args = 1.., default_values = ["*.q_proj", "*.v_proj"])]
    layers: Vec<String>,
    /// The rank of each adapter
    #[arg(long, default_value_t = 8)]
    rank: usize,
    /// The number of batches to train on
    #[arg(long, default_value_t = 100)]
    steps: u64,
    /// The highest learning rate
    #[arg(long, default_value_t = 2e-3)]
    rate: f64,
}

/// The tokens that one passage predicts, and the passages in a batch.
const WINDOW: usize = 128;
const BATCH: usize = 2;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    exit(Generator::new(arguments.seed).scope(|| run(&arguments)))
}

fn run(Arguments { command, model, seed }: &Arguments) -> Result<(), Failure> {
    let tokenizer = Tokenizer::from_file(hub::file(model, "tokenizer.json")?)?;
    let base = Llama::load(model)?;
    match command {
        Command::Train(options) => {
            train(&base, &passages(&options.text, &tokenizer)?, options, *seed)
        }
        Command::Generate { text, adapters: None } => generate(base, &tokenizer, text),
        Command::Generate { text, adapters: Some(path) } => {
            generate(lora::merge(&lora::load(path, &base)?)?, &tokenizer, text)
        }
    }
}

/// Cuts a file's tokens into `[passages, WINDOW + 1]`. What is left over is dropped.
fn passages(path: &Path, tokenizer: &Tokenizer) -> Result<Tensor, Failure> {
    let text = std::fs::read_to_string(path).map_err(|error| Error::from(error).in_file(path))?;
    let encoding = tokenizer.encode(text, false)?;
    let (count, least) = (encoding.len() / (WINDOW + 1), 2 * (WINDOW + 1));
    if count < 2 {
        return Err(format!("{}: the text needs at least {least} tokens", path.display()).into());
    }
    let tokens = encoding.get_ids()[..count * (WINDOW + 1)].iter().map(|&token| i64::from(token));
    Ok(Tensor::from_vec(tokens.collect(), [count, WINDOW + 1])?)
}

fn train(base: &Llama, passages: &Tensor, options: &Training, seed: u64) -> Result<(), Failure> {
    let kept = passages.size(0)? * 9 / 10;
    let loader = Loader::new(passages.slice(0, ..kept)?, BATCH)?.shuffle(seed);
    let held_out = passages.slice(0, kept..)?;

    let mut model = Lora::new().rank(options.rank).add_to(base, &options.layers)?;
    println!("Parameters to train: {}", model.summary()?.parameters());
    println!("Held-out loss before: {:.3}", mean_loss(&model, &held_out)?);
    let schedule = Schedule::cosine(options.rate, 0.0, options.steps);
    let mut optimizer = AdamW::new(schedule).clip_norm(1.0);
    for (step, batch) in (1u64..).zip(loader.batches(0..options.steps)) {
        let batch = batch?;
        let (loss, gradients) =
            training(|| value_and_grad(&model, |model| next_token_loss(model, &batch)))?;
        optimizer.step(&mut model, &gradients)?;
        if step.is_multiple_of(10) {
            eprintln!("step {step}: {:.3}", loss.item::<f32>()?);
        }
    }
    lora::save(&options.out, &model)?;
    println!("Held-out loss after: {:.3}", mean_loss(&model, &held_out)?);
    Ok(())
}

/// It takes one passage at a time, so its memory doesn't grow with the text.
fn mean_loss(model: &impl Layer, passages: &Tensor) -> Result<f32> {
    let mut total = 0.0;
    for passage in passages.unstack(0)? {
        total += next_token_loss(model, &passage.unsqueeze(0)?)?.item::<f32>()?;
    }
    Ok(total / passages.size(0)? as f32)
}

fn generate(model: Llama, tokenizer: &Tokenizer, text: &Continuation) -> Result<(), Failure> {
    let end = ["<|endoftext|>", "</s>"].iter().find_map(|name| tokenizer.token_to_id(name));
    let end = end.ok_or("the tokenizer has no token for the end of a text")?;
    let decode = overdub::compile_mut(|caches: &mut Vec<KvCache>, x| model.decode(caches, x));
    let mut caches = model.caches(1)?;
    text.print(tokenizer, end, |tokens| {
        let tokens = Tensor::from_vec(tokens.to_vec(), [1, tokens.len()])?;
        decode.call(&mut caches, &tokens)?.at(0, 0)?.at(0, -1)
    })
}
