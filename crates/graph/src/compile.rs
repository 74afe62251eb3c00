//! A function that is compiled once for each kind of argument.

use std::fmt;
use std::sync::{Arc, Mutex};

use overdub_core::adapt::outline;
use overdub_core::context::is_intercepted;
use overdub_core::{Adapt, Result, is_training, threads};

use crate::capture::with_blank_result;
use crate::{Graph, Plan, lock};

/// The kinds of argument that are remembered. Each may hold its own copy of folded weights.
const MAX_PLANS: usize = 8;

/// A faster form of `function`, which [`call`](Compiled::call) runs.
///
/// `function` is [captured](crate::capture) once for each [`outline`] of its argument, in and out of
/// training. Whatever else it reads then is fixed from there on, apart from running state and random
/// keys. The tensors that it closes over are constants, so a model that it borrows has its batch norm
/// folded, while one in its argument may change from call to call.
///
/// Under any context, such as `grad`, it runs as it is written, so the context sees the same ops.
pub fn compile<'a, T: Adapt, U: Adapt>(
    function: impl Fn(&T) -> Result<U> + Send + Sync + 'a,
) -> Compiled<'a, T, U> {
    Compiled {
        function: Box::new(function),
        rewrite: Box::new(|graph| graph.frozen()?.optimized()),
        recent: Mutex::default(),
    }
}

type Function<'a, T, U> = Box<dyn Fn(&T) -> Result<U> + Send + Sync + 'a>;

/// What [`compile`] returns. Threads may share it.
#[must_use]
pub struct Compiled<'a, T, U> {
    function: Function<'a, T, U>,
    rewrite: Function<'a, Graph, Graph>,
    /// From the one that was used longest ago.
    recent: Mutex<Vec<Arc<Entry<U>>>>,
}

struct Entry<U> {
    key: (String, bool, usize),
    plan: Arc<Plan>,
    /// The result, with empty tensors.
    blank: U,
}

impl<'a, T: Adapt, U: Adapt> Compiled<'a, T, U> {
    /// Replaces the rewriting, which by default is `graph.frozen()?.optimized()`.
    pub fn rewriting(self, rewrite: impl Fn(&Graph) -> Result<Graph> + Send + Sync + 'a) -> Self {
        Self { rewrite: Box::new(rewrite), recent: Mutex::default(), ..self }
    }

    /// The function's result. It is compiled first, if this kind of argument is new.
    pub fn call(&self, argument: &T) -> Result<U> {
        if is_intercepted() {
            return (self.function)(argument);
        }
        let entry = self.entry(argument)?;
        let mut results = entry.plan.run(argument)?.into_iter();
        entry.blank.adapt(|leaf| Ok(results.next().unwrap_or_else(|| leaf.tensor().clone())))
    }

    /// The plan that [`call`](Self::call) would run.
    pub fn plan(&self, argument: &T) -> Result<Arc<Plan>> {
        Ok(Arc::clone(&self.entry(argument)?.plan))
    }

    fn entry(&self, argument: &T) -> Result<Arc<Entry<U>>> {
        let key = (outline(argument)?, is_training(), threads());
        let known = lock(&self.recent).iter().find(|entry| entry.key == key).cloned();
        let entry = match known {
            Some(entry) if entry.plan.graph().is_up_to_date()? => entry,
            _ => {
                let (graph, blank) = with_blank_result(argument, &self.function)?;
                Arc::new(Entry { key, plan: Arc::new((self.rewrite)(&graph)?.plan()), blank })
            }
        };
        let mut recent = lock(&self.recent);
        recent.retain(|other| other.key != entry.key);
        if recent.len() == MAX_PLANS {
            recent.remove(0);
        }
        recent.push(Arc::clone(&entry));
        Ok(entry)
    }
}

impl<T, U> fmt::Debug for Compiled<'_, T, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled").field("plans", &lock(&self.recent).len()).finish_non_exhaustive()
    }
}
