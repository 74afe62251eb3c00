//! Memory, uploads and several GPUs. The simulated stream does its work only when something waits for it.

use overdub::ErrorKind;
use overdub::ops::{self, Conv};
use overdub::prelude::*;

use super::machine::{Calls, Machine};
use super::{assert_agrees, cuda, normal};
use crate::{assert_refused, vector};

const MIB: usize = 1 << 20;

fn filled(value: u8, len: usize) -> Result<Tensor> {
    Tensor::from_vec(vec![value; len], [len])?.to(&cuda())
}

/// Its first and last elements.
fn ends(x: &Tensor) -> Result<[u8; 2]> {
    Ok([x.at(0, 0)?.item()?, x.at(0, x.len() - 1)?.item()?])
}

fn small(memory: &'static str) -> Machine {
    Machine::driver(1204).nvrtc("a", 1204).set("MEMORY", memory)
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn the_cache_is_freed_before_there_is_said_to_be_no_memory() {
    small("10000000").run(|| {
        drop(filled(1, 6 * MIB)?);
        assert_eq!(Calls::of(|| filled(1, 6 * MIB))?.count("cuMemAlloc"), 0);
        let kept = filled(2, 5 * MIB)?;
        assert_refused(
            filled(3, 6 * MIB),
            ErrorKind::OutOfMemory,
            "could not allocate 6291456 bytes",
        );
        assert_eq!(ends(&kept)?, [2, 2]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_buffer_that_is_dropped_during_a_launch_outlives_it() {
    small("10000000").run(|| {
        let x = filled(7, 6 * MIB)?;
        let y = (x.slice(0, 100..200)? + 1)?;
        drop(x);
        // The first takes its place, and the second has it freed.
        let calls = Calls::of(|| filled(9, 6 * MIB).map(drop).and_then(|()| filled(9, 5 * MIB)))?;
        assert!(calls.count("cuMemFree") > 0);
        assert_eq!(y.to_vec::<u8>()?, [8; 100]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn uploads_wait_only_when_many_are_in_flight() {
    let upload =
        |count: u8| (0..count).map(|value| filled(value, 20 * MIB + 1)).collect::<Result<Vec<_>>>();
    let check = |all: Vec<Tensor>| {
        (0..)
            .zip(all)
            .try_for_each(|(value, x)| ends(&x).map(|found| assert_eq!(found, [value; 2])))
    };
    small("1000000000").run(|| {
        let (_, _, all) = (cuda(), Calls::take(), upload(3)?);
        let calls = Calls::take();
        assert_eq!(calls.count("cuStreamSynchronize") + calls.count("cuEventSynchronize"), 0);
        check(all)?;
        check(upload(15)?)?;
        assert!(Calls::take().count("cuMemHostAlloc") < 32);
        Ok(())
    });
    small("1000000000").set("FAILURES", "cuMemHostAlloc").run(|| check(upload(3)?));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn two_gpus_work_side_by_side_from_several_threads() {
    Machine::whole().set("GPUS", "90 75").run(|| {
        let gpus = [cuda(), overdub::device("cuda:1")?];
        assert_eq!(
            Calls::take().starting("cuModuleLoadData"),
            ["cuModuleLoadData sm_90", "cuModuleLoadData sm_75"]
        );
        let inputs = normal([&[2, 3, 6, 6], &[4, 3, 3, 3]], DType::F32);
        let work =
            |gpu| assert_agrees(gpu, &inputs, |x| ops::conv(&x[0], &x[1], &Conv::new())).unwrap();
        std::thread::scope(|scope| {
            gpus.iter().chain(&gpus).for_each(|gpu| _ = scope.spawn(move || work(gpu)))
        });
        let x = vector([1f32, 2.0], &gpus[0]);
        assert_refused(&x + x.to(&gpus[1]), ErrorKind::Device, "both cuda:0 and cuda:1");
        assert_eq!((x.to(&gpus[1])? * 2)?.to_vec::<f32>()?, [2.0, 4.0]);
        Ok(())
    });
}
