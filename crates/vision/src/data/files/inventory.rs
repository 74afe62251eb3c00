//! All the files that a data set may be made of.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use overdub_core::Result;

use super::index::Index;
use super::listing::{self, Listing};
use super::{DocumentKind, File, Finder, LABEL_FOLDERS, Storage, masks, paths};
use crate::data::split_folders::SplitFolders;
use crate::data::{Notice, OpenOptions};
use crate::{Picture, malformed, parallel};

/// What is in a folder or a zip at any depth, and in the other places that were named.
pub(in crate::data) struct Inventory {
    pub(in crate::data) root: PathBuf,
    pub(in crate::data) storage: Arc<Storage>,
    /// The photos, sorted by path, and without the masks.
    pub(in crate::data) photos: Vec<File>,
    pub(in crate::data) masks: Vec<File>,
    pub(in crate::data) documents: BTreeSet<File>,
    documents_by_key: OnceLock<HashMap<String, File>>,
    /// The documents that the user named.
    pub(in crate::data) chosen: BTreeSet<File>,
    /// The files, folders and zips that the user named.
    pub(super) chosen_paths: Vec<PathBuf>,
    /// The zips that may hold labels but can't be opened, each with the cause.
    pub(in crate::data) unopened: Vec<(File, String)>,
    /// A notice for each file that is neither a photo nor a document.
    pub(in crate::data) notices: Vec<Notice>,
    pub(in crate::data) split_folders: SplitFolders,
    pub(super) index: Index,
}

impl Inventory {
    /// Lists a folder, a zip, or the folder that a file of labels is in.
    pub(in crate::data) fn of(path: &Path, options: &OpenOptions) -> Result<Self> {
        let mut labels = Vec::from_iter(options.labels.iter().map(PathBuf::as_path));
        let mut storage = Storage::new(options.encoding);
        let (root, mut listing) = if listing::is_zip(path) {
            (path, Listing::of_zip(path, &mut storage).map_err(|error| error.in_file(path))?)
        } else if !path.is_file() {
            (path, Listing::of_folder(path)?)
        } else if DocumentKind::of(path).is_some() {
            labels.push(path);
            let mut folder = parent(path);
            let mut listing = Listing::of_folder(folder)?;
            // COCO keeps its files in `annotations`, beside the folders of photos.
            if listing.photos.is_empty() && LABEL_FOLDERS.contains(&&*paths::name(folder)) {
                folder = parent(folder);
                listing = Listing::of_folder(folder)?;
            }
            (folder, listing)
        } else {
            let message =
                "it isn't a folder, a zip or a file of labels; give the folder of photos, unpacked";
            return Err(malformed(message).in_file(path));
        };
        let (mut chosen, mut chosen_paths) = (BTreeSet::new(), Vec::new());
        for path in labels {
            let named = documents_at(path, root, &listing, &mut storage);
            let (path, documents) = named.map_err(|error| error.in_file(path))?;
            chosen.extend(documents);
            chosen_paths.push(path);
        }
        let unopened = if chosen.is_empty() {
            add_zipped_labels(&mut listing, &mut storage)
        } else {
            Vec::new()
        };
        let inventory = Self {
            root: root.to_owned(),
            storage: storage.into(),
            photos: listing.photos,
            masks: Vec::new(),
            documents: listing.documents.into_iter().chain(chosen.clone()).collect(),
            documents_by_key: OnceLock::new(),
            chosen,
            chosen_paths,
            unopened,
            notices: listing.notices,
            split_folders: SplitFolders::default(),
            index: Index::default(),
        };
        Ok(inventory.indexed())
    }

    /// Adds the contents of these folders, which lie outside the root.
    pub(in crate::data) fn with_folders(mut self, folders: &BTreeSet<PathBuf>) -> Result<Self> {
        for folder in folders {
            let listing = Listing::of_folder(folder)?;
            self.photos.extend(listing.photos);
            self.documents.extend(listing.documents);
            self.notices.extend(listing.notices);
        }
        Ok(if folders.is_empty() { self } else { self.indexed() })
    }

    fn indexed(mut self) -> Self {
        self.documents_by_key.take();
        self.photos.append(&mut self.masks);
        self.photos.sort();
        self.photos.dedup();
        let drawn = parallel::map(&self.photos, |photo| Ok(Picture::is_drawing(photo)));
        let mut drawn = drawn.into_iter().map(|is_drawing| is_drawing.unwrap_or(false));
        let drawings = self.photos.extract_if(.., |_| drawn.next() == Some(true));
        self.notices.extend(
            drawings
                .map(|file| Notice::left_out(&file, "being one of our drawings, and not a photo")),
        );
        (self.photos, self.masks) = masks::separate(self.photos);
        self.split_folders = SplitFolders::of(&self.root, &self.photos);
        self.index = Index::of(&self.root, &self.photos, &self.masks, &self.split_folders);
        self
    }

