//! Telling segmentation masks from photos, by their names.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::{File, paths};

/// Words in the name of a mask, or of a folder of them.
const MASK_WORDS: [&str; 19] = [
    "mask",
    "masks",
    "seg",
    "segs",
    "segmentation",
    "segmentations",
    "gt",
    "groundtruth",
    "truth",
    "trimap",
    "trimaps",
    "matte",
    "mattes",
    "label",
    "labels",
    "annotation",
    "annotations",
    "target",
    "targets",
];
/// The names of folders that say only that they hold photos.
pub(in crate::data) const PHOTO_FOLDERS: [&str; 7] =
    ["images", "jpegimages", "image", "imgs", "img", "photos", "pictures"];

fn has_mask_word(name: &str) -> bool {
    let words = paths::words(name);
    // `seg_train` is a split of photos in a well-known data set.
    let counted = &words[usize::from(words.len() > 1 && words[0] == "seg")..];
    counted.iter().any(|word| word.contains("mask") || MASK_WORDS.contains(&&**word))
}

fn stem(photo: &Path) -> String {
    paths::folded(&photo.file_stem().unwrap_or_default().to_string_lossy())
}

/// The stem of the photo that a file such as `1_mask.png` or `mask_1.png` belongs to.
fn unmasked(stem: &str) -> Option<&str> {
    let separators = ['_', '-', '.', ' '];
    let suffixed = stem.rsplit_once(separators).filter(|(_, word)| MASK_WORDS.contains(word));
    let prefixed = stem.split_once(separators).filter(|(word, _)| MASK_WORDS.contains(word));
    suffixed.map(|(stem, _)| stem).or(prefixed.map(|(_, stem)| stem))
}

/// Separates the photos from the masks. A mask is named after a photo beside it, or lies in a
/// folder of masks.
pub(super) fn separate(images: Vec<File>) -> (Vec<File>, Vec<File>) {
    let stems = Vec::from_iter(images.iter().map(|image| stem(image)));
    let folders = mask_folders(&images, &stems);
    let places = HashSet::<_>::from_iter(
        images.iter().zip(&stems).map(|(image, stem)| (image.parent(), &**stem)),
    );
    let is_mask = |(image, stem): (&File, &String)| {
        !folders.is_empty() && image.ancestors().any(|folder| folders.contains(folder))
            || unmasked(stem).is_some_and(|stem| places.contains(&(image.parent(), stem)))
    };
    let (mut photos, mut masks) = (Vec::new(), Vec::new());
    for named in images.iter().zip(&stems) {
        if is_mask(named) { &mut masks } else { &mut photos }.push(named.0.clone());
    }
    (photos, masks)
}

/// The folders such as `masks`, most of whose images have the name of one in a folder beside them. The
/// classes `mask` and `unmasked` both have the word, so neither is taken for the other's masks.
fn mask_folders<'a>(images: &'a [File], stems: &'a [String]) -> HashSet<&'a Path> {
    let mut all = HashSet::new();
    images.iter().for_each(|image| _ = image.ancestors().skip(1).all(|folder| all.insert(folder)));
    let has_mask_name =
        |folder: &Path| has_mask_word(&folder.file_name().unwrap_or_default().to_string_lossy());
    let parents = HashSet::<_>::from_iter(
        all.into_iter().filter(|folder| has_mask_name(folder)).filter_map(Path::parent),
    );
    let mut children = BTreeMap::<&Path, BTreeMap<&Path, Vec<&str>>>::new();
    for (image, stem) in images.iter().zip(stems) {
        for (folder, parent) in image.ancestors().skip(1).zip(image.ancestors().skip(2)) {
            if !parents.is_empty() && parents.contains(parent) {
                children.entry(parent).or_default().entry(folder).or_default().push(stem);
            }
        }
    }
    let mut folders = HashSet::new();
    for siblings in children.values() {
        let (suspects, others): (Vec<_>, Vec<_>) =
            siblings.iter().partition(|(folder, _)| has_mask_name(folder));
        let photos =
            HashSet::<&str>::from_iter(others.iter().flat_map(|(_, stems)| stems.iter().copied()));
        let is_beside_photos =
            others.iter().any(|(folder, _)| PHOTO_FOLDERS.contains(&&*paths::name(folder)));
        for (folder, stems) in suspects {
            let is_paired = |stem: &&&str| photos.contains(unmasked(stem).unwrap_or(stem));
            let is_plainly_named = paths::words(&paths::name(folder))
                .last()
                .is_some_and(|word| word.starts_with("mask"));
            if 2 * stems.iter().filter(is_paired).count() > stems.len()
                || is_beside_photos && is_plainly_named
            {
                folders.insert(*folder);
            }
        }
    }
    folders
}
