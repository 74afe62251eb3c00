//! The three passes of convolution.

use super::*;
use overdub_kernels::conv::{self, Algorithm, Filter, Problem};

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub(super) batch: usize,
    pub(super) groups: usize,
    /// The input and output channels of one group.
    pub(super) channels: [usize; 2],
    pub(super) axes: Vec<Slide>,
}

/// The input, weights and output gradient, or the gradients of the first two and the output.
type Arrays = [Vec<f64>; 3];

impl Case {
    pub(super) fn plain(batch: usize, channels: [usize; 2], axes: &[Slide]) -> Self {
        Self { batch, groups: 1, channels, axes: axes.to_vec() }
    }

    pub(super) fn problem(&self) -> Problem {
        let windows: Vec<_> = self.axes.iter().map(Slide::window).collect();
        let channels = self.channels.map(|channels| channels * self.groups);
        Problem::new(self.batch, channels, self.groups, &windows).unwrap()
    }

    pub(super) fn lens(&self) -> [usize; 3] {
        let product = |of: fn(&Slide) -> usize| self.axes.iter().map(of).product::<usize>();
        let [inputs, outputs] = self.channels;
        [
            self.batch * product(|axis| axis.input) * inputs,
            product(|axis| axis.size) * inputs * outputs,
            self.batch * Slide::taps(&self.axes).len() * outputs,
        ]
        .map(|len| len * self.groups)
    }

    pub(super) fn noise(&self) -> Arrays {
        let [x, w, dy] = self.lens();
        [noise(x, 1), noise(w, 2), noise(dy, 3)]
    }

    pub(super) fn reference(&self, [x, w, dy]: &Arrays) -> Arrays {
        let [mut dx, mut dw, mut y] = self.lens().map(|len| vec![0.0; len]);
        let [inputs, outputs] = self.channels;
        let (all_in, all_out) = (inputs * self.groups, outputs * self.groups);
        let windows = Slide::taps(&self.axes);
        for (at, y) in y.iter_mut().enumerate() {
            let (pixel, out) = (at / all_out, at % all_out);
            let image = pixel / windows.len() * (x.len() / self.batch);
            for &(tap, source) in &windows[pixel % windows.len()] {
                for channel in 0..inputs {
                    let from = image + source * all_in + out / outputs * inputs + channel;
                    let weight = (tap * inputs + channel) * all_out + out;
                    *y += x[from] * w[weight];
                    dx[from] += dy[at] * w[weight];
                    dw[weight] += dy[at] * x[from];
                }
            }
        }
        [dx, dw, y]
    }

    fn check(&self, arrays: &Arrays, threads: usize) {
        self.check_against(arrays, &self.reference(arrays), threads);
    }

    fn check_against(&self, arrays: &Arrays, expected: &Arrays, threads: usize) {
        Machine::each(threads, || {
            self.compare::<f32>(arrays, expected, Precision::Full);
            self.compare::<f64>(arrays, expected, Precision::Full);
        });
    }

    pub(super) fn compare<T: Float>(
        &self,
        arrays: &Arrays,
        [dx, dw, y]: &Arrays,
        precision: Precision,
    ) {
        let [x, w, dy] = arrays.each_ref().map(|array| narrow::<T>(array));
        let kept = Filter::kept(&w).unwrap();
        for algorithm in self.problem().algorithms() {
            // Shown only with a failure.
            println!("{algorithm}");
            let problem = &self.problem().precision(precision).force(algorithm).unwrap();
            // A tiled algorithm hands over only when it meets a value that isn't finite.
            let ran = |ran: Algorithm| {
                assert!(ran == algorithm || arrays.concat().iter().any(|x| !x.is_finite()))
            };
            for (filter, after_bias) in
                [&Filter::new(&w), &kept].into_iter().zip(&AFTER_BIAS[self.batch % 2..])
            {
                assert_epilogue(*after_bias, y, self.groups * self.channels[1], |epilogue, y| {
                    conv::forward(problem, &x, filter, epilogue, y).map(ran)
                });
                assert_close(
                    &written(dx.len(), |dx| {
                        conv::input_gradient(problem, &dy, filter, dx).map(ran)
                    }),
                    dx,
                );
            }
            assert_close(
                &written(dw.len(), |dw| conv::weight_gradient(problem, &x, &dy, dw).map(ran)),
                dw,
            );
        }
    }
}

