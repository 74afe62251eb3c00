//! A folder for each class, inside or around any folders for the splits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use overdub_core::Result;
use overdub_toolkit::splits::Part;

use super::Layout;
use crate::data::OpenOptions;
use crate::data::SPLIT_NAMES;
use crate::data::files::masks::PHOTO_FOLDERS;
use crate::data::files::{File, Inventory, LABEL_FOLDERS, paths};
use crate::data::split_folders::SplitFolders;
use crate::malformed;

/// Each photo's class.
type Classes = BTreeMap<File, String>;

/// Each image with the names of the folders around it that could be its class, from the outermost.
struct Levels(Vec<(File, Vec<String>)>);

/// Returns each photo's class, and the folders that are splits. A folder that might not be a class
/// is an error, unless the user has asked for this layout.
pub(in crate::data) fn read(
    inventory: &Inventory,
    options: &OpenOptions,
) -> Result<(Classes, SplitFolders)> {
    let is_asked = options.layout == Some(Layout::Folders);
    if !is_asked {
        check_all_are_classes(inventory)?;
    }
    let splits = inventory.split_folders.without(|_| true);
    let levels = Levels::of(inventory, &inventory.photos, &splits);
    let refuse = |message: String| Err(malformed(message).in_file(&inventory.root));
    let level = match (&options.target, levels.crossed().filter(|_| !is_asked)) {
        (Some(target), _) => match target.parse::<usize>() {
            Ok(level @ 1..) => level - 1,
            _ => {
                return refuse(format!(
                    "it has no table with a column `{target}`; for class folders, --target takes a level, from 1"
                ));
            }
        },
        (None, Some([outer, inner])) => {
            return refuse(format!(
                "the classes could be the folders such as `{outer}`, or those in them such as `{inner}`; give --target 1 for the first, or --target 2 for the second"
            ));
        }
        (None, None) => 0,
    };
    let mut classes = levels.at(level);
    // What looked like masks may be a class of its own, but not a part of another.
    if !inventory.masks.is_empty() {
        let names = BTreeSet::from_iter(classes.values().cloned());
        let all =
            Levels::of(inventory, &[&inventory.photos[..], &inventory.masks].concat(), &splits);
        classes.extend(all.at(level).into_iter().filter(|(_, class)| !names.contains(class)));
    }
    Ok((classes, splits))
}

/// The classes that the outermost folders would give, to compare with those in files.
pub(in crate::data) fn outermost(inventory: &Inventory, splits: &SplitFolders) -> Classes {
    Levels::of(inventory, &inventory.photos, splits).at(0)
}

fn check_all_are_classes(inventory: &Inventory) -> Result<()> {
    if let Some(mask) = inventory.masks.first() {
        let message = format!(
            "it has masks, such as {}, but segmentation isn't supported; to learn the folders' names as classes, give --layout folders",
            inventory.short(mask)
        );
        return Err(malformed(message).in_file(&inventory.root));
    }
    if PHOTO_FOLDERS.contains(&&*paths::name(&inventory.root)) {
        let beside = inventory.root.join("..").read_dir().into_iter().flatten().flatten();
        if let Some(labels) = beside
            .map(|entry| entry.path())
            .find(|path| path.is_dir() && LABEL_FOLDERS.contains(&&*paths::name(path)))
        {
            let message = format!(
                "its labels may be in `{}` beside it; give the folder that holds both, or --layout folders if its folders' names are the classes",
                paths::name(&labels)
            );
            return Err(malformed(message).in_file(&inventory.root));
        }
    }
    let is_held_back = |folder: &&Path| {
        SPLIT_NAMES.exact(&paths::name(folder)).is_some_and(|part| part != Part::Train)
    };
    let Some(folder) = inventory.split_folders.doubtful().find(is_held_back) else { return Ok(()) };
    let advice = "if it is a class, give --layout folders, and otherwise move it out, or give it a folder for each class";
    Err(malformed(format!("it could be a class, or a split with no labels; {advice}"))
        .in_file(folder))
}

