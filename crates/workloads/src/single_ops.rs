//! One op at a time, as an eager program runs it.

use overdub_core::ops::{self, Attend};
use overdub_core::{Adapt, Device, Result, Tensor, random, training, vjp};
use overdub_graph::compile;
use overdub_nn::Layer;
use overdub_nn::layers::{BatchNorm, LayerNorm, RmsNorm};
use overdub_nn::optim::AdamW;

use crate::networks::random_classes;
use crate::{Step, Workload};

impl Workload {
    fn random<const N: usize>(&self, shape: [usize; N]) -> Result<Tensor> {
        random::normal(&shape[..], self.dtype)
    }

    /// Returns a random `[rows, columns]` input.
    fn matrix(&self) -> Result<Tensor> {
        self.random::<2>(self.sizes())
    }

    /// Runs `op` on an input and any other operands. In training it then computes the gradients of
    /// them all, and returns the input's.
    fn op<T: Adapt + 'static>(
        &self,
        device: &Device,
        operands: (Tensor, T),
        op: fn(&Tensor, &T) -> Result<Tensor>,
    ) -> Result<Step> {
        let operands = operands.to(device)?;
        let forward = move |(x, others): &(Tensor, T)| op(x, others);
        if !self.trains {
            return Ok(Box::new(move || forward(&operands)));
        }
        // The result serves as its own gradient, since it has the right shape, type and strides.
        let cotangent = forward(&operands)?;
        Ok(Box::new(move || {
            let (_, pullback) = vjp(&operands, forward)?;
            Ok(pullback.apply_once(&cotangent)?.0)
        }))
    }
}

pub(crate) fn add(workload: &Workload, device: &Device) -> Result<Step> {
    workload.op(device, (workload.matrix()?, workload.matrix()?), |x, y| x + y)
}

pub(crate) fn gelu(workload: &Workload, device: &Device) -> Result<Step> {
    workload.op(device, (workload.matrix()?, ()), |x, ()| x.gelu_tanh())
}

pub(crate) fn layer_norm(workload: &Workload, device: &Device) -> Result<Step> {
    let [_, columns] = workload.sizes();
    let norm = LayerNorm::new(columns)?.cast_floats(workload.dtype)?;
    workload.op(device, (workload.matrix()?, norm), |x, norm| norm.forward(x))
}

pub(crate) fn rms_norm(workload: &Workload, device: &Device) -> Result<Step> {
    let [_, columns] = workload.sizes();
    let norm = RmsNorm::new(columns)?.cast_floats(workload.dtype)?;
    workload.op(device, (workload.matrix()?, norm), |x, norm| norm.forward(x))
}

/// Batch norm in training mode, on channels-last images. Its own weights are always `f32`.
pub(crate) fn batch_norm(workload: &Workload, device: &Device) -> Result<Step> {
    let [batch, channels, side] = workload.sizes();
    // Moving the images first keeps the strides that the permutation gives them.
    let images =
        workload.random([batch, side, side, channels])?.to(device)?.permute([0, 3, 1, 2])?;
    workload.op(device, (images, BatchNorm::new(channels)?), |x, norm| training(|| norm.forward(x)))
}

pub(crate) fn softmax(workload: &Workload, device: &Device) -> Result<Step> {
    workload.op(device, (workload.matrix()?, ()), |x, ()| x.softmax(1))
}

pub(crate) fn cross_entropy(workload: &Workload, device: &Device) -> Result<Step> {
    let [rows, columns] = workload.sizes();
    workload.op(device, (workload.matrix()?, random_classes(rows, columns)?), ops::cross_entropy)
}

pub(crate) fn matmul(workload: &Workload, device: &Device) -> Result<Step> {
    let [side] = workload.sizes();
    let square = || workload.random([side, side]);
    workload.op(device, (square()?, square()?), |x, y| x.matmul(y))
}

/// Causal attention, on inputs of `[batch, heads, tokens, features]`.
pub(crate) fn attention(workload: &Workload, device: &Device) -> Result<Step> {
    let heads = || workload.random::<4>(workload.sizes());
    workload.op(device, (heads()?, [heads()?, heads()?]), |query, [key, value]| {
        ops::attention(query, key, value, None, &Attend::new().causal())
    })
}

/// One update of a model that is a list of equally long tensors.
pub(crate) fn adamw(workload: &Workload, device: &Device) -> Result<Step> {
    let [tensors, elements] = workload.sizes();
    let model = || {
        (0..tensors).map(|_| workload.random([elements])?.to(device)).collect::<Result<Vec<_>>>()
    };
    let (mut weights, gradients, mut optimizer) = (model()?, model()?, AdamW::new(1e-3));
    Ok(Box::new(move || {
        optimizer.step(&mut weights, &gradients)?;
        Ok(weights[0].clone())
    }))
}

/// An addition that is so small that its time is all overhead.
pub(crate) fn launch(workload: &Workload, device: &Device) -> Result<Step> {
    let x = workload.random::<1>(workload.sizes())?.to(device)?;
    Ok(Box::new(move || &x + &x))
}

/// The addition of [`launch`], as a compiled function.
pub(crate) fn compiled_launch(workload: &Workload, device: &Device) -> Result<Step> {
    let x = workload.random::<1>(workload.sizes())?.to(device)?;
    let double = compile(|x: &Tensor| x + x);
    Ok(Box::new(move || double.call(&x)))
}
