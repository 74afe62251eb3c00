//! Compiled functions, replayed as CUDA graphs.

use overdub::graph::CompiledMut;
use overdub::ops::{self, Conv};
use overdub::prelude::*;
use overdub::random::Generator;
use overdub::{ErrorKind, compile, compile_mut, gpu, nn, optim};

use super::machine::{Calls, Machine};
use super::{cuda, normal};
use crate::{assert_refused, vector};

/// The losses of a few compiled steps, with dropout and running statistics, and then a score in evaluation.
fn train(device: &Device) -> Result<Vec<f32>> {
    let [images] = normal([&[6, 4, 2, 5, 5]], DType::F32);
    Generator::new(1).scope(|| {
        let net = nn::Sequential::new()
            .then(nn::Conv2d::new(2, 3, 3, Conv::new())?)
            .then(nn::BatchNorm::new(3)?);
        let net = net
            .then(nn::Relu)
            .then(nn::Dropout(0.25))
            .then(nn::Flatten)
            .then(nn::Linear::new(27, 3)?);
        let (mut net, images, labels) =
            (net, images, vector([0i64, 2, 1, 0], device)).to(device)?;
        let step = compile(|(net, x): &(nn::Sequential, Tensor)| {
            value_and_grad(net, |net| ops::cross_entropy(&net.forward(x)?, &labels))
        });
        let (mut descent, mut losses) = (optim::Sgd::new(0.1), Vec::new());
        for batch in 0..6 {
            let argument = (net, images.at(0, batch)?);
            let (loss, gradients) = training(|| step.call(&argument))?;
            net = argument.0;
            descent.step(&mut net, &gradients)?;
            losses.push(loss);
        }
        losses.push(net.forward(&images.at(0, 0)?)?.square()?.sum_all()?);
        losses.iter().map(Tensor::item).collect()
    })
}

/// The calls that replay a function, which leaves out the one in the trial of CUDA graphs.
fn replays(calls: &Calls) -> usize {
    calls.count("cuGraphLaunch").saturating_sub(1)
}

