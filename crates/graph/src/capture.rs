//! The context that writes ops down instead of running them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use overdub_core::backend::Storage;
use overdub_core::context::{
    Call, Context, Identity, Outputs, rehearse, with_paths, without_contexts,
};
use overdub_core::op::Spec;
use overdub_core::{Adapt, DType, Result, Tensor, ensure, within};

use crate::graph::{NodeData, Source};
use crate::{Graph, lock};

/// The graph of `function`, for an argument like `example`. Nothing is computed.
///
/// The tensors of the argument are the graph's inputs, and any others that `function` uses are
/// constants. Reading a value in it is an error, and so is keeping a tensor that it made.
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
    Ok(with_blank_result(example, function)?.0)
}

/// [`capture`], and the function's result with empty tensors in it.
pub(crate) fn with_blank_result<T: Adapt, U: Adapt>(
    example: &T,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<(Graph, U)> {
    let (recorder, blank) =
        (Arc::new(Recorder::default()), Tensor::from_bytes(&[], DType::U8, [0])?);
    let result = rehearse(|| {
        let input = |path: &str, like: &Tensor| recorder.input(path, Spec::like(like));
        let argument =
            without_contexts(|| example.adapt(|leaf| input(leaf.path(), leaf.tensor())))?;
        within(Arc::clone(&recorder), || {
            let (result, mut position) = (with_paths(&argument, || function(&argument))?, 0);
            argument.adapt(|leaf| {
                if leaf.state().is_some() {
                    recorder.update(position, leaf.tensor());
                }
                position += 1;
                Ok(blank.clone())
            })?;
            result.adapt(|leaf| {
                recorder.output(leaf.path(), leaf.tensor());
                Ok(blank.clone())
            })
        })
    })?;
    let graph = recorder.finish();
    ensure!(
        Arc::strong_count(&recorder.token) == 1,
        Captured,
        "the function kept a tensor that it made, which a graph can't repeat; \
         return that tensor, or do that part outside"
    );
    Ok((graph, result))
}

#[derive(Default)]
pub(crate) struct Recorder {
    /// Every placeholder of this graph holds a clone.
    token: Arc<()>,
    draft: Mutex<Draft>,
}

#[derive(Default)]
struct Draft {
    graph: Graph,
    constants: HashMap<Identity, usize>,
}

/// What a placeholder knows.
struct Symbol {
    token: Arc<()>,
    value: usize,
}

impl Recorder {
    pub(crate) fn input(&self, path: &str, spec: Spec) -> Result<Tensor> {
        let graph = &mut lock(&self.draft).graph;
        let value = graph.add_value(spec.clone(), Source::Input);
        graph.inputs.push((path.to_owned(), value));
        self.placeholder(&spec, value)
    }

    pub(crate) fn output(&self, path: &str, tensor: &Tensor) {
        let draft = &mut *lock(&self.draft);
        let value = self.value(draft, tensor);
        draft.graph.outputs.push((path.to_owned(), value));
    }

    /// Notes what the running state at one position of the inputs holds in the end.
    pub(crate) fn update(&self, input: usize, tensor: &Tensor) {
        let draft = &mut *lock(&self.draft);
        let value = self.value(draft, tensor);
        if value != draft.graph.inputs[input].1 {
            draft.graph.updates.push((input, value));
        }
    }

    pub(crate) fn finish(&self) -> Graph {
        std::mem::take(&mut *lock(&self.draft)).graph.pruned()
    }

    fn placeholder(&self, spec: &Spec, value: usize) -> Result<Tensor> {
        Storage::placeholder(spec, Symbol { token: Arc::clone(&self.token), value })
    }

    fn value(&self, Draft { graph, constants }: &mut Draft, tensor: &Tensor) -> usize {
        let mut constant = || graph.add_value(Spec::like(tensor), Source::Constant(tensor.clone()));
        match (tensor.storage().data::<Symbol>(), tensor.identity()) {
            (Some(symbol), _) if Arc::ptr_eq(&symbol.token, &self.token) => symbol.value,
            (_, Some(identity)) => *constants.entry(identity).or_insert_with(constant),
            (_, None) => constant(),
        }
    }
}

impl Context for Recorder {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let draft = &mut *lock(&self.draft);
        let inputs = call.inputs().iter().map(|input| self.value(draft, input)).collect();
        let (graph, specs) = (&mut draft.graph, call.specs());
        let (source, first) = (Source::Node(graph.nodes.len()), graph.values.len());
        let outputs = first..first + specs.len();
        graph.nodes.push(NodeData { op: call.op().to_owned(), inputs, outputs, site: call.site() });
        specs
            .iter()
            .map(|spec| self.placeholder(spec, graph.add_value(spec.clone(), source.clone())))
            .collect()
    }
}
