//! Solves a differential equation by training a network to satisfy it.
//!
//! The damped oscillator `u'' + 2δu' + ω²u = 0`, from `u(0) = 1` and `u'(0) = 0`. The loss holds the
//! network's second derivative, so its gradient is a third derivative.

use overdub::nn::{Apply, Linear, Sequential};
use overdub::optim::{Adam, Schedule};
use overdub::prelude::*;
use overdub::random::{self, Generator};

const DAMPING: f64 = 0.5;
const FREQUENCY: f64 = 3.0;
const END: f64 = 3.0;
const STEPS: u64 = 4000;

/// `1 + tanh²(t) × network(t)`, which starts rightly whatever the network does.
fn solution(network: &Sequential, t: &Tensor) -> Result<Tensor> {
    1.0 + (t.tanh()?.square()? * network.forward(&(t - END / 2.0)?))?
}

/// How far the equation is from holding at each time.
fn residual(network: &Sequential, t: &Tensor) -> Result<Tensor> {
    // Each time has a row of its own, so one tangent of ones gives every slope.
    let ones = t.full_like(1)?;
    let ((u, speed), (_, acceleration)) =
        jvp(t, &ones, |t| jvp(t, &ones, |t| solution(network, t)))?;
    (acceleration + speed * (2.0 * DAMPING))? + u * FREQUENCY.powi(2)
}

fn exact(t: f64) -> f64 {
    let pace = (FREQUENCY.powi(2) - DAMPING.powi(2)).sqrt();
    (-DAMPING * t).exp() * ((pace * t).cos() + DAMPING / pace * (pace * t).sin())
}

fn train() -> Result<Sequential> {
    let hidden = Sequential::new().then(Linear::new(1, 32)?).then(Apply(Tensor::sin));
    let mut network =
        hidden.then(Linear::new(32, 32)?).then(Apply(Tensor::tanh)).then(Linear::new(32, 1)?);
    let mut adam = Adam::new(Schedule::cosine(0.01, 0.0, STEPS));
    for _ in 0..STEPS {
        let times = (random::uniform([128, 1], DType::F32)? * END)?;
        let gradients = grad(&network, |network| residual(network, &times)?.square()?.mean(..))?;
        adam.step(&mut network, &gradients)?;
    }
    Ok(network)
}

fn main() -> Result<()> {
    let times = Tensor::linspace(0.0, END, 13, DType::F32)?;
    let found = solution(&Generator::new(0).scope(train)?, &times.unsqueeze(1)?)?;
    println!("   t  network    exact");
    for (t, u) in times.to_vec::<f32>()?.into_iter().zip(found.to_vec::<f32>()?) {
        println!("{t:4.2} {u:8.4} {:8.4}", exact(t.into()));
    }
    Ok(())
}
