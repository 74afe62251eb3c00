//! A list of classes, such as `classes.txt`: a name on each line, numbered from 0.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::data::files::paths;

pub(super) type Names = BTreeMap<usize, String>;

pub(super) fn may_be(file: &Path) -> bool {
    ["names", "labels"].contains(&&*paths::extension(file))
        || [
            "classes.txt",
            "_classes.txt",
            "labels.txt",
            "names.txt",
            "class_names.txt",
            "predefined_classes.txt",
        ]
        .contains(&&*paths::name(file))
}

/// Parses a list of classes. Tools differ on whether a blank line or one with a `#` takes a number,
/// so the numbers that the labels have `used` must fit only one interpretation.
pub(super) fn parse(text: &str, used: &BTreeSet<usize>) -> Result<Names, String> {
    let is_comment = |line: &&str| line.starts_with("# ") || line.starts_with("##");
    let lines =
        Vec::from_iter(text.trim_end().lines().map(str::trim).filter(|line| !is_comment(line)));
    let filled = Vec::from_iter(lines.iter().copied().filter(|line| !line.is_empty()));
    if let Some(numbered) = numbered(&filled) {
        return Ok(numbered);
    }
    // `#` and `#1` are names, but `#classes` may be a comment.
    let is_doubtful = |line: &str| {
        line.is_empty() || line.starts_with('#') && line[1..].starts_with(char::is_alphabetic)
    };
    let in_order = |names: &mut dyn Iterator<Item = &str>| {
        Names::from_iter(names.map(str::to_owned).enumerate().filter(|(_, name)| !name.is_empty()))
    };
    let counting = in_order(&mut lines.iter().copied());
    let skipping = in_order(&mut lines.iter().copied().filter(|line| !is_doubtful(line)));
    let fits = |names: &Names| used.iter().all(|class| names.contains_key(class));
    match used.iter().find(|class| counting.get(class) != skipping.get(class)) {
        Some(class) if fits(&counting) && fits(&skipping) => Err(format!(
            "class {class} is `{}` if every line counts, and `{}` if blank lines and those with `#` don't; remove those lines, or name the classes in a data.yaml",
            counting[class], skipping[class]
        )),
        _ if fits(&skipping) => Ok(skipping),
        _ => Ok(counting),
    }
}

/// Lines such as `0 cat` or `0: cat`, if they have each number from 0 once.
fn numbered(lines: &[&str]) -> Option<Names> {
    let entry = |line: &&str| {
        let (number, name) = line.split_once([':', ' ', '\t', ','])?;
        Some((number.parse().ok()?, name.trim().to_owned()))
    };
    let names: Names = lines.iter().map(entry).collect::<Option<_>>()?;
    names.keys().copied().eq(0..lines.len()).then_some(names)
}
