//! Bounds that nothing escapes, and that are tight enough to certify a classifier.

use overdub::contexts::intervals::bounds;
use overdub::ops::{Attend, Pool};
use overdub::optim::Adam;
use overdub::vision::{Dataset, Split};

use crate::*;

type Function = fn(&Tensor) -> Result<Tensor>;

/// Points in the box, of which half are corners. A result in `f64` stands for the exact one.
#[track_caller]
fn assert_enclosed(
    name: &str,
    low: &Tensor,
    high: &Tensor,
    function: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let (least, most) = bounds(low, high, &function)?;
    let (least, most) = (values(&least), values(&most));
    for seed in 0..20 {
        let shares = Generator::new(seed).scope(|| random::uniform(low.shape(), DType::F32))?;
        let shares = if seed % 2 == 0 { shares.round()? } else { shares };
        let x = (low + (high - low) * shares)?.maximum(low)?.minimum(high)?;
        for y in [function(&x)?, function(&x.cast(DType::F64)?)?] {
            for (at, y) in values(&y).into_iter().enumerate().filter(|(_, y)| !y.is_nan()) {
                assert!(
                    least[at] <= y && y <= most[at],
                    "{name}: {y} escapes {}..{}",
                    least[at],
                    most[at]
                );
            }
        }
    }
    Ok(())
}

fn like(x: &Tensor, seed: u64, shape: &[usize]) -> Result<Tensor> {
    normal(seed, shape).cast(x.dtype())
}

#[rustfmt::skip]
const FUNCTIONS: &[(&str, Function)] = &[
    ("arithmetic", |x| (x * x.flip(3))? - (x / 3)? + x.square()?),
    ("quotients", |x| (1.0 / x)? + x.flip(2)? / (x.abs()? + 1)),
    ("powers", |x| ops::stack([x.pow(2)?, x.pow(3)?, x.pow(-1)?, x.pow(-2)?, x.pow(0.5)?, x.pow(0)?, x.abs()?.pow(x)?], 0)),
    ("functions", |x| ops::stack([Tensor::exp, Tensor::log, Tensor::expm1, Tensor::log1p, Tensor::sqrt, Tensor::tanh, Tensor::erf].map(|f| f(x).unwrap()), 0)),
    ("waves", |x| ops::stack([x.sin()?, x.cos()?, (x * 64)?.sin()?], 0)),
    ("steps", |x| ops::stack([x.floor()?, x.sign()?, x.ceil()?, x.round()?, x.clamp(-1, 1)?, x.cast(DType::I32)?.cast(x.dtype())?], 0)),
    ("activations", |x| ops::stack([Tensor::sigmoid, Tensor::silu, Tensor::gelu, Tensor::gelu_tanh, Tensor::softplus, Tensor::mish, Tensor::selu, Tensor::hard_swish, Tensor::tanh_shrink].map(|f| f(x).unwrap()), 0)),
    ("falling slopes", |x| x.leaky_relu(-0.5)? + x.elu(-1.0)),
    ("choices", |x| x.lt(x.flip(3)?)?.select(&x.exp()?, x.ne(0)?.select(&(-x)?, 7)?)),
    ("reductions", |x| ops::stack([x.sum(3)?, x.mean(3)?, x.max(3)?, x.min(3)?, x.prod(3)?, x.var(3, 1)?, x.norm(3)?, x.logsumexp(3)?], 0)),
    ("softmax", |x| ops::stack([x.softmax(1)?, x.log_softmax(3)?], 0)),
    ("a mask", |x| (x + like(x, 1, &[12])?.gt(0)?.cast(x.dtype())?.log())?.softmax(3)),
    ("products", |x| x.matmul(x)? + like(x, 1, &[12, 12])?.matmul(x)? + ops::linear(x, &like(x, 2, &[12, 12])?, Some(&like(x, 3, &[12])?))?),
    ("convolution", |x| ops::conv_with_bias(x, &like(x, 1, &[8, 8, 3, 3])?, Some(&like(x, 2, &[8])?), &Conv::new().padding(1))),
    ("transposed", |x| ops::conv_transpose(x, &like(x, 1, &[8, 2, 3, 3])?, &Conv::new().stride(2), 1)),
    ("pooling", |x| ops::max_pool(x, &Pool::new(3).padding(1))? + ops::avg_pool(x, &Pool::new(3).padding(1))),
    ("layer norm", |x| ops::layer_norm(x, &like(x, 1, &[12])?, None, 1e-5)),
    ("attention", |x| ops::attention(x, x, x, None, &Attend::new().causal())),
    ("resizing", |x| ops::resize(x, [5, 20], ops::Resize::linear())),
    ("a gradient", |x| grad(x, |x| x.tanh()?.matmul(x)?.relu()?.sum_all())),
];

