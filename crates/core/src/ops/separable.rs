//! A depthwise convolution and the 1×1 convolutions around it, as one op.

use crate::backend::Storage;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Fused, Op, Outputs, Spec, run};
use crate::{Result, Size, Tensor};

/// A composite op that runs a mobile network's block: an expansion, a depthwise convolution and a
/// projection, of which the first and the last are optional. A back end can then keep the wide images
/// between them in cache.
///
/// It takes the image, and then each layer's other inputs in turn.
#[derive(Clone, Debug, Hash)]
#[non_exhaustive]
pub struct Separable {
    /// The expansion, the depthwise convolution and the projection.
    pub layers: [Option<Fused>; 3],
}

/// A layer, and its inputs other than the image.
type LayerCall<'a, 't> = (&'a Fused, &'a [&'t Tensor]);

impl Separable {
    /// Makes the op from its layers.
    pub fn new(expand: Option<Fused>, depthwise: Fused, project: Option<Fused>) -> Self {
        Self { layers: [expand, Some(depthwise), project] }
    }

    /// Returns each layer with its inputs, less the first.
    pub(crate) fn split<'a, 't>(
        &'a self,
        inputs: &'a [&'t Tensor],
    ) -> Result<[Option<LayerCall<'a, 't>>; 3]> {
        let own = |layer: &Fused| 1 + layer.epilogue().input_count();
        let count = 1 + self.layers.iter().flatten().map(own).sum::<usize>();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let mut rest = &inputs[1..];
        Ok(self
            .layers
            .each_ref()
            .map(|layer| Some((layer.as_ref()?, rest.split_off(..own(layer.as_ref()?))?))))
    }

    /// Passes the image through each layer with `apply`.
    fn through(
        &self,
        inputs: &[&Tensor],
        apply: fn(&Fused, &[&Tensor]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut layers = self.split(inputs)?.into_iter().flatten();
        layers.try_fold(inputs[0].clone(), |x, (layer, others)| {
            apply(layer, &[&[&x], others].concat())
        })
    }
}

impl Op for Separable {
    identified_by_value!();

    fn name(&self) -> &str {
        "separable_conv"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let y = self
            .through(inputs, |layer, inputs| Storage::placeholder(&layer.infer(inputs)?[0], ()))?;
        Ok(Spec::like(&y).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let layers = self.layers.each_ref().map(|layer| Some(layer.as_ref()?.with_sizes(replace)));
        Some(Box::new(Self { layers }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.through(inputs, |layer, inputs| run(layer, inputs))?.into()))
    }
}
