//! Choosing among the forms that a folder has labels in.

use std::collections::BTreeSet;
use std::path::Path;

use overdub_core::{Error, Result};

use super::layouts::{self, Reading};
use super::survey::Survey;
use super::{Findings, Layout, Notice, Task};
use crate::malformed;

/// The richest reading, if no other contradicts it.
pub(super) fn reading(survey: &Survey, wanted: Option<Layout>) -> Result<Reading> {
    let mut notices = survey.notices.clone();
    let mut readings = layouts::read(survey, wanted, &mut notices)?;
    readings.retain_mut(|reading| {
        if reading.entries.is_empty() {
            notices.append(&mut reading.findings.notices);
        }
        !reading.entries.is_empty()
    });
    readings.sort_by_key(|reading| {
        (reading.task() != Task::Detection, reading.findings.layout as usize)
    });
    let mut readings = readings.into_iter();
    let mut best = readings.next().ok_or_else(|| nothing(survey, wanted, &notices))?;
    // If the real labels are unreadable, the one folder that holds the photos is no class.
    if best.findings.layout == Layout::Folders
        && names(&best).len() < 2
        && notices.iter().any(|notice| survey.is_document(notice.file()))
    {
        return Err(nothing(survey, wanted, &notices));
    }
    for other in readings {
        let fate = compare(&best, &other, survey).map_err(|cause| {
            let [first, second] = [&best, &other].map(|reading| reading.findings.layout);
            let flags = match first == second {
                true => "--labels FILE".to_owned(),
                false => format!("--layout {} or --layout {}", first.name(), second.name()),
            };
            malformed(format!(
                "it has labels as {first} and as {second}, and {cause}; choose with {flags}"
            ))
            .in_file(&survey.root)
        })?;
        let (layout, sources) = (other.findings.layout, &other.findings.sources);
        if let Some(fate) = fate {
            let files = sources
                .iter()
                .map(|source| &**source)
                .chain(sources.is_empty().then_some(&*survey.root));
            notices
                .extend(files.map(|file| {
                    Notice::remark(file, format_args!("not used as {layout}, {fate}"))
                }));
        }
    }
    let unlabelled = survey
        .photos
        .iter()
        .filter(|photo| !best.entries.contains_key(*photo) && !best.broken.contains(*photo));
    notices.extend(unlabelled.map(|photo| Notice::remark(photo, "left out, having no label")));
    best.findings.notices.splice(..0, notices);
    Ok(best)
}

fn names(reading: &Reading) -> BTreeSet<&str> {
    reading.entries.values().flat_map(|entry| entry.labels.names()).collect()
}

/// Why the other reading can be set aside, if that is worth telling, or else how it differs.
fn compare(
    best: &Reading,
    other: &Reading,
    survey: &Survey,
) -> Result<Option<&'static str>, String> {
    let is_folders = other.findings.layout == Layout::Folders;
    // Folders such as `images` or `batch1` only keep things tidy.
    let is_tidying =
        is_folders && (names(other).len() < 2 || names(other).is_disjoint(&names(best)));
    let (own, others) = (best.entries.len() + best.broken.len(), other.entries.len());
    if is_tidying && (2 * own >= others || names(other).len() < 2 || best.task() == other.task()) {
        return Ok(None);
    }
    if best.task() != other.task() {
        return match 2 * own >= others {
            true => Ok(Some("since boxes say more than classes")),
            false => Err(format!("only {own} of {others} photos have boxes")),
        };
    }
    let short =
        |photo: &Path| photo.strip_prefix(&survey.root).unwrap_or(photo).display().to_string();
    for (photo, entry) in &other.entries {
        match best.entries.get(photo) {
            Some(own) if !own.labels.agrees_with(&entry.labels, photo) => {
                return Err(format!("they differ on {}", short(photo)));
            }
            None if !best.broken.contains(photo) && !is_folders => {
                return Err(format!("only the second has {}", short(photo)));
            }
            _ => {}
        }
    }
    Ok(Some("having the same labels"))
}

fn nothing(survey: &Survey, wanted: Option<Layout>, notices: &[Notice]) -> Error {
    let hint = Findings::hint(notices);
    let message = match wanted {
        _ if survey.photos.is_empty() => format!("it holds no photos and no IDX files{hint}"),
        Some(layout) => format!("it has no labels as {layout}{hint}"),
        None => format!(
            "its photos have no labels{hint}; put each class in a folder, or add a CSV, Pascal VOC, COCO, YOLO or Create ML file"
        ),
    };
    malformed(message).in_file(&survey.root)
}
