//! The examples, run as a user runs them, and pretrained models against PyTorch's logits.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

use std::collections::BTreeMap;
use std::process::Command;

use overdub::checkpoint::{self, Reader};
use overdub::hub;
use overdub::prelude::*;
use overdub::vision::Picture;
use overdub::vision::networks::ResNet;
use overdub_examples::Failure;
use overdub_examples::gpt2::{Cache, Gpt2};

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// From `tools/pretrained.py`.
fn pytorch() -> Result<BTreeMap<String, Tensor>> {
    Reader::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pretrained.safetensors"))?.tensors()
}

#[track_caller]
fn assert_within_a_thousandth(name: &str, ours: &Tensor, theirs: &Tensor) -> Result<()> {
    let difference = (ours - theirs)?.abs()?.max(..)?.item::<f32>()?;
    println!("{name}: {difference:e}");
    assert!(ours.shape() == theirs.shape() && difference < 1e-3, "{name} differs by {difference}");
    Ok(())
}

#[test]
fn the_oscillator_is_solved_to_a_hundredth() {
    let table = output(&mut Command::new(env!("CARGO_BIN_EXE_oscillator")));
    let rows: Vec<Vec<f64>> = table
        .lines()
        .skip(1)
        .map(|line| line.split_whitespace().map(|x| x.parse().unwrap()).collect())
        .collect();
    assert!(rows.len() == 13 && rows.iter().all(|row| (row[1] - row[2]).abs() < 0.01), "{table}");
}

/// The samples have a noise of 0.1, and their distance from zero is from 1 to 4.
#[test]
fn a_gaussian_process_finds_the_noise_and_is_only_sure_near_its_samples() {
    let text = output(&mut Command::new(env!("CARGO_BIN_EXE_gaussian_process")));
    let numbers = |line: &str| -> Vec<f64> {
        line.split([' ', ',']).filter_map(|word| word.parse().ok()).collect()
    };
    let lines = Vec::from_iter(text.lines().map(numbers));
    assert!(lines.len() == 13 && (lines[0][0] - 0.1).abs() < 0.02, "{text}");
    for row in &lines[2..] {
        let [x, mean, error_bar] = [row[0], row[1], row[2]];
        let is_covered = (mean - (2.0 * x).sin() - x / 4.0).abs() < 1.5 * error_bar;
        assert!(is_covered && (error_bar < 0.15) == (1.0..=4.0).contains(&x.abs()), "{text}");
    }
}

#[test]
fn a_kernel_over_wrappers_is_trained_to_the_sums_that_are_wanted() {
    let sums = output(&mut Command::new(env!("CARGO_BIN_EXE_wrappers")));
    assert!(sums.starts_with("[1.00, 4.00, 9.00]"), "{sums}");
}

/// The integral from 0 is `sin 1 - Ci 1`, and the part below 0.002 is under 10⁻⁵.
#[test]
fn child_kernels_find_the_area_under_the_curve() {
    let text = output(&mut Command::new(env!("CARGO_BIN_EXE_children")));
    assert!(text.starts_with("The area is 0.5041,") && text.contains("from 1 to 33"), "{text}");
}

/// The height is 100 - 9.81 t² / 2, at 3 seconds.
#[test]
fn units_follow_a_value_into_its_derivatives() {
    let text = output(&mut Command::new(env!("CARGO_BIN_EXE_units")));
    let parts =
        ["-29.43 f32[] in m^1 s^-1", "-9.81 f32[] in m^1 s^-2", "m^1 s^0 and m^0 s^1 differ"];
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn a_custom_op_agrees_with_the_built_in_ones() {
    let text = output(&mut Command::new(env!("CARGO_BIN_EXE_custom_op")));
    assert_eq!(text.matches("is within").count(), 3, "{text}");
}

#[test]
#[ignore = "downloads ResNet-18 from huggingface.co"]
fn fine_tuning_tells_stripes_from_columns() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (class, period) in
        ["stripes", "columns"].into_iter().flat_map(|class| (4..34).map(move |n| (class, n)))
    {
        let line = (Tensor::arange(96)?.quotient(period)?.fmod(2)? * 255)?.cast(DType::U8)?;
        let line = line.unsqueeze(usize::from(class == "stripes"))?;
        std::fs::create_dir_all(folder.path().join(class))?;
        Picture::from_pixels(&line.broadcast_to([3, 96, 96])?)?
            .save(folder.path().join(format!("{class}/{period}.png")))?;
    }
    let text = output(Command::new(env!("CARGO_BIN_EXE_fine_tune")).arg(folder.path()));
    assert!(text.ends_with("accuracy: 100.0%\n"), "{text}");
    Ok(())
}

#[test]
fn each_context_solves_its_problem() {
    for (name, part) in [
        ("profile", "conv_weight_grad"),
        ("debug", "`log` made"),
        ("memoize", "were reused"),
        ("fuzz", "Rewritten: nothing found"),
        ("rounding", "two passes"),
        ("reproducible", "with it: true"),
        ("intervals", "are proved safe"),
        ("constraints", "elbow 1.4"),
        ("convexity", "is convex"),
        ("probabilistic", "R-hat 1.0"),
    ] {
        let text = output(Command::new(env!("CARGO_BIN_EXE_contexts")).arg(name));
        assert!(text.contains(part), "{text}");
    }
}

