//! Random chains of views, against an array of positions that is rearranged by hand.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::*;

#[derive(Clone, Debug)]
struct Naive {
    shape: Vec<usize>,
    values: Vec<i64>,
}

impl Naive {
    /// The array of `shape` whose element at an index is this one's at `source(index)`.
    fn remap(&self, shape: Vec<usize>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Self {
        let indices = shape.iter().fold(vec![vec![]], |outer: Vec<Vec<usize>>, &size| {
            outer
                .iter()
                .flat_map(|index| (0..size).map(move |i| [&index[..], &[i]].concat()))
                .collect()
        });
        let flat = |index: Vec<usize>| {
            index.iter().zip(&self.shape).fold(0, |at, (i, size)| at * size + i)
        };
        Self {
            values: indices.into_iter().map(|index| self.values[flat(source(index))]).collect(),
            shape,
        }
    }
}

fn changed(values: &[usize], change: impl FnOnce(&mut Vec<usize>)) -> Vec<usize> {
    let mut values = values.to_vec();
    change(&mut values);
    values
}

/// Applies one view, chosen by three random numbers, to both.
fn view(x: &Tensor, naive: &Naive, [kind, p, q]: [usize; 3]) -> Result<(Tensor, Naive)> {
    let (shape, rank) = (&naive.shape, naive.shape.len());
    let (a, b) = (p % rank, q % rank);
    let reshaped = |shape: Vec<usize>| Ok((x.reshape(&shape)?, Naive { shape, ..naive.clone() }));
    match kind % 5 {
        0 => Ok((
            x.transpose(a, b)?,
            naive.remap(changed(shape, |s| s.swap(a, b)), |i| changed(&i, |i| i.swap(a, b))),
        )),
        1 => {
            let (start, step) = (q % (shape[a] + 1) / 2, q % 2 + 1);
            let shape = changed(shape, |s| s[a] = (s[a] - start).div_ceil(step));
            Ok((
                x.slice_by(a, start.., step)?,
                naive.remap(shape, |i| changed(&i, |i| i[a] = start + i[a] * step)),
            ))
        }
        2 if rank < 6 => {
            let shape = changed(shape, |s| s.insert(a, q % 3 + 1));
            Ok((
                x.unsqueeze(a)?.broadcast_to(&shape)?,
                naive.remap(shape, |i| changed(&i, |i| _ = i.remove(a))),
            ))
        }
        3 if a + 1 < rank => reshaped(changed(shape, |s| s[a] *= s.remove(a + 1))),
        _ => {
            let factor = (1..=q % 4 + 1).rev().find(|factor| shape[a] % factor == 0).unwrap();
            reshaped([&shape[..a], &[factor, shape[a] / factor], &shape[a + 1..]].concat())
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_chain_of_views_reads_adds_and_reduces_as_a_copy_does(
        shape in prop::collection::vec(prop_oneof![1 => Just(0usize), 30 => 1..7usize], 1..5),
        steps in prop::collection::vec([0..60usize, 0..60, 0..60], 0..7),
        reduced: u16,
    ) {
        let len = shape.iter().product::<usize>();
        let mut x = Tensor::arange(len)?.reshape(&shape)?;
        let mut naive = Naive { shape, values: (0..len as i64).collect() };
        for step in steps {
            (x, naive) = view(&x, &naive, step)?;
        }
        prop_assert_eq!((x.shape(), &x.to_vec::<i64>()?), (&naive.shape[..], &naive.values));
        let squares: Vec<_> = naive.values.iter().map(|value| value * value).collect();
        prop_assert_eq!((&x * Tensor::from_vec(naive.values.clone(), x.shape()))?.to_vec::<i64>()?, squares);

        let (axes, kept): (Vec<_>, Vec<_>) = (0..x.rank()).partition(|axis| reduced >> axis & 1 == 1);
        let order = [&kept[..], &axes].concat();
        let source = |index: Vec<usize>| (0..order.len()).map(|a| index[order.iter().position(|&o| o == a).unwrap()]).collect();
        let sorted = naive.remap(order.iter().map(|&axis| naive.shape[axis]).collect(), source);
        let [count, run] = [&kept, &axes].map(|axes| axes.iter().map(|&axis| naive.shape[axis]).product::<usize>());
        let sums: Vec<i64> = (0..count).map(|i| sorted.values[i * run..][..run].iter().sum()).collect();
        prop_assert_eq!(x.sum(axes)?.to_vec::<i64>()?, sums);
    }
}
