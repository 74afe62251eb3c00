//! A graph that an op owns.

use std::fmt;
use std::sync::Arc;

use overdub_core::context::is_intercepted;
use overdub_core::op::Spec;
use overdub_core::size::{Binding, Size};
use overdub_core::{Error, ErrorKind, Result, Tensor, ensure};

use crate::{Graph, Plan};

/// A branch of a [`Cond`](super::Cond), or the body of a [`Loop`](super::Loop). It has no effects.
#[derive(Clone)]
pub struct Subgraph {
    /// Two plans: the graph as captured, for use under contexts, and the optimised one, for back
    /// ends.
    plans: Arc<[Plan; 2]>,
    /// Each symbol that comes from the enclosing graph, with its value.
    sizes: Vec<(Size, Size)>,
}

impl fmt::Debug for Subgraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subgraph({} ops)", self.graph().nodes().len())
    }
}

impl Subgraph {
    pub(super) fn new(graph: Graph) -> Result<Self> {
        let optimized = graph.optimized()?;
        let symbols = [graph.free_symbols(), optimized.free_symbols()].concat();
        let sizes = symbols.into_iter().map(|symbol| (symbol, symbol)).collect();
        Ok(Self { plans: Arc::new([graph.plan(), optimized.plan()]), sizes })
    }

    /// The graph, as it was captured. Its sizes are formulas in the symbols of that capture.
    pub fn graph(&self) -> &Graph {
        self.plans[0].graph()
    }

    pub(super) fn input_count(&self) -> usize {
        self.graph().inputs().len()
    }

    pub(super) fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Self {
        let sizes = self.sizes.iter().map(|&(symbol, value)| (symbol, replace(value)));
        Self { plans: Arc::clone(&self.plans), sizes: sizes.collect() }
    }

    fn binding(&self) -> Binding {
        let mut binding = Binding::default();
        self.sizes.iter().for_each(|&(symbol, value)| _ = binding.unify(symbol, value));
        binding
    }

    /// Returns the specs of the results. A size that depends on values inside the subgraph is
    /// unknown.
    pub(super) fn result_specs(&self) -> Vec<Spec> {
        let mut binding = self.binding();
        let is_outer =
            |symbol: &Size| self.sizes.iter().any(|(outer, _)| outer.is_identical(*symbol));
        let mut outside = |size: Size| match size.symbols().iter().all(is_outer) {
            true => binding.evaluate(size),
            false => Size::UNKNOWN,
        };
        self.graph().outputs().map(|(_, value)| value.spec().map_sizes(&mut outside)).collect()
    }

    /// Runs the subgraph, and returns its results. The current contexts see its ops.
    pub(super) fn run(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (plan, mut binding) = (&self.plans[usize::from(!is_intercepted())], self.binding());
        let count = self.input_count();
        ensure!(
            inputs.len() == count,
            Invalid,
            "its graph has {count} inputs, not {}",
            inputs.len()
        );
        // The op's inputs are all on one device, but the graph may expect a random key on another.
        for (x, (_, input)) in inputs.iter_mut().zip(plan.graph().inputs()) {
            if x.device() != input.spec().device() {
                *x = overdub_core::Adapt::to(x, input.spec().device())?;
            }
        }
        plan.bind(&inputs, &[], &mut binding)
            .map_err(|error| Error::new(ErrorKind::Guard, error))?;
        Ok(plan.results(&mut inputs, &mut binding)?.0.tensors)
    }
}

/// Moves all the tensors to the first of their devices that isn't the CPU, if there is one.
pub(super) fn on_one_device(tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let device = tensors.iter().map(Tensor::device).find(|&device| *device != Default::default());
    let Some(device) = device.cloned() else { return Ok(tensors) };
    overdub_core::Adapt::to(&tensors, &device)
}
