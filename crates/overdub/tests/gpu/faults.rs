//! Kernels that are wrong.
#![allow(unsafe_code)]

use overdub::ErrorKind;
use overdub::gpu::*;
use overdub::prelude::*;

use crate::{assert_refused, vector, zeros};

on_each_device!(
    a_bad_index_names_its_kernel_and_its_line,
    a_context_checks_what_unsafe_does_not,
    mistakes_are_errors_at_the_launch,
    too_many_children_are_an_error,
);

const LOOK_UP_LINE: u32 = line!() + 4;

#[kernel]
fn look_up(y: &mut Tensor, (x, places): &(Tensor, Tensor)) {
    y[thread()] = x[[0, places[thread()] as usize]];
}

fn looked_up(place: i64, device: &Device) -> Result<Tensor> {
    let (x, places) = (vector(0..6, device).reshape([2, 3])?, vector([1, place], device));
    Kernel::new(look_up).launch(Grid::threads(2), &zeros(2, DType::I32, device), &(x, places))
}

fn a_bad_index_names_its_kernel_and_its_line(device: &Device) -> Result<()> {
    // The fourth element is there, but not in that row.
    for place in [3, -1] {
        let cause = format!(
            "`look_up` failed: index {place} is out of range 0..3, at {}:{LOOK_UP_LINE}:",
            file!()
        );
        assert_refused(looked_up(place, device), ErrorKind::Index, &cause);
    }
    assert_refused(looked_up(1 << 32, device), ErrorKind::Index, "is out of range 0..3");
    let x = vector([1, 2], device);
    let launch = |threads| Kernel::new(divide).launch(Grid::threads(threads), &x, &x);
    assert_refused(launch(2), ErrorKind::Invalid, "divided by zero");
    assert_eq!(launch(1)?.to_vec::<i32>()?, [-6, 2]);
    Ok(())
}

#[kernel]
fn divide(y: &mut Tensor, x: &Tensor) {
    y[thread()] = 6 / (x[thread()] - 2);
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn a_fault_spoils_what_depends_on_it_and_nothing_else() -> Result<()> {
    let device = overdub::device("wgpu:0")?;
    let (bad, good) = (looked_up(7, &device)?, looked_up(2, &device)?);
    let derived = &bad + &good;
    // More launches than there are records.
    let many = (0..600).try_fold(good.clone(), |sum, _| sum + looked_up(0, &device))?;
    assert_eq!([good.to_vec::<i32>()?, many.to_vec()?], [[1, 2], [601, 2]]);
    for result in [derived, Ok(bad.clone()), bad.sum_all()] {
        assert_refused(result, ErrorKind::Index, "index 7");
    }
    Ok(())
}

/// It reads past the end of its view, but not past that of its storage.
#[kernel]
fn hasty(y: &mut Tensor, x: &Tensor) {
    // SAFETY: it isn't, on purpose.
    y[thread()] = unsafe { x[thread() + 1] };
}

fn a_context_checks_what_unsafe_does_not(device: &Device) -> Result<()> {
    let all = vector([5, 6, 7], device);
    let x = all.slice(0, ..2)?;
    let launch = || Kernel::new(hasty).launch(Grid::threads(2), &all, &x);
    assert_eq!(launch()?.to_vec::<i32>()?, [6, 7, 7]);
    assert_refused(
        checked(launch),
        ErrorKind::Index,
        "`hasty` failed: index 2 is out of range 0..2",
    );
    Ok(())
}

#[kernel]
fn mistaken(y: &mut Tensor, (x, mistake): &(Tensor, usize)) {
    let mut sum = 0.0;
    match mistake {
        0 => sum += thread(),
        1 => y[0] = x[[0, 0]],
        2 => y[x[0]] = sum,
        3 => barrier(),
        4 => x.clone()[0] = sum,
        5 => spawn(1, || y[0] = sum),
        6 => y[0] = x.shape()[thread()],
        _ => y[0] = x[0] << 1,
    }
}

fn mistakes_are_errors_at_the_launch(device: &Device) -> Result<()> {
    let x = zeros(2, DType::F32, device);
    let causes = [
        "expected f32 but found i32",
        "or one for each axis, not 2",
        "an index must be an integer, not f32",
        "needs a launch over `Grid::groups`",
        "it writes to an input",
        "a child can't use its parent's variables",
        "must be a count that the host knows",
        "f32 has no `<<`",
    ];
    for (mistake, cause) in causes.into_iter().enumerate() {
        let error = Kernel::new(mistaken)
            .launch(Grid::threads(1), &x, &(x.clone(), mistake))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("mistaken of")
                && error.contains(&format!(", at {}", file!()))
                && error.contains(cause),
            "{error}"
        );
    }
    let launch = |grid| Kernel::new(divide).launch(grid, &x, &x);
    assert_refused(launch(Grid::groups(1, 0)), ErrorKind::Invalid, "at least one thread");
    assert_refused(launch(Grid::groups(1, 1 << 20)), ErrorKind::Unsupported, "threads in a group");
    assert_refused(
        launch(Grid::groups(usize::MAX, 2)),
        ErrorKind::Unsupported,
        "a launch may have up to",
    );
    Ok(())
}

#[kernel]
fn prolific(y: &mut Tensor, (): &()) {
    for _ in 0..300 {
        spawn(1, || {
            atomic_add(y, 0, 1);
        });
    }
}

fn too_many_children_are_an_error(device: &Device) -> Result<()> {
    let launch = |threads| {
        Kernel::new(prolific).launch(Grid::threads(threads), &zeros(1, DType::I32, device), &())
    };
    assert_eq!(launch(200)?.item::<i32>()?, 60_000);
    assert_refused(launch(220), ErrorKind::Invalid, "more than 65536 children");
    Ok(())
}

#[kernel]
fn divergent(y: &mut Tensor, (): &()) {
    if thread() < 3 {
        barrier();
    }
    y[0] = 1;
}

#[test]
fn the_cpu_catches_a_barrier_that_some_threads_miss() {
    let result = Kernel::new(divergent).launch(
        Grid::groups(1, 8),
        &zeros(1, DType::I32, &Device::cpu()),
        &(),
    );
    assert_refused(result, ErrorKind::Invalid, "only 3 of a group's 8 threads");
}

#[kernel]
fn patient(y: &mut Tensor, rounds: &i32) {
    let mut state = 0;
    for i in 0..rounds {
        state = (state * 3 + i) % 1001;
    }
    y[0] = state;
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn a_long_loop_is_right_or_refused() {
    let result = Kernel::new(patient).launch(
        Grid::threads(1),
        &zeros(1, DType::I32, &crate::gpu()),
        &100_000,
    );
    match result.and_then(|y| y.item::<i32>()) {
        Ok(state) => assert_eq!(state, (0..100_000).fold(0, |state, i| (state * 3 + i) % 1001)),
        Err(error) => assert!(error.to_string().contains("this driver would cut short"), "{error}"),
    }
}
