//! The worst mistakes, as pictures.

use std::fmt::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use overdub_core::Result;
use overdub_toolkit::report::{Escaped, Report};
use overdub_toolkit::splits::Split as _;

use crate::evaluation::{Mistake, Verdict};
use crate::{Evaluation, Split, Task, parallel};

pub(super) fn write(
    page: &mut Report,
    Evaluation { split, mistakes, .. }: &Evaluation,
    threshold: f32,
) -> fmt::Result {
    let mistakes = Vec::from_iter(mistakes.iter());
    let has_boxes = split.task == Task::Detection;
    writeln!(page, "<section class=wide><h2>Worst mistakes</h2>")?;
    if mistakes.is_empty() {
        writeln!(page, "<p>There are none.</p>")?;
    } else if has_boxes {
        writeln!(
            page,
            "<ul class=legend><li class=right>right</li><li class=wrong>wrong, with a score over {threshold}</li><li class=missed>missed</li></ul>"
        )?;
    }
    writeln!(page, r#"<div class="gallery{}">"#, if has_boxes { " large" } else { "" })?;
    let thumbnails = parallel::map(&mistakes, |mistake| {
        thumbnail(split, mistake, if has_boxes { 560.0 } else { 280.0 })
    });
    for (mistake, thumbnail) in mistakes.iter().zip(thumbnails) {
        let file = Escaped(split.short(split.file(&mistake.item)).display());
        match thumbnail {
            Ok(jpeg) => write!(
                page,
                r#"<figure><div><img alt="{file}" src="data:image/jpeg;base64,{jpeg}">"#
            )?,
            Err(error) => write!(page, "<figure><div>{}", Escaped(error))?,
        }
        let caption = match mistake.item.truth.class() {
            Some(class) => {
                let (_, predicted) = mistake.verdicts[0];
                format!(
                    "<b>{}</b>, called <b>{}</b> ({:.0}%)",
                    Escaped(&split.classes[class]),
                    Escaped(&split.classes[predicted.class]),
                    100.0 * predicted.score
                )
            }
            None => write_boxes(page, split, mistake)?,
        };
        writeln!(
            page,
            r#"</div><figcaption>{caption}<small title="{file}">{file}</small></figcaption></figure>"#
        )?;
    }
    writeln!(page, "</div></section>")
}

fn thumbnail(split: &Split, mistake: &Mistake, longest: f32) -> Result<String> {
    let (picture, size) = (split.picture(&mistake.item)?, mistake.item.size);
    let factor = (longest / size.width.max(size.height) as f32).min(1.0);
    Ok(STANDARD.encode(picture.stretched(size.scaled(factor))?.jpeg(80)?))
}

/// Draws the boxes over a thumbnail, and returns its caption.
fn write_boxes(page: &mut Report, split: &Split, mistake: &Mistake) -> Result<String, fmt::Error> {
    for (verdict, found) in &mistake.verdicts {
        let name = Escaped(&split.classes[found.class]);
        let (kind, label) = match verdict {
            Verdict::Right => ("right", String::new()),
            Verdict::Wrong => ("wrong", format!("<span>{name} {:.0}%</span>", 100.0 * found.score)),
            Verdict::Missed => ("missed", format!("<span>{name}</span>")),
        };
        let ([left, top, ..], [width, height]) = (
            found.bounds.edges().map(|share| 100.0 * share),
            found.bounds.extent().map(|share| 100.0 * share),
        );
        write!(
            page,
            r#"<i class={kind} title="{name}" style="left:{left:.1}%;top:{top:.1}%;width:{width:.1}%;height:{height:.1}%">{label}</i>"#
        )?;
    }
    let [right, wrong, missed] = [Verdict::Right, Verdict::Wrong, Verdict::Missed]
        .map(|wanted| mistake.verdicts.iter().filter(|(verdict, _)| *verdict == wanted).count());
    Ok(format!("<b>{wrong}</b> wrong, <b>{missed}</b> missed, {right} right"))
}
