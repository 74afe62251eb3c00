//! The less common optimisers.

use overdub::ops;
use overdub::optim::*;
use overdub::prelude::*;

use super::Function;
use super::training::{cycle, descend};
use crate::sparse_steps::look_up;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("amsgrad", |x| descend(AmsGrad::new(cycle()).betas([0.9, 0.5]), x)),
    ("adamax", |x| descend(AdaMax::new(cycle()).betas([0.9, 0.99]).epsilon(0.01), x)),
    ("adabelief", |x| descend(AdaBelief::new(cycle()).epsilon(1e-3), x)),
    ("oadam", |x| descend(OAdam::new(cycle()), x)),
    ("rmsprop_centered", |x| descend(RmsProp::new(cycle()).alpha(0.9).momentum(0.5).centered(true), x)),
    ("rprop", |x| descend(Rprop::new(Schedule::one_cycle(3.125, 10)).step_sizes([0.03, 0.2]), x)),
    ("muon", |x| descend(Muon::new(cycle()), x)),
    ("muon_tuned", |x| descend(Muon::new(cycle()).momentum(0.5).nesterov(false).matches_adam(true).iterations(2), x)),
    ("sign_decay_and_clipping", |x| {
        let sgd = Sgd::new(0.01).clip_each_norm(2.0).sign_decay(0.5);
        let (mut model, mut sgd) = (x.to_vec(), sgd.group("1", Group::new().sign_decay(0.0)));
        for _ in 0..3 {
            let gradients = grad(&model, |model| ops::stack(model, 0)?.pow(4)?.sum_all())?;
            sgd.step(&mut model, &gradients)?;
        }
        ops::concat(model, 0)
    }),
    ("sparse_adam", |x| {
        let mut state = (crate::sparse_steps::padded(&x[0])?, SparseAdam::new(0.1).epsilon(0.01));
        x[1].unstack(0)?.iter().try_for_each(|batch| look_up(&mut state, batch))?;
        Ok(state.0.weight)
    }),
];
