//! `export`, `run`, `bench` and `tune`, on a classifier that the command has trained.

use overdub::checkpoint::{self, Reader};
use overdub::onnx::{Model, Tensors};
use overdub::prelude::*;

use super::*;

fn exported() -> Project {
    let project = Project::new();
    project.run("train data --out m.safetensors --epochs 2 --json").json();
    assert_eq!(project.run("export m.safetensors --out m.onnx --json").json()["file"], "m.onnx");
    project
}

fn save(project: &Project, file: &str, name: &str, x: Tensor) -> Result<()> {
    checkpoint::save(project.0.path().join(file), &Tensors::from([(name.to_owned(), x)]))
}

#[test]
fn an_export_runs_at_any_batch_and_gives_the_scores_of_predict() -> Result<()> {
    let project = exported();
    assert_eq!(
        Model::open(project.0.path().join("m.onnx"))?.notes()["classes"],
        r#"["0","1","2"]"#
    );
    let pixels =
        (0..3 * SIDE * SIDE).map(|i| f32::from(band((i / SIDE / SIDE) as u8, i / SIDE % SIDE)));
    let images = Tensor::from_vec(pixels.collect(), [3, 1, 9, 9])?;
    for (inputs, name, out) in [
        ("x.npz", "image", "y.safetensors"),
        ("x.safetensors", "image", "y.npz"),
        ("x.npy", "", "y.npy"),
    ] {
        save(&project, inputs, name, images.clone())?;
        let result =
            project.run(&format!("run m.onnx --inputs {inputs} --out {out} --json")).json();
        assert_eq!(result["outputs"]["scores"]["shape"], serde_json::json!([3, 3]));
        let scores = Reader::open(project.0.path().join(out))?.tensor()?.to_vec::<f32>()?;
        for class in 0..3 {
            let picture = image::GrayImage::from_fn(SIDE, SIDE, |_, y| [band(class, y)].into());
            picture.save(project.0.path().join("p.png")).unwrap();
            let predicted = project.run("predict m.safetensors p.png --json").json();
            for (other, score) in scores[3 * usize::from(class)..][..3].iter().enumerate() {
                assert!(
                    (predicted["scores"][other.to_string()].as_f64().unwrap() - f64::from(*score))
                        .abs()
                        < 1e-5
                );
            }
        }
    }
    Ok(())
}

#[test]
fn run_bounds_its_outputs_and_counts_their_digits() -> Result<()> {
    let project = exported();
    let pixels = Vec::from_iter((0..SIDE * SIDE).map(|i| f32::from(band(1, i / SIDE))));
    let image = Tensor::from_vec(pixels, [1, 1, 9, 9])?;
    save(&project, "x.npz", "image", image.clone())?;
    save(&project, "near.npz", "image", (image + 0.01)?)?;
    project.run("run m.onnx --inputs near.npz --out near.npy --json").json();
    let near = Reader::open(project.0.path().join("near.npy"))?.tensor()?;
    let outcome = project.run("run m.onnx --inputs x.npz --out y.npz --bounds 0.01 --rounding 8");
    assert!(
        outcome.err.contains("At 8 bits, `scores` has")
            && outcome.err.contains("bounds of `scores`"),
        "{}",
        outcome.err
    );
    let all = Reader::open(project.0.path().join("y.npz"))?.tensors()?;
    assert!(
        all["scores.low"]
            .le(&near)?
            .minimum(near.le(&all["scores.high"])?)?
            .min(..)?
            .item::<bool>()?
    );
    assert!((&all["scores.high"] - &all["scores.low"])?.max(..)?.item::<f32>()? < 0.5);
    assert!((1.0..2.41).contains(&all["scores.digits"].max(..)?.item::<f32>()?));
    assert_eq!(project.run("run m.onnx --out y.npz --bounds nan").status, Some(2));
    Ok(())
}

#[test]
fn run_predict_and_train_are_profiled_traced_and_checked() -> Result<()> {
    let project = exported();
    save(&project, "x.npy", "", Tensor::ones([1, 1, 9, 9], DType::F32)?)?;
    image::GrayImage::new(SIDE, SIDE).save(project.0.path().join("p.png")).unwrap();
    for (line, op) in [
        ("run m.onnx --inputs x.npy --out y.npy", "conv"),
        ("predict m.safetensors p.png", "conv"),
        ("train data --out other --epochs 1", "conv_weight_grad"),
    ] {
        let outcome = project.run(&format!("{line} --profile --trace t.json --check-finite"));
        assert!(outcome.status == Some(0) && outcome.err.contains("MFLOP"), "{}", outcome.err);
        let trace: Value = serde_json::from_slice(&project.read("t.json")).unwrap();
        assert!(
            trace["traceEvents"].as_array().unwrap().iter().any(|event| event["name"] == op),
            "{line}"
        );
    }
    save(&project, "x.npy", "", Tensor::full([1, 1, 9, 9], f32::NAN, DType::F32)?)?;
    project
        .run("run m.onnx --inputs x.npy --out y.npy --check-finite")
        .assert_refused("m.onnx", "from inputs of [81 NaNs]");
    project
        .run("predict m.safetensors p.png --trace m.safetensors")
        .assert_refused("m.safetensors", "another name");
    Ok(())
}

#[test]
fn bench_and_tune_take_a_file_and_its_free_sizes() {
    let project = exported();
    let timed = project.run("bench m.onnx --size batch=4 --json").json();
    assert!(timed["median_ms"].as_f64().unwrap() > 0.0 && timed["compiled"] == true);
    assert_eq!(timed["inputs"]["image"]["shape"], serde_json::json!([4, 1, 9, 9]));
    let tuned = project.run("tune m.onnx --json").json();
    assert!(
        tuned["winners"][1]["convolution"].as_str().unwrap().contains("1×4×4, 32→64"),
        "{tuned}"
    );
    project.run("bench m.onnx --size bath=4").assert_refused("m.onnx", "[\"batch\"]");
    assert_eq!(project.run("bench m.onnx --size batch").status, Some(2));
}

#[test]
fn wrong_inputs_and_outputs_are_refused_by_name() -> Result<()> {
    let project = exported();
    let expected = "`image`, f32[batch, 1, 9, 9]";
    for (name, shape, dtype) in [
        ("image", &[2, 1, 9, 8][..], DType::F32),
        ("image", &[2, 1, 9, 9], DType::F64),
        ("x", &[1], DType::F32),
    ] {
        save(&project, "x.npz", name, Tensor::ones(shape, dtype)?)?;
        project.run("run m.onnx --inputs x.npz --out y.npz").assert_refused("m.onnx", expected);
    }
    project.run("run m.onnx --out y.npz").assert_refused("m.onnx", "is missing");
    project.run("run m.safetensors --out y.npz").assert_refused("m.safetensors", "ONNX model");
    project.run("run m.onnx --inputs x.npz --out ./x.npz").assert_refused("x.npz", "also read");
    project.run("export m.safetensors --out m.pt").assert_refused("m.pt", ".onnx");
    assert!(!project.0.path().join("y.npz").exists());
    Ok(())
}
