//! `train` and `demo`.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use overdub::vision::{Dataset, Stage, Trainer};
use overdub::{Error, ErrorKind, Result, checkpoint};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::arguments::Training;
use crate::{INTERRUPTED, Job, note, progress};

impl Job {
    pub(crate) fn train(
        &self,
        open: impl FnOnce() -> Result<Dataset>,
        out: Option<&Path>,
        resume: bool,
        training: &Training,
    ) -> Result<()> {
        out.map(checkpoint::check_writable).transpose()?;
        let data = open()?;
        let (images, [height, width], classes) =
            (data.train().len(), data.train().size(), data.classes().len());
        let tests = data.test().map_or("no".to_owned(), |test| test.len().to_string());
        note(format_args!(
            "{images} training and {tests} test images of {width}×{height}, in {classes} classes"
        ));
        note(format_args!("Training on {}", self.device.description()));

        let trainer = Trainer::new().device(&self.device).resume(resume);
        let trainer = training.epochs.into_iter().fold(trainer, Trainer::epochs);
        let mut trainer = training.seed.into_iter().fold(trainer, Trainer::seed);
        if let Some(out) = out {
            describe(out, resume);
            trainer = trainer.out(out).stop_on(first_signal()?);
        }
        let display = progress::Display::new();
        let classifier =
            trainer.train(&data, move |progress| display.update(progress)).map_err(|error| {
                match out {
                    Some(out) if error.kind() == ErrorKind::Interrupted => {
                        let advice =
                            "the model can be used as it is, and `overdub train --resume` goes on";
                        Error::new(error.kind(), format!("{error}; {advice}")).in_file(out)
                    }
                    _ => error,
                }
            })?;
        out.inspect(|out| note(format_args!("Saved {}", out.display())));
        match data.test() {
            Some(test) => self.report(classifier.evaluate(test)?),
            None => self.print(
                &json!({ "accuracy": null, "correct": 0, "images": 0 }),
                "no test split to score on",
            ),
        }
    }
}

/// Says what becomes of a run that the file holds already.
fn describe(out: &Path, resume: bool) {
    let name = out.display();
    match Stage::of(out) {
        Ok(stage) if resume => note(format_args!(
            "Resuming {name} after {} of {} steps",
            stage.steps_done(),
            stage.steps()
        )),
        Ok(stage) if !stage.is_finished() => note(format_args!(
            "Starting again over the unfinished run in {name}; `--resume` would go on with it"
        )),
        Err(_) if resume && !out.exists() => {
            note(format_args!("There is no {name} to resume, so training starts anew"))
        }
        _ => {}
    }
}

/// A flag that Ctrl-C or a request to terminate sets. A second one ends the process at once.
fn first_signal() -> Result<Arc<AtomicBool>> {
    let stop = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, INTERRUPTED.into(), Arc::clone(&stop))?;
        flag::register(signal, Arc::clone(&stop))?;
    }
    Ok(stop)
}
