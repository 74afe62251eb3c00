//! Posteriors that are known in closed form, or by quadrature.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use overdub::contexts::probabilistic::*;

use crate::*;

fn doubles(values: &[f64]) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()]).unwrap()
}

/// Each mean must be within four of its own standard errors, and each deviation within a tenth.
#[track_caller]
fn assert_matches(posterior: &Posterior<Tensor>, expected: &[[f64; 2]]) -> Result<()> {
    let all = [
        posterior.mean()?,
        posterior.deviation()?,
        posterior.effective_size()?,
        posterior.r_hat()?,
    ]
    .map(|statistic| values(&statistic));
    for (at, [mean, deviation]) in expected.iter().enumerate() {
        let is_near = (all[0][at] - mean).abs() < 4.0 * deviation / all[2][at].sqrt()
            && (all[1][at] / deviation - 1.0).abs() < 0.1;
        assert!(
            is_near && all[2][at] > 200.0 && all[3][at] < 1.02,
            "{at}: {all:?} isn't {expected:?}"
        );
    }
    Ok(())
}

fn conjugate() -> Result<Tensor> {
    let mean = sample("mean", Distribution::normal(0.0, 2.0)?)?;
    observe("heights", Distribution::normal(&mean, 1.0)?, &doubles(&[1.0, 2.0, 4.5]))?;
    let bias = sample("bias", Distribution::beta(2.0, 3.0)?)?;
    observe("flips", Distribution::bernoulli(&bias)?, &doubles(&[1.0, 1.0, 0.0, 1.0]))?;
    let rate = sample("rate", Distribution::gamma(2.0, 1.0)?)?;
    observe("counts", Distribution::poisson(&rate)?, &doubles(&[4.0, 7.0]))?;
    ops::stack([mean, bias, rate], 0)
}

#[test]
fn each_sampler_matches_conjugate_posteriors() -> Result<()> {
    // They are a normal of precision 3.25, Beta(5, 4) and Gamma(13, 3).
    let expected = [
        [7.5 / 3.25, 3.25f64.powf(-0.5)],
        [5.0 / 9.0, (20.0f64 / 810.0).sqrt()],
        [13.0 / 3.0, 13f64.sqrt() / 3.0],
    ];
    assert_matches(&Sampler::new(400).nuts(conjugate)?, &expected)?;
    assert_matches(&Sampler::new(6000).warmup(500).metropolis(conjugate)?, &expected)?;
    let means = values(&Sampler::new(4000).particles(conjugate)?.mean()?);
    assert!(
        means
            .iter()
            .zip(expected)
            .all(|(estimate, [mean, deviation])| (estimate - mean).abs() < 0.2 * deviation),
        "{means:?}"
    );
    Ok(())
}

#[test]
fn particles_match_a_kalman_filter_and_its_evidence() -> Result<()> {
    let readings = [0.3, 1.1, 0.4, 1.9, 2.6, 1.7, 3.0, 2.2];
    let model = || {
        readings.iter().enumerate().try_fold(
            Tensor::zeros([], DType::F64)?,
            |state, (time, &reading)| {
                let state =
                    sample(format!("state {time}"), Distribution::normal(&(state * 0.9)?, 1.0)?)?;
                observe(format!("reading {time}"), Distribution::normal(&state, 0.8)?, reading)
                    .map(|()| state)
            },
        )
    };
    let (mut mean, mut variance, mut log_evidence) = (0.0, 0.0, 0.0);
    for reading in readings {
        (mean, variance) = (0.9 * mean, 0.81 * variance + 1.0);
        let (surprise, spread): (f64, f64) = (reading - mean, variance + 0.64);
        log_evidence -= 0.5 * (surprise * surprise / spread + (TAU * spread).ln());
        (mean, variance) = (mean + variance / spread * surprise, variance * 0.64 / spread);
    }
    let posterior = Sampler::new(3000).particles(model)?;
    let found = [
        values(&posterior.mean()?)[0],
        values(&posterior.deviation()?)[0],
        posterior.log_evidence().unwrap(),
    ];
    let off = [found[0] - mean, found[1] - f64::sqrt(variance), (found[2] - log_evidence) / 4.0];
    assert!(off.iter().all(|error| error.abs() < 0.05), "{off:?}");
    assert_refused(posterior.r_hat(), ErrorKind::Unsupported, &["no chains"]);
    Ok(())
}

