//! What a format's reader is given, and what it gives back.

use overdub_toolkit::splits::Part;

use super::Layout;
use crate::data::files::{File, Finder, Survey};
use crate::data::labels::Labels;
use crate::data::{OpenOptions, Task};

/// A document that is being read.
pub(super) struct Input<'a> {
    pub(super) file: &'a File,
    pub(super) finder: Finder<'a>,
    pub(super) survey: &'a Survey,
    pub(super) options: &'a OpenOptions,
}

impl<'a> Input<'a> {
    pub(super) fn new(file: &'a File, survey: &'a Survey, options: &'a OpenOptions) -> Self {
        Self { file, finder: survey.finder(file), survey, options }
    }
}

/// What a document turned out to be.
pub(in crate::data) enum Content {
    Labels(Document),
    /// It names photos and may give them splits. If it may have labels too, the cause why those aren't
    /// read is there.
    List(Vec<Record>, Option<String>),
    /// It may hold labels, but it can't be read as any, for this cause.
    Unknown(String),
    /// It is in one of our formats, or it can't be told what it was, and this is wrong with it.
    Damaged(String),
    /// It holds no labels. The reason is there if it is worth telling.
    Other(Option<String>),
}

impl From<Result<Document, String>> for Content {
    fn from(read: Result<Document, String>) -> Self {
        read.map_or_else(Self::Damaged, Self::Labels)
    }
}

/// The labels in one file.
pub(in crate::data) struct Document {
    pub(in crate::data) layout: Layout,
    pub(in crate::data) records: Vec<Record>,
    /// Whether its form is for boxes alone, so that it says so even if it has none.
    pub(in crate::data) is_for_boxes: bool,
    /// The classes that it lists.
    pub(in crate::data) classes: Vec<String>,
    /// Which of its columns or attributes were taken for what, if it leaves that open.
    pub(in crate::data) choices: Option<String>,
    /// Whether its classes came from the column that the user named.
    pub(in crate::data) has_target: bool,
    /// Whether nothing in it says that it holds classes, so that it may be a list of notes.
    pub(in crate::data) is_inferred: bool,
    /// Whether it has a model's scores, so that its classes may be only guesses.
    pub(in crate::data) is_predicted: bool,
    /// What was left out of it that belongs to no photo.
    pub(in crate::data) faults: Vec<String>,
}

impl Document {
    pub(super) fn new(layout: Layout, records: Vec<Record>) -> Self {
        let is_for_boxes = matches!(layout, Layout::Voc | Layout::Yolo);
        Self {
            layout,
            records,
            is_for_boxes,
            classes: Vec::new(),
            choices: None,
            has_target: false,
            is_inferred: false,
            is_predicted: false,
            faults: Vec::new(),
        }
    }

    /// Whether it is one of a file for each photo.
    pub(in crate::data) fn is_for_one_photo(&self) -> bool {
        matches!(self.records[..], [Record { name: Name::Namesake(_), .. }])
    }

    /// Boxes say more than classes. One with neither suits any task.
    pub(in crate::data) fn task(&self) -> Option<Task> {
        let labels = || self.records.iter().flat_map(|record| record.labels.iter().flatten());
        if self.is_for_boxes || labels().any(|labels| !labels.marks.is_empty()) {
            return Some(Task::Detection);
        }
        // Among files with boxes, one with only a flag is a photo with nothing in it.
        let has_classes =
            !self.is_for_one_photo() && labels().any(|labels| !labels.classes.is_empty());
        has_classes.then_some(Task::Classification)
    }
}

/// A photo's labels, or that it has yet to get any, or why they can't be read.
pub(super) type RecordLabels = Result<Option<Labels>, String>;

/// What one place in a file says of a photo.
pub(in crate::data) struct Record {
    pub(in crate::data) name: Name,
    pub(in crate::data) labels: RecordLabels,
    pub(in crate::data) part: Option<Part>,
    /// Whether it has all of the photo's labels, so that another record of that photo can't add to it.
    pub(in crate::data) is_whole: bool,
}

impl Record {
    pub(super) fn new(name: impl Into<String>, labels: RecordLabels) -> Self {
        Self { name: Name::Written(name.into()), labels, part: None, is_whole: false }
    }

    /// The one record of a file that is named after its photo.
    pub(super) fn of_namesake(written: Option<String>, labels: Result<Labels, String>) -> Self {
        Self { name: Name::Namesake(written), labels: labels.map(Some), part: None, is_whole: true }
    }
}

pub(in crate::data) enum Name {
    Written(String),
    /// The document's own name. That is surer than any name in it, which stays when both files are renamed.
    Namesake(Option<String>),
}
