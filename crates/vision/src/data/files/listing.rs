//! Listing a folder or a zip, and telling photos from documents and from everything else.

use std::path::{Path, PathBuf};

use overdub_core::{Error, Result};
use walkdir::WalkDir;

use super::{File, Storage, paths};
use crate::data::Notice;
use crate::picture;

/// Images that we don't read, whose formats can't all be told from their first bytes.
const OTHER_IMAGES: [&str; 23] = [
    "avif", "cr3", "dcm", "dds", "dicom", "exr", "fits", "hdr", "ico", "jp2", "jxl", "orf", "pbm",
    "pcx", "pgm", "pnm", "ppm", "psd", "raf", "rw2", "svg", "tga", "xcf",
];
/// Text that may hold labels.
const TEXTS: &str =
    "csv tsv tab txt json jsonl ndjson manifest xml yaml yml names labels dat list lst cls ann";
/// Other files that usually hold labels, though we read none of them.
const SPREADSHEETS: &str = "xlsx xlsm xlsb xls ods numbers";
const DATA_FILES: &str = "parquet feather mat tfrecord record";
/// Files that hold labels if their names say so, as `labels.npy` does and `weights.npy` doesn't.
const CONTAINERS: &str =
    "npy npz pkl pickle pt h5 hdf5 sqlite sqlite3 db rds arrow gz bz2 xz zst tgz tar 7z rar";
const LABEL_WORDS: &str = "label labels annotation annotations annos anno target targets gt y";
const SYSTEM_FILES: [&str; 7] =
    ["__macosx", "__pycache__", "@eadir", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"];
/// The reason that is given for leaving out scripts, videos and the like.
pub(super) const NO_PHOTO: &str = "not being a photo";

/// Files by their kind, each in the order of the names.
#[derive(Default)]
pub(super) struct Listing {
    pub(super) photos: Vec<File>,
    pub(super) documents: Vec<File>,
    pub(super) zips: Vec<File>,
    /// A notice for each other file.
    pub(super) notices: Vec<Notice>,
}

/// The photos in a folder at any depth, in the order of their names, and a notice for each other file
/// that isn't a document or a system's clutter.
pub fn photos_in(folder: impl AsRef<Path>) -> Result<(Vec<PathBuf>, Vec<Notice>)> {
    let Listing { photos, zips, mut notices, .. } = Listing::of_folder(folder.as_ref())?;
    notices.extend(zips.iter().map(|zip| Notice::left_out(zip, NO_PHOTO)));
    Ok((photos.iter().map(|photo| photo.to_path_buf()).collect(), notices))
}

/// What kind of document a file is, by its name.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::data) enum DocumentKind {
    Text,
    Spreadsheet,
    Binary,
}

impl DocumentKind {
    pub(in crate::data) fn of(file: &Path) -> Option<Self> {
        let (extension, stem) = (paths::extension(file), Path::new(file.file_stem()?));
        let is_named = || is_named_as_labels(file);
        match () {
            () if is_in(TEXTS, &extension) || extension.is_empty() && is_named() => {
                Some(Self::Text)
            }
            () if is_in(SPREADSHEETS, &extension) => Some(Self::Spreadsheet),
            () if is_in(DATA_FILES, &extension) => Some(Self::Binary),
            () if is_in(CONTAINERS, &extension)
                && (is_named() || is_in(TEXTS, &paths::extension(stem))) =>
            {
                Some(Self::Binary)
            }
            () => None,
        }
    }
}

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

pub(in crate::data) fn is_named_as_labels(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    paths::words(&name).iter().any(|word| is_in(LABEL_WORDS, word))
}

/// Whether a file is named like a README or a licence. Note that the label file of
/// `license_plate.jpg` is too.
pub(in crate::data) fn may_be_for_people(file: &Path) -> bool {
    let name = paths::name(file);
    ["readme", "license", "licence", "copying"].iter().any(|start| name.starts_with(start))
}

pub(super) fn is_zip(file: &Path) -> bool {
    paths::extension(file) == "zip" && file.is_file()
}

/// Whether a file is one that systems and tools leave in folders, or is only there for people to
/// read.
fn is_clutter(path: &Path, is_file: bool) -> bool {
    let (name, extension) = (paths::name(path), paths::extension(path));
    let is_for_people = extension == "md" || extension.is_empty() && may_be_for_people(path);
    name.starts_with('.')
        || SYSTEM_FILES.contains(&&*name)
        || is_file
            && (is_for_people || name.starts_with("~$") || name.ends_with(":zone.identifier"))
}

impl Listing {
    pub(super) fn of_folder(folder: &Path) -> Result<Self> {
        folder.read_dir().map_err(|error| Error::from(error).in_file(folder))?;
        let (mut listing, storage) = (Self::default(), Storage::default());
        let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
        let entries = walk.into_iter();
        for entry in
            entries.filter_entry(|entry| !is_clutter(entry.path(), entry.file_type().is_file()))
        {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) if entry.file_type().is_file() => {
                    listing.add(entry.path().into(), &storage)
                }
                Ok(entry) => listing.notices.push(Notice::left_out(entry.path(), NO_PHOTO)),
                // A link to a document that leads nowhere fails when it is read, as damaged labels do.
                Err(error)
                    if error.loop_ancestor().is_none()
                        && error.path().is_some_and(|path| {
                            path.extension().is_some() && DocumentKind::of(path).is_some()
                        }) =>
                {
                    listing.documents.extend(error.path().map(File::from));
                }
                Err(error) => {
                    let cause = error
                        .io_error()
                        .map_or("it links to a folder that holds it".into(), ToString::to_string);
                    listing.notices.push(Notice::skipped(error.path().unwrap_or(folder), cause));
                }
            }
        }
        Ok(listing)
    }

    pub(super) fn of_zip(zip: &Path, storage: &mut Storage) -> Result<Self> {
        let mut listing = Self::default();
        for file in storage.add_zip(zip)? {
            let mut inside = file.ancestors().take_while(|path| *path != zip);
            if !inside.any(|path| is_clutter(path, path == &*file)) {
                listing.add(file, storage);
            }
        }
        let nested = listing.zips.drain(..);
        listing.notices.extend(
            nested.map(|zip| Notice::skipped(&zip, "it is a zip in a zip; unpack the outer one")),
        );
        Ok(listing)
    }

    fn add(&mut self, file: File, storage: &Storage) {
        let extension = paths::extension(&file);
        if paths::is_photo_name(&paths::name(&file)) {
            return self.photos.push(file);
        }
        if DocumentKind::of(&file).is_some() {
            return self.documents.push(file);
        }
        if extension == "zip" {
            return self.zips.push(file);
        }
        match storage.with_open(&file, |reader, _| picture::start_of(reader)) {
            Ok(start) if picture::is_image(&start) => self.photos.push(file),
            Ok(start) if picture::is_other_image(&start) || OTHER_IMAGES.contains(&&*extension) => {
                self.notices.push(Notice::skipped(&file, picture::OTHER_FORMAT));
            }
            Ok(_) => self.notices.push(Notice::left_out(&file, NO_PHOTO)),
            Err(error) => self.notices.push(Notice::skipped(&file, error)),
        }
    }
}
