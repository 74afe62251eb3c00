//! Pretrained weights by name, from huggingface.co or from a local folder.
//!
//! ```no_run
//! use overdub::checkpoint::Reader;
//!
//! let weights = Reader::open(overdub::hub::file("timm/resnet18.a1_in1k", "model.safetensors")?)?;
//! assert_eq!(weights.shape("fc.weight"), Some(&[1000, 512][..]));
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! # The cache
//!
//! Files go to the cache that Hugging Face's own clients use, so each is downloaded once for all of
//! them. The first download pins a model to a commit, so that its files match each other. To move on
//! to a newer commit, delete the model's `refs/main` in the cache.
//!
//! A download enters the cache only if it has the size and the checksum that the hub declares. A
//! mirror that declares no checksum is held to the size, and may not answer with a web page.
//!
//! A cached file is hashed at each use, without the network, and is downloaded again if it is
//! damaged. A file that was cached without its checksum is compared with the hub's as soon as the hub
//! can be reached. Until then it is used, unless it is a web page.
//!
//! # The network
//!
//! A download that stalls or breaks resumes where it stopped, even in a later run. A busy server is
//! asked again after the wait that it names. Six failures in a row are an error.
//!
//! The token goes only to the endpoint's own scheme, host and port. Servers are trusted as the system
//! trusts them.
//!
//! # Settings
//!
//! | Variable | Effect |
//! |---|---|
//! | `HF_HUB_CACHE` | The cache's folder. The default is `hub` in `HF_HOME`. |
//! | `HF_HOME` | The default is `huggingface` in `XDG_CACHE_HOME`, or else in `~/.cache`. |
//! | `HF_HUB_OFFLINE` | If it is 1, only the cache is used. |
//! | `HF_ENDPOINT` | A mirror's address. `USER:PASSWORD@` before its host takes the token's place. |
//! | `HF_TOKEN` | An access token. The default is the contents of `HF_TOKEN_PATH`. |
//! | `HF_TOKEN_PATH` | The default is `token` in `HF_HOME`. |
//! | `HF_HUB_DISABLE_IMPLICIT_TOKEN` | If it is 1, no token is sent. |
//! | `HF_HUB_ETAG_TIMEOUT` | Seconds to wait for a file's metadata, and as many more at each retry. The default is 10. |
//! | `HF_HUB_DOWNLOAD_TIMEOUT` | Seconds that a download may stall before it is resumed. The default is 10. |
//! | `HF_HUB_DISABLE_SYMLINKS` | If it is 1, the cache holds plain files, as it does where links can't be made. |
//! | `HF_HUB_DISABLE_PROGRESS_BARS` | If it is 1, a terminal shows no progress. |
//! | `HTTPS_PROXY`, `HTTP_PROXY` | An HTTP or SOCKS proxy for addresses of that scheme. The default is `ALL_PROXY`. |
//! | `NO_PROXY` | The domains, addresses and networks to reach directly, with commas between them. |
//! | `SSL_CERT_FILE` | The certificates to trust. |
//!
//! As in Python, a proxy variable in lower case wins over one in upper case, and the older names
//! `HUGGINGFACE_HUB_CACHE`, `HUGGING_FACE_HUB_TOKEN` and `TRANSFORMERS_OFFLINE` are read too.

mod address;
mod cache;
mod client;
mod contents;
mod download;
mod failure;
mod proxy;
mod repository;
mod settings;
mod store;

use std::path::{Path, PathBuf};

use overdub_core::{Result, ensure};

use crate::checkpoint::shards;
use repository::Repository;

/// Returns the path of one of a model's files, and downloads it first if necessary.
///
/// `model` is a folder if there is one of that name. Otherwise it is `OWNER/NAME`, with `@REVISION`
/// after it for a branch, tag or commit other than `main`.
///
/// Large models are sharded: in place of `model.safetensors` they have several files and an index,
/// `model.safetensors.index.json`. Ask for `model.safetensors` all the same. That fetches every shard
/// and returns the index, which [`checkpoint`](crate::checkpoint) reads as it would the single file.
/// The same goes for `pytorch_model.bin`, which older models have instead.
pub fn file(model: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
    let model = model.as_ref();
    let found = if model.is_dir() { in_folder(model, name) } else { on_hub(model, name) };
    found.map_err(|error| error.in_file(model))
}

fn in_folder(folder: &Path, name: &str) -> Result<PathBuf> {
    let mut path = folder.join(name);
    if !path.is_file()
        && let Some(index) = index_name(name)
    {
        path = folder.join(index);
    }
    ensure!(path.is_file(), Io, "the folder has no file `{name}`");
    Ok(path)
}

fn on_hub(model: &Path, name: &str) -> Result<PathBuf> {
    ensure!(!model.is_file(), Invalid, "it is a file; give a model's folder, or its name");
    let text = model.to_string_lossy();
    let (id, revision) = text.split_once('@').unwrap_or((&text, "main"));
    // The cache writes a name's slash as `--`, so `a--b` would get the files of `a/b`.
    let is_id = id.split('/').count() <= 2 && is_plain(id) && !id.contains("--");
    ensure!(
        is_id && is_plain(revision),
        Invalid,
        "it is neither a folder nor a model's name, such as timm/resnet18.a1_in1k"
    );
    let mut repository = Repository::new(id, revision)?;
    let found = match index_name(name) {
        Some(index) => repository.weights(name, &index),
        None => repository.file(name),
    };
    Ok(found?)
}

/// Returns the name of the index that replaces this file in a sharded model, or `None` if this kind
/// of file is never sharded.
fn index_name(name: &str) -> Option<String> {
    let may_be_sharded = name.ends_with(".safetensors") || name.ends_with("pytorch_model.bin");
    may_be_sharded.then(|| format!("{name}{}", shards::INDEX_SUFFIX))
}

/// Returns whether `path` is safe in a URL, and stays inside any folder that it is joined to.
fn is_plain(path: &str) -> bool {
    let is_part = |part: &str| {
        part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !part.trim_matches('.').is_empty()
    };
    path.split('/').all(is_part)
}

/// Returns whether `name` can name a snapshot's folder. Some mirrors' commit names aren't hashes.
fn is_commit(name: &str) -> bool {
    is_plain(name) && !name.contains('/')
}

/// Returns whether `text` is a SHA-1 or a SHA-256 in hexadecimal.
fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
