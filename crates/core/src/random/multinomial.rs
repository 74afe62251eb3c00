//! Drawing categories in proportion to their weights.

use super::uniform;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, exactly, function, run};
use crate::{Adapt, DType, Device, Result, Size, Tensor, size};

/// Draws `samples` categories from each row of `weights`, which is `[…, categories]`. The result is
/// `i64`s of `[…, samples]`, in the order that they were drawn. Without `replacement`, no category comes
/// twice.
///
/// Weights needn't add up to 1. It is an error if one is negative or isn't finite, or if too few are
/// above 0. The drawing is done on the CPU, so equal weights give the same categories on every device.
///
/// ```
/// use overdub::prelude::*;
/// use overdub::random;
///
/// // Samples the next token from the two likeliest.
/// let logits = Tensor::from_vec(vec![0.1f32, 2.0, -1.0, 1.5], [1, 4])?;
/// let (best, tokens) = logits.top_k(-1, 2)?;
/// let token = tokens.gather(-1, &random::multinomial(&best.softmax(-1)?, 1, false)?)?;
/// assert!([1, 3].contains(&token.item::<i64>()?));
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn multinomial(
    weights: &Tensor,
    samples: impl Into<Size>,
    replacement: bool,
) -> Result<Tensor> {
    function("multinomial", &[weights], || {
        weights.expect_float()?;
        let last = weights.axis("multinomial", -1)?;
        let draws = uniform(size::resized(weights.dims(), last, samples), DType::F64)?;
        let on_host = weights.stop_gradient()?.to(&Device::cpu())?;
        run(&Multinomial { replacement }, &[&on_host, &draws])?.to(weights.device())
    })
}

/// The op behind [`multinomial`]. It takes the weights, and one uniform `f64` for each result. It runs
/// on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Multinomial {
    /// Whether a category may be drawn again.
    pub replacement: bool,
}

impl Op for Multinomial {
    identified_by_value!();

    fn name(&self) -> &str {
        "multinomial"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [weights, draws] = exactly(inputs)?;
        weights.expect_float()?;
        draws.expect_dtype(DType::F64)?;
        ensure!(weights.dim(-1)?.hint() > 0, Invalid, "there are no categories");
        let shape = size::resized(weights.dims(), weights.rank() - 1, draws.dim(-1)?);
        draws.expect("the draws", &shape, draws)?;
        Ok(Spec::with_dims(&shape, DType::I64, weights.device()).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [weights, draws] = exactly(inputs)?;
        let (categories, samples) = (weights.size(-1)?, draws.size(-1)?);
        let (all_weights, all_draws) = (weights.cast(DType::F64)?.to_vec()?, draws.to_vec()?);
        let mut chosen = Vec::with_capacity(all_draws.len());
        for (weights, draws) in all_weights.chunks(categories).zip(all_draws.chunks(samples.max(1)))
        {
            let mut tree = SumTree::new(weights)?;
            for (drawn, &draw) in draws.iter().enumerate() {
                ensure!(
                    tree.total() > 0.0,
                    Invalid,
                    "a row has only {drawn} weights above 0, for {samples} samples without replacement"
                );
                let category = tree.find(draw);
                if !self.replacement {
                    tree.remove(category);
                }
                chosen.push(category as i64);
            }
        }
        Ok(Some(Tensor::from_vec(chosen, draws.shape())?.to(draws.device())?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(self, ..)
    }
}

/// Weights as the leaves of a binary tree, in which node `i` is the sum of nodes `2i` and `2i + 1`. The
/// root is node 1, and the leaves are the second half. Finding or removing one takes logarithmic time.
struct SumTree(Vec<f64>);

impl SumTree {
    fn new(weights: &[f64]) -> Result<Self> {
        let mut largest = 0.0f64;
        for &weight in weights {
            ensure!(weight >= 0.0 && weight.is_finite(), Invalid, "a weight can't be {weight}");
            largest = largest.max(weight);
        }
        ensure!(largest > 0.0, Invalid, "all the weights of a row are 0");
        // Scaling keeps the sums from overflowing.
        let mut nodes = vec![0.0; weights.len()];
        nodes.extend(weights.iter().map(|weight| weight / largest));
        for node in (1..weights.len()).rev() {
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1];
        }
        Ok(Self(nodes))
    }

    fn total(&self) -> f64 {
        self.0[1]
    }

    /// Returns the category that lies a `share` of the way through the total.
    fn find(&self, share: f64) -> usize {
        let (mut node, mut rest, first_leaf) = (1, share * self.total(), self.0.len() / 2);
        while node < first_leaf {
            node *= 2;
            // Rounding must never lead into a branch that has no weight.
            if rest >= self.0[node] && self.0[node + 1] > 0.0 {
                rest -= self.0[node];
                node += 1;
            }
        }
        node - first_leaf
    }

    fn remove(&mut self, category: usize) {
        let mut node = self.0.len() / 2 + category;
        self.0[node] = 0.0;
        while node > 1 {
            node /= 2;
            self.0[node] = self.0[2 * node] + self.0[2 * node + 1];
        }
    }
}
