//! A whole toolkit for a made-up medium, in which an example is one reading of a thermometer.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use overdub_core::random::Generator;
use overdub_core::{Adapt, ErrorKind, Result, Tensor, ops};
use overdub_nn::Layer;
use overdub_nn::checkpoint::Reader;
use overdub_nn::layers::Linear;
use overdub_nn::optim::{AdamW, Schedule};
use overdub_toolkit::classes::{self, Lookalikes};
use overdub_toolkit::model_file::{self, Contents, Description};
use overdub_toolkit::scores::{Confusion, Summary};
use overdub_toolkit::splits::{Example, Part, Purpose, Split, Splits};
use overdub_toolkit::train::{self, Defaults, Event, Options, Recipe, Record, Session};
use serde::{Deserialize, Serialize};

/// It is of class 0 below zero degrees, and otherwise of class 1.
#[derive(Clone, Debug)]
struct Reading(i16);

impl Example for Reading {
    fn fingerprint(&self) -> u64 {
        self.0.cast_unsigned().into()
    }

    fn class(&self) -> Option<usize> {
        Some((self.0 >= 0).into())
    }
}

#[derive(Clone, Debug)]
struct Readings {
    part: Part,
    classes: Vec<String>,
    readings: Vec<Reading>,
}

impl Split for Readings {
    type Example = Reading;

    const NOUN: &'static str = "readings";

    fn part(&self) -> Part {
        self.part
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }

    fn items(&self) -> &[Reading] {
        &self.readings
    }

    fn source(&self) -> &Path {
        Path::new("log")
    }

    fn name(&self, reading: &Reading) -> PathBuf {
        format!("log/{}", reading.0).into()
    }

    fn subset(&self, part: Part, readings: Vec<Reading>) -> Self {
        Self { part, readings, classes: self.classes.clone() }
    }
}

impl Readings {
    fn new(part: Part, degrees: impl IntoIterator<Item = i16>) -> Self {
        Self {
            part,
            classes: names(&["ice", "water"]),
            readings: degrees.into_iter().map(Reading).collect(),
        }
    }

