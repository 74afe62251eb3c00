//! The names that labels know photos by: their paths from the folder that holds them all.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{self, Component, Path, PathBuf};

use image::ImageFormat;
use overdub_core::{Error, ErrorKind, Result, ensure};

use crate::{Picture, picture};

/// The photos that are to be labelled.
#[derive(Debug)]
pub(super) struct Names {
    /// The innermost folder that holds them all, as an absolute path.
    root: PathBuf,
    /// `root` as it is shown, which is from the working folder if it lies in that.
    shown_root: PathBuf,
    names: BTreeSet<PathBuf>,
}

impl Names {
    /// Finds the folder that holds the photos and `folders`, and names the photos from there. Files
    /// that are missing or aren't photos will get no prediction, so they don't affect where the
    /// labels go.
    pub(super) fn of<P: AsRef<Path>>(files: &[P], folders: &[PathBuf]) -> Result<Self> {
        let photos = files.iter().map(P::as_ref).filter(|file| is_photo(file));
        let photos: Vec<PathBuf> = photos.map(absolute).collect::<Result<_>>()?;
        let folders: Vec<PathBuf> =
            folders.iter().map(|folder| absolute(folder)).collect::<Result<_>>()?;
        let Some(first) = photos.first() else {
            let cause = files.first().and_then(|file| Picture::open(file).err());
            return Err(cause.unwrap_or_else(|| invalid("there are no photos to label")));
        };
        let holds_all =
            |root: &&Path| photos.iter().chain(&folders).all(|path| path.starts_with(root));
        let root = first.ancestors().skip(1).find(holds_all).map(Path::to_owned);
        let root = root.ok_or_else(|| {
            invalid("the photos are on several drives; label each drive's by themselves")
        })?;
        let shown_root = match root.strip_prefix(path::absolute(".").unwrap_or_default()) {
            Ok(inside) if inside.as_os_str().is_empty() => Path::new("."),
            Ok(inside) => inside,
            Err(_) => &root,
        };
        let names =
            photos.into_iter().filter_map(|photo| Some(photo.strip_prefix(&root).ok()?.into()));
        Ok(Self { names: names.collect(), shown_root: shown_root.to_owned(), root })
    }

    /// Where the labels go by default.
    pub(super) fn folder_for_labels(&self) -> Result<&Path> {
        ensure!(
            self.root.parent().is_some() || self.iter().all(|name| name.iter().count() == 1),
            Invalid,
            "no folder but {} holds all of the photos; give --out a folder for their labels",
            self.root.display()
        );
        Ok(&self.shown_root)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Path> {
        self.names.iter().map(PathBuf::as_path)
    }

    pub(super) fn name_of(&self, photo: &Path) -> Result<PathBuf> {
        let photo = absolute(photo)?;
        let name = photo.strip_prefix(&self.root).ok().and_then(|name| self.names.get(name));
        name.cloned().ok_or_else(|| invalid("it isn't one of the photos that the labels are for"))
    }

    pub(super) fn path_of(&self, name: &Path) -> PathBuf {
        self.shown_root.join(name)
    }
}

/// Whether it is a file that has a photo's extension, or starts as a photo does.
pub(super) fn is_photo(file: &Path) -> bool {
    let start = || picture::start_of(File::open(file)?);
    let has_extension = ImageFormat::from_path(file).is_ok_and(|format| format.reading_enabled());
    file.is_file() && (has_extension || start().is_ok_and(|start| picture::is_image(&start)))
}

/// An absolute path with no `..` in it. Links after the last `..` aren't followed, because the labels
/// of a linked photo belong beside the link.
fn absolute(path: &Path) -> Result<PathBuf> {
    let resolve = || {
        let mut resolved = PathBuf::new();
        for component in path::absolute(path)?.components() {
            resolved.push(component);
            if component == Component::ParentDir {
                resolved = resolved.canonicalize()?;
            }
        }
        Ok(resolved)
    };
    resolve().map_err(|error: Error| error.in_file(path))
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
