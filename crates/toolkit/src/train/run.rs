//! The training loop: taking steps, validating, keeping the best weights, and saving.

use std::time::{Duration, Instant};

use overdub_core::random::Generator;
use overdub_core::{Device, Result, ensure};
use overdub_files::Output;
use overdub_nn::checkpoint::Run;
use overdub_nn::data::{DataSource, Loader, Shards};
use overdub_nn::distributed::DataParallel;
use overdub_nn::optim::rules;

use super::pace::Pace;
use super::weights::Weights;
use super::{Epoch, Event, Progress, Recipe, Record, Session, check_finite};
use crate::model_file::{self, Description};

/// The most work that a kill can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// The end of an epoch is saved too, if the time since the last save is this many times what that took.
const WORK_PER_SAVE: u32 = 40;

/// Trains until the record says that the run is finished, and saves along the way.
///
/// `network` has the initial weights, or the best of the run that is resumed. Returns the weights of
/// the epoch that did best on the validation split, and the final record.
pub fn run<D: Description>(
    session: &mut Session<'_>,
    recipe: &impl Recipe<Network = D::Network>,
    description: &D,
    network: D::Network,
    mut record: Record<D::Settings>,
) -> Result<(D::Network, Record<D::Settings>)> {
    record.fit_to(recipe.data(0.0).count()?);
    let weights = Weights::new(network, recipe.averages_weights());
    let mut state = Run::new(weights, recipe.optimizer(), record.seed);
    if record.has_checkpoint
        && let Some(file) = &session.options.out
    {
        state.resume(file)?;
        // Each save continues this file, so it needs no backup. A finished model does get one.
        if let Some(output) = &session.output {
            output.supersede();
        }
    }
    let Run { model: mut weights, optimizer, generator, .. } = state;
    let optimizer = DataParallel::new(session.world(), &mut weights.current, optimizer)?;
    session.poll()?;
    let mut training = Training {
        pace: Pace::new(&record, session),
        last_save: Instant::now(),
        save_time: Duration::ZERO,
        session,
        recipe,
        description,
        record,
        weights,
        optimizer,
        generator,
    };
    while !training.record.is_finished() {
        training.run_epoch()?;
    }
    training.explain_result();
    Ok((training.weights.best, training.record))
}

/// A run that is under way.
struct Training<'a, 'b, R, D: Description> {
    session: &'a mut Session<'b>,
    recipe: &'a R,
    description: &'a D,
    record: Record<D::Settings>,
    weights: Weights<D::Network>,
    optimizer: DataParallel<rules::AdamW>,
    generator: Generator,
    pace: Pace,
    last_save: Instant,
    /// How long the last save took.
    save_time: Duration,
}

impl<R: Recipe<Network = D::Network>, D: Description> Training<'_, '_, R, D> {
    /// Runs what is left of the current epoch, or as much of it as the time limit allows.
    fn run_epoch(&mut self) -> Result<()> {
        let steps_per_epoch = self.record.steps_per_epoch;
        let epoch = self.record.steps_done / steps_per_epoch;
        let (first_step, end_step) = (epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch);
        // This is the progress at the epoch's start, so a resume in the middle of it changes nothing.
        let loader = self.loader(self.pace.progress(first_step, self.session))?;
        for batch in loader.batches(self.record.steps_done..end_step) {
            let (batch, share) = batch?;
            self.step(batch, share)?;
            self.session.poll()?;
            let done = self.record.steps_done;
            self.pace
                .count_examples(loader.examples_before(done) - loader.examples_before(done - 1));

            let loss = self.record.loss_sum / (done - first_step) as f64;
            let is_out_of_time = self.session.time_used >= 1.0;
            let ends_epoch = done == end_step || is_out_of_time;
            let ended = if ends_epoch { Some(self.end_epoch(loss)?) } else { None };
            let progress = self.progress(epoch, loss, ended);
            let steps = self.record.steps();
            if is_out_of_time && !self.record.is_finished() {
                let line = format!("The time limit is reached after {done} of {steps} steps");
                self.session.note(line);
                self.record.finish_early();
            }
            if self.is_save_due(ends_epoch) {
                self.save()?;
            }
            self.session.report(Event::Step(progress));
            ensure!(
                !self.session.is_told_to_stop || self.record.is_finished(),
                Interrupted,
                "training was stopped after {done} of {steps} steps"
            );
            if is_out_of_time {
                break;
            }
        }
        Ok(())
    }

