//! Telling from their names which IDX files of a folder belong together.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use overdub_core::{Error, Result};

use super::format::Source;
use crate::malformed;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    is_test: bool,
    is_labels: bool,
}

/// What a file holds, and its name without any `.gz`. Anything that isn't named as IDX is `None`.
fn classify(path: &Path) -> Option<(Part, String)> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let stem = name.strip_suffix(".gz").unwrap_or(&name);
    let words: Vec<_> = stem.split(|c: char| !c.is_alphanumeric()).collect();
    let has = |options: &[&str]| words.iter().any(|word| options.contains(word));
    let is_idx = ["ubyte", "idx", "idx1", "idx3"].contains(words.last()?) && !name.starts_with('.');
    let is_labels = has(&["labels", "label", "idx1"]);
    let part = Part { is_test: has(&["t10k", "test"]), is_labels };
    (is_idx && is_labels != has(&["images", "image", "idx3"]) && path.is_file())
        .then(|| (part, words.join("-")))
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths =
        folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.map_err(|error| Error::from(error).in_file(folder))
}

/// The files in a folder that have IDX names.
pub(in crate::data) fn files(folder: &Path) -> Result<Arc<[Arc<Path>]>> {
    Ok(list(folder)?.into_iter().filter(|path| classify(path).is_some()).map(Arc::from).collect())
}

/// Finds the files of images and of labels, first for training and then for testing.
pub(super) fn find(folder: &Path) -> Result<[Option<[Source; 2]>; 2]> {
    let mut paths = list(folder)?;
    // A file that was unpacked beside its archive has the shorter name, and is the one that is read.
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    let mut parts = BTreeMap::<Part, (String, PathBuf)>::new();
    for path in paths {
        let Some((part, stem)) = classify(&path) else { continue };
        let (first_stem, first) = parts.entry(part).or_insert_with(|| (stem.clone(), path.clone()));
        if *first_stem != stem {
            let message = format!(
                "it has the same role as {}; keep one data set in a folder",
                first.display()
            );
            return Err(malformed(message).in_file(path));
        }
    }
    let mut split =
        |is_test| match [false, true].map(|is_labels| parts.remove(&Part { is_test, is_labels })) {
            [Some((_, images)), Some((_, labels))] => Ok(Some([images, labels].map(Source::File))),
            [Some((_, alone)), None] => {
                Err(malformed("its labels are missing; put them beside it").in_file(alone))
            }
            [None, Some((_, alone))] => {
                Err(malformed("its images are missing; put them beside it").in_file(alone))
            }
            [None, None] => Ok(None),
        };
    Ok([split(false)?, split(true)?])
}
