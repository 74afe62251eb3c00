//! Losses, optimisers and schedules.

use overdub::loss::{self, CrossEntropy, Losses};
use overdub::ops;
use overdub::optim::rules::Rule;
use overdub::optim::*;
use overdub::prelude::*;

use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("mse", |x| reduced(loss::mse(&x[0], &x[1]))),
    ("mae", |x| reduced(loss::mae(&x[0], &x[1]))),
    ("binary_cross_entropy", |x| reduced(loss::binary_cross_entropy(&x[0], &x[1]))),
    ("kl_divergence", |x| reduced(loss::kl_divergence(&x[0], &x[1]))),
    ("poisson", |x| reduced(loss::poisson(&x[0], &x[1]))),
    ("hinge", |x| reduced(loss::hinge(&x[0], &x[1]))),
    ("huber", |x| reduced(loss::huber(&x[0], &x[1], 0.75))),
    ("binary_focal", |x| reduced(loss::binary_focal(&x[0], &x[1], 2.0, Some(0.25)))),
    ("focal", |x| reduced(loss::focal(&x[0], &x[1], 1.5))),
    ("dice", |x| reduced(loss::dice(&x[0], &x[1], 1.0))),
    ("ctc", |x| reduced(loss::ctc(&x[0], &[6, 4, 3], &[vec![1, 1, 3], vec![0, 3], vec![]], 2))),
    ("cross_entropy_plain", |x| reduced(CrossEntropy::new().of(&x[0], &x[1]))),
    ("cross_entropy_weighted cross_entropy_soft", |x| {
        let weights = constant(vec![0.5, 2.0, 1.0, 0.25], &x[0])?;
        reduced(CrossEntropy::new().weights(&weights).ignore(1).smoothing(0.25).of(&x[0], &x[1]))
    }),
    ("sgd", |x| descend(Sgd::new(cycle()), x)),
    ("sgd_momentum", |x| descend(Sgd::new(cycle()).momentum(0.9), x)),
    ("sgd_nesterov", |x| descend(Sgd::new(cycle()).momentum(0.8).nesterov(true).weight_decay(0.5), x)),
    ("adam", |x| descend(Adam::new(cycle()), x)),
    ("adam_tuned", |x| descend(Adam::new(cycle()).betas([0.5, 0.9]).epsilon(0.1).weight_decay(0.5), x)),
    ("adamw", |x| descend(AdamW::new(cycle()), x)),
    ("nadam", |x| descend(NAdam::new(cycle()), x)),
    ("radam", |x| descend(RAdam::new(cycle()), x)),
    ("rmsprop", |x| descend(RmsProp::new(cycle()), x)),
    ("rmsprop_momentum", |x| descend(RmsProp::new(cycle()).alpha(0.9).momentum(0.5), x)),
    ("adagrad", |x| descend(AdaGrad::new(cycle()), x)),
    ("adadelta", |x| descend(AdaDelta::new(cycle()), x)),
    ("lion", |x| descend(Lion::new(cycle()).weight_decay(0.5), x)),
    ("composed_exponential", |x| composed(Average::Exponential(0.75), x)),
    ("composed_uniform", |x| composed(Average::Uniform(2), x)),
    ("schedules", |x| {
        let all = [Schedule::steps(1.0, 0.5, 3), Schedule::linear(1.0, 0.25, 6), Schedule::cosine(1.0, 0.25, 9), Schedule::cosine_restarts(1.0, 0.25, 4)];
        &x[0] * constant(all.iter().flat_map(|schedule| (0..10).map(|step| schedule.rate(step))).collect(), &x[0])
    }),
];

fn constant(values: Vec<f64>, like: &Tensor) -> Result<Tensor> {
    Tensor::from_vec(values.clone(), [values.len()])?.cast(like.dtype())?.to(like.device())
}

/// Each loss, then their sum, then their mean.
pub(super) fn reduced(losses: Result<Losses>) -> Result<Tensor> {
    let losses = losses?;
    let totals = ops::stack([losses.clone().sum()?, losses.clone().mean()?], 0)?;
    ops::concat([losses.each().flatten(0)?, totals], 0)
}

pub(super) fn cycle() -> Schedule {
    Schedule::one_cycle(0.02, 10)
}

pub(super) fn descend(mut optimizer: Optimizer<impl Rule>, x: &[Tensor]) -> Result<Tensor> {
    let mut weights = x[0].clone();
    for _ in 0..10 {
        let gradient = grad(&weights, |weights| (weights - &x[1])?.pow(4)?.sum_all())?;
        optimizer.step(&mut weights, &gradient)?;
    }
    Ok(weights)
}

/// Each step is taken by a new optimiser that has only the last one's state.
fn composed(average: Average, x: &[Tensor]) -> Result<Tensor> {
    let blank = AdamW::new(0.1).epsilon(0.5).weight_decay(0.5).clip_value(3.0).clip_norm(4.0);
    let blank = blank.group("*", Group::new().frozen(true)).group("0", Group::new().frozen(false));
    let blank = blank.group("1", Group::new().frozen(false).rate_factor(0.5).weight_decay(0.0));
    let blank = blank.accumulate(2).average(average);
    let (mut model, mut optimizer) = (x.to_vec(), blank.clone());
    for step in 0..10 {
        let gradients = grad(&model, |model| {
            (ops::stack(model, 0)? - f64::from(step) / 8.0)?.pow(4)?.sum_all()
        })?;
        // Saving reads the counts of steps, which a graph doesn't have yet.
        if !x[0].storage().is_placeholder() {
            let state = std::mem::replace(&mut optimizer, blank.clone()).state()?;
            optimizer.restore(&state)?;
        }
        optimizer.step(&mut model, &gradients)?;
    }
    ops::concat([model.clone(), optimizer.averaged(&model)?].concat(), 0)
}