    fn tensors(&self) -> Result<(Tensor, Tensor)> {
        let (count, readings) = (self.readings.len(), self.readings.iter());
        let inputs = readings.clone().map(|reading| f32::from(reading.0) / 10.0).collect();
        let labels = readings.map(|reading| i64::from(reading.0 >= 0)).collect();
        Ok((Tensor::from_vec(inputs, [count, 1])?, Tensor::from_vec(labels, [count])?))
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Thermometer;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Settings {
    unit: char,
}

impl Description for Thermometer {
    type Network = Linear;
    type Settings = Settings;

    const KIND: &'static str = "a thermometer";

    fn blank_network(&self, _: &Reader) -> Result<Linear> {
        Linear::new(1, 2)
    }
}

struct Regression {
    train: (Tensor, Tensor),
    validation: (Tensor, Tensor),
}

impl Recipe for Regression {
    type Network = Linear;
    type Data = (Tensor, Tensor);

    fn data(&self, _: f64) -> Self::Data {
        self.train.clone()
    }

    fn optimizer(&self) -> AdamW {
        AdamW::new(0.0)
    }

    fn schedule(&self, steps: u64) -> Schedule {
        Schedule::cosine(0.2, 0.01, steps)
    }

    fn averages_weights(&self) -> bool {
        true
    }

    fn objective(
        &self,
        (inputs, labels): (Tensor, Tensor),
        _: f64,
    ) -> Result<impl FnOnce(&Linear) -> Result<Tensor>> {
        Ok(move |network: &Linear| ops::cross_entropy(&network.forward(&inputs)?, &labels))
    }

    fn validate(&self, network: &Linear) -> Result<Option<Summary>> {
        let ((inputs, labels), mut confusion) = (&self.validation, Confusion::new(2));
        let predictions = network.forward(inputs)?.argmax(1)?.to_vec::<i64>()?;
        for (label, predicted) in labels.to_vec::<i64>()?.into_iter().zip(predictions) {
            confusion.add(label as usize, predicted as usize);
        }
        Ok(Some(confusion.summary()))
    }
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

/// Trains for 6 epochs of 10 steps, or goes on from `out`. It asks to stop once it has seen `stop_after` steps.
fn fit(out: &Path, stop_after: Option<usize>) -> Result<(Linear, Record<Settings>)> {
    let mut options = Options::default();
    (options.out, options.resumes, options.patience) = (Some(out.into()), true, Some(0));
    let mut steps = 0;
    let mut listener = |event: Event<'_>| {
        steps += usize::from(matches!(event, Event::Step(_)));
        options.stop.store(Some(steps) == stop_after, Ordering::Relaxed);
    };
    let session = &mut Session::new(&options, Readings::NOUN, ["log"], &mut listener)?;
    let (network, record) = match session.file_to_resume()? {
        Some(file) => {
            let Contents { network, record, .. } = model_file::open::<Thermometer>(file)?;
            (network, session.resume(file, record, 7, |_| Ok(None))?)
        }
        None => {
            let defaults = Defaults { batch: 4, examples_seen: 240, epochs: 1..=100 };
            let record = Record::new(session, Settings { unit: 'C' }, &defaults, 40, 7);
            (Generator::new(0).scope(|| Linear::new(1, 2))?, record)
        }
    };
    let recipe = Regression {
        train: Readings::new(Part::Train, -20..20).tensors()?,
        validation: Readings::new(Part::Validation, [-30, -25, 25, 30]).tensors()?,
    };
    train::run(session, &recipe, &Thermometer, network, record)
}

#[test]
fn an_interrupted_run_resumes_to_the_same_model() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (whole, record) = fit(&folder.path().join("whole"), None)?;
    assert_eq!(
        (record.history().len(), record.best_validation().map(Summary::score)),
        (6, Some(1.0))
    );

    let path = folder.path().join("interrupted");
    let error = fit(&path, Some(13)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);
    assert!(error.to_string().contains("after 14 of 60 steps"), "{error}");
    let (_, resumed) = fit(&path, None)?;
    assert_eq!(resumed.history(), record.history());
    let saved = model_file::open::<Thermometer>(&path)?.network.tensors()?;
    for (name, expected) in whole.tensors()? {
        assert_eq!(saved[&name].to_vec::<f32>()?, expected.to_vec::<f32>()?);
    }
    Ok(())
}

#[test]
fn a_record_holds_the_toolkits_settings_and_refuses_unknown_ones() {
    let stored = r#"{"unit":"C","seed":1,"batch":4,"epochs":2,"patience":null,"data":7,"steps_an_epoch":3,"steps_done":0,"losses":0.1,"history":[],"best":null,"stale":0}"#;
    let record: Record<Settings> = serde_json::from_str(stored).unwrap();
    assert_eq!(serde_json::to_string(&record).unwrap(), stored);
    let newer = stored.replace(r#""seed""#, r#""gain":2,"seed""#);
    let error = serde_json::from_str::<Record<Settings>>(&newer).unwrap_err();
    assert!(error.to_string().contains("unknown field `gain`"), "{error}");
}

#[test]
fn a_tenth_of_each_class_is_held_out_and_copies_are_not_scored() -> Result<()> {
    let read = [
        Some(Readings::new(Part::Train, -10..30)),
        None,
        Some(Readings::new(Part::Test, [29, 30])),
    ];
    let mut notices = Vec::new();
    let splits = Splits::new("log".as_ref(), read, Purpose::Training, false, &mut notices)?;
    assert_eq!(Vec::from_iter(splits.iter().map(Split::counts)), [[9, 27], [1, 3], [0, 1]]);
    assert!(splits.is_held_out() && notices.len() == 1);
    assert!(notices[0].reason().contains("a copy of 29 in the"), "{}", notices[0]);
    Ok(())
}

#[test]
fn classes_are_matched_to_a_models_by_name() {
    let (data, model) = (names(&["Ice", "steam", "water"]), names(&["water", "ice"]));
    let merged = classes::align(&data, &model, Some(Lookalikes::Merged));
    assert_eq!(merged, Ok((names(&["water", "ice", "steam"]), vec![1, 2, 0])));
    assert_eq!(classes::align(&data, &model, Some(Lookalikes::Kept)).unwrap().1, [2, 3, 0]);
    assert!(classes::align(&data, &model, None).unwrap_err().contains("--merge-classes"));
    assert_eq!(classes::normalized(&names(&["0.0", "1,0"]), false), ["0", "1"]);
    assert_eq!(classes::normalized(&names(&["0.0", "1,000"]), false), ["0.0", "1,000"]);
}
