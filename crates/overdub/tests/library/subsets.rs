//! Splits, folds, rebalancing, and sources that are made from others.

use overdub::data::{self, DataSource, Loader, Subset};

use crate::*;

type Numbers = Subset<Tensor>;

/// Each example is its own index.
fn numbers(count: usize) -> Numbers {
    Subset::new(Tensor::arange(count).unwrap()).unwrap()
}

/// Reads all the examples through a loader.
fn read(source: impl DataSource<Item = Tensor>) -> Vec<i64> {
    let loader = Loader::new(source, 4).unwrap();
    loader.epoch(0).flat_map(|batch| batch.unwrap().to_vec::<i64>().unwrap()).collect()
}

fn sorted(mut numbers: Vec<i64>) -> Vec<i64> {
    numbers.sort();
    numbers
}

fn read_folds(folds: impl Iterator<Item = (Numbers, Numbers)>) -> Vec<[Vec<i64>; 2]> {
    folds.map(|(train, validation)| [read(train), read(validation)]).collect()
}

/// Twelve examples of class `a`, six of `b` and two of `c`.
const CLASSES: &[u8] = b"aabacabaabaabacabaab";

fn class_sizes(subset: &Numbers) -> Vec<usize> {
    subset.groups(CLASSES).unwrap().values().map(Subset::len).collect()
}

#[test]
fn subsets_compose_by_position() -> Result<()> {
    let odd = numbers(10).filter(|x| Ok(x.item::<i64>()? % 2 == 1))?;
    assert_eq!(read(odd.select([4, 0, 0])?), [9, 1, 1]);
    assert_eq!(odd.get(2)?.item::<i64>()?, 5);
    assert_eq!(Vec::from_iter(odd.chunks(3)?.into_iter().map(read)), [&[1, 3, 5][..], &[7, 9]]);
    let [first, again, other] = [1, 1, 2].map(|seed| read(numbers(20).shuffled(seed).unwrap()));
    assert!(first == again && first != other && sorted(first).into_iter().eq(0..20));
    let mut drawn = sorted(read(odd.sample(99, 1)?));
    assert_eq!(drawn.len(), 99);
    drawn.dedup();
    assert_eq!(drawn, [1, 3, 5, 7, 9]);
    Ok(())
}

#[test]
fn splits_share_out_every_example_once() -> Result<()> {
    let parts = numbers(10).split([0.7, 0.2, 0.1])?.map(read);
    assert_eq!(parts, [&[0, 1, 2, 3, 4, 5, 6][..], &[7, 8], &[9]]);
    // The classes stay in the source's order, however the subset is shuffled.
    let parts = numbers(20).shuffled(3)?.stratified_split([2.0 / 3.0, 1.0 / 3.0], CLASSES)?;
    assert_eq!(parts.each_ref().map(class_sizes), [[8, 4, 1], [4, 2, 1]]);
    assert!(sorted(parts.map(read).concat()).into_iter().eq(0..20));
    assert_eq!(
        read(numbers(20).shuffled(3)?.groups(CLASSES)?[&b'c'].clone()).iter().sum::<i64>(),
        18
    );
    Ok(())
}

/// The plain folds are scikit-learn's `KFold`, and those in time are in MLUtils' tests.
#[test]
fn folds_hold_out_each_example_once() -> Result<()> {
    let expected = [
        [vec![3, 4, 5, 6], vec![0, 1, 2]],
        [vec![0, 1, 2, 5, 6], vec![3, 4]],
        [vec![0, 1, 2, 3, 4], vec![5, 6]],
    ];
    assert_eq!(read_folds(numbers(7).folds(3)?), expected);
    assert_eq!(read_folds(numbers(7).leave_out(2)?), expected);
    let in_time = [(3, 4), (5, 6), (7, 8)]
        .map(|(end, start)| [Vec::from_iter(0..end), vec![start, start + 1]]);
    assert_eq!(read_folds(numbers(10).time_series_folds(3, 1)?), in_time);

    let mut held_out = Vec::new();
    for (train, validation) in numbers(20).shuffled(1)?.stratified_folds(2, CLASSES)? {
        assert_eq!(class_sizes(&validation), [6, 3, 1]);
        held_out.extend(read(validation.clone()));
        assert!(sorted([read(train), read(validation)].concat()).into_iter().eq(0..20));
    }
    assert!(sorted(held_out).into_iter().eq(0..20));
    Ok(())
}

#[test]
fn rebalancing_repeats_or_drops_examples_evenly() -> Result<()> {
    assert_eq!(class_sizes(&numbers(20).oversampled(CLASSES, 1.0, 1)?), [12, 12, 12]);
    let more = numbers(20).oversampled(CLASSES, 0.75, 1)?;
    assert_eq!(class_sizes(&more), [12, 9, 9]);
    let uses = |index: usize| more.indices().iter().filter(|&&other| other == index).count();
    assert!((0..20).all(|index| uses(index) > 0) && uses(4).abs_diff(uses(14)) == 1);
    let [fewer, others] = [1, 2].map(|seed| numbers(20).undersampled(CLASSES, seed).unwrap());
    assert_eq!(class_sizes(&fewer), [2, 2, 2]);
    assert!(fewer.indices().is_sorted_by(|a, b| a < b) && fewer.indices() != others.indices());
    Ok(())
}

#[test]
fn sources_are_mapped_joined_and_windowed_as_they_are_read() -> Result<()> {
    let tens = data::map(numbers(3), |x| x * 10)?;
    let windows = data::windows(data::chain(tens, Tensor::arange(5)?)?, 3, 2)?;
    assert_eq!(windows.batch(&[0, 1])?.shape(), [2, 3]);
    assert!(windows.get(3).is_err());
    assert_eq!(read(windows), [0, 10, 20, 20, 0, 1, 1, 2, 3]);

    let sequences = data::from_fn(3, |len| Ok(vec![ones([len, 2])]));
    let (batch, lengths) = data::pad_sequences(&sequences.batch(&[1, 0, 2])?, 7)?;
    assert_eq!((batch.shape(), lengths.to_vec::<i64>()?), (&[3, 2, 2][..], vec![1, 0, 2]));
    assert_eq!(values(&batch.at(2, 0)?), [1.0, 7.0, 7.0, 7.0, 1.0, 1.0]);
    Ok(())
}

#[test]
fn impossible_requests_are_refused() {
    let all = numbers(20);
    let refusals = [
        all.select(0..).err(),
        all.batch(&[20]).err(),
        all.chunks(0).err(),
        all.split([0.8]).err(),
        all.split([1.5, -0.5]).err(),
        all.split([f64::NAN]).err(),
        all.select(0..5).unwrap().stratified_split([1.0], &CLASSES[..5]).err(),
        all.folds(1).err(),
        all.stratified_folds(21, CLASSES).err(),
        all.leave_out(0).err(),
        all.leave_out(11).err(),
        all.time_series_folds(usize::MAX, 0).err(),
        all.time_series_folds(3, 5).err(),
        all.oversampled(CLASSES, 1e9, 0).err(),
        numbers(0).sample(1, 0).err(),
        Subset::new(data::from_fn(usize::MAX, |_| Tensor::arange(1))).err(),
        data::windows(all.clone(), 21, 1).err(),
        data::windows(all.clone(), 2, 0).err(),
        data::pad_sequences(&[], 0).err(),
        data::pad_sequences(&[ones([1, 2]), ones([2, 3])], 0).err(),
        data::pad_sequences(&[Tensor::arange(2).unwrap()], 0.5).err(),
    ];
    assert_eq!(refusals.iter().position(Option::is_none), None);
}
