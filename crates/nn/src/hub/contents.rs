//! Telling whether a file's contents are the ones that the hub declares.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::is_hash;

/// A SHA-1 or a SHA-256 in hexadecimal, as it is in an ETag and in the name of a cached blob.
pub(super) struct Checksum(String);

/// What is hashed: the bytes alone for a file in Git LFS, and a git blob for any other file.
#[derive(Clone, Copy)]
enum Form {
    Bytes,
    GitBlob,
}

impl Checksum {
    /// Parses an ETag. Returns `None` if it isn't a hash, as happens with some mirrors.
    pub(super) fn parse(etag: &str) -> Option<Self> {
        let hash = etag.trim_start_matches("W/").trim_matches('"');
        is_hash(hash).then(|| Self(hash.to_ascii_lowercase()))
    }

    /// The SHA-256 of a file.
    pub(super) fn of_file(path: &Path) -> io::Result<Self> {
        hash_file(path, &SHA256, Form::Bytes).map(Self)
    }

    /// The SHA-256 of a text.
    pub(super) fn of_text(text: &str) -> Self {
        Self(hexadecimal(aws_lc_rs::digest::digest(&SHA256, text.as_bytes()).as_ref()))
    }

    pub(super) fn matches(&self, path: &Path) -> io::Result<bool> {
        // An ETag doesn't say which form was hashed, so the usual one for its length is tried
        // first. The other arises in a SHA-256 git repository, or from a mirror's SHA-1.
        let (algorithm, usual, other) = match self.0.len() {
            64 => (&SHA256, Form::Bytes, Form::GitBlob),
            _ => (&SHA1_FOR_LEGACY_USE_ONLY, Form::GitBlob, Form::Bytes),
        };
        Ok(hash_file(path, algorithm, usual)? == self.0
            || hash_file(path, algorithm, other)? == self.0)
    }
}

impl Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn hash_file(path: &Path, algorithm: &'static Algorithm, form: Form) -> io::Result<String> {
    /// Large enough that the calls cost nothing, and small enough to stay in the processor's cache.
    const BUFFER_BYTES: usize = 256 << 10;
    let (file, mut hasher) = (File::open(path)?, Context::new(algorithm));
    if let Form::GitBlob = form {
        hasher.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
    }
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hexadecimal(hasher.finish().as_ref()))
}

fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether the file at `path` is HTML, though a model's file called `name` shouldn't be.
pub(super) fn is_stray_web_page(path: &Path, name: &str) -> io::Result<bool> {
    const OPENINGS: [&str; 11] = [
        "!doctype html",
        "!--",
        "html",
        "head",
        "body",
        "meta",
        "title",
        "script",
        "form",
        "div",
        "h1",
    ];
    if [".html", ".htm", ".md"].iter().any(|extension| name.ends_with(extension)) {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(1024).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start).to_ascii_lowercase();
    let Some(markup) = start.trim_start_matches('\u{feff}').trim_start().strip_prefix('<') else {
        return Ok(false);
    };
    // A vocabulary may start with `<s>` or `<pad>`, so the bracket alone proves nothing.
    Ok(OPENINGS.iter().any(|opening| markup.starts_with(opening)) || markup.contains("<html"))
}

/// What the hub declares about a file before it is downloaded.
pub(super) struct Metadata {
    pub(super) commit: String,
    pub(super) checksum: Option<Checksum>,
    pub(super) size: Option<u64>,
}

impl Metadata {
    /// Describes how the file at `path` differs from the model's file `name`, or returns `None` if
    /// no difference is found.
    pub(super) fn mismatch(&self, path: &Path, name: &str) -> io::Result<Option<String>> {
        let found = path.metadata()?.len();
        let difference = match (self.size, &self.checksum) {
            (Some(size), _) if size != found => Some(wrong_size(found, size)),
            (_, Some(checksum)) if checksum.matches(path)? => return Ok(None),
            (_, Some(checksum)) => Some(format!("it is damaged: its checksum isn't {checksum}")),
            (_, None) => None,
        };
        Ok(if is_stray_web_page(path, name)? { Some(WEB_PAGE.to_owned()) } else { difference })
    }
}

pub(super) const WEB_PAGE: &str = "it is a web page, such as a network's sign-in page";

pub(super) fn wrong_size(found: u64, declared: u64) -> String {
    format!("it has {found} bytes, where the hub declares {declared}")
}