pub(super) fn channels() -> impl Strategy<Value = usize> {
    prop_oneof![1..5usize, 5..40usize, Just(16), Just(64), Just(81)]
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn every_pass_matches_a_naive_loop(
        batch in 0..4usize,
        groups in prop_oneof![3 => Just(1usize), 1 => 2..4usize],
        channels in [channels(), channels()],
        axes in Slide::axes(400, 4),
        threads in thread_counts(),
    ) {
        let case = Case { batch, groups, channels, axes };
        case.check(&case.noise(), threads);
    }

    #[test]
    fn unstrided_passes_match_a_naive_loop(
        batch in 1..3usize,
        groups in prop_oneof![3 => Just(1usize), 1 => 2..4usize],
        channels in [channels(), channels()],
        axes in prop_oneof![4 => Slide::axes(300, 3), 2 => Slide::axes(200, 7), 1 => Slide::axes(30, 1)],
        threads in thread_counts(),
    ) {
        let axes = axes.iter().map(|&axis| Slide { stride: 1, dilation: 1, ..axis }).collect();
        let case = Case { batch, groups, channels, axes };
        case.check(&case.noise(), threads);
    }

    #[test]
    fn depthwise_passes_match_a_naive_loop(
        batch in 1..4usize,
        groups in 1..70usize,
        multiplier in prop_oneof![3 => Just(1usize), 1 => 2..4usize],
        axes in Slide::axes(900, 5),
        threads in thread_counts(),
    ) {
        let case = Case { batch, groups, channels: [1, multiplier], axes };
        case.check(&case.noise(), threads);
    }
}

#[test]
fn layers_that_span_many_blocks_match_a_naive_loop() {
    let cases = [
        Case::plain(2, [3, 20], &[Slide::new(90, 7, 2, 3); 2]),
        Case::plain(3, [200, 300], &[Slide::new(7, 3, 1, 1); 2]),
        Case::plain(1, [5, 7], &[Slide::new(20_000, 9, 4, 4)]),
        Case::plain(1, [4, 6], &[Slide::new(24, 3, 2, 1); 3]),
        Case::plain(3, [20, 70], &[Slide::new(45, 3, 1, 1); 2]),
        Case::plain(2, [17, 18], &[Slide::new(32, 11, 1, 5); 2]),
        Case::plain(1, [3, 5], &[Slide::new(5000, 25, 1, 12)]),
        Case::plain(2, [130, 70], &[Slide::new(25, 1, 1, 0); 2]),
    ];
    for case in cases {
        let arrays = case.noise();
        let expected = case.reference(&arrays);
        for threads in [1, 64] {
            case.check_against(&arrays, &expected, threads);
        }
    }
}

#[test]
fn one_nan_reaches_only_the_nine_outputs_around_it() {
    let case = Case::plain(1, [1, 1], &[Slide::new(8, 3, 1, 1); 2]);
    let mut arrays = [vec![0.0; 64], vec![1.0; 9], vec![1.0; 64]];
    arrays[0][3 * 8 + 3] = f64::NAN;
    assert_eq!(case.reference(&arrays)[2].iter().filter(|y| y.is_nan()).count(), 9);
    case.check(&arrays, 2);
}

#[test]
fn an_infinity_stays_one_under_every_algorithm() {
    let case = Case::plain(1, [3, 20], &[Slide::new(9, 3, 1, 1); 2]);
    let mut arrays = case.noise();
    (arrays[0][40 * 3], arrays[2][40 * 20 + 17]) = (f64::INFINITY, f64::NEG_INFINITY);
    case.check(&arrays, 2);
}

/// A layer that takes Winograd's algorithm for learned weights, and one that takes the FFT.
fn tiled_cases() -> [Case; 2] {
    [
        Case::plain(1, [64, 64], &[Slide::new(24, 3, 1, 1); 2]),
        Case::plain(1, [32, 32], &[Slide::new(600, 13, 1, 6)]),
    ]
}

