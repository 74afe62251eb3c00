//! The folder where `--draw` saves its pictures. A drawing replaces only a drawing.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use overdub::vision::{LabelWriter, Picture};
use overdub::{Error, ErrorKind, Result};
use overdub_files::{Ledger, OutputFolder};

pub(crate) struct DrawingFolder {
    folder: Arc<OutputFolder>,
    /// For each photo, its drawing's path inside the folder.
    drawings: Vec<PathBuf>,
}

impl DrawingFolder {
    /// Claims a folder for the drawings of these photos. `names` has the path that each should have
    /// inside it. The run's labels may go to the same folder.
    pub(crate) fn claim(
        folder: &Path,
        photos: &[PathBuf],
        names: &[PathBuf],
        labels: Option<&LabelWriter>,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        let refuse = |file: &Path, cause| Err(Error::new(ErrorKind::Io, cause).in_file(file));
        if let Ok(real) = folder.canonicalize() {
            let is_inside =
                |photo: &&PathBuf| photo.canonicalize().is_ok_and(|photo| photo.starts_with(&real));
            if let Some(photo) = photos.iter().find(is_inside) {
                let photo = photo.display();
                return refuse(
                    folder,
                    format!("it holds the photos themselves, such as {photo}; give a new folder"),
                );
            }
        }
        let drawings = drawing_names(names);
        let mut paths = drawings.iter().map(|name| folder.join(name));
        if let Some(path) = paths.find(|path| path.exists() && !Picture::is_drawing(path)) {
            let cause =
                "a drawing would replace it, and it isn't one itself; give --draw a new folder";
            return refuse(&path, cause.to_owned());
        }
        let folder = match labels.and_then(|labels| labels.claim_on(folder)) {
            Some(shared) => shared,
            None => Arc::new(ledger.claim_folder(folder)?),
        };
        Ok(Self { folder, drawings })
    }

    /// Saves the drawing of the photo at this position in the list.
    pub(crate) fn save(&self, index: usize, drawing: &Picture) -> Result<()> {
        drawing.save_drawing(&self.folder.file(&self.drawings[index])?)
    }
}

/// Names each photo's drawing. A PNG stays one, and anything else becomes a JPEG. A name that is
/// taken gets a number.
fn drawing_names(photos: &[PathBuf]) -> Vec<PathBuf> {
    // How often each name has been asked for, in lower case since some file systems don't tell that apart.
    let mut uses = HashMap::<String, usize>::new();
    let name_for = |photo: &PathBuf| {
        let is_kept =
            |extension: &&str| ["png", "jpg", "jpeg"].contains(&&*extension.to_lowercase());
        let extension = photo.extension().and_then(|extension| extension.to_str());
        let extension = extension.filter(is_kept).unwrap_or("jpg");
        let mut stem = photo.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        loop {
            let name = photo.with_file_name(format!("{stem}.{extension}"));
            let count = uses.entry(name.to_string_lossy().to_lowercase()).or_default();
            *count += 1;
            if *count == 1 {
                return name;
            }
            stem = format!("{stem}-{count}");
        }
    };
    photos.iter().map(name_for).collect()
}
