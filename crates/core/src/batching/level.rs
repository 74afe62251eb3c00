//! One call of `vmap` as a context, and the samples that belong to it.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Mapped;
use crate::backend::Storage;
use crate::context::{Call, Context, attributed_to, innermost};
use crate::error::ensure;
use crate::op::{Batch, Outputs, Spec};
use crate::{Result, Size, Tensor};

/// A point in time, counted in calls of `vmap`. It tells whether running state or a generator was
/// made by the mapped function, so that each sample has its own, or outside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

static CALLS: AtomicU64 = AtomicU64::new(0);

impl Moment {
    /// Before any call.
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn now() -> Self {
        Self(CALLS.load(Ordering::Relaxed))
    }

    /// Returns a new moment, which is later than all before it.
    pub(super) fn advance() -> Self {
        Self(CALLS.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Whether an op made here would pass through a `vmap` that began after this moment.
    pub(crate) fn is_outside_vmap(self) -> bool {
        innermost::<Level>().is_some_and(|level| !level.contains(self))
    }
}

/// Whether an op made here would pass through a [`vmap`](crate::vmap).
#[doc(hidden)]
pub fn is_mapping() -> bool {
    innermost::<Level>().is_some()
}

/// One call of `vmap`. To it, the samples of an outer call are tensors like any other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    /// When the call began, which also identifies it.
    pub(super) start: Moment,
    pub(crate) size: Size,
}

/// What a sample's placeholder holds.
struct Sample {
    level: Level,
    batch: Tensor,
}

impl Storage {
    /// Whether this is a placeholder for one sample of a [`vmap`](crate::vmap)'s batch.
    #[doc(hidden)]
    pub fn is_sample(&self) -> bool {
        self.batch().is_some()
    }

    /// The whole batch, if this is a placeholder for one sample of it.
    #[doc(hidden)]
    pub fn batch(&self) -> Option<&Tensor> {
        self.data().map(|sample: &Sample| &sample.batch)
    }
}

/// Returns a handle that carries no context's data, not even on the batch behind a sample.
pub(crate) fn without_attachments(x: &Tensor) -> Tensor {
    let Some(Sample { level, batch }) = x.storage().data() else { return x.bare() };
    level.sample(without_attachments(batch)).unwrap_or_else(|_| x.bare())
}

impl Level {
    /// Whether the mapped function made what was made at `moment`.
    pub(crate) fn contains(self, moment: Moment) -> bool {
        moment >= self.start
    }

    /// Returns a tensor that stands for one slice of `batch` along its first axis.
    pub(crate) fn sample(self, batch: Tensor) -> Result<Tensor> {
        let spec = Spec::sized(&batch.dims()[1..], &batch);
        Storage::placeholder(&spec, Sample { level: self, batch })
    }

    /// Returns the batch behind `x`, if `x` is a sample of this call.
    fn batch_of(self, x: &Tensor) -> Option<&Tensor> {
        let Sample { level, batch } = x.storage().data()?;
        (level.start == self.start).then_some(batch)
    }

    /// Returns the batch behind a sample of this call, and any other tensor as it is.
    pub(crate) fn unwrapped(self, x: &Tensor) -> &Tensor {
        self.batch_of(x).unwrap_or(x)
    }

    /// Returns the batch behind a sample of this call, and repeats any other tensor for each sample.
    pub(crate) fn batched(self, x: &Tensor) -> Result<Tensor> {
        match self.batch_of(x) {
            Some(batch) => Ok(batch.clone()),
            None => x.broadcast_to([&[self.size], x.dims()].concat()),
        }
    }

    pub(crate) fn batched_spec(self, sample: &Spec) -> Spec {
        Spec::with_dims(&[&[self.size], sample.dims()].concat(), sample.dtype(), sample.device())
    }
}

impl Context for Level {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let is_shared = call.inputs().iter().all(|x| self.batch_of(x).is_none());
        if is_shared && !call.op().is_effect() {
            return call.proceed();
        }
        let batch = Batch::new(*self, call.inputs(), call.specs());
        attributed_to(call.location(), || batch.samples_of(&batched_results(call, &batch)?))
    }
}

/// Computes an op for the whole batch: by its rule, or else by its parts, or else in a loop.
fn batched_results(call: Call<'_>, batch: &Batch<'_>) -> Result<Outputs> {
    let (op, name) = (call.op(), call.op().name());
    if let Some(results) = op.batch(batch)? {
        return Ok(results);
    }
    ensure!(
        !op.is_effect(),
        Context,
        "`vmap` can't repeat the effect `{name}` for each sample; do it outside"
    );
    if !Mapped::must_stay_whole(call)
        && let Some(results) = batch.decomposed(op)?
    {
        return Ok(results);
    }
    ensure!(
        !call.specs().iter().any(Spec::has_unknown_size),
        Context,
        "the size of `{name}` depends on values, so under `vmap` it could differ between samples; \
         keep the size, and mask with `select`"
    );
    Mapped::apply(op, batch)
}
