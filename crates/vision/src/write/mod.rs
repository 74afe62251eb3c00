//! Saving predictions as labels, which people can correct in a labelling tool and train on.
//!
//! The photos get their names (`names`), and everything that could go wrong is checked before the first
//! prediction is made (`format`, `clashes`). Each prediction then becomes a `record`, which one of the
//! formats writes.

mod clashes;
mod coco;
mod createml;
mod format;
mod names;
mod record;
mod spool;
mod table;
mod voc;
mod yolo;

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use format::LabelFormat;
use format::{ClassList, Files, Listing};
use names::Names;
use overdub_core::{Error, ErrorKind, Result};
use overdub_files::{Ledger, OutputFolder};
use record::Record;

use crate::{Prediction, Task};

/// How to make a [`LabelWriter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WriteOptions {
    format: LabelFormat,
    out: Option<PathBuf>,
    found_in: Vec<PathBuf>,
}

impl WriteOptions {
    /// Writes in this folder, which gets the photos' subfolders, and not among the photos.
    pub fn out(self, folder: impl Into<PathBuf>) -> Self {
        Self { out: Some(folder.into()), ..self }
    }

    /// Names a folder that photos were found in. Labels name each photo by its path from the innermost
    /// folder that holds these folders and all of the photos.
    pub fn found_in(mut self, folder: impl Into<PathBuf>) -> Self {
        self.found_in.push(folder.into());
        self
    }

    /// A writer for the labels that a model of this task and these classes will give these photos.
    ///
    /// It fails if a file of labels would be replaced, or if the format can't hold the task, can't hold
    /// a name, or can't tell two photos apart.
    pub fn create<P: AsRef<Path>>(
        &self,
        task: Task,
        classes: &[String],
        photos: &[P],
    ) -> Result<LabelWriter> {
        self.create_in(&mut Ledger::default(), task, classes, photos)
    }

    /// [`create`](Self::create), as one of a command's results.
    #[doc(hidden)]
    pub fn create_in<P: AsRef<Path>>(
        &self,
        ledger: &mut Ledger,
        task: Task,
        classes: &[String],
        photos: &[P],
    ) -> Result<LabelWriter> {
        let format = self.format;
        format.check_task(task)?;
        let names = Names::of(photos, &self.found_in)?;
        format.check_photo_names(&names)?;
        let path = match &self.out {
            Some(out) => out.clone(),
            None => names.folder_for_labels()?.to_owned(),
        };
        let mut class_lists = format.class_lists(classes, &names)?;
        clashes::check(&path, format.files(), &names, &class_lists)?;
        // The lists that are there have just been found to be the same as ours.
        class_lists.retain(|list| !path.join(&list.name).exists());

        let folder = Arc::new(ledger.claim_folder(&path)?);
        let listing = match format.files() {
            Files::PerPhoto { .. } => None,
            Files::One { name, start } => {
                // This fails now, and not after the work, if another result goes to the same file.
                folder.file(Path::new(name))?;
                let listing = start(&path, task, classes, &names);
                Some(listing.map_err(|error| error.in_file(path.join(name)))?)
            }
        };
        Ok(LabelWriter {
            format,
            task,
            classes: classes.to_vec(),
            names,
            added: HashSet::new(),
            class_lists,
            listing,
            path,
            folder,
        })
    }
}

/// Saves predictions as labels. It holds no labels in memory, and never replaces a file.
///
/// ```no_run
/// use overdub::vision::{LabelFormat, LabelWriter, Model, photos_in};
///
/// let model = Model::open("model.safetensors")?;
/// let (photos, _) = photos_in("new")?;
/// let options = LabelWriter::options(LabelFormat::Coco).found_in("new");
/// let mut writer = options.create(model.task(), model.classes(), &photos)?;
/// for (photo, outcome) in photos.iter().zip(model.predict_files_with_sizes(&photos)) {
///     let (prediction, size) = outcome?;
///     writer.add(photo, size, &prediction)?;
/// }
/// println!("{}", writer.finish()?);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Debug)]
pub struct LabelWriter {
    format: LabelFormat,
    task: Task,
    classes: Vec<String>,
    names: Names,
    /// The names of the photos whose labels have been taken.
    added: HashSet<PathBuf>,
    /// The lists of classes that have yet to be written.
    class_lists: Vec<ClassList>,
    /// The file that is being built, for a format of one file. It is dropped if a write fails,
    /// because that leaves half a record in it.
    listing: Option<Box<dyn Listing>>,
    /// The path of `folder`.
    path: PathBuf,
    folder: Arc<OutputFolder>,
}

