//! Attention and its gradient in cuDNN, where it computes exactly what our op defines.
//!
//! Either pass may run here while the other runs in our own kernel, since both keep the same
//! log-sum-exp.
#![allow(unsafe_code)]

mod graphs;
mod heads;

use std::sync::Arc;

pub(super) use graphs::Problem;
pub(super) use heads::Heads;
use overdub_core::op::{Attention, AttentionGrad, Outputs, apply};
use overdub_core::ops::{Attend, Causal};
use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::{Offer, Settings, sample};

use super::graph::Policy;
use super::{Dnn, Layout};
use crate::discovery::Version;
use crate::driver::Cuda;
use crate::trial::{Precision, expect_matches_cpu};

/// The oldest cuDNN whose attention is used. NVIDIA reports bugs in the two releases before it, and
/// earlier ones expect other graphs.
const OLDEST: Version = Version::new(9, 10, 2);
/// Before this version, the gradient is right only for a whole number of tiles of keys.
const ANY_KEY_COUNT: Version = Version::new(9, 15, 1);
const KEY_TILE: usize = 128;
/// The most features of a head that both passes take on every GPU. There must be a multiple of 8.
const MAX_FEATURES: usize = 128;
/// Fewer queries than this are taken for a step of decoding, which has a new shape every time.
const MIN_QUERIES: usize = 16;
/// The most graphs that are planned. cuDNN compiles a kernel for each, so sequences of ever-changing
/// lengths would otherwise spend their time compiling.
pub(super) const MAX_PLANS: usize = 32;

pub(super) const POLICY: Policy =
    Policy { may_compile: true, is_deterministic: false, workspace_limit: usize::MAX };

impl Problem {
    /// Describes an attention over these queries, keys and values, or returns `None` if it has
    /// something that cuDNN would do differently, or not at all.
    pub(super) fn new(op: &Attention, inputs: &[&Tensor]) -> Result<Option<Self>> {
        // Any further input is a mask, the key lengths, or the random key of dropout.
        let &[query, key, value] = inputs else { return Ok(None) };
        let (&[_, _, queries, features], &[_, _, keys, outputs]) = (query.shape(), value.shape())
        else {
            return Ok(None);
        };
        // Every query then sees the first key, so none has all of its keys masked.
        let is_causal = match op.options.causality() {
            None => false,
            Some(Causal::After(0)) => true,
            Some(Causal::AtEnd) if queries == keys => true,
            Some(_) => return Ok(None),
        };
        // A flash attention may find each row's largest score before it applies the scale.
        let scale = op.options.scale_for(features) as f32;
        let fits = |len: usize| len <= MAX_FEATURES && len.is_multiple_of(8);
        let is_supported = query.dtype().is_half()
            && queries >= MIN_QUERIES
            && fits(features)
            && fits(outputs)
            && scale > 0.0;
        if !is_supported {
            return Ok(None);
        }
        let [query, key, value] = [query, key, value].map(Heads::of);
        Ok(Some(Self { query: query?, key: key?, value: value?, scale, is_causal }))
    }

    fn of_sample(op: &Attention, inputs: &[&Tensor]) -> Result<Self> {
        Ok(Self::new(op, inputs)?.expect("a sample is of a kind that cuDNN takes"))
    }

    fn tolerance(&self) -> f64 {
        Precision::of(self.query.dtype).tolerance()
    }

    fn is_grouped(&self) -> bool {
        self.query.shape[1] != self.key.shape[1]
    }

    /// Names this kind of attention, for its trial.
    fn name(&self) -> String {
        let causal = if self.is_causal { "causal " } else { "" };
        let grouped = if self.is_grouped() { " with grouped heads" } else { "" };
        format!("{causal}attention of {}{grouped}", self.query.dtype)
    }

    /// Returns a small attention of the same kind, with its inputs on the CPU. Its queries fill no
    /// tile, and its scale makes the weights far from equal.
    fn sample(&self) -> Result<(Attention, Vec<Tensor>)> {
        let (dtype, key_heads) = (self.query.dtype, if self.is_grouped() { 2 } else { 4 });
        let query = sample(&[2, 72, 4, 64], dtype)?;
        let pairs = sample(&[2, 2, KEY_TILE, key_heads, 64], dtype)?;
        let inputs = [query, pairs.at(0, 0)?, pairs.at(0, 1)?].map(|x| x.transpose(1, 2));
        let options = if self.is_causal { Attend::new().causal() } else { Attend::new() };
        let op = Attention::new(options.scale(0.3), false, false);
        Ok((op, inputs.into_iter().collect::<Result<_>>()?))
    }

