//! The CUDA back end without a GPU: on NVIDIA's own libraries where they work, and otherwise on simulated ones.

mod attention;
mod discovery;
mod epilogues;
mod graphs;
mod kernels;
mod libraries;
mod machine;
mod machine_code;
mod memory;
mod nccl;
mod steps;

use std::cell::Cell;
use std::path::PathBuf;
use std::process::Command;
use std::{env, process};

use overdub::prelude::*;
use overdub::{DeviceInfo, LibraryInfo};

const STEP: &str = "OVERDUB_TEST_STEP";
const DONE: &str = "the step has passed";

/// One of the folders that `tools/get-cuda` fills.
fn downloaded(name: &str) -> PathBuf {
    let usual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/nvidia");
    let folder =
        PathBuf::from(env::var_os("OVERDUB_TEST_NVIDIA").unwrap_or(usual.into())).join(name);
    folder.canonicalize().unwrap_or_else(|_| panic!("run tools/get-cuda for {}", folder.display()))
}

/// Runs `body`, which must be written in the test's own function, in a new process. Libraries are found once
/// in each, and a fault in one may end it. The child runs the test again, and skips the other steps.
fn try_in_child(
    prepare: impl FnOnce(&mut Command),
    body: impl FnOnce() -> Result<()>,
) -> Result<(), String> {
    thread_local!(static STEPS: Cell<usize> = const { Cell::new(0) });
    let step = STEPS.replace(STEPS.get() + 1).to_string();
    match env::var(STEP) {
        Ok(wanted) if wanted == step => {
            body().unwrap();
            println!("{DONE}");
            process::exit(0)
        }
        Ok(_) => return Ok(()),
        Err(_) => {}
    }
    let (_, path) = std::any::type_name_of_val(&body).split_once("::").unwrap();
    // Older sanitizers fail at random when a kernel spreads addresses widely.
    let is_allowed = Command::new("setarch")
        .args(["-R", "true"])
        .output()
        .is_ok_and(|output| output.status.success());
    let mut command = Command::new(if is_allowed { "setarch" } else { "env" });
    command.args(is_allowed.then_some("-R")).arg(env::current_exe().unwrap());
    command.args([
        path.trim_end_matches("::{{closure}}"),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    command.env(STEP, &step).env("VK_ICD_FILENAMES", "none").env("CUDA_VISIBLE_DEVICES", "");
    prepare(&mut command);
    let output = command.output().unwrap();
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    print!("{out}");
    (output.status.success() && out.contains(DONE))
        .then_some(())
        .ok_or(format!("step {step}: {}\n{err}", output.status))
}

/// The same with some of NVIDIA's own libraries.
fn with_real(folders: &[&str], body: impl FnOnce() -> Result<()>) {
    let path = env::join_paths(folders.iter().map(|name| downloaded(name))).unwrap();
    let outcome = try_in_child(|command| _ = command.env("OVERDUB_CUDA_PATH", path), body);
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn first_gpu() -> DeviceInfo {
    overdub::devices().into_iter().find(|info| info.name == "cuda:0").unwrap()
}

fn library(name: &str) -> LibraryInfo {
    first_gpu().libraries.into_iter().find(|library| library.name == name).unwrap()
}

fn cuda() -> Device {
    overdub::device("cuda:0").unwrap()
}

/// Checks that a function and its gradients are the same on a device as on the CPU.
#[track_caller]
fn assert_agrees(
    device: &Device,
    inputs: &[Tensor],
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let results = |inputs: Vec<Tensor>| {
        let gradients = grad(&inputs, |x| function(x)?.cast(DType::F32)?.sin()?.sum_all())?;
        [vec![function(&inputs)?], gradients].concat().to(&Device::cpu())
    };
    for (found, expected) in
        results(inputs.to_vec().to(device)?)?.iter().zip(results(inputs.to_vec())?)
    {
        assert_close(found, &expected)?;
    }
    Ok(())
}

/// Checks that a result is as on the CPU, but for rounding.
#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor) -> Result<()> {
    let found = found.to(&Device::cpu())?;
    let largest = |x: &Tensor| x.cast(DType::F32)?.abs()?.max(..)?.item::<f32>();
    let tolerance = if found.dtype().is_half() { 0.05 } else { 1e-3 };
    assert!(
        largest(&(&found - expected)?)? <= tolerance * largest(expected)?,
        "{found} isn't {expected}"
    );
    Ok(())
}

/// Returns each path that the GPU has dropped, with the reason.
fn dropped() -> Vec<String> {
    cuda().dropped_paths().iter().map(|path| format!("{}: {}", path.name, path.reason)).collect()
}

fn normal<const N: usize>(shapes: [&[usize]; N], dtype: DType) -> [Tensor; N] {
    let one = |shape| (overdub::random::normal(shape, DType::F32)? * 0.25)?.cast(dtype);
    overdub::random::Generator::new(0).scope(|| shapes.map(|shape| one(shape).unwrap()))
}