/// The data are Rubin's (1981). Given the spread, the rest is normal, so one sum over it gives the answer.
#[test]
fn nuts_matches_the_eight_schools_posterior() -> Result<()> {
    let (effects, errors) = (
        [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0],
        [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0],
    );
    let mut sums = [0.0; 5];
    for spread in (0..40_000).map(|step| (f64::from(step) + 0.5) / 100.0) {
        let weights = errors.map(|error: f64| 1.0 / (error * error + spread * spread));
        let precision = weights.iter().sum::<f64>() + 1.0 / 25.0;
        let mean =
            weights.iter().zip(effects).map(|(weight, y)| weight * y).sum::<f64>() / precision;
        let fit = weights
            .iter()
            .zip(effects)
            .map(|(weight, y)| weight.ln() - weight * y * y)
            .sum::<f64>();
        let mass = (0.5 * (fit + precision * mean * mean - precision.ln())).exp()
            / (1.0 + spread * spread / 25.0);
        let terms = [1.0, mean, mean * mean + 1.0 / precision, spread, spread * spread];
        sums = std::array::from_fn(|i| sums[i] + mass * terms[i]);
    }
    let expected = [1, 3]
        .map(|i| [sums[i] / sums[0], (sums[i + 1] / sums[0] - (sums[i] / sums[0]).powi(2)).sqrt()]);
    let (effects, errors) = (doubles(&effects), doubles(&errors));
    let posterior = Sampler::new(700).warmup(300).nuts(|| {
        let mean = sample("mean", Distribution::normal(0.0, 5.0)?)?;
        let spread = sample("spread", Distribution::half_cauchy(5.0)?)?;
        let offsets = sample("offsets", Distribution::normal(&errors.full_like(0)?, 1.0)?)?;
        observe(
            "effects",
            Distribution::normal(&(offsets * &spread + &mean)?, &errors)?,
            &effects,
        )?;
        ops::stack([mean, spread], 0)
    })?;
    assert!(posterior.divergences() < 10);
    assert_matches(&posterior, &expected)
}

/// The reading is normal around 0 with a variance of 2 on one side, and of 4 on the other.
#[test]
fn control_flow_may_depend_on_samples_but_not_under_nuts() -> Result<()> {
    let model = || {
        let is_wide = sample("is wide", Distribution::bernoulli(0.5)?)?;
        let terms = (0..if is_wide.item::<f64>()? == 1.0 { 3 } else { 1 })
            .map(|i| sample(i, Distribution::normal(0.0, 1.0)?));
        observe(
            "reading",
            Distribution::normal(&terms.reduce(|sum, term| sum? + term).unwrap()?, 1.0)?,
            3.0,
        )?;
        Ok(is_wide)
    };
    let [narrow, wide] = [2.0, 4.0f64].map(|variance| (-4.5 / variance).exp() / variance.sqrt());
    let chance = wide / (narrow + wide);
    assert_matches(
        &Sampler::new(10_000).warmup(500).metropolis(model)?,
        &[[chance, (chance * (1.0 - chance)).sqrt()]],
    )?;
    assert!((values(&Sampler::new(5000).particles(model)?.mean()?)[0] - chance).abs() < 0.04);
    assert_refused(Sampler::new(9).nuts(model), ErrorKind::Unsupported, &["`is wide` is discrete"]);
    Ok(())
}

