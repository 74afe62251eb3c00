//! The `bench` and `tune` commands.

use std::path::{Path, PathBuf};
use std::time::Duration;

use overdub::onnx::Runner;
use overdub::optim::Autocast;
use overdub::tuning::{self, Timings};
use overdub::workloads::Workload;
use overdub::{DType, Device, Error, ErrorKind, Result, within};
use serde_json::{Value, json};

use crate::arguments::InputOptions;
use crate::onnx::describe;
use crate::{Job, note};

impl InputOptions {
    /// The built-in workload with this name. Returns `None` if the name is a file's.
    fn workload(&self, model: &Path) -> Result<Option<Workload>> {
        let refusal = |cause| Err(Error::new(ErrorKind::Invalid, cause).in_file(model));
        let name =
            model.to_str().filter(|name| !model.is_file() && !name.contains(['.', '/', '\\']));
        let Some(name) = name else {
            if self.train {
                return refusal("--train is for a built-in workload, such as resnet18");
            }
            return Ok(None);
        };
        if self.inputs.is_some() {
            return refusal("a built-in workload's inputs are made up; give --size, not --inputs");
        }
        let mut workload = Workload::new(name)?.training(self.train);
        for (name, size) in &self.sizes {
            workload = workload.size(name, *size).map_err(|error| error.in_file(model))?;
        }
        if let Some(dtype) = self.dtype {
            workload = workload.dtype(dtype);
        }
        Ok(Some(workload))
    }
}

impl Job {
    pub(crate) fn bench(
        &self,
        path: &Path,
        sample: &InputOptions,
        duration: Duration,
    ) -> Result<()> {
        let device = self.device.description();
        let (times, mut json) = match sample.workload(path)? {
            Some(workload) => {
                note(format_args!("Timing {workload} on {device}"));
                (
                    workload.time(&self.device, duration)?,
                    json!({ "workload": workload.to_string() }),
                )
            }
            None => {
                let (model, inputs) = self.open_for_timing(path, sample)?;
                let (shapes, text) = describe(&inputs);
                let runner = Runner::with_products(&model, sample.dtype.unwrap_or(DType::F32))?;
                note(format_args!("Timing {text} on {device}"));
                let times = runner.time(&inputs, duration).map_err(|error| error.in_file(path))?;
                (times, json!({ "inputs": shapes, "compiled": true }))
            }
        };
        let [least, median] = [0, times.len() / 2].map(|place| 1e3 * times[place].as_secs_f64());
        let runs = times.len();
        (json["median_ms"], json["min_ms"], json["runs"]) =
            (median.into(), least.into(), runs.into());
        // A launch takes microseconds or less.
        let (scale, unit) = if median < 0.1 { (1e3, "µs") } else { (1.0, "ms") };
        let (median, least) = (scale * median, scale * least);
        self.print(
            &json,
            format_args!(
                "median {median:.3} {unit}, and {least:.3} {unit} at best, of {runs} runs"
            ),
        )
    }

    /// Tunes the device. Only NVIDIA's GPUs have algorithms to choose from, so for any other the
    /// CPU is tuned.
    pub(crate) fn tune(mut self, model: Option<&Path>, sample: &InputOptions) -> Result<()> {
        if !self.device.name().starts_with("cuda") {
            self.device = Device::cpu();
        }
        note(format_args!("Tuning {}", self.device.description()));
        let (mut winners, mut file) = (Vec::new(), PathBuf::new());
        match model {
            None => {
                for workload in Workload::usual()? {
                    file = self.measure(workload.on(&self.device)?, &mut winners)?;
                }
            }
            Some(path) => {
                file = if let Some(workload) = sample.workload(path)? {
                    self.measure(workload.on(&self.device)?, &mut winners)?
                } else {
                    let (model, inputs) = self.open_for_timing(path, sample)?;
                    let run = || match sample.dtype.filter(|dtype| dtype.is_half()) {
                        Some(dtype) => within(Autocast::new(dtype)?, || model.run(&inputs)),
                        None => model.run(&inputs),
                    };
                    let run = || run().map_err(|error| error.in_file(path));
                    self.measure(run, &mut winners)?
                };
            }
        }
        self.print(
            &json!({ "file": file.to_string_lossy(), "winners": winners }),
            format_args!("{} winners are remembered in {}", winners.len(), file.display()),
        )
    }

    fn measure<R>(
        &self,
        body: impl FnOnce() -> Result<R>,
        winners: &mut Vec<Value>,
    ) -> Result<PathBuf> {
        let report = |timings: &Timings| winners.extend(show_timings(timings));
        #[cfg(feature = "cuda")]
        if self.device != Device::cpu() {
            return overdub::cuda::tune(&self.device, body, report);
        }
        tuning::tune(body, report)
    }
}

/// Shows each algorithm's time, and returns the winner as JSON.
fn show_timings(Timings { convolution, default, times, .. }: &Timings) -> Option<Value> {
    let each = times.iter().map(|(algorithm, time)| format!("{algorithm} {time:.2?}"));
    note(format_args!("{convolution}: {}", Vec::from_iter(each).join(", ")));
    let (algorithm, time) = times.first()?;
    Some(json!({
        "convolution": convolution,
        "algorithm": algorithm,
        "default": default,
        "median_ms": 1e3 * time.as_secs_f64(),
    }))
}
