//! The `overdub` command. Results go to standard output, and progress and errors to standard error.
#![forbid(unsafe_code)]

mod arguments;
mod devices;
mod evaluate;
mod onnx;
mod predict;
mod progress;
mod timing;
mod train;
mod watch;

use std::fmt::Display;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::ExitCode;

use arguments::{Arguments, Command, Trained};
use clap::Parser;
use overdub::prelude::*;
use overdub::vision::{Dataset, Model, Trainer, printable};
use overdub::{Error, ErrorKind, checkpoint, gpu};
use serde::Serialize;
use serde_json::json;

/// The exit status that shells give a process which Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    run_in_scopes(Arguments::parse()).unwrap_or_else(|error| {
        let status = if error.kind() == ErrorKind::Interrupted { INTERRUPTED } else { 1 };
        note(format_args!("error: {}", error.without_location()));
        status.into()
    })
}

fn run_in_scopes(arguments: Arguments) -> Result<ExitCode> {
    match arguments {
        Arguments { tf32: true, .. } => {
            gpu::tf32(|| run_in_scopes(Arguments { tf32: false, ..arguments }))
        }
        Arguments { deterministic: true, .. } => gpu::deterministic(|| run(arguments)),
        _ => run(arguments),
    }
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    overdub::set_threads(arguments.threads.map_or(0, NonZeroUsize::get));
    let device = match (&arguments.device, &arguments.command) {
        (Some(name), _) => overdub::device(name)?,
        // These do nothing that a GPU is for.
        (None, Command::Devices { .. } | Command::Export { .. }) => Device::cpu(),
        (None, _) => overdub::best_device(),
    };
    let job = Job { device, json: arguments.json };
    match arguments.command {
        Command::Demo { out, training } => {
            note("A sample of Fashion-MNIST, by Zalando Research, under the MIT licence");
            job.train(Dataset::fashion_mnist_sample, out.as_deref(), Trainer::new(), &training)?;
        }
        Command::Train { data, out, resume, network, training, watch } => {
            watch.around(&[&data.path, &out], || {
                job.train(
                    || data.options().open(&data.path),
                    Some(&out),
                    network.trainer().resume(resume),
                    &training,
                )
            })?;
        }
        Command::Evaluate { model, data, report } => {
            report.iter().try_for_each(|report| check_output(report, &[&model, &data.path]))?;
            let (model, data) = (
                Model::load(model)?.to(&job.device)?,
                data.options().for_scoring().open(&data.path)?,
            );
            note_lines(&data);
            job.evaluate(&model, data.scored(), report.as_deref())?;
        }
        Command::Export { model, out } => {
            check_output(&out, &[&model.file])?;
            job.load(&model)?.export(&out)?;
            job.print(
                &json!({ "file": out.to_string_lossy() }),
                format_args!("Wrote {}", out.display()),
            )?;
        }
        Command::Run { model, inputs, out, analysis, watch } => {
            let files = Vec::from_iter([&*model, &out].into_iter().chain(inputs.as_deref()));
            watch.around(&files, || job.run_onnx(&model, inputs.as_deref(), &out, &analysis))?;
        }
        Command::Bench { model, sample } => job.bench(&model, &sample)?,
        Command::Tune { model, sample } => job.tune(model.as_deref(), &sample)?,
        Command::Devices { check } => return job.devices(arguments.device.as_deref(), check),
        Command::Predict { model, images, draw, watch } => {
            let files = Vec::from_iter(images.iter().chain([&model.file]).map(|own| &**own));
            let loaded = job.load(&model)?;
            return watch.around(&files, || job.predict(&loaded, &images, draw.as_deref()));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// What every command is told.
struct Job {
    device: Device,
    json: bool,
}

impl Job {
    fn load(&self, model: &Trained) -> Result<Model> {
        Model::load(&model.file)?.threshold(model.threshold)?.to(&self.device)
    }

    /// Prints a result of one line.
    fn print(&self, json: &impl Serialize, text: impl Display) -> Result<()> {
        self.print_lines(json, printable(text))
    }

    fn print_lines(&self, json: &impl Serialize, text: impl Display) -> Result<()> {
        let line = if self.json {
            serde_json::to_string(json).map_err(io::Error::from)?
        } else {
            text.to_string()
        };
        match writeln!(io::stdout(), "{line}") {
            // The reader, such as `head`, has all that it wants.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.map_err(|error| Error::from(error).in_file("standard output")),
        }
    }
}

/// Checks that a result can be written, and wouldn't replace what it is made from.
fn check_output(out: &Path, sources: &[&Path]) -> Result<()> {
    let place = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    if sources.iter().any(|source| place(source) == place(out)) {
        return Err(Error::new(ErrorKind::Io, "it is also read; give another name for the result")
            .in_file(out));
    }
    checkpoint::check_writable(out)
}

/// Writes one line to standard error, whatever the names in it hold.
fn note(line: impl Display) {
    note_lines(printable(line));
}

/// If nobody is reading, the work goes on.
fn note_lines(lines: impl Display) {
    _ = writeln!(io::stderr(), "{lines}");
}
