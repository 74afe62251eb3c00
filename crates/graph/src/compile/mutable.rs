//! A compiled function that updates some state in place.

use std::fmt;
use std::sync::Arc;

use overdub_core::adapt::Outline;
use overdub_core::{Adapt, Result};

use super::Argument;
use super::argument::sealed::Lend;
use super::cache::{Cache, Search};
use crate::flat::Flat;
use crate::{Graph, Plan};

/// [`compile`](crate::compile), for a function that also changes some state: a model and its optimiser, or a key-value cache.
///
/// Each call donates the state's tensors to the graph, so an optimiser's step and a cache's new
/// tokens are written in place. A tensor that something else still holds, such as a clone of the
/// model, is not overwritten. After an error, the state keeps the changes made before the error, as
/// it would without compiling.
///
/// ```
/// use overdub::prelude::*;
///
/// let add = overdub::compile_mut(|total: &mut Tensor, x: &Tensor| {
///     *total = (&*total + x.sum_all())?;
///     Ok(())
/// });
/// let mut total = Tensor::zeros([], DType::I64)?;
/// add.call(&mut total, &Tensor::arange(4)?)?;
/// add.call(&mut total, &Tensor::arange(5)?)?;
/// assert_eq!((total.item::<i64>()?, add.compilations()), (16, 1));
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn compile_mut<'a, S: Adapt, T: Adapt, U: Adapt>(
    function: impl Fn(&mut S, &T) -> Result<U> + Send + Sync + 'a,
) -> CompiledMut<'a, S, T, U> {
    CompiledMut { function: Box::new(function), cache: Cache::default() }
}

type Function<'a, S, T, U> = Box<dyn Fn(&mut S, &T) -> Result<U> + Send + Sync + 'a>;

/// What [`compile_mut`] returns.
#[must_use]
pub struct CompiledMut<'a, S, T, U> {
    function: Function<'a, S, T, U>,
    /// Each plan returns the new state, whether its outline is unchanged, and the function's
    /// result.
    cache: Cache<'a, (S, bool, U)>,
}

impl<'a, S: Adapt, T: Adapt, U: Adapt> CompiledMut<'a, S, T, U> {
    /// Replaces the graph rewrite, which by default is `graph.frozen()?.optimized()`.
    pub fn rewriting(self, rewrite: impl Fn(&Graph) -> Result<Graph> + Send + Sync + 'a) -> Self {
        Self { cache: Cache::new(Box::new(rewrite)), ..self }
    }

    /// Runs the function, and compiles it first if this kind of state and argument is new.
    pub fn call(&self, state: &mut S, argument: impl Argument<T>) -> Result<U> {
        let argument = &*argument.lend()?;
        let mut ongoing = None;
        loop {
            let both = (&*state, argument).lend()?;
            if ongoing.is_none() {
                ongoing = Search::unless_eager(&self.cache, &*both)?;
            }
            let Some(search) = &mut ongoing else {
                drop(both);
                return (self.function)(state, argument);
            };
            let (mut flat, (skeleton, _)) = Flat::split::<(S, T)>(&both)?;
            let (entry, mut binding) = search.next(&*both, &flat, |both| self.on_copy(both))?;
            drop(both);
            // From here on, `flat` has the only handles on the state's tensors.
            *state = skeleton;
            let (new_state, keeps_outline, result) = &entry.skeleton;
            match entry.plan.results(&mut flat.tensors, &mut binding) {
                Ok((mut results, updates)) => {
                    entry.plan.write_back(&*(&*state, argument).lend()?, updates)?;
                    // The caller's own skeleton keeps whatever an outline doesn't compare, such as an optimiser's lineage.
                    *state = results.fill(if *keeps_outline { state } else { new_state })?;
                    return results.fill(result);
                }
                Err(error) => {
                    *state = flat.fill(state)?;
                    if search.is_exhausted || !entry.plan.can_start_afresh(&error) {
                        return Err(error);
                    }
                }
            }
        }
    }

    /// The plan that [`call`](Self::call) would run.
    pub fn plan(&self, state: &S, argument: impl Argument<T>) -> Result<Arc<Plan>> {
        let argument = argument.lend()?;
        let both = (state, &*argument).lend()?;
        let (flat, _) = Flat::split::<(S, T)>(&both)?;
        Ok(Arc::clone(
            &Search::new(&self.cache, &*both)?
                .next(&*both, &flat, |both| self.on_copy(both))?
                .0
                .plan,
        ))
    }

    /// How many times the function has been captured.
    pub fn compilations(&self) -> usize {
        self.cache.compilations()
    }

    fn on_copy(&self, (old, argument): &(S, T)) -> Result<(S, bool, U)> {
        let mut state = old.deep_clone()?;
        let result = (self.function)(&mut state, argument)?;
        let keeps_outline = Outline::of(&state)? == Outline::of(old)?;
        Ok((state, keeps_outline, result))
    }
}

impl<S, T, U> fmt::Debug for CompiledMut<'_, S, T, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompiledMut")
            .field("compilations", &self.cache.compilations())
            .finish_non_exhaustive()
    }
}
