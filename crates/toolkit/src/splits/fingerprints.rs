//! Remembering which examples a model was trained on, so that it is never scored on them.

use std::fmt::{self, Debug};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use overdub_core::Result;
use serde::{Deserialize, Serialize};

use super::{Example, Split};
use crate::{Notice, malformed};

/// They are kept in the header of the model's file, which safetensors limits to 100 MB.
const MAX_FINGERPRINTS: usize = 5_000_000;

/// A sorted set of examples' fingerprints. It is stored as the Base64 of their little-endian bytes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprints(Arc<[u64]>);

impl Fingerprints {
    /// Adds those of a split's examples.
    pub fn add(&mut self, split: &impl Split) {
        let mut all = self.0.to_vec();
        all.extend(split.items().iter().map(Example::fingerprint));
        all.sort_unstable();
        all.dedup();
        all.truncate(MAX_FINGERPRINTS);
        self.0 = all.into();
    }

    /// Whether the set has this example, or a copy of it.
    pub fn contains(&self, example: &impl Example) -> bool {
        self.0.binary_search(&example.fingerprint()).is_ok()
    }

    /// The number of different examples.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Debug for Fingerprints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} fingerprints", self.len())
    }
}

impl From<Fingerprints> for String {
    fn from(fingerprints: Fingerprints) -> Self {
        let bytes = fingerprints.0.iter().flat_map(|fingerprint| fingerprint.to_le_bytes());
        BASE64_STANDARD.encode(Vec::from_iter(bytes))
    }
}

impl TryFrom<String> for Fingerprints {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text).map_err(|_| "its fingerprints aren't Base64")?;
        let (words, rest) = bytes.as_chunks();
        let all = Arc::<[u64]>::from_iter(words.iter().map(|&word| u64::from_le_bytes(word)));
        if rest.is_empty() && all.is_sorted() {
            Ok(Self(all))
        } else {
            Err("its fingerprints aren't a sorted list")
        }
    }
}

/// Removes the examples that a model was trained on from a split, and gives a notice for each.
///
/// With `scores_seen` they stay, and the notices say that they flatter the score.
pub fn without_seen<S: Split>(
    split: &S,
    is_seen: impl Fn(&S::Example) -> bool,
    scores_seen: bool,
) -> Result<(S, Vec<Notice>)> {
    let (seen, unseen): (Vec<_>, Vec<_>) = split.items().iter().cloned().partition(is_seen);
    let names = Vec::from_iter(seen.iter().map(|example| split.name(example)));
    let Some(first) = names.first() else { return Ok((split.clone(), Vec::new())) };
    if scores_seen {
        let reason = "scored though the model was trained on it, which flatters the score";
        return Ok((
            split.clone(),
            names.iter().map(|name| Notice::remark(name, reason)).collect(),
        ));
    }
    let unseen = split.with_items(unseen);
    if unseen.counts().iter().all(|&count| count == 0) {
        let (seen, all, noun) = (seen.len(), split.items().len(), S::NOUN);
        let message = format!(
            "the model was trained on {seen} of its {all} {noun}, such as {}, which leaves nothing to score; give other {noun}, or --score-all to score these anyway",
            first.display()
        );
        return Err(malformed(message).in_file(split.source()));
    }
    let reason = "left out of the score, since the model was trained on it";
    Ok((unseen, names.iter().map(|name| Notice::fault(name, reason)).collect()))
}
