//! A hierarchical model, of the coaching experiments in Rubin (1981).

use overdub::contexts::probabilistic::{Distribution, Sampler, observe, sample};
use overdub::prelude::*;

pub(crate) fn eight_schools() -> Result<()> {
    let effects = Tensor::from_vec(vec![28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0], [8])?;
    let errors = Tensor::from_vec(vec![15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0], [8])?;
    let posterior = Sampler::new(500).nuts(|| {
        let mean = sample("mean", Distribution::normal(0.0, 5.0)?)?;
        let spread = sample("spread", Distribution::half_cauchy(5.0)?)?;
        let offsets = sample("offsets", Distribution::normal(&errors.full_like(0)?, 1.0)?)?;
        observe(
            "effects",
            Distribution::normal(&(offsets * &spread + &mean)?, &errors)?,
            &effects,
        )?;
        Ok([mean, spread])
    })?;
    let all = [
        posterior.mean()?,
        posterior.deviation()?,
        posterior.r_hat()?,
        posterior.effective_size()?,
    ];
    for (at, name) in ["mean", "spread"].into_iter().enumerate() {
        let [mean, deviation, r_hat, size] =
            all.each_ref().map(|statistic| statistic[at].item::<f64>());
        println!(
            "{name}: {:.1} ± {:.1}, R-hat {:.3}, worth {:.0} draws",
            mean?, deviation?, r_hat?, size?
        );
    }
    Ok(())
}
