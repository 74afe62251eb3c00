//! Sources of examples, and loading them in shuffled batches on worker threads.
//!
//! [`Subset`] makes splits and folds of a source, and [`map`], [`chain`] and [`windows`] make one source
//! from others.
//!
//! ```
//! use overdub::data::Loader;
//! use overdub::prelude::*;
//!
//! let (images, labels) = (Tensor::ones([10, 1, 8, 8], DType::F32)?, Tensor::arange(10)?);
//! let loader = Loader::new((images, labels), 4)?.shuffle(7);
//! for batch in loader.epoch(0) {
//!     let (images, labels) = batch?;
//!     assert_eq!(images.shape()[0], labels.len());
//! }
//! # Ok::<(), overdub::Error>(())
//! ```

mod loader;
mod sequences;
mod sources;
mod subset;

pub use loader::{Batches, Loader, Shards};
use overdub_core::{Adapt, Result, Tensor, ensure, ops};
pub use sequences::pad_sequences;
pub use sources::{Computed, chain, from_fn, map, windows};
pub use subset::Subset;

/// Examples that can be read in any order, from several threads.
///
/// A tensor is a source whose examples lie along axis 0. A tuple of sources of equal length is also
/// a source.
pub trait DataSource: Send + Sync + 'static {
    /// The type of both a single example and a batch.
    type Item: Collate + Send + 'static;

    /// The number of examples.
    fn count(&self) -> Result<usize>;

    /// Returns one example. In a [`Loader`], what this draws from [`random`](overdub_core::random)
    /// depends only on the seed and the batch's position, so augmentation repeats after a resume.
    fn get(&self, index: usize) -> Result<Self::Item>;

    /// Several examples as one batch.
    fn batch(&self, indices: &[usize]) -> Result<Self::Item> {
        Collate::collate(indices.iter().map(|&index| self.get(index)).collect::<Result<_>>()?)
    }
}

fn check_index(index: usize, count: usize) -> Result<()> {
    ensure!(index < count, Index, "there is no example {index} among {count}");
    Ok(())
}

/// How examples become a batch.
pub trait Collate: Sized {
    /// Tensors are stacked along a new first axis, vectors are joined, and tuples go part by part.
    fn collate(examples: Vec<Self>) -> Result<Self>;
}

impl Collate for Tensor {
    fn collate(examples: Vec<Self>) -> Result<Self> {
        ops::stack(examples, 0)
    }
}

/// If examples can't be stacked, such as sentences of different lengths, wrap each in a `Vec` of
/// one element. The batch is then their concatenation.
impl<T> Collate for Vec<T> {
    fn collate(examples: Vec<Self>) -> Result<Self> {
        Ok(examples.into_iter().flatten().collect())
    }
}

impl DataSource for Tensor {
    type Item = Self;

    fn count(&self) -> Result<usize> {
        self.size(0)
    }

    fn get(&self, index: usize) -> Result<Self> {
        self.at(0, index)
    }

    fn batch(&self, indices: &[usize]) -> Result<Self> {
        let indices =
            Self::from_vec(indices.iter().map(|&index| index as i64).collect(), [indices.len()])?;
        self.index_select(0, &indices.to(self.device())?)
    }
}

macro_rules! tuples {
    ($(($($index:tt $type:ident),+))*) => {$(
        impl<$($type: Collate),+> Collate for ($($type,)+) {
            fn collate(examples: Vec<Self>) -> Result<Self> {
                let parts: ($(Vec<$type>,)+) = examples.into_iter().collect();
                Ok(($(Collate::collate(parts.$index)?,)+))
            }
        }

        impl<$($type: DataSource),+> DataSource for ($($type,)+) {
            type Item = ($($type::Item,)+);

            fn count(&self) -> Result<usize> {
                let counts = [$(self.$index.count()?),+];
                ensure!(counts.iter().all(|&count| count == counts[0]), Invalid, "the data's parts have {counts:?} examples");
                Ok(counts[0])
            }

            fn get(&self, index: usize) -> Result<Self::Item> {
                Ok(($(self.$index.get(index)?,)+))
            }

            fn batch(&self, indices: &[usize]) -> Result<Self::Item> {
                Ok(($(self.$index.batch(indices)?,)+))
            }
        }
    )*};
}

tuples! {
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
}
