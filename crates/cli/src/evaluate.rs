//! `evaluate`, with which `train` ends too.

use overdub::Result;
use overdub::vision::{Evaluation, Model, Split, Summary};
use overdub_files::Output;
use serde_json::{Map, Value, json};

use crate::{Job, note};

impl Job {
    pub(crate) fn evaluate(
        &self,
        model: &Model,
        split: &Split,
        report: Option<&Output>,
    ) -> Result<()> {
        let evaluation = model.evaluate(split)?;
        if let Some(report) = report {
            model.report(&evaluation, report)?;
            note(format_args!("Wrote {}", report.path().display()));
        }
        self.show(&evaluation)
    }

    pub(crate) fn show(&self, evaluation: &Evaluation) -> Result<()> {
        evaluation.notices().iter().for_each(note);
        self.print_lines(&as_json(evaluation), evaluation)
    }
}

fn as_json(evaluation: &Evaluation) -> Value {
    let (images, classes, boxes) = (
        evaluation.images(),
        evaluation.classes().unwrap_or_default(),
        evaluation.boxes().unwrap_or_default(),
    );
    let of_classes = classes.iter().map(|own| {
        (own.label, json!({ "images": own.images, "precision": own.precision, "recall": own.recall, "f1": own.f1 }))
    });
    let of_boxes = boxes
        .iter()
        .map(|own| (own.label, json!({ "boxes": own.boxes, "ap50": own.ap50, "ap": own.ap })));
    let by_class = Map::from_iter(
        of_classes.chain(of_boxes).map(|(label, scores)| (label.to_owned(), scores)),
    );
    match evaluation.summary() {
        Summary::Classes { accuracy, balanced_accuracy, .. } => {
            let correct: usize = classes.iter().map(|own| own.correct).sum();
            json!({ "accuracy": accuracy, "balanced_accuracy": balanced_accuracy, "correct": correct, "images": images, "classes": by_class })
        }
        Summary::Boxes { map50, map, .. } => {
            json!({ "map50": map50, "map": map, "images": images, "classes": by_class })
        }
        _ => json!({ "images": images }),
    }
}
