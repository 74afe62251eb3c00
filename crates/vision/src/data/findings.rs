//! Telling what was found in a folder, and what was left out.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter, Write};
use std::path::{Path, PathBuf};

use super::parts::Part;
use super::{Dataset, Layout, Task};
use crate::printable;

/// The files that are named, of many with one harmless notice.
const SAMPLES: usize = 3;

/// Something in the data that was left out or changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    file: PathBuf,
    reason: String,
    is_fault: bool,
}

impl Notice {
    /// About something that is broken, so each such file is named.
    pub(crate) fn fault(file: &Path, reason: impl Display) -> Self {
        Self { file: file.to_owned(), reason: reason.to_string(), is_fault: true }
    }

    /// About something usual, so such files are counted.
    pub(crate) fn remark(file: &Path, reason: impl Display) -> Self {
        Self { is_fault: false, ..Self::fault(file, reason) }
    }

    /// About a file that can't be used at all.
    pub(crate) fn skipped(file: &Path, cause: impl Display) -> Self {
        Self::fault(file, format_args!("skipped: {cause}"))
    }

    /// The file that it is about.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// What was done, and why.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl Display for Notice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(format_args!("{}: {}", self.file.display(), self.reason)))
    }
}

/// How a data set's labels were come by.
#[derive(Clone, Debug)]
pub(crate) struct Findings {
    pub(super) layout: Layout,
    /// The files that the labels came from, unless each photo has its own.
    pub(super) sources: Vec<PathBuf>,
    pub(super) notices: Vec<Notice>,
}

impl Findings {
    pub(super) fn of(layout: Layout) -> Self {
        Self { layout, sources: Vec::new(), notices: Vec::new() }
    }

    /// The first fault, to explain why nothing was left.
    pub(crate) fn hint(notices: &[Notice]) -> String {
        let mut faults = notices.iter().filter(|notice| notice.is_fault);
        match (faults.next(), faults.count()) {
            (None, _) => String::new(),
            (Some(only), 0) => format!(" ({only})"),
            (Some(first), more) => format!(" ({first}; and {more} more)"),
        }
    }
}

pub(super) fn describe(data: &Dataset, f: &mut Formatter<'_>) -> fmt::Result {
    let mut text = String::new();
    account(data, &mut text)?;
    // Paths are told from the data's folder.
    let folder = printable(data.scored().source.join("").display());
    f.write_str(&text.replace(&format!(" {folder}"), " ").replace(&format!("\n{folder}"), "\n"))
}

fn account(data: &Dataset, f: &mut String) -> fmt::Result {
    let Findings { layout, sources, notices } = &data.findings;
    write!(f, "Layout: {layout}")?;
    if !sources.is_empty() {
        write!(f, ", from {}", some_of(sources.iter().map(PathBuf::as_path), sources.len()))?;
    }
    tabulate(data, f)?;
    if data.is_held_out {
        write!(f, "\nThe validation split is held out of the training images, class by class.")?;
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for notice in notices {
        groups.entry((!notice.is_fault, &notice.reason)).or_default().push(notice);
    }
    for ((is_remark, reason), group) in groups {
        let (count, files) = (group.len(), group.iter().map(|notice| notice.file()));
        match group[..] {
            [only] => write!(f, "\n{only}")?,
            _ if is_remark => {
                write!(f, "\n{count} files, each {}: {}", printable(reason), some_of(files, count))?
            }
            _ => {
                write!(f, "\n{count} files, each {}", printable(reason))?;
                files
                    .into_iter()
                    .try_for_each(|file| write!(f, "\n  {}", printable(file.display())))?;
            }
        }
    }
    Ok(())
}

fn some_of<'a>(files: impl Iterator<Item = &'a Path>, count: usize) -> String {
    let named =
        Vec::from_iter(files.take(SAMPLES).map(|file| printable(file.display()))).join(", ");
    if count > SAMPLES { format!("{named} and {} more", count - SAMPLES) } else { named }
}

/// A column for each split, and a row for each class.
fn tabulate(data: &Dataset, f: &mut String) -> fmt::Result {
    let splits = Vec::from_iter(data.splits.iter().flatten());
    let (any, counts) = (data.scored(), Vec::from_iter(splits.iter().map(|split| split.counts())));
    let names = Vec::from_iter(any.classes.iter().map(|name| format!("  {}", printable(name))));
    let width = names.iter().map(|name| name.chars().count()).fold(6, usize::max).min(40);
    let mut row = |name: &str, cell: &dyn Fn(usize) -> String| {
        write!(f, "\n{name:width$}")?;
        (0..splits.len()).try_for_each(|split| write!(f, "{:>12}", cell(split)))
    };
    row("", &|split| splits[split].part.to_string())?;
    row("images", &|split| splits[split].len().to_string())?;
    if any.task == Task::Detection {
        row("boxes", &|split| counts[split].iter().sum::<usize>().to_string())?;
    }
    for (class, name) in names.iter().enumerate() {
        row(name, &|split| counts[split][class].to_string())?;
    }
    let untrained =
        (0..names.len()).filter(|&class| splits[0].part == Part::Train && counts[0][class] == 0);
    untrained.into_iter().try_for_each(|class| {
        write!(f, "\nThe class `{}` has nothing to train on.", names[class].trim_start())
    })
}
