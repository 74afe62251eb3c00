//! Keeping 16-bit values narrow for as long as possible, as mixed precision needs on a GPU.
//!
//! Every `f32` holds a 16-bit float exactly, so none of this changes a result.

use std::collections::HashMap;

use overdub_core::context::Outputs;
use overdub_core::op::{Cast, Concat, Summarize, View, apply};
use overdub_core::{DType, Result, Tensor};

use super::pattern::{is_generated, widened};
use crate::{Node, Pass, Value, Values};

/// Returns a pass that moves widening casts after views and joins, moves narrowing casts before views,
/// and drops the pairs that then meet. What is left lies next to the ops that it can be fused with.
pub(super) fn move_casts() -> impl Pass {
    MoveCasts(HashMap::new())
}

/// The 16-bit form, in the new graph, of each `f32` value that has one.
struct MoveCasts(HashMap<usize, Tensor>);

impl MoveCasts {
    fn narrow_form(&self, value: Value<'_>) -> Option<&Tensor> {
        self.0.get(&value.index())
    }

    /// Returns `value` rounded to a 16-bit type.
    fn narrowed(&self, value: Value<'_>, dtype: DType, new: &Values) -> Result<Tensor> {
        match (self.narrow_form(value), value.made_by()) {
            (Some(narrow), _) if narrow.dtype() == dtype => Ok(narrow.clone()),
            (_, Some((view @ (View::Reshape { .. } | View::Permute { .. }), [source]))) => {
                apply(view, &[&self.narrowed(source, dtype, new)?])?.one()
            }
            _ => new[value].cast(dtype),
        }
    }
}

impl Pass for MoveCasts {
    fn applies_to(&self, node: Node<'_>) -> bool {
        node.op().is::<Cast>() && is_generated(node)
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        let (op, Some(y)) = (node.op(), node.outputs().next().filter(|_| is_generated(node)))
        else {
            return Ok(None);
        };
        if let Some(x) = widened(node) {
            self.0.insert(y.index(), new[x].clone());
            return Ok(None);
        }
        if let Some((&Cast { dtype, .. }, [x])) = node.matching()
            && dtype.is_half()
            && x.spec().dtype() == DType::F32
        {
            return Ok(Some(self.narrowed(x, dtype, new)?.into()));
        }
        if op.is::<Summarize>() {
            let inputs = node.inputs().map(|x| self.narrow_form(x).unwrap_or(&new[x]));
            return apply(op, &Vec::from_iter(inputs)).map(Some);
        }
        // Widening after a broadcast would take more work than before it.
        let is_view = op.downcast_ref().is_some_and(|view| !matches!(view, View::Broadcast { .. }));
        let narrow: Option<Vec<_>> = node.inputs().map(|x| self.narrow_form(x)).collect();
        let is_alike = |all: &Vec<&Tensor>| all.iter().all(|x| x.dtype() == all[0].dtype());
        let Some(narrow) = narrow.filter(|_| is_view || op.is::<Concat>()).filter(is_alike) else {
            return Ok(None);
        };
        let narrow = apply(op, &narrow)?.one()?;
        self.0.insert(y.index(), narrow.clone());
        Ok(Some(narrow.promoted()?.into()))
    }
}