impl LabelWriter {
    /// Options that write this format among the photos, where labelling tools look for it.
    pub fn options(format: LabelFormat) -> WriteOptions {
        WriteOptions { format, out: None, found_in: Vec::new() }
    }

    /// Takes the prediction for one of the photos, whose upright width and height are `size`. Boxes are
    /// clipped to the photo. A photo that is added again keeps its first labels, and one that is never
    /// added gets none.
    pub fn add(
        &mut self,
        photo: impl AsRef<Path>,
        size: [u32; 2],
        prediction: &Prediction<'_>,
    ) -> Result<()> {
        let in_photo = |error: Error| error.in_file(&photo);
        let name = self.names.name_of(photo.as_ref()).map_err(in_photo)?;
        if self.added.contains(&name) {
            return Ok(());
        }
        let record =
            Record::new(&name, size, prediction, self.task, &self.classes).map_err(in_photo)?;
        // The lists of classes come first, so that a run which is stopped leaves no class numbers
        // without their names.
        while let Some(list) = self.class_lists.last() {
            self.write_new(&list.name, list.text.as_bytes())?;
            self.class_lists.pop();
        }
        match self.format.files() {
            Files::PerPhoto { extension, text } => {
                self.write_new(&name.with_extension(extension), text(&record).as_bytes())?;
            }
            Files::One { name, .. } => {
                let mut listing = self.take_listing(name)?;
                listing.add(&record).map_err(|error| error.in_file(self.path.join(name)))?;
                self.listing = Some(listing);
            }
        }
        self.added.insert(name);
        Ok(())
    }

    /// Completes the labels. A format of one file is written only now, and only if a photo was added.
    pub fn finish(mut self) -> Result<Written> {
        if let Files::One { name, .. } = self.format.files() {
            let listing = self.take_listing(name)?;
            if !self.added.is_empty() {
                let contents = listing.finish();
                let contents = contents.map_err(|error| error.in_file(self.path.join(name)))?;
                self.write_new(Path::new(name), contents)?;
            }
        }
        Ok(Written { format: self.format, folder: self.path, photos: self.added.len() })
    }

    /// Returns the writer's claim if `path` is the folder that it writes in, so that other results
    /// can go there too.
    #[doc(hidden)]
    pub fn claim_on(&self, path: &Path) -> Option<Arc<OutputFolder>> {
        let is_same = path.canonicalize().ok()? == self.path.canonicalize().ok()?;
        is_same.then(|| Arc::clone(&self.folder))
    }

    fn take_listing(&mut self, name: &str) -> Result<Box<dyn Listing>> {
        let cause = "it can't be written, because an earlier part of it failed";
        let failure = || Error::new(ErrorKind::Io, cause).in_file(self.path.join(name));
        self.listing.take().ok_or_else(failure)
    }

    fn write_new(&self, name: &Path, contents: impl Read) -> Result<()> {
        // Someone may have labelled the photo since the run began.
        clashes::check_free(&self.path.join(name))?;
        Ok(self.folder.file(name)?.write(contents)?)
    }
}

/// What a [`LabelWriter`] wrote. It prints as one line.
#[derive(Clone, Debug)]
pub struct Written {
    format: LabelFormat,
    folder: PathBuf,
    photos: usize,
}

impl Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { format, folder, photos } = self;
        match photos {
            0 => return f.write_str("Wrote no labels"),
            1 => write!(f, "Wrote the labels of 1 photo as {format}")?,
            _ => write!(f, "Wrote the labels of {photos} photos as {format}")?,
        }
        match format.files() {
            Files::One { name, .. } => write!(f, ", to {}", folder.join(name).display()),
            Files::PerPhoto { extension, .. } => {
                write!(f, ", to .{extension} files and a list of classes in {}", folder.display())
            }
        }
    }
}
