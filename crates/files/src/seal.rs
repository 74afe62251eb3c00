//! A checksum at the end of a file, in a place that the file's format ignores.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

/// What comes before the checksum's eight hexadecimal digits.
const TAG: &str = "overdub-crc32:";
const DIGITS: usize = 8;
/// No trailer is longer.
const MAX_TRAILER: u64 = 128;

/// How one file format stores a checksum. The function wraps the checksum's text in a trailer that
/// the format ignores, such as a comment. The checksum is the CRC-32 of everything before that
/// trailer.
#[derive(Clone, Copy, Debug)]
pub struct Seal(pub fn(&str) -> Vec<u8>);

/// The result of checking a file against its [`Seal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integrity {
    /// The file is exactly as we wrote it.
    Intact,
    /// The file ends in our checksum, which doesn't match its contents.
    Damaged,
    /// The file has no checksum: another program wrote it, or saved it again.
    Unsealed,
}

impl Seal {
    /// The bare checksum. It suits a file that is read by offsets, where bytes at the end do no
    /// harm.
    pub const RAW: Self = Self(|text| text.into());

    /// Compares a file with its checksum. If it has none, only its end is read.
    pub fn check(self, mut file: impl Read + Seek) -> io::Result<Integrity> {
        let trailer_len = self.trailer(0).len() as u64;
        let Some(body_len) = file.seek(SeekFrom::End(0))?.checked_sub(trailer_len) else {
            return Ok(Integrity::Unsealed);
        };
        let trailer = last_bytes(&mut file, trailer_len)?;
        let Some(stated) = checksum_in(&trailer).filter(|&sum| self.trailer(sum) == trailer) else {
            return Ok(Integrity::Unsealed);
        };
        file.rewind()?;
        let mut body = Hashing::new(file.take(body_len));
        io::copy(&mut body, &mut io::sink())?;
        Ok(if body.hasher.finalize() == stated { Integrity::Intact } else { Integrity::Damaged })
    }

    /// Whether we wrote the file at `path` with this seal, and nothing has changed it since.
    pub fn is_intact(self, path: &Path) -> bool {
        let integrity = File::open(path).and_then(|file| self.check(file));
        integrity.is_ok_and(|integrity| integrity == Integrity::Intact)
    }

    /// Returns a reader that yields `body` and then its trailer.
    pub(crate) fn apply(self, body: impl Read) -> impl Read {
        Sealing { seal: self, body: Hashing::new(body), trailer: None }
    }

    fn trailer(self, checksum: u32) -> Vec<u8> {
        self.0(&format!("{TAG}{checksum:0DIGITS$x}"))
    }
}

/// Whether the file ends in a seal of any format.
pub(crate) fn is_sealed(path: &Path) -> bool {
    let end = File::open(path).and_then(|mut file| last_bytes(&mut file, MAX_TRAILER));
    end.is_ok_and(|end| checksum_in(&end).is_some())
}

fn last_bytes(file: &mut (impl Read + Seek), count: u64) -> io::Result<Vec<u8>> {
    let (len, mut bytes) = (file.seek(SeekFrom::End(0))?, Vec::new());
    file.seek(SeekFrom::Start(len.saturating_sub(count)))?;
    file.take(count).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn checksum_in(trailer: &[u8]) -> Option<u32> {
    let mut candidates = trailer.windows(TAG.len() + DIGITS);
    let digits = candidates.find_map(|text| text.strip_prefix(TAG.as_bytes()))?;
    u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// A reader that hashes what passes through it.
struct Hashing<R> {
    reader: R,
    hasher: crc32fast::Hasher,
}

impl<R> Hashing<R> {
    fn new(reader: R) -> Self {
        Self { reader, hasher: crc32fast::Hasher::new() }
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

struct Sealing<R> {
    seal: Seal,
    body: Hashing<R>,
    /// `None` until the whole body has been read and hashed.
    trailer: Option<Cursor<Vec<u8>>>,
}

impl<R: Read> Read for Sealing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(trailer) = &mut self.trailer {
            return trailer.read(buffer);
        }
        match self.body.read(buffer)? {
            0 if !buffer.is_empty() => {
                let trailer = self.seal.trailer(self.body.hasher.clone().finalize());
                self.trailer.insert(Cursor::new(trailer)).read(buffer)
            }
            count => Ok(count),
        }
    }
}
