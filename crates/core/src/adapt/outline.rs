//! A cache key that covers everything in a value except its tensors' elements and sizes.

use std::any::Any;
use std::fmt::{self, Debug, Write};
use std::hash::Hash;

use super::Walk;
use super::walk::unchanged;
use crate::identity::Transcript;
use crate::{Adapt, Result};

/// A value's structure and plain data, and the types and ranks of its tensors.
///
/// A field with `#[adapt(skip)]` is compared by `==`. A field that can't be compared is
/// [opaque](Self::opaque_field).
#[derive(Default)]
pub struct Outline {
    transcript: Transcript,
    settings: Vec<Box<dyn Setting>>,
    opaque_field: Option<String>,
    /// A readable form of the outline, with a line for each part. Only `text_of` fills it in.
    text: Option<String>,
}

/// A copy of a value that can only be compared with `==`, and not by hashing.
trait Setting: Any + Send + Sync {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: PartialEq + Any + Send + Sync> Setting for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl PartialEq for Outline {
    fn eq(&self, other: &Self) -> bool {
        self.transcript == other.transcript
            && self.settings.len() == other.settings.len()
            && self.settings.iter().zip(&other.settings).all(|(a, b)| (**a).equals(&**b))
    }
}

impl Debug for Outline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outline").field("opaque_field", &self.opaque_field).finish_non_exhaustive()
    }
}

impl Outline {
    /// Returns the outline of `value`.
    pub fn of(value: &impl Adapt) -> Result<Self> {
        Self::default().filled(value)
    }

    /// Returns the outline of `value` as lines of text, which other processes can compare with
    /// their own.
    #[doc(hidden)]
    pub fn text_of(value: &impl Adapt) -> Result<String> {
        Ok(Self { text: Some(String::new()), ..Self::default() }
            .filled(value)?
            .text
            .unwrap_or_default())
    }

    /// The name of the first field that couldn't be compared, as in `Net::config`. Values whose outlines are equal may
    /// differ there.
    pub fn opaque_field(&self) -> Option<&str> {
        self.opaque_field.as_deref()
    }

    fn filled(self, value: &impl Adapt) -> Result<Self> {
        let mut adaptor = unchanged;
        let mut walk = Walk::new(&mut adaptor);
        walk.outline = Some(self);
        walk.inner(value)?;
        Ok(walk.outline.unwrap_or_default())
    }
}

impl Walk<'_> {
    /// Records, in the [`Outline`], a part that holds no tensor but affects what the value does.
    pub fn setting<T: PartialEq + Clone + Debug + Any + Send + Sync>(&mut self, value: &T) {
        self.keep(value);
        self.describe(value);
    }

    /// A quicker form of [`setting`](Self::setting), for a value whose `Hash` reads all of it.
    #[doc(hidden)]
    pub fn hashed(&mut self, value: &(impl Hash + Debug)) {
        self.transcribe(value);
        self.describe(value);
    }

    pub(super) fn begin_part(&mut self, type_name: &str) {
        if let Some(outline) = &mut self.outline {
            self.path.hash(&mut outline.transcript);
        }
        self.hashed(&type_name);
    }

    pub(super) fn transcribe(&mut self, value: &impl Hash) {
        if let Some(outline) = &mut self.outline {
            value.hash(&mut outline.transcript);
        }
    }

    pub(super) fn describe(&mut self, value: &dyn Debug) {
        if let Some(Outline { text: Some(text), .. }) = &mut self.outline {
            _ = writeln!(text, "{}: {value:?}", self.path);
        }
    }

    fn keep<T: PartialEq + Clone + Any + Send + Sync>(&mut self, value: &T) {
        if let Some(outline) = &mut self.outline {
            outline.settings.push(Box::new(value.clone()));
        }
    }
}

/// Lets derived code compare and print a skipped field if its type allows that. An inherent method
/// takes priority over a trait's method wherever its bounds hold, so the trait's methods are the
/// fallbacks.
#[doc(hidden)]
pub mod skipped {
    use super::{Any, Debug, Walk};

    /// A field, and its name.
    #[derive(Debug)]
    pub struct Field<'a, T>(pub &'a T, pub &'static str);

    impl<T: PartialEq + Clone + Any + Send + Sync> Field<'_, T> {
        pub fn compare(&self, walk: &mut Walk<'_>) {
            walk.keep(self.0);
        }
    }

    impl<T: Debug> Field<'_, T> {
        pub fn describe(&self, walk: &mut Walk<'_>) {
            walk.describe(self.0);
        }
    }

    pub trait Fallback {
        fn compare(&self, walk: &mut Walk<'_>);
        fn describe(&self, _: &mut Walk<'_>) {}
    }

    impl<T> Fallback for Field<'_, T> {
        /// Marks the field as opaque, unless its type is zero-sized, since all such values are
        /// equal.
        fn compare(&self, walk: &mut Walk<'_>) {
            if let Some(outline) = walk.outline.as_mut().filter(|_| size_of::<T>() > 0) {
                outline.opaque_field.get_or_insert_with(|| self.1.to_owned());
            }
        }
    }
}
