//! `train` and `demo`.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use overdub::vision::{Dataset, Task, Trainer};
use overdub::{Error, ErrorKind, Result, checkpoint};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::arguments::Training;
use crate::{INTERRUPTED, Job, check_output, note, note_lines, progress};

impl Job {
    pub(crate) fn train(
        &self,
        open: impl FnOnce() -> Result<Dataset>,
        out: Option<&Path>,
        trainer: Trainer,
        training: &Training,
    ) -> Result<()> {
        let (start, report) = (Instant::now(), training.report.as_deref());
        out.map(checkpoint::check_writable).transpose()?;
        report.map(|report| check_output(report, out.as_slice())).transpose()?;
        let data = open()?;
        note_lines(&data);

        let time_left = training.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
        let mut trainer = time_left
            .into_iter()
            .fold(training.apply(trainer), Trainer::time_limit)
            .device(&self.device);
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

        // The model is safe by now, so a split that it can't be scored on is no failure of training.
        let scored = match (data.test(), report) {
            (None, None) => Err("there is no test split to score on".to_owned()),
            (_, Some(_)) => return self.evaluate(&model, data.scored(), report),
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
