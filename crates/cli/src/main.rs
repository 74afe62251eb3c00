//! The `overdub` command. Results go to standard output, and progress and errors to standard error.
#![forbid(unsafe_code)]

mod arguments;
mod onnx;
mod progress;
mod train;

use std::fmt::Display;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::Parser;
use overdub::ErrorKind;
use overdub::prelude::*;
use overdub::tuning::Timings;
use overdub::vision::{Classifier, Dataset, Evaluation, Picture, Prediction, networks};
use serde::{Serialize, Serializer};
use serde_json::json;

/// The exit status that shells give a process which Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        let status = if error.kind() == ErrorKind::Interrupted { INTERRUPTED } else { 1 };
        note(format_args!("error: {}", error.without_location()));
        status.into()
    })
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    overdub::set_threads(arguments.threads.map_or(0, NonZeroUsize::get));
    let device =
        arguments.device.as_deref().map_or_else(|| Ok(overdub::best_device()), overdub::device)?;
    let job = Job { device, json: arguments.json };
    match arguments.command {
        Command::Demo { out, training } => {
            note("A sample of Fashion-MNIST, by Zalando Research, under the MIT licence");
            job.train(Dataset::fashion_mnist_sample, out.as_deref(), false, &training)?;
        }
        Command::Train { data, out, resume, training } => {
            job.train(|| Dataset::open(data), Some(&out), resume, &training)?
        }
        Command::Evaluate { model, data } => {
            job.report(job.load(&model)?.evaluate(&Dataset::open_test(data)?)?)?;
        }
        Command::Export { model, out } => job.export(&model, &out)?,
        Command::Run { model, inputs, out } => job.run_onnx(&model, inputs.as_deref(), &out)?,
        Command::Bench { model, sample } => job.bench(&model, &sample)?,
        Command::Tune { model: Some(model), sample } => job.tune_onnx(&model, &sample)?,
        Command::Tune { model: None, .. } => job.tune(|report| networks::tune(report))?,
        Command::Predict { model, images } => return job.predict(&job.load(&model)?, &images),
    }
    Ok(ExitCode::SUCCESS)
}

/// What every command is told.
struct Job {
    device: Device,
    json: bool,
}

impl Job {
    fn tune(&self, tune: impl FnOnce(&mut dyn FnMut(&Timings)) -> Result<PathBuf>) -> Result<()> {
        note(format_args!("Tuning {}", Device::cpu().description()));
        let mut winners = Vec::new();
        let file = tune(&mut |Timings { run, default, times, .. }| {
            let each = times.iter().map(|(algorithm, time)| format!("{algorithm} {time:.2?}"));
            note(format_args!("{run}: {}", each.collect::<Vec<_>>().join(", ")));
            winners.extend(times.first().map(|(best, time)| {
                let [run, best, default] = [run.to_string(), best.to_string(), default.to_string()];
                json!({ "convolution": run, "algorithm": best, "default": default, "median_ms": 1e3 * time.as_secs_f64() })
            }));
        })?;
        self.print(
            &json!({ "file": file.to_string_lossy(), "winners": winners }),
            format_args!("{} winners are remembered in {}", winners.len(), file.display()),
        )
    }

    fn load(&self, model: &Path) -> Result<Classifier> {
        Classifier::load(model)?.to(&self.device)
    }

    fn report(&self, evaluation: Evaluation) -> Result<()> {
        let (Evaluation { correct, images, .. }, accuracy) = (evaluation, evaluation.accuracy());
        self.print(
            &json!({ "accuracy": accuracy, "correct": correct, "images": images }),
            format_args!("accuracy {:.2}% ({correct} of {images} images)", 100.0 * accuracy),
        )
    }

    /// A file that fails is reported, and the rest are still classified.
    fn predict(&self, classifier: &Classifier, files: &[PathBuf]) -> Result<ExitCode> {
        let mut status = ExitCode::SUCCESS;
        for file in files {
            let predict =
                |picture| classifier.predict(&picture).map_err(|error| error.in_file(file));
            match Picture::open(file).and_then(predict) {
                Ok(scores) => {
                    let (file, label) = (&file.to_string_lossy(), scores.label());
                    let percent =
                        100.0 * scores.scores().map(|(_, score)| score).fold(0.0, f32::max);
                    self.print(
                        &Line { file, label, scores },
                        format_args!("{file}: {label} ({percent:.1}%)"),
                    )?;
                }
                Err(error) => {
                    note(format_args!("error: {error}"));
                    status = ExitCode::FAILURE;
                }
            }
        }
        Ok(status)
    }

    fn print(&self, json: &impl Serialize, text: impl Display) -> Result<()> {
        let line = if self.json {
            serde_json::to_string(json).map_err(io::Error::from)?
        } else {
            text.to_string()
        };
        match writeln!(io::stdout(), "{line}") {
            // The reader, such as `head`, has all that it wants.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => {
                written.map_err(|error| overdub::Error::from(error).in_file("standard output"))
            }
        }
    }
}

/// One line of `predict --json`.
#[derive(Serialize)]
struct Line<'a> {
    file: &'a str,
    label: &'a str,
    #[serde(serialize_with = "by_class")]
    scores: Prediction<'a>,
}

fn by_class<S: Serializer>(prediction: &Prediction<'_>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(prediction.scores())
}

/// Writes a line to standard error. If nobody is reading, the work goes on.
fn note(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}