    fn loader(&self, progress: f64) -> Result<Shards<R::Data>> {
        // Only when another device does the training is there a core free to load ahead.
        let workers = usize::from(*self.session.device() != Device::cpu());
        let loader = Loader::new(self.recipe.data(progress), self.record.batch)?;
        loader.even().shuffle(self.record.seed).workers(workers).shard(self.session.world())
    }

    /// Takes one step on this rank's part of a batch.
    fn step(&mut self, batch: <R::Data as DataSource>::Item, share: f64) -> Result<()> {
        let steps = self.record.steps();
        let progress = self.pace.progress(self.record.steps_done, self.session);
        let rate = self.recipe.schedule(steps).rate((progress * steps as f64).round() as u64);
        self.optimizer.optimizer_mut().set_rate(rate);

        let objective = self.recipe.objective(batch, share)?;
        let step = || self.optimizer.step(&mut self.weights.current, share, objective);
        let loss = self.generator.scope(step)?.item::<f32>()?;
        check_finite(&[loss])?;
        self.record.steps_done += 1;
        self.record.loss_sum += f64::from(loss);
        self.weights.after_step(self.record.steps_done)
    }

    /// Validates the weights, and keeps them if they are the best so far.
    fn end_epoch(&mut self, loss: f64) -> Result<Epoch> {
        let candidate = self.weights.candidate(self.record.steps_done);
        let epoch = Epoch { loss, validation: self.recipe.validate(candidate)? };
        if self.record.end_epoch(epoch) {
            self.weights.best = candidate.clone();
        }
        Ok(epoch)
    }

    fn progress(&self, epoch: u64, loss: f64, ended: Option<Epoch>) -> Progress {
        let done = self.record.steps_done;
        let share = self.pace.progress(done, self.session);
        Progress {
            epoch: epoch as usize + 1,
            epochs: self.pace.likely_steps(done, share).div_ceil(self.record.steps_per_epoch)
                as usize,
            loss,
            speed: self.pace.examples_per_second(),
            share,
            time_left: self.pace.time_left(share),
            ended,
        }
    }

    fn is_save_due(&self, ends_epoch: bool) -> bool {
        let since_save = self.last_save.elapsed();
        self.session.is_told_to_stop
            || self.record.is_finished()
            || since_save >= SAVE_INTERVAL
            || ends_epoch && since_save >= self.save_time * WORK_PER_SAVE
    }

    fn save(&mut self) -> Result<()> {
        let start = Instant::now();
        // With no validation score to go by, the latest weights are the best.
        if self.record.best_epoch().is_none() {
            self.weights.best = self.weights.candidate(self.record.steps_done).clone();
        }
        if let Some(output) = &self.session.output {
            let written = self.write(output);
            // The user must hear of a backup even if the write then failed.
            if let Some(backup) = output.take_backup() {
                self.session.note(backup);
            }
            written?;
        }
        (self.last_save, self.save_time) = (Instant::now(), start.elapsed());
        Ok(())
    }

    fn write(&self, output: &Output) -> Result<()> {
        let record = Some(&self.record);
        if self.record.is_finished() {
            return model_file::save(output, self.description, &self.weights.best, record);
        }
        let mut state = Run::new(self.weights.clone(), self.optimizer.optimizer().clone(), 0);
        state.generator = Generator::resume(self.generator.seed(), self.generator.position());
        state.notes = model_file::notes(self.description, record)?;
        state.position = self.record.steps_done;
        state.save(output)
    }

    fn explain_result(&mut self) {
        if self.record.steps_done < self.record.steps() {
            let epochs = self.record.epochs_since_best;
            let line =
                format!("Stopping early, after {epochs} epochs without a better validation score");
            self.session.note(line);
        }
        self.session.note(match self.record.best_epoch() {
            Some(epoch) => format!("Keeping epoch {epoch}, which did best on the validation split"),
            None => "Keeping the last epoch, since there is too little data for a validation split"
                .into(),
        });
    }
}
