//! Where a graph's symbols get their values, and where they are used.

use std::collections::{HashMap, HashSet};

use overdub_core::op::{Op, Spec};
use overdub_core::size::{Guard, Part, Size};
use overdub_core::{Result, ensure};

use crate::Graph;

/// A size as a hash key, compared by its formula. Comparing the sizes themselves would add guards.
#[derive(Clone, Copy)]
pub(crate) struct Formula(pub(crate) Size);

impl PartialEq for Formula {
    fn eq(&self, other: &Self) -> bool {
        self.0.is_identical(other.0)
    }
}

impl Eq for Formula {}

impl std::hash::Hash for Formula {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// The sizes among an op's settings.
pub(crate) fn sizes_of(op: &dyn Op) -> Vec<Size> {
    let mut sizes = Vec::new();
    op.map_sizes(&mut |size| {
        sizes.push(size);
        size
    });
    sizes
}

pub(crate) fn has_formulas(op: &dyn Op) -> bool {
    sizes_of(op).into_iter().any(|size| size.constant().is_none())
}

/// Returns `spec` with simplified sizes. The copy shares no layout with a tensor, so it doesn't
/// count among any tensor's handles.
pub(crate) fn simplified(spec: &Spec) -> Spec {
    spec.map_sizes(Size::simplified)
}

impl Graph {
    /// Makes a graph that has just been recorded ready for use.
    pub(crate) fn finished(mut self) -> Result<Self> {
        self.simplify_sizes();
        let binders = self.mark_binders();
        // A guard belongs to the graph that binds the last of its symbols, which may be a body.
        let is_here = |guard: &Guard| {
            let newest =
                guard.formula().symbols().into_iter().filter(|symbol| symbol.depends_on_values());
            match newest.max_by_key(|symbol| symbol.age()) {
                Some(symbol) => binders.contains_key(&Formula(symbol)),
                None => !self.is_body,
            }
        };
        self.guards = self
            .symbols
            .guards()
            .into_iter()
            .filter_map(Guard::simplified)
            .filter(is_here)
            .collect();
        let graph = self.pruned();
        let effect = graph.nodes().find(|node| node.must_run());
        let decision = graph
            .guards
            .iter()
            .find(|guard| guard.formula().depends_on_values() && !guard.is_check());
        if let Some((effect, guard)) = effect.zip(decision) {
            ensure!(
                false,
                Captured,
                "the function looks at a size that depends on values, at {}, and has the effect {}, so it can't start \
                 afresh when that size changes; pass the size on with `dim`, or choose with `cond`",
                guard.location(),
                effect.op().name()
            );
        }
        Ok(graph)
    }

    /// Simplifies every size, removing the symbols that guards have shown to equal others.
    fn simplify_sizes(&mut self) {
        self.values.iter_mut().for_each(|value| value.spec = simplified(&value.spec));
        for size in self.size_inputs.iter_mut().chain(&mut self.size_outputs) {
            *size = size.simplified();
        }
        for node in &mut self.nodes {
            if let Some(op) = node.op.map_sizes(&mut Size::simplified) {
                node.has_formulas = has_formulas(&*op);
                node.op = op;
            }
        }
    }

    /// Finds the nodes whose results give symbols their values, and returns each symbol's node.
    fn mark_binders(&mut self) -> HashMap<Formula, usize> {
        let inputs =
            self.inputs().flat_map(|(_, value)| value.dims()).flat_map(|size| size.symbols());
        let (given, mut binders) = (HashSet::<_>::from_iter(inputs.map(Formula)), HashMap::new());
        for (index, node) in self.nodes.iter_mut().enumerate() {
            let settings = if node.has_formulas { sizes_of(&*node.op) } else { Vec::new() };
            for &size in
                self.values[node.outputs.clone()].iter().flat_map(|value| value.spec.dims())
            {
                let is_new = size.is_symbolic()
                    && !binders.contains_key(&Formula(size))
                    && !given.contains(&Formula(size))
                    && size.depends_on_values()
                    && matches!(size.part(), Part::Symbol)
                    // In a body, a symbol from outside may first appear among an op's settings.
                    && (!self.is_body || size.age() >= self.first_symbol)
                    && !settings.iter().any(|setting| setting.is_identical(size));
                if is_new {
                    binders.insert(Formula(size), index);
                    node.binds.push(size);
                }
            }
        }
        binders
    }

    /// The symbols that it uses, but that none of its nodes binds.
    pub(crate) fn free_symbols(&self) -> Vec<Size> {
        let specs = self.values.iter().flat_map(|value| value.spec.dims()).copied();
        let settings = self.nodes.iter().flat_map(|node| sizes_of(&*node.op));
        let sizes = specs.chain(settings).chain(self.guards.iter().map(Guard::formula));
        let mut seen = HashSet::<_>::from_iter(
            self.nodes.iter().flat_map(|node| &node.binds).copied().map(Formula),
        );
        let formulas =
            HashSet::<_>::from_iter(sizes.filter(|size| size.is_symbolic()).map(Formula));
        let symbols = formulas.into_iter().flat_map(|formula| formula.0.symbols());
        let mut free = Vec::from_iter(symbols.filter(|&symbol| seen.insert(Formula(symbol))));
        free.sort_by_key(|symbol| symbol.age());
        free
    }
}

/// The symbols that depend on values, and that some part of a graph uses.
#[derive(Default)]
pub(crate) struct UsedSymbols(HashSet<Formula>);

impl UsedSymbols {
    pub(crate) fn add(&mut self, sizes: impl IntoIterator<Item = Size>) {
        for size in sizes {
            if size.is_symbolic() && self.0.insert(Formula(size)) && size.depends_on_values() {
                self.0.extend(size.symbols().into_iter().map(Formula));
            }
        }
    }

    pub(crate) fn contains(&self, symbol: Size) -> bool {
        self.0.contains(&Formula(symbol))
    }
}
