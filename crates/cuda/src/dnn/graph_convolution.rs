//! Convolutions through the graph API, which can also apply their epilogues.
//!
//! It is used for channels-last images on tensor cores. With the full install it runs only fused
//! convolutions, and only in engines that are precompiled: the others compile for each new shape,
//! to save one pass over the result. With the JIT install, it runs every convolution that it can.
#![allow(unsafe_code)]

use std::sync::Arc;

use overdub_core::op::{Activation, ConvPass, Convolution, Epilogue, Fused, Op, Unary};
use overdub_core::ops::Conv;
use overdub_core::{DType, Result, Tensor, ensure};
use overdub_gpu::driver::{Offer, Settings};

use super::convolution::result_shape;
use super::graph::{Graph, Policy, TensorSpec};
use super::trial::{convolution_name, sample_convolution, trial_settings};
use super::{Dnn, Layout};
use crate::bindings::cudnn_graph::*;
use crate::driver::{Cuda, int};
use crate::trial::{Precision, expect_matches_cpu, samples, with_nan};

/// Returns cuDNN's mode for an activation, with its name in a trial's.
fn activation_mode(op: &dyn Op) -> Option<(cudnnPointwiseMode_t, &'static str)> {
    Some(match (op.downcast_ref(), op.downcast_ref()) {
        (Some(Unary::Relu), _) => (CUDNN_POINTWISE_RELU_FWD, "a ReLU"),
        (_, Some(Activation::Sigmoid { .. })) => (CUDNN_POINTWISE_SIGMOID_FWD, "a sigmoid"),
        (_, Some(Activation::Silu { .. })) => (CUDNN_POINTWISE_SWISH_FWD, "a SiLU"),
        (_, Some(Activation::Gelu { .. })) => (CUDNN_POINTWISE_GELU_FWD, "a GELU"),
        (_, Some(Activation::GeluTanh { .. })) => {
            (CUDNN_POINTWISE_GELU_APPROX_TANH_FWD, "a GELU by tanh")
        }
        _ => return None,
    })
}

/// One pass of a convolution, and what follows it.
#[derive(Clone, Copy)]
pub(super) struct Layer<'a> {
    pub(super) convolution: &'a Convolution,
    pub(super) epilogue: Epilogue,
}

/// Returns the graph of a convolution, for the op's inputs and a result of this shape. Its inputs
/// are the two operands, the residual and the bias: cuDNN's precompiled engines take only that order.
pub(super) fn graph(
    (pass, options): (ConvPass, &Conv),
    epilogue: Epilogue,
    inputs: &[&Tensor],
    shape: &[usize],
) -> Result<Graph> {
    ensure!(shape.len() <= 5, Unsupported, "cuDNN takes up to three spatial axes");
    // cuDNN takes two or three spatial axes, so a 1D signal gains a second.
    let (dtype, is_signal) = (inputs[0].dtype(), shape.len() == 3);
    let mut steps = options.steps(shape.len() - 2)?;
    if is_signal {
        steps.stride.push(1);
        steps.dilation.push(1);
        steps.before.push(0);
        steps.after.push(0);
    }
    let image = |shape: &[usize]| {
        int(shape.iter().product())?;
        let shape = Vec::from_iter(shape.iter().copied().chain(is_signal.then_some(1)));
        Result::<_>::Ok(TensorSpec::dense(&shape, Layout::ChannelsLast, dtype))
    };

    let (mut graph, [bias, residual]) = (Graph::default(), epilogue.terms(inputs));
    let operands = [graph.input(image(inputs[0].shape())?), graph.input(image(inputs[1].shape())?)];
    let mut y = graph.convolution(pass, steps, operands, image(shape)?);
    let per_channel = [&[1, shape[1]], &vec![1; shape.len() - 2][..]].concat();
    for term in residual.map(|_| shape).into_iter().chain(bias.map(|_| &per_channel[..])) {
        let term = graph.input(image(term)?);
        y = graph.pointwise(CUDNN_POINTWISE_ADD, &[y, term]);
    }
    if let Some((mode, _)) = epilogue.activation().and_then(activation_mode) {
        y = graph.pointwise(mode, &[y]);
    }
    graph.output(y, image(shape)?);
    Ok(graph)
}