fn assert_trains_as_the_cpu_does() -> Result<Calls> {
    let (expected, found) = (train(&Device::cpu())?, train(&cuda())?);
    assert!(
        found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-3),
        "{found:?} aren't {expected:?}"
    );
    Ok(Calls::take())
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_training_step_is_replayed() {
    // The first step gives the parameters new strides, the second warms up, and the third is recorded.
    Machine::whole()
        .run(|| assert_trains_as_the_cpu_does().map(|calls| assert_eq!(replays(&calls), 3)));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_capture_that_fails_is_not_tried_again() {
    // The second runs out of memory, which says nothing against graphs.
    for (failure, dropped) in [("cuStreamEndCapture", 1), ("cuGraphInstantiateWithFlags", 0)] {
        Machine::whole().set("FAILURES", failure).run(|| {
            let calls = assert_trains_as_the_cpu_does()?;
            assert_eq!([calls.count("cuStreamBeginCapture"), calls.count("cuGraphLaunch")], [1, 0]);
            assert_eq!(cuda().dropped_paths().len(), dropped, "{:?}", cuda().dropped_paths());
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_replay_is_one_launch_and_copies_only_what_has_changed() {
    Machine::whole().run(|| {
        let function =
            compile(|(x, w): &(Tensor, Tensor)| Ok((x.matmul(w)?.relu()?.sum(1)?, x.clone())));
        let w = vector([1f32, 0.0, 0.0, 2.0], &cuda()).reshape([2, 2])?;
        let call = |first: f32| {
            function.call(&(vector([first, 1.0], &cuda()).reshape([1, 2])?, w.clone()))
        };
        let mut results = [1.0, 2.0, 3.0].into_iter().map(call).collect::<Result<Vec<_>>>()?;
        let calls = Calls::of(|| call(4.0).map(|y| results.push(y)))?;
        assert_eq!(
            ["cuGraphLaunch", "cuMemcpyDtoD", "cuLaunchKernel", "gemm"]
                .map(|name| calls.count(name)),
            [1, 2, 0, 0]
        );
        drop(function);
        for (first, (sum, x)) in [1.0, 2.0, 3.0, 4.0].into_iter().zip(results) {
            assert_eq!((sum.item::<f32>()?, x.to_vec::<f32>()?), (first + 2.0, vec![first, 1.0]));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn other_strides_or_scopes_are_never_given_an_old_recording() {
    Machine::whole().run(|| {
        let nearly_one = 1.0 + 2f32.powi(-12);
        let x = vector([nearly_one, 2.0, 0.0, 0.0], &cuda()).reshape([2, 2])?;
        let identity = Tensor::eye(2, DType::F32)?.to(&cuda())?;
        let function = compile(|x: &Tensor| x.matmul(&identity));
        let thrice = |x: &Tensor, expected: [f32; 4]| {
            (0..3).try_for_each(|_| {
                function.call(x)?.to_vec::<f32>().map(|y| assert_eq!(y, expected))
            })
        };
        thrice(&x, [nearly_one, 2.0, 0.0, 0.0])?;
        thrice(&x.transpose(0, 1)?, [nearly_one, 0.0, 2.0, 0.0])?;
        gpu::tf32(|| thrice(&x.transpose(0, 1)?, [1.0, 0.0, 2.0, 0.0]))?;
        assert_eq!(replays(&Calls::take()), 3);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_bad_index_in_a_replay_is_an_error_of_that_call_alone() {
    Machine::whole().run(|| {
        let table = vector([10f32, 20.0], &cuda());
        let function = compile(|places: &Tensor| table.gather(0, places)? + 1);
        let all = [0i64, 5, 1, 7, 0].map(|place| function.call(&vector([place], &cuda())));
        let [first, recorded, third, replayed, last] = all;
        assert_refused(recorded, ErrorKind::Index, "index 5 ");
        assert_refused(replayed, ErrorKind::Index, "index 7 ");
        assert_eq!([first?.item::<f32>()?, third?.item()?, last?.item()?], [11.0, 21.0, 11.0]);
        assert_eq!(replays(&Calls::take()), 3);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_function_that_visits_the_host_runs_op_by_op() {
    Machine::whole().run(|| {
        let function =
            compile(|x: &Tensor| ((x * 2)?.to(&Device::cpu())? + 1)?.to(x.device())? * 3);
        for value in [1f32, 2.0, 3.0, 4.0] {
            assert_eq!(function.call(&vector([value], &cuda()))?.item::<f32>()?, 6.0 * value + 3.0);
        }
        assert_eq!(replays(&Calls::take()), 0);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn threads_record_and_replay_while_others_upload_and_read() {
    Machine::whole().run(|| {
        let shared = compile(|x: &Tensor| (x.sum(0) + x)?.max(0));
        let work = |seed: f32| {
            (0..40).try_for_each(|round| {
                let (x, compiled) =
                    (vector([seed, round as f32], &cuda()), compile(|x: &Tensor| x.sum(0)? * seed));
                (0..3).try_for_each(|_| {
                    compiled
                        .call(&x)?
                        .item::<f32>()
                        .map(|y| assert_eq!(y, (seed + round as f32) * seed))
                })?;
                shared
                    .call(&x)?
                    .item::<f32>()
                    .map(|y| assert_eq!(y, seed + round as f32 + seed.max(round as f32)))
            })
        };
        std::thread::scope(|scope| {
            [1.0, 2.0, 3.0]
                .map(|seed| scope.spawn(move || work(seed).unwrap()))
                .map(|thread| thread.join().unwrap())
        });
        assert!(replays(&Calls::take()) > 40);
        Ok(())
    });
}

type Learner = (nn::Linear, optim::Adam);

/// Takes a compiled step of Adam on each label, and returns the weights that `keep` made clones of.
fn cloned_weights(device: &Device, labels: &[i64], keep: fn(usize) -> bool) -> Result<Vec<f32>> {
    let layer = Generator::new(0).scope(|| nn::Linear::new(2, 3))?;
    let (mut learner, x) =
        ((layer.to(device)?, optim::Adam::new(0.1)), vector([1f32, -2.0], device));
    let step = compile_mut(|(layer, adam): &mut Learner, label: &Tensor| {
        let loss =
            |layer: &nn::Linear| ops::cross_entropy(&layer.forward(&x.unsqueeze(0)?)?, label);
        let (loss, gradients) = value_and_grad(layer, loss)?;
        adam.step(layer, &gradients).map(|()| loss)
    });
    let mut clones = Vec::new();
    for (number, &label) in labels.iter().enumerate() {
        step.call(&mut learner, &vector([label], device))?;
        clones.extend(keep(number).then(|| learner.0.weight.clone()));
    }
    clones.push(learner.0.weight);
    ops::concat(clones, 0)?.to_vec()
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn replays_that_update_in_place_never_change_a_clone() {
    Machine::whole().run(|| {
        let labels = Vec::from_iter((0..24).map(|number| number % 3));
        let schedules: [fn(usize) -> bool; 4] = [|_| false, |_| true, |n| n == 9, |n| n % 5 == 4];
        for keep in schedules {
            let (expected, found) = (
                cloned_weights(&Device::cpu(), &labels, keep)?,
                cloned_weights(&cuda(), &labels, keep)?,
            );
            assert!(
                found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4),
                "{found:?} aren't {expected:?}"
            );
            assert!(replays(&Calls::take()) >= 4);
        }
        Ok(())
    });
}

type Descent = (Tensor, optim::Sgd);

/// Returns two weights at zero, and a compiled step that subtracts a gradient from them.
fn descent() -> (Descent, CompiledMut<'static, Descent, Tensor, ()>) {
    let step =
        compile_mut(|(weights, sgd): &mut Descent, gradient: &Tensor| sgd.step(weights, gradient));
    ((vector([0f32, 0.0], &cuda()), optim::Sgd::new(1.0)), step)
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_replay_skips_an_update_that_is_not_finite_and_the_next_read_says_so() {
    Machine::whole().run(|| {
        let (mut state, step) = descent();
        for first in [1.0, 1.0, 1.0, 1.0, 1.0, f32::NAN, 1.0] {
            step.call(&mut state, &vector([first, 2.0], &cuda()))?;
        }
        assert!(replays(&Calls::take()) >= 3);
        assert!(state.0.to_vec::<f32>().unwrap_err().to_string().contains("isn't finite"));
        assert_eq!(state.0.to_vec::<f32>()?, [-6.0, -12.0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_step_that_reports_an_earlier_failure_is_left_undone() {
    Machine::whole().run(|| {
        let (mut state, step) = descent();
        step.call(&mut state, &vector([f32::NAN, 1.0], &cuda()))?;
        let gradient = vector([1f32, 2.0], &cuda());
        let errors =
            Vec::from_iter((0..300).filter_map(|_| step.call(&mut state, &gradient).err()));
        assert!(
            matches!(&errors[..], [only] if only.to_string().contains("an earlier step")),
            "{errors:?}"
        );
        assert_eq!(state.0.to_vec::<f32>()?, [-299.0, -598.0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_step_that_runs_out_of_memory_while_it_is_recorded_or_replayed_is_left_undone() {
    Machine::driver(1204).nvrtc("a", 1204).set("MEMORY", "65536").run(|| {
        let (gradient, mut failures) = (vector([1f32, 2.0], &cuda()), 0);
        // Forty small blocks make room for a recording's records of checks, and for nothing else.
        for (tight_call, spare) in
            (2..6).flat_map(|call| [0, 1, 2, 40, 41, 42, 43, 44].map(|spare| (call, spare)))
        {
            let ((mut state, step), mut done) = (descent(), 0.0);
            for call in 0..7 {
                let fill = || (call == tight_call).then(|| gradient.exp().ok())?;
                let mut hoard = Vec::from_iter(std::iter::from_fn(fill));
                hoard.truncate(hoard.len().saturating_sub(spare));
                match step.call(&mut state, &gradient) {
                    Ok(()) => done += 1.0,
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => failures += 1,
                    Err(error) => return Err(error),
                }
            }
            assert_eq!(state.0.to_vec::<f32>()?, [-done, -2.0 * done], "{tight_call}, {spare}");
        }
        assert!(failures > 0);
        Ok(())
    });
}
