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

/// The number of starting points that a chain tries before it gives up.
const ATTEMPTS: usize = 1000;

/// Makes a random choice, whose name must be unique in the run. With no context, it draws from the
/// current [`Generator`].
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
    /// Creates a sampler with four chains, each of which keeps `draws` draws after as many warm-up
    /// draws. For sequential Monte Carlo, `draws` is the number of particles.
    pub fn new(draws: usize) -> Self {
        Self { draws, warmup: draws, chains: 4, seed: 0 }
    }

    /// Sets the number of initial draws that each chain discards.
    pub fn warmup(self, warmup: usize) -> Self {
        Self { warmup, ..self }
    }

    /// The number of chains.
    pub fn chains(self, chains: usize) -> Self {
        Self { chains, ..self }
    }

    /// Sets the random seed, which is 0 by default.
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

    /// Samples the posterior with the No-U-Turn sampler, which uses `grad`. It is the fastest
    /// method, but every run of the model must have the same sample sites, and none may be
    /// discrete.
    pub fn nuts<R: Adapt>(self, model: impl Fn() -> Result<R>) -> Result<Posterior<R>> {
        self.seeded(|random| {
            let density = unconstrained::Density::new(&model)?;
            let chain = |_| nuts::chain(&density, [self.warmup, self.draws], random);
            let (chains, divergences): (_, Vec<_>) =
                (0..self.chains).map(chain).collect::<Result<_>>()?;
            Posterior::new(chains, divergences.iter().sum(), None)
        })
    }

    /// Samples the posterior by Metropolis-Hastings, which changes one sample in each draw. Control
    /// flow may depend on samples.
    pub fn metropolis<R: Adapt + Clone>(
        self,
        model: impl Fn() -> Result<R>,
    ) -> Result<Posterior<R>> {
        self.seeded(|random| {
            let chain = |_| metropolis::chain(&model, [self.warmup, self.draws], random);
            Posterior::new((0..self.chains).map(chain).collect::<Result<_>>()?, 0, None)
        })
    }

    /// Samples the posterior by sequential Monte Carlo, which suits a model that alternates
    /// sampling and observing. Control flow may depend on samples. The time is quadratic in the
    /// number of observations.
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
