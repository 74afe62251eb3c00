//! The `devices` command.

use std::process::ExitCode;

use overdub::backend::DroppedPath;
use overdub::conformance::{self, Timing, Verdict};
use overdub::{Device, DeviceInfo, LibraryInfo, Result};
use serde_json::{Value, json};

use crate::{Job, note};

impl Job {
    /// Lists the devices, or just the one named `only`. With `checks` it also tests that one, or
    /// else each GPU, and fails if a test does.
    pub(crate) fn devices(&self, only: Option<&str>, checks: bool) -> Result<ExitCode> {
        let is_wanted =
            |device: &DeviceInfo| only.is_none_or(|name| device.name.eq_ignore_ascii_case(name));
        let (mut entries, mut lines, mut status) = (Vec::new(), Vec::new(), ExitCode::SUCCESS);
        for DeviceInfo { name, description, is_software, reason, libraries, searched, .. } in
            overdub::devices().into_iter().filter(is_wanted)
        {
            let mut entry = json!({
                "name": name, "usable": reason.is_none(), "reason": reason, "description": description, "software": is_software
            });
            lines.push(match (&reason, is_software) {
                (Some(reason), _) => format!("{name} can't be used: {reason}"),
                (None, true) => format!("{description}: software, so it is used only by name"),
                (None, false) => description,
            });
            if !libraries.is_empty() {
                let searched =
                    Vec::from_iter(searched.iter().map(|folder| folder.to_string_lossy()));
                entry["libraries"] =
                    libraries.iter().map(|info| library(info, &mut lines)).collect();
                if libraries.iter().any(|library| library.path.is_none()) {
                    let folders =
                        if searched.is_empty() { "no folder".into() } else { searched.join(", ") };
                    lines.push(format!("  Searched {folders}; OVERDUB_CUDA_PATH names others"));
                }
                entry["searched"] = searched.into();
            }
            if checks && reason.is_none() && (name != "cpu" || only.is_some()) {
                entry["check"] = check(&overdub::device(&name)?, &mut lines);
                if entry["check"]["failed"] != json!([]) {
                    status = ExitCode::FAILURE;
                }
            }
            if reason.is_none() {
                let dropped = overdub::device(&name)?.dropped_paths();
                entry["dropped"] =
                    dropped.iter().map(|path| dropped_path(path, &mut lines)).collect();
            }
            entries.push(entry);
        }
        self.print_lines(&entries, lines.join("\n")).map(|()| status)
    }
}

fn library(library: &LibraryInfo, lines: &mut Vec<String>) -> Value {
    let LibraryInfo { name, path, version, problem, install, .. } = library;
    let path = path.as_ref().map(|path| path.to_string_lossy());
    let parts = [
        version.as_ref().zip(path.as_ref()).map(|(version, path)| format!("{version}, {path}")),
        problem.clone(),
        install.as_ref().map(|command| format!("install it with `{command}`")),
    ];
    lines.push(format!("  {name}: {}", Vec::from_iter(parts.into_iter().flatten()).join("; ")));
    json!({ "name": name, "path": path, "version": version, "problem": problem, "install": install })
}

fn dropped_path(DroppedPath { name, reason, .. }: &DroppedPath, lines: &mut Vec<String>) -> Value {
    lines.push(format!("  Dropped, after failing its trial: {name}; {reason}"));
    json!({ "name": name, "reason": reason })
}

fn check(device: &Device, lines: &mut Vec<String>) -> Value {
    note(format_args!("Checking {device} against the CPU, which takes a minute or two"));
    let (mut passed, mut lacking, mut failed) = (0, Vec::new(), Vec::new());
    for outcome in conformance::run_in_parallel(device) {
        match outcome.verdict {
            Verdict::Passed => passed += 1,
            Verdict::Lacking => lacking.push(outcome.dtype.to_string()),
            _ => failed.push(outcome.to_string()),
        }
    }
    lacking.sort();
    lacking.dedup();
    let timings = conformance::timings(device)
        .inspect_err(|error| failed.push(error.to_string()))
        .unwrap_or_default();
    lines.push(format!("  {passed} cases passed, and {} failed", failed.len()));
    lines.extend(lacking.iter().map(|dtype| format!("  It has no {dtype}")));
    lines.extend(failed.iter().map(|failure| format!("  {failure}")));
    lines.extend(timings.iter().map(|Timing { name, time, cpu, .. }| {
        format!("  {name}: {time:.2?}, and {cpu:.2?} on the CPU")
    }));
    let timings = timings.iter().map(|Timing { name, time, cpu, .. }| {
        json!({ "name": name, "ms": 1e3 * time.as_secs_f64(), "cpu_ms": 1e3 * cpu.as_secs_f64() })
    });
    json!({ "passed": passed, "lacking": lacking, "failed": failed, "timings": Vec::from_iter(timings) })
}
