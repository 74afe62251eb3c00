//! Printing an evaluation, for the `evaluate` command and at the end of `train`.

use overdub::Result;
use overdub::vision::{ClassScores, Dataset, Evaluation, Model, Summary};
use overdub_files::Output;
use serde_json::{Map, Value, json};

use crate::info::notices_as_json;
use crate::{Job, note, note_lines};

pub(crate) fn write_report(model: &Model, evaluation: &Evaluation, report: &Output) -> Result<()> {
    model.report(evaluation, report)?;
    note(format_args!("Wrote {}", report.path().display()));
    Ok(())
}

impl Job {
    pub(crate) fn show(&self, evaluation: &Evaluation, data: &Dataset) -> Result<()> {
        evaluation.notes().iter().for_each(note_lines);
        self.print_lines(&as_json(evaluation, data), evaluation)
    }
}

pub(crate) fn metrics_as_json(summary: Summary) -> Value {
    match summary {
        Summary::Classes { accuracy, balanced_accuracy, .. } => {
            json!({ "accuracy": accuracy, "balanced_accuracy": balanced_accuracy })
        }
        Summary::Boxes { map50, map, .. } => json!({ "map50": map50, "map": map }),
        _ => json!({}),
    }
}

fn as_json(evaluation: &Evaluation, data: &Dataset) -> Value {
    let (classes, boxes) = (evaluation.classes(), evaluation.boxes());
    let of_classes = classes.iter().flatten().map(|class| {
        let ClassScores { label, examples, precision, recall, f1, .. } = *class;
        (label, json!({ "images": examples, "precision": precision, "recall": recall, "f1": f1 }))
    });
    let of_boxes = boxes.iter().flatten().map(|class| {
        (class.label, json!({ "boxes": class.boxes, "ap50": class.ap50, "ap": class.ap }))
    });
    let by_class = of_classes.chain(of_boxes).map(|(label, scores)| (label.to_owned(), scores));
    let notices = data.notices().iter().chain(evaluation.notices());
    let mut result = metrics_as_json(evaluation.summary());
    result["images"] = evaluation.images().into();
    result["classes"] = Map::from_iter(by_class).into();
    result["left_out"] = notices_as_json(notices.filter(|notice| notice.is_left_out()));
    if let Some(classes) = classes {
        result["correct"] = classes.iter().map(|class| class.correct).sum::<usize>().into();
    }
    result
}
