//! The context that finds the range of each product's input.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use overdub_core::context::{Call, Context, Outputs, without_contexts};
use overdub_core::{Adapt, DType, Result, Tensor, ensure};

use super::output_axis;
use super::quantized::{Quantized, Seen};

/// A context that watches a model's convolutions and linear layers, and notes the range of their inputs.
///
/// Run the model under it, outside `training`, on a few hundred typical examples. Then call
/// [`quantize`](Self::quantize). Its clones share what they have seen.
#[derive(Clone, Debug)]
pub struct Calibration(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Each of the model's `f32` weights with its path, by the address of its storage.
    weights: HashMap<usize, Vec<(String, Tensor)>>,
    /// For each weight that a product has used, what was seen of that. It is `None` if two products
    /// disagree on which axis has the outputs.
    seen: Mutex<BTreeMap<String, Option<Seen>>>,
}

impl Calibration {
    /// Creates the context for this model, whose floats must be `f32`.
    pub fn new(model: &impl Adapt) -> Result<Self> {
        let mut weights = HashMap::<_, Vec<_>>::new();
        for (path, x) in
            model.tensors()?.into_iter().filter(|(_, x)| x.dtype().is_float() && x.rank() >= 2)
        {
            ensure!(
                x.dtype() == DType::F32,
                DType,
                "`{path}` is {}; cast the model to f32",
                x.dtype()
            );
            weights.entry(x.storage().address()).or_default().push((path, x));
        }
        Ok(Self(Arc::new(Shared { weights, seen: Mutex::default() })))
    }

    /// Returns the model with 8-bit weights and inputs in each layer that has been watched. It must
    /// be the model that this context was made for.
    pub fn quantize<M: Adapt>(&self, model: &M) -> Result<Quantized<M>> {
        let seen = self.0.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let seen = BTreeMap::from_iter(
            seen.iter().filter_map(|(path, seen)| Some((path.clone(), (*seen)?))),
        );
        let advice = "run it within the context first; it needs a linear layer or a convolution \
            with f32 weights, other than a depthwise, transposed or flipped one";
        ensure!(
            !seen.is_empty(),
            Invalid,
            "none of the model's layers has been calibrated; {advice}"
        );
        let tensors = model.tensors()?;
        for (path, calibrated) in self.0.weights.values().flatten() {
            let is_same = tensors.get(path).is_some_and(|x| x.storage().is(calibrated.storage()));
            ensure!(
                is_same,
                Invalid,
                "this isn't the model that was calibrated: `{path}` has changed or gone"
            );
        }
        Quantized::new(model, &seen)
    }
}

/// If `used` is `weight` or its transpose, returns which axis of the weight is `axis` of `used`.
fn axis_in(weight: &Tensor, used: &Tensor, axis: usize) -> Option<usize> {
    let describe =
        |x: &Tensor| Vec::from_iter(x.shape().iter().copied().zip(x.strides().iter().copied()));
    let (theirs, ours) = (describe(used), describe(weight));
    let is_transposed = theirs.len() == 2 && theirs.iter().eq(ours.iter().rev());
    (weight.offset() == used.offset() && (theirs == ours || is_transposed))
        .then(|| if theirs == ours { axis } else { 1 - axis })
}

impl Context for Calibration {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (Some(axis), &[x, used, ..]) = (output_axis(call.op(), call.inputs()), call.inputs())
        else {
            return call.proceed();
        };
        let candidates = self.0.weights.get(&used.storage().address()).filter(|_| !x.is_empty());
        for (path, weight) in candidates.into_iter().flatten() {
            let Some(axis) = axis_in(weight, used, axis) else { continue };
            let [low, high] =
                without_contexts(|| [x.min(..), x.max(..)].map(|extreme| extreme?.item::<f32>()));
            let (low, high) = (low?, high?);
            ensure!(
                low.is_finite() && high.is_finite(),
                Invalid,
                "the input of `{path}` isn't finite"
            );
            let mut all = self.0.seen.lock().unwrap_or_else(PoisonError::into_inner);
            let seen = all.entry(path.clone()).or_insert(Some(Seen { axis, range: [0.0; 2] }));
            *seen = seen.filter(|seen| seen.axis == axis).map(|Seen { range, .. }| Seen {
                axis,
                range: [range[0].min(low), range[1].max(high)],
            });
        }
        call.proceed()
    }
}
