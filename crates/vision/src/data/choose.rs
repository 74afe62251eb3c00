//! Choosing which labels to use. Labels in files take precedence over the names of folders.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use overdub_core::{Error, Result};
use overdub_toolkit::text::first_few;

use super::account::Source;
use super::files::{File, Survey, paths};
use super::formats::yolo::Manifest;
use super::formats::{Document, folders};
use super::labels::Labels;
use super::reading::{Entry, Read, Reading};
use super::split_folders::SplitFolders;
use super::unread::{self, BadLabel, UnreadFile};
use super::{Layout, Notice, OpenOptions, Task};
use crate::malformed;

/// The labels that were chosen.
pub(super) struct Choice {
    pub(super) reading: Reading,
    pub(super) split_folders: SplitFolders,
    /// The photos whose labels can't be read, which are therefore not background either.
    pub(super) skipped: BTreeSet<File>,
}

pub(super) struct Chooser<'a> {
    pub(super) survey: &'a Survey,
    pub(super) manifests: &'a [Manifest],
    pub(super) options: &'a OpenOptions,
    /// Whether the user has named the files of labels, so that the folders' names don't count.
    pub(super) is_restricted: bool,
}

impl Chooser<'_> {
    pub(super) fn choose(
        &self,
        reads: Vec<Read>,
        faults: Vec<BadLabel>,
        unread_files: &[UnreadFile],
    ) -> Result<Choice> {
        let Self { survey, options, .. } = *self;
        let has_target = reads.iter().any(|read| read.document.has_target);
        let has_documents = !reads.is_empty() || !faults.is_empty() || self.is_restricted;
        let mut reading = self.in_files(reads)?;
        reading.faults.splice(..0, faults);
        let skipped = unread::skip(survey, options, &mut reading)?;
        unread::check(survey, options, &mut reading, &skipped, unread_files)?;
        let split_folders = match (reading.entries.is_empty(), options.layout, &options.target) {
            (true, Some(Layout::Folders), _) => self.by_folders(&mut reading)?,
            (true, None, _) if !has_documents => self.by_folders(&mut reading)?,
            (true, ..) => SplitFolders::default(),
            (false, _, Some(target)) if !has_target => {
                return Err(self.refusal(format!(
                    "its labels have no column or attribute `{target}`; leave --target out"
                )));
            }
            (false, ..) => self.beside_folders(&mut reading, skipped.len())?,
        };
        let masks = survey.masks.iter().filter(|mask| !reading.entries.contains_key(*mask));
        reading
            .notices
            .extend(masks.map(|mask| Notice::left_out(mask, "being a segmentation mask")));
        Ok(Choice { reading, split_folders, skipped })
    }

    /// Gathers the labels in the documents. Boxes are preferred to classes, if most of the photos
    /// have them.
    fn in_files(&self, reads: Vec<Read>) -> Result<Reading> {
        let has_boxes = reads.iter().any(|read| read.task == Some(Task::Detection));
        let richest = if has_boxes { Task::Detection } else { Task::Classification };
        let targeted =
            reads.iter().filter(|read| read.document.has_target).find_map(|read| read.task);
        let task = targeted.unwrap_or(richest);
        let mut reading = Reading::new(task);
        let (others, reads): (Vec<_>, Vec<_>) =
            reads.into_iter().partition(|read| read.task.is_some_and(|other| other != task));
        reads.into_iter().try_for_each(|read| reading.add(self.survey, read))?;
        for Read { file, document: Document { layout, .. }, resolved, .. } in
            others.into_iter().filter(|_| task == Task::Detection)
        {
            self.check_coverage(&reading, reading.faults.len(), resolved.labels.len(), layout)?;
            let reason = format!("not used as {layout}, since boxes say more than classes");
            reading.notices.push(Notice::remark(&file, reason));
        }
        self.check_related(&reading)?;
        Ok(reading)
    }

    /// Fails if files that are read in different ways share no class. They may then use different
    /// names for the same classes, as when one has their numbers.
    fn check_related(&self, reading: &Reading) -> Result<()> {
        let sources = reading.sources.iter().enumerate();
        let positions =
            HashMap::<_, _>::from_iter(sources.flat_map(|(position, source)| {
                source.files.iter().map(move |file| (file, position))
            }));
        let mut names = BTreeMap::<_, BTreeSet<&str>>::new();
        for entry in reading.entries.values().filter(|_| reading.sources.len() > 1) {
            let position = entry.source.as_ref().and_then(|file| positions.get(file));
            names.entry((entry.layout, position)).or_default().extend(entry.labels.names());
        }
        let mut named = names.iter().filter(|(_, names)| !names.is_empty());
        let Some(((first, _), names)) = named.next() else { return Ok(()) };
        match named.find(|(_, others)| others.is_disjoint(names)) {
            Some(((second, _), _)) => {
                Err(self.undecided(*first, *second, "they have no class in common"))
            }
            None => Ok(()),
        }
    }

    /// Fails if the chosen labels cover fewer than half as many photos as another layout's classes
    /// do.
    fn check_coverage(
        &self,
        reading: &Reading,
        skipped: usize,
        with_classes: usize,
        other: Layout,
    ) -> Result<()> {
        let covered = reading.entries.len() + skipped;
        match reading.sources.first().filter(|_| 2 * covered < with_classes) {
            Some(source) => {
                let cause = format!("the first has only {covered} of {with_classes} photos");
                Err(self.undecided(source.layout, other, &cause))
            }
            None => Ok(()),
        }
    }

    /// Labels the photos with the names of their folders. This is for data with no labels in files.
    fn by_folders(&self, reading: &mut Reading) -> Result<SplitFolders> {
        let (classes, split_folders) = folders::read(self.survey, self.options)?;
        let names = BTreeSet::from_iter(classes.values());
        let is_foreign = |manifest: &&Manifest| {
            !manifest.names.is_empty() && manifest.names.values().all(|name| !names.contains(name))
        };
        if let Some(manifest) =
            self.manifests.iter().find(is_foreign).filter(|_| self.options.layout.is_none())
        {
            let cause = "it names classes, but no photo has a label file; they belong in a folder `labels` beside `images`";
            return Err(unread::refusal(self.survey, self.options, reading, &manifest.file, cause));
        }
        reading.entries.extend(classes.into_iter().map(in_folder));
        Ok(split_folders)
    }

    /// Compares the folders with the labels in files. Folders that are named after the same classes
    /// also label the photos that no file does. That only counts in a split with no labels in
    /// files, which is decided later.
    fn beside_folders(&self, reading: &mut Reading, skipped: usize) -> Result<SplitFolders> {
        let survey = self.survey;
        let names = BTreeSet::from_iter(reading.names().into_iter().map(paths::folded));
        let split_folders =
            survey.split_folders.without(|folder| names.contains(&paths::name(folder)));
        if self.options.layout.is_some() || self.is_restricted {
            return Ok(split_folders);
        }
        let classes = folders::outermost(survey, &split_folders);
        let folder_names = BTreeSet::from_iter(classes.values().map(|name| paths::folded(name)));
        if reading.task == Task::Detection || folder_names.is_disjoint(&names) {
            // Folders such as `batch1` and `batch2` only keep things tidy.
            let kinds = BTreeSet::from_iter(folder_names.iter().map(|name| paths::words(name)));
            if kinds.len() > 1 && !self.manifests.iter().any(Manifest::has_splits) {
                self.check_coverage(reading, skipped, classes.len(), Layout::Folders)?;
                if !reading.is_declared && reading.task == Task::Classification {
                    let Source { layout, files, .. } = &reading.sources[0];
                    let cause = format!(
                        "nothing says that {} holds the classes",
                        first_few(files.iter().map(|file| survey.short(file)))
                    );
                    return Err(self.undecided(*layout, Layout::Folders, &cause));
                }
            }
        } else {
            for (photo, class) in classes {
                let (folded, Some(entry)) = (paths::folded(&class), reading.entries.get(&photo))
                else {
                    reading.entries.extend([in_folder((photo, class))]);
                    continue;
                };
                if names.contains(&folded)
                    && !entry.labels.names().any(|name| paths::folded(name) == folded)
                {
                    if let Some(source) =
                        entry.source.as_ref().filter(|source| reading.predicted.contains(*source))
                    {
                        let cause = format!(
                            "{} has a model's scores, and differs from the folder of {}",
                            survey.short(source),
                            survey.short(&photo)
                        );
                        return Err(self.undecided(entry.layout, Layout::Folders, &cause));
                    }
                    let reason =
                        "in another class's folder, but labelled as its file of labels says";
                    reading.notices.push(Notice::remark(&photo, reason));
                }
            }
        }
        Ok(split_folders)
    }

    fn refusal(&self, message: String) -> Error {
        malformed(message).in_file(&self.survey.root)
    }

    fn undecided(&self, first: Layout, second: Layout, cause: &str) -> Error {
        let flags = first.options_against(second);
        self.refusal(format!(
            "it has labels as {first} and as {second}, and {cause}; choose with {flags}"
        ))
    }
}

fn in_folder((photo, class): (File, String)) -> (File, Entry) {
    let labels = Labels::of_classes(vec![class]);
    (photo, Entry { labels, layout: Layout::Folders, source: None })
}
