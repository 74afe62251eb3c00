//! The parts of a path, in a form that is the same on every system.

use std::path::Path;

pub(in crate::data) use overdub_toolkit::text::{folded, words};

/// The extensions of photos, with the spellings of one format together. Such a file is a photo whatever
/// it holds, so that a broken one is reported as that.
const PHOTOS: [&[&str]; 7] = [
    &["jpg", "jpeg", "jpe", "jfif"],
    &["png"],
    &["webp"],
    &["bmp"],
    &["tif", "tiff"],
    &["gif"],
    &["heic", "heif"],
];

/// The last part of a path, [`folded`].
pub(in crate::data) fn name(path: &Path) -> String {
    folded(&path.file_name().unwrap_or_default().to_string_lossy())
}

/// A path's extension, in lower case.
pub(in crate::data) fn extension(path: &Path) -> String {
    folded(&path.extension().unwrap_or_default().to_string_lossy())
}

/// A photo's name without its extension, and the usual spelling of that extension.
pub(in crate::data) fn split_photo_name(name: &str) -> Option<(&str, &'static str)> {
    let (stem, extension) = name.rsplit_once('.')?;
    let has_it = |spellings: &&[&str]| spellings.iter().any(|s| s.eq_ignore_ascii_case(extension));
    Some((stem, PHOTOS.into_iter().find(has_it)?[0]))
}

pub(in crate::data) fn is_photo_name(name: &str) -> bool {
    split_photo_name(name).is_some()
}

/// The parts of a path that is written with either kind of slash, with `.` and `..` followed.
pub(in crate::data) fn components(path: &str) -> Vec<&str> {
    let mut components = Vec::new();
    for component in path.split(['/', '\\']) {
        match component {
            "" | "." => {}
            ".." => _ = components.pop(),
            _ => components.push(component),
        }
    }
    components
}

/// A form that all spellings of a path share. It is absolute and [`folded`], with a `/` before each
/// part.
pub(in crate::data) fn key(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    joined_key("", &folded(&absolute.to_string_lossy()))
}

/// The [`key`] of a folded path that starts in the folder with this key, unless it is absolute.
pub(in crate::data) fn joined_key(folder: &str, path: &str) -> String {
    let is_absolute = path.starts_with(['/', '\\']) || path.get(1..2) == Some(":");
    let whole = if is_absolute { path.to_owned() } else { format!("{folder}/{path}") };
    components(&whole).into_iter().flat_map(|component| ["/", component]).collect()
}

/// Whether the path with one [`key`] lies in the folder with another, at any depth.
pub(in crate::data) fn is_inside(key: &str, folder: &str) -> bool {
    key.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
}
