//! The forms that labels come in, and what reading any of them gives.

mod columns;
mod folders;
mod json;
mod table;
mod voc;
mod yolo;

use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;

use overdub_core::{Error, ErrorKind, Result};

use super::parts::{self, Part};
use super::survey::{File, Survey};
use super::{Findings, Notice, Task, check};
use crate::geometry::{Bounds, Size};
use crate::malformed;

/// How far two forms of one box may differ, in pixels. Some count from 1, and some round.
const TOLERANCE: f32 = 1.5;

/// A form that labels come in. Of two that hold the same labels, the earlier is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// Pascal VOC: an XML file for each photo, beside it or in a folder of their own.
    Voc,
    /// COCO's JSON.
    Coco,
    /// Create ML's JSON.
    CreateMl,
    /// YOLO: a text file for each photo.
    Yolo,
    /// A table of files, with a class or a box in each row.
    Csv,
    /// A folder for each class.
    Folders,
    /// MNIST's files of grey images and their labels.
    Idx,
}

impl Layout {
    /// Each with its name and its description.
    const ALL: [(Self, &'static str, &'static str); 7] = [
        (Self::Voc, "voc", "Pascal VOC"),
        (Self::Coco, "coco", "COCO JSON"),
        (Self::CreateMl, "createml", "Create ML JSON"),
        (Self::Yolo, "yolo", "YOLO text"),
        (Self::Csv, "csv", "CSV"),
        (Self::Folders, "folders", "class folders"),
        (Self::Idx, "idx", "IDX"),
    ];

    /// The word that it is parsed from, such as `voc`.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].2)
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|(_, own, _)| own.eq_ignore_ascii_case(name));
        let names = || Self::ALL.map(|(_, name, _)| name).join(", ");
        found
            .map(|(layout, ..)| *layout)
            .ok_or_else(|| Error::new(ErrorKind::Invalid, format!("give one of {}", names())))
    }
}

/// A reading for each layout, which may be empty. Files that belong to none go in `notices`.
pub(super) fn read(
    survey: &Survey,
    wanted: Option<Layout>,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Reading>> {
    let wants = |layout| wanted.is_none_or(|wanted| wanted == layout);
    let mut readings = Vec::new();
    if wants(Layout::Voc) {
        readings.push(voc::read(survey));
    }
    if wants(Layout::Coco) || wants(Layout::CreateMl) {
        readings.extend(json::read(survey, notices));
    }
    if wants(Layout::Yolo) {
        readings.push(yolo::read(survey));
    }
    if wants(Layout::Csv) {
        readings.extend(table::read(survey, notices));
    }
    if wants(Layout::Folders) && !survey.has_chosen() {
        readings.push(folders::read(survey));
    }
    readings.retain(|reading| wants(reading.findings.layout));
    match readings.iter_mut().find_map(|reading| reading.conflict.take()) {
        Some(conflict) => Err(conflict.in_file(&survey.root)),
        None => Ok(readings),
    }
}

/// What a box's numbers are measured in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame {
    /// Shares of the upright photo's sides.
    Shares,
    /// The upright photo's pixels.
    Pixels,
    /// The pixels of an image of this size, which tells whether it was upright.
    Declared(Size),
}

impl Frame {
    fn of(width: Option<f32>, height: Option<f32>) -> Self {
        match [width, height].map(|side| side.unwrap_or(0.0).round() as u32) {
            [0, _] | [_, 0] => Self::Pixels,
            [width, height] => Self::Declared(Size::new(width, height)),
        }
    }
}

/// A box as a file has it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mark {
    pub(super) label: String,
    pub(super) bounds: Bounds,
    pub(super) is_crowd: bool,
}

impl Mark {
    /// A box between two corners, which may come in either order.
    fn between(label: &str, [x0, y0, x1, y1]: [f32; 4]) -> Self {
        Self::new(label, Bounds::new([x0.min(x1), y0.min(y1), x0.max(x1), y0.max(y1)]))
    }

