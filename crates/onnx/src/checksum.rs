//! The checksum that ends our exports.

use std::io::{Read, Seek};

use overdub_core::{Result, ensure};
use overdub_files::{Integrity, Seal};
use prost::Message;

/// The one field of a model that the checksum takes.
#[derive(Clone, PartialEq, Message)]
struct Trailer {
    #[prost(string, tag = "6")]
    doc_string: String,
}

/// The model's `doc_string`, after all other fields. A tool that edits a model writes the fields in the
/// order of their numbers, so its file doesn't end in a checksum that is stale.
pub(crate) const SEAL: Seal =
    Seal(|checksum| Trailer { doc_string: checksum.into() }.encode_to_vec());

/// Fails if the file has a checksum that doesn't match.
pub(crate) fn verify(seal: Seal, file: impl Read + Seek) -> Result<()> {
    let is_sound = seal.check(file)? != Integrity::Damaged;
    ensure!(
        is_sound,
        Format,
        "it is damaged: it doesn't match its checksum; copy or export it again"
    );
    Ok(())
}
