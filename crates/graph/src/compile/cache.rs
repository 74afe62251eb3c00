//! The plans of one compiled function, and finding or making the one for an argument.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use overdub_core::adapt::{Leaf, Role, outline};
use overdub_core::size::{Binding, Origin, Symbols};
use overdub_core::{Adapt, Result, Tensor, is_training, threads};

use crate::capture::with_skeleton;
use crate::flat::Flat;
use crate::{Graph, Plan, lock};

/// The plans that are remembered. Each may hold its own copy of folded weights.
const MAX_PLANS: usize = 8;

type Rewrite<'a> = Box<dyn Fn(&Graph) -> Result<Graph> + Send + Sync + 'a>;

pub(super) struct Cache<'a, U> {
    rewrite: Rewrite<'a>,
    /// From the one that was used last.
    recent: Mutex<Vec<Arc<Entry<U>>>>,
    compilations: AtomicUsize,
}

pub(super) struct Entry<U> {
    key: Key,
    /// The shapes of the argument that it was captured with.
    shapes: Vec<Vec<i64>>,
    /// The position and the axis of each size that was left open.
    open: HashSet<[usize; 2]>,
    pub(super) plan: Arc<Plan>,
    /// The result, with empty tensors.
    pub(super) skeleton: U,
}

/// All that a plan depends on, apart from sizes.
#[derive(PartialEq)]
struct Key {
    outline: String,
    is_training: bool,
    threads: usize,
}

impl<U> Default for Cache<'_, U> {
    fn default() -> Self {
        Self::new(Box::new(|graph| graph.frozen()?.optimized()))
    }
}

impl<'a, U> Cache<'a, U> {
    pub(super) fn new(rewrite: Rewrite<'a>) -> Self {
        Self { rewrite, recent: Mutex::default(), compilations: 0.into() }
    }

    pub(super) fn compilations(&self) -> usize {
        self.compilations.load(Ordering::Relaxed)
    }
}

/// The search for one call's plan. A plan may turn out not to fit part of the way through its run.
pub(super) struct Search<'s, 'a, U> {
    cache: &'s Cache<'a, U>,
    tried: Vec<Arc<Entry<U>>>,
    /// Whether a plan has been made for this very argument, so that no other could fit better.
    pub(super) is_exhausted: bool,
}

impl<'s, 'a, U: Adapt> Search<'s, 'a, U> {
    pub(super) fn new(cache: &'s Cache<'a, U>) -> Self {
        Self { cache, tried: Vec::new(), is_exhausted: false }
    }

    /// The next plan whose guards hold for `argument`, which `flat` is the parts of.
    pub(super) fn next<T: Adapt>(
        &mut self,
        argument: &T,
        flat: &Flat,
        function: impl FnOnce(&T) -> Result<U>,
    ) -> Result<(Arc<Entry<U>>, Binding)> {
        let key =
            Key { outline: outline(argument)?, is_training: is_training(), threads: threads() };
        let alike = Vec::from_iter(
            lock(&self.cache.recent).iter().filter(|entry| entry.key == key).cloned(),
        );
        let bind = |plan: &Plan| {
            let mut binding = Binding::default();
            plan.bind(&flat.tensors, &flat.sizes, &mut binding).map(|()| binding)
        };
        let (mut found, mut outdated) = (None, Vec::new());
        for entry in
            alike.iter().filter(|entry| !self.tried.iter().any(|tried| Arc::ptr_eq(tried, entry)))
        {
            if !entry.plan.graph().is_up_to_date()? {
                outdated.push(entry);
            } else if let Ok(binding) = bind(&entry.plan) {
                found = Some((Arc::clone(entry), binding));
                break;
            }
        }
        let (entry, binding) = match found {
            Some(found) => found,
            None => {
                let entry = self.cache.compile(key, &alike, argument, &flat.tensors, function)?;
                self.is_exhausted = true;
                bind(&entry.plan).map(|binding| (entry, binding))?
            }
        };
        let mut recent = lock(&self.cache.recent);
        recent
            .retain(|other| !outdated.iter().chain([&&entry]).any(|gone| Arc::ptr_eq(gone, other)));
        recent.insert(0, Arc::clone(&entry));
        recent.truncate(MAX_PLANS);
        self.tried.push(Arc::clone(&entry));
        Ok((entry, binding))
    }
}

impl<U: Adapt> Cache<'_, U> {
    /// The floats of a struct are probably weights, so their sizes are only left open once they have been seen to change.
    fn compile<T: Adapt>(
        &self,
        key: Key,
        alike: &[Arc<Entry<U>>],
        argument: &T,
        tensors: &[Tensor],
        function: impl FnOnce(&T) -> Result<U>,
    ) -> Result<Arc<Entry<U>>> {
        let shapes = Vec::from_iter(
            tensors.iter().map(|x| Vec::from_iter(x.dims().iter().map(|size| size.hint()))),
        );
        let mut open = HashSet::new();
        let size_of = |symbols: &Symbols, leaf: Leaf<'_>, position: usize, axis: usize| {
            let has_changed = |earlier: &Arc<Entry<U>>| {
                earlier.open.contains(&[position, axis])
                    || earlier.shapes[position][axis] != shapes[position][axis]
            };
            let size = leaf.tensor().size(axis)?;
            if leaf.is_in_struct()
                && leaf.role() != Role::Discrete
                && !alike.iter().any(has_changed)
            {
                return Ok(size.into());
            }
            open.insert([position, axis]);
            Ok(symbols.fresh(Origin::Input, size))
        };
        self.compilations.fetch_add(1, Ordering::Relaxed);
        let (graph, skeleton) = with_skeleton(argument, size_of, function)?;
        let plan = Arc::new((self.rewrite)(&graph)?.plan());
        Ok(Arc::new(Entry { key, shapes, open, plan, skeleton }))
    }
}
