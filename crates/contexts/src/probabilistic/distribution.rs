//! Distributions: their parameters' limits, their draws and their densities.

use std::f64::consts::{LN_2, PI, TAU};

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::{DType, Error, ErrorKind, Result, Tensor, ensure};
use rand::{Rng, RngExt};

use crate::host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Normal,
    LogNormal,
    HalfNormal,
    Cauchy,
    HalfCauchy,
    StudentT,
    Uniform,
    Exponential,
    Gamma,
    Beta,
    Bernoulli,
    Binomial,
    Poisson,
    Categorical,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Support {
    Real,
    Positive,
    Unit,
    /// The support lies between the distribution's two parameters.
    Between,
    Discrete,
}

mod sealed {
    pub trait Sealed {}
}

/// A parameter of a distribution: a number, or a tensor on the CPU.
pub trait Parameter: sealed::Sealed {
    #[doc(hidden)]
    fn tensor(self) -> Result<Tensor>;
}

impl sealed::Sealed for f64 {}
impl sealed::Sealed for &Tensor {}

impl Parameter for f64 {
    fn tensor(self) -> Result<Tensor> {
        Tensor::from_vec(vec![self], [])
    }
}

impl Parameter for &Tensor {
    fn tensor(self) -> Result<Tensor> {
        self.cast(DType::F64)
    }
}

/// A distribution of independent draws, one for each position that its parameters broadcast to.
/// Draws are `f64`s, even for a discrete distribution.
#[derive(Clone, Debug)]
pub struct Distribution {
    pub(super) family: Family,
    pub(super) parameters: Vec<Tensor>,
}

