//! Pooling and its gradients.

use super::*;
use overdub_kernels::pool::{self, Divisor, Problem};

fn check<T: Float>(batch: usize, channels: usize, axes: &[Slide], threads: usize) {
    let taps = Slide::taps(axes);
    let problem =
        Problem::new(batch, channels, &axes.iter().map(Slide::window).collect::<Vec<_>>());
    assert_eq!(problem.is_err(), taps.iter().any(Vec::is_empty));
    let Ok(problem) = &problem else { return };

    // Few distinct values make ties common.
    let image = axes.iter().map(|axis| axis.input).product::<usize>() * channels;
    let mut x: Vec<_> = noise(batch * image, 1).iter().map(|x| (x * 4.0).floor() + 0.5).collect();
    x.iter_mut().step_by(101).skip(1).for_each(|x| *x = f64::NAN);
    x.iter_mut().step_by(7).for_each(|x| *x = f64::NEG_INFINITY);
    let (smooth, dy) = (noise(x.len(), 2), noise(batch * taps.len() * channels, 3));
    let [mut max, mut mean] = [0; 2].map(|_| vec![0.0; dy.len()]);
    let [mut max_grad, mut mean_grad] = [0; 2].map(|_| vec![0.0; x.len()]);
    for at in 0..dy.len() {
        let first = at / channels / taps.len() * image + at % channels;
        let window = &taps[at / channels % taps.len()];
        let window: Vec<_> = window.iter().map(|(_, pixel)| first + pixel * channels).collect();
        let better =
            |best: usize, &i: &usize| if x[i] > x[best] || x[i].is_nan() { i } else { best };
        let winner = window.iter().fold(window[0], better);
        max[at] = x[winner];
        max_grad[winner] += dy[at];
        for &i in &window {
            mean[at] += smooth[i] / window.len() as f64;
            mean_grad[i] += dy[at] / window.len() as f64;
        }
    }

    let [x, smooth, dy] = [x, smooth, dy].map(|values| narrow::<T>(&values));
    let by = Divisor::Unpadded;
    Machine::each(threads, || {
        assert_close(&written(dy.len(), |y| pool::max(problem, &x, y)), &max);
        assert_close(&written(dy.len(), |y| pool::average(problem, by, &smooth, y)), &mean);
        assert_close(&written(x.len(), |dx| pool::max_gradient(problem, &x, &dy, dx)), &max_grad);
        let ours = written(x.len(), |dx| pool::average_gradient(problem, by, &dy, dx));
        assert_close(&ours, &mean_grad);
    });
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn pooling_matches_a_naive_loop(
        batch in 0..3usize,
        channels in prop_oneof![1..4usize, 4..70usize],
        axes in Slide::axes(3000, 5),
        threads in thread_counts(),
    ) {
        check::<f32>(batch, channels, &axes, threads);
        check::<f64>(batch, channels, &axes, threads);
    }
}

#[test]
fn images_that_span_many_blocks_match_a_naive_loop() {
    check::<f32>(1, 40, &[Slide::new(75, 3, 2, 1); 2], 2);
    check::<f32>(1, 1, &[Slide::new(100_000, 3, 2, 1)], 2);
    check::<f32>(1, 9, &[Slide::new(30, 3, 1, 1); 3], 2);
}
