//! The checksum that ends our exports.

use std::io::{Read, Seek};

use overdub_core::{Result, ensure};
use overdub_files::{Integrity, Seal};
use prost::Message;

/// A model message with only the field that holds the checksum.
#[derive(Clone, PartialEq, Message)]
struct Trailer {
    #[prost(string, tag = "6")]
    doc_string: String,
}

/// Stores the checksum as the model's `doc_string`, after all other fields. A tool that edits a
/// model writes the fields in numeric order, so its output doesn't end in a stale checksum.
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
