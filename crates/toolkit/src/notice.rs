//! Telling the user about files that were left out or changed.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};

use crate::text::{first_few, printable};

/// The most lines about broken files that a summary shows.
const MAX_NAMED: usize = 100;

/// Something in the data that was left out or changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    file: PathBuf,
    reason: String,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Fault,
    Warning,
    LeftOut,
    Remark,
}

impl Notice {
    /// Something is left out because it is broken. A summary names every such file.
    pub fn fault(file: &Path, reason: impl Display) -> Self {
        Self { file: file.to_owned(), reason: reason.to_string(), kind: Kind::Fault }
    }

    /// A whole file is left out because it can't be read.
    pub fn skipped(file: &Path, cause: impl Display) -> Self {
        Self::fault(file, format_args!("skipped: {cause}"))
    }

    /// A file is left out for an ordinary reason. A summary counts such files, and names a few.
    pub fn left_out(file: &Path, reason: impl Display) -> Self {
        Self { kind: Kind::LeftOut, ..Self::fault(file, format_args!("left out, {reason}")) }
    }

    /// Something is used although it is wrong. A summary names every such file.
    pub fn warning(file: &Path, reason: impl Display) -> Self {
        Self { kind: Kind::Warning, ..Self::fault(file, reason) }
    }

    /// A file is used, but there is something to know about it. A summary counts such files.
    pub fn remark(file: &Path, reason: impl Display) -> Self {
        Self { kind: Kind::Remark, ..Self::fault(file, reason) }
    }

    /// The file that it is about.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// What was done, and why.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether the file, or a part of it, isn't used.
    pub fn is_left_out(&self) -> bool {
        matches!(self.kind, Kind::Fault | Kind::LeftOut)
    }

    /// Formats notices as lines to print, with the faults first. Files that have the same reason
    /// are grouped, and `short` shortens their paths.
    pub fn summarize(notices: &[Self], short: impl Fn(&Path) -> &Path) -> Vec<String> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for notice in notices {
            groups.entry((notice.kind, &notice.reason)).or_default().push(notice);
        }
        let (mut faults, mut others) = (Vec::new(), Vec::new());
        for ((kind, reason), group) in groups {
            let short = |file| printable(short(file).display());
            let (files, reason) =
                (group.iter().map(|notice| short(notice.file())), printable(reason));
            let heading = format!("{} files, each {reason}", group.len());
            let is_fault = kind <= Kind::Warning;
            let lines = match (is_fault, &group[..]) {
                (_, [only]) => vec![format!("{}: {reason}", short(only.file()))],
                (true, _) => {
                    [heading].into_iter().chain(files.map(|file| format!("  {file}"))).collect()
                }
                (false, _) => vec![format!("{heading}: {}", first_few(files))],
            };
            if is_fault { &mut faults } else { &mut others }.extend(lines);
        }
        if faults.len() > MAX_NAMED {
            let more = faults.drain(MAX_NAMED..).count();
            faults.push(format!("There are {more} more such lines, and --json names every file."));
        }
        [faults, others].concat()
    }

    /// The first fault in brackets, to append to an error that says that nothing was left. It is
    /// empty if there is no fault.
    pub fn hint(notices: &[Self]) -> String {
        let mut faults = notices.iter().filter(|notice| notice.kind == Kind::Fault);
        match (faults.next(), faults.count()) {
            (None, _) => String::new(),
            (Some(only), 0) => format!(" ({only})"),
            (Some(first), more) => format!(" ({first}; and {more} more)"),
        }
    }
}

impl Display for Notice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(format_args!("{}: {}", self.file.display(), self.reason)))
    }
}
