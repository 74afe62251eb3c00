//! Choosing among GPUs by a trial that each takes once.

use std::panic::resume_unwind;
use std::path::Path;
use std::{fs, thread};

use overdub_files::write_to_cache;

use super::Candidate;
use crate::{Device, ErrorKind, Result, conformance};

const FILE: &str = "devices.txt";
const HEADING: &str = "overdub devices 1";

/// Returns the device's speed-up over the CPU, as a geometric mean, or 0 if a result was wrong.
pub(super) fn speedup(device: &Device) -> Result<f64> {
    // The outcome is cached, so it must not depend on the caller's scopes. A new thread has none of
    // them.
    let timings = thread::scope(|scope| {
        let trial = thread::Builder::new().spawn_scoped(scope, || conformance::timings(device))?;
        trial.join().unwrap_or_else(|panic| resume_unwind(panic))
    });
    match timings {
        Ok(all) => Ok(all
            .iter()
            .map(|timing| timing.cpu.div_duration_f64(timing.time).powf(1.0 / all.len() as f64))
            .product()),
        Err(error) if error.kind() == ErrorKind::Invalid => Ok(0.0),
        Err(error) => Err(error),
    }
}

/// Returns the GPU that beats the CPU by the most, if any does. After its heading, the cache file
/// has a line for each trial: the speed-up, a tab, and what was tried. A trial that couldn't
/// finish, as on a busy GPU, is run again next time.
pub(super) fn winner(
    gpus: Vec<Candidate>,
    folder: Option<&Path>,
    trial: impl Fn(&Device) -> Result<f64>,
) -> Option<Device> {
    let text = folder.and_then(|folder| fs::read_to_string(folder.join(FILE)).ok());
    let mut text =
        text.filter(|text| text.lines().next() == Some(HEADING)).unwrap_or(HEADING.into());
    let mut ranked = Vec::new();
    for Candidate { info, open, .. } in gpus.into_iter().filter(|gpu| !gpu.info.is_software) {
        let key = format!(
            "\t{} against {}, in {}",
            info.description,
            Device::cpu().description(),
            env!("CARGO_PKG_VERSION")
        );
        let known = text.lines().find_map(|line| line.strip_suffix(&key)?.parse::<f64>().ok());
        let Some(speedup) = known.or_else(|| trial(&open().ok()?).ok()) else { continue };
        if let (None, Some(folder)) = (known, folder) {
            text = format!("{}\n{speedup}{key}\n", text.trim_end());
            // Without the file, the only loss is the time of another trial.
            _ = write_to_cache(&folder.join(FILE), text.as_bytes());
        }
        ranked.push((speedup, open));
    }
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.into_iter().filter(|(speedup, _)| *speedup > 1.0).find_map(|(_, open)| open().ok())
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the tests make their own files")]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::context::{Call, Context, Outputs};
    use crate::gpu::driver::{Interpreter, device};

    #[test]
    fn a_trial_is_held_outside_the_callers_contexts() -> Result<()> {
        struct Refuse;
        impl Context for Refuse {
            fn intercept(&self, _: Call<'_>) -> Result<Outputs> {
                Err(crate::Error::new(ErrorKind::Context, "refused"))
            }
        }
        assert!(crate::within(Refuse, || speedup(&Device::cpu()))? > 0.0);
        Ok(())
    }

    #[test]
    fn the_fastest_real_gpu_wins_and_each_is_tried_once() -> Result<()> {
        let (folder, trials) = (tempfile::tempdir()?, Cell::new(0));
        let devices = [(); 4].map(|()| device(Interpreter::default()));
        let choose = |driver: &str, speedups: [f64; 4]| {
            let gpus = devices.iter().cloned().enumerate().map(|(number, device)| {
                let mut candidate =
                    Candidate::new("gpu", format!("{number} {driver}"), move || Ok(device.clone()));
                candidate.info.is_software = number == 3;
                candidate
            });
            let position =
                |device: &Device| devices.iter().position(|other| other == device).unwrap();
            let trial = |device: &Device| {
                trials.set(trials.get() + 1);
                Ok(speedups[position(device)])
            };
            (
                winner(gpus.collect(), Some(folder.path()), trial).as_ref().map(position),
                trials.take(),
            )
        };
        assert_eq!(choose("old", [2.0, 5.0, 0.0, 9.0]), (Some(1), 3));
        assert_eq!(choose("old", [9.0; 4]), (Some(1), 0));
        assert_eq!(choose("new", [0.9, 0.0, 0.5, 9.0]), (None, 3));
        fs::write(folder.path().join(FILE), b"\xff damaged")?;
        assert_eq!(choose("old", [2.0, 1.5, 0.0, 9.0]), (Some(0), 3));
        Ok(())
    }
}
