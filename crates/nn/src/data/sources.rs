//! Sources that compute their examples when asked: from a function, or from other sources.

use std::fmt;

use overdub_core::{Result, ensure};

use super::{Collate, DataSource, check_index};

/// Makes a source of `count` examples from a function of their index.
///
/// ```
/// use overdub::data::{self, DataSource};
///
/// let words = ["to", "be", "or", "not"];
/// let source = data::from_fn(words.len(), move |index| Ok(vec![words[index]]));
/// assert_eq!(source.batch(&[3, 0])?, ["not", "to"]);
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn from_fn<T: Collate + Send + 'static>(
    count: usize,
    get: impl Fn(usize) -> Result<T> + Send + Sync + 'static,
) -> Computed<T> {
    Computed { count, get: Box::new(get) }
}

/// Applies a function to each example when it is read. In a [`Loader`](super::Loader) that is on a worker
/// thread, and anything that it draws at random depends only on the seed and the batch's position.
pub fn map<D: DataSource, T: Collate + Send + 'static>(
    data: D,
    function: impl Fn(D::Item) -> Result<T> + Send + Sync + 'static,
) -> Result<Computed<T>> {
    Ok(from_fn(data.count()?, move |index| function(data.get(index)?)))
}

/// Joins two sources end to end. To pair their examples instead, put them in a tuple.
pub fn chain<A: DataSource, B: DataSource<Item = A::Item>>(
    first: A,
    second: B,
) -> Result<Computed<A::Item>> {
    let (split, more) = (first.count()?, second.count()?);
    ensure!(split.checked_add(more).is_some(), Invalid, "there are too many examples to count");
    Ok(from_fn(split + more, move |index| match index.checked_sub(split) {
        None => first.get(index),
        Some(index) => second.get(index),
    }))
}

/// Makes each example a batch of `size` consecutive ones. The windows start `step` apart, and any that
/// would run past the end is left out.
///
/// ```
/// use overdub::data::{self, DataSource};
/// use overdub::prelude::*;
///
/// // Each example is three tokens, and the three that follow them one by one.
/// let windows = data::windows(Tensor::arange(10)?, 4, 3)?;
/// let pairs = data::map(windows, |tokens| Ok((tokens.slice(0, ..-1)?, tokens.slice(0, 1..)?)))?;
/// assert_eq!(pairs.count()?, 3);
/// assert_eq!(pairs.get(1)?.1.to_vec::<i64>()?, [4, 5, 6]);
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn windows<D: DataSource>(data: D, size: usize, step: usize) -> Result<Computed<D::Item>> {
    let len = data.count()?;
    let fits = (1..=len).contains(&size) && step > 0;
    ensure!(fits, Invalid, "{len} examples have no windows of {size} that start {step} apart");
    let window = move |index: usize| data.batch(&Vec::from_iter(index * step..index * step + size));
    Ok(from_fn((len - size) / step + 1, window))
}

/// The source that [`from_fn`], [`map`], [`chain`] and [`windows`] return.
pub struct Computed<T> {
    count: usize,
    get: Box<dyn Fn(usize) -> Result<T> + Send + Sync>,
}

impl<T> fmt::Debug for Computed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Computed").field("count", &self.count).finish_non_exhaustive()
    }
}

impl<T: Collate + Send + 'static> DataSource for Computed<T> {
    type Item = T;

    fn count(&self) -> Result<usize> {
        Ok(self.count)
    }

    fn get(&self, index: usize) -> Result<T> {
        check_index(index, self.count)?;
        (self.get)(index)
    }
}
