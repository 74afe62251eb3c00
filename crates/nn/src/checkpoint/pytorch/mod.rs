//! The files that `torch.save` writes: a pickle that describes tensors, and the storages that they view.
//!
//! Since PyTorch 1.6 those are the members `NAME/data.pkl` and `NAME/data/KEY` of a ZIP archive. The
//! legacy form is five pickles, of which the fourth is the data and the fifth lists the storages'
//! keys. Each storage follows in that order, after its number of elements.

mod contents;
mod globals;
mod pickle;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use contents::{Array, Contents, View};
use overdub_core::{Result, Tensor, ensure};
use pickle::{Id, Object, Pickle};
use zip::read::ZipFile;
use zip::{ZipArchive, ZipReadOptions};

use super::entry::{Entries, Entry, Notes, byte_count, malformed, read_bytes};
use super::npz::damaged;

/// The integers that the legacy form starts with: its magic number, and its version.
const LEGACY_START: [i128; 2] = [0x1950_A86A_20F9_469C_FC6C, 1001];
/// Compression, and views that repeat elements, may make a file's tensors this many times its size,
/// or [`ANY_FILE_MAY_HOLD`] bytes if that is more.
const MAX_EXPANSION: u64 = 100;
const ANY_FILE_MAY_HOLD: u64 = 256 << 20;

/// A file whose pickle has been read, and checked against its storages.
#[derive(Debug)]
pub(super) struct File {
    container: Container,
    views: BTreeMap<String, View>,
    arrays: Vec<Array>,
    /// The arrays that have been read, for as long as a view of them is yet to be.
    shared: BTreeMap<usize, Tensor>,
}

#[derive(Debug)]
enum Container {
    /// An archive, and its folder with a slash.
    Zip(ZipArchive<fs::File>, String),
    /// A file, and each storage's first byte and size in bytes.
    Legacy(fs::File, BTreeMap<String, [u64; 2]>),
}

/// Whether a file that starts with these bytes is a pickle.
pub(super) fn is_pickle(start: &[u8]) -> bool {
    matches!(start, [0x80, 2..=5, ..])
}

/// Returns the folder of an archive's pickle, with a slash, if PyTorch wrote the archive.
pub(super) fn folder_in(archive: &ZipArchive<fs::File>) -> Option<String> {
    let mut names = archive.file_names_raw().filter_map(|name| str::from_utf8(name).ok());
    let (folder, _) =
        names.find_map(|name| name.split_once('/').filter(|pair| pair.1 == "data.pkl"))?;
    Some(format!("{folder}/"))
}

fn read_pickle(from: &mut dyn BufRead) -> Result<(Pickle, Id)> {
    let mut pickle = Pickle::default();
    let root = pickle.read(from);
    // An unknown class may use any instruction, so its name explains an error best.
    pickle.check_globals()?;
    Ok((pickle, root?))
}

/// Opens a member, which is compared with its checksum once it is read to the end.
fn member<'a>(archive: &'a mut ZipArchive<fs::File>, name: &str) -> Result<ZipFile<'a, fs::File>> {
    let missing = || damaged(format_args!("it lacks `{}`", name.escape_debug()));
    let index = archive.index_for_name_raw(name.as_bytes()).ok_or_else(missing)?;
    // PyTorch can be told to leave the checksums out.
    let has_none = archive.by_index_raw(index).map_err(damaged)?.crc32() == 0;
    archive
        .by_index_with_options(index, ZipReadOptions::new().ignore_crc32(has_none))
        .map_err(damaged)
}

/// Reads past what is left of a member, so that its checksum is compared.
fn finish(member: impl Read) -> Result<()> {
    /// No element is longer than this, and nothing else follows what has been read.
    const MAX_REST: u64 = 16;
    let rest = io::copy(&mut member.take(MAX_REST), &mut io::sink()).map_err(damaged)?;
    if rest < MAX_REST { Ok(()) } else { Err(damaged("a member is longer than it should be")) }
}

impl File {
    pub(super) fn open_zip(
        mut archive: ZipArchive<fs::File>,
        folder: String,
        file_len: u64,
    ) -> Result<(Self, Entries, Notes)> {
        let has =
            |name: &str| archive.index_for_name_raw(format!("{folder}{name}").as_bytes()).is_some();
        ensure!(
            !has("constants.pkl"),
            Format,
            "it is a TorchScript program; in the PyTorch that wrote it, save its weights with \
             `torch.save(torch.jit.load(path).state_dict(), new_path)`, or export it to ONNX"
        );
        if has("byteorder") {
            let order = read_bytes(member(&mut archive, &format!("{folder}byteorder"))?, &[3], 1)?;
            let advice = "load it in PyTorch on a little-endian machine, and save it again";
            ensure!(order != b"big", Format, "its numbers are big-endian; {advice}");
        }
        let mut data = BufReader::new(member(&mut archive, &format!("{folder}data.pkl"))?);
        let (pickle, root) = read_pickle(&mut data)?;
        finish(data)?;
        Self::new(Container::Zip(archive, folder), Contents::of(&pickle, root)?, file_len)
    }

