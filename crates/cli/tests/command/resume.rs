//! Stopping `overdub train`, and going on.

use std::io::{BufRead, BufReader, Lines};
use std::net::TcpListener;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::atomic::AtomicBool;

use crate::photos::TINY;
use crate::*;

const TRAIN: &str = "train data --seed 3 --epochs 150 --patience 0 --json --out";

/// A command that has come as far as a line of its messages.
struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStderr>>,
    messages: String,
}

impl Running {
    fn start(project: &Project, command: &mut Command) -> Self {
        // If this process ignored hang-ups, as under `nohup`, its children would too.
        static HUNG_UP: AtomicBool = AtomicBool::new(false);
        signal_hook::flag::register(signal_hook::consts::SIGHUP, &HUNG_UP).unwrap();
        let mut child =
            project.prepare(command).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        Self { child, lines, messages: String::new() }
    }

    fn after_an_epoch(project: &Project, arguments: &str) -> Self {
        Self::start(project, Command::new(OVERDUB).args(arguments.split(' '))).until("epoch")
    }

    fn until(mut self, start: &str) -> Self {
        for line in self.lines.by_ref().map(Result::unwrap) {
            self.messages += &format!("{line}\n");
            if line.starts_with(start) {
                return self;
            }
        }
        panic!("no line starts with `{start}`: {}", self.messages)
    }

    /// Sends it a signal, and returns its status and all of its messages.
    fn signal(mut self, project: &Project, signal: &str) -> (Option<i32>, String) {
        assert_eq!(project.shell(&format!("kill -{signal} {}", self.child.id())).status, Some(0));
        self.messages.extend(self.lines.map(|line| line.unwrap() + "\n"));
        (self.child.wait().unwrap().code(), self.messages)
    }
}

fn stopped_by(project: &Project, signal: &str, arguments: &str) -> (Option<i32>, String) {
    Running::after_an_epoch(project, arguments).signal(project, signal)
}

#[test]
fn a_run_that_is_killed_and_interrupted_ends_with_the_bytes_of_one_that_was_not() {
    let project = Project::new();
    project.run(&format!("{TRAIN} straight")).json();

    assert_eq!(stopped_by(&project, "KILL", &format!("{TRAIN} model")).0, None);
    assert_eq!(project.run("evaluate model data --json").json()["images"], 30);
    for signal in ["INT", "TERM", "HUP"] {
        let (status, message) = stopped_by(&project, signal, "train data --out model --resume");
        assert!(status == Some(130) && message.contains("--resume"), "{status:?} {message}");
        assert_eq!(project.run("evaluate model data --json").json()["images"], 30);
    }
    assert!(project.read("model").len() > 2 * project.read("straight").len());
    let last = project.run(&format!("{TRAIN} model --resume"));
    assert!(last.json()["images"] == 30 && !last.err.contains("epoch 1/"), "{}", last.err);
    assert!(project.read("model") == project.read("straight"));
    assert!(!project.0.path().join("model.old-1").exists());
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
    assert!(project.read("model.old-1") == finished && further.err.contains("as model.old-1"));
    project.write("model", &finished[..finished.len() - 8]);
    resume("").assert_refused("model", "copy it again");
}

#[test]
fn every_earlier_model_and_run_survives_new_runs_that_are_stopped() {
    let project = Project::new();
    project.run("train data --out m.safetensors --epochs 2 --json").json();
    for (number, signal) in [(1, "INT"), (2, "KILL"), (3, "TERM")] {
        let (earlier, kept) =
            (project.read("m.safetensors"), format!("m.old-{number}.safetensors"));
        let (_, messages) = stopped_by(&project, signal, &format!("{TRAIN} m.safetensors"));
        assert!(
            messages.contains(&format!("Kept the earlier m.safetensors as {kept}\n")),
            "{messages}"
        );
        assert!(project.read(&kept) == earlier && project.read("m.safetensors") != earlier);
    }
    assert!(
        project
            .run("train data --out m.old-1.safetensors --resume")
            .err
            .contains("finished already")
    );
}

#[test]
fn a_file_that_one_run_is_writing_is_refused_to_every_other() {
    let project = Project::new();
    let endless = "train data --epochs 100000 --patience 0 --out model --report page.html";
    let first = Running::after_an_epoch(&project, endless);
    let others = [
        ("./model", project.run("train data --out ./model")),
        ("data/../model", project.run("train data --resume --out data/../model")),
        ("page.html", project.run("evaluate model data --report page.html")),
    ];
    assert_eq!(first.signal(&project, "KILL").0, None);
    others
        .iter()
        .for_each(|(file, outcome)| outcome.assert_refused(file, "another run is writing it"));
    project.run("train data --out model --epochs 1 --json").json();
}

#[test]
fn under_nohup_a_hang_up_changes_nothing() {
    let project = Project::new();
    let line = format!(r#"trap '' HUP; exec "$0" {TRAIN} model"#);
    let running = Running::start(&project, Command::new("sh").args(["-c", &line, OVERDUB]));
    let (status, messages) = running.until("epoch").signal(&project, "HUP");
    assert!(status == Some(0) && messages.contains("epoch 150/150"), "{messages}");
}

#[test]
fn the_first_signal_ends_a_download_that_has_stalled() {
    let (project, hub) = (Project::with_boxes(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = Command::new(OVERDUB);
    command.args(["train", "photos", "--out", "model"]).env_clear().env("HF_HOME", "hub");
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    let running = Running::start(&project, &mut command);
    let _never_answered = hub.accept().unwrap();
    let (status, messages) = running.signal(&project, "TERM");
    assert!(status == Some(130) && messages.contains("during a download"), "{messages}");
}

#[test]
fn the_command_that_began_a_run_resumes_it_whatever_its_size_was_rounded_to() {
    let project = Project::new();
    let rows = (0..4).map(|left| {
        project.photo(&format!("photos/{left}.png"), [0; 3], left);
        format!("{left}.png,square,{left},20,{},44\n", left + 24)
    });
    project.write(
        "photos/boxes.csv",
        format!("file,label,xmin,ymin,xmax,ymax\n{}", String::from_iter(rows)).as_bytes(),
    );
    for resolution in ["32", "336"] {
        let options = TINY.replace("64", resolution);
        let train = format!("train photos --out {resolution} --resume --json {options} --epochs");
        project.run(&format!("{train} 1")).json();
        let further = project.run(&format!("{train} 2"));
        assert!(further.status == Some(0) && further.err.contains("Resuming"), "{}", further.err);
    }
    project
        .run("train photos --out 32 --resume --resolution 128")
        .assert_refused("32", "a size of 64×32");
}

#[test]
fn a_time_limit_gives_a_finished_model_and_counts_the_epochs_that_fit() {
    let project = Project::new();
    project.run("train data --out whole --epochs 1 --json").json();
    let limited =
        project.run("train data --out model --epochs 100000 --patience 0 --time-limit 1s");
    assert!(
        limited.err.contains("The time limit is reached") && !limited.err.contains("/100000"),
        "{}",
        limited.err
    );
    let tensors = |name| {
        let reader = overdub::checkpoint::Reader::open(project.0.path().join(name)).unwrap();
        Vec::from_iter(reader.tensors().unwrap().into_keys())
    };
    assert_eq!(tensors("model"), tensors("whole"));
    assert!(project.run("train data --out model --resume").err.contains("finished already"));
    let further = project.run("train data --out model --resume --epochs 100000 --time-limit 1s");
    assert!(further.status == Some(0) && further.err.contains("\nepoch"), "{}", further.err);
}
