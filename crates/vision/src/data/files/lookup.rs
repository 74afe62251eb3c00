//! Finding the photo that a document means by a name.
//!
//! The name may have another system's slashes and case, no extension, or folders that have since been
//! moved. But a photo of that name in another class's or split's folder is another photo.

use std::fmt::{self, Display};
use std::path::Path;

use overdub_toolkit::splits::Part;
use percent_encoding::percent_decode_str;

use super::index::{self, Photo};
use super::masks::PHOTO_FOLDERS;
use super::{File, Inventory, paths};
use crate::data::SPLIT_NAMES;

/// If more photos than this match a name, it is ambiguous, and no other clue is tried.
const MAX_CANDIDATES: usize = 32;
/// Linux's limit on a path. A longer cell is something else, such as a photo in Base64.
const MAX_NAME_BYTES: usize = 4096;
/// The folders that YOLO and Pascal VOC keep labels in, beside a folder of photos.
pub(in crate::data) const LABEL_FOLDERS: [&str; 2] = ["labels", "annotations"];

/// Why a name leads to no photo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::data) enum LookupError {
    Absent,
    Several,
}

impl Display for LookupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Absent => "there is no such photo",
            Self::Several => "several photos have that name",
        })
    }
}

pub(in crate::data) struct PhotoMatch {
    pub(in crate::data) photo: File,
    /// Whether the photo is also where the name, or the document, says that it is.
    pub(in crate::data) is_in_place: bool,
    /// The folder that the name gave for it, if that isn't the one that it is in.
    pub(in crate::data) former_folder: Option<String>,
}

impl PhotoMatch {
    fn in_place(photo: File) -> Self {
        Self { photo, is_in_place: true, former_folder: None }
    }
}

/// Finds photos for one document.
pub(in crate::data) struct Finder<'a> {
    inventory: &'a Inventory,
    document: &'a Path,
    /// The key of the document's folder.
    home: String,
    /// The split whose folder the document lies in.
    folder_part: Option<Part>,
    /// The split that the document is named after.
    named_part: Option<Part>,
}

impl<'a> Finder<'a> {
    pub(super) fn new(inventory: &'a Inventory, document: &'a Path) -> Self {
        Self {
            inventory,
            document,
            home: paths::joined_key(&paths::key(document), ".."),
            folder_part: inventory.split_folders.part_of(document),
            named_part: SPLIT_NAMES.of_file(&inventory.root, document),
        }
    }

    pub(in crate::data) fn find(&self, name: &str) -> Result<PhotoMatch, LookupError> {
        let name = name.trim();
        if name.len() > MAX_NAME_BYTES {
            return Err(LookupError::Absent);
        }
        let mut results = spellings(name).map(|spelling| {
            self.at_path(&spelling).or_else(|miss| match miss {
                LookupError::Absent => {
                    self.outside(&spelling).map_or_else(|| self.moved(&spelling), Ok)
                }
                LookupError::Several => Err(miss),
            })
        });
        results
            .find(|result| !matches!(result, Err(LookupError::Absent)))
            .unwrap_or(Err(LookupError::Absent))
    }

    /// The number of photos that there are.
    pub(in crate::data) fn photos(&self) -> usize {
        self.inventory.photos.len()
    }

    /// Whether a folder of this name holds any photos.
    pub(in crate::data) fn is_folder(&self, name: &str) -> bool {
        self.inventory.index.has_folder(&paths::folded(name))
    }

    /// Whether any photo goes by this name.
    pub(in crate::data) fn is_photo(&self, name: &str) -> bool {
        !matches!(self.find(name), Err(LookupError::Absent))
    }

