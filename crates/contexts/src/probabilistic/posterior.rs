//! Draws of a model's result, and how far they can be trusted.

use overdub_core::{Adapt, DType, Result, ensure};

use crate::host::{flattened, moments, unflattened};

/// Draws from the posterior of a model's result. Each statistic has the type of that result, with
/// an `f64` for each float element.
#[derive(Clone, Debug)]
pub struct Posterior<R> {
    chains: Vec<Vec<R>>,
    /// The draws' elements, indexed by chain, then draw, then element.
    values: Vec<Vec<Vec<f64>>>,
    divergences: usize,
    log_evidence: Option<f64>,
}

/// Returns the mean within-chain variance, and an estimate of the posterior variance that also
/// includes the variance between chains.
fn variances(chains: &[Vec<f64>]) -> (f64, f64) {
    let all = Vec::from_iter(chains.iter().map(|chain| moments(chain.iter().copied())));
    let (within, len) =
        (moments(all.iter().map(|chain_moments| chain_moments.1)).0, chains[0].len() as f64);
    (
        within,
        within * (len - 1.0) / len + moments(all.iter().map(|chain_moments| chain_moments.0)).1,
    )
}

/// Estimates the effective sample size by Geyer's initial monotone sequence, combined over chains
/// as in Gelman and others' *Bayesian Data Analysis*.
fn effective_size(chains: &[Vec<f64>]) -> f64 {
    let (len, (_, variance)) = (chains[0].len(), variances(chains));
    let correlation = |lag: usize| {
        let squares = chains
            .iter()
            .flat_map(|chain| chain.iter().zip(&chain[lag..]).map(|(a, b)| (a - b).powi(2)));
        1.0 - squares.sum::<f64>() / (chains.len() * (len - lag)) as f64 / (2.0 * variance)
    };
    let pairs = (0..len / 2)
        .map(|pair| correlation(2 * pair) + correlation(2 * pair + 1))
        .take_while(|&pair| pair > 0.0);
    let (sum, _) = pairs
        .fold((0.0, f64::INFINITY), |(sum, last), pair| (sum + pair.min(last), pair.min(last)));
    let count = (chains.len() * len) as f64;
    if variance > 0.0 { count / (2.0 * sum - 1.0).max(count.log10().recip()) } else { f64::NAN }
}

impl<R: Adapt> Posterior<R> {
    pub(super) fn new(
        chains: Vec<Vec<R>>,
        divergences: usize,
        log_evidence: Option<f64>,
    ) -> Result<Self> {
        let values = chains
            .iter()
            .map(|chain| chain.iter().map(flattened).collect())
            .collect::<Result<Vec<Vec<_>>>>()?;
        let is_even = values.iter().flatten().all(|draw| draw.len() == values[0][0].len());
        ensure!(is_even, Invalid, "the model's result must have the same shapes in every run");
        Ok(Self { chains, values, divergences, log_evidence })
    }

    /// The model's results, one chain after another.
    pub fn draws(&self) -> impl Iterator<Item = &R> {
        self.chains.iter().flatten()
    }

    /// Returns the number of draws whose trajectories diverged. More than a few mean that the other
    /// draws are biased.
    pub fn divergences(&self) -> usize {
        self.divergences
    }

    /// An estimate of the log of the observations' density, which only sequential Monte Carlo makes.
    pub fn log_evidence(&self) -> Option<f64> {
        self.log_evidence
    }

    fn each(&self, statistic: impl Fn(Vec<Vec<f64>>) -> f64) -> Result<R> {
        let element = |at: usize| {
            statistic(
                self.values
                    .iter()
                    .map(|chain| chain.iter().map(|draw| draw[at]).collect())
                    .collect(),
            )
        };
        unflattened(
            &self.chains[0][0],
            &Vec::from_iter((0..self.values[0][0].len()).map(element)),
            Some(DType::F64),
        )
    }

    /// Computes a statistic with each chain split in half, so that drift within a chain shows too.
    fn of_halves(&self, statistic: impl Fn(&[Vec<f64>]) -> f64) -> Result<R> {
        ensure!(
            self.log_evidence.is_none(),
            Unsupported,
            "particles are no chains; run again with another seed"
        );
        let half = self.chains[0].len() / 2;
        self.each(|chains| {
            statistic(&Vec::from_iter(
                chains.iter().flat_map(|chain| chain.chunks_exact(half).take(2).map(<[_]>::to_vec)),
            ))
        })
    }

    /// The mean.
    pub fn mean(&self) -> Result<R> {
        self.each(|chains| moments(chains.iter().flatten().copied()).0)
    }

    /// The standard deviation.
    pub fn deviation(&self) -> Result<R> {
        self.each(|chains| moments(chains.iter().flatten().copied()).1.sqrt())
    }

    /// Split R-hat. Above about 1.01, the chains don't agree yet.
    pub fn r_hat(&self) -> Result<R> {
        self.of_halves(|halves| {
            let (within, whole) = variances(halves);
            (whole / within).sqrt()
        })
    }

    /// Returns the effective sample size: how many independent draws would give the mean as
    /// precisely.
    pub fn effective_size(&self) -> Result<R> {
        self.of_halves(effective_size)
    }
}
