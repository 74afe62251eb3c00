//! A depthwise convolution between 1×1 convolutions.

use super::conv::Case;
use super::*;
use overdub_kernels::conv::Filter;
use overdub_kernels::conv::separable::{Layer, accepts, forward};

fn check(
    batch: usize,
    [inputs, middle, outputs]: [usize; 3],
    axes: [Slide; 2],
    has: [bool; 2],
    threads: usize,
) {
    let pointwise = |channels, sizes: [usize; 2]| {
        Case::plain(batch, channels, &sizes.map(|size| Slide::new(size, 1, 1, 0)))
    };
    let cases = [
        has[0].then(|| pointwise([inputs, middle], axes.map(|axis| axis.input))),
        Some(Case { batch, groups: middle, channels: [1, 1], axes: axes.to_vec() }),
        has[1].then(|| pointwise([middle, outputs], axes.map(|axis| Slide::taps(&[axis]).len()))),
    ];
    let input = cases.iter().flatten().next().unwrap().noise()[0].clone();
    let (mut expected, mut layers) = (input.clone(), [None, None, None]);
    for (index, case) in
        cases.iter().enumerate().filter_map(|(index, case)| Some((index, case.as_ref()?)))
    {
        let ([_, weights, residual], channels) = (case.noise(), case.groups * case.channels[1]);
        let (bias, (_, activation, function)) =
            (noise(channels, 4), AFTER_BIAS[(index + middle) % 3]);
        let [.., sums] = case.reference(&[expected, weights.clone(), residual.clone()]);
        let added = |i: usize| bias[i % channels] + if index == 2 { residual[i] } else { 0.0 };
        expected = sums.iter().enumerate().map(|(i, sum)| function(sum + added(i))).collect();
        layers[index] = Some((
            case.problem(),
            [weights, bias, residual].map(|x| narrow::<f32>(&x)),
            activation,
        ));
    }
    Machine::each(threads, || {
        for precision in precisions() {
            let problems =
                layers.each_ref().map(|layer| Some(layer.as_ref()?.0.clone().precision(precision)));
            let filters =
                layers.each_ref().map(|layer| layer.as_ref().map(|layer| Filter::new(&layer.1[0])));
            let layers = std::array::from_fn(|index| {
                let (_, [_, bias, residual], activation) = layers[index].as_ref()?;
                let residual = (index == 2).then_some(&residual[..]);
                let epilogue =
                    Epilogue { bias: Some(&bias[..]), residual, activation: *activation };
                Some(Layer {
                    problem: problems[index].as_ref()?,
                    filter: filters[index].as_ref()?,
                    epilogue,
                })
            });
            assert!(accepts(layers.map(|layer| Some(layer?.problem))));
            assert_close_at(
                precision,
                &written(expected.len(), |out| forward(&narrow(&input), layers, out)),
                &expected,
            );
        }
    });
}

fn axes() -> impl Strategy<Value = Slide> {
    let kinds = [[3, 1, 1], [3, 2, 1], [3, 1, 2], [5, 1, 1], [5, 2, 1], [5, 1, 3], [7, 1, 1]];
    (prop::sample::select(kinds.to_vec()), 0..30usize, [0..3usize, 0..3]).prop_map(
        |([size, stride, dilation], extra, padding)| {
            let least = (size - 1) * dilation + 1 + stride - padding[0] - padding[1].min(1);
            Slide { input: least + extra, size, stride, dilation, padding }
        },
    )
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn blocks_match_their_layers_one_after_another(
        batch in 1..3usize,
        channels in [1..30usize, 1..150, 1..40],
        axes in [axes(), axes()],
        has: [bool; 2],
        threads in thread_counts(),
    ) {
        check(batch, channels, axes, has, threads);
    }
}

#[test]
fn blocks_too_large_to_hold_at_once_match_too() {
    for (stride, threads) in [(1, 1), (2, 2), (1, 16)] {
        check(
            1,
            [5, 70, 9],
            [Slide::new(60, 3, stride, 1), Slide::new(150, 3, stride, 1)],
            [true; 2],
            threads,
        );
        check(
            2,
            [5, 40, 9],
            [Slide::new(50, 5, stride, 2), Slide::new(150, 5, stride, 2)],
            [true, false],
            threads,
        );
    }
}