#[test]
#[ignore = "downloads ResNet-18 from huggingface.co"]
fn grad_cam_darkens_what_the_network_ignores() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [photo, out] = ["photo.png", "out.png"].map(|name| folder.path().join(name));
    // A chequered patch in one corner of a plain photo.
    let shade = |at: usize| {
        if at / 224 < 96 && at % 224 < 96 {
            ((at / 224 / 12 + at % 224 / 12) % 2 * 255) as u8
        } else {
            200
        }
    };
    Picture::from_pixels(
        &Tensor::from_vec((0..224 * 224).map(shade).collect(), [224, 224])?
            .broadcast_to([3, 224, 224])?,
    )?
    .save(&photo)?;
    output(Command::new(env!("CARGO_BIN_EXE_contexts")).arg("hooks").args([&photo, &out]));
    let pixels = Picture::open(&out)?.pixels()?;
    let brightest = |start: usize| {
        pixels.slice(1, start..start + 64)?.slice(2, start..start + 64)?.max(..)?.item::<u8>()
    };
    assert!(brightest(16)? > 200 && brightest(160)? < 100);
    Ok(())
}

#[test]
fn the_lstm_learns_a_repeated_sentence() -> Result<()> {
    let (file, sentence) = (tempfile::NamedTempFile::new()?, "Ein Café für zwölf, bitte. ");
    std::fs::write(&file, sentence.repeat(20))?;
    let options = ["--steps", "150", "--width", "32", "--temperature", "0"];
    let written =
        output(Command::new(env!("CARGO_BIN_EXE_characters")).arg(file.path()).args(options));
    assert!(written.contains(&sentence.repeat(10)), "{written}");
    Ok(())
}

/// By NumPy, the pixels of a test photo cost 190 nats if each is predicted exactly, and 384 if the
/// prediction is the mean photo.
#[test]
fn the_autoencoder_beats_the_mean_photo_and_draws_different_ones() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let out = folder.path().join("samples.png");
    let text = output(Command::new(env!("CARGO_BIN_EXE_vae")).arg(&out).args(["--epochs", "2"]));
    let numbers = Vec::from_iter(text.split([' ', '\n']).filter_map(|x| x.parse::<f32>().ok()));
    let [.., total, reconstruction, divergence] = numbers[..] else { panic!("{text}") };
    assert!((total - reconstruction - divergence).abs() < 0.2 && divergence > 3.0, "{text}");
    assert!((190.0..320.0).contains(&total), "{text}");

    let pixels = Picture::open(&out)?.pixels()?.cast(DType::F32)?;
    let variety = pixels.at(0, 0)?.reshape([8, 28, 8, 28])?.std([0, 2], 0)?.mean(..)?;
    assert!(variety.item::<f32>()? > 15.0, "{variety}");
    Ok(())
}

#[test]
#[ignore = "downloads 150 MB from huggingface.co"]
fn timms_resnets_give_pytorchs_logits() -> Result<()> {
    let images = (Tensor::arange(2 * 3 * 224 * 224)?.cast(DType::F64)?.pow(1.5)? / 9000)?.sin()?;
    let images = images.cast(DType::F32)?.reshape([2, 3, 224, 224])?;
    for (name, blank) in
        [("resnet18", ResNet::resnet18(1000)?), ("resnet50", ResNet::resnet50(1000)?)]
    {
        let network = checkpoint::load(
            hub::file(format!("timm/{name}.a1_in1k"), "model.safetensors")?,
            &blank,
        )?;
        assert_within_a_thousandth(name, &network.forward(&images)?, &pytorch()?[name])?;
    }
    Ok(())
}

#[test]
#[ignore = "downloads 350 MB from huggingface.co"]
fn distilgpt2_gives_pytorchs_logits_and_text_with_and_without_a_cache() -> Result<(), Failure> {
    let (model, expected) = (Gpt2::load("distilbert/distilgpt2")?, pytorch()?);
    let tokens = expected["tokens"].to_vec::<i64>()?;
    for run in [tokens.len(), 2, 1] {
        let mut cache = Cache::default();
        let parts: Result<Vec<_>> =
            tokens.chunks(run).map(|part| model.forward(part, &mut cache)).collect();
        let logits = overdub::ops::concat(parts?, 0)?;
        let step = logits.size(1)?.div_ceil(expected["gpt2"].size(1)?);
        assert_within_a_thousandth("gpt2", &logits.slice_by(1, .., step)?, &expected["gpt2"])?;
    }
    let options = ["The capital of France is", "--tokens", "20", "--temperature", "0"];
    let text = output(Command::new(env!("CARGO_BIN_EXE_generate")).args(options));
    assert_eq!(text, String::from_utf8(expected["greedy_text"].to_bytes()?)? + "\n");
    Ok(())
}
