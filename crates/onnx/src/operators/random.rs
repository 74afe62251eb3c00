//! Operators that draw random numbers, from our generator. So they match no other runtime's draws.

use overdub_core::random::{self, Generator};
use overdub_core::{Adapt, DType, Keep, Result, Tensor, ensure};

use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("RandomUniform", 1, 0..=0, |node| fill(node, Distribution::uniform)).random(),
    op("RandomNormal", 1, 0..=0, |node| fill(node, Distribution::normal)).random(),
    op("RandomUniformLike", 1, 1..=1, |node| fill(node, Distribution::uniform)).random(),
    op("RandomNormalLike", 1, 1..=1, |node| fill(node, Distribution::normal)).random(),
    op("Bernoulli", 15, 1..=1, |node| {
        let (source, dtype) = (Source::of(node), given_dtype(node));
        one(move |x| {
            let chances = x[0].promoted()?;
            let draws = source.draw(x, random::uniform, chances.shape(), chances.dtype())?;
            x.place(&draws.lt(chances)?.cast(dtype.unwrap_or(x[0].dtype()))?)
        })
    })
    .random(),
    op("Multinomial", 7, 1..=1, multinomial).random(),
    op("Dropout", 7, 1..=1, |node| {
        // Before opset 12 nothing can turn training on, so the ratio plays no part.
        node.float("ratio");
        dropout(node, Source(None))
    })
    .outputs(2),
    op("Dropout", 12, 1..=3, |node| {
        let source = Source(node.int("seed").map(|seed| Generator::new(seed as u64)));
        dropout(node, source)
    })
    .outputs(2)
    .settings_from(1)
    .random(),
];

type Draw = fn(Vec<usize>, DType) -> Result<Tensor>;

/// The source of a node's random numbers. A node with a seed has its own generator, whose state
/// carries over from one run to the next. Any other node draws from the current generator.
struct Source(Option<Generator>);

impl Source {
    fn of(node: &mut Setup<'_>) -> Self {
        Self(node.float("seed").map(|seed| Generator::new(seed.to_bits())))
    }

    fn draw(&self, x: &Call<'_>, draw: Draw, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let draws = match &self.0 {
            Some(generator) => generator.scope(|| draw(shape.to_vec(), dtype)),
            None => draw(shape.to_vec(), dtype),
        };
        draws?.to(x.device)
    }
}

/// Standard draws, times `scale`, plus `shift`.
struct Distribution {
    draw: Draw,
    scale: f64,
    shift: f64,
}

impl Distribution {
    fn uniform(node: &mut Setup<'_>) -> Self {
        let (low, high) = (node.float_or("low", 0.0), node.float_or("high", 1.0));
        Self { draw: random::uniform, scale: high - low, shift: low }
    }

    fn normal(node: &mut Setup<'_>) -> Self {
        let (mean, deviation) = (node.float_or("mean", 0.0), node.float_or("scale", 1.0));
        Self { draw: random::normal, scale: deviation, shift: mean }
    }
}

fn given_dtype(node: &mut Setup<'_>) -> Option<DType> {
    node.int("dtype").map(|code| node.dtype(code))
}

/// Builds a kernel that draws a tensor with the input's shape, or with the attribute `shape` if
/// there is no input.
fn fill(node: &mut Setup<'_>, distribution: fn(&mut Setup<'_>) -> Distribution) -> Kernel {
    let Distribution { draw, scale, shift } = distribution(node);
    let (source, dtype) = (Source::of(node), given_dtype(node));
    let shape = match node.has_input(0) {
        true => Vec::new(),
        false => node.required("shape", |node, name| node.sizes(name, 0)),
    };
    one(move |x| {
        let dtype = x.floats.or(dtype).or(x.get(0).map(Tensor::dtype)).unwrap_or(DType::F32);
        let draws = source.draw(x, draw, x.get(0).map_or(&shape[..], Tensor::shape), dtype)?;
        (draws * scale)? + shift
    })
}

/// Builds a kernel that samples classes for each row of `[batch, classes]`, which holds
/// unnormalised log-probabilities.
fn multinomial(node: &mut Setup<'_>) -> Kernel {
    let (source, samples) = (Source::of(node), node.count("sample_size").unwrap_or(1));
    let code = node.among("dtype", &[6, 7]);
    let dtype = node.dtype(code);
    one(move |x| {
        ensure!(x[0].rank() == 2, Invalid, "it takes [batch, classes]");
        // A draw picks the first class whose running total lies beyond it.
        let totals = x[0].promoted()?.softmax(1)?.cumsum(1)?;
        let draws = source.draw(x, random::uniform, &[x[0].size(0)?, samples], totals.dtype())?;
        let draws = (draws * totals.max(Keep(1)))?;
        totals.unsqueeze(1)?.gt(draws.unsqueeze(2))?.cast(DType::U8)?.argmax(2)?.cast(dtype)
    })
}

fn dropout(node: &mut Setup<'_>, source: Source) -> Kernel {
    let has_bool_mask = node.opset >= 10;
    Box::new(move |x| {
        let is_training = x.scalar(2)?.unwrap_or(false);
        let ratio = if is_training { x.scalar(1)?.unwrap_or(0.5) } else { 0.0 };
        ensure!((0.0..1.0).contains(&ratio), Invalid, "the ratio {ratio} isn't from 0 up to 1");
        if ratio == 0.0 {
            let kept = x[0].full_like(1)?;
            let kept = if has_bool_mask && x.outputs > 1 { kept.ne(0)? } else { kept };
            return Ok(vec![x[0].clone(), kept]);
        }
        let kept = source.draw(x, random::uniform, x[0].shape(), DType::F32)?.ge(ratio)?;
        Ok(vec![kept.select(&(&x[0] / (1.0 - ratio))?, 0)?, kept])
    })
}
