//! The Llama, against what `tools/llama.py` computes with PyTorch. One test reads the peak memory of
//! its process, so these have a binary of their own.

use overdub::checkpoint::Reader;
use overdub::prelude::*;
use overdub_examples::Failure;
use overdub_examples::llama::Llama;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/llama");

/// Some tokens, and PyTorch's logits for them.
fn pytorch(model: &str) -> Result<[Tensor; 2]> {
    let all = Reader::open(format!("{FOLDER}/expected.safetensors"))?.tensors()?;
    Ok(["tokens", "logits"].map(|part| all[&format!("{model}_{part}")].clone()))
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
