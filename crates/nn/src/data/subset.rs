//! Choosing among a source's examples by index: shuffles, splits, folds and rebalancing.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use overdub_core::random::{self, Generator};
use overdub_core::{Result, ensure};

use super::{DataSource, check_index};

/// Some of a source's examples, in any order, perhaps with repeats. It holds only their indices, and
/// shares the source with every subset that is made from it.
///
/// Splits and folds keep the order, so shuffle first unless the order matters. A method that takes
/// `classes` wants one for each example of the *whole source*, so one list serves all its subsets.
///
/// ```
/// use overdub::data::{Loader, Subset};
/// use overdub::prelude::*;
///
/// let classes = vec![0i64, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1];
/// let (features, labels) = (Tensor::ones([12, 5], DType::F32)?, Tensor::from_vec(classes.clone(), [12])?);
/// let all = Subset::new((features, labels))?.shuffled(7)?;
/// let [train, test] = all.stratified_split([0.75, 0.25], &classes)?;
/// assert_eq!((train.len(), test.len()), (9, 3));
/// for (train, validation) in train.stratified_folds(3, &classes)? {
///     let loader = Loader::new(train.oversampled(&classes, 1.0, 7)?, 4)?.shuffle(7);
///     assert_eq!((loader.batches_per_epoch(), validation.len()), (2, 3));
/// }
/// # Ok::<(), overdub::Error>(())
/// ```
pub struct Subset<D> {
    data: Arc<D>,
    indices: Vec<usize>,
}

impl<D> Clone for Subset<D> {
    fn clone(&self) -> Self {
        Self { data: Arc::clone(&self.data), indices: self.indices.clone() }
    }
}

impl<D> fmt::Debug for Subset<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subset").field("len", &self.indices.len()).finish_non_exhaustive()
    }
}

impl<D: DataSource> Subset<D> {
    /// Takes all the examples of a source, in their order.
    pub fn new(data: D) -> Result<Self> {
        let (mut indices, count) = (Vec::new(), data.count()?);
        ensure!(indices.try_reserve(count).is_ok(), OutOfMemory, "can't list {count} examples");
        indices.extend(0..count);
        Ok(Self { data: Arc::new(data), indices })
    }

    /// The index of each example in the source.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// The number of examples.
    pub fn len(&self) -> usize {
        self.indices.len()
    }

    /// Whether there are no examples.
    pub fn is_empty(&self) -> bool {
        self.indices.is_empty()
    }

    /// Takes the examples at some positions of this subset, such as `0..100`.
    pub fn select(&self, positions: impl IntoIterator<Item = usize>) -> Result<Self> {
        let indices = positions.into_iter().map(|position| self.index_at(position));
        Ok(Self { data: Arc::clone(&self.data), indices: indices.collect::<Result<_>>()? })
    }

    /// Keeps the examples that pass a test. It reads each of them once.
    pub fn filter(&self, mut keeps: impl FnMut(D::Item) -> Result<bool>) -> Result<Self> {
        let verdicts = self.indices.iter().map(|&index| keeps(self.data.get(index)?));
        let verdicts = verdicts.collect::<Result<Vec<_>>>()?;
        Ok(self.keeping(|position| verdicts[position]))
    }

    /// Puts the examples in a random order, which depends only on the seed and their number.
    pub fn shuffled(&self, seed: u64) -> Result<Self> {
        Ok(self.at(Generator::new(seed).scope(|| shuffle(&Vec::from_iter(0..self.len())))?))
    }

    /// Draws `count` examples at random, with replacement.
    pub fn sample(&self, count: usize, seed: u64) -> Result<Self> {
        ensure!(!self.is_empty(), Invalid, "there are no examples to draw from");
        let draw = || random::integers([count], 0..self.len() as i64)?.to_vec::<i64>();
        Ok(self.at(Generator::new(seed).scope(draw)?.into_iter().map(|position| position as usize)))
    }

    /// Cuts the examples into consecutive parts of `size`. The last may be smaller.
    pub fn chunks(&self, size: usize) -> Result<Vec<Self>> {
        ensure!(size > 0, Invalid, "a chunk must have at least one example");
        let chunk = |indices: &[usize]| Self { data: self.data.clone(), indices: indices.into() };
        Ok(self.indices.chunks(size).map(chunk).collect())
    }

