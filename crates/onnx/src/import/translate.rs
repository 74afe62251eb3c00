//! Translates a file's nodes into ops, one after another. That runs the nodes, or under capture
//! adds them to the captured graph.
//!
//! Constants, sizes and whatever follows from those alone stay on the *host*: on the CPU, and in the file's own types. So
//! they can be read as settings wherever the model is, and however it has been cast.

use std::sync::Arc;

use overdub_core::context::{region, without_contexts};
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure};
use overdub_graph::deferrable;

use crate::operators::{Call, Kernel, Operand, Operator};

/// A graph of the file, in which values are numbered rather than named.
pub(crate) struct Body {
    /// For each value, its tensor if it is a constant.
    pub(super) constants: Vec<Option<Tensor>>,
    /// For each value, how many times a node or an output names it.
    pub(super) uses: Vec<usize>,
    pub(super) inputs: Vec<usize>,
    pub(super) outputs: Vec<usize>,
    pub(super) nodes: Vec<Arc<Node>>,
}

pub(super) struct Node {
    pub(super) name: String,
    pub(super) operator: &'static Operator,
    pub(super) kernel: Kernel,
    pub(super) inputs: Vec<Option<usize>>,
    pub(super) outputs: Vec<Option<usize>>,
}

/// The device that a model's weights are on, and the float type that they have been cast to, if
/// any.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub(crate) device: Device,
    pub(crate) floats: Option<DType>,
}

impl Place {
    pub(crate) fn receive(&self, Operand { tensor, is_on_host }: &Operand) -> Result<Tensor> {
        let dtype = self.floats.filter(|_| *is_on_host && tensor.dtype().is_float());
        let tensor = tensor.cast(dtype.unwrap_or(tensor.dtype()))?;
        if *is_on_host && *tensor.device() != self.device {
            tensor.to(&self.device)
        } else {
            Ok(tensor)
        }
    }
}

impl Body {
    pub(crate) fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub(crate) fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// Runs the graph on `inputs`, and returns its outputs at `place`.
    pub(crate) fn translate(
        &self,
        inputs: impl IntoIterator<Item = Operand>,
        place: &Place,
    ) -> Result<Vec<Tensor>> {
        let constant =
            |tensor: &Option<Tensor>| Some(Operand { tensor: tensor.clone()?, is_on_host: true });
        let (mut values, mut uses) =
            (Vec::from_iter(self.constants.iter().map(constant)), self.uses.clone());
        self.inputs.iter().zip(inputs).for_each(|(&value, operand)| values[value] = Some(operand));
        let mut take = |values: &mut [Option<Operand>], value: usize| {
            uses[value] -= 1;
            if uses[value] == 0 { values[value].take() } else { values[value].clone() }
        };
        for node in &self.nodes {
            let operands =
                Vec::from_iter(node.inputs.iter().map(|&value| take(&mut values, value?)));
            let results = region(&node.name, || node.translate(operands, place))?;
            for (value, result) in node.outputs.iter().zip(results) {
                if let Some(value) = value.filter(|&value| self.uses[value] > 0) {
                    values[value] = Some(result);
                }
            }
        }
        let output = |&value: &usize| {
            place.receive(
                &take(&mut values, value).expect("loading checked that every output is made"),
            )
        };
        self.outputs.iter().map(output).collect()
    }
}

impl Node {
    fn translate(
        self: &Arc<Self>,
        operands: Vec<Option<Operand>>,
        place: &Place,
    ) -> Result<Vec<Operand>> {
        let Operator { reads_only_sizes, is_random, is_widening, .. } = *self.operator;
        let is_on_host = reads_only_sizes
            || (!is_random && !is_widening && operands.iter().flatten().all(|x| x.is_on_host));
        let (node, place) =
            (Arc::clone(self), if is_on_host { Place::default() } else { place.clone() });
        let flags =
            Vec::from_iter(operands.iter().map(|operand| Some(operand.as_ref()?.is_on_host)));
        let tensors = Vec::from_iter(operands.into_iter().flatten().map(|operand| operand.tensor));
        let apply = move |tensors: &[Tensor]| {
            let mut tensors = tensors.iter().cloned();
            let operand = |flag: &Option<bool>| {
                Some(Operand { is_on_host: (*flag)?, tensor: tensors.next()? })
            };
            node.apply(flags.iter().map(operand).collect(), &place)
        };
        // Contexts shouldn't see arithmetic on constants.
        let results = match is_on_host && !tensors.iter().any(|x| x.storage().is_placeholder()) {
            true => without_contexts(|| apply(&tensors)),
            false => deferrable(self.operator.name, &tensors, apply),
        }?;
        Ok(results.into_iter().map(|tensor| Operand { tensor, is_on_host }).collect())
    }

    fn apply(&self, operands: Vec<Option<Operand>>, place: &Place) -> Result<Vec<Tensor>> {
        let placed =
            operands.iter().map(|operand| operand.as_ref().map(|x| place.receive(x)).transpose());
        let (tensors, outputs) = (placed.collect::<Result<_>>()?, self.outputs.len());
        let call = Call { operands, tensors, outputs, device: &place.device, floats: place.floats };
        let mut results =
            function(self.operator.name, &Vec::from_iter(call.all()), || (self.kernel)(&call))?;
        ensure!(
            results.len() >= outputs,
            Invalid,
            "it gives {} outputs, not {outputs}",
            results.len()
        );
        results.truncate(outputs);
        results.iter().try_for_each(|y| crate::tensor::check_rank(y.rank()))?;
        Ok(results)
    }
}
