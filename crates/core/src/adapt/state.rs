//! Running state, and the two effects that read and write it.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::walk::{Cells, Walk};
use crate::batching::{Moment, without_attachments};
use crate::context::TraceOrigin;
use crate::error::ensure;
use crate::op::{Batch, Op, Outputs, Spec, apply, exactly, run};
use crate::{Adapt, Result, Tensor};

/// A tensor that a layer updates through `&self`, such as batch norm's running mean.
///
/// It gets no gradient. A clone is an independent copy, as is the result of any adaptor, but the
/// model that a derivative lends to its closure shares the original's state.
pub struct State(Cell);

#[derive(Clone)]
struct Cell(Arc<Mutex<Contents>>);

struct Contents {
    value: Tensor,
    frozen: bool,
    origin: TraceOrigin,
    made: Moment,
}

impl Cell {
    fn new(value: &Tensor, frozen: bool) -> Self {
        Self(Arc::new(Mutex::new(Contents {
            value: without_attachments(value),
            frozen,
            origin: TraceOrigin::default(),
            made: Moment::now(),
        })))
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn value(&self) -> Tensor {
        self.lock().value.clone()
    }

    fn is_local(&self) -> bool {
        self.lock().origin.is_inside()
    }

    fn made(&self) -> Moment {
        self.lock().made
    }
}

impl State {
    /// State that starts at `value`.
    pub fn new(value: Tensor) -> Self {
        Self(Cell::new(&value, false))
    }

    /// The current value.
    #[track_caller]
    pub fn get(&self) -> Result<Tensor> {
        if self.0.is_local() { Ok(self.0.value()) } else { run(&ReadState(self.0.clone()), &[]) }
    }

    /// Replaces the value with one of the same shape, type and device. Frozen state ignores this.
    #[track_caller]
    pub fn set(&self, value: &Tensor) -> Result<()> {
        let write = WriteState(self.0.clone());
        match () {
            () if self.is_frozen() => Ok(()),
            () if self.0.is_local() && !self.0.made().is_outside_vmap() => {
                write.infer(&[value]).and_then(|_| write.evaluate(&[value])).map(drop)
            }
            () => apply(&write, &[value]).map(drop),
        }
    }

    /// Returns the value that a copy of this state starts with. In a trace, the read must come
    /// after the writes that were recorded before it.
    fn copied(&self) -> Result<Tensor> {
        let is_outside = self.0.lock().origin.is_outside();
        if is_outside { self.get() } else { Ok(self.0.value()) }
    }

    /// Whether both are handles on the same state.
    #[doc(hidden)]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.0, &other.0.0)
    }

    /// The state that an op reads or writes, if it is [`ReadState`] or [`WriteState`].
    #[doc(hidden)]
    pub fn used_by(op: &dyn Op) -> Option<Self> {
        let read = op.downcast_ref().map(|ReadState(cell)| cell);
        read.or(op.downcast_ref().map(|WriteState(cell)| cell)).cloned().map(Self)
    }

    /// Whether the state is inside a [`Frozen`](super::Frozen).
    pub fn is_frozen(&self) -> bool {
        self.0.lock().frozen
    }
}

impl Clone for State {
    fn clone(&self) -> Self {
        Self(Cell::new(&self.copied().unwrap_or_else(|_| self.0.value()), self.is_frozen()))
    }
}

impl Adapt for State {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        let path = &walk.path;
        ensure!(
            !walk.tied,
            Invalid,
            "`{path}` is running state, which can't be tied; call one layer twice"
        );
        walk.hashed(&self.is_frozen());
        if walk.cells == Cells::Mark {
            self.0.lock().frozen = walk.is_frozen();
        }
        Ok(Self(match walk.cells {
            Cells::Copy => Cell::new(&walk.leaf(&self.copied()?, Some(self))?, self.is_frozen()),
            Cells::Share | Cells::Mark => self.0.clone(),
        }))
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value().fmt(f)
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("State").field(&self.0).finish()
    }
}

/// The effect of [`State::get`]. It has no input.
#[derive(Clone, Debug)]
pub struct ReadState(Cell);

impl Op for ReadState {
    fn name(&self) -> &str {
        "read_state"
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [] = exactly(inputs)?;
        Ok(Spec::like(&self.0.value()).into())
    }

    fn evaluate(&self, _: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.0.value().into()))
    }

    fn is_effect(&self) -> bool {
        true
    }

    /// State that the mapped function made or was given holds a value for each sample, and no outer
    /// context needs to see it.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.level.contains(self.0.made()) {
            return batch.sharing(batch.level.unwrapped(&self.0.value()).clone().into());
        }
        batch.sharing(State(self.0.clone()).get()?.into())
    }
}

/// The effect of [`State::set`]. It has no result.
#[derive(Clone, Debug)]
pub struct WriteState(Cell);

impl Op for WriteState {
    fn name(&self) -> &str {
        "write_state"
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([new], old) = (exactly(inputs)?, self.0.value());
        new.expect("the new value", old.dims(), &old)?;
        ensure!(new.device() == old.device(), Device, "the state is on {}", old.device());
        Ok(Outputs::default())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        self.0.lock().value = without_attachments(inputs[0]);
        Ok(Some(Outputs::default()))
    }

    fn is_effect(&self) -> bool {
        true
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        ensure!(
            batch.level.contains(self.0.made()),
            Context,
            "every sample of the `vmap` would write the same running state; call the layer outside \
             `training`, or give each sample its own by cloning the layer inside the function"
        );
        self.evaluate(&[&batch.level.sample(batch.batched(0)?)?])
    }
}
