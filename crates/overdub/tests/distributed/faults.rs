//! Ranks that fail, get stuck or disagree.

use std::thread;
use std::time::Duration;

use overdub::data::Loader;
use overdub::distributed::{DataParallel, World};
use overdub::nn::{BatchNorm, Linear};
use overdub::optim::Sgd;
use overdub::prelude::*;
use overdub::{Error, ErrorKind};

use crate::{assert_fails, try_on};

/// Three overlapped steps, in the last of which rank 1 calls `fault`.
fn train(world: &World, fault: impl Fn() -> Result<()>) -> Result<()> {
    let mut model = (Linear::new(2, 3)?, BatchNorm::new(3)?);
    let mut optimizer = DataParallel::new(world, &mut model, Sgd::new(0.1))?.overlap(true);
    for step in 0..3 {
        optimizer.step(&mut model, 0.5, |(linear, norm)| {
            let y = training(|| norm.forward(&linear.forward(&Tensor::eye(2, DType::F32)?)?))?;
            (step == 2 && world.rank() == 1).then(&fault).transpose()?;
            y.mean(..)
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs mpirun"]
fn a_rank_that_fails_or_is_stuck_ends_the_job_with_the_cause() {
    let full = || Err(Error::new(ErrorKind::Io, "the disk is full"));
    assert_fails(try_on(2, &[], |world| train(world, full)), "rank 1 failed: the disk is full");
    assert_fails(
        try_on(2, &[], |world| train(world, || panic!("no such file"))),
        "rank 1 failed: it panicked: no such file",
    );
    let sleep = || loop {
        thread::sleep(Duration::from_secs(1))
    };
    assert_fails(
        try_on(2, &[("OVERDUB_MPI_TIMEOUT", "3")], |world| train(world, sleep)),
        "hasn't answered for 3 s",
    );
    assert_fails(try_on(2, &[("OVERDUB_MPI_TIMEOUT", "soon")], |_| Ok(())), "number of seconds");
}

#[test]
#[ignore = "needs mpirun"]
fn ranks_that_disagree_are_refused() {
    let start = |world: &World, outputs: usize, epsilon: f64, momentum: f64| {
        let mut model = (Linear::new(2, outputs)?, BatchNorm::new(2)?.epsilon(epsilon));
        DataParallel::new(world, &mut model, Sgd::new(0.1).momentum(momentum)).map(drop)
    };
    assert_fails(
        try_on(3, &[], |world| start(world, 4 + world.rank() / 2, 0.1, 0.9)),
        "about the model: rank 0 has `0.bias f32[4] on cpu`, but rank 2 has `0.bias f32[5] on cpu`",
    );
    assert_fails(try_on(2, &[], |world| start(world, 4, world.rank() as f64, 0.9)), "epsilon: 1.0");
    assert_fails(
        try_on(2, &[], |world| start(world, 4, 0.1, world.rank() as f64 / 2.0)),
        "about the optimiser",
    );
    assert_fails(
        try_on(2, &[], |world| {
            Loader::new(Tensor::eye(8 + world.rank(), DType::F32)?, 4)?.shard(world).map(drop)
        }),
        "about the data: rank 0 has `8 examples`, but rank 1 has `9 examples`",
    );
    assert_fails(
        try_on(2, &[], |world| {
            (world.rank() == 1).then(|| world.gather(b"")).transpose().map(drop)
        }),
        "out of step: rank 0 has come to the end, but rank 1 to a gather",
    );
    assert_fails(try_on(3, &[], |world| train(world, || Ok(()))), "add up to 1.5, not 1");
}

#[test]
#[ignore = "needs mpirun"]
fn a_second_derivative_through_shared_batch_norm_is_refused() {
    let penalised = try_on(2, &[], |world| {
        let (mut model, x) =
            ((Linear::new(2, 2)?, BatchNorm::new(2)?), Tensor::eye(2, DType::F32)?);
        let mut optimizer = DataParallel::new(world, &mut model, Sgd::new(0.1))?;
        let penalty = |(linear, norm): &(Linear, BatchNorm)| {
            grad(&x, |x| norm.forward(&linear.forward(x)?)?.sin()?.sum_all())?.square()?.sum_all()
        };
        training(|| optimizer.step(&mut model, 0.5, penalty)).map(drop)
    });
    assert_fails(penalised, "no second derivative");
}