impl Dnn {
    /// Runs a convolution with its epilogue, or returns `None` if that isn't for the graph API.
    pub(super) fn convolve_by_graph(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        layer: Layer<'_>,
    ) -> Result<Option<Tensor>> {
        let precision = self.precision(offer.inputs()[0].dtype());
        let ending = match layer.epilogue.activation().map(activation_mode) {
            None if layer.epilogue == Epilogue::NONE => String::new(),
            None => " with a bias".into(),
            Some(Some((mode, name))) if mode == CUDNN_POINTWISE_RELU_FWD || self.is_jit() => {
                format!(" with {name}")
            }
            Some(_) => return Ok(None),
        };
        // Ampere was the first to have tensor cores for `bf16`, or engines in the JIT install.
        let needs_ampere = precision.dtype == DType::BF16 || self.is_jit();
        let has_engines = self.api.version.major >= 9 && (self.generation >= 80 || !needs_ampere);
        if !has_engines || !self.uses_tensor_cores(precision) {
            return Ok(None);
        }
        let name = convolution_name(layer.convolution.pass, precision) + &ending;
        if !offer.trusts(&name, || self.graph_trial(offer, layer, precision))? {
            return Ok(None);
        }
        self.run_layer(offer, layer, offer.inputs(), Settings::current()).map(Some)
    }

    /// Tries a small layer of the same kind. A fused one has a bias, and a residual that holds a
    /// NaN, since not every engine promises that its activation keeps one.
    fn graph_trial(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        layer: Layer<'_>,
        precision: Precision,
    ) -> Result<()> {
        let (convolution, mut inputs) = sample_convolution(layer.convolution, precision.dtype)?;
        let (op, epilogue): (Box<dyn Op>, _) = if layer.epilogue == Epilogue::NONE {
            (Box::new(convolution.clone()), Epilogue::NONE)
        } else {
            let shape = result_shape(&convolution, &Vec::from_iter(&inputs))?;
            let terms = samples(&[&shape[1..2], &shape], precision.dtype)?;
            inputs.extend([terms[0].clone(), with_nan(&terms[1])?]);
            let epilogue = layer.epilogue.adding(true, true);
            (Box::new(Fused::conv(convolution.clone(), epilogue)), epilogue)
        };
        expect_matches_cpu(offer, &*op, &inputs, precision.tolerance(), |inputs| {
            self.run_layer(
                offer,
                Layer { convolution: &convolution, epilogue },
                inputs,
                trial_settings(),
            )
        })
    }

    /// Queues a layer. Nothing is copied until cuDNN has accepted it.
    fn run_layer(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        layer: Layer<'_>,
        inputs: &[&Tensor],
        settings: Settings,
    ) -> Result<Tensor> {
        let (shape, dtype) = (result_shape(layer.convolution, inputs)?, inputs[0].dtype());
        let policy = Policy {
            may_compile: self.is_jit(),
            is_deterministic: settings.is_deterministic,
            workspace_limit: settings.workspace_limit.unwrap_or(self.workspace_limit),
        };
        let Convolution { pass, options, .. } = layer.convolution;
        let graph = graph((*pass, options), layer.epilogue, inputs, &shape)?;
        let plan = self.convolution_plans.get(self, graph, policy)?;

        let [bias, residual] = layer.epilogue.terms(inputs);
        let images = inputs[..2].iter().chain(&residual).map(|x| (*x, Layout::ChannelsLast));
        let inputs = (images.chain(bias.map(|bias| (bias, Layout::RowMajor))))
            .map(|(x, layout)| layout.arrange(offer, x))
            .collect::<Result<Vec<_>>>()?;
        let y = Layout::ChannelsLast.blank(offer, &shape, dtype)?;
        // SAFETY: The tensors were arranged as the graph describes them, and are in its order.
        unsafe { plan.queue(self, offer, std::slice::from_ref(&y), &inputs) }.map(|()| y)
    }
}
