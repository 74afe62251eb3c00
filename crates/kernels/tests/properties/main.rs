//! Seeded property tests of the fast kernels against naive `f64` loops, on simulated machines.

mod attention;
mod conv;
mod elementwise;
mod filter;
mod fourier;
mod functions;
mod gemm;
mod integer;
mod narrow;
mod norm;
mod pool;
mod recurrent;
mod reduce;
mod rounded;
mod rows;
mod separable;
mod subnormal;
mod threads;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use overdub_kernels::elementwise::activation::Activation;
use overdub_kernels::gemm::{Precision, has_fast_bf16};
use overdub_kernels::simulation::{Machine, poisoned};
use overdub_kernels::{Buffer, Epilogue, Float, Number, Window};

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(20);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

fn thread_counts() -> impl Strategy<Value = usize> {
    prop::sample::select(&[1, 2, 3, 16][..])
}

/// Values in `[-1, 1)` that `f32` holds exactly, from a generator that is not under test.
fn noise(len: usize, seed: u64) -> Vec<f64> {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f64 / f64::from(1 << 23) - 1.0
    };
    (0..len).map(|_| next()).collect()
}

fn narrow<T: Number>(values: &[f64]) -> Vec<T> {
    values.iter().map(|&value| T::from_f64(value)).collect()
}

/// What `kernel` writes to an output that starts out as NaNs.
fn written<T: Number>(
    len: usize,
    kernel: impl FnOnce(&mut [T]) -> overdub_kernels::Result<()>,
) -> Vec<T> {
    let mut out = poisoned(Buffer::new(len).unwrap());
    kernel(&mut out).unwrap();
    out.to_vec()
}

/// Checks ‖ours − reference‖ / ‖reference‖, or ‖ours‖ if that is zero, and that both are non-finite in the same places.
#[track_caller]
fn assert_close<T: Float>(ours: &[T], reference: &[f64]) {
    assert_close_at(Precision::Full, ours, reference);
}

/// The precisions that differ on the simulated machine.
fn precisions() -> impl Iterator<Item = Precision> {
    [Precision::Full].into_iter().chain(has_fast_bf16().then_some(Precision::Bf16))
}

/// [`assert_close`], for the results of products at this precision.
#[track_caller]
fn assert_close_at<T: Float>(precision: Precision, ours: &[T], reference: &[f64]) {
    let tolerance = match (size_of::<T>(), precision) {
        (8, _) => 1e-12,
        (_, Precision::Full) => 2e-5,
        _ => 1e-2,
    };
    let machine = Machine::simulated();
    assert_eq!(ours.len(), reference.len());
    let (mut error, mut norm) = (0.0, 0.0);
    for (i, (ours, &reference)) in
        ours.iter().map(|value| value.to_f64()).zip(reference).enumerate()
    {
        if reference.is_finite() && ours.is_finite() {
            (error, norm) = (error + (ours - reference).powi(2), norm + reference.powi(2));
        } else {
            let same = ours == reference || (ours.is_nan() && reference.is_nan());
            assert!(same, "element {i} is {ours}, not {reference}, on {machine:?}");
        }
    }
    let (error, norm) = (f64::sqrt(error), f64::sqrt(norm));
    assert!(
        error <= tolerance * if norm > 0.0 { norm } else { 1.0 },
        "relative error {:e} on {machine:?}",
        error / norm
    );
}

/// Whether there is a residual, an activation, and that activation written out.
type AfterBias = (bool, Option<Activation>, fn(f64) -> f64);

/// None, one that stays in registers, and one that doesn't.
const AFTER_BIAS: [AfterBias; 3] = [
    (false, None, |x| x),
    (true, Some(Activation::Clamp([-1.0, 40.0])), |x| x.clamp(-1.0, 40.0)),
    (true, Some(Activation::LeakyRelu(0.5)), |x| if x > 0.0 { x } else { 0.5 * x }),
];

/// Checks a kernel with a bias, and then the rest of an epilogue.
#[track_caller]
fn assert_epilogue<T: Float>(
    (has_residual, activation, function): AfterBias,
    sums: &[f64],
    columns: usize,
    kernel: impl FnOnce(Epilogue<'_, T>, &mut [T]) -> overdub_kernels::Result<()>,
) {
    let (bias, residual) = (noise(columns, 4), noise(sums.len(), 5));
    let (narrow_bias, narrow_residual) = (narrow(&bias), narrow(&residual));
    let epilogue = Epilogue {
        bias: Some(&narrow_bias),
        residual: has_residual.then_some(&narrow_residual),
        activation,
    };
    let added = |i: usize| bias[i % columns] + if has_residual { residual[i] } else { 0.0 };
    let expected = sums.iter().enumerate().map(|(i, sum)| function(sum + added(i)));
    assert_close(&written(sums.len(), |out| kernel(epilogue, out)), &Vec::from_iter(expected));
}

/// One axis of a sliding window, with its geometry worked out the slow way.
#[derive(Clone, Copy, Debug)]
struct Slide {
    input: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
}

impl Slide {
    fn new(input: usize, size: usize, stride: usize, padding: usize) -> Self {
        Self { input, size, stride, dilation: 1, padding: [padding; 2] }
    }

    /// One to three axes whose windows fit, with about `pixels` input pixels at most.
    fn axes(pixels: usize, sizes: usize) -> impl Strategy<Value = Vec<Self>> {
        (1..=3usize).prop_flat_map(move |count| {
            let longest = (pixels as f64).powf(1.0 / count as f64) as usize;
            let mostly_one = || prop_oneof![3 => Just(1usize), 2 => 2..=3usize];
            let axis = (1..=longest, 1..=sizes, mostly_one(), mostly_one(), [0..=3usize, 0..=3])
                .prop_map(|(input, size, stride, dilation, padding)| {
                    let least = ((size - 1) * dilation + 1).saturating_sub(padding[0] + padding[1]);
                    Self { input: input.max(least), size, stride, dilation, padding }
                });
            prop::collection::vec(axis, count)
        })
    }

    fn window(&self) -> Window {
        let window = Window::new(self.input, self.size).stride(self.stride).dilation(self.dilation);
        window.padding(self.padding[0], self.padding[1])
    }

    /// For every output pixel of one image, each tap's index and input pixel, outside the padding.
    fn taps(axes: &[Self]) -> Vec<Vec<(usize, usize)>> {
        axes.iter().fold(vec![vec![(0, 0)]], |outer, axis| {
            let [before, after] = axis.padding;
            let fits = |start: &usize| {
                start + (axis.size - 1) * axis.dilation < before + axis.input + after
            };
            let window = |outer: &[(usize, usize)], start: usize| {
                let taps =
                    outer.iter().flat_map(|&outer| (0..axis.size).map(move |tap| (outer, tap)));
                let inside = taps.filter_map(|((index, pixel), tap)| {
                    let at = (start + tap * axis.dilation).checked_sub(before)?;
                    (at < axis.input).then_some((index * axis.size + tap, pixel * axis.input + at))
                });
                inside.collect()
            };
            let starts = (0..).step_by(axis.stride).take_while(fits);
            outer
                .iter()
                .flat_map(|outer| starts.clone().map(|start| window(outer, start)))
                .collect()
        })
    }
}
