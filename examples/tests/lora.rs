//! LoRA on a Llama, against what `tools/lora.py` computes with peft, and the `lora` program.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use overdub::checkpoint::Reader;
use overdub::lora::{self, Lora};
use overdub::ops;
use overdub::prelude::*;
use overdub_examples::llama::Llama;
use overdub_examples::{Failure, next_token_loss};
use serde_json::json;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/llama");

fn stored(file: &str, name: &str) -> Result<Tensor> {
    Ok(Reader::open(format!("{FOLDER}/{file}.safetensors"))?.tensors()?[name].clone())
}

/// The tolerance is a share of the largest expected number.
#[track_caller]
fn assert_like_peft(name: &str, ours: &Tensor, tolerance: f32) -> Result<()> {
    let theirs = stored("peft", name)?;
    assert_eq!(ours.shape(), theirs.shape());
    let difference = ((ours - &theirs)?.abs()?.max(..)? / theirs.abs()?.max(..))?.item::<f32>()?;
    println!("{name}: {difference:e}");
    assert!(difference < tolerance, "{name} differs by {difference}");
    Ok(())
}

/// The gradient is one vector, with the adapters in the order of their paths.
fn loss_and_gradient(model: &Frozen<Llama>, tokens: &Tensor) -> Result<(Tensor, Tensor)> {
    let (loss, gradients) = value_and_grad(model, |model| next_token_loss(model, tokens))?;
    let flat = gradients.parameters()?.into_values().map(|gradient| gradient.flatten(0));
    Ok((loss, ops::concat(flat.collect::<Result<Vec<_>>>()?, 0)?))
}

#[test]
fn pefts_adapters_give_its_loss_gradient_and_merged_logits() -> Result<(), Failure> {
    let options = Lora::new().rank(2).alpha(3.0);
    let blank = options.add_to(&Llama::load(FOLDER)?, ["*.k_proj", "*.down_proj"])?;
    let model = Reader::open(format!("{FOLDER}/adapter_model.safetensors"))?
        .renamed(|name| Some(name.replace("base_model.model.model.", "")))?
        .load_parameters(&blank)?;
    let tokens = stored("expected", "tiny_tokens")?;
    let (loss, gradient) = loss_and_gradient(&model, &tokens)?;
    assert_like_peft("tiny_loss", &loss, 1e-5)?;
    assert_like_peft("tiny_gradient", &gradient, 1e-4)?;
    Ok(assert_like_peft("tiny_logits", &lora::merge(&model)?.forward(&tokens)?, 1e-4)?)
}

#[test]
#[ignore = "downloads 270 MB from huggingface.co"]
fn slow_the_first_step_on_smollm2_has_pefts_loss_and_gradient() -> Result<(), Failure> {
    let base = Llama::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let model = Lora::new().add_to(&base, ["*.q_proj", "*.v_proj"])?.adapt(|leaf| {
        let weight = leaf.tensor();
        if !leaf.path().contains("lora_A") {
            return Ok(weight.clone());
        }
        let levels = (Tensor::arange(weight.len())?.square()?.fmod(101)? - 50)?;
        (levels.cast(DType::F32)? / 1200)?.reshape(weight.shape())
    })?;
    let (loss, gradient) = loss_and_gradient(&model, &stored("expected", "smol_tokens")?)?;
    assert_like_peft("smol_loss", &loss, 1e-5)?;
    Ok(assert_like_peft("smol_gradient", &gradient.slice_by(0, .., 97)?, 1e-3)?)
}

/// Copies the tiny model into a folder, with a tokenizer that has a token for each of 22 characters.
fn with_tokenizer(folder: &Path) -> Result<(), Failure> {
    for file in ["config.json", "model.safetensors"] {
        std::fs::copy(Path::new(FOLDER).join(file), folder.join(file))?;
    }
    let tokens = ('a'..='u').chain([' ']).map(String::from).chain(["</s>".to_owned()]);
    let vocabulary: BTreeMap<_, _> = tokens.zip(0..).collect();
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    let tokenizer = json!({"model": model, "decoder": {"type": "Fuse"}});
    Ok(std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?)
}

#[test]
fn the_program_learns_a_repeated_sentence_and_saves_only_its_adapters() -> Result<(), Failure> {
    let (folder, sentence) = (tempfile::tempdir()?, "the cat hid ");
    with_tokenizer(folder.path())?;
    std::fs::write(folder.path().join("text"), sentence.repeat(60))?;
    std::fs::write(folder.path().join("short"), sentence)?;
    let run = |arguments: &str| -> Result<String, Failure> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lora"));
        command.current_dir(&folder).arg("--model").arg(folder.path());
        let output = command.args(arguments.split(' ')).output()?;
        let text = if output.status.success() { output.stdout } else { output.stderr };
        Ok(String::from_utf8(text)?)
    };

    let report = run("train text --out tuned.safetensors --rate 0.02 --layers layers")?;
    let numbers = Vec::from_iter(report.split_whitespace().filter_map(|x| x.parse::<f32>().ok()));
    assert!(matches!(numbers[..], [_, before, after] if before > 2.0 && after < 0.3), "{report}");
    let saved = Reader::open(folder.path().join("tuned.safetensors"))?.tensors()?;
    assert!(saved.len() == 2 * 7 * 2 && saved.keys().all(|name| name.contains(".lora_")));

    let written = run("generate the --temperature 0 --adapters tuned.safetensors")?;
    assert!(written.starts_with(&sentence.repeat(3)), "{written}");
    let written = run("generate the --temperature 0")?;
    assert!(written.starts_with("the") && !written.contains(sentence), "{written}");
    assert!(run("train short --out x")?.contains("short: the text needs at least 258 tokens"));
    assert!(run("train text --out x --layers *.q")?.contains("no linear layer at `*.q`"));
    Ok(())
}
