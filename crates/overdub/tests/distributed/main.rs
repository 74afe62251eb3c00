//! Jobs of several ranks, under a real `mpirun`.

mod collectives;
mod faults;
mod mpirun;
mod training;

use std::any::type_name_of_val;
use std::cell::Cell;
use std::{env, process};

use overdub::distributed::{self, World};
use overdub::prelude::*;

const JOB: &str = "OVERDUB_TEST_JOB";
const PASSED: &str = "this rank has passed";
const FAILED: &str = "this rank's error: ";

/// Runs `body`, which must be written in the test's own function, on each rank of a new job. Those run
/// the test again, and skip its other jobs. It gives whether the job succeeded and what it printed, or
/// `None` in the ranks of another job.
fn try_on(
    ranks: usize,
    variables: &[(&str, &str)],
    body: impl FnOnce(&World) -> Result<()>,
) -> Option<(bool, String)> {
    launch(type_name_of_val(&body), ranks, variables, || distributed::run(body))
}

/// [`try_on`], for a `program` that joins the others itself. `closure` is the name of one in the test.
fn launch(
    closure: &str,
    ranks: usize,
    variables: &[(&str, &str)],
    program: impl FnOnce() -> Result<()>,
) -> Option<(bool, String)> {
    thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
    let job = JOBS.replace(JOBS.get() + 1).to_string();
    match env::var(JOB) {
        Ok(wanted) if wanted == job => {
            let outcome = program();
            match &outcome {
                Ok(()) => println!("{PASSED}"),
                Err(error) => println!("{FAILED}{error}"),
            }
            process::exit(outcome.is_err().into())
        }
        Ok(_) => return None,
        Err(_) => {}
    }
    let (_, path) = closure.split_once("::").unwrap();
    let output = mpirun::mpirun(ranks)
        .arg(env::current_exe().unwrap())
        .args([path.trim_end_matches("::{{closure}}"), "--exact", "--ignored", "--nocapture"])
        .envs(variables.iter().copied().chain([(JOB, &*job)]))
        .output()
        .expect("mpirun is installed");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Some((output.status.success(), text))
}

#[track_caller]
fn on(ranks: usize, body: impl FnOnce(&World) -> Result<()>) {
    assert_passes(ranks, try_on(ranks, &[], body));
}

#[track_caller]
fn assert_passes(ranks: usize, outcome: Option<(bool, String)>) {
    if let Some((succeeded, text)) = outcome {
        assert!(succeeded && text.matches(PASSED).count() == ranks, "{text}");
        print!("{text}");
    }
}

/// Checks that the job fails, that no rank passes, and that some rank's error has the cause.
#[track_caller]
fn assert_fails(outcome: Option<(bool, String)>, cause: &str) {
    if let Some((succeeded, text)) = outcome {
        let is_told = text.lines().any(|line| line.contains(FAILED) && line.contains(cause));
        assert!(!succeeded && is_told && !text.contains(PASSED), "{text}");
    }
}

fn bytes(value: &impl Adapt) -> Result<Vec<u8>> {
    Ok(value.tensors()?.values().map(Tensor::to_bytes).collect::<Result<Vec<_>>>()?.concat())
}

#[track_caller]
fn assert_same_bits_on_all(world: &World, value: &impl Adapt) -> Result<()> {
    let all = world.gather(&bytes(value)?)?;
    assert!(all.len() == world.size() && all.iter().all(|other| *other == all[0]));
    Ok(())
}
