//! Convolutions of 8-bit levels, whose sums must be exact.

use super::conv::{Case, channels};
use super::*;
use overdub_kernels::conv::integer::{Destination, Requantization, Step, Weights, forward};
use overdub_kernels::quantize::{Grid, Values};

/// Whole numbers from 0 to 255.
fn levels(len: usize, seed: u64) -> Vec<u8> {
    noise(len, seed).into_iter().map(|value| ((value + 1.0) * 128.0) as u8).collect()
}

fn stored(levels: &[u8], grid: Grid) -> Vec<u8> {
    levels
        .iter()
        .map(|level| if grid.is_signed { level.wrapping_sub(128) } else { *level })
        .collect()
}

fn steps(levels: &[u8], grid: Grid) -> impl Iterator<Item = f64> {
    levels.iter().map(move |&level| f64::from(level) - f64::from(grid.zero))
}

fn nearest(value: f64, grid: Grid) -> u8 {
    ((value / f64::from(grid.scale)).round_ties_even() + f64::from(grid.zero)) as u8
}

/// Every scale is a power of two, so no rounding on the way can move a result to another level.
fn check(case: &Case, [x, w]: [Vec<u8>; 2], grid: Grid, has_zeros: bool, threads: usize) {
    let (problem, outputs, len) = (case.problem(), case.groups * case.channels[1], case.lens()[2]);
    let signed =
        |levels: &[u8]| Vec::from_iter(levels.iter().map(|level| (level ^ 128).cast_signed()));
    let (w, zeros) = (signed(&w), signed(&levels(outputs * usize::from(has_zeros), 3)));
    let weight = |(i, &level): (usize, &i8)| {
        f64::from(level) - f64::from(*zeros.get(i % outputs).unwrap_or(&0))
    };
    let arrays =
        [steps(&x, grid).collect(), w.iter().enumerate().map(weight).collect(), vec![0.0; len]];
    let [.., sums] = case.reference(&arrays);

    let scales = Vec::from_iter((0..outputs).map(|channel| 0.5f32.powi(8 + channel as i32 % 3)));
    let biases = Vec::from_iter((0..outputs).map(|channel| channel as f32 - 9.0));
    let (middle, last) =
        (Grid { scale: 2.0, zero: 40, is_signed: false }, Grid { scale: 4.0, zero: 3, ..grid });
    let residual = levels(len, 4);
    let value = |(i, (sum, term)): (usize, (&f64, f64))| {
        let affine = (*sum as f32 * scales[i % outputs] + biases[i % outputs]).into();
        let rounded = (f64::from(nearest(affine, middle)) - 40.0) * 2.0;
        (rounded + 2.0 * term * f64::from(grid.scale)).max(0.0)
    };
    let values = Vec::from_iter(sums.iter().zip(steps(&residual, grid)).enumerate().map(value));
    let floats =
        |levels: &[u8]| Vec::from_iter(steps(levels, grid).map(|steps| steps as f32 * grid.scale));
    let [x_floats, residual_floats] = [&x, &residual].map(|levels| floats(levels));
    let [x, residual] = [&x, &residual].map(|levels| stored(levels, grid));
    let steps = [
        Step::Round(middle),
        Step::Add(Values::Levels(&residual, grid)),
        Step::Add(Values::Floats(&residual_floats)),
        Step::Activate(Activation::Clamp([0.0, f64::INFINITY])),
    ];
    let how = Requantization { scales: &scales, biases: &biases, steps: &steps };

    Machine::each(threads, || {
        let weights = Weights::pack(&problem, &w, has_zeros).unwrap();
        let run = |x, to: Destination<'_>| forward(&problem, (x, grid), (&weights, &zeros), to);
        let (as_levels, as_floats) = (Values::Levels(&x, grid), Values::Floats(&x_floats));
        assert!(written(len, |out| run(as_levels, Destination::Sums(out))) == narrow::<i32>(&sums));
        assert!(
            written(len, |out| run(as_floats, Destination::Floats(how, out)))
                == narrow::<f32>(&values)
        );
        let expected =
            stored(&Vec::from_iter(values.iter().map(|&value| nearest(value, last))), last);
        assert!(
            written(len, |out| run(as_levels, Destination::Levels(how, out, last))) == expected
        );
    });
}

/// With a `spread` under 1, most of the input is near zero as activations are, and a little is anywhere.
fn check_noise(case: &Case, grid: Grid, spread: f64, has_zeros: bool, threads: usize) {
    let [x, w, _] = case.lens();
    let near = |(i, level): (usize, u8)| match i % 97 {
        0 | 1 if i % 3 == 0 => level,
        _ => (f64::from(grid.zero) + (f64::from(level) - f64::from(grid.zero)) * spread) as u8,
    };
    check(
        case,
        [levels(x, 1).into_iter().enumerate().map(near).collect(), levels(w, 2)],
        grid,
        has_zeros,
        threads,
    );
}

fn grids() -> impl Strategy<Value = Grid> {
    (any::<u8>(), any::<bool>()).prop_map(|(zero, is_signed)| Grid { scale: 0.25, zero, is_signed })
}

proptest! {
    #![proptest_config(config(80))]

    #[test]
    fn sums_and_what_follows_them_are_exact(
        batch in 0..3usize,
        groups in prop_oneof![3 => Just(1usize), 1 => 2..4usize],
        channels in [channels(), channels()],
        axes in Slide::axes(200, 3),
        grid in grids(),
        spread in prop::sample::select(&[0.15, 0.25, 0.45, 1.0][..]),
        has_zeros: bool,
        threads in thread_counts(),
    ) {
        check_noise(&Case { batch, groups, channels, axes }, grid, spread, has_zeros, threads);
    }
}

#[test]
fn layers_that_take_winograd_or_span_many_blocks_are_exact() {
    let cases = [
        Case::plain(1, [130, 150], &[Slide::new(14, 3, 1, 1); 2]),
        Case::plain(2, [129, 7], &[Slide::new(9, 3, 1, 0), Slide::new(83, 3, 1, 2)]),
        Case::plain(1, [3, 20], &[Slide::new(90, 7, 2, 3); 2]),
        Case::plain(1, [700, 400], &[Slide::new(70, 1, 1, 0)]),
    ];
    for (case, threads) in cases.iter().zip([1, 3, 16, 2]) {
        check_noise(case, Grid { scale: 0.5, zero: 7, is_signed: false }, 0.3, false, threads);
    }
}

#[test]
fn the_largest_levels_saturate_no_sum() {
    // With 128 channels, the sums of smaller weights just fit Winograd's algorithm.
    for inputs in [16, 128] {
        let case = Case::plain(1, [inputs, 5], &[Slide::new(12, 3, 1, 1); 2]);
        let [x, w, _] = case.lens();
        for (zero, level, weight) in [
            (0, 255, 0),
            (0, 255, 255),
            (255, 0, 0),
            (0, 255, 14),
            (0, 64, 0),
            (0, 65, 0),
            (0, 128, 0),
        ] {
            let grid = Grid { scale: 1.0, zero, is_signed: false };
            check(&case, [vec![level; x], vec![weight; w]], grid, false, 2);
        }
    }
}
