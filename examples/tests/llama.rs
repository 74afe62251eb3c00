//! The Llama, against what `tools/llama.py` computes with PyTorch. One test reads the peak memory of
//! its process, so these have a binary of their own.

use std::collections::BTreeMap;
use std::path::Path;

use overdub::checkpoint::{self, Reader};
use overdub::nn::KvCache;
use overdub::onnx::{self, Export};
use overdub::prelude::*;
use overdub_examples::Failure;
use overdub_examples::llama::Llama;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/llama");

/// Some tokens, and PyTorch's logits for them.
fn pytorch(model: &str) -> Result<[Tensor; 2]> {
    let all = Reader::open(format!("{FOLDER}/expected.safetensors"))?.tensors()?;
    Ok(["tokens", "logits"].map(|part| all[&format!("{model}_{part}")].clone()))
}

/// Tokens that the tiny model has.
fn text(batch: usize, length: usize) -> Result<Tensor> {
    (Tensor::arange(batch * length)? * 7)?.fmod(23)?.reshape([batch, length])
}

/// The expected logits may be only every so many.
#[track_caller]
fn assert_near(logits: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    let logits = logits.slice_by(2, .., logits.size(2)? / expected.size(2)?)?;
    assert_eq!(logits.shape(), expected.shape());
    let difference = (logits - expected)?.abs()?.max(..)?.item::<f32>()?;
    assert!(difference < tolerance, "the logits differ by {difference}");
    Ok(())
}

#[test]
fn a_tiny_llama_gives_pytorchs_logits() -> Result<(), Failure> {
    let (model, [tokens, expected]) = (Llama::load(FOLDER)?, pytorch("tiny")?);
    assert_near(&model.forward(&tokens)?, &expected, 1e-4)?;
    let compiled = overdub::compile(|tokens| model.forward(tokens));
    Ok(assert_near(&compiled.call(&tokens)?, &expected, 1e-4)?)
}

#[test]
fn fifty_lengths_compile_once() -> Result<(), Failure> {
    let model = Llama::load(FOLDER)?;
    let (compiled, tokens) = (overdub::compile(|tokens| model.forward(tokens)), text(2, 50)?);
    let expected = model.forward(&tokens)?;
    for length in 1..=50 {
        let logits = compiled.call(&tokens.slice(1, ..length)?)?;
        assert_near(&logits, &expected.slice(1, ..length)?, 1e-4)?;
    }
    assert_eq!(compiled.compilations(), 1);
    Ok(())
}

#[test]
fn a_prompt_and_200_steps_of_decoding_compile_once() -> Result<(), Failure> {
    let model = Llama::load(FOLDER)?;
    let step = overdub::compile_mut(|caches: &mut Vec<KvCache>, x| model.decode(caches, x));
    let (mut caches, tokens) = (model.caches(2)?, text(2, 207)?);
    let expected = model.forward(&tokens)?;
    for span in std::iter::once(0..7).chain((7..207).map(|position| position..position + 1)) {
        let logits = step.call(&mut caches, &tokens.slice(1, span.clone())?)?;
        assert_near(&logits, &expected.slice(1, span)?, 1e-4)?;
    }
    assert_eq!(step.compilations(), 1);
    Ok(())
}

/// Each case is left in the folder that `OVERDUB_EXPORTS` names, for `tools/onnx_check.py` to give ONNX Runtime.
#[test]
#[expect(clippy::disallowed_methods, reason = "the copies are scratch files")]
fn its_export_takes_any_batch_and_length() -> Result<(), Failure> {
    let (model, folder) = (Llama::load(FOLDER)?, tempfile::tempdir()?);
    let (file, export) =
        (folder.path().join("m.onnx"), Export::new().free_axis("input", 1, "length"));
    export.save(&file, &text(2, 5)?, |tokens| model.forward(tokens))?;
    let exported = onnx::Model::open(&file)?;
    for (batch, length) in [(1, 1), (3, 1), (1, 9), (4, 4), (2, 150)] {
        let tokens = text(batch, length)?;
        let expected = model.forward(&tokens)?;
        assert_near(&exported.forward(&tokens)?, &expected, 1e-4)?;
        if let Some(exports) = std::env::var_os("OVERDUB_EXPORTS") {
            let path = Path::new(&exports).join(format!("llama_{batch}_{length}.onnx"));
            std::fs::copy(&file, &path)?;
            let case = BTreeMap::from([("input", tokens), ("output", expected)]);
            checkpoint::save(path.with_extension("npz"), &case)?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "downloads 270 MB from huggingface.co"]
fn smollm2_gives_pytorchs_logits_in_little_more_memory_than_its_weights() -> Result<(), Failure> {
    let model = Llama::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let [tokens, expected] = pytorch("smol")?;
    let compiled = overdub::compile(|tokens| model.forward(tokens));
    for _ in 0..3 {
        assert_near(&model.forward(&tokens)?, &expected, 1e-3)?;
        assert_near(&compiled.call(&tokens)?, &expected, 1e-3)?;
    }
    if cfg!(target_os = "linux") {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let kibibytes = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1);
        let peak = 1024.0 * kibibytes.ok_or("the kernel reports no peak")?.parse::<f64>()?;
        let weights: usize = model.tensors()?.values().map(|weight| 4 * weight.len()).sum();
        println!("{:.3} times the weights", peak / weights as f64);
        assert!(peak <= 1.2 * weights as f64, "{peak} bytes, for weights of {weights}");
    }
    Ok(())
}
