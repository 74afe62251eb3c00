//! The steps of a run: training, validating, keeping the best and saving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use overdub_core::{Adapt, Device, Error, ErrorKind, Result, Tensor, training, value_and_grad};
use overdub_graph::{Compiled, compile};
use overdub_nn::checkpoint::{self, Run};
use overdub_nn::data::Loader;
use overdub_nn::optim::rules;

use super::feed::Feed;
use super::pace::Pace;
use super::plan::Plan;
use super::recipe::Recipe;
use super::stock::{self, Form, Stock};
use super::weights::Weights;
use super::{Epoch, Event, Method, Progress, Record, Summary, Watch, loss};
use crate::data::Truth;
use crate::evaluation::MIN_SCORE;
use crate::model::{Description, Network, Output, check_finite};
use crate::{Evaluation, Model};

/// The most work that a kill loses.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// An epoch's end is saved too, unless saving would then take more than one part in this many.
const SAVE_SHARE: u32 = 40;
/// Of a detector's training images.
const MOSAIC_SHARE: f32 = 0.5;
/// The last share of a run has no mosaics, so that a detector ends on photos as they really are.
const CALM_SHARE: f64 = 0.15;

pub(super) struct Job {
    run: Run<Weights, rules::AdamW>,
    record: Record,
    recipe: Recipe,
    description: Arc<Description>,
    train: Arc<Stock>,
    validation: Option<Stock>,
    class_weights: Vec<f32>,
    /// A detector's stem, if that isn't trained.
    stem: Option<Compiled<'static, Tensor, Tensor>>,
}

impl Job {
    pub(super) fn new(plan: Plan, watch: &mut Watch<'_>) -> Result<Self> {
        watch.note(plan.describe(&watch.trainer.device));
        let (train, validation) = stock::read(&plan, watch)?;
        let Plan { description, mut record, recipe, mut network, mut is_under_way, .. } = plan;
        let steps_an_epoch = train.split.len().div_ceil(recipe.batch) as u64;
        if record.steps_an_epoch != steps_an_epoch {
            // A time limit let the earlier run read fewer photos, or lets this one. Its weights still serve.
            (record, is_under_way) = (record.restarted(steps_an_epoch), false);
        }
        if let (Network::Classifier(classifier), Form::Features(_), 0) =
            (&mut network, &train.form, record.steps_done)
        {
            let [mean, variance] = train.moments()?.to(&watch.trainer.device)?;
            classifier.standardize_with(mean, variance);
        }
        let stem = match &network {
            Network::Detector(detector) if recipe.freezes_stem() => {
                let backbone = detector.backbone.clone();
                Some(compile(move |images| backbone.stem(images)))
            }
            _ => None,
        };
        let weights = Weights::new(network, recipe.averages());
        let mut run = Run::new(weights, recipe.optimizer(), record.seed);
        watch.trainer.out.iter().filter(|_| is_under_way).try_for_each(|out| run.resume(out))?;
        let class_weights = loss::balancing(&train.split.counts());
        Ok(Self {
            run,
            record,
            recipe,
            description,
            train: train.into(),
            validation,
            class_weights,
            stem,
        })
    }

    pub(super) fn run(mut self, watch: &mut Watch<'_>) -> Result<Model> {
        let mut pace = Pace::new(&self.record, watch);
        let (mut saved, mut save_time) = (Instant::now(), Duration::ZERO);
        while !self.record.is_finished() && !pace.is_out_of_time {
            let Record { steps_done, steps_an_epoch, .. } = self.record;
            let epoch = steps_done / steps_an_epoch;
            // From the epoch's start, so that a resume in the middle of it changes nothing.
            let is_calm = pace.share(epoch * steps_an_epoch, watch) >= 1.0 - CALM_SHARE;
            let end = (epoch + 1) * steps_an_epoch;
            for batch in self.loader(is_calm, &watch.trainer.device)?.batches(steps_done..end) {
                let (inputs, truths) = batch?;
                self.step(
                    &inputs.to(&watch.trainer.device)?,
                    &truths,
                    pace.share(self.record.steps_done, watch),
                )?;
                let (done, stops) = (self.record.steps_done, watch.is_told_to_stop());
                let loss = self.record.losses / (done - epoch * steps_an_epoch) as f64;
                pace.count(truths.len(), watch);
                let ended = (done == end || pace.is_out_of_time)
                    .then(|| self.close_epoch(loss, done == end))
                    .transpose()?;
                let is_due = saved.elapsed()
                    >= if ended.is_some() {
                        SAVE_INTERVAL.min(save_time * SAVE_SHARE)
                    } else {
                        SAVE_INTERVAL
                    };
                if is_due || stops || pace.is_out_of_time || self.record.is_finished() {
                    let start = Instant::now();
                    self.save(watch)?;
                    (saved, save_time) = (Instant::now(), start.elapsed());
                }
                let (speed, share, time_left) = pace.forecast(done, watch);
                let (epoch, epochs) = (epoch as usize + 1, self.record.epochs);
                (watch.tell)(Event::Step(Progress {
                    epoch,
                    epochs,
                    loss,
                    speed,
                    share,
                    time_left,
                    ended,
                }));
                if stops && !self.record.is_finished() {
                    let message = format!(
                        "training was stopped after {done} of {} steps",
                        self.record.steps()
                    );
                    return Err(Error::new(ErrorKind::Interrupted, message));
                }
                if pace.is_out_of_time {
                    break;
                }
            }
        }
        self.tell_end(watch);
        Ok(Model::new(self.run.model.best, self.description, Some(self.record)))
    }

