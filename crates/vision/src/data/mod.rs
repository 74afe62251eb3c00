//! Labelled images, as people have them.
//!
//! A folder is listed (`survey`), read in every layout (`layouts`), and one reading is kept (`choose`).
//! Its photos and boxes are then checked (`check`) and divided up (`parts`).

mod check;
mod choose;
mod findings;
mod idx;
mod layouts;
mod parts;
mod split;
mod survey;
mod text;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use findings::Findings;
pub use findings::Notice;
pub use layouts::Layout;
use overdub_core::Result;
use overdub_files::Ledger;
use parts::Part;
pub use split::{Example, Split};
pub(crate) use split::{Item, Object, Truth};
use survey::Survey;
pub use survey::photos_in;

/// What a model is trained to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// To name the class of a whole image.
    Classification,
    /// To find boxes around objects, and name each.
    Detection,
}

/// Labelled images in up to three splits. Photos stay on disk. It prints as an account of what was
/// found, and of what was left out.
#[derive(Clone, Debug)]
pub struct Dataset {
    path: PathBuf,
    /// By [`Part`].
    splits: [Option<Split>; 3],
    /// Whether the validation split was taken from the training split.
    is_held_out: bool,
    findings: Findings,
    /// Every photo and every file of labels that was found, whether it is used or not.
    files: Arc<[Arc<Path>]>,
}

impl Dataset {
    /// Reads a folder in whichever [`Layout`] it has, or a file of labels with the photos around it.
    /// A photo or a box that can't be used is left out, with a [`Notice`].
    ///
    /// If there is no validation split, a tenth of each class is held out, the same at every call.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(path)
    }

    /// Ways to open a folder whose labels are ambiguous, or only to score on it.
    pub fn options() -> OpenOptions {
        OpenOptions::default()
    }

    /// The first 6,000 training and 1,000 test images of Fashion-MNIST, which are built in.
    /// They are the work of Zalando Research, under the MIT licence.
    pub fn fashion_mnist_sample() -> Result<Self> {
        let findings = Findings::of(Layout::Idx);
        Self {
            path: "the demo".into(),
            splits: idx::fashion_mnist_sample()?,
            is_held_out: false,
            findings,
            files: Arc::default(),
        }
        .with_validation()
    }

    /// The images to train on.
    pub fn train(&self) -> Option<&Split> {
        self.splits[Part::Train as usize].as_ref()
    }

    /// The images that choose among the epochs.
    pub fn validation(&self) -> Option<&Split> {
        self.splits[Part::Validation as usize].as_ref()
    }

    /// The images to test on.
    pub fn test(&self) -> Option<&Split> {
        self.splits[Part::Test as usize].as_ref()
    }

    /// What a model is scored on: the test split, or else the validation split, or else the only one.
    pub fn scored(&self) -> &Split {
        self.splits.iter().flatten().next_back().expect("data with no split is refused")
    }

    /// The form that the labels were read from.
    pub fn layout(&self) -> Layout {
        self.findings.layout
    }

    /// Everything that was left out or changed.
    pub fn notices(&self) -> &[Notice] {
        &self.findings.notices
    }

    /// The files that make it up, which no result may replace.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        // Labels may name photos outside the folder.
        let items = self.splits.iter().flatten().flat_map(|split| split.items.iter());
        self.files.iter().chain(items.filter_map(|item| item.file.as_ref())).map(|file| &**file)
    }

    /// Fails if one of a command's results would replace one of its files.
    #[doc(hidden)]
    pub fn enter_in(&self, ledger: &Ledger) -> Result<()> {
        Ok(ledger.found(&Vec::from_iter(self.files()))?)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    fn with_validation(mut self) -> Result<Self> {
        if let [Some(train), validation @ None, _] = &mut self.splits {
            (*train, *validation) = parts::hold_out(train)?;
            self.is_held_out = validation.is_some();
        }
        Ok(self)
    }
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        findings::describe(self, f)
    }
}

/// How to open a [`Dataset`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    layout: Option<Layout>,
    labels: Vec<PathBuf>,
    is_for_scoring: bool,
}

impl OpenOptions {
    /// Reads the labels in this form, and no others.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// Reads the labels in this file or folder, and none that aren't named in this way.
    pub fn labels(mut self, path: impl Into<PathBuf>) -> Self {
        self.labels.push(path.into());
        self
    }

    /// Reads only [`Dataset::scored`], and holds nothing out of it.
    pub fn for_scoring(self) -> Self {
        Self { is_for_scoring: true, ..self }
    }

    /// [`Dataset::open`], with these options.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Dataset> {
        let path = path.as_ref();
        let ((splits, findings), files) = match idx::read(path, self)? {
            Some(splits) => ((splits, Findings::of(Layout::Idx)), idx::files(path)?),
            None => {
                let survey = Survey::of(path, &self.labels)?;
                let mut reading = choose::reading(&survey, self.layout)?;
                parts::assign(&survey, &mut reading, self.is_for_scoring);
                (check::splits(&survey, reading)?, survey.into_files())
            }
        };
        let data = Dataset { path: path.to_owned(), splits, is_held_out: false, findings, files };
        if self.is_for_scoring { Ok(data) } else { data.with_validation() }
    }
}
