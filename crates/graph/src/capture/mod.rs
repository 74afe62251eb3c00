//! Graph capture: running a function on placeholders, which have sizes but no elements, to record
//! its ops.

mod examples;
mod recorder;
mod sizes;

use std::collections::HashMap;

use overdub_core::adapt::{Leaf, with_sizes};
use overdub_core::context::{with_paths, without_contexts};
use overdub_core::op::Spec;
use overdub_core::size::{Origin, Symbols};
use overdub_core::{Adapt, Result, Size, Tensor, ensure};

pub(crate) use examples::{Example, example_of};
pub(crate) use recorder::Recorder;
pub use sizes::sizes_in;

use crate::Graph;
use crate::flat::Flat;

/// Captures the graph of `function`, for an argument of the same sizes as `example`. Nothing is
/// computed, unless a size depends on values: the ops before it then run once, on the example.
///
/// The argument's tensors are the graph's inputs, and any other tensors that `function` uses are
/// constants. It is an error for `function` to read a tensor's value, or to keep a tensor that it
/// made.
///
/// ```
/// use overdub::prelude::*;
///
/// let graph = overdub::graph::capture(&Tensor::ones([3], DType::F32)?, |x| x.exp()?.sum_all())?;
/// assert!(graph.to_string().contains("%1 = exp(%0): f32[3]"));
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn capture<T: Adapt, U: Adapt>(
    example: &T,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<Graph> {
    capture_varying(example, |_, _| None, function)
}

/// Like [`capture`], but keeps the size of an axis [symbolic](overdub_core::size) if `name` returns
/// a name for it. `name` is called for each tensor and axis of the example. Axes with the same name
/// must have the same size.
///
/// ```
/// use overdub::graph::capture_varying;
/// use overdub::prelude::*;
///
/// let batch = |_: overdub::adapt::Leaf<'_>, axis| (axis == 0).then(|| "batch".to_owned());
/// let graph = capture_varying(&Tensor::ones([2, 3], DType::F32)?, batch, |x| x.flatten(0))?;
/// assert!(graph.to_string().contains("reshape(%0): f32[3·s0]"));
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn capture_varying<T: Adapt, U: Adapt>(
    example: &T,
    mut name: impl FnMut(Leaf<'_>, usize) -> Option<String>,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<Graph> {
    let mut named = HashMap::new();
    let size_of = |symbols: &Symbols, leaf: Leaf<'_>, _, axis| {
        let Some(name) = name(leaf, axis) else { return leaf.tensor().dim(axis) };
        let (size, path) = (leaf.tensor().size(axis)?, leaf.path());
        let symbol =
            *named.entry(name.clone()).or_insert_with(|| symbols.fresh(Origin::Input, size));
        let fits = symbol.hint() == size as i64;
        ensure!(
            fits,
            Invalid,
            "`{name}` is both {symbol} and, along axis {axis} of `{path}`, {size}"
        );
        Ok(symbol)
    };
    Ok(with_skeleton(example, size_of, function)?.0)
}

/// Returns the shape of what `function` gives for an argument like `example`. It [captures](capture)
/// the function, so nothing is computed, and no running state changes.
///
/// ```
/// use overdub::nn::Conv2d;
/// use overdub::ops::Conv;
/// use overdub::prelude::*;
///
/// let (conv, photos) = (Conv2d::new(3, 8, 5, Conv::new())?, Tensor::zeros([1000, 3, 999, 999], DType::F32)?);
/// assert_eq!(overdub::graph::output_shape(&photos, |x| conv.forward(x))?, [1000, 8, 995, 995]);
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn output_shape<T: Adapt>(
    example: &T,
    function: impl FnOnce(&T) -> Result<Tensor>,
) -> Result<Vec<usize>> {
    let mut shape = Vec::new();
    capture(example, |argument| function(argument).inspect(|y| shape = y.shape().to_vec()))?;
    Ok(shape)
}

/// Captures `function`, and returns its graph and a skeleton: its result with empty tensors.
/// `size_of` returns the graph's size for an axis, given the tensor, that tensor's position in the
/// argument, and the axis.
pub(crate) fn with_skeleton<T: Adapt, U: Adapt>(
    example: &T,
    mut size_of: impl FnMut(&Symbols, Leaf<'_>, usize, usize) -> Result<Size>,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<(Graph, U)> {
    let (recorder, mut position) = (Recorder::new(Graph::default()), 0);
    let input = |leaf: Leaf<'_>| {
        let (x, symbols) = (leaf.tensor(), recorder.symbols());
        let dims = (0..x.rank()).map(|axis| size_of(symbols, leaf, position, axis));
        let spec = Spec::sized(&dims.collect::<Result<Vec<_>>>()?, x);
        position += 1;
        recorder.input(leaf.path(), spec, Example::Like(x.clone()))
    };
    let skeleton = recorder.record(|| {
        let argument = without_contexts(|| example.adapt(input))?;
        // These symbols come after those of the tensors, as they are bound in that order.
        let unchanged = |leaf: Leaf<'_>| Ok(leaf.tensor().clone());
        let argument = with_sizes(&argument, unchanged, |size| recorder.size_input(size))?;
        let (result, mut position) = (with_paths(&argument, || function(&argument))?, 0);
        argument.adapt(|leaf| {
            if leaf.state().is_some() {
                recorder.update(position, leaf.tensor())?;
            }
            position += 1;
            unchanged(leaf)
        })?;
        result.adapt(|leaf| recorder.output(leaf.path(), leaf.tensor()).and(unchanged(leaf)))?;
        let (flat, skeleton) = Flat::split(&result)?;
        recorder.size_outputs(flat.sizes);
        Ok::<_, overdub_core::Error>(skeleton)
    })?;
    let graph = Graph { borrowed: recorder.borrowed(), ..recorder.finish()? };
    ensure!(
        !recorder.has_placeholders(),
        Captured,
        "the function kept a tensor that it made, which a graph can't repeat; \
         return that tensor, or do that part outside"
    );
    Ok((graph, skeleton))
}
