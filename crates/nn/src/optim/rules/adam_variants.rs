//! Rules that keep Adam's two moments, or something in their place, and step by other formulas.

use overdub_core::context::is_intercepted;
use overdub_core::{Adapt, Device, Result, Tensor};

use super::{MOMENTS, Rule, check_betas, descend, follow, root, rules, unpack};
use crate::optim::check_size;

rules! {
    NAdam {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    RAdam {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    AmsGrad {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    OAdam {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.5, 0.9],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    AdaMax {
        /// The decay rates of the gradient's running mean and of its largest magnitude.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the gradient's magnitude.
        epsilon: f64 = 1e-8,
    }
    AdaBelief {
        /// The decay rates of the gradient's running mean and running variance.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the running variance, and to its square root.
        epsilon: f64 = 1e-16,
    }
}

/// Moves the running mean and square towards a gradient's, and returns them.
fn moments(
    slots: &mut [Tensor],
    gradient: &Tensor,
    [first, second]: [f64; 2],
) -> Result<[Tensor; 2]> {
    Ok([
        follow(&mut slots[0], gradient, first)?,
        follow(&mut slots[1], &gradient.square()?, second)?,
    ])
}

/// `1 - βᵗ`, computed so that it loses no digits near `β = 1`.
fn bias_correction(beta: f64, step: &Tensor) -> Result<Tensor> {
    let exponent = (step * beta.max(f64::MIN_POSITIVE).ln())?;
    exponent.expm1()? * -1
}

/// Returns the rate over the mean's bias correction, and the square's bias correction.
fn corrected(betas: [f64; 2], rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
    check_betas(betas)?;
    let step = step.cast(rate.dtype())?;
    Ok(vec![(rate / bias_correction(betas[0], &step))?, bias_correction(betas[1], &step)?])
}

impl Rule for NAdam {
    fn slots(&self) -> &[&str] {
        MOMENTS
    }

    fn scalars(&self, rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
        check_betas(self.betas)?;
        let ([first, second], step) = (self.betas, step.cast(rate.dtype())?);
        let momentum =
            |step: &Tensor| (1.0 - ((step * (0.004 * 0.96f64.ln()))?.exp()? * 0.5)?)? * first;
        // The first hundred factors are each near a half, so no later one changes `1 - product`.
        let steps = Tensor::from_vec((1..=100i32).collect(), [100])?;
        let steps = steps.to(rate.device())?.cast(rate.dtype())?;
        let product = steps.le(&step)?.select(&momentum(&steps)?.log()?, 0)?.sum_all()?.exp()?;
        let (now, next) = (momentum(&step)?, momentum(&(&step + 1)?)?);
        let gradient_share = ((1.0 - now)? / (1.0 - &product))?;
        let mean_share = (&next / (1.0 - (product * &next)?))?;
        Ok(vec![rate.clone(), gradient_share, mean_share, bias_correction(second, &step)?])
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate, gradient_share, mean_share, square_correction] = unpack(scalars)?;
        let [mean, square] = moments(slots, gradient, self.betas)?;
        let blend = ((gradient * gradient_share)? + mean * mean_share)?;
        descend(weights, blend / root(&(square / square_correction)?, self.epsilon), rate)
    }
}

impl Rule for RAdam {
    fn slots(&self) -> &[&str] {
        MOMENTS
    }

    fn scalars(&self, rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
        check_betas(self.betas)?;
        let [first, second] = self.betas;
        // The effective number of gradients in the running square: in the limit, and at a given
        // step.
        let limit = 2.0 / (1.0 - second) - 1.0;
        let length_at = |step: i32| {
            limit - 2.0 * f64::from(step) * second.powi(step) / (1.0 - second.powi(step))
        };
        // The length exceeds 5 early or never. That step is found on the host, where the device's
        // rounding can't move it.
        let first_rectified = (1..1000).find(|&step| length_at(step) > 5.0).unwrap_or(i32::MAX);
        let is_rectified = step.ge(first_rectified)?;

        let step = step.cast(rate.dtype())?;
        let (rate, seen) =
            ((rate / bias_correction(first, &step))?, bias_correction(second, &step)?);
        let length = (limit - ((step * 2)? * (1.0 - &seen) / &seen)?)?;
        let trust = ((&length - 4)? * (&length - 2) / &length)?;
        let full_trust = (limit - 4.0) * (limit - 2.0) / limit;
        let rectified = (&rate * ((seen * trust)? / full_trust)?.sqrt())?;
        Ok(vec![is_rectified.select(&rectified, &rate)?, is_rectified])
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate, is_rectified] = unpack(scalars)?;
        let [mean, square] = moments(slots, gradient, self.betas)?;
        let mut divisor = root(&square, self.epsilon)?;
        // Reading a CPU tensor doesn't block, and saves a pass once the early steps are over.
        let is_readable = *rate.device() == Device::cpu() && !is_intercepted();
        if !(is_readable && is_rectified.item::<bool>()?) {
            divisor = is_rectified.select(&divisor, 1)?;
        }
        descend(weights, mean / divisor, rate)
    }
}

/// Each entry is a rule whose scalars are those of [`corrected`], with its slots.
macro_rules! corrected_rules {
    ($($rule:ident $slots:expr,)*) => {$(
        impl Rule for $rule {
            fn slots(&self) -> &[&str] {
                &$slots
            }

            fn scalars(&self, rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
                corrected(self.betas, rate, step)
            }

            fn update(
                &self,
                weights: &Tensor,
                gradient: &Tensor,
                slots: &mut [Tensor],
                scalars: &[Tensor],
            ) -> Result<Tensor> {
                self.change(gradient, slots, unpack(scalars)?)? + weights
            }
        }
    )*};
}

corrected_rules! {
    AmsGrad ["mean", "square", "largest_square"],
    OAdam ["mean", "square", "last_change"],
    AdaMax ["mean", "largest"],
    AdaBelief ["mean", "variance"],
}

/// The change that Adam makes to the weights, given its moments and [`corrected`] scalars.
fn adam_change(
    [mean, square]: [&Tensor; 2],
    epsilon: f64,
    [rate, correction]: [&Tensor; 2],
) -> Result<Tensor> {
    (mean / root(&(square / correction)?, epsilon))? * -rate
}

impl AmsGrad {
    fn change(
        &self,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: [&Tensor; 2],
    ) -> Result<Tensor> {
        let [mean, square] = moments(slots, gradient, self.betas)?;
        slots[2] = square.maximum(&slots[2])?;
        adam_change([&mean, &slots[2]], self.epsilon, scalars)
    }
}

impl OAdam {
    fn change(
        &self,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: [&Tensor; 2],
    ) -> Result<Tensor> {
        let [mean, square] = moments(slots, gradient, self.betas)?;
        let change = adam_change([&mean, &square], self.epsilon, scalars)?;
        (&change * 2)? - std::mem::replace(&mut slots[2], change)
    }
}

impl AdaMax {
    fn change(
        &self,
        gradient: &Tensor,
        slots: &mut [Tensor],
        [rate, _]: [&Tensor; 2],
    ) -> Result<Tensor> {
        check_size("epsilon", self.epsilon)?;
        let mean = follow(&mut slots[0], gradient, self.betas[0])?;
        slots[1] = (gradient.abs()? + self.epsilon)?.maximum(&slots[1] * self.betas[1])?;
        (mean / &slots[1])? * -rate
    }
}

impl AdaBelief {
    fn change(
        &self,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: [&Tensor; 2],
    ) -> Result<Tensor> {
        let mean = follow(&mut slots[0], gradient, self.betas[0])?;
        let surprise = (gradient - &mean)?.square()?;
        slots[1] = (follow(&mut slots[1], &surprise, self.betas[1])? + self.epsilon)?;
        adam_change([&mean, &slots[1]], self.epsilon, scalars)
    }
}
