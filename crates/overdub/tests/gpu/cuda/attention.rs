//! Attention in cuDNN, and what is left to our own kernel.

use overdub::gpu;
use overdub::op::{Attention, apply};
use overdub::ops::{self, Attend};
use overdub::prelude::*;

use super::machine::{Calls, Machine};
use super::{assert_agrees, assert_close, cuda, dropped, normal};

const GRAPH: &str = "cudnnBackendExecute ";

/// Returns `[batch, positions, heads, features]`, large enough that the weights are far from equal.
fn projection(positions: usize, heads: usize, dtype: DType) -> Result<[Tensor; 1]> {
    let [x] = normal([&[2, positions, heads, 8]], dtype);
    Ok([(x * 4)?])
}

/// Returns four heads of queries, and the remaining heads as keys and values.
fn heads_of(projection: &Tensor) -> Result<Vec<Tensor>> {
    let shared = (projection.size(2)? - 4) / 2;
    projection.transpose(1, 2)?.split(1, [4, shared, shared])
}

fn attend(projection: &Tensor, options: Attend) -> Result<Tensor> {
    let x = heads_of(projection)?;
    ops::attention(&x[0], &x[1], &x[2], None, &options)
}

/// Checks a function and its gradient twice, and returns the passes that cuDNN ran the second time,
/// when there are no trials.
fn passes(inputs: &[Tensor], function: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<String> {
    assert_agrees(&cuda(), inputs, &function)?;
    Ok(Calls::of(|| assert_agrees(&cuda(), inputs, &function))?.details(GRAPH).join(" "))
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn both_passes_run_on_views_of_one_projection() {
    Machine::whole().run(|| {
        for (heads, options, dtype) in
            [(12, Attend::new().causal(), DType::BF16), (8, Attend::new().scale(0.5), DType::F16)]
        {
            let x = projection(17, heads, dtype)?;
            assert_eq!(passes(&x, |x| attend(&x[0], options))?, "attention gradient attention");
            let [x] = x.to(&cuda())?;
            let merged = || attend(&x, options)?.transpose(1, 2)?.reshape([2, 17, 32]);
            assert_eq!(Calls::of(merged)?.count("cuLaunchKernel"), 0);
        }
        // These rows start off a vector's boundary, so they are copied.
        let [wide] = normal([&[2, 17, 12, 9]], DType::BF16);
        let shifted = |x: &[Tensor]| attend(&x[0].slice(3, 1..9)?, Attend::new().causal_at_end());
        assert_eq!(passes(&[wide], shifted)?, "attention gradient attention");
        assert_eq!(dropped(), [""; 0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn our_gradient_takes_over_from_cudnns_log_sum_exp() {
    // This version's gradient needs a multiple of 128 keys.
    Machine::without_cudnn().cudnn("a", 910, 12).run(|| {
        let (x, options) = (projection(17, 12, DType::F16)?, Attend::new().causal());
        assert_eq!(passes(&x, |x| attend(&x[0], options))?, "attention attention");
        Ok(())
    });
    // No version has a gradient at the log-sum-exp.
    Machine::whole().run(|| {
        let op = Attention::new(Attend::new().causal(), false, false);
        let log_sum_exp =
            |x: &[Tensor]| apply(&op, &Vec::from_iter(&heads_of(&x[0])?))?[1].cast(DType::F16);
        assert_eq!(passes(&projection(17, 12, DType::F16)?, log_sum_exp)?, "attention attention");
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn what_cudnn_would_do_differently_is_never_offered_to_it() {
    Machine::whole().run(|| {
        let [x] = projection(17, 12, DType::F16)?.to(&cuda())?;
        let heads = heads_of(&x)?;
        let lengths = Tensor::from_vec(vec![3i64, 17], [2])?.to(&cuda())?;
        let calls = Calls::of(|| {
            for options in [
                Attend::new().causal_after(1),
                Attend::new().scale(-1.0),
                Attend::new().dropout(0.5),
            ] {
                attend(&x, options)?;
            }
            ops::attention_with_lengths(
                &heads[0],
                &heads[1],
                &heads[2],
                &lengths,
                None,
                &Attend::new(),
            )?;
            // This is one step of decoding.
            ops::attention(&heads[0].slice(2, 0..1)?, &heads[1], &heads[2], None, &Attend::new())?;
            gpu::deterministic(|| attend(&x, Attend::new()))
        })?;
        assert_eq!([calls.count("plan"), calls.count(GRAPH)], [0, 0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn our_kernel_runs_where_cudnn_has_no_attention() {
    for (machine, reason) in [
        (Machine::without_cudnn().cudnn("a", 901, 12), None),
        (Machine::whole().set("GPUS", "75"), None),
        (Machine::whole().set("ENGINES", "none"), Some("cuDNN has no engine for it")),
    ] {
        machine.run(|| {
            let ([x], options) = (projection(17, 12, DType::F16)?, Attend::new().causal());
            assert_close(&attend(&x.to(&cuda())?, options)?, &attend(&x, options)?)?;
            assert_eq!(Calls::take().count(GRAPH), 0);
            let expected =
                reason.map(|reason| format!("cuDNN's causal attention of f16: {reason}"));
            assert_eq!(dropped(), Vec::from_iter(expected));
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn lengths_that_keep_changing_stop_being_compiled() {
    Machine::jit().run(|| {
        let [x] = projection(50, 12, DType::F16)?.to(&cuda())?;
        let calls_at = |len: usize| {
            Calls::of(|| attend(&x.slice(1, 0..len)?, Attend::new().causal()))
                .map(|calls| [calls.count("plan"), calls.count(GRAPH)])
        };
        // The trial takes the first of the 32 plans.
        assert_eq!(calls_at(16)?, [2, 2]);
        (17..47).try_for_each(|len| calls_at(len).map(|calls| assert_eq!(calls, [1, 1])))?;
        assert_eq!([calls_at(47)?, calls_at(16)?], [[0, 0], [0, 1]]);
        Ok(())
    });
}
