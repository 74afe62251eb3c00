//! Stopping `overdub train`, and going on.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::*;

const TRAIN: &str = "train data --seed 3 --epochs 150 --patience 0 --json --out";

/// Starts training, sends it a signal after its first epoch, and returns its status and messages.
fn stopped_by(project: &Project, signal: &str, arguments: &str) -> (Option<i32>, String) {
    let mut command = Command::new(OVERDUB);
    let mut child =
        project.prepare(command.args(arguments.split(' '))).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("epoch")));
    assert_eq!(project.shell(&format!("kill -{signal} {}", child.id())).status, Some(0));
    let rest = lines.collect();
    (child.wait().unwrap().code(), rest)
}

#[test]
fn a_run_that_is_killed_and_interrupted_ends_with_the_bytes_of_one_that_was_not() {
    let project = Project::new();
    project.run(&format!("{TRAIN} straight")).json();

    assert_eq!(stopped_by(&project, "KILL", &format!("{TRAIN} model")).0, None);
    assert_eq!(project.run("evaluate model data --json").json()["images"], 30);
    for signal in ["INT", "TERM"] {
        let (status, message) = stopped_by(&project, signal, "train data --out model --resume");
        assert!(status == Some(130) && message.contains("--resume"), "{status:?} {message}");
        assert_eq!(project.run("evaluate model data --json").json()["images"], 30);
    }
    assert!(project.read("model").len() > 2 * project.read("straight").len());
    let last = project.run(&format!("{TRAIN} model --resume"));
    assert!(last.json()["images"] == 30 && !last.err.contains("epoch 1/"), "{}", last.err);
    assert!(project.read("model") == project.read("straight"));
}

#[test]
fn resuming_starts_anew_goes_further_or_refuses_another_run() {
    let project = Project::new();
    let resume =
        |more: &str| project.run(&format!("train data --out model --resume --json {more}"));
    assert!(resume("--epochs 2").err.contains("starts anew"));
    let finished = project.read("model");
    let again = resume("");
    assert!(again.json()["images"] == 30 && !again.err.contains("\nepoch"), "{}", again.err);

    resume("--seed 1").assert_refused("model", "the seed 0");
    resume("--batch 9").assert_refused("model", "batches of 128");
    resume("--epochs 1").assert_refused("model", "reached epoch 2");
    let original = project.read("data/train-labels-idx1-ubyte");
    project
        .write("data/train-labels-idx1-ubyte", &[&original[..original.len() - 1], &[0]].concat());
    resume("").assert_refused("model", "other data");
    project.write("data/train-labels-idx1-ubyte", &original);
    assert!(project.read("model") == finished);

    let further = resume("--epochs 3");
    assert!(
        further.err.contains("epoch 3/3") && !further.err.contains("epoch 2/"),
        "{}",
        further.err
    );
    project.write("model", &finished[..finished.len() - 8]);
    resume("").assert_refused("model", "copy it again");
}
