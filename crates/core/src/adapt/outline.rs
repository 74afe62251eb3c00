//! Everything of a value but its tensors' elements and sizes, as a key for what was worked out from it.

use std::any::Any;
use std::fmt::{self, Debug, Write};
use std::hash::Hash;

use super::Walk;
use super::walk::unchanged;
use crate::identity::Transcript;
use crate::{Adapt, Result};

/// A value's structure and plain data, and the types and ranks of its tensors.
///
/// A field with `#[adapt(skip)]` is compared by `==`. If it can't be, it is [opaque](Self::opaque_field).
#[derive(Default)]
pub struct Outline {
    transcript: Transcript,
    settings: Vec<Box<dyn Setting>>,
    opaque_field: Option<String>,
    /// The same for people, with a line for each part, if that was asked for.
    text: Option<String>,
}

/// A copy of a value that only `==` tells from another.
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
    /// That of `value`.
    pub fn of(value: &impl Adapt) -> Result<Self> {
        Self::default().filled(value)
    }

    /// That of `value` as lines of text, which other processes can compare with their own.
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
    /// Tells of a part that holds no tensor but affects what the value does, for its [`Outline`].
    pub fn setting<T: PartialEq + Clone + Debug + Any + Send + Sync>(&mut self, value: &T) {
        self.keep(value);
        self.describe(value);
    }

    /// A quicker [`setting`](Self::setting), for a value whose `Hash` reads all of it.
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

/// Lets derived code do what it can with a skipped field. An inherent method wins over a trait's wherever its
/// bounds hold, so the trait's methods are the fallbacks.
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
        /// All values of a type that has no bytes are the same.
        fn compare(&self, walk: &mut Walk<'_>) {
            if let Some(outline) = walk.outline.as_mut().filter(|_| size_of::<T>() > 0) {
                outline.opaque_field.get_or_insert_with(|| self.1.to_owned());
            }
        }
    }
}
