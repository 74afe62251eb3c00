//! `run`, and the inputs of an ONNX model.

use std::collections::BTreeMap;
use std::path::Path;

use overdub::checkpoint::{self, Reader};
use overdub::contexts::intervals;
use overdub::contexts::rounding::Rounding;
use overdub::onnx::{Model, Runner, Tensors};
use overdub::{Adapt, DType, Error, Result, ensure};
use serde_json::{Value, json};

use crate::arguments::{Analysis, Sample};
use crate::{Job, check_output, note};

impl Job {
    pub(crate) fn run_onnx(
        &self,
        path: &Path,
        inputs: Option<&Path>,
        out: &Path,
        analysis: &Analysis,
    ) -> Result<()> {
        check_output(out, &Vec::from_iter(inputs.into_iter().chain([path])))?;
        let model = Model::open(path)?.to(&self.device)?;
        let inputs = inputs.map(|file| read_inputs(&model, file)).transpose()?.unwrap_or_default();
        let inputs = inputs.to(&self.device)?;
        let in_model = |error: Error| error.in_file(path);
        let mut outputs = Runner::new(&model).run(&inputs).map_err(in_model)?;
        for (suffix, all) in analysis.of(&model, &inputs).map_err(in_model)? {
            for (name, x) in all {
                let name = format!("{name}.{suffix}");
                ensure!(
                    !outputs.contains_key(&name),
                    Invalid,
                    "the model already has an output `{name}`"
                );
                outputs.insert(name, x);
            }
        }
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

/// The runs over which digits are counted.
const ROUNDINGS: usize = 10;

impl Analysis {
    /// More tensors for each output, with the ending of their names. It also shows the worst of each.
    fn of(&self, model: &Model, inputs: &Tensors) -> Result<Vec<(&'static str, Tensors)>> {
        let floats = |mut all: Tensors| {
            all.retain(|_, x| x.dtype().is_float() && !x.is_empty());
            all
        };
        let mut all = Vec::new();
        if let Some(bits) = self.rounding {
            let digits = floats(Rounding::new(bits).digits(ROUNDINGS, || model.run(inputs))?);
            for (name, own) in &digits {
                let (least, mean) = (own.min(..)?.item::<f32>()?, own.mean(..)?.item::<f32>()?);
                note(format_args!(
                    "At {bits} bits, `{name}` has {mean:.1} digits on average, and {least:.1} at least"
                ));
            }
            all.push(("digits", digits));
        }
        if let Some(epsilon) = self.bounds {
            let (low, high) = intervals::around(inputs, epsilon, |inputs| model.run(inputs))?;
            for (name, own) in floats(high.clone()) {
                let width = (own - &low[&name])?.max(..)?.cast(DType::F64)?.item::<f64>()?;
                note(format_args!(
                    "Within {epsilon} of the inputs, the bounds of `{name}` are up to {width:.3e} apart"
                ));
            }
            all.extend([("low", low), ("high", high)]);
        }
        Ok(all)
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
