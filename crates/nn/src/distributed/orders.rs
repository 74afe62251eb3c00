//! The order in which a gradient's elements are sent between ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use overdub_core::{Adapt, Result, Tensor};

use super::World;

/// For each parameter's path, its gradient's axes from the outermost in memory to the innermost.
///
/// Kernels leave a gradient in the layout that suits them, and the optimiser passes that layout on
/// to the weight. Sending it in memory order saves two transposes, and keeps the next forward pass
/// fast. The ranks' kernels may differ, so all use the layouts that rank 0 had at the first step.
#[derive(Debug, Default)]
pub(super) struct Orders(BTreeMap<String, Vec<usize>>);

impl Orders {
    pub(super) fn learn(world: &World, gradients: &impl Adapt) -> Result<Self> {
        let mut orders = BTreeMap::new();
        for (path, gradient) in gradients.tensors()?.into_iter().filter(|_| world.rank() == 0) {
            let mut axes = Vec::from_iter(0..gradient.rank());
            axes.sort_by_key(|&axis| Reverse(gradient.strides()[axis]));
            orders.insert(path, axes);
        }
        let all = world.gather(&serde_json::to_vec(&orders).map_err(io::Error::from)?)?;
        Ok(Self(serde_json::from_slice(&all[0]).map_err(io::Error::from)?))
    }

    /// Returns a permuted view of `gradient`, whose row-major order is the order to send.
    pub(super) fn apply(&self, path: &str, gradient: &Tensor) -> Result<Tensor> {
        self.of(path, gradient).map_or_else(|| Ok(gradient.clone()), |axes| gradient.permute(axes))
    }

    /// Restores the original axis order of a tensor that [`apply`](Self::apply) permuted.
    pub(super) fn undo(&self, path: &str, sent: &Tensor) -> Result<Tensor> {
        let Some(axes) = self.of(path, sent) else { return Ok(sent.clone()) };
        let mut inverse = Vec::from_iter(0..axes.len());
        inverse.sort_by_key(|&place| axes[place]);
        sent.permute(inverse)
    }

    fn of(&self, path: &str, tensor: &Tensor) -> Option<Vec<usize>> {
        self.0.get(path).filter(|axes| axes.len() == tensor.rank()).cloned()
    }
}
