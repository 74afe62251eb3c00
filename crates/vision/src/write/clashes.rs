//! Finding, before any work, labels that would replace a file or be taken for another photo's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use overdub_core::{Error, ErrorKind, Result};
use unicode_normalization::UnicodeNormalization;

use super::format::{ClassList, Files};
use super::names::{Names, is_photo};
use crate::Picture;

const IN_THE_WAY: &str =
    "it is there already, and labels are never replaced; give --out a new folder";

/// Checks the labels of these photos, which are to go in the folder `out`.
pub(super) fn check(out: &Path, files: Files, names: &Names, lists: &[ClassList]) -> Result<()> {
    match files {
        Files::One { name, .. } => {
            check_free(&out.join(name))?;
            check_paths_in_listing(out, names)?;
        }
        Files::PerPhoto { extension, .. } => {
            let reserved = HashSet::<_>::from_iter(lists.iter().map(|list| folded(&list.name)));
            for name in names.iter() {
                let labels = name.with_extension(extension);
                if reserved.contains(&folded(&labels)) {
                    let cause = "its labels would have the name of the list of classes; rename it";
                    return refuse(&names.path_of(name), cause);
                }
                check_free(&out.join(labels))?;
            }
            check_sidecars(out, extension, names)?;
        }
    }
    for list in lists {
        let path = out.join(&list.name);
        if !(path.is_file() && fs::read(&path).is_ok_and(|text| text == list.text.as_bytes())) {
            check_free(&path)?;
        }
    }
    Ok(())
}

/// Fails if anything has this path, even an empty file, which says that a photo has no objects.
pub(super) fn check_free(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok() { refuse(path, IN_THE_WAY) } else { Ok(()) }
}

/// Tools follow the paths in a file of labels from that file's folder first.
fn check_paths_in_listing(out: &Path, names: &Names) -> Result<()> {
    for name in names.iter() {
        let (photo, other) = (names.path_of(name), out.join(name));
        if is_another_photo(&other, &photo) {
            return refuse_mistaken(&photo, &other, "give --out a new folder");
        }
    }
    Ok(())
}

/// Fails if a sidecar file could be taken for another photo's. It applies to every photo with its
/// stem, whether that is being labelled or not, and whether it is beside the photo or beside the
/// sidecar.
fn check_sidecars(out: &Path, extension: &str, names: &Names) -> Result<()> {
    let mut by_folder = BTreeMap::<&Path, Vec<&Path>>::new();
    for name in names.iter() {
        by_folder.entry(name.parent().unwrap_or(name)).or_default().push(name);
    }
    let ways_out = format!(
        "a .{extension} file can't tell them apart, so rename one, or write coco, createml or csv"
    );
    for (folder, inside) in by_folder {
        let [beside_photos, beside_labels] =
            [names.path_of(folder), out.join(folder)].map(|folder| files_by_stem(&folder));
        for name in inside {
            let (photo, stem) = (names.path_of(name), folded_stem(name));
            let mut siblings = beside_photos.get(&stem).into_iter().flatten();
            if let Some(other) = siblings.find(|file| **file != photo && is_photo(file)) {
                return refuse_mistaken(&photo, other, &ways_out);
            }
            let mut strangers = beside_labels.get(&stem).into_iter().flatten();
            if let Some(other) = strangers.find(|file| is_another_photo(file, &photo)) {
                return refuse_mistaken(&photo, other, "give --out a new folder");
            }
        }
    }
    Ok(())
}

/// What is directly in a folder, if that exists, by [`folded_stem`].
fn files_by_stem(folder: &Path) -> HashMap<String, Vec<PathBuf>> {
    let mut files = HashMap::<_, Vec<_>>::new();
    for file in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        files.entry(folded_stem(&file)).or_default().push(file);
    }
    files
}

/// Whether `file` is a different photo, and not the same file, a copy of it or a drawing on it.
fn is_another_photo(file: &Path, photo: &Path) -> bool {
    file != photo
        && is_photo(file)
        && file.canonicalize().ok() != photo.canonicalize().ok()
        && !Picture::is_drawing(file)
        && fs::read(file).ok() != fs::read(photo).ok()
}

/// A path as macOS compares it, which is without regard to case or to how accents are encoded.
fn folded(path: &Path) -> String {
    path.to_string_lossy().to_lowercase().nfc().collect()
}

fn folded_stem(file: &Path) -> String {
    folded(Path::new(file.file_stem().unwrap_or_default()))
}

fn refuse_mistaken(photo: &Path, other: &Path, advice: &str) -> Result<()> {
    let other = other.display();
    refuse(photo, &format!("its labels would be taken for those of {other}; {advice}"))
}

fn refuse(file: &Path, cause: &str) -> Result<()> {
    Err(Error::new(ErrorKind::Io, cause).in_file(file))
}