macro_rules! constructors {
    ($($(#[$doc:meta])* $name:ident = $family:ident($($parameter:ident),*);)*) => {$(
        $(#[$doc])*
        pub fn $name($($parameter: impl Parameter),*) -> Result<Self> {
            Ok(Self { family: Family::$family, parameters: vec![$($parameter.tensor()?),*] })
        }
    )*};
}

impl Distribution {
    constructors! {
        /// The normal distribution with this mean and standard deviation.
        normal = Normal(mean, deviation);
        /// The distribution whose logarithm is normal with this mean and standard deviation.
        log_normal = LogNormal(mean, deviation);
        /// The absolute value of a normal around 0.
        half_normal = HalfNormal(deviation);
        /// The Cauchy distribution with this median, and half of its mass within `scale` of the
        /// median.
        cauchy = Cauchy(median, scale);
        /// The absolute value of a Cauchy around 0.
        half_cauchy = HalfCauchy(scale);
        /// Student's t, with these degrees of freedom.
        student_t = StudentT(freedom, median, scale);
        /// The uniform distribution between two bounds.
        uniform = Uniform(low, high);
        /// The exponential distribution with mean `1 / rate`.
        exponential = Exponential(rate);
        /// The gamma distribution with mean `shape / rate`.
        gamma = Gamma(shape, rate);
        /// The beta distribution on 0 to 1, with mean `a / (a + b)`.
        beta = Beta(a, b);
        /// The Bernoulli distribution, which is 1 with probability `chance`, and otherwise 0.
        bernoulli = Bernoulli(chance);
        /// The number of successes in `trials` trials, each of which succeeds with probability
        /// `chance`.
        binomial = Binomial(trials, chance);
        /// The Poisson distribution with this mean.
        poisson = Poisson(mean);
        /// An index along the last axis of `weights`, drawn with probability proportional to its
        /// weight.
        categorical = Categorical(weights);
    }

    /// Returns the log density, or log probability, of each element of `value`. It is -∞ outside
    /// the support.
    pub fn log_density(&self, value: &Tensor) -> Result<Tensor> {
        let (x, p) = (&value.cast(DType::F64)?, &self.parameters);
        let zero = Tensor::from_vec(vec![0.0], [])?;
        let normal = |x: &Tensor, mean: &Tensor, scale: &Tensor| {
            ((((x - mean) / scale)?.square()? + TAU.ln())? * -0.5) - scale.log()?
        };
        let cauchy = |median: &Tensor, scale: &Tensor| {
            -((((x - median) / scale)?.square()?.log1p() + (scale * PI)?.log()?)?)
        };
        // `a log b`, which is 0 if `a` is.
        let times_log = |a: &Tensor, b: &Tensor| a * a.ne(0)?.select(b, 1)?.log();
        let trials = |count: &Tensor, chance: &Tensor| {
            times_log(x, chance) + times_log(&(count - x)?, &(1.0 - chance)?)?
        };
        let log_factorial = |x: &Tensor| log_gamma(&(x + 1)?);
        let density = match self.family {
            Family::Normal => normal(x, &p[0], &p[1]),
            Family::LogNormal => normal(&x.log()?, &p[0], &p[1]) - x.log()?,
            Family::HalfNormal => normal(x, &zero, &p[0])? + LN_2,
            Family::Cauchy => cauchy(&p[0], &p[1]),
            Family::HalfCauchy => cauchy(&zero, &p[0])? + LN_2,
            Family::StudentT => {
                let half = ((&p[0] + 1)? * 0.5)?;
                let scale = ((log_gamma(&half) - log_gamma(&(&p[0] * 0.5)?)?)
                    - ((&p[0] * PI)?.sqrt() * &p[2])?.log()?)?;
                scale - half * (((x - &p[1]) / &p[2])?.square() / &p[0])?.log1p()
            }
            Family::Uniform => x.full_like(0) - (&p[1] - &p[0])?.log()?,
            Family::Exponential => p[0].log() - (x * &p[0])?,
            Family::Gamma => {
                (times_log(&(&p[0] - 1)?, x) + (&p[0] * p[1].log())?)
                    - ((x * &p[1]) + log_gamma(&p[0])?)?
            }
            Family::Beta => {
                let scale =
                    ((log_gamma(&(&p[0] + &p[1])?) - log_gamma(&p[0])?) - log_gamma(&p[1])?)?;
                (times_log(&(&p[0] - 1)?, x) + times_log(&(&p[1] - 1)?, &(1.0 - x)?)?) + scale
            }
            Family::Bernoulli => trials(&(&zero + 1)?, &p[0]),
            Family::Binomial => {
                (trials(&p[0], &p[1]) + log_factorial(&p[0])?)
                    - (log_factorial(x) + log_factorial(&(&p[0] - x)?)?)?
            }
            Family::Poisson => (times_log(x, &p[0]) - &p[0]) - log_factorial(x)?,
            Family::Categorical => {
                let is_chosen =
                    x.unsqueeze(-1)?.eq(Tensor::arange(p[0].size(-1)?)?.cast(DType::F64)?)?;
                (is_chosen.select(&p[0], 0)?.sum(-1) / p[0].sum(-1)?)?.log()
            }
        }?;
        let is_whole = || x.floor()?.eq(x)?.minimum(x.ge(0)?);
        let is_inside = match (self.family, self.family.support()) {
            (_, Support::Real) => return Ok(density),
            (Family::LogNormal, _) => x.gt(0),
            (_, Support::Positive) => x.ge(0),
            (_, Support::Unit) => x.ge(0)?.minimum(x.le(1)?),
            (_, Support::Between) => x.ge(&p[0])?.minimum(x.le(&p[1])?),
            (Family::Bernoulli, _) => is_whole()?.minimum(x.le(1)?),
            (Family::Binomial, _) => is_whole()?.minimum(x.le(&p[0])?),
            _ => is_whole(),
        };
        is_inside?.select(&density, f64::NEG_INFINITY)
    }
}

impl Family {
    pub(super) fn support(self) -> Support {
        match self {
            Self::Normal | Self::Cauchy | Self::StudentT => Support::Real,
            Self::LogNormal
            | Self::HalfNormal
            | Self::HalfCauchy
            | Self::Exponential
            | Self::Gamma => Support::Positive,
            Self::Beta => Support::Unit,
            Self::Uniform => Support::Between,
            Self::Bernoulli | Self::Binomial | Self::Poisson | Self::Categorical => {
                Support::Discrete
            }
        }
    }

    /// Checks that `p` holds valid parameters for one draw. For a categorical, those are its
    /// weights.
    pub(super) fn check(self, p: &[f64]) -> Result<()> {
        let is_chance = |number: f64| (0.0..=1.0).contains(&number);
        let is_valid = match self {
            Self::Normal | Self::LogNormal | Self::Cauchy => p[1] > 0.0,
            Self::HalfNormal | Self::HalfCauchy | Self::Exponential | Self::Gamma | Self::Beta => {
                p.iter().all(|&number| number > 0.0)
            }
            Self::StudentT => p[0] > 0.0 && p[2] > 0.0,
            Self::Uniform => p[0] < p[1],
            Self::Bernoulli => is_chance(p[0]),
            Self::Binomial => p[0] >= 0.0 && p[0].fract() == 0.0 && is_chance(p[1]),
            Self::Poisson => p[0] >= 0.0,
            Self::Categorical => {
                p.iter().all(|&number| number >= 0.0) && p.iter().any(|&number| number > 0.0)
            }
        };
        ensure!(
            is_valid && p.iter().all(|number| number.is_finite()),
            Invalid,
            "{self:?} can't have the parameters {p:?}"
        );
        Ok(())
    }

    pub(super) fn draw(self, p: &[f64], random: &mut impl Rng) -> Result<f64> {
        macro_rules! from {
            ($name:ident($($parameter:expr),*)) => {
                random.sample(rand_distr::$name::new($($parameter),*).map_err(|error| Error::new(ErrorKind::Invalid, error))?)
            };
        }
        Ok(match self {
            Self::Normal => from!(Normal(p[0], p[1])),
            Self::LogNormal => from!(LogNormal(p[0], p[1])),
            Self::HalfNormal => f64::abs(from!(Normal(0.0, p[0]))),
            Self::Cauchy => from!(Cauchy(p[0], p[1])),
            Self::HalfCauchy => f64::abs(from!(Cauchy(0.0, p[0]))),
            Self::StudentT => p[1] + p[2] * from!(StudentT(p[0])),
            Self::Uniform => from!(Uniform(p[0], p[1])),
            Self::Exponential => from!(Exp(p[0])),
            Self::Gamma => from!(Gamma(p[0], p[1].recip())),
            Self::Beta => from!(Beta(p[0], p[1])),
            Self::Bernoulli => f64::from(random.random::<f64>() < p[0]),
            Self::Binomial => from!(Binomial(p[0] as u64, p[1])) as f64,
            Self::Poisson if p[0] == 0.0 => 0.0,
            Self::Poisson => from!(Poisson(p[0])),
            Self::Categorical => {
                let mut rest = random.random::<f64>() * p.iter().sum::<f64>();
                let is_reached = |weight: &f64| {
                    rest -= weight;
                    rest < 0.0
                };
                p.iter()
                    .position(is_reached)
                    .or(p.iter().rposition(|&number| number > 0.0))
                    .unwrap_or_default() as f64
            }
        })
    }
}

/// `log Γ(x)`, or its derivative.
#[derive(Clone, Debug)]
struct LogGamma {
    is_derivative: bool,
}

fn log_gamma(x: &Tensor) -> Result<Tensor> {
    apply(&LogGamma { is_derivative: false }, &[x])?.one()
}

/// Computes the digamma function, by its recurrence up to 10 and its asymptotic series from there.
fn digamma(x: f64) -> f64 {
    match x {
        ..=0.0 => f64::NAN,
        ..10.0 => digamma(x + 1.0) - 1.0 / x,
        _ => {
            let series = [1.0 / 132.0, -1.0 / 240.0, 1.0 / 252.0, -1.0 / 120.0, 1.0 / 12.0];
            x.ln() - 0.5 / x - series.iter().fold(0.0, |sum, term| (sum + term) / (x * x))
        }
    }
}

impl Op for LogGamma {
    fn name(&self) -> &str {
        if self.is_derivative { "digamma" } else { "log_gamma" }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(Spec::like(exactly::<1>(inputs)?[0]).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let values = host::values(inputs[0])?.into_iter().map(if self.is_derivative {
            digamma
        } else {
            libm::lgamma
        });
        Ok(Some(host::tensor(values.collect(), &Spec::like(inputs[0]))?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [x] = forward.inputs()?;
        let rule = move |dy: &Tensor| dy * apply(&Self { is_derivative: true }, &[&x])?.one();
        Ok((!self.is_derivative).then(|| Derivative::new().elementwise(0, rule)))
    }
}
