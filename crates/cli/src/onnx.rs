//! `run`, and the inputs of an ONNX model.

use std::collections::BTreeMap;
use std::path::Path;

use overdub::checkpoint::{self, Reader};
use overdub::onnx::{Model, Runner, Tensors};
use overdub::{Adapt, Result};
use serde_json::{Value, json};

use crate::arguments::Sample;
use crate::{Job, check_output};

impl Job {
    pub(crate) fn run_onnx(&self, path: &Path, inputs: Option<&Path>, out: &Path) -> Result<()> {
        check_output(out, &Vec::from_iter(inputs.into_iter().chain([path])))?;
        let model = Model::open(path)?.to(&self.device)?;
        let inputs = inputs.map(|file| read_inputs(&model, file)).transpose()?.unwrap_or_default();
        let outputs = Runner::new(&model)
            .run(&inputs.to(&self.device)?)
            .map_err(|error| error.in_file(path))?;
        match Vec::from_iter(outputs.values())[..] {
            [only] if has_extension(out, "npy") => checkpoint::save(out, only),
            _ => checkpoint::save(out, &outputs),
        }?;
        let (json, text) = describe(&outputs);
        self.print(
            &json!({ "file": out.to_string_lossy(), "outputs": json }),
            format_args!("Wrote {text} to {}", out.display()),
        )
    }

    pub(crate) fn sampled(&self, path: &Path, sample: &Sample) -> Result<(Model, Tensors)> {
        let model = Model::open(path)?;
        let inputs = match &sample.inputs {
            Some(file) => read_inputs(&model, file)?,
            None => model
                .sample_inputs(&BTreeMap::from_iter(sample.sizes.clone()))
                .map_err(|error| error.in_file(path))?,
        };
        (model, inputs).to(&self.device)
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// A `.npy` has no name for its tensor, so that goes to a model's only input.
fn read_inputs(model: &Model, file: &Path) -> Result<Tensors> {
    let name = |own: &str| match model.inputs() {
        [only] if own.is_empty() => Some(only.name().to_owned()),
        _ => Some(own.to_owned()),
    };
    Reader::open(file)?.renamed(name)?.tensors()
}

/// Each tensor's type and shape by name, as JSON and as text.
pub(crate) fn describe(tensors: &Tensors) -> (Value, String) {
    let json = tensors.iter().map(|(name, x)| {
        (name.clone(), json!({ "dtype": x.dtype().to_string(), "shape": x.shape() }))
    });
    let text = tensors.iter().map(|(name, x)| format!("`{name}` of {}{:?}", x.dtype(), x.shape()));
    (json.collect(), Vec::from_iter(text).join(", "))
}
