//! A kernel that launches kernels. It integrates `sin(1 / x)` with a thread for each interval, which launches
//! as many more as its own stretch of the curve needs. The host never learns how many.

use overdub::gpu::{Grid, Kernel, atomic_add, kernel, spawn, thread};
use overdub::prelude::*;

const INTERVALS: usize = 1000;
const SAMPLES_A_RADIAN: f32 = 200.0;

#[derive(Adapt)]
struct Parts {
    areas: Tensor,
    samples: Tensor,
}

#[kernel]
fn integrate(parts: &mut Parts, &[from, to]: &[f32; 2]) {
    let (interval, width) = (thread(), (to - from) / INTERVALS);
    let start = from + interval as f32 * width;
    let radians = 1.0 / start - 1.0 / (start + width);
    let samples = 1 + (radians * SAMPLES_A_RADIAN) as i32;
    parts.samples[interval] = samples;
    let step = width / samples as f32;
    spawn(samples, || {
        let x = start + (thread() as f32 + 0.5) * step;
        atomic_add(&mut parts.areas, interval, step * (1.0 / x).sin());
    });
}

fn main() -> Result<()> {
    let device = std::env::args()
        .nth(1)
        .map_or_else(|| Ok(overdub::best_device()), |name| overdub::device(&name))?;
    let [areas, samples] = [DType::F32, DType::I32].map(|dtype| Tensor::zeros([INTERVALS], dtype));
    let blank = Parts { areas: areas?, samples: samples? }.to(&device)?;
    let Parts { areas, samples } =
        Kernel::new(integrate).launch(Grid::threads(INTERVALS), &blank, &[0.002, 1.0])?;
    println!("The area is {:.4}, on {device}.", areas.sum_all()?.item::<f32>()?);
    println!(
        "An interval took from {} to {} samples.",
        samples.min(0)?.item::<i32>()?,
        samples.max(0)?.item::<i32>()?
    );
    Ok(())
}
