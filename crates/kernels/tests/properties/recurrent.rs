//! Both passes of each kind of cell, at sizes that are cut among threads.

use super::*;
use overdub_kernels::gemm::Matrix;
use overdub_kernels::recurrent::{Cell, forward, gradient, pack};

/// Each cell, its gates, and how many of those have weights.
const CELLS: [(Cell, usize, usize); 4] =
    [(Cell::Tanh, 1, 1), (Cell::Relu, 1, 1), (Cell::Gru, 4, 3), (Cell::Lstm, 4, 4)];

/// One unit's next hidden value and memory.
fn step(cell: Cell, gates: &[f64], memory: f64) -> [f64; 2] {
    let sigmoid = |gate: usize| 1.0 / (1.0 + (-gates[gate]).exp());
    match cell {
        Cell::Tanh => [gates[0].tanh(); 2],
        Cell::Relu => [gates[0].max(0.0); 2],
        Cell::Gru => {
            [(1.0 - sigmoid(1)) * (gates[3] + sigmoid(0) * gates[2]).tanh() + sigmoid(1) * memory;
                2]
        }
        Cell::Lstm => {
            let memory = sigmoid(1) * memory + sigmoid(0) * gates[2].tanh();
            [sigmoid(3) * memory.tanh(), memory]
        }
    }
}

/// Each step's hidden values, the last of those, and the last memory. `x` is the terms and the first state.
fn naive(
    (cell, count, _): (Cell, usize, usize),
    [steps, batch, units]: [usize; 3],
    is_reversed: bool,
    weights: &[f64],
    x: &[Vec<f64>; 3],
) -> [Vec<f64>; 3] {
    let (mut all, mut hidden, mut memory) =
        (vec![0.0; steps * batch * units], x[1].clone(), x[2].clone());
    for time in (0..steps).map(|done| if is_reversed { steps - 1 - done } else { done }) {
        let before = hidden.clone();
        for (at, (hidden, memory)) in hidden.iter_mut().zip(&mut memory).enumerate() {
            let (row, unit) = (at / units, at % units);
            let gates = (0..count).map(|gate| gate * units + unit).map(|gate| {
                let product =
                    before[row * units..][..units].iter().zip(weights.iter().skip(gate * units));
                product.map(|(x, w)| x * w).sum::<f64>()
                    + x[0][(time * batch + row) * count * units + gate]
            });
            [*hidden, *memory] = step(cell, &Vec::from_iter(gates), *memory);
            all[time * batch * units + at] = *hidden;
        }
    }
    [all, hidden, memory]
}

fn dot(a: &[Vec<f64>; 3], b: &[Vec<f64>; 3]) -> f64 {
    a.concat().iter().zip(b.concat()).map(|(a, b)| a * b).sum()
}

fn check(
    kind @ (cell, count, products): (Cell, usize, usize),
    sizes: [usize; 3],
    is_reversed: bool,
    threads: usize,
) {
    let [steps, batch, units] = sizes;
    let (state, weights) =
        (batch * units, Vec::from_iter(noise(products * units * units, 1).iter().map(|w| w / 4.0)));
    let arrays = |first: usize, seed| {
        [(first, seed), (state, seed + 1), (state, seed + 2)].map(|(len, seed)| noise(len, seed))
    };
    let (x, direction, dy) = (
        arrays(count * steps * state, 2),
        arrays(count * steps * state, 5),
        arrays(steps * state, 8),
    );
    let moved = |step: f64| {
        let at =
            [0, 1, 2].map(|i| x[i].iter().zip(&direction[i]).map(|(x, v)| x + step * v).collect());
        naive(kind, sizes, is_reversed, &weights, &at)
    };
    let (expected, slope) = (moved(0.0), (dot(&moved(1e-7), &dy) - dot(&moved(-1e-7), &dy)) / 2e-7);

    fn run<T: Float>(
        cell: Cell,
        is_reversed: bool,
        weights: &[f64],
        units: usize,
        [x, dy]: [&[Vec<f64>; 3]; 2],
    ) -> [Vec<T>; 2] {
        let ([x, dy], weights) =
            ([x, dy].map(|arrays| arrays.each_ref().map(|x| narrow::<T>(x))), narrow(weights));
        let matrix = Matrix::row_major(&weights, weights.len() / units, units).unwrap();
        let mut y =
            [&dy[0], &x[2], &dy[0], &x[0]].map(|like| vec![T::from_f64(f64::NAN); like.len()]);
        let (out, mut dx) = (y.each_mut().map(|y| &mut y[..]), x.clone());
        forward(&pack(cell, matrix, false).unwrap(), is_reversed, &x[0], [&x[1], &x[2]], out)
            .unwrap();
        let (given, out) = (dy.each_ref().map(|dy| &dy[..]), dx.each_mut().map(|dx| &mut dx[..]));
        gradient(&pack(cell, matrix, true).unwrap(), is_reversed, [&y[2], &y[3]], given, out)
            .unwrap();
        [y[..2].concat(), dx.concat()]
    }
    Machine::each(threads, || {
        let [y, dx] = run::<f64>(cell, is_reversed, &weights, units, [&x, &dy]);
        assert_close(&y, &[&expected[0][..], &expected[2]].concat());
        let ours: f64 = dx.iter().zip(direction.concat()).map(|(dx, v)| dx * v).sum();
        assert!((ours - slope).abs() < 1e-5 * (1.0 + slope.abs()));
        let [narrow_y, narrow_dx] = run::<f32>(cell, is_reversed, &weights, units, [&x, &dy]);
        assert_close(&narrow_y, &y);
        assert_close(&narrow_dx, &dx);
    });
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn both_passes_match_a_naive_loop_and_its_slope(
        kind in prop::sample::select(&CELLS[..]),
        sizes in (1..4usize, prop_oneof![Just(1), 2..40usize], prop_oneof![1..20usize, 20..300usize]),
        is_reversed: bool,
        threads in thread_counts(),
    ) {
        check(kind, sizes.into(), is_reversed, threads);
    }
}
