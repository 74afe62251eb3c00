//! A folder for each class, inside or around any folders for the splits.

use std::path::Path;

use super::{Entry, Labels, Layout, Reading};
use crate::data::parts::Part;
use crate::data::survey::Survey;
use crate::data::text;

pub(super) fn read(survey: &Survey) -> Reading {
    let mut paths =
        Vec::from_iter(survey.photos.iter().map(|photo| (photo, folders(survey, photo))));
    paths.retain(|(_, folders)| !folders.is_empty());
    // Folders that only wrap the classes, such as an archive's own, aren't classes. Nor does a folder
    // of unlabelled photos beside the splits count.
    let has_training = survey.split_folders.values().any(|&part| part == Part::Train);
    let counted = Vec::from_iter(
        paths.iter().filter(|(photo, _)| !has_training || survey.part_of(photo).is_some()),
    );
    let is_wrapper = |&depth: &usize| {
        let mut names = counted.iter().filter_map(|(_, folders)| folders.get(depth));
        let first = names.next();
        names.all(|name| Some(name) == first)
            && counted.iter().any(|(_, folders)| folders.len() > depth + 1)
    };
    let depth = (0..).take_while(is_wrapper).count();
    let mut reading = Reading::new(Layout::Folders);
    for (photo, folders) in &paths {
        if let Some(class) = folders.get(depth) {
            reading.add((*photo).clone(), Entry::new(Labels::Class(class.clone()), None));
        }
    }
    reading
}

/// The names of those around a photo from the outermost, without that of its split.
fn folders(survey: &Survey, photo: &Path) -> Vec<String> {
    let mut around =
        Vec::from_iter(photo.ancestors().skip(1).take_while(|folder| *folder != survey.root));
    around.reverse();
    if let Some(split) = around.iter().position(|folder| survey.split_folders.contains_key(*folder))
    {
        // Unpacking often doubles it, as in `train/train/cat`.
        let name = text::name(around.remove(split));
        if around.len() > split + 1 && text::name(around[split]) == name {
            around.remove(split);
        }
    }
    around
        .iter()
        .filter_map(|folder| Some(folder.file_name()?.to_string_lossy().into_owned()))
        .collect()
}
