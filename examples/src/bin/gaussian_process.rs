//! Fits a Gaussian process to noisy samples of a curve, and predicts the curve with error bars.
//!
//! The kernel's settings maximise the samples' marginal likelihood, whose gradient goes through a Cholesky
//! factorisation. The samples leave a gap, in which the error bars widen.

use overdub::linalg::{self, Triangle};
use overdub::optim::{Adam, Schedule};
use overdub::prelude::*;
use overdub::random::{self, Generator};

const SAMPLES: usize = 200;
const NOISE: f64 = 0.1;
const STEPS: u64 = 200;

fn curve(x: &Tensor) -> Result<Tensor> {
    (x * 2.0)?.sin()? + x / 4.0
}

/// Returns inputs whose distance from zero is from 1 to 4, and a noisy output for each.
fn samples() -> Result<(Tensor, Tensor)> {
    let x = ((random::uniform([SAMPLES], DType::F64)? * 6.0)? - 3.0)?;
    let x = (&x + x.sign())?;
    let y = (curve(&x)? + random::normal([SAMPLES], DType::F64)? * NOISE)?;
    Ok((x, y))
}

/// A process with a squared exponential kernel. Learning the logarithms keeps its settings positive.
#[derive(Clone, Adapt)]
struct Process {
    log_length: Tensor,
    log_amplitude: Tensor,
    log_noise: Tensor,
}

impl Process {
    /// Returns the variance of the curve at any one input, before anything is seen.
    fn prior_variance(&self) -> Result<Tensor> {
        (&self.log_amplitude * 2.0)?.exp()
    }

    /// Returns the covariance of the curve between each of `a` and each of `b`.
    fn kernel(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let distances = ((a.unsqueeze(1)? - b)? / self.log_length.exp())?;
        (distances.square()? * -0.5)?.exp()? * self.prior_variance()
    }

    /// Returns the Cholesky factor of the noisy samples' covariance.
    fn factor(&self, x: &Tensor) -> Result<Tensor> {
        let noise = (&self.log_noise * 2.0)?.exp()?.broadcast_to(x.dims())?;
        linalg::cholesky(&(self.kernel(x, x)? + linalg::diag_embed(&noise))?)
    }

    /// Returns the negative logarithm of the marginal likelihood, less a constant.
    fn loss(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let factor = self.factor(x)?;
        let whitened = linalg::solve_triangular(&factor, y, Triangle::Lower)?;
        (whitened.square()?.sum_all()? / 2.0)? + linalg::diagonal(&factor)?.log()?.sum_all()
    }

    /// Returns the curve's mean and standard deviation at `queries`, given the samples.
    fn predict(&self, x: &Tensor, y: &Tensor, queries: &Tensor) -> Result<(Tensor, Tensor)> {
        let (factor, covariances) = (self.factor(x)?, self.kernel(x, queries)?);
        let mean = linalg::cholesky_solve(&factor, y)?.matmul(&covariances)?;
        let whitened = linalg::solve_triangular(&factor, &covariances, Triangle::Lower)?;
        let variance = (self.prior_variance()? - whitened.square()?.sum(0))?;
        Ok((mean, variance.sqrt()?))
    }
}

fn fit(x: &Tensor, y: &Tensor) -> Result<Process> {
    let zero = || Tensor::zeros([], DType::F64);
    let mut process = Process { log_length: zero()?, log_amplitude: zero()?, log_noise: zero()? };
    let mut adam = Adam::new(Schedule::cosine(0.1, 0.0, STEPS));
    for _ in 0..STEPS {
        let gradients = grad(&process, |process| process.loss(x, y))?;
        adam.step(&mut process, &gradients)?;
    }
    Ok(process)
}

fn main() -> Result<()> {
    let (x, y) = Generator::new(0).scope(samples)?;
    let process = fit(&x, &y)?;
    let (noise, length) = (process.log_noise.exp()?, process.log_length.exp()?);
    println!(
        "The noise is {:.3}, and the length {:.2}",
        noise.item::<f64>()?,
        length.item::<f64>()?
    );

    let queries = Tensor::linspace(-5.0, 5.0, 11, DType::F64)?;
    let (mean, deviation) = process.predict(&x, &y, &queries)?;
    let table = overdub::ops::stack([&queries, &mean, &(deviation * 2.0)?, &curve(&queries)?], 1)?;
    println!("    x    mean     ±2σ   curve");
    for row in table.to_vec::<f64>()?.chunks(4) {
        println!("{:5.1} {:7.3} {:7.3} {:7.3}", row[0], row[1], row[2], row[3]);
    }
    Ok(())
}
