//! Fourier transforms, against their sums.

use std::f64::consts::TAU;

use overdub_kernels::fourier::{Frames, Kind, Transform, transform};

use super::*;

/// The transform of one frame, from its definition.
fn summed(frame: &[f64], Transform { kind, length, scale }: Transform) -> Vec<f64> {
    let sample = |at: usize| match kind {
        Kind::RealForward | Kind::Power => [frame[at], 0.0],
        Kind::RealInverse if 2 * at > length => {
            [frame[2 * (length - at)], -frame[2 * (length - at) + 1]]
        }
        _ => [frame[2 * at], frame[2 * at + 1]],
    };
    let turn = if matches!(kind, Kind::Inverse | Kind::RealInverse) { TAU } else { -TAU };
    let sum = |frequency: usize| {
        (0..length).fold([0.0; 2], |[re, im], at| {
            let (sine, cosine) =
                (turn * (frequency * at % length) as f64 / length as f64).sin_cos();
            let [a, b] = sample(at).map(|part| part * scale);
            [re + a * cosine - b * sine, im + a * sine + b * cosine]
        })
    };
    match kind {
        Kind::Forward | Kind::Inverse => (0..length).flat_map(sum).collect(),
        Kind::RealForward => (0..=length / 2).flat_map(sum).collect(),
        Kind::RealInverse => (0..length).map(|at| sum(at)[0]).collect(),
        Kind::Power => (0..=length / 2).map(sum).map(|[re, im]| re * re + im * im).collect(),
    }
}

const KINDS: [Kind; 5] =
    [Kind::Forward, Kind::Inverse, Kind::RealForward, Kind::RealInverse, Kind::Power];

/// Checks two signals of `count` frames each, in both precisions.
fn check(asked: Transform, count: usize, hop: usize, threads: usize) {
    let frame_len = asked.sizes()[0];
    let frames = Frames { signal_len: frame_len + hop * count - 1, hop };
    let (signals, window) = (noise(2 * frames.signal_len, 4), noise(frame_len, 5));
    let weighted = |frame: &[f64]| Vec::from_iter(frame.iter().zip(&window).map(|(x, w)| x * w));
    let all = signals.chunks(frames.signal_len).flat_map(|x| x.windows(frame_len).step_by(hop));
    let expected = Vec::from_iter(all.flat_map(|frame| summed(&weighted(frame), asked)));
    let [single_signals, single_window] = [&signals, &window].map(|x| narrow::<f32>(x));
    Machine::each(threads, || {
        let len = expected.len();
        let double = written(len, |out| transform(&signals, frames, Some(&window), asked, out));
        assert_close(&double, &expected);
        let single = written(len, |out| {
            transform(&single_signals, frames, Some(&single_window), asked, out)
        });
        assert_close(&single, &expected);
    });
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn each_kind_matches_its_sum(kind in 0..5usize, length in 1..130usize, count in 1..20usize, hop in 1..9usize) {
        check(Transform { kind: KINDS[kind], length, scale: (length as f64).sqrt().recip() }, count, hop, 1);
    }
}

#[test]
fn long_frames_and_many_frames_match_their_sums() {
    for (length, count) in [(840, 1), (1009, 1), (12, 1500)] {
        for kind in KINDS {
            check(Transform { kind, length, scale: (length as f64).sqrt().recip() }, count, 3, 3);
        }
    }
}
