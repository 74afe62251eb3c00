//! Writing quantisation in the QDQ form, which runtimes turn into integer products.

use overdub_core::context::without_contexts;
use overdub_core::op::{Dequantize, Op, Quantize};
use overdub_core::{DType, Result, Size, Tensor, size};
use overdub_graph::Node;

use super::draft::Draft;
use super::draft::Setting::Int;

/// Returns the axes of an input of this rank along which a scale or a zero varies.
fn varying(rank: usize, part: &[Size]) -> impl Iterator<Item = (usize, Size)> {
    (rank - part.len()..).zip(part.iter().copied()).filter(|(_, size)| !size.is(1))
}

/// Whether the op converts between `f32`s and bytes, with one grid or with one along an axis.
pub(super) fn is_writable(op: &dyn Op, inputs: &[&Tensor]) -> bool {
    let (&[x, scale, zero], true) = (inputs, op.is::<Quantize>() || op.is::<Dequantize>()) else {
        return false;
    };
    let mut axes = [scale, zero]
        .into_iter()
        .flat_map(|part| varying(x.rank(), part.dims()))
        .map(|(axis, _)| axis);
    let first = axes.next();
    scale.dtype() == DType::F32 && zero.dtype().size() == 1 && axes.all(|axis| Some(axis) == first)
}

impl Draft {
    pub(super) fn quantization(
        &mut self,
        op_type: &str,
        node: Node<'_>,
        names: &[&String],
    ) -> Result<String> {
        let inputs = Vec::from_iter(node.inputs());
        let axis =
            inputs[1..].iter().find_map(|part| varying(inputs[0].dims().len(), part.dims()).next());
        let shape = Vec::from_iter(axis.map(|(_, size)| size));
        let mut part = |index: usize| {
            let count = [size::product(inputs[index].dims())];
            let flat = &count[..shape.len()];
            // Runtimes only recognise a grid that is an initialiser.
            match inputs[index].constant() {
                Some(values) => {
                    let values =
                        without_contexts(|| values.reshape(flat)?.broadcast_to(&shape[..]))?;
                    Ok(self.constant(["scale", "zero"][index - 1], values))
                }
                None => {
                    self.reshape(names[index], flat).and_then(|flat| self.expand(&flat, &shape))
                }
            }
        };
        let (scale, zero) = (part(1)?, part(2)?);
        let settings = Vec::from_iter(axis.map(|(axis, _)| ("axis", Int(axis as i64))));
        Ok(self.add(op_type, &[names[0], &scale, &zero], settings))
    }
}
