//! The workloads, written on the public API as any program would be.

use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use overdub::Narrow;
use overdub::nn::KvCache;
use overdub::onnx::{Model, Tensors};
use overdub::op::{self, Derivative, Forward, Op, Outputs, Spec};
use overdub::ops::{self, Conv, Pool};
use overdub::optim::Autocast;
use overdub::prelude::*;
use serde::Deserialize;

use crate::Failure;
use crate::llama::Llama;
use crate::training::Training;

/// Does the work once, and returns how long that took and its results.
pub(crate) type Step = Box<dyn FnMut() -> Result<(Duration, Tensors)>>;

#[derive(Deserialize)]
pub(crate) struct Work {
    #[serde(flatten)]
    kind: Kind,
    #[serde(default)]
    layout: Layout,
    #[serde(default)]
    is_bf16: bool,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Kind {
    Add { repeats: usize },
    Gemm,
    Conv { stride: usize, padding: usize, groups: usize, gradients: bool },
    MaxPool,
    Train(Training),
    Onnx { file: PathBuf },
    Decode { model: String, bits: u8 },
    Research { job: String },
}

/// How the inputs are stored.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Layout {
    /// Row-major, as `from_vec` and a checkpoint give them.
    #[default]
    Planar,
    /// Images as an earlier layer leaves them, and weights as an optimiser does.
    ChannelsLast,
}

impl Layout {
    fn image(self, x: &Tensor) -> Result<Tensor> {
        self.stored(x, [0].into_iter().chain(2..x.rank()).chain([1]).collect())
    }

    fn weights(self, w: &Tensor) -> Result<Tensor> {
        self.stored(w, (2..w.rank()).chain([1, 0]).collect())
    }

    fn stored(self, x: &Tensor, order: Vec<usize>) -> Result<Tensor> {
        if self == Self::Planar {
            return Ok(x.clone());
        }
        let mut inverse = order.clone();
        inverse.sort_by_key(|&position| order[position]);
        let permuted = x.permute(order)?;
        Tensor::from_vec(permuted.to_vec::<f32>()?, permuted.shape())?.permute(inverse)
    }
}

pub(crate) fn timed<R>(work: impl FnOnce() -> Result<R>) -> Result<(Duration, R)> {
    let start = Instant::now();
    work().map(|results| (start.elapsed(), results))
}

/// A step that is timed whole, and whose one result is `y`.
fn simple(mut work: impl FnMut() -> Result<Tensor> + 'static) -> Step {
    Box::new(move || timed(&mut work).map(|(time, y)| (time, Tensors::from([("y".into(), y)]))))
}

impl Work {
    /// If `is_checked`, the first step also gives what the reference needs to make its results.
    pub(crate) fn prepare(self, mut inputs: Tensors, is_checked: bool) -> Result<Step, Failure> {
        let Self { kind, layout, is_bf16 } = self;
        Ok(match kind {
            Kind::Add { repeats } => simple(move || {
                let (a, b) = (&inputs["a"], &inputs["b"]);
                for _ in 1..repeats {
                    black_box((black_box(a) + black_box(b))?);
                }
                a + b
            }),
            Kind::Gemm => simple(move || inputs["a"].matmul(&inputs["b"])),
            Kind::Conv { stride, padding, groups, gradients } => {
                let options = Conv::new().stride(stride).padding(padding).groups(groups);
                let (x, w) = (layout.image(&inputs["x"])?, layout.weights(&inputs["w"])?);
                let conv = move |x: &Tensor, w: &Tensor| {
                    in_precision(is_bf16, || ops::conv(x, w, &options))
                };
                match gradients {
                    true => conv_with_gradients([x, w, layout.image(&inputs["dy"])?], conv),
                    false => simple(move || conv(&x, &w)),
                }
            }
            Kind::MaxPool => {
                let x = layout.image(&inputs["x"])?;
                simple(move || ops::max_pool(&x, &Pool::new(2)))
            }
            Kind::Onnx { file } => {
                let model = Model::open(file)?;
                let compiled =
                    overdub::compile(move |inputs| in_precision(is_bf16, || model.run(inputs)));
                Box::new(move || timed(|| compiled.call(&inputs)))
            }
            Kind::Train(training) => {
                inputs.insert("x".into(), layout.image(&inputs["x"])?);
                training.prepare(&inputs, is_bf16, is_checked)?
            }
            Kind::Decode { model, bits } => decode(&Llama::load(&model)?, bits, &inputs["tokens"])?,
            Kind::Research { job } => crate::research::prepare(&job, inputs)?,
        })
    }
}

/// Runs `body`, with bf16 products if `is_bf16`.
pub(crate) fn in_precision<R>(is_bf16: bool, body: impl FnOnce() -> Result<R>) -> Result<R> {
    if is_bf16 { within(Autocast::new(DType::BF16)?, body) } else { body() }
}

/// Feeds the tokens one at a time from an empty cache, with weights of this many bits.
fn decode(model: &Llama, bits: u8, tokens: &Tensor) -> Result<Step> {
    let format = if bits == 8 { Narrow::Int8 } else { Narrow::F16 };
    let model = overdub::quantize::weights(model, format)?;
    let (empty, tokens) = (model.caches(1)?, tokens.unsqueeze(0)?);
    let next = overdub::compile_mut(move |caches: &mut Vec<KvCache>, x| model.decode(caches, x));
    Ok(Box::new(move || {
        timed(|| {
            let (mut caches, mut results) = (empty.clone(), Tensors::new());
            for position in 0..tokens.size(1)? {
                let logits = next.call(&mut caches, &tokens.slice(1, position..=position)?)?;
                results.insert("logits".into(), logits.flatten(0)?.cast(DType::F32)?);
            }
            Ok(results)
        })
    }))
}

/// A loss that costs nothing, and whose gradient at its first input is its second.
#[derive(Clone, Debug)]
struct Seed;

impl Op for Seed {
    fn name(&self) -> &str {
        "seed"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(Spec::shaped(&[], op::exactly::<2>(inputs)?[0]).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(Tensor::zeros([], inputs[0].dtype())?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [_, gradient] = forward.inputs()?;
        Ok(Some(Derivative::new().input(0, move |_| Ok(gradient.clone()))))
    }
}

fn conv_with_gradients(
    [x, w, dy]: [Tensor; 3],
    conv: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + 'static,
) -> Step {
    Box::new(move || {
        // New weights each time, as in training, so that no packed form of them is reused.
        let (at, mut results) = ((x.clone(), (&w * 1)?), Tensors::new());
        let (time, (dx, dw)) = timed(|| {
            grad(&at, |(x, w)| {
                let y = results.entry("y".into()).or_insert(conv(x, w)?);
                op::apply(&Seed, &[y, &dy])?.one()
            })
        })?;
        results.extend([("dx".into(), dx), ("dw".into(), dw)]);
        Ok((time, results))
    })
}