#[test]
fn no_sampled_point_escapes_even_from_a_box_of_no_width() -> Result<()> {
    let centre = (normal(0, [1, 8, 12, 12]) * 2)?;
    for (name, function) in FUNCTIONS {
        for radius in [0.0, 1e-6, 0.1, 2.0] {
            assert_enclosed(name, &(&centre - radius)?, &(&centre + radius)?, function)?;
        }
        let (low, high) = bounds(&centre, &centre, function)?;
        let widths = values(&((&high - &low)? / (high.abs()? + 1))?);
        assert!(
            widths.iter().filter(|&&width| width < 0.05).count() * 5 > widths.len() * 4,
            "{name} is loose"
        );
    }
    Ok(())
}

#[test]
fn an_imported_network_is_bounded() -> Result<()> {
    let (net, x) = (small_network()?, normal(0, [2, 2, 8, 8]));
    let model = imported(&x, |x| net.forward(x))?;
    let run = |x: &Tensor| model.forward(&x.cast(DType::F32)?);
    assert_enclosed("the network", &(&x - 0.01)?, &(&x + 0.01)?, run)
}

#[test]
fn what_has_no_rule_is_refused_by_name() {
    let run = |function: Function| bounds(&vector(&[0.0, 1.0]), &vector(&[2.0, 3.0]), function);
    assert_refused(
        run(|x| x.argmax(0)),
        ErrorKind::Unsupported,
        &["`argmax` of these inputs has no rule for bounds"],
    );
    assert_refused(run(|x| x.fmod(2)), ErrorKind::Unsupported, &["`rem`"]);
    assert_refused(run(|x| x.cast(DType::I32)? * 2), ErrorKind::Unsupported, &["`mul`"]);
    assert_refused(run(|x| x.cast(DType::F16)), ErrorKind::Unsupported, &["16 bits"]);
    assert_refused(
        run(|x| within(overdub::optim::Autocast::new(DType::BF16)?, || x.matmul(x))),
        ErrorKind::Unsupported,
        &["16 bits"],
    );
    assert_refused(
        run(|x| if x.sum(0)?.item::<f32>()? > 2.0 { x.exp() } else { x.sin() }),
        ErrorKind::Captured,
        &[],
    );
}

fn tensors(split: &Split) -> Result<(Tensor, Tensor)> {
    let mut names = Vec::from_iter(split.examples().filter_map(|example| example.label()));
    names.sort_unstable();
    names.dedup();
    let images = split
        .examples()
        .map(|example| example.picture()?.pixels()?.at(0, 0)?.flatten(0))
        .collect::<Result<Vec<_>>>()?;
    let labels = Vec::from_iter(
        split
            .examples()
            .map(|example| names.binary_search(&example.label().unwrap()).unwrap() as i64),
    );
    Ok((
        (ops::stack(images, 0)?.cast(DType::F32)? / 255)?,
        Tensor::from_vec(labels, [split.len()])?,
    ))
}

#[test]
fn a_classifier_that_is_trained_on_its_bounds_is_certified_on_most_test_images() -> Result<()> {
    const EPSILON: f64 = 0.05;
    let data = Dataset::fashion_mnist_sample()?;
    let ((images, labels), (test_images, test_labels)) =
        (tensors(data.train().unwrap())?, tensors(data.scored())?);
    let ball = |x: &Tensor, radius: f64| {
        Result::<_>::Ok(((x - radius)?.clamp(0, 1)?, (x + radius)?.clamp(0, 1)?))
    };
    // The true class at its lowest, and the others at their highest.
    let worst = |net: &nn::Sequential, x: &Tensor, labels: &Tensor, radius: f64| {
        let (low, high) = ball(x, radius)?;
        let (low, high) = bounds(&low, &high, |x| net.forward(x))?;
        labels.one_hot(10, DType::F32)?.gt(0)?.select(&low, high)
    };
    let layers = || {
        Ok(nn::Sequential::new()
            .then(nn::Linear::new(784, 64)?)
            .then(nn::Relu)
            .then(nn::Linear::new(64, 10)?))
    };
    let (mut net, mut adam, steps) =
        (Generator::new(0).scope(|| -> Result<_> { layers() })?, Adam::new(2e-3), 600);
    for step in 0..steps {
        let (start, radius) = (
            step * 100 % (labels.len() - 99),
            EPSILON * (2.0 * step as f64 / steps as f64).min(1.0),
        );
        let (x, labels) =
            (images.slice(0, start..start + 100)?, labels.slice(0, start..start + 100)?);
        let gradients =
            grad(&net, |net| ops::cross_entropy(&worst(net, &x, &labels, radius)?, &labels))?;
        adam.step(&mut net, &gradients)?;
    }
    let is_certified =
        worst(&net, &test_images, &test_labels, EPSILON)?.argmax(1)?.eq(&test_labels)?;
    let share = is_certified.cast(DType::F32)?.mean(0)?.item::<f32>()?;
    println!("{share} are certified");
    assert!(share > 0.5);
    let (low, high) = ball(&test_images, EPSILON)?;
    assert_enclosed("the classifier", &low, &high, |x| net.cast_floats(x.dtype())?.forward(x))
}
