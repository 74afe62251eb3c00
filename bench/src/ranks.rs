//! Our side of `ranks.py`: ResNet-18's training steps on however many ranks a launcher has started.
//!
//! Its arguments are the whole batch, the steps to time, and `local` for local batch norm or
//! `after` for no overlap.
#![forbid(unsafe_code)]

use std::time::Instant;

use overdub::adapt::Role;
use overdub::distributed::{self, DataParallel, World};
use overdub::optim::Adam;
use overdub::prelude::*;
use overdub::vision::networks::ResNet;
use overdub::{ops, random};
use serde_json::{Value, json};

fn seconds<R>(work: impl FnOnce() -> Result<R>) -> Result<f64> {
    let start = Instant::now();
    work().map(|_| start.elapsed().as_secs_f64())
}

fn measure(world: &World, batch: usize, steps: usize, options: &[String]) -> Result<Value> {
    let (share, has) =
        (batch / world.size(), |name: &str| options.iter().any(|option| option == name));
    let x = random::normal([share, 224, 224, 3], DType::F32)?.permute([0, 3, 1, 2])?;
    let labels = Tensor::from_vec((0..share as i64).collect(), [share])?;
    let mut network = ResNet::resnet18(1000)?;
    let mut optimizer = DataParallel::new(world, &mut network, Adam::new(1e-3))?;
    if has("local") {
        optimizer = optimizer.local_batch_norm();
    }
    if has("after") {
        optimizer = optimizer.overlap(false);
    }
    // The trial of overlapping takes ten steps.
    let warmup = if world.size() == 1 || has("after") { 2 } else { 10 };
    let loss = |network: &ResNet| ops::cross_entropy(&training(|| network.forward(&x))?, &labels);
    let share = 1.0 / world.size() as f64;
    let mut step = |_| seconds(|| optimizer.step(&mut network, share, loss));
    let times = (0..warmup + steps).map(&mut step).collect::<Result<Vec<_>>>()?;

    let (mut parameters, mut norms) = (0, 0);
    network.adapt(|leaf| {
        parameters += leaf.tensor().len() * usize::from(leaf.role() == Role::Parameter);
        norms += usize::from(leaf.path().ends_with("running_mean"));
        Ok(leaf.tensor().clone())
    })?;
    Ok(json!({ "times": times[warmup..], "bytes": parameters * size_of::<f32>(), "norms": norms }))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [batch, steps, options @ ..] = &arguments[..] else {
        return Err("give the batch and the number of steps".into());
    };
    let (batch, steps) = (batch.parse()?, steps.parse()?);
    let result = distributed::run(|world| measure(world, batch, steps, options))?;
    if distributed::rank() == 0 {
        println!("{result}");
    }
    Ok(())
}
