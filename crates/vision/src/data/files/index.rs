//! An index of the photos by every suffix of their paths, so that a search stays fast when names
//! repeat.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;

use overdub_toolkit::splits::Part;
use twox_hash::XxHash3_64;

use super::{File, paths};
use crate::data::split_folders::SplitFolders;

pub(super) struct Photo {
    pub(super) file: File,
    /// See [`paths::key`].
    pub(super) key: String,
    /// The split of the folder that it is in.
    pub(super) part: Option<Part>,
    pub(super) is_mask: bool,
}

#[derive(Default)]
pub(super) struct Index {
    /// The key of the data's folder.
    pub(super) root: String,
    /// Sorted by key, so that the photos of any folder lie together.
    photos: Vec<Photo>,
    /// For the hash of each ending, where its photos are in `positions`. An ending is a whole key or some
    /// last parts of one, with any of the [`names`] of the file. Hashes take far less memory than endings.
    by_ending: HashMap<u64, Range<u32>>,
    /// Positions in `photos`, which are in order for each ending.
    positions: Vec<u32>,
    is_all_in_root: bool,
    /// The names of the folders that hold photos, at any depth.
    folders: HashSet<String>,
}

/// A file's folded name with the usual spelling of its extension.
pub(super) fn usual_name(name: &str) -> String {
    paths::split_photo_name(name)
        .map_or(name.to_owned(), |(stem, extension)| format!("{stem}.{extension}"))
}

/// What a document may call a photo: its name, that without the extension, and a number such as `007`
/// as a spreadsheet saves it.
fn names(name: &str) -> Vec<String> {
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let mut names = vec![usual_name(name), stem.to_owned()];
    names.extend(stem.parse::<u64>().ok().map(|number| number.to_string()));
    names.dedup();
    names
}

fn hash(ending: &str) -> u64 {
    XxHash3_64::oneshot(ending.as_bytes())
}

impl Index {
    pub(super) fn of(root: &Path, photos: &[File], masks: &[File], splits: &SplitFolders) -> Self {
        let photo = |file: &File, is_mask| Photo {
            file: file.clone(),
            key: paths::key(file),
            part: splits.part_of(file),
            is_mask,
        };
        let masks = masks.iter().map(|file| photo(file, true));
        let mut photos = Vec::from_iter(photos.iter().map(|file| photo(file, false)).chain(masks));
        photos.sort_by(|a, b| a.key.cmp(&b.key));
        let mut index = Self { root: paths::key(root), ..Self::default() };
        let mut hashed = Vec::new();
        for (Photo { key, is_mask, .. }, position) in photos.iter().zip(0..) {
            let (folder, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
            let inside = folder
                .strip_prefix(&index.root)
                .filter(|rest| rest.starts_with('/'))
                .unwrap_or(folder);
            let endings = inside.match_indices('/').map(|(slash, _)| &inside[slash + 1..]);
            let names = names(name);
            for ending in endings.chain([folder]) {
                for name in &names {
                    hashed.push((hash(&[ending, name].concat()), position));
                }
            }
            if !is_mask {
                index.folders.extend(paths::components(inside).into_iter().map(str::to_owned));
            }
        }
        hashed.sort_unstable();
        index.by_ending.reserve(hashed.len());
        for ((hash, position), end) in hashed.into_iter().zip(1..) {
            index.by_ending.entry(hash).or_insert(end - 1..end).end = end;
            index.positions.push(position);
        }
        index.is_all_in_root = photos.iter().all(|photo| paths::is_inside(&photo.key, &index.root));
        Self { photos, ..index }
    }

    pub(super) fn has_folder(&self, name: &str) -> bool {
        self.folders.contains(name)
    }

    /// The photos in the folder with this key, at any depth.
    pub(super) fn inside(&self, folder: &str) -> &[Photo] {
        &self.photos[self.range(folder)]
    }

    /// The photos [`inside`](Self::inside) a folder whose paths have this ending.
    pub(super) fn ending_in(
        &self,
        ending: &str,
        folder: &str,
    ) -> impl ExactSizeIterator<Item = &Photo> + use<'_> {
        let mut positions = &[][..];
        if let Some(run) = self.by_ending.get(&hash(ending)) {
            let (all, Range { start, end }) =
                (&self.positions[run.start as usize..run.end as usize], self.range(folder));
            let [first, last] = [start, end]
                .map(|bound| all.partition_point(|&position| (position as usize) < bound));
            positions = &all[first..last];
        }
        positions.iter().map(|&position| &self.photos[position as usize])
    }

    fn range(&self, folder: &str) -> Range<usize> {
        if folder.is_empty() || folder == self.root && self.is_all_in_root {
            return 0..self.photos.len();
        }
        // `0` is the character after `/`.
        let [start, end] = ["/", "0"].map(|last| {
            let bound = [folder, last].concat();
            self.photos.partition_point(|photo| photo.key < bound)
        });
        start..end
    }
}
