//! Telling values apart by their structure, for the keys of caches.

use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};

/// A hasher that records every byte fed to it. Unlike hashes, two transcripts can't collide.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Transcript(Vec<u8>);

impl Hasher for Transcript {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("a transcript is compared whole")
    }
}

/// The key that [`Op::signature`](crate::op::Op::signature) returns. Two keys are equal only if
/// their ops compute the same thing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature(TypeId, Transcript);

impl Signature {
    /// Makes a signature from the value's type and from everything that its `Hash` reads. A derived
    /// `Hash` reads every field.
    pub fn of<T: Any + Hash>(value: &T) -> Self {
        let mut transcript = Transcript::default();
        value.hash(&mut transcript);
        Self(TypeId::of::<T>(), transcript)
    }
}

/// Implements the method `signature` for an op whose `Hash` reads all of its settings.
macro_rules! identified_by_value {
    () => {
        fn signature(&self) -> Option<$crate::op::Signature> {
            Some($crate::op::Signature::of(self))
        }
    };
}
pub(crate) use identified_by_value;

/// Hashes floats by their bits, since 0 and -0 may give different results.
pub(crate) trait Floats {
    fn hash_bits(&self, state: &mut impl Hasher);
}

impl Floats for f64 {
    fn hash_bits(&self, state: &mut impl Hasher) {
        self.to_bits().hash(state);
    }
}

impl Floats for Option<f64> {
    fn hash_bits(&self, state: &mut impl Hasher) {
        self.map(f64::to_bits).hash(state);
    }
}

impl<const N: usize> Floats for [f64; N] {
    fn hash_bits(&self, state: &mut impl Hasher) {
        self.map(f64::to_bits).hash(state);
    }
}

/// `Hash` for a struct that holds floats: `hash_with_floats!(Type { floats; other fields })`. It doesn't compile
/// unless it names every field.
macro_rules! hash_with_floats {
    ($type:ty { $($float:ident),+ $(; $($field:ident),+)? }) => {
        impl std::hash::Hash for $type {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                let Self { $($float,)+ $($($field,)+)? } = self;
                $($crate::identity::Floats::hash_bits($float, state);)+
                $($($field.hash(state);)+)?
            }
        }
    };
}
pub(crate) use hash_with_floats;