    /// The photo that this document is a sidecar of: the one with the same name, but for the
    /// extension.
    pub(in crate::data) fn sidecar_photo(&self) -> Result<PhotoMatch, LookupError> {
        let stem = self.document.file_stem().unwrap_or_default().to_string_lossy();
        let mut folders = paths::components(&self.home);
        let mut places = vec![self.home.clone()];
        if let Some(labels) = folders.iter().rposition(|folder| LABEL_FOLDERS.contains(folder)) {
            let (before, after) = (folders[..labels].join("/"), folders[labels + 1..].join("/"));
            places.extend(PHOTO_FOLDERS.map(|photos| format!("/{before}/{photos}/{after}")));
        }
        // A folder of labels may also mirror the data's.
        let index = &self.inventory.index;
        let tops = self
            .inventory
            .chosen_paths
            .iter()
            .map(|path| paths::key(path))
            .chain([index.root.clone()]);
        if let Some(top) =
            tops.into_iter().find(|top| paths::is_inside(&format!("{}/", self.home), top))
        {
            folders = paths::components(&self.home[top.len()..]);
        }
        folders.retain(|folder| !LABEL_FOLDERS.contains(folder));
        places.push(format!("{}/{}", index.root, folders.join("/")));
        for place in places {
            match self.at_path(&format!("{place}/{stem}")) {
                Err(LookupError::Absent) => {}
                result => return result,
            }
        }
        let mut results =
            spellings(&stem).map(|stem| self.moved(&format!("{}/{stem}", folders.join("/"))));
        results
            .find(|result| !matches!(result, Err(LookupError::Absent)))
            .unwrap_or(Err(LookupError::Absent))
    }

    /// A photo that has this name but for its extension, to explain why none was found.
    pub(in crate::data) fn in_another_format(&self, name: &str) -> Option<File> {
        Some(self.find(paths::split_photo_name(name.trim())?.0).ok()?.photo)
    }

    /// The photo at just this path, from the document's folder or from the root.
    fn at_path(&self, name: &str) -> Result<PhotoMatch, LookupError> {
        let (index, path) = (&self.inventory.index, index::usual_name(&paths::folded(name)));
        for folder in [&self.home, &index.root] {
            let photos = Vec::from_iter(
                index.ending_in(&paths::joined_key(folder, &path), "").take(MAX_CANDIDATES),
            );
            if !photos.is_empty() {
                return self
                    .best(photos, name)
                    .map(|photo| PhotoMatch::in_place(photo.file.clone()));
            }
        }
        Err(LookupError::Absent)
    }

    /// A photo outside the data's folder that a relative path leads to. An absolute one counts only if
    /// the photo isn't here, since a data set that was copied still has the paths of the original.
    fn outside(&self, name: &str) -> Option<PhotoMatch> {
        let path = self.document.parent()?.join(name.replace('\\', "/"));
        let is_outside = || !paths::is_inside(&paths::key(&path), &self.inventory.index.root);
        let is_here = || Path::new(name).is_absolute() && self.moved(name).is_ok();
        (paths::is_photo_name(name) && is_outside() && !is_here() && path.is_file())
            .then(|| PhotoMatch::in_place(path.into()))
    }

    /// Finds a photo that has moved: the nearest one to the document whose path shares the longest
    /// suffix with this name.
    fn moved(&self, name: &str) -> Result<PhotoMatch, LookupError> {
        let path = index::usual_name(&paths::folded(name));
        let written = paths::components(&path);
        let around = self.home.rmatch_indices('/').map(|(slash, _)| &self.home[..slash]);
        let is_in_root = |folder: &&str| folder.len() >= self.inventory.index.root.len();
        for folder in [&*self.home].into_iter().chain(around).take_while(is_in_root).chain([""]) {
            for start in 0..written.len() {
                let (dropped, ending) = written.split_at(start);
                // That is the rest of a table's row, and no folder.
                if dropped.last().is_some_and(|last| last.contains(['\t', ';', '|'])) {
                    break;
                }
                let photos = self.inventory.index.ending_in(&ending.join("/"), folder);
                if photos.len() > MAX_CANDIDATES {
                    let is_elsewhere =
                        dropped.last().is_some_and(|last| self.inventory.index.has_folder(last));
                    return Err(if is_elsewhere {
                        LookupError::Absent
                    } else {
                        LookupError::Several
                    });
                }
                // What looks like a mask is a photo only if its folder is named too.
                let photos = photos.filter(|photo| !photo.is_mask || ending.len() > 1);
                let photos = Vec::from_iter(photos.filter(|photo| self.may_be(photo, dropped)));
                if !photos.is_empty() {
                    return self.best(photos, name).map(|photo| self.found(photo, dropped, ending));
                }
            }
        }
        Err(LookupError::Absent)
    }

