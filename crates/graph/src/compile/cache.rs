//! The plans of one compiled function, and finding or making the one for an argument.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use overdub_core::adapt::{Leaf, Outline, Role};
use overdub_core::context::is_intercepted;
use overdub_core::size::{Binding, Origin, Symbols};
use overdub_core::{Adapt, Handles, Result, Tensor, ensure, is_training, threads};

use crate::capture::with_skeleton;
use crate::flat::Flat;
use crate::{Graph, Plan, lock};

/// The most plans that are cached. Each may hold its own copy of folded weights.
const MAX_PLANS: usize = 8;

type Rewrite<'a> = Box<dyn Fn(&Graph) -> Result<Graph> + Send + Sync + 'a>;

pub(super) struct Cache<'a, U> {
    rewrite: Rewrite<'a>,
    /// The cached plans, most recently used first.
    recent: Mutex<Vec<Arc<Entry<U>>>>,
    compilations: AtomicUsize,
}

pub(super) struct Entry<U> {
    key: Arc<Key>,
    sizes: Arc<Sizes>,
    /// The tensors that the function closed over, each with its number of handles at capture.
    borrowed: Vec<(Handles, usize)>,
    pub(super) plan: Arc<Plan>,
    /// The result, with empty tensors.
    pub(super) skeleton: U,
}

struct Sizes {
    /// The shapes of the argument that a plan was captured with.
    shapes: Vec<Vec<i64>>,
    /// The tensor position and the axis of each size that was left symbolic.
    open: HashSet<[usize; 2]>,
}

impl<U> Entry<U> {
    /// Returns whether the plan's constants and frozen state are still current. The function
    /// borrows the tensors that it closes over, so one can only lose a handle if it is behind a
    /// lock, or if the handle belonged to someone else. In the first case, the function would read
    /// a different tensor.
    fn is_up_to_date(&self) -> Result<bool> {
        let is_held = self.borrowed.iter().all(|(handles, count)| handles.count() >= *count);
        Ok(is_held && self.plan.graph().is_up_to_date()?)
    }
}

/// All that a plan depends on, apart from sizes.
#[derive(PartialEq)]
struct Key {
    outline: Outline,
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
    key: Arc<Key>,
    tried: Vec<Arc<Entry<U>>>,
    /// Whether a plan has been compiled for this exact argument, so that no other could fit better.
    pub(super) is_exhausted: bool,
}

impl<'s, 'a, U: Adapt> Search<'s, 'a, U> {
    /// Starts a search. It is an error if `argument` has a field that can't be compared, since no
    /// plan could be trusted for it.
    pub(super) fn new(cache: &'s Cache<'a, U>, argument: &impl Adapt) -> Result<Self> {
        let outline = Outline::of(argument)?;
        let opaque = outline.opaque_field();
        ensure!(
            opaque.is_none(),
            Unsupported,
            "arguments {}",
            super::cannot_compare(opaque.unwrap_or_default())
        );
        Ok(Self::with(cache, outline))
    }

    /// Starts a search, or returns `None` if the function must run eagerly.
    pub(super) fn unless_eager(
        cache: &'s Cache<'a, U>,
        argument: &impl Adapt,
    ) -> Result<Option<Self>> {
        if is_intercepted() {
            return Ok(None);
        }
        let outline = Outline::of(argument)?;
        Ok(outline.opaque_field().is_none().then(|| Self::with(cache, outline)))
    }

    fn with(cache: &'s Cache<'a, U>, outline: Outline) -> Self {
        let key = Arc::new(Key { outline, is_training: is_training(), threads: threads() });
        Self { cache, key, tried: Vec::new(), is_exhausted: false }
    }

    /// Returns the next plan whose guards hold for `argument`, and compiles one if none is left.
    /// `flat` holds the argument's tensors and sizes.
    pub(super) fn next<T: Adapt>(
        &mut self,
        argument: &T,
        flat: &Flat,
        function: impl FnOnce(&T) -> Result<U>,
    ) -> Result<(Arc<Entry<U>>, Binding)> {
        let mut alike = lock(&self.cache.recent).clone();
        alike.retain(|entry| entry.key == self.key);
        let sizes = Vec::from_iter(alike.iter().map(|entry| Arc::clone(&entry.sizes)));
        let bind = |plan: &Plan| {
            let mut binding = Binding::default();
            plan.bind(&flat.tensors, &flat.sizes, &mut binding).map(|()| binding)
        };
        let mut found = None;
        for entry in alike {
            if self.tried.iter().any(|tried| Arc::ptr_eq(tried, &entry)) {
                continue;
            }
            if !entry.is_up_to_date()? {
                lock(&self.cache.recent).retain(|other| !Arc::ptr_eq(other, &entry));
            } else if let Ok(binding) = bind(&entry.plan) {
                found = Some((entry, binding));
                break;
            }
        }
        let (entry, binding) = match found {
            Some(found) => found,
            None => {
                let entry = self.cache.compile(
                    Arc::clone(&self.key),
                    &sizes,
                    argument,
                    &flat.tensors,
                    function,
                )?;
                self.is_exhausted = true;
                bind(&entry.plan).map(|binding| (entry, binding))?
            }
        };
        let mut recent = lock(&self.cache.recent);
        recent.retain(|other| !Arc::ptr_eq(other, &entry));
        recent.insert(0, Arc::clone(&entry));
        recent.truncate(MAX_PLANS);
        self.tried.push(Arc::clone(&entry));
        Ok((entry, binding))
    }
}

impl<U: Adapt> Cache<'_, U> {
    /// Captures, rewrites and plans `function`. A struct's float tensors are probably weights, so
    /// their sizes only become symbolic once they have been seen to change.
    fn compile<T: Adapt>(
        &self,
        key: Arc<Key>,
        alike: &[Arc<Sizes>],
        argument: &T,
        tensors: &[Tensor],
        function: impl FnOnce(&T) -> Result<U>,
    ) -> Result<Arc<Entry<U>>> {
        let shapes = Vec::from_iter(
            tensors.iter().map(|x| Vec::from_iter(x.dims().iter().map(|size| size.hint()))),
        );
        let mut open = HashSet::new();
        let size_of = |symbols: &Symbols, leaf: Leaf<'_>, position: usize, axis: usize| {
            let has_changed = |earlier: &Arc<Sizes>| {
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
        let counted = graph.borrowed.into_iter().map(|handles| (handles.count(), handles));
        let borrowed = counted
            .filter(|(count, _)| *count > 0)
            .map(|(count, handles)| (handles, count))
            .collect();
        Ok(Arc::new(Entry {
            key,
            sizes: Arc::new(Sizes { shapes, open }),
            borrowed,
            plan,
            skeleton,
        }))
    }
}
