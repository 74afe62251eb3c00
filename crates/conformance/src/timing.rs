//! A few workloads, timed on a device and on the CPU.

use std::time::{Duration, Instant};

use overdub_core::ops::{self, Conv};
use overdub_core::random::{self, Generator};
use overdub_core::{Adapt, DType, Device, Result, Tensor, grad};

use crate::compare::agree;

/// After a warm-up, up to `RUNS` runs are timed, stopping early once they have taken `ENOUGH`.
const RUNS: usize = 5;
const ENOUGH: Duration = Duration::from_millis(500);

type Workload = (&'static str, [&'static [usize]; 2], fn(&[Tensor; 2]) -> Result<Tensor>);

const WORKLOADS: [Workload; 3] = [
    ("matmul of 1024×1024", [&[1024, 1024]; 2], |[a, b]| a.matmul(b)),
    ("3×3 conv of 16×64×28×28, with gradients", [&[16, 64, 28, 28], &[64, 64, 3, 3]], |at| {
        let [dx, dw] =
            grad(at, |[x, w]| ops::conv(x, w, &Conv::new().padding(1))?.square()?.mean(..))?;
        ops::concat([dx.flatten(0)?, dw.flatten(0)?], 0)
    }),
    ("add of 16 million", [&[1 << 24], &[1]], |[a, b]| a + b),
];

/// The best of a few runs of one workload in `f32`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The name of the workload.
    pub name: &'static str,
    /// The time on the device, until the result can be read.
    pub time: Duration,
    /// The time on the CPU.
    pub cpu: Duration,
}

/// Times a product, a convolution and an addition. It is an error if a result differs from the
/// CPU's.
pub fn timings(device: &Device) -> Result<Vec<Timing>> {
    let time = |&(name, shapes, work): &Workload| {
        let [a, b] =
            Generator::new(0).scope(|| shapes.map(|shape| random::normal(shape, DType::F32)));
        let inputs = [a?, b?];
        let (expected, cpu) = best(|| work(&inputs))?;
        let inputs = inputs.to(device)?;
        let (found, time) = best(|| work(&inputs))?;
        agree(&found, &expected, 1e-4, false).map_err(|error| error.in_part(name))?;
        Ok(Timing { name, time, cpu })
    };
    WORKLOADS.iter().map(time).collect()
}

fn best(work: impl Fn() -> Result<Tensor>) -> Result<(Tensor, Duration)> {
    let timed = || {
        let (start, y) = (Instant::now(), work()?);
        // Reading one element waits for the device.
        (0..y.rank()).try_fold(y.clone(), |y, _| y.at(0, 0))?.item::<f32>()?;
        Result::<_>::Ok((y, start.elapsed()))
    };
    let ((y, _), mut times) = (timed()?, Vec::new());
    while times.len() < RUNS && times.iter().sum::<Duration>() < ENOUGH {
        times.push(timed()?.1);
    }
    Ok((y, times.into_iter().min().unwrap_or_default()))
}