impl Levels {
    fn of(inventory: &Inventory, images: &[File], splits: &SplitFolders) -> Self {
        let inside = images.iter().filter(|photo| photo.starts_with(&inventory.root));
        let mut placed = Vec::from_iter(
            inside.map(|photo| (photo.clone(), around(&inventory.root, splits, photo))),
        );
        // Folders that only wrap the classes, such as an archive's own, aren't classes. Nor does a folder
        // of unlabelled photos beside the splits count.
        let has_training = splits.has_training();
        let counted =
            placed.iter().filter(|(photo, _)| !has_training || splits.part_of(photo).is_some());
        let counted = Vec::from_iter(counted.map(|(_, folders)| folders));
        let is_wrapper = |&depth: &usize| {
            let mut names = counted.iter().filter_map(|folders| folders.get(depth));
            let first = names.next();
            names.all(|name| Some(name) == first)
                && counted.iter().any(|folders| folders.len() > depth + 1)
        };
        let wrappers = (0..).take_while(is_wrapper).count();
        placed.iter_mut().for_each(|(_, folders)| _ = folders.drain(..wrappers.min(folders.len())));
        let mut levels = Self(placed);
        levels.unwrap_splits(splits);
        levels
    }

    /// Drops a folder that wraps just one split's classes, as `photos/cat` does beside `test/cat`.
    fn unwrap_splits(&mut self, splits: &SplitFolders) {
        let mut names = BTreeMap::<_, [BTreeSet<&String>; 2]>::new();
        for (photo, folders) in &self.0 {
            let levels = names.entry(splits.part_of(photo)).or_default();
            levels.iter_mut().zip(folders).for_each(|(level, name)| _ = level.insert(name));
        }
        let is_wrapped = |[outer, inner]: &[BTreeSet<&String>; 2]| {
            outer.len() == 1
                && names
                    .values()
                    .any(|[classes, _]| classes.is_disjoint(outer) && !classes.is_disjoint(inner))
        };
        let wrapped = Vec::from_iter(
            names.iter().filter(|(_, levels)| is_wrapped(levels)).map(|(part, _)| *part),
        );
        for (_, folders) in
            self.0.iter_mut().filter(|(photo, _)| wrapped.contains(&splits.part_of(photo)))
        {
            folders.drain(..folders.len().min(1));
        }
    }

    /// The classes at one level of folders. A photo that lies less deep takes its innermost folder,
    /// if that is named as a class.
    fn at(&self, level: usize) -> Classes {
        let names =
            BTreeSet::from_iter(self.0.iter().filter_map(|(_, folders)| folders.get(level)));
        let class = |(photo, folders): &(File, Vec<String>)| {
            let name = folders.get(level).or(folders.last().filter(|name| names.contains(name)))?;
            Some((photo.clone(), name.clone()))
        };
        self.0.iter().filter_map(class).collect()
    }

    /// Detects two levels that could each be the class, as with the same diagnoses inside each
    /// hospital's folder. Returns a name from each level.
    fn crossed(&self) -> Option<[&str; 2]> {
        let mut outer_by_inner = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (_, folders) in &self.0 {
            if let [outer, inner, ..] = &folders[..] {
                outer_by_inner.entry(inner).or_default().insert(outer);
            }
        }
        let mut shared = outer_by_inner.into_iter().filter(|(_, outer)| outer.len() > 1);
        let ((inner, outer), _) = shared.next().zip(shared.next())?;
        Some([outer.first()?, inner])
    }
}

/// The names of the folders around a photo from the outermost, without that of its split.
fn around(root: &Path, splits: &SplitFolders, photo: &Path) -> Vec<String> {
    let mut folders =
        Vec::from_iter(photo.ancestors().skip(1).take_while(|folder| *folder != root));
    folders.reverse();
    while let Some(split) = folders.iter().position(|folder| splits.contains(folder)) {
        // Unpacking often doubles it, as in `train/train/cat`.
        let name = paths::name(folders.remove(split));
        if folders.len() > split + 1 && paths::name(folders[split]) == name {
            folders.remove(split);
        }
    }
    folders
        .iter()
        .filter_map(|folder| Some(folder.file_name()?.to_string_lossy().into_owned()))
        .collect()
}
