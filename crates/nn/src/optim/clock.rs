//! The values that depend on the number of updates so far: the learning rate, and the new weights'
//! share in their average.
//!
//! They are computed on the host, where a schedule's closure can run. In a graph, that is one op.

use overdub_core::op::{self, Full, Op, Outputs, Spec};
use overdub_core::{Adapt, DType, Device, Result, Scalar, Tensor};

use super::host::OnHost;
use super::schedule::{Curve, Schedule};
use super::{Average, check_size};

/// A scalar for one update, which is either known on the host or computed by a graph.
pub(super) enum Number {
    Known(f64),
    /// An `f64` on the CPU, which a graph computes at each call.
    Traced(Tensor),
}

impl Number {
    /// The number times `factor`, as a tensor with no axes.
    pub(super) fn times(&self, factor: f64, dtype: DType, device: &Device) -> Result<Tensor> {
        match self {
            Self::Known(number) => filled(number * factor, dtype, device),
            Self::Traced(number) => (number * factor)?.cast(dtype)?.to(device),
        }
    }
}

/// Returns a scalar tensor of `value`, which a GPU creates without an upload.
pub(super) fn filled(value: impl Into<Scalar>, dtype: DType, device: &Device) -> Result<Tensor> {
    op::apply(&Full::new(value, Spec::new(&[], dtype, device)), &[])?.one()
}

/// The numbers of one update.
pub(super) struct Tick {
    pub(super) rate: Number,
    /// The share of the new weights in their average.
    pub(super) share: Number,
    /// The number of updates, including this one.
    pub(super) updates: OnHost<1>,
}

impl Tick {
    pub(super) fn after(
        updates: &OnHost<1>,
        schedule: &Schedule,
        average: Option<Average>,
    ) -> Result<Self> {
        let clock = Clock { curve: schedule.curve.clone(), warmup: schedule.warmup, average };
        if let (Some([updates]), Some(settings)) = (updates.known(), schedule.settings.known()) {
            let [rate, share] = clock.numbers(updates, settings)?.map(Number::Known);
            return Ok(Self { rate, share, updates: OnHost::Known([updates + 1.0]) });
        }
        let inputs = [&updates.to_tensor()?, &schedule.settings.to_tensor()?];
        let [rate, share, updates] = op::apply(&clock, &inputs)?.array()?;
        let [rate, share] = [rate, share].map(Number::Traced);
        Ok(Self { rate, share, updates: OnHost::from_tensor(&updates)? })
    }
}

/// The op that makes a [`Tick`], from the count of updates and the schedule's settings.
#[derive(Clone, Debug)]
struct Clock {
    curve: Curve,
    warmup: u64,
    average: Option<Average>,
}

impl Clock {
    fn numbers(&self, updates: f64, settings: [f64; 3]) -> Result<[f64; 2]> {
        let rate = self.curve.rate(settings, self.warmup, updates as u64);
        check_size("learning rate", rate)?;
        let share = match self.average {
            None => 0.0,
            Some(Average::Exponential(kept)) => 1.0 - kept,
            Some(Average::Uniform(skipped)) => 1.0 / (updates + 1.0 - skipped as f64).max(1.0),
        };
        Ok([rate, share])
    }
}

impl Op for Clock {
    fn name(&self) -> &str {
        "schedule"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [updates, _] = op::exactly(inputs)?;
        let number = Spec::new(&[], DType::F64, &Device::cpu());
        Ok([number.clone(), number, Spec::like(updates)].into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [updates, settings] = op::exactly(inputs)?;
        let [updates] = OnHost::from_tensor(updates)?.read()?;
        let numbers = self.numbers(updates, OnHost::from_tensor(settings)?.read()?)?;
        let [rate, share] = numbers.map(|number| Tensor::from_vec(vec![number], []));
        Ok(Some([rate?, share?, OnHost::Known([updates + 1.0]).to_tensor()?].into()))
    }
}
