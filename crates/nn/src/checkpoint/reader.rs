//! Reading a file of any format, and fitting its tensors to a model.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use overdub_core::adapt::is_inside;
use overdub_core::{Adapt, DType, Error, ErrorKind, Result, Tensor, ensure};
use zip::ZipArchive;

use super::entry::{Entries, Entry, Notes, malformed};
use super::shards::{INDEX_SUFFIX, Index};
use super::{npy, npz, pytorch, run, safetensors};

/// A safetensors, PyTorch, `.npy` or `.npz` file whose headers have been checked, and none of whose
/// tensors has been read. NumPy's narrow integers are read as the next wider type that tensors hold.
///
/// In a file from `torch.save`, a tensor's name is the keys and positions that lead to it, joined by
/// dots. Its numbers and texts are the [`notes`](Self::notes). Nothing in it is run, and it is refused
/// if it asks for anything besides tensors and plain data.
///
/// A sharded checkpoint is opened by its index, such as `model.safetensors.index.json`, and reads as
/// one file.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    source: Source,
    entries: Entries,
    notes: Notes,
}

#[derive(Debug)]
enum Source {
    Safetensors(safetensors::File),
    Npy(File),
    Npz(npz::Archive),
    Pytorch(pytorch::File),
    Sharded(Shards),
}

/// The files that an index lists.
#[derive(Debug, Default)]
struct Shards {
    files: Vec<(PathBuf, Source)>,
    /// For each tensor's name, the index in `files` of the shard that holds it.
    holders: BTreeMap<String, usize>,
}

impl Shards {
    fn open(index_path: &Path) -> Result<(Self, Entries)> {
        let index = Index::read(index_path)?;
        let (mut shards, mut entries) = (Self::default(), Entries::new());
        for shard in index.shards() {
            let path = index_path.with_file_name(shard);
            ensure!(path.is_file(), Io, "its shard `{shard}` is missing; put it beside the index");
            let (source, held, _) =
                Source::open_file(&path).map_err(|error| error.in_file(shard))?;
            for (name, entry) in held {
                // If two shards hold the same name, the index decides which is used. A tensor that
                // the index doesn't list is kept, so that loading can report it as unexpected.
                if index.weight_map.get(&name).is_some_and(|listed| listed != shard) {
                    continue;
                }
                let earlier = shards.holders.insert(name.clone(), shards.files.len());
                ensure!(
                    earlier.is_none(),
                    Format,
                    "two shards hold `{name}`, and it lists neither"
                );
                entries.insert(name, entry);
            }
            shards.files.push((path, source));
        }
        for (name, shard) in &index.weight_map {
            ensure!(
                entries.contains_key(name),
                Format,
                "it lists `{name}` in `{shard}`, which lacks it"
            );
        }
        Ok((shards, entries))
    }

    fn read(&mut self, entry: &Entry) -> Result<Tensor> {
        let (path, source) = &mut self.files[self.holders[&entry.name]];
        source.read(entry).map_err(|error| error.in_file(path.file_name().unwrap_or_default()))
    }
}

impl Source {
    fn open(path: &Path) -> Result<(Self, Entries, Notes)> {
        if !path.to_string_lossy().ends_with(INDEX_SUFFIX) {
            return Self::open_file(path);
        }
        let (shards, entries) = Shards::open(path)?;
        Ok((Self::Sharded(shards), entries, Notes::new()))
    }

    /// Opens a file that holds its tensors itself, in the format that its first bytes show.
    fn open_file(path: &Path) -> Result<(Self, Entries, Notes)> {
        let (mut file, mut start) = (File::open(path)?, Vec::new());
        (&file).take(9).read_to_end(&mut start)?;
        file.rewind()?;
        // A safetensors file starts with its header's length, which may look like any signature.
        let (len, has_json) = (file.metadata()?.len(), start.get(8) == Some(&b'{'));
        let from_pytorch = |(file, entries, notes)| (Self::Pytorch(file), entries, notes);
        if start.starts_with(npy::MAGIC) {
            let entry = npy::Header::read(&mut &file, len)?.entry("");
            Ok((Self::Npy(file), Entries::from([(String::new(), entry)]), Notes::new()))
        } else if start.starts_with(b"PK") && !has_json {
            let zip = ZipArchive::new(file).map_err(npz::damaged)?;
            match pytorch::folder_in(&zip) {
                Some(folder) => pytorch::File::open_zip(zip, folder, len).map(from_pytorch),
                None => npz::Archive::open(zip)
                    .map(|(archive, entries)| (Self::Npz(archive), entries, Notes::new())),
            }
        } else if pytorch::is_pickle(&start) && !has_json {
            pytorch::File::open_legacy(file).map(from_pytorch)
        } else if start.starts_with(b"././@Pax") {
            Err(malformed(
                "it is a tar archive; if an early PyTorch wrote it, load it there and save it again",
            ))
        } else {
            safetensors::File::open(file)
                .map(|(file, entries, notes)| (Self::Safetensors(file), entries, notes))
        }
    }

