//! Moving tensors between devices.

use std::collections::BTreeMap;

use overdub_kernels::Buffer;

use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::layout::Layout;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, apply};
use crate::{Adapt, Device, Result, Tensor};

/// Copies its inputs to a device, with one result for each. Views of one storage share one copy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Transfer {
    /// Where the results are.
    pub device: Device,
}

impl Op for Transfer {
    identified_by_value!();

    fn name(&self) -> &str {
        "to"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        ensure!(!inputs.is_empty(), Invalid, "there is nothing to move");
        Ok(inputs.iter().map(|x| Spec::with_dims(x.dims(), x.dtype(), &self.device)).collect())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let copies = match inputs.iter().all(|x| x.storage().is(inputs[0].storage())) {
            true => copy(inputs, &self.device)?,
            false => {
                inputs.iter().map(|x| copy(&[x], &self.device)?.one()).collect::<Result<_>>()?
            }
        };
        Ok(Some(copies))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let source = forward.inputs[0].device().clone();
        Ok(Some(Derivative::joint(move |at_outputs| at_outputs.to_vec().to(&source)).linear()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.sharing(apply(self, batch.inputs())?)
    }
}

/// Copies the part of one storage that these views of it cover, and makes the same views of the copy.
pub(crate) fn copy(views: &[&Tensor], device: &Device) -> Result<Outputs> {
    let spans = views.iter().map(|view| view.layout().span()).filter(|span| !span.is_empty());
    let span = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
    let source = views[0].storage();
    let mut bytes = Buffer::<u8>::new(span.len() * source.dtype().size())?;
    source.device().backend().download(source, span.clone(), &mut bytes)?;
    let storage = device.upload(source.dtype(), &bytes)?;
    let moved = |view: &&Tensor| {
        let Layout { shape, strides, offset } = view.layout();
        storage.clone().into_view(shape, strides, offset.saturating_sub(span.start))
    };
    views.iter().map(moved).collect()
}

/// Moves the tensors that aren't on `device` yet, with one op for each storage.
#[track_caller]
pub(crate) fn all(mut tensors: Vec<Tensor>, device: &Device) -> Result<Vec<Tensor>> {
    let mut by_storage = BTreeMap::<usize, Vec<usize>>::new();
    for (index, tensor) in tensors.iter().enumerate().filter(|(_, x)| x.device() != device) {
        by_storage.entry(tensor.storage().address()).or_default().push(index);
    }
    // The groups are sorted into the model's order rather than by address, so that every run makes
    // the same ops.
    let mut groups: Vec<_> = by_storage.into_values().collect();
    groups.sort();
    for group in groups {
        let views: Vec<_> = group.iter().map(|&index| &tensors[index]).collect();
        let moved = apply(&Transfer { device: device.clone() }, &views)?;
        for (&index, tensor) in group.iter().zip(moved.iter()) {
            tensors[index] = tensor.clone();
        }
    }
    Ok(tensors)
}
