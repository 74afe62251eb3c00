//! The loader: its order, its workers and its faults.

use std::sync::mpsc::{Sender, channel};

use overdub::data::{DataSource, Loader};
use overdub::random;

use crate::*;

/// Each example is its index and a random number. Number 13 fails, and number 14 panics.
struct Numbers(usize, Sender<usize>);

impl DataSource for Numbers {
    type Item = (Vec<usize>, Tensor);

    fn count(&self) -> Result<usize> {
        Ok(self.0)
    }

    fn get(&self, index: usize) -> Result<Self::Item> {
        _ = self.1.send(index);
        overdub::ensure!(index != 13, Format, "unlucky");
        assert_ne!(index, 14);
        Ok((vec![index], random::uniform([], DType::F32)?))
    }
}

fn numbers(count: usize, size: usize) -> Loader<Numbers> {
    Loader::new(Numbers(count, channel().0), size).unwrap()
}

fn indices(loader: &Loader<Numbers>, epoch: u64) -> Vec<Vec<usize>> {
    loader.epoch(epoch).map(|batch| batch.unwrap().0).collect()
}

#[test]
fn each_epoch_has_every_example_once_in_an_order_of_its_own() {
    assert_eq!(indices(&numbers(7, 3), 1), [&[0, 1, 2][..], &[3, 4, 5], &[6]]);
    assert_eq!(indices(&numbers(7, 3).drop_last(), 1), [[0, 1, 2], [3, 4, 5]]);
    assert_eq!(indices(&numbers(7, 3).even(), 1), [&[0, 1, 2][..], &[3, 4], &[5, 6]]);
    assert_eq!(numbers(7, 3).even().examples_before(5), 12);
    assert_eq!(numbers(2, 3).drop_last().batches(0..9).count(), 0);
    let mut orders = [(1, 0), (1, 1), (2, 0)]
        .map(|(seed, epoch)| indices(&numbers(13, 4).shuffle(seed), epoch).concat());
    assert!(orders[0] != orders[1] && orders[0] != orders[2]);
    orders.iter_mut().for_each(|order| order.sort());
    assert!(orders.iter().all(|order| order.iter().copied().eq(0..13)));
    assert!(Loader::new((ones([3]), ones([4])), 2).is_err() && Loader::new(ones([3]), 0).is_err());
}

#[test]
fn a_batch_depends_only_on_its_position_whatever_the_workers() {
    let read = |workers, first| {
        let batches = numbers(13, 4).shuffle(9).workers(workers).batches(first..11);
        Vec::from_iter(
            batches.map(|batch| batch.map(|(indices, draws)| (indices, values(&draws))).unwrap()),
        )
    };
    let all = read(0, 0);
    assert!(all.len() == 11 && all[0].1 != all[4].1 && all[0].1 != all[1].1);
    assert!(read(1, 0) == all && read(3, 0) == all && read(20, 6) == all[6..]);
}

#[test]
fn workers_stay_two_batches_ahead_and_end_with_their_iterator() -> Result<()> {
    let (sender, read) = channel();
    let mut batches = Loader::new(Numbers(12, sender), 1)?.workers(2).batches(0..u64::MAX);
    batches.next().unwrap()?;
    let mut seen = Vec::from_iter(read.iter().take(5));
    drop(batches);
    // This ends only when every worker has let go of the data.
    seen.extend(read);
    seen.sort();
    assert_eq!(seen, [0, 1, 2, 3, 4]);
    Ok(())
}

#[test]
fn an_error_comes_in_its_place_and_a_panic_reaches_the_caller() {
    let outcomes = numbers(14, 1).workers(3).batches(12..15).map(|batch| batch.is_ok());
    assert!(outcomes.eq([true, false, true]));
    assert!(
        std::thread::spawn(|| numbers(16, 1).workers(2).batches(14..16).count()).join().is_err()
    );
}