#[test]
fn stencils_leave_zeros_and_whole_numbers_exact() {
    fn check<T: Float>(case: &Case, arrays: &Arrays, [dx, _, y]: &Arrays) {
        let (problem, [x, w, dy]) = (&case.problem(), arrays.each_ref().map(|x| narrow::<T>(x)));
        for filter in &[Filter::new(&w), Filter::kept(&w).unwrap()] {
            let forward =
                |out: &mut [T]| conv::forward(problem, &x, filter, Epilogue::default(), out);
            let backward = |out: &mut [T]| conv::input_gradient(problem, &dy, filter, out);
            assert!(written(y.len(), |out| forward(out).map(drop)) == narrow(y));
            assert!(written(dx.len(), |out| backward(out).map(drop)) == narrow(dx));
        }
    }
    // Each weight, from its index and its output channel.
    let stencils: [fn(usize, usize) -> f64; 4] = [
        |index, _| (index % 255) as f64 - 127.0,
        |_, _| 1.0 / 9.0,
        |index, _| (index % 7) as f64 / 273.0,
        |index, channel| (index % 3) as f64 * (channel as f64 + 0.5).sqrt(),
    ];
    for (case, stencil) in tiled_cases().iter().flat_map(|case| stencils.map(|x| (case, x))) {
        let [x, w, dy] = case.lens();
        let spike = |len: usize| Vec::from_iter((0..len).map(|i| f64::from(i == len / 2 + 200)));
        let weights = (0..w).map(|index| stencil(index, index % case.channels[1]));
        let arrays = [spike(x), weights.collect(), spike(dy)];
        let expected = case.reference(&arrays);
        Machine::each(2, || {
            check::<f32>(case, &arrays, &expected);
            check::<f64>(case, &arrays, &expected);
        });
    }
}

#[test]
fn learned_quantised_and_zero_weights_keep_the_tiled_algorithms() {
    for case in tiled_cases() {
        let (problem, [x, learned, y]) = (case.problem(), case.noise());
        let quantised = learned.iter().map(|weight| (weight * 127.0).round() / 127.0).collect();
        let mut mostly_dead = learned.clone();
        mostly_dead[..learned.len() / 2].fill(0.0);
        for weights in [vec![0.0; learned.len()], quantised, mostly_dead, learned] {
            let (x, weights) = (narrow::<f32>(&x), narrow(&weights));
            let (filter, mut y) = (Filter::new(&weights), narrow(&y));
            Machine::each(2, || {
                let ran =
                    conv::forward(&problem, &x, &filter, Epilogue::default(), &mut y).unwrap();
                let name = ran.to_string();
                assert!(
                    name.starts_with("winograd") || name.starts_with("fft"),
                    "{problem}: {name}"
                );
            });
        }
    }
}

#[test]
fn impossible_sizes_are_refused() {
    let problem =
        |batch, channels, groups, window| Problem::new(batch, channels, groups, &[window; 2]);
    let fine = Window::new(3, 3);
    assert!(problem(1, [2, 2], 1, Window::new(3, 4)).is_err());
    assert!(problem(1, [2, 2], 1, fine.stride(0)).is_err());
    assert!(problem(1, [2, 2], 1, fine.dilation(usize::MAX)).is_err());
    assert!(problem(1, [2, 2], 1, fine.padding(usize::MAX, 1)).is_err());
    assert!(problem(usize::MAX / 2, [2, 2], 1, fine).is_err());
    assert!(problem(1, [2, 2], 0, fine).is_err());
    assert!(problem(1, [4, 3], 2, fine).is_err());
    let valid = problem(1, [1, 1], 1, fine).unwrap();
    assert!(
        conv::forward(
            &valid,
            &[0.0f32; 9],
            &Filter::new(&[0.0; 8]),
            Epilogue::default(),
            &mut [0.0]
        )
        .is_err()
    );
    assert!(valid.force(Algorithm::Pointwise).is_err());
}
