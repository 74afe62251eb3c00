//! What an eager op on a GPU costs the host, measured with a driver that does nothing.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use overdub::gpu::driver::{self, Driver, Program};
use overdub::gpu::{Target, Traffic};
use overdub::ops::{self, Attend, Conv, Pool};
use overdub::prelude::*;
use overdub::{op, random};

/// Each op's time is that of the fastest round.
const ROUNDS: usize = 50;
const CALLS: u32 = 1000;

/// An H100, as far as the runtime can tell.
struct Idle;

impl Driver for Idle {
    type Buffer = ();
    type Kernel = ();

    fn name(&self) -> &str {
        "idle"
    }

    fn description(&self) -> String {
        self.name().into()
    }

    fn target(&self) -> Target {
        Target::cuda(90)
    }

    fn needs_trials(&self) -> bool {
        false
    }

    fn allocate(&self, _: usize) -> Result<()> {
        Ok(())
    }

    fn write(&self, (): &(), _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, (): &(), _: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        Ok(())
    }

    fn compile(&self, _: &Program) -> Result<()> {
        Ok(())
    }

    fn launch(&self, (): &(), _: &[(&(), usize)], _: &[u32]) -> Result<()> {
        Ok(())
    }
}

fn report<R>(name: &str, op: impl Fn() -> Result<R>) -> Result<()> {
    let (first, traffic) = Traffic::of(&op);
    first?;
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| op().map(drop))?;
        best = best.min(start.elapsed() / CALLS);
    }
    println!("| {name} | {} | {:.2} µs |", traffic.kernels, best.as_secs_f64() * 1e6);
    Ok(())
}

fn main() -> Result<()> {
    let device = driver::device(Idle);
    let normal = |shape: &[usize]| random::normal(shape, DType::BF16)?.to(&device);
    let (x, y, row) = (normal(&[512, 768])?, normal(&[512, 768])?, normal(&[768])?);
    let (weight, heads) = (normal(&[768, 768])?, normal(&[2, 12, 256, 64])?);
    let (images, filters) = (normal(&[8, 64, 28, 28])?, normal(&[64, 64, 3, 3])?);
    let (channels, places) = (normal(&[64])?, x.argmax(1)?);
    let norm = op::BatchNorm::new(op::Normalize::new(1e-5));

    println!("| Op | Kernels | Host's time |\n|---|--:|--:|");
    report("Add two matrices", || &x + &y)?;
    report("Add a row to a matrix", || &x + &row)?;
    report("Multiply by a number", || &x * 0.5)?;
    report("Cast", || x.cast(DType::F32))?;
    report("GELU", || x.gelu())?;
    report("Sum of each column", || x.sum(0))?;
    report("Softmax", || x.softmax(1))?;
    report("Layer norm", || ops::layer_norm(&x, &row, Some(&row), 1e-5))?;
    report("Batch norm", || op::apply(&norm, &[&images, &channels, &channels]))?;
    report("Select rows", || weight.index_select(0, &places))?;
    report("Matrix product", || x.matmul(&weight))?;
    report("Linear", || ops::linear(&x, &weight, Some(&row)))?;
    report("Convolution", || ops::conv(&images, &filters, &Conv::new().padding(1)))?;
    report("Max pooling", || ops::max_pool(&images, &Pool::new(2)))?;
    report("Attention", || ops::attention(&heads, &heads, &heads, None, &Attend::new().causal()))
}
