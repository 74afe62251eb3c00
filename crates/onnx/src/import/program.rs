//! A model's nodes in order, and running them.
//!
//! Constants, sizes and whatever follows from those alone are *known*. They are worked out on the CPU
//! and outside all contexts, so they can be read as settings even while the model is being captured.

use std::collections::BTreeMap;

use overdub_core::context::{region, without_contexts};
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure};

use super::port::{self, Port};
use crate::Tensors;
use crate::operators::{Call, Kernel, Operand, Operator};

pub(super) struct Program {
    /// A number that no other program has.
    pub(super) serial: u64,
    /// The model's own, and those of its external data.
    pub(super) files: Vec<std::path::PathBuf>,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
    pub(super) notes: BTreeMap<String, String>,
    pub(super) weights: Vec<Weight>,
    /// For each value, its tensor if it is a constant.
    pub(super) constants: Vec<Option<Tensor>>,
    pub(super) nodes: Vec<Node>,
}

pub(super) struct Weight {
    pub(super) name: String,
    pub(super) value: usize,
    /// Its type in the file.
    pub(super) dtype: DType,
}

pub(super) struct Node {
    pub(super) name: String,
    pub(super) operator: &'static Operator,
    pub(super) kernel: Kernel,
    pub(super) inputs: Vec<Option<usize>>,
    pub(super) outputs: Vec<Option<usize>>,
    /// The values that no later node reads.
    pub(super) last_reads: Vec<usize>,
}

/// Where a model's weights are now, and the type that they have been cast to, if they have been.
struct Place {
    device: Device,
    floats: Option<DType>,
}

impl Place {
    fn receive(&self, Operand { tensor, is_known }: &Operand) -> Result<Tensor> {
        let dtype = self.floats.filter(|_| *is_known && tensor.dtype().is_float());
        let tensor = tensor.cast(dtype.unwrap_or(tensor.dtype()))?;
        if *is_known && *tensor.device() != self.device {
            tensor.to(&self.device)
        } else {
            Ok(tensor)
        }
    }
}

impl Program {
    pub(super) fn run(&self, weights: &[Tensor], inputs: &Tensors) -> Result<Tensors> {
        let recast = self.weights.iter().zip(weights).find(|(own, now)| own.dtype != now.dtype());
        let device = weights.iter().chain(inputs.values()).next().map(Tensor::device);
        let place = Place {
            device: device.cloned().unwrap_or_default(),
            floats: recast.map(|(_, now)| now.dtype()),
        };
        port::check(&self.inputs, inputs, place.floats)?;

        let known = |tensor: &Tensor| Operand { tensor: tensor.clone(), is_known: true };
        let mut values =
            Vec::from_iter(self.constants.iter().map(|constant| constant.as_ref().map(known)));
        let given = self.inputs.iter().map(|port| (port.value, &inputs[port.name()]));
        for (value, tensor) in
            self.weights.iter().map(|weight| weight.value).zip(weights).chain(given)
        {
            values[value] = Some(Operand { tensor: tensor.clone(), is_known: false });
        }
        for node in &self.nodes {
            region(&node.name, || node.run(&mut values, &place))?;
        }
        let output = |port: &Port| {
            let operand =
                values[port.value].as_ref().expect("loading checked that every output is made");
            Ok((port.name().to_owned(), place.receive(operand)?))
        };
        self.outputs.iter().map(output).collect()
    }
}

impl Node {
    fn run(&self, values: &mut [Option<Operand>], place: &Place) -> Result<()> {
        let operands = Vec::from_iter(self.inputs.iter().map(|&value| values[value?].as_ref()));
        let is_known = self.operator.reads_only_sizes
            || (!self.operator.is_random && operands.iter().flatten().all(|x| x.is_known));
        let here = if is_known { &Place { device: Device::cpu(), floats: None } } else { place };
        let placed = operands.iter().map(|operand| operand.map(|x| here.receive(x)).transpose());
        let (tensors, outputs) = (placed.collect::<Result<_>>()?, self.outputs.len());
        let call = Call { operands, tensors, outputs, device: &here.device, floats: here.floats };
        let run =
            || function(self.operator.name, &Vec::from_iter(call.all()), || (self.kernel)(&call));
        let results = if is_known { without_contexts(run) } else { run() }?;
        ensure!(
            results.len() >= outputs,
            Invalid,
            "it gives {} outputs, not {outputs}",
            results.len()
        );
        results.iter().try_for_each(|y| crate::tensor::check_rank(y.rank()))?;
        for (value, tensor) in self.outputs.iter().zip(results) {
            value.inspect(|&value| values[value] = Some(Operand { tensor, is_known }));
        }
        self.last_reads.iter().for_each(|&value| values[value] = None);
        Ok(())
    }
}