    /// Returns the examples of each class.
    pub fn groups<C: Ord + Clone>(&self, classes: &[C]) -> Result<BTreeMap<C, Self>> {
        let strata = self.strata(classes)?.into_iter();
        Ok(strata.map(|(class, positions)| (class.clone(), self.at(positions))).collect())
    }

    /// Cuts the examples into consecutive parts with these shares, which must add up to 1.
    pub fn split<const N: usize>(&self, shares: [f64; N]) -> Result<[Self; N]> {
        check_shares(&shares)?;
        Ok(std::array::from_fn(|part| self.at(portion(&shares, part, self.len()))))
    }

    /// Like [`split`](Self::split), but cuts each class by those shares.
    pub fn stratified_split<const N: usize>(
        &self,
        shares: [f64; N],
        classes: &[impl Ord],
    ) -> Result<[Self; N]> {
        check_shares(&shares)?;
        let strata = self.strata(classes)?;
        Ok(std::array::from_fn(|part| {
            let members = strata.values().flat_map(|all| &all[portion(&shares, part, all.len())]);
            self.in_order(members.copied())
        }))
    }

    /// Cuts the examples into `k` consecutive blocks. For each block, it yields the other examples to
    /// train on, and the block to validate on. If the blocks can't be equal, the first are larger.
    pub fn folds(&self, k: usize) -> Result<impl ExactSizeIterator<Item = (Self, Self)> + use<D>> {
        self.check_folds(k)?;
        let size = |fold: usize| self.len() / k + usize::from(fold < self.len() % k);
        let owners = (0..k).flat_map(|fold| std::iter::repeat_n(fold, size(fold)));
        Ok(self.clone().held_out_in_turn(k, owners.collect()))
    }

    /// Like [`folds`](Self::folds), but deals each class out among the folds as evenly as it can.
    pub fn stratified_folds<C: Ord>(
        &self,
        k: usize,
        classes: &[C],
    ) -> Result<impl ExactSizeIterator<Item = (Self, Self)> + use<D, C>> {
        self.check_folds(k)?;
        let mut owners = vec![0; self.len()];
        for (dealt, position) in self.strata(classes)?.into_values().flatten().enumerate() {
            owners[position] = dealt % k;
        }
        Ok(self.clone().held_out_in_turn(k, owners))
    }

    /// Returns as many [`folds`](Self::folds) as can each hold out at least `size` examples. They are
    /// consecutive blocks, and not every choice of that many.
    pub fn leave_out(
        &self,
        size: usize,
    ) -> Result<impl ExactSizeIterator<Item = (Self, Self)> + use<D>> {
        let len = self.len();
        let fits = (1..=len / 2).contains(&size);
        ensure!(fits, Invalid, "{len} examples don't make two blocks of {size}");
        self.folds(len / size)
    }

    /// Makes `k` folds that train on the past and validate on what follows, like scikit-learn's
    /// `TimeSeriesSplit`. Each validates on one of the last `k` blocks of `len / (k + 1)` examples, and
    /// trains on all that come before it, except the last `gap`.
    pub fn time_series_folds(
        &self,
        k: usize,
        gap: usize,
    ) -> Result<impl ExactSizeIterator<Item = (Self, Self)> + use<D>> {
        let (all, len) = (self.clone(), self.len());
        let block = len / k.saturating_add(1);
        let first = len - k * block;
        let fits = k > 0 && block > 0 && first > gap;
        ensure!(fits, Invalid, "{len} examples don't make {k} folds with a gap of {gap}");
        let starts = (0..k).map(move |fold| first + fold * block);
        Ok(starts.map(move |start| (all.at(0..start - gap), all.at(start..start + block))))
    }