    fn arrange(&self, offer: &Offer<'_, Cuda>, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let layouts = [&self.query, &self.key, &self.value];
        layouts.into_iter().zip(inputs).map(|(layout, x)| layout.arrange(offer, x)).collect()
    }
}

impl Dnn {
    /// Whether cuDNN's attention may be used. Its gradient sums with atomics, though its engines
    /// have no note that says so. Whether a shape gets a plan also depends on those that came
    /// before. So deterministic mode uses neither pass.
    fn has_attention(&self) -> bool {
        self.generation >= 80 && self.api.version >= OLDEST && !Settings::current().is_deterministic
    }

    pub(super) fn attend(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        op: &Attention,
    ) -> Result<Option<Outputs>> {
        let Some(problem) = Problem::new(op, offer.inputs())?.filter(|_| self.has_attention())
        else {
            return Ok(None);
        };
        let trial = || {
            let (op, inputs) = problem.sample()?;
            expect_matches_cpu(offer, &op, &inputs, problem.tolerance(), |inputs| {
                self.run_forward(offer, &Problem::of_sample(&op, inputs)?, inputs)
            })
        };
        let is_trusted = offer.trusts(&format!("cuDNN's {}", problem.name()), trial)?;
        is_trusted.then(|| self.run_forward(offer, &problem, offer.inputs())).transpose()
    }

    pub(super) fn attend_backward(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        op: &AttentionGrad,
    ) -> Result<Option<Outputs>> {
        let [inputs, ..] = op.split(offer.inputs())?;
        let has_whole_tiles = inputs[1].size(-2)?.is_multiple_of(KEY_TILE);
        let is_supported = self.has_attention()
            && !op.has_second_gradient
            && (has_whole_tiles || self.api.version >= ANY_KEY_COUNT);
        let Some(problem) = Problem::new(&op.attention, inputs)?.filter(|_| is_supported) else {
            return Ok(None);
        };
        let trial = || {
            let (mut op, (attention, mut inputs)) = (*op, problem.sample()?);
            op.attention = attention;
            let [output, log_sum_exp] = apply(&attention, &Vec::from_iter(&inputs))?.array()?;
            let at_output = sample(output.shape(), output.dtype())?;
            inputs.extend([output, log_sum_exp, at_output]);
            expect_matches_cpu(offer, &op, &inputs, problem.tolerance(), |inputs| {
                self.run_backward(offer, &Problem::of_sample(&attention, &inputs[..3])?, inputs)
            })
        };
        let is_trusted = offer.trusts(&format!("cuDNN's gradient of {}", problem.name()), trial)?;
        is_trusted.then(|| self.run_backward(offer, &problem, offer.inputs())).transpose()
    }

    fn run_forward(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        problem: &Problem,
        inputs: &[&Tensor],
    ) -> Result<Outputs> {
        let plan = self.attention_plans.get(self, problem.forward(), POLICY)?;
        let log_sum_exp = Layout::RowMajor.blank(offer, &problem.query.shape[..3], DType::F32)?;
        let outputs = [problem.output().blank(offer)?, log_sum_exp];
        let inputs = problem.arrange(offer, inputs)?;
        // SAFETY: The tensors have the layouts that the graph was made from, and are in its order.
        unsafe { plan.queue(self, offer, &outputs, &inputs) }.map(|()| outputs.into())
    }

    fn run_backward(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        problem: &Problem,
        inputs: &[&Tensor],
    ) -> Result<Outputs> {
        let (output, log_sum_exp, at_output) = (inputs[3], inputs[4], inputs[5]);
        let layouts = [Heads::of(output)?, Heads::of(at_output)?];
        let mut inputs = problem.arrange(offer, inputs)?;
        // These are laid out like the arranged inputs, so cuDNN can write them where they are.
        let gradients = offer.blank_gradients([&inputs[0], &inputs[1], &inputs[2]])?;
        let gradient_layouts = gradients.iter().map(Heads::of).collect::<Result<Vec<_>>>()?;
        let graph = problem.backward(&layouts[0], &layouts[1], &gradient_layouts);
        let plan = self.attention_plans.get(self, graph, POLICY)?;

        inputs.push(layouts[0].arrange(offer, output)?);
        inputs.push(layouts[1].arrange(offer, at_output)?);
        inputs.push(Layout::RowMajor.arrange(offer, log_sum_exp)?);
        let sums = [&problem.query.shape[..3], &problem.query.shape]
            .map(|shape| Layout::RowMajor.blank(offer, shape, DType::F32));
        let outputs = gradients.into_iter().map(Ok).chain(sums).collect::<Result<Vec<_>>>()?;
        // SAFETY: The tensors have the layouts that the graph was made from, and are in its order.
        unsafe { plan.queue(self, offer, &outputs, &inputs) }?;
        Ok(outputs.into_iter().take(3).collect())
    }
}
