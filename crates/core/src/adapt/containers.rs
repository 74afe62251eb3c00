//! `Adapt` for the standard library's containers, and for plain data that holds no tensor.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;

use super::Walk;
use crate::ops::{Attend, Conv, Padding, PerAxis, Pool, Resize};
use crate::{Adapt, DType, Device, Result};

/// Implements `Adapt` for plain data. Each list of types is followed by the code that records such
/// a value in the walk's outline.
macro_rules! plain {
    ($([$($type:ty),*] |$value:ident, $walk:ident| $tell:expr;)*) => {$($(
        impl Adapt for $type {
            fn rebuild(&self, $walk: &mut Walk<'_>) -> Result<Self> {
                let $value = self;
                $tell;
                Ok(Clone::clone(self))
            }
        }
    )*)*};
}

plain! {
    [i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize] |value, walk| walk.hashed(value);
    [bool, char, (), String, &str, DType, Attend, Conv, PerAxis, Pool, Resize] |value, walk| walk.hashed(value);
    [std::path::PathBuf, Device, Padding] |value, walk| walk.setting(value);
    [f32, f64] |value, walk| {
        walk.transcribe(&value.to_bits());
        walk.describe(value)
    };
}

impl<T: ?Sized> Adapt for PhantomData<T> {
    fn rebuild(&self, _: &mut Walk<'_>) -> Result<Self> {
        Ok(Self)
    }
}

impl<T: Adapt> Adapt for Option<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        self.as_ref().map(|value| walk.inner(value)).transpose()
    }
}

impl<T: Adapt> Adapt for Box<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.inner(&**self).map(Self::new)
    }
}

fn in_order<'a, T: Adapt + 'a, C: FromIterator<T>>(
    items: impl IntoIterator<Item = &'a T>,
    walk: &mut Walk<'_>,
) -> Result<C> {
    items.into_iter().enumerate().map(|(index, item)| walk.field(&index, item)).collect()
}

impl<T: Adapt> Adapt for Vec<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        in_order(self, walk)
    }
}

impl<T: Adapt> Adapt for VecDeque<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        in_order(self, walk)
    }
}

impl<T: Adapt, const N: usize> Adapt for [T; N] {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        let items: Vec<T> = in_order(self, walk)?;
        Ok(items.try_into().unwrap_or_else(|_| unreachable!("there is one item for each of `N`")))
    }
}

fn by_key<'a, K: Clone + Display + 'a, V: Adapt + 'a, C: FromIterator<(K, V)>>(
    entries: impl IntoIterator<Item = (&'a K, &'a V)>,
    walk: &mut Walk<'_>,
) -> Result<C> {
    entries.into_iter().map(|(key, value)| Ok((key.clone(), walk.field(key, value)?))).collect()
}

impl<K: Clone + Display + Ord, V: Adapt> Adapt for BTreeMap<K, V> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        by_key(self, walk)
    }
}

/// Entries are visited in the order of their keys' text, so that every run is the same.
impl<K: Clone + Display + Eq + Hash, V: Adapt, S: BuildHasher + Default> Adapt
    for HashMap<K, V, S>
{
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        let mut entries: Vec<_> = self.iter().collect();
        entries.sort_by_cached_key(|(key, _)| key.to_string());
        by_key(entries, walk)
    }
}

macro_rules! tuples {
    ($(($($index:tt $type:ident),+))*) => {$(
        impl<$($type: Adapt),+> Adapt for ($($type,)+) {
            fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
                Ok(($(walk.field(&$index, &self.$index)?,)+))
            }
        }
    )*};
}

tuples! {
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I, 9 J)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I, 9 J, 10 K)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I, 9 J, 10 K, 11 L)
}
