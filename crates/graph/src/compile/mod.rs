//! A function that is compiled once for each kind of argument.

mod argument;
mod cache;
mod mutable;

use std::fmt;
use std::sync::Arc;

pub use argument::Argument;
use cache::{Cache, Search};
pub use mutable::{CompiledMut, compile_mut};
use overdub_core::{Adapt, Result};

use crate::flat::Flat;
use crate::{Graph, Plan};

/// Returns a compiled form of `function`, which [`call`](Compiled::call) runs.
///
/// `function` is [captured](crate::capture) once for each [`Outline`](overdub_core::adapt::Outline)
/// of its argument, in and out of training, with the argument's sizes left
/// [symbolic](overdub_core::size). Anything else that it reads is fixed at capture, except running
/// state, random keys, and tensors that are replaced behind a lock. The tensors that it closes over
/// are constants, so a model that it borrows has its batch norm folded, while a model in its
/// argument may change from call to call.
///
/// Under any context, such as `grad`, the function runs eagerly, so the context sees the same ops.
/// It also runs eagerly if the argument has a skipped field that `==` can't compare, since no plan
/// could be trusted for that argument.
pub fn compile<'a, T: Adapt, U: Adapt>(
    function: impl Fn(&T) -> Result<U> + Send + Sync + 'a,
) -> Compiled<'a, T, U> {
    Compiled { function: Box::new(function), cache: Cache::default() }
}

/// Returns the end of an error message about values that have an [opaque
/// field](overdub_core::adapt::Outline::opaque_field).
pub(crate) fn cannot_compare(field: &str) -> String {
    format!(
        "can't be compared, because `{field}` is skipped, and isn't `PartialEq + Send + Sync + 'static`"
    )
}

type Function<'a, T, U> = Box<dyn Fn(&T) -> Result<U> + Send + Sync + 'a>;

/// What [`compile`] returns. Threads may share it.
#[must_use]
pub struct Compiled<'a, T, U> {
    function: Function<'a, T, U>,
    cache: Cache<'a, U>,
}

impl<'a, T: Adapt, U: Adapt> Compiled<'a, T, U> {
    /// Replaces the graph rewrite, which by default is `graph.frozen()?.optimized()`.
    pub fn rewriting(self, rewrite: impl Fn(&Graph) -> Result<Graph> + Send + Sync + 'a) -> Self {
        Self { cache: Cache::new(Box::new(rewrite)), ..self }
    }

    /// Runs the function, and compiles it first if this kind of argument is new.
    pub fn call(&self, argument: impl Argument<T>) -> Result<U> {
        let argument = &*argument.lend()?;
        let Some(mut search) = Search::unless_eager(&self.cache, argument)? else {
            return (self.function)(argument);
        };
        loop {
            let (mut flat, _) = Flat::split(argument)?;
            let (entry, mut binding) = search.next(argument, &flat, &self.function)?;
            match entry.plan.results(&mut flat.tensors, &mut binding) {
                Ok((mut results, updates)) => {
                    entry.plan.write_back(argument, updates)?;
                    return results.fill(&entry.skeleton);
                }
                Err(error) if search.is_exhausted || !entry.plan.can_start_afresh(&error) => {
                    return Err(error);
                }
                Err(_) => {}
            }
        }
    }

    /// The plan that [`call`](Self::call) would run.
    pub fn plan(&self, argument: impl Argument<T>) -> Result<Arc<Plan>> {
        let argument = &*argument.lend()?;
        let (entry, _) = Search::new(&self.cache, argument)?.next(
            argument,
            &Flat::split(argument)?.0,
            &self.function,
        )?;
        Ok(Arc::clone(&entry.plan))
    }

    /// How many times the function has been captured. If that keeps growing, the [guards](Graph::guards) of a plan tell why.
    pub fn compilations(&self) -> usize {
        self.cache.compilations()
    }
}

impl<T, U> fmt::Debug for Compiled<'_, T, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled")
            .field("compilations", &self.cache.compilations())
            .finish_non_exhaustive()
    }
}