    fn loader(&self, is_calm: bool, device: &Device) -> Result<Loader<Feed>> {
        let feed = Feed {
            stock: self.train.clone(),
            flips: self.record.flips,
            mosaics: if is_calm { 0.0 } else { MOSAIC_SHARE },
        };
        // Only beside another device is there a core free to work ahead.
        let workers = usize::from(*device != Device::cpu());
        Ok(Loader::new(feed, self.recipe.batch)?.even().shuffle(self.record.seed).workers(workers))
    }

    /// With the learning rate at this share of the run.
    fn step(&mut self, inputs: &Tensor, truths: &[Truth], share: f64) -> Result<()> {
        let stem = self.stem.as_ref().map(|stem| stem.call(inputs)).transpose()?;
        let of_classes = |logits: Tensor| {
            loss::of_classes(&logits, truths, &self.class_weights, self.recipe.smoothing)
        };
        let loss = |network: &Network| match network {
            // Outside of training mode, the features keep the standardisation that they were given.
            Network::Classifier(classifier) if self.record.method == Method::Head => {
                of_classes(classifier.logits(inputs)?)
            }
            Network::Detector(detector) => training(|| {
                let raw =
                    detector.forward(&stem.map_or_else(|| detector.backbone.stem(inputs), Ok)?)?;
                loss::of_boxes(&raw, truths, self.description.size, &self.class_weights)
            }),
            _ => of_classes(training(|| network.logits(inputs))?),
        };
        let Run { model: weights, optimizer, generator, .. } = &mut self.run;
        let (loss, gradients) = generator.scope(|| value_and_grad(&weights.current, loss))?;
        let (loss, steps) = (loss.item::<f32>()?, self.record.steps());
        check_finite(&[loss])?;
        optimizer.set_rate(self.recipe.schedule(steps).rate((share * steps as f64).round() as u64));
        optimizer.step(&mut weights.current, &gradients)?;
        self.record.steps_done += 1;
        self.record.losses += f64::from(loss);
        weights.settle(self.record.steps_done)
    }

    fn candidate(&self) -> &Network {
        self.run.model.candidate(self.record.steps_done)
    }

    /// Validates, and keeps the weights if they are the best. Only a whole epoch enters the history.
    fn close_epoch(&mut self, loss: f64, is_whole: bool) -> Result<Epoch> {
        let validation = self.validation.as_ref().map(|stock| self.validate(stock)).transpose()?;
        if self.record.rank(self.record.history.len() + 1, validation) {
            self.run.model.best = self.candidate().clone();
        }
        if is_whole {
            self.record.history.push(Epoch { loss, validation });
            self.record.losses = 0.0;
        }
        Ok(Epoch { loss, validation })
    }

    fn validate(&self, stock: &Stock) -> Result<Summary> {
        let model = Model::new(self.candidate().clone(), self.description.clone(), None);
        let (mut evaluation, device) =
            (Evaluation::new(stock.split.clone()), model.network.device()?);
        for indices in stock.batches() {
            let inputs = stock.inputs(&indices)?.to(&device)?;
            let outputs = match (&model.network, &stock.form) {
                (Network::Classifier(classifier), Form::Features(_)) => {
                    Output::each_of(&[classifier.logits(&inputs)?.softmax(1)?], MIN_SCORE)
                }
                _ => model.outputs(&inputs, MIN_SCORE),
            };
            indices.iter().zip(outputs?).for_each(|(&index, output)| {
                evaluation.add(&stock.split.items[index], output, 1.0)
            });
        }
        Ok(evaluation.summary())
    }

    fn save(&mut self, watch: &Watch<'_>) -> Result<()> {
        let Some(out) = &watch.trainer.out else { return Ok(()) };
        if self.record.best.is_none() {
            self.run.model.best = self.candidate().clone();
        }
        (self.run.notes, self.run.position) =
            (self.description.notes(Some(&self.record))?, self.record.steps_done);
        match self.record.is_finished() {
            true => checkpoint::save_with_notes(out, &self.run.model.best, &self.run.notes),
            false => self.run.save(out),
        }
    }

    fn tell_end(&self, watch: &mut Watch<'_>) {
        let Record { steps_done, stale, best, .. } = self.record;
        if !self.record.is_finished() {
            watch.note(format_args!(
                "The time limit is reached after {steps_done} of {} steps; `--resume` would go on",
                self.record.steps()
            ));
        } else if steps_done < self.record.steps() {
            watch.note(format_args!(
                "Stopping early, after {stale} epochs without a better validation score"
            ));
        }
        match best {
            Some((epoch, _)) => watch.note(format_args!(
                "Keeping epoch {epoch}, which did best on the validation split"
            )),
            None => watch.note(
                "Keeping the last epoch, since there is too little data for a validation split",
            ),
        }
    }
}
