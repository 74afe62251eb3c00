//! A model whose products take 8-bit factors.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use overdub_core::adapt::lend;
use overdub_core::context::{Call, Context, Outputs, within};
use overdub_core::op::{Dequantize, Op, Quantize, View, apply};
use overdub_core::{Adapt, Device, Frozen, Keep, Result, Tensor, ensure};

use super::output_axis;
use crate::Layer;

/// What calibration has seen of one weight's products.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seen {
    /// The weight's axis of output channels.
    pub(super) axis: usize,
    /// The least and the greatest input, or zero.
    pub(super) range: [f32; 2],
}

/// A model with 8-bit weights, whose layers round their inputs to 8 bits too.
///
/// Compile it, and on a CPU those layers run in integers. It exports to ONNX in
/// the QDQ form, and saves like any model. To load one, quantise a blank model on any batch, and load
/// over that.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Quantized<M> {
    /// The model, in which each quantised weight is its levels.
    model: M,
    /// By the weight's path.
    grids: Frozen<BTreeMap<String, Grids>>,
}

#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
struct Grids {
    /// One for each output channel, in a shape that broadcasts to the weight.
    weight_scales: Tensor,
    input_scale: Tensor,
    input_zero: Tensor,
}

impl Grids {
    fn new(weight: &Tensor, Seen { axis, range: [low, high] }: Seen) -> Result<Self> {
        let largest = weight
            .abs()?
            .max(Keep(Vec::from_iter((0..weight.rank()).filter(|&other| other != axis))))?;
        let input_scale =
            Some((high - low) / 255.0).filter(|scale| scale.is_normal()).unwrap_or(1.0);
        let input = (
            Tensor::from_vec(vec![input_scale], [])?,
            Tensor::from_vec(vec![(-low / input_scale).round() as u8], [])?,
        );
        let (input_scale, input_zero) = input.to(weight.device())?;
        Ok(Self {
            weight_scales: (largest / 127)?.maximum(f64::from(f32::MIN_POSITIVE))?,
            input_scale,
            input_zero,
        })
    }

    /// Applies [`Quantize`] or [`Dequantize`] to the weight. Its levels are `u8`s about 128, because
    /// ONNX Runtime's sums of `i8` weights saturate on many processors.
    fn on_weight(&self, op: &dyn Op, x: &Tensor) -> Result<Tensor> {
        let zero = Tensor::from_vec(vec![128u8], [])?.to(x.device())?;
        apply(op, &[x, &self.weight_scales, &zero])?.one()
    }
}

impl<M: Adapt> Quantized<M> {
    pub(super) fn new(model: &M, seen: &BTreeMap<String, Seen>) -> Result<Self> {
        let mut grids = BTreeMap::new();
        let model = model.adapt(|leaf| {
            let (path, weight) = (leaf.path(), leaf.tensor());
            let Some(&seen) = seen.get(path) else { return Ok(weight.clone()) };
            ensure!(weight.is_finite()?.min(..)?.item::<bool>()?, Invalid, "`{path}` isn't finite");
            grids
                .entry(path.to_owned())
                .or_insert(Grids::new(weight, seen)?)
                .on_weight(&Quantize, weight)
        })?;
        Ok(Self { model, grids: Frozen::new(grids) })
    }

    /// The paths of the weights that have been quantised.
    pub fn layers(&self) -> impl Iterator<Item = &str> {
        self.grids.keys().map(String::as_str)
    }

    /// Calls `body` with the model, for one that isn't a [`Layer`] or has other methods.
    pub fn run<R>(&self, body: impl FnOnce(&M) -> Result<R>) -> Result<R> {
        let mut inputs = HashMap::new();
        let model = lend(&self.model, |leaf| {
            let Some(grids) = self.grids.get(leaf.path()) else { return Ok(leaf.tensor().clone()) };
            let weight = grids.on_weight(&Dequantize, leaf.tensor())?;
            inputs.insert(weight.storage().address(), (weight.clone(), grids.clone()));
            Ok(weight)
        })?;
        within(RoundInputs(Mutex::new(inputs)), || body(&model))
    }
}

impl<M: Layer + Adapt + Clone> Layer for Quantized<M> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(|model| model.forward(x))
    }
}

/// The context that rounds the input of each product with a quantised weight. It has each such
/// weight and its grids, by the address of its storage.
struct RoundInputs(Mutex<HashMap<usize, (Tensor, Grids)>>);

impl Context for RoundInputs {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let weights = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let grids_of = |index: usize| {
            Some(weights().get(&call.inputs().get(index)?.storage().address())?.1.clone())
        };
        // In a graph, a view of a weight has storage of its own.
        if let Some(grids) = grids_of(0).filter(|_| call.op().is::<View>()) {
            let view = call.proceed()?.one()?;
            weights().insert(view.storage().address(), (view.clone(), grids));
            return Ok(view.into());
        }
        let Some(Grids { input_scale, input_zero, .. }) =
            grids_of(1).filter(|_| output_axis(call.op(), call.inputs()).is_some())
        else {
            return call.proceed();
        };
        let x = call.inputs()[0];
        let levels = apply(&Quantize, &[x, &input_scale, &input_zero])?.one()?;
        let mut rounded = apply(&Dequantize, &[&levels, &input_scale, &input_zero])?.one()?;
        // Only the CPU's kernels can refuse a NaN, so other devices pass it on.
        if *x.device() != Device::cpu() {
            rounded = x.is_nan()?.select(x, &rounded)?;
        }
        call.proceed_with(&[&[&rounded], &call.inputs()[1..]].concat())
    }
}
