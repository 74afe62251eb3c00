//! Telling which split each photo is in, and holding out a validation split where there is none.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use overdub_core::Result;
use overdub_core::random::{self, Generator};

use super::layouts::Reading;
use super::survey::{File, Survey};
use super::{Notice, Split, text};

/// One image in this many is held out.
const HOLD_OUT_EVERY: usize = 10;
/// More would slow each epoch, and choose no better.
const MAX_HELD_OUT: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Train,
    Validation,
    Test,
}

impl Part {
    pub(super) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];

    fn called(word: &str) -> Option<Self> {
        match word.strip_suffix("set").unwrap_or(word) {
            "train" | "training" | "trainval" => Some(Self::Train),
            "val" | "valid" | "validate" | "validation" | "dev" | "eval" => Some(Self::Validation),
            "test" | "testing" => Some(Self::Test),
            _ => None,
        }
    }

    /// The one split that a name speaks of, such as `seg_train` or `instances_val2017.json`.
    pub(super) fn named_in(name: &str) -> Option<Self> {
        let parts = BTreeSet::from_iter(text::words(name).filter_map(|word| Self::called(&word)));
        parts.first().copied().filter(|_| parts.len() == 1)
    }
}

impl Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["training", "validation", "test"][*self as usize])
    }
}

/// A folder with a split's name is a split, unless it looks like one class among others, as `train`
/// does beside `bus` and `car`.
pub(super) fn split_folders(root: &Path, photos: &[File]) -> HashMap<PathBuf, Part> {
    let mut children = HashMap::<&Path, BTreeSet<&Path>>::new();
    for folder in photos
        .iter()
        .flat_map(|photo| photo.ancestors().skip(1).take_while(|folder| *folder != root))
    {
        children.entry(folder.parent().unwrap_or(root)).or_default().insert(folder);
    }
    let part = |folder: &Path| Part::named_in(&text::name(folder));
    let mut splits = HashMap::new();
    for siblings in children.values() {
        for (folder, own) in siblings.iter().filter_map(|&folder| Some((folder, part(folder)?))) {
            let has_counterpart =
                siblings.iter().any(|other| part(other).is_some_and(|other| other != own));
            let has_classes = children.get(folder).is_some_and(|inside| inside.len() > 1);
            if has_counterpart || has_classes || siblings.iter().all(|other| part(other).is_some())
            {
                splits.insert(folder.to_owned(), own);
            }
        }
    }
    splits
}

/// The split in the name of a file with many photos' labels, or else in that of a folder around it.
pub(super) fn of_document(survey: &Survey, document: &Path) -> Option<Part> {
    let inside = document.strip_prefix(&survey.root).unwrap_or(Path::new(document.file_name()?));
    inside.ancestors().find_map(|path| Part::named_in(&text::name(path)))
}

/// The photos in lists such as `val.txt`. One that is in several counts for the last split.
fn listed(survey: &Survey, notices: &mut Vec<Notice>) -> HashMap<File, Part> {
    let mut lists = Vec::from_iter(survey.documents(&["txt"]).filter_map(|list| {
        let words = Vec::from_iter(text::words(&text::stem(list)));
        let [word] = &words[..] else { return None };
        Some((Part::called(word)?, word == "trainval", list))
            .filter(|_| survey.namesake(list).is_err())
    }));
    // Pascal VOC's other folders of lists are for other tasks.
    let is_main = |list: &File| list.parent().is_some_and(|folder| text::name(folder) == "main");
    if lists.iter().any(|(.., list)| is_main(list)) {
        lists.retain(|(.., list)| is_main(list));
    }
    lists.sort_by_key(|&(part, is_union, _)| (part, !is_union));
    let mut parts = HashMap::<File, (Part, bool)>::new();
    for (part, is_union, list) in lists {
        let lines = text::read(list)
            .inspect_err(|error| notices.push(Notice::skipped(list, error)))
            .unwrap_or_default();
        for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let first_word = || survey.find(line.split_whitespace().next().unwrap_or(line), list);
            match survey.find(line, list).or_else(|_| first_word()) {
                Ok(photo) => {
                    if let Some((earlier, false)) = parts.insert(photo.clone(), (part, is_union)) {
                        notices.extend(overlap(&photo, earlier, part));
                    }
                }
                Err(cause) => notices.push(Notice::remark(
                    Path::new(line),
                    format_args!("listed in {}, but {cause}", list.display()),
                )),
            }
        }
    }
    parts.into_iter().map(|(photo, (part, _))| (photo, part)).collect()
}

