//! The workloads, written on the public API as any program would be.

use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use overdub::nn::{self, Sequential};
use overdub::onnx::{Model, Tensors};
use overdub::op::{self, Derivative, Forward, Op, Outputs, Spec};
use overdub::ops::{Conv, Pool};
use overdub::prelude::*;
use overdub::vision::networks::{ResNet, SmallCnn};
use overdub::{ops, optim};
use serde::Deserialize;

/// The features of the language models.
const WIDTH: usize = 256;

/// Does the work once, and returns how long that took and its results.
pub(crate) type Step = Box<dyn FnMut() -> Result<(Duration, Tensors)>>;

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Work {
    Add {
        repeats: usize,
    },
    Gemm,
    Conv {
        stride: usize,
        padding: usize,
        groups: usize,
        gradients: bool,
    },
    MaxPool,
    Train {
        network: Network,
        input: Vec<usize>,
        classes: usize,
        #[serde(default)]
        compiled: bool,
    },
    Onnx {
        file: PathBuf,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Network {
    SmallCnn,
    Resnet18,
    Resnet50,
    Transformer,
    Lstm,
}

/// How the inputs are stored.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Layout {
    /// Row-major, as `from_vec` and a checkpoint give them.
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

fn timed<R>(work: impl FnOnce() -> Result<R>) -> Result<(Duration, R)> {
    let start = Instant::now();
    work().map(|results| (start.elapsed(), results))
}

/// A step that is timed whole, and whose one result is `y`.
fn simple(mut work: impl FnMut() -> Result<Tensor> + 'static) -> Step {
    Box::new(move || timed(&mut work).map(|(time, y)| (time, Tensors::from([("y".into(), y)]))))
}

impl Work {
    pub(crate) fn prepare(self, mut inputs: Tensors, layout: Layout) -> Result<Step> {
        Ok(match self {
            Self::Add { repeats } => simple(move || {
                let (a, b) = (&inputs["a"], &inputs["b"]);
                for _ in 1..repeats {
                    black_box((black_box(a) + black_box(b))?);
                }
                a + b
            }),
            Self::Gemm => simple(move || inputs["a"].matmul(&inputs["b"])),
            Self::Conv { stride, padding, groups, gradients } => {
                let options = Conv::new().stride(stride).padding(padding).groups(groups);
                let (x, w) = (layout.image(&inputs["x"])?, layout.weights(&inputs["w"])?);
                match gradients {
                    true => conv_with_gradients([x, w, layout.image(&inputs["dy"])?], options),
                    false => simple(move || ops::conv(&x, &w, &options)),
                }
            }
            Self::MaxPool => {
                let x = layout.image(&inputs["x"])?;
                simple(move || ops::max_pool(&x, &Pool::new(2)))
            }
            Self::Onnx { file } => {
                let model = Model::open(file)?;
                let compiled = overdub::compile(move |inputs| model.run(inputs));
                Box::new(move || timed(|| compiled.call(&inputs)))
            }
            Self::Train { network, input, classes, compiled } => {
                inputs.insert("x".into(), layout.image(&inputs["x"])?);
                match network {
                    Network::SmallCnn => train(
                        &SmallCnn::new([input[1], input[2], input[3]], classes)?,
                        &inputs,
                        compiled,
                    )?,
                    Network::Resnet18 => train(&ResNet::resnet18(classes)?, &inputs, compiled)?,
                    Network::Resnet50 => train(&ResNet::resnet50(classes)?, &inputs, compiled)?,
                    Network::Transformer => {
                        let block = nn::TransformerBlock::new(WIDTH, 4, 4 * WIDTH)?.dropout(0.0);
                        let block = block.causal().norm_first().activation(Tensor::gelu);
                        let body = |net| {
                            Ok(vec![block; 4]
                                .into_iter()
                                .fold(net, Sequential::then)
                                .then(nn::LayerNorm::new(WIDTH)?))
                        };
                        train(&language_model(classes, body)?, &inputs, compiled)?
                    }
                    Network::Lstm => {
                        let lstm = nn::Lstm::new(WIDTH, WIDTH, nn::Recurrent::new().layers(2))?;
                        train(
                            &language_model(classes, |net| Ok(net.then(lstm)))?,
                            &inputs,
                            compiled,
                        )?
                    }
                }
            }
        })
    }
}

fn language_model(
    classes: usize,
    body: impl FnOnce(Sequential) -> Result<Sequential>,
) -> Result<Sequential> {
    let features = body(Sequential::new().then(nn::Embedding::new(classes, WIDTH)?))?;
    let by_token = nn::Apply(|y| y.reshape([y.size(0)? * y.size(1)?, y.size(2)?]));
    Ok(features.then(nn::Linear::new(WIDTH, classes)?).then(by_token))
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

fn conv_with_gradients([x, w, dy]: [Tensor; 3], options: Conv) -> Step {
    Box::new(move || {
        // New weights each time, as in training, so that no packed form of them is reused.
        let (at, mut results) = ((x.clone(), (&w * 1)?), Tensors::new());
        let (time, (dx, dw)) = timed(|| {
            grad(&at, |(x, w)| {
                let y = results.entry("y".into()).or_insert(ops::conv(x, w, &options)?);
                op::apply(&Seed, &[y, &dy])?.one()
            })
        })?;
        results.extend([("dx".into(), dx), ("dw".into(), dw)]);
        Ok((time, results))
    })
}

/// The forward pass, the backward pass and Adam. The results are the loss and the gradients.
fn train<N: Layer + Adapt>(blank: &N, inputs: &Tensors, is_compiled: bool) -> Result<Step> {
    fn gradients<N: Layer + Adapt>(
        (network, x, labels): &(N, Tensor, Tensor),
    ) -> Result<(Tensor, N)> {
        training(|| {
            value_and_grad(network, |network| ops::cross_entropy(&network.forward(x)?, labels))
        })
    }
    let network = blank.adapt(|leaf| Ok(inputs[leaf.path()].clone()))?;
    let mut at = (network, inputs["x"].clone(), inputs["labels"].clone());
    let (mut adam, compiled) = (optim::Adam::new(1e-3), overdub::compile(gradients));
    Ok(Box::new(move || {
        let (time, (loss, gradients)) = timed(|| {
            let (loss, gradients) = if is_compiled { compiled.call(&at) } else { gradients(&at) }?;
            adam.step(&mut at.0, &gradients)?;
            Ok((loss, gradients))
        })?;
        let mut results = gradients.tensors()?;
        results.insert("loss".into(), loss);
        Ok((time, results))
    }))
}
