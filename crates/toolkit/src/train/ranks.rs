//! What the ranks of a run do together, besides exchanging gradients.

use std::fmt::Debug;

use overdub_core::{Adapt, Result, Tensor};
use overdub_nn::distributed::World;

use super::{Record, Session};

impl Session<'_> {
    /// Runs `plan` on rank 0 first, so that the others find whatever it downloads in their cache.
    ///
    /// In between, it checks that all ranks have the same data, by comparing what `identify_data` returns.
    pub fn plan_on_each_rank<P, D: Debug>(
        &mut self,
        identify_data: impl FnOnce() -> D,
        plan: impl FnOnce(&mut Self) -> Result<P>,
    ) -> Result<P> {
        let world = self.world().clone();
        if world.size() == 1 {
            return plan(self);
        }
        if world.rank() == 0 {
            let plan = plan(self)?;
            world.agree("the data", &identify_data())?;
            Ok(plan)
        } else {
            world.agree("the data", &identify_data())?;
            plan(self)
        }
    }

    /// Checks that all ranks have planned the same run, and gives them all rank 0's initial weights.
    pub fn agree_on_run<N: Adapt, S: Debug>(
        &self,
        description: &impl Debug,
        record: &Record<S>,
        network: &mut N,
    ) -> Result<()> {
        let world = self.world();
        if world.size() > 1 {
            world.agree("the model", description)?;
            world.agree("the run's settings, or the file that it resumes from", record)?;
            world.agree("whether there is a time limit", &self.options.time_limit.is_some())?;
            *network = world.broadcast(network)?;
        }
        Ok(())
    }

    /// Tells the user how the ranks share batches of this size, if there are several.
    pub fn announce_ranks(&mut self, batch: usize) -> Result<()> {
        let ranks = self.world().size();
        if ranks > 1 {
            let route = self.world().route(self.device())?;
            self.note(format_args!("{ranks} ranks share batches of {batch}, through {route}"));
        }
        Ok(())
    }
}

/// Gives every rank all ranks' byte strings, in the order of the ranks.
pub fn all_gather(world: &World, local: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
    if world.size() == 1 {
        return Ok(local);
    }
    let mut message = Vec::new();
    for bytes in local {
        message.extend((bytes.len() as u64).to_le_bytes());
        message.extend(bytes);
    }
    let mut gathered = Vec::new();
    for message in world.gather(&message)? {
        let mut rest = &message[..];
        while let Some((len, after_len)) = rest.split_first_chunk() {
            let (bytes, after_bytes) = after_len.split_at(u64::from_le_bytes(*len) as usize);
            gathered.push(bytes.to_vec());
            rest = after_bytes;
        }
    }
    Ok(gathered)
}

/// What a rank must divide its sum of losses by, for the step to follow a weighted mean over the whole
/// batch. `weight` is this rank's total weight, and the batch's total counts as at least 1.
pub fn loss_divisor(world: &World, weight: &Tensor, share: f64) -> Result<Tensor> {
    // Even a sum over one rank involves the host, so a GPU couldn't replay the step.
    if world.size() == 1 {
        return weight.maximum(1);
    }
    // A rank with no share runs on a stand-in example, which must not count.
    if share == 0.0 {
        return world.sum(&weight.full_like(0)?)?.maximum(1);
    }
    world.sum(weight)?.maximum(1)? * share
}
