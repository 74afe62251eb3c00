//! `overdub train` under a real `mpirun`.

#[path = "../../../overdub/tests/distributed/mpirun.rs"]
mod mpirun;

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use mpirun::mpirun;

use crate::photos::TINY;
use crate::*;

impl Project {
    fn on_ranks(&self, ranks: usize, arguments: &str) -> Outcome {
        self.execute(mpirun(ranks).arg(OVERDUB).args(arguments.split_whitespace()))
    }

    /// Two ranks, with arguments of their own.
    fn on_each(&self, [first, second]: [&str; 2]) -> Outcome {
        let mut command = mpirun(1);
        command.arg(OVERDUB).args(first.split(' '));
        self.execute(command.args([":", "-n", "1", OVERDUB]).args(second.split(' ')))
    }
}

impl Outcome {
    /// Checks for a failure that is told once.
    #[track_caller]
    fn assert_failed(&self, cause: &str) {
        let errors = Vec::from_iter(self.err.lines().filter(|line| line.starts_with("error")));
        assert!(
            self.status == Some(1) && errors.len() == 1 && errors[0].contains(cause),
            "{:?} {}",
            self.status,
            self.err
        );
    }
}

fn assert_as_accurate_as_one_process(arguments: &str) {
    let project = Project::new();
    let [one, two] = [project.run(arguments), project.on_ranks(2, arguments)];
    assert!(two.err.contains("2 ranks share batches of 128, through MPI"), "{}", two.err);
    assert_eq!(two.err.matches("epoch 1/").count(), 1, "{}", two.err);
    let [one, two] = [one, two].map(|outcome| outcome.json()["accuracy"].as_f64().unwrap());
    println!("one process: {one}, two ranks: {two}");
    assert!(one > 0.87 && (one - two).abs() <= 0.005);
}

#[test]
#[ignore = "needs mpirun and Debian's dataset-fashion-mnist, and takes some minutes"]
fn slow_two_ranks_are_as_accurate_on_fashion_mnist_as_one_process() {
    let data = std::env::var("FASHION_MNIST").unwrap_or("/usr/share/datasets/fashion-mnist".into());
    assert_as_accurate_as_one_process(&format!("train {data} --out model --json"));
}

#[test]
#[ignore = "needs mpirun"]
fn a_killed_rank_ends_the_job_and_the_run_resumes_on_other_numbers_of_ranks() {
    let project = Project::new();
    let train = "train data --out model --batch 4 --epochs 9 --patience 0 --resume --json";
    let mut command = mpirun(2);
    let tell_id = r#"echo $$ > rank$OMPI_COMM_WORLD_RANK; exec "$0" "$@""#;
    command.args(["sh", "-c", tell_id, OVERDUB]).args(train.split(' '));
    let mut job = project.prepare(&mut command).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(job.stderr.take().unwrap()).lines().map(Result::unwrap);
    // The first epoch has been saved by now, and the second's 116 steps have begun.
    assert!(lines.any(|line| line.starts_with("epoch 1/9")));
    assert_eq!(project.shell("kill -KILL $(cat rank1)").status, Some(0));
    let rest = Vec::from_iter(lines).join("\n");
    assert_eq!(job.wait().unwrap().code(), Some(128 + 9), "{rest}");
    assert!(rest.contains("rank 1") && rest.contains("signal 9"), "{rest}");
    assert!(!rest.contains("epoch 9/9"), "{rest}");

    let saved = project.read("model");
    for outcome in [project.on_ranks(3, train), {
        project.write("model", &saved);
        project.run(train)
    }] {
        let err = &outcome.err;
        assert!(err.contains("Resuming") && !err.contains("epoch 1/"), "{err}");
        assert!(err.contains("epoch 9/9") && outcome.json()["accuracy"] == 1.0, "{err}");
    }
}

#[test]
#[ignore = "needs mpirun"]
fn ranks_score_an_epoch_as_one_process_does() {
    let project = Project::new();
    let train = "train data --out model --epochs 2 --json";
    let epochs = |outcome: Outcome| {
        let lines = outcome.err.lines().filter(|line| line.starts_with("epoch"));
        let parts = lines.map(|line| Vec::from_iter(line.split("  ").map(str::to_owned)));
        Vec::from_iter(
            parts.map(|fields| (fields[1][5..].parse::<f64>().unwrap(), fields[2].clone())),
        )
    };
    let [one, three] = [project.run(train), project.on_ranks(3, train)].map(epochs);
    assert_eq!((one.len(), three.len()), (2, 2));
    for ((loss, scores), (other_loss, other_scores)) in one.iter().zip(&three) {
        assert!((loss - other_loss).abs() < 0.02 * loss + 2e-4, "{one:?} {three:?}");
        assert!(scores.starts_with("validation") && scores == other_scores, "{one:?} {three:?}");
    }
}

#[test]
#[ignore = "needs mpirun"]
fn ranks_train_a_detector() {
    let project = Project::with_boxes();
    project.on_ranks(2, &format!("train photos --out model --epochs 25 --json {TINY}")).json();
    let scores = project.on_ranks(2, "evaluate model photos --json").json();
    assert!(scores["map50"].as_f64() > Some(0.9), "{scores}");
}

#[test]
#[ignore = "needs mpirun"]
fn a_failure_or_a_disagreement_is_told_once() {
    let (project, train) = (Project::new(), "train data --out model");
    project.on_ranks(2, "train nowhere --out model").assert_failed("nowhere");
    project.on_each([train, "train gone --out model"]).assert_failed("rank 1 failed: gone");
    project.on_each([train, "train data --out model --seed 1"]).assert_failed("`seed: 1`");
    project.shell("cp -r data other");
    project.write("other/train-labels-idx1-ubyte", &idx(&[513], (0..513).map(|i| (i % 2) as u8)));
    project.on_each([train, "train other --out model"]).assert_failed("disagree about the data");
    assert!(!project.0.path().join("model").exists());
}
