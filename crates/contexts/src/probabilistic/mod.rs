//! Bayesian inference on an ordinary function that calls [`sample`] and [`observe`].
//!
//! ```
//! use overdub::contexts::probabilistic::{Distribution, Sampler, observe, sample};
//! use overdub::prelude::*;
//!
//! let coin = || {
//!     let bias = sample("bias", Distribution::beta(1.0, 1.0)?)?;
//!     observe("heads", Distribution::binomial(10.0, &bias)?, 7.0)?;
//!     Ok(bias)
//! };
//! let posterior = Sampler::new(500).nuts(coin)?;
//! assert!((posterior.mean()?.item::<f64>()? - 8.0 / 12.0).abs() < 0.02);
//! assert!(posterior.r_hat()?.item::<f64>()? < 1.02);
//! # Ok::<(), overdub::Error>(())
//! ```

mod distribution;
mod metropolis;
mod nuts;
mod particles;
mod posterior;
mod rerun;
mod site;
mod unconstrained;

pub use distribution::{Distribution, Parameter};
use overdub_core::op::apply;
use overdub_core::random::Generator;
use overdub_core::{Adapt, Result, Tensor, ensure};
pub use posterior::Posterior;
use rand::rngs::Xoshiro256PlusPlus;
pub use site::{Choice, Trace, condition, replay, trace};
use site::{Role, Site};

/// The starts that a chain tries before it gives up.
const ATTEMPTS: usize = 1000;

/// A random choice, whose name no other in the run may have. With no context it is a draw from the current
/// [`Generator`].
#[track_caller]
pub fn sample(
    name: impl ToString,
    Distribution { family, parameters }: Distribution,
) -> Result<Tensor> {
    apply(
        &Site { name: name.to_string(), family, role: Role::Drawn },
        &Vec::from_iter(&parameters),
    )?
    .one()
}

/// Says that `value` was drawn from a distribution, which broadcasts to it. With no context it does nothing.
#[track_caller]
pub fn observe(
    name: impl ToString,
    Distribution { family, parameters }: Distribution,
    value: impl Parameter,
) -> Result<()> {
    let (site, value) =
        (Site { name: name.to_string(), family, role: Role::Observed }, value.tensor()?);
    apply(&site, &Vec::from_iter(parameters.iter().chain([&value]))).map(drop)
}

/// Draws a model's result from its posterior. The same seed gives the same draws.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampler {
    draws: usize,
    warmup: usize,
    chains: usize,
    seed: u64,
}

impl Sampler {
    /// With so many particles, or so many draws in each of four chains after as many that are dropped.
    pub fn new(draws: usize) -> Self {
        Self { draws, warmup: draws, chains: 4, seed: 0 }
    }

    /// The draws that a chain drops first.
    pub fn warmup(self, warmup: usize) -> Self {
        Self { warmup, ..self }
    }

    /// The number of chains.
    pub fn chains(self, chains: usize) -> Self {
        Self { chains, ..self }
    }

    /// It is 0 unless this sets it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    fn seeded<T>(self, body: impl FnOnce(&mut Xoshiro256PlusPlus) -> Result<T>) -> Result<T> {
        ensure!(
            self.draws >= 4 && self.chains > 0,
            Invalid,
            "a sampler needs a chain, and at least four draws"
        );
        Generator::new(self.seed).scope(|| body(&mut site::next_random()?))
    }

    /// By the No-U-Turn sampler, through `grad`. It is the fastest, but every run must have the same samples, and
    /// none may be discrete.
    pub fn nuts<R: Adapt>(self, model: impl Fn() -> Result<R>) -> Result<Posterior<R>> {
        self.seeded(|random| {
            let density = unconstrained::Density::new(&model)?;
            let chain = |_| nuts::chain(&density, [self.warmup, self.draws], random);
            let (chains, divergences): (_, Vec<_>) =
                (0..self.chains).map(chain).collect::<Result<_>>()?;
            Posterior::new(chains, divergences.iter().sum(), None)
        })
    }

    /// By Metropolis-Hastings, which changes one sample in each draw. Control flow may depend on samples.
    pub fn metropolis<R: Adapt + Clone>(
        self,
        model: impl Fn() -> Result<R>,
    ) -> Result<Posterior<R>> {
        self.seeded(|random| {
            let chain = |_| metropolis::chain(&model, [self.warmup, self.draws], random);
            Posterior::new((0..self.chains).map(chain).collect::<Result<_>>()?, 0, None)
        })
    }

    /// By sequential Monte Carlo, which suits a model that takes turns to sample and observe. Control flow may
    /// depend on samples. Its time goes with the square of the number of observations.
    pub fn particles<R: Adapt + Clone>(
        self,
        model: impl Fn() -> Result<R>,
    ) -> Result<Posterior<R>> {
        self.seeded(|random| {
            let (results, log_evidence) = particles::filter(&model, self.draws, random)?;
            Posterior::new(vec![results], 0, Some(log_evidence))
        })
    }
}
