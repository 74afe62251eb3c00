//! Trains an LSTM to predict a text's next character, and then lets it write.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use overdub::data::{DataSource, Loader};
use overdub::optim::{AdamW, Schedule};
use overdub::prelude::*;
use overdub::random::Generator;
use overdub::{ensure, nn, ops};
use overdub_examples::{Failure, exit, sample};

/// Trains a character LSTM on a text, and lets it write.
#[derive(Parser)]
struct Arguments {
    /// A UTF-8 file
    text: PathBuf,
    /// The number of batches to train on
    #[arg(long, default_value_t = 1000)]
    steps: u64,
    /// The units of each layer
    #[arg(long, default_value_t = 256)]
    width: usize,
    /// How adventurous its writing is
    #[arg(long, default_value_t = 0.6)]
    temperature: f64,
}

/// The characters that one example predicts.
const WINDOW: usize = 64;

/// Every stretch of the text that is one longer than the window.
struct Stretches(Tensor);

impl DataSource for Stretches {
    type Item = (Tensor, Tensor);

    fn count(&self) -> Result<usize> {
        ensure!(self.0.len() > WINDOW, Invalid, "the text needs more than {WINDOW} characters");
        Ok(self.0.len() - WINDOW)
    }

    fn get(&self, start: usize) -> Result<Self::Item> {
        Ok((self.0.slice(0, start..start + WINDOW)?, self.0.slice(0, start + 1..=start + WINDOW)?))
    }
}

#[derive(Adapt)]
struct Writer {
    letters: nn::Embedding,
    lstm: nn::Lstm,
    head: nn::Linear,
}

type Memory = (Tensor, Tensor);

impl Writer {
    fn read(&self, text: &Tensor, memory: Option<&Memory>) -> Result<(Tensor, Memory)> {
        let (outputs, memory) = self.lstm.run(&self.letters.forward(text)?, memory)?;
        Ok((self.head.forward(&outputs)?, memory))
    }
}

fn main() -> ExitCode {
    exit(Generator::new(0).scope(|| run(&Arguments::parse())))
}

fn run(&Arguments { ref text, steps, width, temperature }: &Arguments) -> Result<(), Failure> {
    let text =
        std::fs::read_to_string(text).map_err(|error| overdub::Error::from(error).in_file(text))?;
    let alphabet = Vec::from_iter(BTreeSet::from_iter(text.chars()));
    let codes = Vec::from_iter(
        text.chars().map(|letter| alphabet.partition_point(|&other| other < letter) as i64),
    );
    let codes = Tensor::from_vec(codes, [text.chars().count()])?;
    let loader = Loader::new(Stretches(codes.clone()), 32)?.even().shuffle(0);

    let mut writer = Writer {
        letters: nn::Embedding::new(alphabet.len(), width)?,
        lstm: nn::Lstm::new(width, width, nn::Recurrent::new().layers(2).dropout(0.1))?,
        head: nn::Linear::new(width, alphabet.len())?,
    };
    eprintln!("{}", writer.summary()?);
    let mut optimizer = AdamW::new(Schedule::one_cycle(0.01, steps)).clip_norm(1.0);
    for (step, batch) in (1u64..).zip(loader.batches(0..steps)) {
        let (seen, next) = batch?;
        let loss = |writer: &Writer| {
            ops::cross_entropy(&writer.read(&seen, None)?.0.transpose(1, 2)?, &next)
        };
        let (loss, gradients) = training(|| value_and_grad(&writer, loss))?;
        optimizer.step(&mut writer, &gradients)?;
        if step.is_multiple_of(50) {
            eprintln!("step {step}: {:.2} bits a character", loss.item::<f32>()? / 2f32.ln());
        }
    }

    let (mut unread, mut memory, mut written) = (codes.slice(0, ..WINDOW)?, None, String::new());
    for _ in 0..400 {
        let (logits, next) = writer.read(&unread.unsqueeze(0)?, memory.as_ref())?;
        let code = sample(&logits.at(0, 0)?.at(0, unread.len() - 1)?, temperature)?;
        (unread, memory) = (Tensor::from_vec(vec![code], [1])?, Some(next));
        written.push(alphabet[code as usize]);
    }
    println!("{written}");
    Ok(())
}
