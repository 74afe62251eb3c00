//! The gradients of attention, as an op that a back end can fuse.

use super::Attention;
use super::blocks::Blocks;
use crate::derivatives::vjp;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, MatMul, Op, Outputs, Spec};
use crate::ops::concat;
use crate::{Result, Tensor};

/// A composite op that computes the gradients at an [`Attention`]'s queries, keys and values, and
/// at its mask if that is learnt. It takes that op's inputs, its two results, and the gradient at
/// its output.
///
/// The forward results are passed for kernels that never hold a whole row of scores. The
/// decomposition computes the weights afresh, so higher derivatives pass only through the other
/// inputs.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct AttentionGrad {
    /// The forward op.
    pub attention: Attention,
    /// Whether there is a fourth result, the gradient at the mask.
    pub learns_mask: bool,
    /// Whether there is a further input, the gradient at the log-sum-exp.
    pub has_second_gradient: bool,
}

impl AttentionGrad {
    /// Splits this op's inputs into the forward op's inputs, its results, and the gradients at
    /// those results.
    pub fn split<'a, 'b>(&self, inputs: &'a [&'b Tensor]) -> Result<[&'a [&'b Tensor]; 3]> {
        let further = 3 + usize::from(self.has_second_gradient);
        ensure!(inputs.len() > further, Invalid, "{} inputs are too few", inputs.len());
        let (inputs, rest) = inputs.split_at(inputs.len() - further);
        Ok([inputs, &rest[..2], &rest[2..]])
    }
}

impl Op for AttentionGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "attention_grad"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [inputs, results, at_results] = self.split(inputs)?;
        let specs = self.attention.infer(inputs)?;
        for (given, spec) in results.iter().chain(at_results).zip(specs.iter().cycle()) {
            ensure!(Spec::like(given) == *spec, Invalid, "expected {spec:?} but found {given:?}");
        }
        let can_learn = self.attention.has_mask && inputs[3].dtype().is_float();
        ensure!(can_learn || !self.learns_mask, Invalid, "only a mask of floats has a gradient");
        Ok(inputs[..3 + usize::from(self.learns_mask)].iter().map(|x| Spec::like(x)).collect())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [inputs, _, at_results] = self.split(inputs)?;
        let (blocks, dtype) = (Blocks::new(&self.attention, inputs)?, inputs[0].dtype());
        let (axis, all_keys) = (inputs[0].rank() - 2, inputs[1].dim(-2)?);
        // The gradients that blocks add to are summed in `f32`, and rounded once.
        let (mut at_queries, mut sums) = (Vec::new(), Vec::<Tensor>::new());
        for block in blocks.iter()? {
            let block = block?;
            let learnt = block.mask.clone().filter(|_| self.learns_mask);
            let ((weights, _), pullback) =
                vjp(&(block.products()?, learnt), |(products, learnt)| {
                    let mask = learnt.as_ref().or(block.mask.as_ref());
                    block.weights(products.clone(), mask, self.has_second_gradient)
                })?;
            let at_output = block.grouped(&at_results[0].slice(-2, block.rows.clone())?)?;
            let across = |x: &Tensor| x.transpose(-1, -2);
            let at_value =
                MatMul::promoting(&across(&block.grouped(&weights.cast(dtype)?)?)?, &at_output)?;
            drop(weights);
            let at_weights =
                block.ungrouped(&MatMul::promoting(&at_output, &across(&block.value)?)?)?;
            let at_log_sum_exp =
                at_results.get(1).map(|whole| whole.slice(-1, block.rows.clone())).transpose()?;
            let (at_products, at_mask) = pullback.apply_once(&(at_weights, at_log_sum_exp))?;
            let at_products = block.grouped(&at_products.cast(dtype)?)?;
            let at_query = block.ungrouped(&MatMul::promoting(&at_products, &block.key)?)?;
            at_queries.push(block.scaled_as_query(&at_query)?.cast(dtype)?);
            let at_key = MatMul::promoting(&across(&at_products)?, &block.query)?;

            let mut parts = vec![at_key.spread(axis, 0, 1, all_keys)?];
            parts.push(at_value.spread(axis, 0, 1, all_keys)?);
            if let Some(part) = at_mask {
                let shape = inputs[3].dims();
                let first = if shape[axis] == 1 { 0.into() } else { block.rows.start };
                let rows = part.spread(axis, first, 1, shape[axis])?;
                parts.push(rows.spread(axis + 1, 0, 1, shape[axis + 1])?);
            }
            for (part, earlier) in parts.iter_mut().zip(&sums) {
                *part = (&*part + earlier)?;
            }
            sums = parts;
        }
        let rounded = sums.iter().zip(&inputs[1..]).map(|(sum, input)| sum.cast(input.dtype()));
        [concat(at_queries, -2)].into_iter().chain(rounded).collect::<Result<_>>().map(Some)
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        self.attention.batch_as(self, batch)
    }
}
