//! Several ranks against one process that has the whole batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use overdub::context::{Backward, Call, Context, Outputs};
use overdub::data::Loader;
use overdub::distributed::{DataParallel, World};
use overdub::nn::{Apply, BatchNorm, Conv2d, Linear};
use overdub::op::Concat;
use overdub::ops::{self, Conv};
use overdub::optim::Sgd;
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub_mpi::Mpi;
use overdub_nn::distributed::transport::{Route, Router};

use crate::{assert_passes, assert_same_bits_on_all, bytes, launch, on};

const STEPS: u64 = 20;

/// It has several buckets, a function, a weight that is used twice, one that is frozen and one that is
/// never used.
#[derive(Clone, Adapt)]
struct Net {
    unused: Tied<Linear>,
    conv: Conv2d,
    squash: Apply,
    norms: Option<(BatchNorm, BatchNorm)>,
    widen: Linear,
    twice: Linear,
    fixed: Frozen<Linear>,
    head: Linear,
}

impl Net {
    fn new(seed: u64, has_norms: bool) -> Result<Self> {
        let norms = (BatchNorm::new(6)?.relu(), BatchNorm::new(1100)?.epsilon(0.1));
        Generator::new(seed).scope(|| {
            Ok(Self {
                conv: Conv2d::new(3, 6, 3, Conv::new())?,
                norms: has_norms.then_some(norms),
                widen: Linear::new(6 * 4 * 4, 1100)?,
                twice: Linear::new(1100, 1100)?,
                unused: Tied::new(Linear::new(2, 2)?),
                squash: Apply(Tensor::tanh),
                fixed: Frozen::new(Linear::new(1100, 16)?),
                head: Linear::new(16, 4)?,
            })
        })
    }

    fn loss(&self, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        training(|| {
            let x = self.conv.forward(x)?;
            let x = self.norms.as_ref().map_or_else(|| x.tanh(), |(norm, _)| norm.forward(&x))?;
            let x = self.widen.forward(&x.flatten(1)?)?;
            let x = self.norms.as_ref().map_or_else(|| x.tanh(), |(_, norm)| norm.forward(&x))?;
            let x = self.twice.forward(&self.squash.forward(&self.twice.forward(&x)?)?)?;
            ops::cross_entropy(&self.head.forward(&self.fixed.forward(&x)?)?, labels)
        })
    }
}

/// The batches have 7, 7, 7 and 2 examples: uneven shards, shards of one, and a rank with none.
fn loader() -> Result<Loader<(Tensor, Tensor)>> {
    let x = (Generator::new(9).scope(|| random::normal([23, 3, 6, 6], DType::F32))? + 0.5)?;
    let labels = Tensor::from_vec((0..23i64).map(|i| i % 4).collect(), [23])?;
    Ok(Loader::new((x, labels), 7)?.shuffle(1))
}

fn sgd() -> Sgd {
    // The decay would move the weight that is never used, if the ranks lost track of that.
    Sgd::new(0.02).momentum(0.9).weight_decay(0.01)
}

/// The weights and the losses, from a loop that knows nothing of ranks.
fn alone(has_norms: bool) -> Result<(Net, Vec<Tensor>)> {
    let (mut net, mut optimizer, mut losses) = (Net::new(0, has_norms)?, sgd(), Vec::new());
    for batch in loader()?.batches(0..STEPS) {
        let (x, labels) = batch?;
        let (loss, gradients) = value_and_grad(&net, |net| net.loss(&x, &labels))?;
        optimizer.step(&mut net, &gradients)?;
        losses.push(loss);
    }
    Ok((net, losses))
}

/// Only rank 0 starts with the weights of [`alone`].
fn together(world: &World, has_norms: bool, overlaps: Option<bool>) -> Result<(Net, Vec<Tensor>)> {
    let (mut net, mut losses) = (Net::new(world.rank() as u64, has_norms)?, Vec::new());
    let mut optimizer = DataParallel::new(world, &mut net, sgd())?;
    if let Some(overlaps) = overlaps {
        optimizer = optimizer.overlap(overlaps);
    }
    for part in loader()?.shard(world)?.batches(0..STEPS) {
        let ((x, labels), share) = part?;
        losses.push(optimizer.step(&mut net, share, |net| net.loss(&x, &labels))?);
    }
    Ok((net, losses))
}

fn distance<T: Adapt>(a: &T, b: &T) -> Result<f32> {
    let (a, b) = (a.tensors()?, b.tensors()?);
    let each = a.iter().map(|(path, x)| (x - &b[path])?.abs()?.max(..));
    ops::stack(each.collect::<Result<Vec<_>>>()?, 0)?.max(..)?.item()
}

/// Whether a bucket was put together during a backward pass.
#[derive(Default)]
struct PackedEarly(AtomicBool);

