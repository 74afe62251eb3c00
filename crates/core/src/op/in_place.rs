//! Donation: letting an op write its results over inputs that the caller has given up.

use smallvec::SmallVec;

use super::{Op, Outputs, Spec, apply};
use crate::context::{caller, is_intercepted};
use crate::error::ensure;
use crate::{Result, Tensor};

/// An op whose results are to replace its first inputs. It has been validated, and its inputs are on one device.
#[derive(Debug)]
pub struct InPlace<'a> {
    op: &'a dyn Op,
    donated: &'a mut [Tensor],
    others: &'a [&'a Tensor],
    specs: Outputs<Spec>,
}

impl<'a> InPlace<'a> {
    /// The op.
    pub fn op(&self) -> &'a dyn Op {
        self.op
    }

    /// Its first inputs, one for each result. Their storage may still be [shared](crate::backend::Storage::is_shared).
    pub fn donated(&self) -> &[Tensor] {
        self.donated
    }

    /// Returns the donated inputs, to [write](Tensor::data_mut) or to replace. They must hold the
    /// results when the job ends.
    pub fn donated_mut(&mut self) -> &mut [Tensor] {
        self.donated
    }

    /// The rest of its inputs.
    pub fn others(&self) -> &'a [&'a Tensor] {
        self.others
    }

    /// Returns the shape, element type and device that each result must have.
    pub fn specs(&self) -> &[Spec] {
        &self.specs
    }

    /// Returns the job, if its back end will run it in place. Invalid inputs give `None`, and are
    /// left for [`apply`] to report.
    fn accepted(
        op: &'a dyn Op,
        donated: &'a mut [Tensor],
        others: &'a [&'a Tensor],
    ) -> Option<Self> {
        if is_intercepted() || donated.len() != op.donated() {
            return None;
        }
        let device = donated.first()?.device().clone();
        let inputs = joined(donated, others);
        let is_plain = |x: &&Tensor| {
            x.attachments.is_empty()
                && !x.storage().is_placeholder()
                && !x.dtype().is_complex()
                && *x.device() == device
        };
        if !inputs.iter().all(is_plain) {
            return None;
        }
        let specs = op.infer(&inputs).ok()?;
        if specs.len() != donated.len() || specs.iter().any(|spec| spec.check().is_err()) {
            return None;
        }
        drop(inputs);
        let job = Self { op, donated, others, specs };
        device.backend().accepts_in_place(&job).then_some(job)
    }
}

fn joined<'a>(donated: &'a [Tensor], others: &[&'a Tensor]) -> SmallVec<[&'a Tensor; 8]> {
    donated.iter().chain(others.iter().copied()).collect()
}

/// Applies an op to `donated` followed by `others`, and replaces `donated` with its results.
///
/// The results take over the memory of `donated` if no context is active, the back end has such a kernel, and
/// nothing else holds that memory. So no other tensor is ever seen to change. After an error, `donated` is as it was.
///
/// ```
/// use overdub::op::{self, SgdStep};
/// use overdub::prelude::*;
///
/// let mut weights = [Tensor::from_vec(vec![1.0f32, 2.0], [2])?];
/// let (gradient, rate) = (Tensor::ones([2], DType::F32)?, Tensor::full([], 0.5, DType::F32)?);
/// op::apply_in_place(&SgdStep::new(0.0, false), &mut weights, &[&gradient, &rate])?;
/// assert_eq!(weights[0].to_vec::<f32>()?, [0.5, 1.5]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn apply_in_place(op: &dyn Op, donated: &mut [Tensor], others: &[&Tensor]) -> Result<()> {
    let line = caller();
    let outcome = match InPlace::accepted(op, donated, others) {
        Some(mut job) => job.donated[0].device().clone().backend().run_in_place(&mut job),
        None => {
            let results = apply(op, &joined(donated, others))?;
            replace(donated, &results)
        }
    };
    outcome.map_err(|error| error.in_op_at(op.name(), &joined(donated, others), line))
}

/// Whether [`apply_in_place`] would overwrite `donated`, instead of allocating its results. This
/// only asks, and changes nothing.
pub fn runs_in_place(op: &dyn Op, donated: &mut [Tensor], others: &[&Tensor]) -> bool {
    InPlace::accepted(op, donated, others).is_some()
}

fn replace(donated: &mut [Tensor], results: &[Tensor]) -> Result<()> {
    let (given, made) = (donated.len(), results.len());
    ensure!(given == made, Invalid, "it has {made} results, but {given} tensors were donated");
    donated.clone_from_slice(results);
    Ok(())
}
