//! Memory, compilation and discovery.

use std::sync::{Arc, Mutex};

use overdub::ErrorKind;
use overdub::gpu::driver::{self, Interpreter};
use overdub::gpu::{Language, Target};
use overdub::op::{self, Op, Outputs, Spec};
use overdub::optim::Sgd;
use overdub::prelude::*;

use crate::language::{introduction, scaled_sum};
use crate::spy::Spy;
use crate::{assert_refused, gpu, vector};

#[test]
fn other_scalars_and_sizes_need_no_new_kernel_and_no_new_memory() -> Result<()> {
    let spy = Spy::default();
    let (device, counts) = (spy.device(), || {
        let log = spy.log();
        (log.programs.len(), log.allocations)
    });
    scaled_sum(100.0, 3, &device)?;
    let before = counts();
    assert_eq!(scaled_sum(-1.0, 4, &device)?, [1.0, -2.0, 4.0, 1.0, 7.0, 4.0, 10.0, 7.0]);
    assert_eq!(counts(), before);
    Ok(())
}

#[test]
fn a_kernel_is_specialised_for_a_generation() -> Result<()> {
    for (generation, expected) in [(75, 2), (90, 12)] {
        let mut target = Target::new(Language::Cuda);
        target.generation = generation;
        assert_eq!(introduction(&driver::device(Interpreter::posing_as(target)))?, expected);
    }
    Ok(())
}

#[test]
fn a_compiled_chain_is_one_launch() -> Result<()> {
    let spy = Spy::default();
    let x = vector([0f32, 1.0, -1.0], &spy.device());
    let compiled =
        overdub::compile(|x: &Tensor| x.gt(0)?.select(&((x * 2)? + 1)?.square()?, x.abs()? * 3));
    compiled.call(&x)?;
    spy.log().launches.clear();
    assert_eq!(
        (compiled.call(&x)?.to_vec::<f32>()?, spy.log().launches.len()),
        (vec![0.0, 9.0, 3.0], 1)
    );
    Ok(())
}

#[test]
fn a_compiled_step_has_all_its_kernels_before_it_starts_and_updates_once() -> Result<()> {
    let spy = Spy::default();
    let step = overdub::compile_mut(|(w, sgd): &mut (Tensor, Sgd), x: &Tensor| {
        let (loss, gradient) = value_and_grad(w, |w| w.matmul(x)?.square()?.sum_all())?;
        sgd.step(w, &gradient).map(|()| loss)
    });
    let device = spy.device();
    let w = vector([1f32, 2.0], &device).reshape([1, 2])?;
    let x = vector([1f32, 1.0], &device).reshape([2, 1])?;
    let mut state = (w, Sgd::new(0.25));
    assert_eq!(step.call(&mut state, &x)?.item::<f32>()?, 9.0);
    assert_eq!(state.0.to_vec::<f32>()?, [-0.5, 0.5]);
    let log = spy.log();
    assert!(log.programs.len() > 3 && log.launches_before_compiling == 0);
    let is_launched = |program| log.launches.iter().any(|&(launched, _)| launched == program);
    assert!((0..log.programs.len()).all(is_launched));
    Ok(())
}

#[test]
fn an_op_in_a_compiled_function_reads_only_real_values() -> Result<()> {
    #[derive(Clone, Debug, Default)]
    struct Peek(Arc<Mutex<Vec<f32>>>);

    impl Op for Peek {
        fn name(&self) -> &str {
            "peek"
        }

        fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
            Ok(Spec::like(inputs[0]).into())
        }

        fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
            let value = inputs[0].item()?;
            self.0.lock().unwrap().push(value);
            Ok(Some(inputs[0].clone().into()))
        }
    }

    let (peek, x) = (Peek::default(), vector([3f32], &Spy::default().device()));
    let compiled = overdub::compile(|x: &Tensor| op::apply(&peek, &[&x.square()?])?.one()? + x);
    assert_eq!(compiled.call(&x)?.item::<f32>()?, 12.0);
    assert_eq!(*peek.0.lock().unwrap(), [9.0]);
    Ok(())
}

#[test]
fn idle_memory_is_freed_before_there_is_said_to_be_none() -> Result<()> {
    let device = Spy { memory: Some(10_000), ..Spy::default() }.device();
    let upload = |len| Tensor::from_vec(vec![1u8; len], [len])?.to(&device);
    drop(upload(7000)?);
    let kept = upload(5000)?;
    assert_refused(upload(7000), ErrorKind::OutOfMemory, "the spy is full");
    assert_eq!(kept.max(0)?.item::<u8>()?, 1);
    Ok(())
}

#[test]
fn a_type_that_the_device_lacks_is_refused_by_name() {
    let device = driver::device(Interpreter::posing_as(Target::new(Language::Wgsl)));
    let x = vector([1f32], &device);
    assert_refused(x.cast(DType::F64), ErrorKind::Unsupported, "interpreter has no f64");
    assert_refused(x.argmax(0), ErrorKind::Unsupported, "interpreter has no i64");
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn too_much_memory_is_an_error_that_the_device_survives() -> Result<()> {
    let x = vector([2f32], &gpu());
    assert_refused(x.broadcast_to([1 << 42])?.exp(), ErrorKind::OutOfMemory, "could not allocate");
    assert_eq!(x.square()?.item::<f32>()?, 4.0);
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn buffers_that_are_dropped_and_reused_while_work_is_queued_keep_their_values() {
    let work = |seed: u8, len: usize| {
        let uploads =
            (0..100).map(|i| Tensor::from_vec(vec![seed + i % 2; len], [len])?.to(&gpu()));
        let sum = uploads.reduce(|sum, next| sum? + next).unwrap()?;
        sum.slice(0, 1..)?.to_vec::<u8>()
    };
    std::thread::scope(|scope| {
        for (seed, len) in [(0, 7), (1, 7), (2, 300_001), (1, 300_001)] {
            scope.spawn(move || {
                assert_eq!(work(seed, len).unwrap(), vec![100 * seed + 50; len - 1])
            });
        }
    });
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn a_name_is_always_one_device_and_software_is_never_the_best() -> Result<()> {
    let (all, best) = (overdub::devices(), overdub::best_device());
    assert!(
        all[0].name == "cpu"
            && all.iter().any(|info| info.name == "wgpu:0" && info.reason.is_none()),
        "{all:?}"
    );
    assert!(all.iter().any(|info| info.name == best.name() && !info.is_software));
    assert!(overdub::device("WGPU:0")? == gpu());
    let refusal = overdub::device("wgpu:99").unwrap_err().to_string();
    assert!(refusal.contains("use one of: cpu, ") && refusal.contains(", wgpu:0"));
    Ok(())
}