impl Context for PackedEarly {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let is_bucket = call.op().is::<Concat>() && call.specs()[0].shape()[0] > 1 << 20;
        self.0.fetch_or(is_bucket && call.marker::<Backward>().is_some(), Ordering::Relaxed);
        call.proceed()
    }
}

fn assert_matches_one_process(world: &World, has_norms: bool) -> Result<()> {
    let (expected, found) = (alone(has_norms)?, together(world, has_norms, None)?);
    let (error, moved) =
        (distance(&found, &expected)?, distance(&found.0, &Net::new(0, has_norms)?)?);
    println!("{} ranks are within {error:e} of one, after moving by {moved}", world.size());
    assert!(error <= 1e-5 && moved > 0.01);
    assert_same_bits_on_all(world, &found)?;
    for overlaps in [false, true] {
        let packed = Arc::new(PackedEarly::default());
        let again = within(packed.clone(), || together(world, has_norms, Some(overlaps)))?;
        assert!(bytes(&again)? == bytes(&found)?);
        assert_eq!(packed.0.load(Ordering::Relaxed), overlaps);
    }
    Ok(())
}

#[test]
#[ignore = "needs mpirun"]
fn two_and_three_ranks_take_the_steps_of_one_process() {
    for ranks in [2, 3] {
        on(ranks, |world| assert_matches_one_process(world, false));
    }
}

#[test]
#[ignore = "needs mpirun"]
fn batch_norm_sees_the_whole_batch() {
    on(3, |world| assert_matches_one_process(world, true));
}

#[test]
#[ignore = "needs mpirun"]
fn local_batch_norm_averages_the_running_statistics_and_ranks_drop_out_differently() {
    on(2, |world| {
        let (values, share) =
            [(vec![1f32, 3.0], 0.25), (vec![10.0, 14.0], 0.75)][world.rank()].clone();
        let (x, mut norm) = (Tensor::from_vec(values, [2, 1])?, BatchNorm::new(1)?.momentum(1.0));
        let mut optimizer = DataParallel::new(world, &mut norm, sgd())?.local_batch_norm();
        let mut mask = None;
        let loss = |norm: &BatchNorm| {
            mask = Some(ops::dropout(&Tensor::ones([64], DType::F32)?, 0.5)?);
            norm.forward(&x)?.mean(..)
        };
        Generator::new(0).scope(|| training(|| optimizer.step(&mut norm, share, loss)))?;
        assert_eq!(norm.running_mean.get()?.item::<f32>()?, 0.25 * 2.0 + 0.75 * 12.0);
        assert_eq!(norm.running_var.get()?.item::<f32>()?, 0.25 * 2.0 + 0.75 * 8.0);
        let masks = world.gather(&bytes(&mask)?)?;
        assert_ne!(masks[0], masks[1]);
        Ok(())
    });
}

#[test]
#[ignore = "needs mpirun"]
fn ranks_may_take_different_branches_and_recompute() {
    on(2, |world| {
        let one = Tensor::ones([1 << 20], DType::F32)?;
        let mut weights = vec![one.clone(), one.clone(), one];
        let mut optimizer = DataParallel::new(world, &mut weights, Sgd::new(0.125))?.overlap(true);
        for _ in 0..3 {
            optimizer.step(&mut weights, 0.5, |w| {
                let local = overdub::recompute(|| w[2 * world.rank()].sum_all()? * 2)?;
                local + w[1].sum_all()
            })?;
        }
        for weight in &weights {
            assert_eq!([weight.min(..)?.item::<f32>()?, weight.max(..)?.item()?], [0.625; 2]);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs mpirun"]
fn a_link_of_the_devices_own_carries_the_gradients_in_place_of_mpi() {
    // This stands for NCCL. It doubles a rank's own values, where MPI would add the other's.
    let router: Router = |_, _, _| Ok(Route::Direct("a mirror".into(), Box::new(|flat| flat * 2)));
    let body = |world: &World| {
        assert_eq!(world.route(&Device::cpu())?, "a mirror");
        let (one, slope) = (Tensor::ones([1 << 20], DType::F32)?, world.rank() as f64 + 1.0);
        let mut weights = vec![one.clone(), one];
        let mut optimizer = DataParallel::new(world, &mut weights, Sgd::new(0.125))?.overlap(true);
        for _ in 0..3 {
            optimizer.step(&mut weights, 0.5, |w| (&w[0] + &w[1])?.sum_all()? * slope)?;
        }
        for weight in &weights {
            let range = [weight.min(..)?.item::<f32>()?, weight.max(..)?.item()?];
            assert_eq!(range, [1.0 - 0.375 * slope as f32; 2]);
        }
        Ok(())
    };
    let name = std::any::type_name_of_val(&body);
    let program = || World::run(Box::new(Mpi::join(Duration::from_secs(60))?), router, body);
    assert_passes(2, launch(name, 2, &[], program));
}
