//! Activation checkpointing, which trades time for memory: the tape logs a stretch of ops instead
//! of keeping their activations.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::tape::{Tape, backward_rule};
use crate::context::{Backward, Handle, Key, attributed_to, marked, marker_in_trace};
use crate::op::{Derivative, Forward, Op, Outputs};
use crate::{Adapt, Result, Tensor};

/// Runs `body` without keeping its activations for the backward pass, which computes them again.
///
/// `body` itself runs once. It is its ops that are repeated, under the same contexts and with the
/// same random keys and state, so a dropout mask repeats and a running mean moves once.
///
/// ```
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![0.0f32], [])?;
/// let slope = grad(&x, |x| overdub::recompute(|| x.sin()?.exp())? * 2)?;
/// assert_eq!(slope.item::<f32>()?, 2.0);
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn recompute<U: Adapt>(body: impl FnOnce() -> Result<U>) -> Result<U> {
    /// Closes the scope on drop. A segment refers to its scope, so the scope must release its
    /// segments even after a panic, to break the reference cycle.
    struct Close(Scope);

    impl Drop for Close {
        fn drop(&mut self) {
            *lock(&self.0.0) = None;
        }
    }

    let close = Close(Scope(Arc::new(Mutex::new(Some(Vec::new())))));
    let result = marked(close.0.clone(), body)?;
    let segments = lock(&close.0.0).take().unwrap_or_default();
    let strip = |x: Tensor, (_, segment): &(usize, Arc<Segment>)| segment.key.strip(&x);
    crate::adapt::lend(&result, |leaf| Ok(segments.iter().fold(leaf.tensor().clone(), strip)))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The segment of each tape, by that tape's address.
type Segments = Vec<(usize, Arc<Segment>)>;

/// The marker of one call of [`recompute`]. It is empty once that call has returned.
#[derive(Clone)]
pub(super) struct Scope(Arc<Mutex<Option<Segments>>>);

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Scope {
    pub(super) fn current() -> Option<Self> {
        marker_in_trace()
    }

    pub(super) fn segment(&self, tape: &Tape) -> Option<Arc<Segment>> {
        let (mut open, address) = (lock(&self.0), std::ptr::from_ref(tape).addr());
        let segments = open.as_mut()?;
        if segments.iter().all(|(known, _)| *known != address) {
            segments.push((address, Arc::default()));
        }
        segments.iter().find(|(known, _)| *known == address).map(|(_, segment)| Arc::clone(segment))
    }
}

/// The ops that one tape saw in one scope. Effects are left out, so their results count as inputs.
#[derive(Default)]
pub(super) struct Segment {
    /// Marks a tensor with the index of the op that made it, and its index among that op's results.
    key: Key<[usize; 2]>,
    ops: Mutex<Vec<Logged>>,
}

struct Logged {
    op: Box<dyn Op>,
    inputs: Vec<Source>,
    wanted: Vec<bool>,
    contexts: Handle,
    line: &'static Location<'static>,
    /// The index of the last op that reads this op's results.
    last_reader: Option<usize>,
}

enum Source {
    Outside(Tensor),
    Result([usize; 2]),
}

/// A derivative that will be built by replaying a segment. It holds the segment and the op's index.
pub(super) struct Deferred(Arc<Segment>, usize);

impl Segment {
    /// Logs an op, and marks its results as belonging to this segment.
    pub(super) fn log(
        self: Arc<Self>,
        forward: &Forward<'_>,
        line: &'static Location<'static>,
        outputs: &mut Outputs,
    ) -> Deferred {
        let mut ops = lock(&self.ops);
        let index = ops.len();
        let source = |&x: &&Tensor| match self.key.get(x) {
            Some(&result @ [maker, _]) => {
                ops[maker].last_reader = Some(index);
                Source::Result(result)
            }
            None => Source::Outside(x.clone()),
        };
        let inputs = forward.inputs.iter().map(source).collect();
        let (op, wanted, contexts) =
            (forward.op.to_owned(), forward.wanted.to_vec(), Handle::current());
        ops.push(Logged { op, inputs, wanted, contexts, line, last_reader: None });
        drop(ops);
        *outputs =
            outputs.iter().enumerate().map(|(i, y)| self.key.attach(y, [index, i])).collect();
        Deferred(self, index)
    }

    /// Runs the ops again, and returns each one's derivative.
    fn replay(&self) -> Result<Vec<Derivative>> {
        let ops = lock(&self.ops);
        let (mut results, mut derivatives) = (Vec::<Outputs>::new(), Vec::new());
        for (index, logged) in ops.iter().enumerate() {
            let input = |source| match source {
                &Source::Result([maker, output]) => &results[maker][output],
                Source::Outside(x) => x,
            };
            let (op, inputs) = (&*logged.op, &Vec::from_iter(logged.inputs.iter().map(input)));
            let wanted = &logged.wanted;
            let mut forward =
                Forward { op, inputs, call: None, wanted, pushes_forward: false, outputs: None };
            let run = || {
                derivatives.push(backward_rule(&mut forward)?.unwrap_or_default());
                logged.last_reader.map_or(Ok(Outputs::default()), |_| forward.finish())
            };
            let outputs =
                logged.contexts.enter(|| attributed_to(logged.line, || marked(Backward, run)))?;
            results.push(outputs);
            for source in &logged.inputs {
                if let &Source::Result([maker, _]) = source
                    && ops[maker].last_reader == Some(index)
                {
                    results[maker] = Outputs::default();
                }
            }
        }
        Ok(derivatives)
    }
}

/// The derivatives that one backward pass has rebuilt and not yet used, by their segment's address.
#[derive(Default)]
pub(super) struct Replays(HashMap<usize, Vec<Derivative>>);

impl Replays {
    pub(super) fn take(&mut self, Deferred(segment, index): &Deferred) -> Result<Derivative> {
        let derivatives = match self.0.entry(Arc::as_ptr(segment).addr()) {
            Entry::Occupied(made) => made.into_mut(),
            Entry::Vacant(place) => place.insert(segment.replay()?),
        };
        Ok(std::mem::take(&mut derivatives[*index]))
    }
}