    /// Whether a photo may be meant, though these first folders of the name aren't on its path.
    fn may_be(&self, photo: &Photo, dropped: &[&str]) -> bool {
        let known = dropped.iter().rfind(|folder| self.inventory.index.has_folder(folder));
        let written_part = dropped.iter().rev().find_map(|folder| SPLIT_NAMES.exact(folder));
        known.is_none_or(|known| photo.key.split('/').any(|folder| folder == *known))
            && [self.folder_part, written_part].iter().all(|&part| !differ(part, photo.part))
    }

    /// Chooses among several photos. It prefers one in the document's split, and then one that is
    /// spelt exactly as the name is.
    fn best<'p>(&self, mut photos: Vec<&'p Photo>, name: &str) -> Result<&'p Photo, LookupError> {
        let name = paths::components(name).pop().unwrap_or_default().as_ref();
        let preferences: [&dyn Fn(&&Photo) -> bool; 2] =
            [&|photo| photo.part.is_some() && photo.part == self.named_part, &|photo| {
                [photo.file.file_name(), photo.file.file_stem()].contains(&Some(name))
            }];
        for is_preferred in preferences {
            if photos.iter().any(is_preferred) {
                photos.retain(is_preferred);
            }
        }
        match photos[..] {
            [photo] => Ok(photo),
            _ => Err(LookupError::Several),
        }
    }

    fn found(&self, photo: &Photo, dropped: &[&str], ending: &[&str]) -> PhotoMatch {
        let folder = paths::joined_key(&photo.key, "..");
        let is_in_place = match (dropped, ending) {
            (_, [_, _, ..]) => true,
            ([], _) if self.named_part.is_some() && photo.part.is_some() => {
                self.named_part == photo.part
            }
            ([], _) => paths::is_inside(&photo.key, &self.home),
            _ => {
                folder == self.home
                    || dropped.iter().any(|name| self.inventory.index.has_folder(name))
            }
        };
        let former_folder =
            dropped.last().filter(|_| ending.len() == 1).map(|&name| name.to_owned());
        PhotoMatch { photo: photo.file.clone(), is_in_place, former_folder }
    }
}

fn differ(a: Option<Part>, b: Option<Part>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}

/// A name as it is written, and then as it was before a web server or a spreadsheet changed it.
fn spellings(name: &str) -> impl Iterator<Item = String> {
    let restored = std::iter::once_with(move || {
        // Label Studio serves local files as `?d=PATH`. Any other query is no part of the path.
        let path =
            name.split_once("?d=").map_or(name.split('?').next().unwrap_or(name), |(_, path)| path);
        let path = percent_decode_str(path.strip_suffix(".0").unwrap_or(path)).decode_utf8_lossy();
        // It keeps an upload in a folder of its own, with eight hexadecimal digits before the name.
        let file = paths::components(&path).pop().unwrap_or_default();
        let is_hash = |digits: &str| {
            digits.len() == 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        let original = file.split_once('-').filter(|(digits, _)| is_hash(digits));
        let uploaded = original.into_iter().flat_map(|(_, original)| [file, original]);
        Vec::from_iter(
            [&*path].into_iter().chain(uploaded).filter(|&other| other != name).map(str::to_owned),
        )
    });
    [name.to_owned()].into_iter().chain(restored.flatten()).filter(|name| !name.is_empty())
}
