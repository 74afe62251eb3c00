//! The sections of a classifier's or a detector's report.

mod mistakes;

use overdub_core::Result;
use overdub_files::Destination;
use overdub_toolkit::report::Report;

use crate::evaluation::Metrics;
use crate::{Evaluation, Model, malformed};

impl Model {
    /// Writes one self-contained HTML page about an evaluation of this model: the training curves, the
    /// scores by class, the confusion matrix or the precision-recall curves, and the worst mistakes.
    pub fn report(&self, evaluation: &Evaluation, path: impl Destination) -> Result<()> {
        let (split, summary) = (&evaluation.split, evaluation.summary());
        let mut report =
            Report::new(&self.description, split, summary, evaluation.images(), "images");
        for note in evaluation.notes() {
            report.add_notice(&note);
        }
        if let Some(record) = &self.record {
            report.add_history(record.history(), record.best_epoch());
        }
        report.add_scores(&evaluation.table());
        match &evaluation.metrics {
            Metrics::Classes(confusion) => report.add_confusion(confusion, &split.classes),
            Metrics::Boxes(matches) => {
                let curves =
                    matches.curves().map(|(class, curve)| (&*split.classes[class], curve.to_vec()));
                let title = "Precision against recall, at an overlap of 0.5";
                report.add_precision_recall(title, curves.collect());
            }
        }
        mistakes::write(&mut report, evaluation, self.threshold).map_err(malformed)?;
        report.save(path)
    }
}
