//! What the ranks of a run do together, besides their steps.

use std::hash::{DefaultHasher, Hash, Hasher};

use overdub_core::{Result, Tensor};
use overdub_nn::distributed::World;

use super::Watch;
use super::plan::Plan;
use crate::Dataset;

/// The plan, if every rank has come to the same one, with the first weights of rank 0.
pub(super) fn plan(data: &Dataset, watch: &mut Watch<'_>) -> Result<Plan> {
    let world = watch.world;
    if world.size() == 1 {
        return Plan::new(data, watch);
    }
    // The others wait for rank 0, and so find what it has downloaded.
    let early = (world.rank() == 0).then(|| Plan::new(data, watch)).transpose()?;
    world.agree("the data", &Contents::of(data))?;
    let mut plan = early.map_or_else(|| Plan::new(data, watch), Ok)?;
    world.agree("the model", &plan.description)?;
    world.agree("the run's settings, or the file that it resumes from", &plan.record)?;
    world.agree("whether there is a time limit", &watch.trainer.time_limit.is_some())?;
    plan.network = world.broadcast(&plan.network)?;
    Ok(plan)
}

/// Enough of a data set to tell it from another.
#[derive(Debug)]
#[expect(dead_code, reason = "the ranks compare how it prints")]
struct Contents {
    training_images: usize,
    validation_images: usize,
    /// Of the images and their labels, and of their order, which the ranks divide them by.
    checksum: u64,
}

impl Contents {
    fn of(data: &Dataset) -> Self {
        let (splits, mut hasher) = ([data.train(), data.validation()], DefaultHasher::new());
        for split in splits.into_iter().flatten() {
            split.checksum().hash(&mut hasher);
            split.items.iter().for_each(|item| item.checksum.hash(&mut hasher));
        }
        let [training_images, validation_images] =
            splits.map(|split| split.map_or(0, |split| split.len()));
        Self { training_images, validation_images, checksum: hasher.finish() }
    }
}

/// All ranks' runs of bytes, in the order of the ranks.
pub(super) fn gather_each(world: &World, own: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
    if world.size() == 1 {
        return Ok(own);
    }
    let framed = own.iter().map(|run| [&(run.len() as u64).to_le_bytes(), &run[..]].concat());
    let mut runs = Vec::new();
    for message in world.gather(&framed.collect::<Vec<_>>().concat())? {
        let mut rest = &message[..];
        while let Some((len, after)) = rest.split_first_chunk() {
            let (run, after) = after.split_at(u64::from_le_bytes(*len) as usize);
            runs.push(run.to_vec());
            rest = after;
        }
    }
    Ok(runs)
}

/// What a rank divides its sum of losses by, so that the step follows the whole batch's sum divided by
/// the whole batch's `weight`, or by 1 if that is more.
pub(super) fn divisor(world: &World, weight: &Tensor, share: f64) -> Result<Tensor> {
    if share == 0.0 {
        return world.sum(&weight.full_like(0)?)?.maximum(1);
    }
    world.sum(weight)?.maximum(1)? * share
}