    /// Repeats examples until each class has at least `share` times as many as the largest. The repeats
    /// come last. Within a class, no example is repeated more than once more than another.
    pub fn oversampled(&self, classes: &[impl Ord], share: f64, seed: u64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&share), Invalid, "the share {share} isn't between 0 and 1");
        let strata = self.shuffled_strata(classes, seed)?;
        let least =
            (share * strata.iter().map(Vec::len).max().unwrap_or(0) as f64).round() as usize;
        let repeats =
            strata.iter().flat_map(|all| all.iter().cycle().take(least.saturating_sub(all.len())));
        Ok(self.at((0..self.len()).chain(repeats.copied())))
    }

    /// Leaves examples out at random until each class has as many as the smallest.
    pub fn undersampled(&self, classes: &[impl Ord], seed: u64) -> Result<Self> {
        let strata = self.shuffled_strata(classes, seed)?;
        let fewest = strata.iter().map(Vec::len).min().unwrap_or(0);
        Ok(self.in_order(strata.iter().flat_map(|all| &all[..fewest]).copied()))
    }

    fn index_at(&self, position: usize) -> Result<usize> {
        check_index(position, self.len()).map(|()| self.indices[position])
    }

    /// Like [`select`](Self::select), for positions that are known to exist.
    fn at(&self, positions: impl IntoIterator<Item = usize>) -> Self {
        let indices = positions.into_iter().map(|position| self.indices[position]).collect();
        Self { data: Arc::clone(&self.data), indices }
    }

    fn keeping(&self, keeps: impl Fn(usize) -> bool) -> Self {
        self.at((0..self.len()).filter(|&position| keeps(position)))
    }

    fn in_order(&self, positions: impl Iterator<Item = usize>) -> Self {
        let mut positions = Vec::from_iter(positions);
        positions.sort_unstable();
        self.at(positions)
    }

    /// Returns the positions of each class's examples.
    fn strata<'a, C: Ord>(&self, classes: &'a [C]) -> Result<BTreeMap<&'a C, Vec<usize>>> {
        let (given, needed) = (classes.len(), self.data.count()?);
        let fits = given == needed && self.indices.iter().all(|&index| index < given);
        ensure!(
            fits,
            Invalid,
            "there are {given} classes, but the whole source has {needed} examples"
        );
        let mut strata = BTreeMap::<_, Vec<_>>::new();
        for (position, &index) in self.indices.iter().enumerate() {
            strata.entry(&classes[index]).or_default().push(position);
        }
        Ok(strata)
    }

    fn shuffled_strata(&self, classes: &[impl Ord], seed: u64) -> Result<Vec<Vec<usize>>> {
        let strata = self.strata(classes)?;
        Generator::new(seed).scope(|| strata.values().map(|members| shuffle(members)).collect())
    }

    fn check_folds(&self, k: usize) -> Result<()> {
        let len = self.len();
        ensure!((2..=len).contains(&k), Invalid, "{len} examples don't make {k} folds");
        Ok(())
    }

    /// Yields `k` folds. `owners` has, for each example, the fold that validates on it.
    fn held_out_in_turn(
        self,
        k: usize,
        owners: Vec<usize>,
    ) -> impl ExactSizeIterator<Item = (Self, Self)> {
        (0..k).map(move |fold| {
            (self.keeping(|at| owners[at] != fold), self.keeping(|at| owners[at] == fold))
        })
    }
}

impl<D: DataSource> DataSource for Subset<D> {
    type Item = D::Item;

    fn count(&self) -> Result<usize> {
        Ok(self.len())
    }

    fn get(&self, index: usize) -> Result<Self::Item> {
        self.data.get(self.index_at(index)?)
    }

    fn batch(&self, indices: &[usize]) -> Result<Self::Item> {
        self.data.batch(&self.select(indices.iter().copied())?.indices)
    }
}

fn shuffle(positions: &[usize]) -> Result<Vec<usize>> {
    let order = random::permutation(positions.len())?.to_vec::<i64>()?;
    Ok(order.into_iter().map(|place| positions[place as usize]).collect())
}

fn check_shares(shares: &[f64]) -> Result<()> {
    let is_whole = (shares.iter().sum::<f64>() - 1.0).abs() < 1e-9;
    let fits = is_whole && shares.iter().all(|&share| share >= 0.0);
    ensure!(fits, Invalid, "the shares {shares:?} must add up to 1, and none can be negative");
    Ok(())
}

/// Returns which of `len` examples fall to one part of a split. Each cut is rounded to the nearest.
fn portion(shares: &[f64], part: usize, len: usize) -> Range<usize> {
    let total: f64 = shares.iter().sum();
    let cut = |parts: usize| shares[..parts].iter().sum::<f64>() / total * len as f64;
    cut(part).round() as usize..cut(part + 1).round() as usize
}
