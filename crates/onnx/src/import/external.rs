//! External data: tensors that are stored in other files beside a model.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use overdub_core::{Error, Result, Tensor, ensure};
use overdub_files::Seal;

use crate::{checksum, malformed, proto, tensor};

/// How many times over a file's bytes may be read. This allows tensors to share data, and still
/// bounds the memory.
const MAX_READINGS: u64 = 4;

/// Reads the tensors of one model.
pub(crate) struct Store {
    /// The model's folder, and the folder of the file that the model links to, as in a download
    /// cache.
    folders: [PathBuf; 2],
    /// The bytes that have been taken from each file.
    taken: HashMap<PathBuf, u64>,
}

impl Store {
    pub(super) fn beside(model: &Path) -> Result<Self> {
        let folder = |file: PathBuf| file.parent().unwrap_or(&file).canonicalize();
        let folders = [
            folder(std::path::absolute(model)?)?,
            folder(model.canonicalize().unwrap_or(std::path::absolute(model)?))?,
        ];
        Ok(Self { folders, taken: HashMap::new() })
    }

    /// Returns the external files that have been read.
    pub(super) fn into_files(self) -> impl Iterator<Item = PathBuf> {
        self.taken.into_keys()
    }

    pub(crate) fn read(&mut self, stored: &proto::Tensor) -> Result<Tensor> {
        if stored.location == 0 {
            return tensor::decode(stored);
        }
        let entry = |key: &str| {
            stored.external.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
        };
        let name =
            entry("location").ok_or_else(|| malformed("its external data has no location"))?;
        let number = |key: &str| {
            let parse = |text: &String| {
                text.parse::<u64>().map_err(|_| malformed(format!("its {key} is `{text}`")))
            };
            entry(key).map(parse).transpose()
        };
        let (dtype, shape, needed) = tensor::describe(stored)?;
        let (needed, offset) = (needed as u64, number("offset")?.unwrap_or(0));
        let length = number("length")?.unwrap_or(needed);
        ensure!(length == needed, Format, "it has {length} bytes, but its shape needs {needed}");
        self.open(name, offset, length)
            .and_then(|file| Tensor::from_reader(file, dtype, shape))
            .map_err(|error| error.in_part(format_args!("its data in `{name}`")))
    }

    /// Whether a file, with its links resolved, is in the model's folder or is a blob of the download
    /// cache that the model is in.
    fn may_read(&self, path: &Path) -> bool {
        let [folder, linked_folder] = &self.folders;
        if path.starts_with(folder) || path.parent() == Some(linked_folder) {
            return true;
        }
        // Hugging Face's cache has a model's files below `models--OWNER--NAME`. They link to
        // `blobs/HASH` in that folder, and some of those link on to `blobs/XX/HASH` beside it.
        let Some(blobs) = path.ancestors().skip(1).take(2).find(|up| up.ends_with("blobs")) else {
            return false;
        };
        let is_cached_model = |up: &&Path| {
            up.file_name().is_some_and(|name| name.to_string_lossy().starts_with("models--"))
        };
        let holds_blobs = |model: &Path| [Some(model), model.parent()].contains(&blobs.parent());
        linked_folder.parent() == Some(blobs)
            || folder.ancestors().find(is_cached_model).is_some_and(holds_blobs)
    }

    /// Opens the file `name` at `offset`, and checks that `length` bytes follow.
    fn open(&mut self, name: &str, offset: u64, length: u64) -> Result<File> {
        const OUTSIDE: &str = "that is outside the model's folder, and so isn't read";
        let stays = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(stays, Format, "{OUTSIDE}");
        let missing = |error| {
            Error::new(overdub_core::ErrorKind::Io, format!("{error}; put it beside the model"))
        };
        let path = self.folders[0].join(name).canonicalize().map_err(missing)?;
        ensure!(self.may_read(&path), Format, "{OUTSIDE}");
        ensure!(path.is_file(), Format, "that isn't a plain file");

        let mut file = File::open(&path)?;
        if !self.taken.contains_key(&path) {
            checksum::verify(Seal::RAW, &file)?;
        }
        let (size, taken) = (file.metadata()?.len(), self.taken.entry(path).or_default());
        let fits = offset.checked_add(length).is_some_and(|end| end <= size);
        ensure!(
            fits,
            Format,
            "{length} bytes from {offset} on are needed, but it has {size}; copy it again"
        );
        *taken += length;
        ensure!(*taken / MAX_READINGS <= size, Format, "too many tensors share its bytes");
        file.seek(SeekFrom::Start(offset))?;
        Ok(file)
    }
}
