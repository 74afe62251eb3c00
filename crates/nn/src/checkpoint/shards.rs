//! The index of a sharded checkpoint: JSON whose `weight_map` names the file that holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use overdub_core::{Result, ensure};
use serde::Deserialize;

use super::entry::malformed;

/// An index's name is that of the single file that it replaces, followed by this suffix.
pub(crate) const INDEX_SUFFIX: &str = ".index.json";
/// The same limit as safetensors sets on a header, which also lists every tensor.
const MAX_INDEX_BYTES: u64 = 100_000_000;

/// An index whose shards all lie in its own folder, or below it.
#[derive(Deserialize)]
pub(crate) struct Index {
    /// Maps each tensor's name to the file name of its shard.
    pub(super) weight_map: BTreeMap<String, String>,
}

impl Index {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        ensure!(
            file.metadata()?.len() <= MAX_INDEX_BYTES,
            Format,
            "an index may have 100 MB at most"
        );
        let index: Self = serde_json::from_reader(BufReader::new(file))
            .map_err(|error| malformed(format!("it isn't an index of shards ({error})")))?;
        ensure!(!index.weight_map.is_empty(), Format, "it lists no tensors");
        for shard in index.shards() {
            // A backslash or a colon could lead elsewhere on Windows.
            let is_inside = !shard.contains(['\\', ':'])
                && shard.split('/').all(|part| !matches!(part, "" | "." | ".."));
            let shard = shard.escape_debug();
            ensure!(is_inside, Format, "its shard `{shard}` isn't a file in the index's folder");
        }
        Ok(index)
    }

    /// The shards' names, relative to the index's folder.
    pub(crate) fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}
