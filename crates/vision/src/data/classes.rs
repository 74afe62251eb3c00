//! Giving each photo of a classifier exactly one class, with one spelling.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use overdub_toolkit::classes::{Lookalikes, canonical, numeric_value, preferred_spellings};

use super::files::{File, Inventory};
use super::label_set::LabelSet;
use super::syntax::numbers::is_number;
use super::syntax::text::excerpt;
use super::{Layout, Notice, Task};

/// If more than one photo in this many has several classes, the data is multi-label, and not just
/// mistaken.
const MULTI_LABEL_RATIO: usize = 10;
const LIST_SEPARATORS: [char; 3] = [',', ';', '|'];

/// Gives each class one spelling, and each photo of a classifier one class.
pub(super) fn normalize(
    inventory: &Inventory,
    label_set: &mut LabelSet,
    lookalikes: Option<Lookalikes>,
) -> Result<(), String> {
    let mut counts = BTreeMap::<String, usize>::new();
    for name in label_set.entries.values().flat_map(|entry| entry.labels.names()) {
        *counts.entry(name.to_owned()).or_default() += 1;
    }
    let spellings = preferred_spellings(&counts, lookalikes)?;
    let names = label_set.entries.values_mut().flat_map(|entry| entry.labels.names_mut());
    for name in names.chain(&mut label_set.declared) {
        if let Some(spelling) = spellings.get(name) {
            name.clone_from(spelling);
        }
    }
    let merged = spellings.iter().filter(|(name, spelling)| canonical(name) != canonical(spelling));
    label_set.notices.extend(merged.map(|(name, spelling)| {
        Notice::remark(
            &inventory.root,
            format_args!("the class `{name}` is merged into `{spelling}`"),
        )
    }));
    if label_set.task == Task::Classification {
        if lookalikes != Some(Lookalikes::Kept) {
            check_no_lists(label_set)?;
        }
        leave_out_contradictions(inventory, label_set)?;
    }
    Ok(())
}

/// A label such as `hat,red` is a list of classes, and would otherwise be learnt as one more class.
fn check_no_lists(label_set: &LabelSet) -> Result<(), String> {
    let names = label_set.names();
    // As `0,0` and `1,0` are, with decimal commas.
    if names.iter().all(|name| numeric_value(name).is_some_and(|number| number.fract() == 0.0)) {
        return Ok(());
    }
    let parts = |name: &'_ str| {
        let parts = name.split(LIST_SEPARATORS).map(|part| part.trim().to_owned());
        Vec::from_iter(parts.filter(|part| !part.is_empty()))
    };
    let mut uses = HashMap::<_, usize>::new();
    names
        .iter()
        .flat_map(|name| BTreeSet::from_iter(parts(name)))
        .for_each(|part| *uses.entry(part).or_default() += 1);
    // A folder is one class, unless each part of its name is another. And prose has a space after its comma.
    let is_from_folders = label_set.entries.values().all(|entry| entry.layout == Layout::Folders);
    let is_list = |name: &&&str| {
        let (parts, words) = (parts(name), Vec::from_iter(name.split(' ')));
        let is_tight = name.replace(", ", "").contains(LIST_SEPARATORS) && !is_number(name);
        match (parts.len(), is_from_folders) {
            (..=1, true) => false,
            (..=1, false) => words.len() > 1 && words.iter().all(|word| names.contains(word)),
            (_, true) => parts.iter().all(|part| names.contains(&**part)),
            (_, false) => is_tight || parts.iter().any(|part| uses[part] > 1),
        }
    };
    match names.iter().find(is_list) {
        Some(name) => Err(format!(
            "the label {} seems to be several classes, but multi-label classification isn't supported; if it is one class, give --keep-classes",
            excerpt(name)
        )),
        None => Ok(()),
    }
}

/// Leaves out the photos that have two classes, since they have no right answer.
fn leave_out_contradictions(inventory: &Inventory, label_set: &mut LabelSet) -> Result<(), String> {
    let mut several = Vec::<(File, String)>::new();
    for (photo, entry) in &mut label_set.entries {
        let classes = &mut entry.labels.classes;
        classes.sort();
        classes.dedup();
        several.extend(
            (classes.len() > 1)
                .then(|| (photo.clone(), format!("`{}` and `{}`", classes[0], classes[1]))),
        );
    }
    if let [(photo, classes), more @ ..] = &several[..]
        && (!more.is_empty() || label_set.entries.len() == 1)
        && MULTI_LABEL_RATIO * several.len() > label_set.entries.len()
    {
        return Err(format!(
            "{} photos have several classes, as {} has {classes}, but multi-label classification isn't supported; give each photo one",
            several.len(),
            inventory.short(photo)
        ));
    }
    for (photo, classes) in several {
        label_set.entries.remove(&photo);
        label_set
            .notices
            .push(Notice::skipped(&photo, format_args!("it has two classes, {classes}")));
    }
    Ok(())
}