    pub(in crate::data) fn check_has_photos(&self) -> Result<()> {
        if !self.photos.is_empty() {
            return Ok(());
        }
        let zip = self.notices.iter().map(Notice::file).find(|file| listing::is_zip(file));
        let (hint, or_idx) = (
            Notice::hint(&self.notices),
            if self.root.is_file() { "" } else { " and no IDX files" },
        );
        let advice = match zip {
            Some(zip) => format!(
                "; to read {}, give that in its place, and any labels outside it with --labels",
                zip.display()
            ),
            None if self.documents.is_empty() => String::new(),
            None => {
                "; give the folder that has them, and any labels outside that with --labels".into()
            }
        };
        let message = format!("it holds no photos{or_idx}{hint}{advice}");
        Err(malformed(message).in_file(&self.root))
    }

    /// Finds the photos that a document names.
    pub(in crate::data) fn finder<'a>(&'a self, document: &'a Path) -> Finder<'a> {
        Finder::new(self, document)
    }

    /// The photos in a folder at any depth, however its path is spelt.
    pub(in crate::data) fn photos_in(
        &self,
        folder: &Path,
    ) -> impl Iterator<Item = &File> + use<'_> {
        self.index.inside(&paths::key(folder)).iter().map(|photo| &photo.file)
    }

    /// Whether a path lies in the root, or is the root.
    pub(in crate::data) fn holds(&self, path: &Path) -> bool {
        paths::is_inside(&(paths::key(path) + "/"), &self.index.root)
    }

    /// Finds a folder of photos or a text file in any spelling, and returns its path as it is spelt
    /// here.
    pub(in crate::data) fn actual_path(&self, path: &Path) -> Option<PathBuf> {
        if paths::extension(path) != "txt" {
            let is_here = self.holds(path) && self.photos_in(path).next().is_some();
            return is_here.then(|| path.to_owned());
        }
        let by_key =
            || self.documents.iter().map(|file| (paths::key(file), file.clone())).collect();
        self.documents_by_key
            .get_or_init(by_key)
            .get(&paths::key(path))
            .map(|file| file.to_path_buf())
    }

    /// The path from the root, for messages.
    pub(in crate::data) fn short<'a>(&self, file: &'a Path) -> std::path::Display<'a> {
        file.strip_prefix(&self.root).unwrap_or(file).display()
    }

    /// All of its photos and documents.
    pub(in crate::data) fn into_files(self) -> Arc<[File]> {
        self.photos.into_iter().chain(self.masks).chain(self.documents).collect()
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Finds the documents at or in a path that the user gave. It also returns the path as the listing
/// spells it, so that no file is read under two names. A path that doesn't exist is taken as
/// relative to the root.
fn documents_at(
    path: &Path,
    root: &Path,
    listing: &Listing,
    storage: &mut Storage,
) -> Result<(PathBuf, Vec<File>)> {
    let mut path =
        if path.exists() || path.starts_with(root) { path.to_owned() } else { root.join(path) };
    let documents = if listing::is_zip(root) && !path.exists() {
        listing.documents.iter().filter(|file| file.starts_with(&path)).cloned().collect()
    } else {
        let (real, real_root) = (path.canonicalize()?, root.canonicalize()?);
        path = real.strip_prefix(real_root).map_or(path, |inside| root.join(inside));
        if path.is_dir() {
            Listing::of_folder(&path)?.documents
        } else if listing::is_zip(&path) {
            Listing::of_zip(&path, storage)?.documents
        } else {
            vec![path.as_path().into()]
        }
    };
    if documents.is_empty() {
        Err(malformed("it holds no files of labels"))
    } else {
        Ok((path, documents))
    }
}

/// Adds the documents in a folder's zips, since tools often export labels that way. A zip that has
/// already been unpacked is skipped, as its files may have been corrected since. Returns the zips
/// that can't be opened.
fn add_zipped_labels(listing: &mut Listing, storage: &mut Storage) -> Vec<(File, String)> {
    let unpacked = HashSet::<_>::from_iter(listing.documents.iter().map(|file| paths::name(file)));
    let mut unopened = Vec::new();
    for zip in std::mem::take(&mut listing.zips) {
        let is_unpacked = |file: &&File| unpacked.contains(&paths::name(file));
        match Listing::of_zip(&zip, storage) {
            Ok(zipped)
                if zipped.documents.is_empty()
                    || !zipped.photos.is_empty() && listing.photos.is_empty() =>
            {
                let cause = "being a zip; to read it, give it in place of its folder";
                listing.notices.push(Notice::left_out(&zip, cause));
            }
            Ok(zipped)
                if 2 * zipped.documents.iter().filter(is_unpacked).count()
                    > zipped.documents.len() =>
            {
                listing.notices.push(Notice::left_out(&zip, "being unpacked already"));
            }
            Ok(zipped) => listing.documents.extend(zipped.documents),
            Err(error) => unopened.push((zip, error.to_string())),
        }
    }
    unopened
}
