//! Gathering a folder's labels in one layout, and noticing copies and conflicts among its files.

use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use overdub_core::Error;

use super::{Labels, Layout};
use crate::data::parts::{self, Part};
use crate::data::survey::{File, Survey};
use crate::data::{Findings, Notice, Task};
use crate::malformed;

/// What is said of one photo.
#[derive(Debug)]
pub(in crate::data) struct Entry {
    pub(in crate::data) labels: Labels,
    /// The file that says it.
    pub(in crate::data) source: Option<File>,
    /// Its split, if that is stated.
    pub(in crate::data) part: Option<Part>,
    /// The split in the name of its source.
    pub(in crate::data) hint: Option<Part>,
}

impl Entry {
    pub(super) fn new(labels: Labels, source: Option<&File>) -> Self {
        Self { labels, source: source.cloned(), part: None, hint: None }
    }
}

/// A folder's labels in one layout, before any photo is opened.
pub(in crate::data) struct Reading {
    pub(in crate::data) entries: BTreeMap<File, Entry>,
    /// The photos whose labels are there, but can't be read.
    pub(in crate::data) broken: BTreeSet<File>,
    /// The classes that its files list.
    pub(in crate::data) declared: Vec<String>,
    pub(in crate::data) findings: Findings,
    /// The first place where two of its files differ.
    pub(super) conflict: Option<Error>,
}

impl Reading {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            entries: BTreeMap::new(),
            broken: BTreeSet::new(),
            declared: Vec::new(),
            findings: Findings::of(layout),
            conflict: None,
        }
    }

    pub(in crate::data) fn task(&self) -> Task {
        match self.entries.values().next() {
            Some(Entry { labels: Labels::Boxes(..), .. }) => Task::Detection,
            _ => Task::Classification,
        }
    }

    pub(super) fn note(&mut self, notice: Notice) {
        self.findings.notices.push(notice);
    }

    /// Leaves a photo out, since what its labels don't say would be taken for background.
    pub(super) fn reject(&mut self, photo: &File, source: &Path, cause: impl Display) {
        self.note(Notice::skipped(photo, format_args!("in {}, {cause}", source.display())));
        self.broken.insert(photo.clone());
    }

    /// Returns whether it told anything new.
    pub(super) fn add(&mut self, photo: File, entry: Entry) -> bool {
        let mut slot = match self.entries.entry(photo) {
            Slot::Occupied(slot) => slot,
            Slot::Vacant(slot) => {
                slot.insert(entry);
                return true;
            }
        };
        if !slot.get().labels.agrees_with(&entry.labels, slot.key()) {
            let [first, second] = [slot.get(), &entry]
                .map(|entry| entry.source.as_deref().unwrap_or(slot.key()).display());
            let message = format!(
                "{first} and {second} differ on {}; choose with --labels FILE",
                slot.key().display()
            );
            self.conflict.get_or_insert(malformed(message));
        }
        let (photo, own) = (slot.key().clone(), slot.get_mut());
        if let Some((a, b)) = own.part.or(own.hint).zip(entry.part.or(entry.hint)) {
            self.findings.notices.extend(parts::overlap(&photo, a, b));
        }
        let before = (own.part, own.hint);
        (own.part, own.hint) = (own.part.max(entry.part), own.hint.max(entry.hint));
        before != (own.part, own.hint)
    }

    /// Adds the labels of a file that is about one photo.
    pub(super) fn add_single(&mut self, photo: File, labels: Labels, source: &File) {
        if !self.add(photo, Entry::new(labels, Some(source))) {
            self.note(Notice::remark(source, COPY));
        }
    }

    /// Adds a file that is about many photos, each with its labels or with what is wrong with them.
    pub(super) fn add_listing(
        &mut self,
        survey: &Survey,
        source: &File,
        records: impl IntoIterator<Item = Record>,
    ) {
        let (mut own, mut notices) = (BTreeMap::<File, Result<Entry, String>>::new(), Vec::new());
        let hint = parts::of_document(survey, source);
        for Record { name, labels, part } in records {
            let entry =
                labels.map(|labels| Entry { part, hint, ..Entry::new(labels, Some(source)) });
            match survey.find(&name, source).map(|photo| own.entry(photo)) {
                Ok(Slot::Vacant(slot)) => _ = slot.insert(entry),
                Ok(Slot::Occupied(slot)) => {
                    let (photo, earlier) = slot.remove_entry();
                    own.insert(photo, joined(earlier, entry));
                }
                Err(cause) => notices.push(Notice::skipped(
                    Path::new(&name),
                    format_args!("{} names it, but {cause}", source.display()),
                )),
            }
        }
        notices.dedup();
        let (mut is_copy, mut rejected) = (!own.is_empty(), Vec::new());
        for (photo, entry) in own {
            match entry {
                Ok(entry) => is_copy &= !self.add(photo, entry),
                Err(cause) => {
                    is_copy &= self.broken.contains(&photo);
                    rejected.push((photo, cause));
                }
            }
        }
        if is_copy {
            return self.note(Notice::remark(source, COPY));
        }
        rejected.into_iter().for_each(|(photo, cause)| self.reject(&photo, source, cause));
        self.findings.notices.extend(notices);
        self.findings.sources.push(source.to_path_buf());
    }
}

const COPY: &str = "ignored, being a copy of labels that were read";

/// What one place in a file says of a photo.
pub(super) struct Record {
    pub(super) name: String,
    pub(super) labels: Result<Labels, String>,
    pub(super) part: Option<Part>,
}

/// Two records of one file about the same photo.
fn joined(first: Result<Entry, String>, second: Result<Entry, String>) -> Result<Entry, String> {
    let (mut first, second) = (first?, second?);
    first.part = first.part.max(second.part);
    match (&mut first.labels, second.labels) {
        (Labels::Boxes(marks, frame), Labels::Boxes(more, other))
            if *frame == other || more.is_empty() || marks.is_empty() =>
        {
            if marks.is_empty() {
                *frame = other;
            }
            let new = Vec::from_iter(more.into_iter().filter(|mark| !marks.contains(mark)));
            marks.extend(new);
        }
        (Labels::Boxes(..), _) => return Err("it has two sizes".into()),
        (own, other) if *own != other => return Err("it has two classes".into()),
        _ => {}
    }
    Ok(first)
}
