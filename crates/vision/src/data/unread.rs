//! Labels that weren't read, and files that may hold some. Both stop the run, with the file and the cause.

use std::collections::{BTreeSet, HashMap};

use overdub_core::{Error, Result};
use overdub_toolkit::splits::Part;

use super::SPLIT_NAMES;
use super::files::{File, Survey, paths};
use super::reading::Reading;
use super::{Notice, OpenOptions, Task};
use crate::malformed;

/// Labels that are there but can't be read.
pub(super) struct BadLabel {
    pub(super) source: File,
    /// The photo that they are for, if that is known.
    pub(super) photo: Option<File>,
    pub(super) cause: String,
    /// Whether it is about one photo, so that the rest can be read without that one.
    pub(super) is_skippable: bool,
}

/// A file that may hold labels.
pub(super) struct UnreadFile {
    pub(super) file: File,
    /// Why it wasn't read.
    pub(super) cause: String,
    /// The photos that it is about, if that is known.
    pub(super) photos: Option<Vec<File>>,
}

/// Fails at the first bad label, unless the user lets its photo be left out. Returns the photos
/// that are left out.
pub(super) fn skip(
    survey: &Survey,
    options: &OpenOptions,
    reading: &mut Reading,
) -> Result<BTreeSet<File>> {
    let faults = std::mem::take(&mut reading.faults);
    let stopping = faults.iter().filter(|fault| !(options.skips_bad_labels && fault.is_skippable));
    if let Some(BadLabel { source, photo, cause, is_skippable }) =
        stopping.clone().min_by_key(|fault| fault.is_skippable)
    {
        let mut message =
            match photo.as_ref().filter(|photo| photo.file_stem() != source.file_stem()) {
                Some(photo) => format!("for {}, {cause}", survey.short(photo)),
                None => cause.clone(),
            };
        if let more @ 1.. = stopping.count() - 1 {
            message += &format!(" (and {more} more)");
        }
        return Err(match is_skippable {
            // Skipping would leave nothing.
            true if reading.entries.is_empty() && reading.task == Task::Detection => {
                malformed(message).in_file(source)
            }
            true => malformed(message + ". To leave such photos out, give --skip-bad-labels")
                .in_file(source),
            false => refusal(survey, options, reading, source, &message),
        });
    }
    let mut skipped = BTreeSet::new();
    for BadLabel { source, photo, cause, .. } in faults {
        reading.notices.push(match &photo {
            Some(photo) => {
                Notice::skipped(photo, format_args!("in {}, {cause}", survey.short(&source)))
            }
            None => Notice::fault(&source, cause),
        });
        skipped.extend(photo);
    }
    reading.entries.retain(|photo, _| !skipped.contains(photo));
    Ok(skipped)
}

/// Fails if an unread file may have the labels of a photo that has none. Otherwise it is only noted.
pub(super) fn check(
    survey: &Survey,
    options: &OpenOptions,
    reading: &mut Reading,
    skipped: &BTreeSet<File>,
    unread_files: &[UnreadFile],
) -> Result<()> {
    let is_labelled = |photo: &File| reading.entries.contains_key(photo) || skipped.contains(photo);
    let is_complete = survey.photos.iter().all(is_labelled);
    let matters = |unread: &&UnreadFile| match &unread.photos {
        Some(photos) if !reading.entries.is_empty() => !photos.iter().all(is_labelled),
        _ => !is_complete,
    };
    if let Some(UnreadFile { file, cause, .. }) = unread_files.iter().find(matters) {
        return Err(refusal(survey, options, reading, file, cause));
    }
    let notice = |UnreadFile { file, cause, .. }: &UnreadFile| {
        Notice::left_out(file, format_args!("since {cause}"))
    };
    reading.notices.extend(unread_files.iter().map(notice));
    Ok(())
}

/// Fails if an unread file such as `test.xlsx` or `splits.mat` may be all that keeps some photos out of training.
pub(super) fn check_splits(
    survey: &Survey,
    options: &OpenOptions,
    reading: &Reading,
    parts: &HashMap<File, Part>,
    unread_files: &[UnreadFile],
) -> Result<()> {
    let found = BTreeSet::from_iter(parts.values().copied());
    let matters = |UnreadFile { file, photos, .. }: &&UnreadFile| match SPLIT_NAMES
        .of_file(&survey.root, file)
    {
        // TensorFlow's records have photos of their own.
        _ if photos.is_some() || paths::extension(file).ends_with("record") => false,
        Some(Part::Train) | None => {
            found.len() == 1 && SPLIT_NAMES.is_about_splits(&paths::name(file))
        }
        Some(part) => !found.contains(&part),
    };
    match unread_files.iter().find(matters) {
        Some(UnreadFile { file, cause, .. }) => Err(refusal(survey, options, reading, file, cause)),
        None => Ok(()),
    }
}

/// An error about a file, with advice on how to go on without it, unless the user asked for that
/// file.
pub(super) fn refusal(
    survey: &Survey,
    options: &OpenOptions,
    reading: &Reading,
    file: &File,
    cause: &str,
) -> Error {
    let has_folders =
        || survey.photos.iter().any(|photo| photo.parent() != survey.photos[0].parent());
    let advice = match reading.sources.first() {
        _ if survey.chosen.contains(file) => String::new(),
        Some(source) if options.layout.is_none() && !source.layout.may_be_in(file) => {
            format!(". To go on without it, give --layout {}", source.layout.name())
        }
        Some(_) => ". To go on without it, name the other files with --labels FILE".into(),
        None if has_folders() && options.layout.is_none() => {
            ". If the folders' names are the classes, give --layout folders".into()
        }
        None => String::new(),
    };
    malformed(format!("{cause}{advice}")).in_file(file)
}
