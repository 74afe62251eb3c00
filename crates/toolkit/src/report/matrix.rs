//! The confusion matrix, as an HTML table.

use super::{Escaped, Report, weakest};
use crate::scores::Confusion;

/// The most classes that the matrix shows. It takes the weakest.
const MAX_CLASSES: usize = 30;

impl Report {
    /// Adds a classifier's confusion matrix.
    pub fn add_confusion(&mut self, confusion: &Confusion, names: &[String]) {
        let (classes, caveat) =
            weakest(confusion.numbered_scores(names), MAX_CLASSES, |(_, class)| {
                if class.examples == 0 { 1.0 } else { class.recall }
            });
        let mut html = format!(
            "<p>A row is the true class, and a column what it was called.</p>{caveat}\n<table class=matrix><tr><td></td>"
        );
        for (_, scores) in &classes {
            html += &format!("<th><span>{}</span></th>", Escaped(scores.label));
        }
        for &(class, scores) in &classes {
            html += &format!("</tr>\n<tr><th>{}</th>", Escaped(scores.label));
            for &(predicted, _) in &classes {
                html +=
                    &cell(confusion.count(class, predicted), scores.examples, predicted == class);
            }
        }
        self.add_section("Confusion matrix", html + "</tr></table>");
    }
}

fn cell(count: usize, row_total: usize, is_right: bool) -> String {
    if count == 0 {
        return "<td></td>".into();
    }
    // The square root keeps a rare mistake visible.
    let shade = (count as f64 / row_total as f64).sqrt();
    let kind = if is_right { "right" } else { "wrong" };
    format!(r#"<td class={kind} style="--share:{shade:.2}">{count}</td>"#)
}
