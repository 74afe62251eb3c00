//! `train` and `demo`.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use overdub::distributed::{self, World};
use overdub::vision::{Dataset, Model, Task, Trainer};
use overdub::{Error, ErrorKind, Result, checkpoint};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::arguments::{Arguments, Training};
use crate::{INTERRUPTED, Job, check_output, note, note_lines, progress};

/// Trains on all ranks, and then scores on the first.
pub(crate) fn run(
    arguments: &Arguments,
    open: impl FnOnce() -> Result<Dataset>,
    out: Option<&Path>,
    trainer: Trainer,
    training: &Training,
) -> Result<()> {
    let on_first = distributed::run(|world| {
        arguments.threads.inspect(|threads| overdub::set_threads(threads.get()));
        let job = Job::new(arguments, world)?;
        let trained = job.train(world, open, out, trainer, training);
        let (data, model) = trained.map_err(Error::without_location)?;
        Ok((world.rank() == 0).then_some((job, data, model)))
    })?;
    on_first
        .map_or(Ok(()), |(job, data, model)| job.score(&model, &data, training.report.as_deref()))
}

impl Job {
    fn train(
        &self,
        world: &World,
        open: impl FnOnce() -> Result<Dataset>,
        out: Option<&Path>,
        trainer: Trainer,
        training: &Training,
    ) -> Result<(Dataset, Model)> {
        let start = Instant::now();
        if world.rank() == 0 {
            out.map(checkpoint::check_writable).transpose()?;
            training.report.iter().try_for_each(|report| check_output(report, out.as_slice()))?;
        }
        let data = open()?;
        note_lines(&data);

        let time_left = training.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
        let mut trainer = time_left
            .into_iter()
            .fold(training.apply(trainer), Trainer::time_limit)
            .device(&self.device)
            .world(world);
        if let Some(out) = out {
            trainer = trainer.out(out).stop_on(first_signal()?);
        }
        let mut display = progress::Display::new();
        let trained = trainer.train(&data, |event| display.update(event));
        let is_saved = display.finish();
        let model = trained.map_err(|error| match out {
            Some(out) if error.kind() == ErrorKind::Interrupted && is_saved => {
                let advice = "the model can be used as it is, and `overdub train --resume` goes on";
                Error::new(error.kind(), format!("{error}; {advice}")).in_file(out)
            }
            _ => error,
        })?;
        out.inspect(|out| note(format_args!("Saved {}", out.display())));
        Ok((data, model))
    }

    fn score(&self, model: &Model, data: &Dataset, report: Option<&Path>) -> Result<()> {
        // The model is safe by now, so a split that it can't be scored on is no failure of training.
        let scored = match (data.test(), report) {
            (None, None) => Err("there is no test split to score on".to_owned()),
            (_, Some(_)) => return self.evaluate(model, data.scored(), report),
            (Some(test), None) => model
                .evaluate(test)
                .map_err(|error| format!("the test split can't be scored: {error}")),
        };
        match (scored, model.task()) {
            (Ok(evaluation), _) => self.show(&evaluation),
            (Err(reason), Task::Detection) => {
                self.print(&json!({ "map50": null, "map": null, "images": 0 }), reason)
            }
            (Err(reason), _) => {
                self.print(&json!({ "accuracy": null, "correct": 0, "images": 0 }), reason)
            }
        }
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
