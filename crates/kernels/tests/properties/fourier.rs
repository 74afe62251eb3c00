//! Fourier transforms, against their sums.

use std::f64::consts::TAU;

use overdub_kernels::fourier::{Frames, Transform, transform};

use super::*;

proptest! {
    #![proptest_config(config(30))]

    #[test]
    fn a_one_sided_transform_matches_its_sum_and_inverts(length in 1..40usize, count in 1..300usize, threads in thread_counts()) {
        let (samples, bins) = (3 * (count - 1) + length, length / 2 + 1);
        let signal = noise(samples, 4);
        let frames = || signal.windows(length).step_by(3);
        let mut spectra = Vec::new();
        for frame in frames() {
            for bin in 0..bins {
                let angle = |at: usize| -TAU * (bin * at % length) as f64 / length as f64;
                let part = |wave: fn(f64) -> f64| (0..length).map(|at| frame[at] * wave(angle(at))).sum::<f64>();
                spectra.extend([part(f64::cos), part(f64::sin)]);
            }
        }
        let forward = Transform { length, is_inverse: false, is_one_sided: true };
        Machine::each(threads, || {
            let cut = Frames { count, len: length, step: 3 };
            let found = written(spectra.len(), |out| transform(&signal, [1, samples, 1], cut, None, forward, out));
            assert_close(&found, &spectra);
            let (whole, inverse) = (Frames { count: 1, len: bins, step: 0 }, Transform { is_inverse: true, ..forward });
            let back = written(count * length, |out| transform(&spectra, [count, bins, 2], whole, None, inverse, out));
            assert_close(&back, &Vec::from_iter(frames().flatten().copied()));
        });
    }
}
