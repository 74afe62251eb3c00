//! The forms that labels come in, and reading a folder in each.

mod columns;
mod folders;
mod json;
mod labels;
mod reading;
mod table;
mod voc;
mod yolo;

use std::fmt::{self, Display};
use std::str::FromStr;

pub(super) use labels::{Frame, Labels, Mark};
use overdub_core::{Error, ErrorKind, Result};
use reading::Record;
pub(super) use reading::{Entry, Reading};

use super::Notice;
use super::survey::{File, Survey};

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
    pub(crate) fn name(self) -> &'static str {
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

/// Shortest name first, so that of a file and its copies, the original is the one that is named.
fn originals_first<'a>(files: impl Iterator<Item = &'a File>) -> Vec<&'a File> {
    let mut files = Vec::from_iter(files);
    files.sort_by_key(|file| file.as_os_str().len());
    files
}
