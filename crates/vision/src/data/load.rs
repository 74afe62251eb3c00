//! Reading a folder or a zip of photos and labels, step by step.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use overdub_core::{Error, Result};

use super::choose::Chooser;
use super::files::{File, Inventory};
use super::formats::yolo::Manifest;
use super::provenance::Provenance;
use super::sort::SortedDocuments;
use super::{Notice, OpenOptions, Split, check, classes, formats, unread};
use crate::malformed;

/// A data set before anything is held out, or left out as a copy.
pub(super) struct Loaded {
    /// Training, validation and test.
    pub(super) splits: [Option<Split>; 3],
    pub(super) provenance: Provenance,
    pub(super) files: Arc<[File]>,
}

pub(super) fn load(path: &Path, options: &OpenOptions) -> Result<Loaded> {
    let (inventory, manifests) = inventory(path, options)?;
    let contents = formats::read_all(&inventory, &manifests, options);
    let SortedDocuments {
        documents,
        faults,
        unread_files,
        mut placements,
        mut notices,
        is_restricted,
    } = SortedDocuments::of(&inventory, contents, options);
    for manifest in &manifests {
        placements.add_manifest(manifest, &inventory, options, &mut notices)?;
    }
    let chooser = Chooser { inventory: &inventory, manifests: &manifests, options, is_restricted };
    let mut choice = chooser.choose(documents, faults, &unread_files)?;
    choice.label_set.notices.splice(..0, inventory.notices.iter().cloned().chain(notices));
    if choice.label_set.entries.is_empty() {
        return Err(unlabelled(&inventory, options, &choice.label_set.notices));
    }
    let assignment = placements.assign(&inventory, &mut choice, options)?;
    let mut label_set = choice.label_set;
    unread::check_splits(&inventory, options, &label_set, &assignment.parts, &unread_files)?;
    classes::normalize(&inventory, &mut label_set, options.lookalikes)
        .map_err(|cause| malformed(cause).in_file(&inventory.root))?;

    let scored = assignment.parts.values().max().filter(|_| options.is_for_scoring);
    if let Some(&scored) = scored {
        check::keep_for_scoring(&inventory.storage, &mut label_set, &assignment.parts, scored);
    }
    let splits = check::splits(&inventory, &mut label_set, &assignment.parts, options)?;
    if let Some(scored) = scored.filter(|&&scored| splits[scored as usize].is_none()) {
        let hint = Notice::hint(&label_set.notices);
        return Err(
            malformed(format!("none of its {scored} photos can be used{hint}")).in_file(path)
        );
    }
    let provenance = Provenance {
        sources: label_set.sources,
        splits: assignment.sources,
        notices: label_set.notices,
    };
    Ok(Loaded { splits, provenance, files: inventory.into_files() })
}

/// The files at a path, with those that a `data.yaml` there declares elsewhere.
fn inventory(path: &Path, options: &OpenOptions) -> Result<(Inventory, Vec<Manifest>)> {
    let inventory = Inventory::of(path, options)?;
    let manifests = Manifest::all_in(&inventory, options)?;
    let mut outside = BTreeSet::new();
    for manifest in &manifests {
        outside.append(&mut manifest.folders_outside(&inventory, options)?);
    }
    let inventory = inventory.with_folders(&outside)?;
    inventory.check_has_photos()?;
    Ok((inventory, manifests))
}

fn unlabelled(inventory: &Inventory, options: &OpenOptions, notices: &[Notice]) -> Error {
    let about_document = notices.iter().find(|notice| inventory.documents.contains(notice.file()));
    let hint =
        about_document.map_or_else(|| Notice::hint(notices), |notice| format!(" ({notice})"));
    let message = match options.layout {
        Some(layout) => format!("it has no labels as {layout}{hint}"),
        None => format!(
            "its photos have no labels{hint}; put each class in a folder, or add a CSV file or a labelling tool's export"
        ),
    };
    malformed(message).in_file(&inventory.root)
}
