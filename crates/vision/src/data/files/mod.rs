//! The files of a data set: listing them, opening them, and finding a photo by its name.

mod archive;
mod index;
mod inventory;
mod listing;
mod lookup;
pub(super) mod masks;
pub(super) mod paths;

pub(super) use archive::Storage;
pub(super) use inventory::Inventory;
pub use listing::photos_in;
pub(super) use listing::{DocumentKind, is_named_as_labels, may_be_for_people};
pub(super) use lookup::{Finder, LABEL_FOLDERS, LookupError, PhotoMatch};

/// A file's path. That of a file in a zip goes through the zip, as in `set.zip/train/1.jpg`.
pub(super) type File = std::sync::Arc<std::path::Path>;