/// Under an even grid, a density must sum to 1, and give the share of draws that fall below a point.
#[test]
fn each_density_is_normalised_and_is_that_of_its_draws() -> Result<()> {
    type Make = fn(&Tensor) -> Result<Distribution>;
    let all: [(Make, f64); 14] = [
        (|one| Distribution::normal(one, 2.0), 0.01),
        (|one| Distribution::log_normal(one, 0.7), 0.01),
        (|one| Distribution::half_normal(&(one * 3)?), 0.01),
        (|one| Distribution::cauchy(one, 0.5), 0.01),
        (|one| Distribution::half_cauchy(&(one * 0.5)?), 0.01),
        (|one| Distribution::student_t(3.0, one, 2.0), 0.01),
        (|one| Distribution::uniform(&(-one)?, 4.0), 0.01),
        (|one| Distribution::exponential(&(one * 0.4)?), 0.01),
        (|one| Distribution::gamma(&(one * 3)?, 2.0), 0.01),
        (|one| Distribution::beta(&(one * 3)?, 2.0), 0.01),
        (|one| Distribution::bernoulli(&(one * 0.3)?), 1.0),
        (|one| Distribution::binomial(6.0, &(one * 0.3)?), 1.0),
        (|one| Distribution::poisson(&(one * 1.5)?), 1.0),
        (
            |one| Distribution::categorical(&(one.unsqueeze(-1) * doubles(&[2.0, 0.0, 5.0, 1.0]))?),
            1.0,
        ),
    ];
    for (number, (make, step)) in all.into_iter().enumerate() {
        let grid = Vec::from_iter(
            (-20_000..20_000).map(|at| (f64::from(at) + if step < 1.0 { 0.5 } else { 0.0 }) * step),
        );
        let masses = values(
            &(make(&Tensor::ones([], DType::F64)?)?.log_density(&doubles(&grid))?.exp()? * step)?,
        );
        let draws = values(
            &Generator::new(0).scope(|| sample("x", make(&Tensor::ones([8000], DType::F64)?)?))?,
        );
        for point in [0.6, 2.2, 1e9] {
            let mass = grid
                .iter()
                .zip(&masses)
                .filter(|(x, _)| **x < point)
                .map(|(_, item)| item)
                .sum::<f64>();
            let share = draws.iter().filter(|&&x| x < point).count() as f64 / 8000.0;
            assert!(
                (mass - share).abs() < if point > 9.0 { 0.002 } else { 0.02 },
                "{number}: {mass} {share}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_trace_is_replayed_and_conditioned_and_has_gradients() -> Result<()> {
    let model =
        || sample("y", Distribution::normal(&sample("x", Distribution::normal(0.0, 1.0)?)?, 1.0)?);
    let (y, first) = trace(model)?;
    assert_eq!(values(&replay(&first.samples(), model)?), values(&y));
    let named = |name: &str, value: f64| {
        BTreeMap::from([(name.to_owned(), Tensor::from_vec(vec![value], []).unwrap())])
    };
    let (_, second) = trace(|| replay(&named("x", 1.0), || condition(&named("y", 3.0), model)))?;
    assert!(
        second.choices["y"].is_observed
            && (values(&second.log_density()?)[0] + 2.5 + TAU.ln()).abs() < 1e-12
    );
    assert_matches(
        &Sampler::new(300).nuts(|| {
            condition(&named("y", 3.0), || {
                model().and(sample("z", Distribution::uniform(1.0, 4.0)?))
            })
        })?,
        &[[2.5, 0.75f64.sqrt()]],
    )?;

    // The slope of Gamma(shape, 1)'s log density at 1 is -ψ(shape), and ψ(1) is minus Euler's constant.
    let slope = grad(&doubles(&[1.0]), |shape| {
        Distribution::gamma(shape, 1.0)?.log_density(&doubles(&[1.0]))
    })?;
    assert!((values(&slope)[0] - 0.577_215_664_901_532_9).abs() < 1e-11);

    assert_refused(
        condition(&named("w", 0.0), model),
        ErrorKind::Context,
        &["nothing called [\"w\"]"],
    );
    assert_refused(trace(|| model().and(model())), ErrorKind::Context, &["`x` names two choices"]);
    assert_refused(
        Sampler::new(9).nuts(|| sample("x", Distribution::normal(0.0, -1.0)?)),
        ErrorKind::Invalid,
        &["`x`: Normal can't have"],
    );
    assert_refused(
        grad(&doubles(&[1.0]), |mean| sample("x", Distribution::normal(mean, 1.0)?)),
        ErrorKind::Unsupported,
        &["no derivative"],
    );
    Ok(())
}

#[test]
fn r_hat_and_the_effective_size_show_chains_that_have_not_mixed() -> Result<()> {
    let two_peaks = || {
        let x = sample("x", Distribution::normal(0.0, 5.0)?)?;
        observe("square", Distribution::normal(&x.square()?, 0.1)?, 4.0).map(|()| x)
    };
    let posterior = Sampler::new(100).chains(8).nuts(two_peaks)?;
    assert!(values(&posterior.r_hat()?)[0] > 5.0 && values(&posterior.effective_size()?)[0] < 20.0);
    Ok(())
}