    fn read(&mut self, entry: &Entry) -> Result<Tensor> {
        let unsupported =
            |_| malformed(format!("`{}` is {entry}, a type that tensors can't hold", entry.name));
        match (self, entry.dtype.clone().map_err(unsupported)?) {
            (Self::Safetensors(file), dtype) => file.read(entry, dtype),
            (Self::Npz(archive), _) => archive.read(entry),
            (Self::Pytorch(file), _) => file.read(entry),
            (Self::Sharded(shards), _) => shards.read(entry),
            (Self::Npy(file), _) => {
                file.rewind()?;
                npy::Header::read(&mut &*file, file.metadata()?.len())?.tensor(file)
            }
        }
    }
}

impl Reader {
    /// Opens a file written by this library or any other. A truncated file is rejected here.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let (source, entries, notes) = Source::open(&path).map_err(|error| error.in_file(&path))?;
        Ok(Self { path, source, entries, notes })
    }

    /// Returns the paths that the reader uses: the file that was opened, and then any shards.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<&Path> {
        let mut files = vec![self.path.as_path()];
        if let Source::Sharded(shards) = &self.source {
            files.extend(shards.files.iter().map(|(path, _)| path.as_path()));
        }
        files
    }

    /// The text that was saved with the tensors.
    pub fn notes(&self) -> &BTreeMap<String, String> {
        &self.notes
    }

    /// The shape of one tensor, if the file has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.shape[..])
    }

    /// Gives each tensor the name that `rename` returns, or leaves it out for `None`.
    pub fn renamed(self, mut rename: impl FnMut(&str) -> Option<String>) -> Result<Self> {
        let mut entries = Entries::new();
        for (name, entry) in
            self.entries.into_iter().filter_map(|(name, entry)| Some((rename(&name)?, entry)))
        {
            if entries.insert(name.clone(), entry).is_some() {
                return Err(malformed(format!("two tensors were both renamed `{name}`"))
                    .in_file(&self.path));
            }
        }
        Ok(Self { entries, ..self })
    }

    /// Keeps only the tensors inside `path`, and takes that off their names. It picks the weights out of
    /// a checkpoint such as `{"model": …, "optimizer": …}`, or drops the `module.` that PyTorch's
    /// `DistributedDataParallel` adds. It is an error if no tensor is there.
    ///
    /// ```no_run
    /// use overdub::checkpoint::Reader;
    ///
    /// let file = Reader::open("checkpoint.pth")?;
    /// println!("from epoch {}", file.notes()["epoch"]);
    /// let layer = file.part("model")?.load(&overdub::nn::Linear::new(4, 2)?)?;
    /// # Ok::<(), overdub::Error>(())
    /// ```
    pub fn part(self, path: &str) -> Result<Self> {
        let inside = |name: &str| match name.strip_prefix(path)? {
            "" => Some(String::new()),
            rest => rest.strip_prefix('.').map(str::to_owned),
        };
        if !self.entries.keys().any(|name| inside(name).is_some()) {
            let parts = self.entries.keys().filter_map(|name| name.split('.').next());
            let parts = BTreeSet::from_iter(parts).into_iter().map(|part| format!("`{part}`"));
            let parts = Vec::from_iter(summary(parts.collect())).join(", ");
            let message = format!("it has no tensor at `{path}`, but has these parts: {parts}");
            return Err(Error::new(ErrorKind::Invalid, message).in_file(&self.path));
        }
        self.renamed(inside)
    }

    /// Every tensor, on the CPU.
    pub fn tensors(mut self) -> Result<BTreeMap<String, Tensor>> {
        let read =
            self.entries.into_iter().map(|(name, entry)| Ok((name, self.source.read(&entry)?)));
        read.collect::<Result<_>>().map_err(|error| error.in_file(&self.path))
    }

    /// The file's only tensor, on the CPU.
    pub fn tensor(self) -> Result<Tensor> {
        let (path, count) = (self.path.clone(), self.entries.len());
        let only = if count == 1 { self.tensors()?.into_values().next() } else { None };
        only.ok_or_else(|| malformed(format!("it holds {count} tensors, not 1")).in_file(path))
    }

    /// A copy of `like` with each tensor replaced by the file's, on the same device as before.
    ///
    /// The names, shapes and element types must all agree, though floats may be widened. That is
    /// checked before anything is read, and the error lists what is missing, misshapen or unexpected.
    /// PyTorch's `num_batches_tracked` and a [`Run`](super::Run)'s state are never unexpected, nor is a
    /// further name that PyTorch has given to a tied weight.
    ///
    /// Each tensor is read straight into its own memory, so the file may change or go afterwards. If `like` is
    /// made of [`Tensor::zeros`], which take no memory, the weights are only ever held once.
    pub fn load<M: Adapt>(self, like: &M) -> Result<M> {
        self.load_except(like, [""; 0])
    }

    /// Like [`load`](Self::load), but leaves the parts at these field paths unchanged, such as a
    /// new head for fine-tuning. The file's tensors at those paths are ignored. It is an error if
    /// neither the file nor the model has one of the paths.
    pub fn load_except<M: Adapt>(
        self,
        like: &M,
        paths: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<M> {
        let (mut wanted, paths) = (like.tensors()?, Vec::from_iter(paths));
        for path in paths.iter().map(AsRef::as_ref) {
            if !wanted.keys().chain(self.entries.keys()).any(|name| is_inside(name, path)) {
                let message = format!("neither it nor the model has a tensor at `{path}`");
                return Err(Error::new(ErrorKind::Invalid, message).in_file(&self.path));
            }
        }
        let is_loaded = |name: &str| !paths.iter().any(|path| is_inside(name, path.as_ref()));
        wanted.retain(|name, _| is_loaded(name));
        self.renamed(|name| is_loaded(name).then(|| name.to_owned()))?.load_some(like, &wanted)
    }

    /// [`load`](Self::load), from a file that holds only the model's [`parameters`](Adapt::parameters), such as its adapters.
    pub fn load_parameters<M: Adapt>(self, like: &M) -> Result<M> {
        self.load_some(like, &like.parameters()?)
    }

    /// Returns a copy of `like` with the tensors in `wanted` replaced. The file must hold no
    /// others.
    fn load_some<M: Adapt>(mut self, like: &M, wanted: &BTreeMap<String, Tensor>) -> Result<M> {
        let mut load = || {
            self.check(wanted)?;
            let loaded = like.adapt(|leaf| match (leaf.tensor(), self.entries.get(leaf.path())) {
                (old, Some(entry)) => self.source.read(entry)?.cast(old.dtype())?.to(old.device()),
                (old, None) => Ok(old.clone()),
            });
            // Tensors that were cast or moved leave their original buffers cached, in sizes that
            // the model won't request.
            overdub_core::release_cached_memory();
            loaded
        };
        load().map_err(|error| error.in_file(&self.path))
    }

    fn check(&self, wanted: &BTreeMap<String, Tensor>) -> Result<()> {
        if let Some(part) = self.part_holding(wanted) {
            let advice = format!("pick them with `Reader::part(\"{part}\")`");
            return Err(malformed(format!("the model's tensors are inside `{part}`; {advice}")));
        }
        let faults: Vec<_> = self.faults(wanted).into_iter().flat_map(summary).collect();
        ensure!(faults.is_empty(), Format, "it doesn't fit the model: {}", faults.join("; "));
        Ok(())
    }

    /// Returns a part of the file that has all of `wanted`, if the file itself has none of them.
    fn part_holding(&self, wanted: &BTreeMap<String, Tensor>) -> Option<&str> {
        let is_absent = !wanted.keys().any(|name| self.entries.contains_key(name));
        let first = wanted.keys().next().filter(|_| is_absent)?;
        let mut parts =
            self.entries.keys().filter_map(|name| name.strip_suffix(first)?.strip_suffix('.'));
        parts.find(|part| {
            wanted.keys().all(|name| self.entries.contains_key(&format!("{part}.{name}")))
        })
    }

    /// Returns three lists of messages: for missing, for mismatched and for unexpected tensors.
    fn faults(&self, wanted: &BTreeMap<String, Tensor>) -> [Vec<String>; 3] {
        let missing = wanted.keys().filter(|name| !self.entries.contains_key(*name));
        let misshapen = wanted.iter().filter_map(|(name, x)| {
            let found = self.entries.get(name).filter(|entry| !fits(entry, x))?;
            Some(format!("`{name}` is {found}, not {}{:?}", x.dtype(), x.shape()))
        });
        let loaded = wanted.keys().filter_map(|name| self.entries.get(name));
        let loaded = BTreeSet::from_iter(loaded.map(|entry| &entry.first_name));
        let is_known = |name: &str| {
            loaded.contains(&self.entries[name].first_name)
                || name.ends_with("num_batches_tracked")
                || name.starts_with(run::PREFIX)
        };
        let unexpected = self.entries.keys().filter(|name| !is_known(name));
        [
            missing.map(|name| format!("`{name}` is missing")).collect(),
            misshapen.collect(),
            unexpected.map(|name| format!("`{name}` is unexpected")).collect(),
        ]
    }
}

/// Returns the first few of some messages, and says how many more there are.
fn summary(mut messages: Vec<String>) -> impl Iterator<Item = String> {
    const SHOWN: usize = 8;
    let more = messages.drain(SHOWN.min(messages.len())..).count();
    messages.into_iter().chain((more > 0).then(|| format!("and {more} more like that")))
}

fn fits(entry: &Entry, wanted: &Tensor) -> bool {
    let to = wanted.dtype();
    let converts = |&from: &DType| {
        let are_alike =
            (from.is_float() && to.is_float()) || (from.is_complex() && to.is_complex());
        from == to || (are_alike && from.size() < to.size())
    };
    entry.shape == wanted.shape() && entry.dtype.as_ref().is_ok_and(converts)
}