    fn new(label: &str, bounds: Bounds) -> Self {
        Self { label: label.trim().to_owned(), bounds, is_crowd: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Labels {
    Class(String),
    Boxes(Vec<Mark>, Frame),
}

impl Labels {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let (class, marks) = match self {
            Self::Class(class) => (Some(class), &[][..]),
            Self::Boxes(marks, _) => (None, &marks[..]),
        };
        class.into_iter().chain(marks.iter().map(|mark| &mark.label)).map(String::as_str)
    }

    /// Whether both say the same of a photo, in whatever order and units.
    pub(super) fn agrees_with(&self, other: &Self, photo: &Path) -> bool {
        let (Self::Boxes(own, own_frame), Self::Boxes(other, other_frame)) = (self, other) else {
            return self == other;
        };
        if (own, own_frame) == (other, other_frame) {
            return true;
        }
        // A photo that can't be read is skipped under either.
        let Ok((header, _)) = check::inspect(photo) else { return true };
        let placed = |marks: &[Mark], frame| {
            let place = check::placement(frame, header).ok()?;
            let marks = marks
                .iter()
                .map(|mark| (mark.label.clone(), place(mark.bounds).within(header.size.bounds())));
            Some(Vec::from_iter(
                marks.filter(|(_, bounds)| bounds.extent().iter().all(|&side| side > TOLERANCE)),
            ))
        };
        let (Some(own), Some(mut other)) = (placed(own, *own_frame), placed(other, *other_frame))
        else {
            return true;
        };
        own.len() == other.len()
            && own.iter().all(|(label, bounds)| {
                let is_near = |edges: [f32; 4]| {
                    bounds.edges().iter().zip(edges).all(|(a, b)| (a - b).abs() <= TOLERANCE)
                };
                let twin = other
                    .iter()
                    .position(|(name, bounds)| name == label && is_near(bounds.edges()));
                twin.map(|twin| other.swap_remove(twin)).is_some()
            })
    }
}

/// What is said of one photo.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) labels: Labels,
    /// The file that says it.
    pub(super) source: Option<File>,
    /// Its split, if that is stated.
    pub(super) part: Option<Part>,
    /// The split in the name of its source.
    pub(super) hint: Option<Part>,
}

impl Entry {
    fn new(labels: Labels, source: Option<&File>) -> Self {
        Self { labels, source: source.cloned(), part: None, hint: None }
    }
}

/// A folder's labels in one layout, before any photo is opened.
pub(super) struct Reading {
    pub(super) entries: BTreeMap<File, Entry>,
    /// The photos whose labels are there, but can't be read.
    pub(super) broken: BTreeSet<File>,
    /// The classes that its files list.
    pub(super) declared: Vec<String>,
    pub(super) findings: Findings,
    /// The first place where two of its files differ.
    conflict: Option<Error>,
}

impl Reading {
    fn new(layout: Layout) -> Self {
        Self {
            entries: BTreeMap::new(),
            broken: BTreeSet::new(),
            declared: Vec::new(),
            findings: Findings::of(layout),
            conflict: None,
        }
    }

    pub(super) fn task(&self) -> Task {
        match self.entries.values().next() {
            Some(Entry { labels: Labels::Boxes(..), .. }) => Task::Detection,
            _ => Task::Classification,
        }
    }

    fn note(&mut self, notice: Notice) {
        self.findings.notices.push(notice);
    }

    /// Leaves a photo out, since what its labels don't say would be taken for background.
    fn reject(&mut self, photo: &File, source: &Path, cause: impl Display) {
        self.note(Notice::skipped(photo, format_args!("in {}, {cause}", source.display())));
        self.broken.insert(photo.clone());
    }

    /// Returns whether it told anything new.
    fn add(&mut self, photo: File, entry: Entry) -> bool {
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
    fn add_single(&mut self, photo: File, labels: Labels, source: &File) {
        if !self.add(photo, Entry::new(labels, Some(source))) {
            self.note(Notice::remark(source, COPY));
        }
    }

    /// Adds a file that is about many photos, each with its labels or with what is wrong with them.
    fn add_listing(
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
struct Record {
    name: String,
    labels: Result<Labels, String>,
    part: Option<Part>,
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

/// Shortest name first, so that of a file and its copies, the original is the one that is named.
fn originals_first<'a>(files: impl Iterator<Item = &'a File>) -> Vec<&'a File> {
    let mut files = Vec::from_iter(files);
    files.sort_by_key(|file| file.as_os_str().len());
    files
}
