//! Rules that use only the sign of each element's direction.

use overdub_core::{Result, Tensor, ensure};

use super::{Rule, descend, follow, rules, unpack};
use crate::optim::{check_setting, check_size};

rules! {
    Lion {
        /// The shares of the running mean in a step's direction, and in the next running mean.
        betas: [f64; 2] = [0.9, 0.99],
    }
    Rprop {
        /// What an element's step is multiplied by when its gradient changes sign, and when it doesn't.
        factors: [f64; 2] = [0.5, 1.2],
        /// The smallest and the largest step.
        step_sizes: [f64; 2] = [1e-6, 50.0],
    }
}

impl Rule for Lion {
    fn slots(&self) -> &[&str] {
        &["mean"]
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate] = unpack(scalars)?;
        let blend = follow(&mut slots[0].clone(), gradient, self.betas[0])?;
        follow(&mut slots[0], gradient, self.betas[1])?;
        // A sign would turn NaN into 0, and hide that training has diverged.
        descend(weights, blend.is_nan()?.select(&blend, blend.sign()), rate)
    }

    fn decouples_decay(&self) -> bool {
        true
    }
}

impl Rule for Rprop {
    fn slots(&self) -> &[&str] {
        &["previous", "step_size"]
    }

    fn scalars(&self, rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
        let ([shrink, grow], [least, most]) = (self.factors, self.step_sizes);
        check_setting("factor that shrinks a step", shrink, 0.0..1.0)?;
        check_setting("factor that grows a step", grow, 1.0..f64::INFINITY)?;
        check_size("smallest step", least)?;
        ensure!(least <= most, Invalid, "the step sizes {least} and {most} aren't in order");
        Ok(vec![rate.clone(), step.le(1)?])
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate, is_first] = unpack(scalars)?;
        let ([shrink, grow], [least, most]) = (self.factors, self.step_sizes);
        let (size, agreement) = (is_first.select(rate, &slots[1])?, (gradient * &slots[0])?);
        let has_turned = agreement.lt(0)?;
        let unless_turned = agreement.gt(0)?.select(&(&size * grow)?, &size)?;
        slots[1] = has_turned.select(&(size * shrink)?, unless_turned)?.clamp(least, most)?;
        // An element whose gradient has turned rests for this step.
        slots[0] = has_turned.not()?.select(gradient, 0)?;
        descend(weights, slots[0].sign(), &slots[1])
    }
}