    pub(super) fn open_legacy(file: fs::File) -> Result<(Self, Entries, Notes)> {
        let (file_len, mut reader) = (file.metadata()?.len(), BufReader::new(file));
        for expected in LEGACY_START {
            let (pickle, root) = read_pickle(&mut reader)?;
            let is_there =
                matches!(pickle.objects()[root], Object::Int(found) if found == expected);
            ensure!(
                is_there,
                Format,
                "it is a pickle, but not from `torch.save`; save it with that"
            );
        }
        let _sizes_of_c_types = read_pickle(&mut reader)?;
        let (pickle, root) = read_pickle(&mut reader)?;
        let (keys, list) = read_pickle(&mut reader)?;

        // Where a storage ends depends on its element type, which only the data's pickle gives.
        let is_storage = |&id: &Id| matches!(pickle.objects()[id], Object::Persistent(_));
        let storages = (0..pickle.objects().len()).filter(is_storage).map(|id| pickle.storage(id));
        let sizes =
            storages.map(|storage| storage.map(|storage| (storage.key, storage.element.size)));
        let mut element_sizes = sizes.collect::<Result<BTreeMap<_, _>>>()?;
        let (mut position, mut places) = (reader.stream_position()?, BTreeMap::new());
        let mut file = reader.into_inner();
        for &key in keys.sequence(list)? {
            let key = keys.text(key)?;
            let unknown = || pickle::damaged("it lists an unknown storage");
            let element_size = element_sizes.remove(key).ok_or_else(unknown)?;
            file.seek(SeekFrom::Start(position))?;
            let count = read_bytes(&file, &[8], 1)?;
            let count = count.iter().rfold(0, |count, &byte| count << 8 | u64::from(byte));
            let (start, bytes) = (position + 8, count.saturating_mul(element_size as u64));
            position = start.saturating_add(bytes);
            ensure!(position <= file_len, Format, "it is cut short; copy it again");
            places.insert(key.to_owned(), [start, bytes]);
        }
        Self::new(Container::Legacy(file, places), Contents::of(&pickle, root)?, file_len)
    }

    /// Checks every size that the pickle gives against the file.
    fn new(
        mut container: Container,
        Contents { entries, notes, views, arrays }: Contents,
        file_len: u64,
    ) -> Result<(Self, Entries, Notes)> {
        for Array { key, bytes, .. } in &arrays {
            let (found, key) = (container.size_of(key)?, key.escape_debug());
            let advice = "copy it again";
            ensure!(
                found == *bytes as u64,
                Format,
                "its storage `{key}` has {found} bytes, not {bytes}; {advice}"
            );
        }
        let tensor_bytes = |entry: &Entry| {
            entry.dtype.as_ref().map_or(0, |dtype| byte_count(&entry.shape, dtype.size()))
        };
        let stored = arrays.iter().map(|array| array.bytes).fold(0, usize::saturating_add);
        let viewed = entries.values().map(tensor_bytes).fold(0, usize::saturating_add);
        let total = stored.max(viewed) as u64;
        ensure!(
            total <= file_len.saturating_mul(MAX_EXPANSION).max(ANY_FILE_MAY_HOLD),
            Format,
            "its tensors come to {total} bytes, above the limit of {MAX_EXPANSION} times its own size"
        );
        Ok((Self { container, views, arrays, shared: BTreeMap::new() }, entries, notes))
    }

    /// Reads a tensor. Those that share a storage in the file share it in memory too.
    pub(super) fn read(&mut self, entry: &Entry) -> Result<Tensor> {
        let view = &self.views[&entry.name];
        let array = &mut self.arrays[view.array];
        let elements = match self.shared.remove(&view.array) {
            Some(elements) => elements,
            None => self.container.read(array)?,
        };
        array.unread_views = array.unread_views.saturating_sub(1);
        if array.unread_views > 0 {
            self.shared.insert(view.array, elements.clone());
        }
        let tensor =
            elements.storage().clone().into_view(&entry.shape, &view.strides, view.offset)?;
        let tensor = if view.is_conjugated { tensor.conj()? } else { tensor };
        if view.is_negated { -tensor } else { Ok(tensor) }
    }
}

impl Container {
    /// Returns the size of a storage in bytes.
    fn size_of(&mut self, key: &str) -> Result<u64> {
        match self {
            Self::Zip(archive, folder) => {
                Ok(member(archive, &format!("{folder}data/{key}"))?.size())
            }
            Self::Legacy(_, places) => places
                .get(key)
                .map(|place| place[1])
                .ok_or_else(|| malformed("it lacks a storage; copy it again")),
        }
    }

    fn read(&mut self, &Array { ref key, dtype, bytes, .. }: &Array) -> Result<Tensor> {
        let shape = [bytes / dtype.size()];
        match self {
            Self::Zip(archive, folder) => {
                let mut member = member(archive, &format!("{folder}data/{key}"))?;
                let elements = Tensor::from_reader(&mut member, dtype, shape)?;
                finish(member).map(|()| elements)
            }
            Self::Legacy(file, places) => {
                file.seek(SeekFrom::Start(places[key][0]))?;
                Tensor::from_reader(&*file, dtype, shape)
            }
        }
    }
}