/// The notice for a photo that is named for two splits, and so is kept for the later.
pub(super) fn overlap(photo: &Path, a: Part, b: Part) -> Option<Notice> {
    let (first, last) = (a.min(b), a.max(b));
    (a != b).then(|| {
        Notice::remark(
            photo,
            format_args!("in the {first} and {last} splits, so only in the {last} split"),
        )
    })
}

/// Gives each entry its split, and drops those that have none, or one that isn't wanted.
pub(super) fn assign(survey: &Survey, reading: &mut Reading, is_for_scoring: bool) {
    let Reading { entries, findings, .. } = reading;
    // One file for everything may be called anything.
    let hints = BTreeSet::from_iter(entries.values().map(|entry| entry.hint));
    let lists = listed(survey, &mut findings.notices);
    for (photo, entry) in entries.iter_mut() {
        let hint = entry.hint.filter(|_| hints.len() > 1);
        entry.part = entry.part.or(lists.get(photo).copied()).or(hint).or(survey.part_of(photo));
    }
    let has_training = entries.values().any(|entry| entry.part == Some(Part::Train));
    let last = entries.values().filter_map(|entry| entry.part).max();
    entries.retain(|photo, entry| {
        if entry.part.is_none() && has_training {
            findings.notices.push(Notice::remark(photo, "left out, being in none of the splits"));
            return false;
        }
        let part = *entry.part.get_or_insert(Part::Train);
        !is_for_scoring || last.is_none_or(|last| part == last)
    });
    // With no later split, the photos that are scored take the name of their one file of labels. If
    // nothing names them, they are test photos rather than training photos.
    if is_for_scoring && last.is_none_or(|last| last == Part::Train) {
        let named = hints.first().copied().flatten().filter(|_| hints.len() == 1);
        for entry in entries.values_mut() {
            entry.part = named.or(last).or(Some(Part::Test));
        }
    }
}

/// What is left to train on, and a tenth of each class. A photo with boxes counts for its rarest class.
pub(super) fn hold_out(split: &Split) -> Result<(Split, Option<Split>)> {
    let counts = split.counts();
    let order: Vec<i64> = Generator::new(0).scope(|| random::permutation(split.len()))?.to_vec()?;
    let mut strata = BTreeMap::<_, Vec<usize>>::new();
    for index in order.into_iter().map(|index| index as usize) {
        let rarest = split.items[index].truth.classes().min_by_key(|&class| (counts[class], class));
        strata.entry(rarest).or_default().push(index);
    }
    let every = HOLD_OUT_EVERY.max(split.len() / MAX_HELD_OUT);
    let mut is_held = vec![false; split.len()];
    // A class of one or two can't spare any.
    for stratum in strata.values().filter(|stratum| stratum.len() > 2) {
        stratum[..((stratum.len() + every / 2) / every).max(1)]
            .iter()
            .for_each(|&index| is_held[index] = true);
    }
    let [kept, held] = [false, true].map(|wanted| {
        split.with_items(
            split
                .items
                .iter()
                .zip(&is_held)
                .filter(|(_, is)| **is == wanted)
                .map(|(item, _)| item.clone()),
        )
    });
    Ok((kept, (held.len() > 0).then_some(Split { part: Part::Validation, ..held })))
}
