//! Exported files keep the format's rules and give the function's numbers, and what the format can't
//! hold is refused. `tools/vision_check.py` checks whole trained models.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

mod interpreter;
mod wire;

use overdub_core::{DType, Result, Tensor, ops};
use overdub_coreml::Export;
use wire::Message;

const IMAGE: [usize; 3] = [3, 4, 5];

/// Its pixels all differ, so that one in the wrong place shows.
fn image() -> Result<Tensor> {
    Tensor::arange(60)?.cast(DType::F32)?.reshape([1, 3, 4, 5])
}

/// The file of a detector whose confidences and coordinates both hold the function's result. Unlike a
/// classifier's, these outputs are not squashed by a softmax.
fn detector(function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.mlmodel");
    Export::new(IMAGE, ["a", "b", "c", "d"]).save_detector(&path, 0.5, 0.25, |image| {
        let result = function(image)?;
        let table = result.reshape([1, result.len(), 1])?.broadcast_to([1, result.len(), 4])?;
        Ok((table.clone(), table))
    })?;
    Ok(std::fs::read(path)?)
}

/// The network and the suppression.
fn stages(file: &[u8]) -> Vec<Message<'_>> {
    Message::parse(file).message(202).messages(1)
}

/// Checks that the exported layers give what the function itself does.
#[track_caller]
fn assert_exports(case: &str, function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    let expected: Vec<f32> = function(&image()?)?.to_vec()?;
    let file = detector(function)?;
    let blobs = interpreter::run(&stages(&file)[0].message(500), &image()?)?;
    for output in ["raw_confidence", "raw_coordinates"] {
        assert_eq!(blobs[output].shape(), [expected.len(), 4, 1], "{case}");
        let found: Vec<f32> = blobs[output].at(1, 3)?.to_vec()?;
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * b.abs().max(1.0);
        assert!(found.iter().zip(&expected).all(is_close), "{case}: {found:?} for {expected:?}");
    }
    Ok(())
}

#[test]
fn the_thresholds_are_optional_on_the_pipeline_and_on_none_of_its_stages() -> Result<()> {
    fn inputs<'a>(model: &Message<'a>) -> Vec<(&'a str, bool)> {
        let describe =
            |input: &Message<'a>| (input.strings(1)[0], input.message(3).integer(1000) == 1);
        model.message(2).messages(1).iter().map(describe).collect()
    }
    let file = detector(|image| Ok(image.clone()))?;
    assert_eq!(
        inputs(&Message::parse(&file)),
        [("image", false), ("iouThreshold", true), ("confidenceThreshold", true)]
    );
    let stages = stages(&file);
    assert_eq!(inputs(&stages[0]), [("image", false)]);
    let required = ["raw_confidence", "raw_coordinates", "iouThreshold", "confidenceThreshold"];
    assert_eq!(inputs(&stages[1]), required.map(|name| (name, false)));
    Ok(())
}

#[test]
fn a_gate_on_the_left_changes_places_with_what_it_scales() -> Result<()> {
    let file = detector(|x| ops::global_avg_pool(x)?.reshape([1, 3, 1, 1])? * x)?;
    let layers = stages(&file)[0].message(500).messages(1);
    let product = layers.iter().find(|layer| layer.last_number() == 231).unwrap();
    assert_eq!(product.strings(2)[0], "image");
    Ok(())
}

/// The image's means over the axes where `shape` has a 1, or has no axis at all.
fn means(image: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let full_shape = [&vec![1; 4 - shape.len()], shape].concat();
    let (averaged, kept): (Vec<_>, Vec<_>) = (1..4).partition(|&axis| full_shape[axis] == 1);
    let count: usize = shape.iter().product();
    let rows = image.permute([&[0], &kept[..], &averaged].concat())?;
    ops::global_avg_pool(&rows.reshape([1, count, image.len() / count, 1])?)?.reshape(shape)
}

#[test]
fn operands_of_any_shapes_are_broadcast_in_either_order() -> Result<()> {
    let shapes: [&[usize]; 11] = [
        &[1, 3, 4, 5],
        &[1, 3, 4, 1],
        &[1, 3, 1, 5],
        &[1, 3, 1, 1],
        &[1, 1, 4, 5],
        &[1, 1, 4, 1],
        &[1, 1, 1, 5],
        &[1, 1, 1, 1],
        &[1, 4, 5],
        &[1, 4, 1],
        &[1, 5],
    ];
    type Operator = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let operators: [(&str, Operator); 3] =
        [("+", |a, b| a + b), ("-", |a, b| a - b), ("*", |a, b| a * b)];
    for (left, right) in shapes.iter().flat_map(|left| shapes.map(|right| (left, right))) {
        // The offset keeps a difference of like shapes from being zero.
        let left_of = |image: &Tensor| means(image, left)? + 100;
        let (left_constant, right_constant) = (left_of(&image()?)?, means(&image()?, right)?);
        for (symbol, apply) in operators {
            let case = format!("{left:?} {symbol} {right:?}");
            assert_exports(&case, |x| apply(&left_of(x)?, &means(x, right)?))?;
            assert_exports(&format!("{case}, a constant"), |x| {
                apply(&left_of(x)?, &right_constant)
            })?;
            assert_exports(&format!("a constant, {case}"), |x| {
                apply(&left_constant, &means(x, right)?)
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_clamp_keeps_small_values_however_wide_its_range() -> Result<()> {
    for (low, high) in [(0.0, 1.0), (-1.0, 2.0), (-1e9, 1e9), (f64::NEG_INFINITY, 0.5)] {
        let clamp = |x: &Tensor| ((x - 30)? / 7)?.hard_tanh(low, high);
        assert_exports(&format!("{low} to {high}"), clamp)?;
    }
    Ok(())
}

#[test]
fn an_image_or_classes_that_the_format_can_not_describe_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.mlmodel");
    let cases: [([usize; 3], &[&str], &str); 4] = [
        (IMAGE, &["cat", "dog", "cat"], "two classes are named \"cat\""),
        (IMAGE, &["cat", "", "dog"], "a class has an empty name"),
        (IMAGE, &[], "at least one class"),
        ([3, 0, 5], &["a", "b", "c"], "an image of 5×0 has no pixels"),
    ];
    for (image, classes, cause) in cases {
        let export = Export::new(image, classes.iter().copied());
        let message = export.save_classifier(&path, ops::global_avg_pool).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn what_can_not_be_written_is_named_and_leaves_the_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, export) =
        (folder.path().join("model.mlmodel"), Export::new([3, 4, 4], ["a", "b", "c"]));
    std::fs::write(&path, "old").unwrap();
    type Function = fn(&Tensor) -> Result<Tensor>;
    let cases: [(Function, &str); 5] = [
        (|x| ops::global_avg_pool(&(x * f32::NAN)?), "its weights include NaN"),
        (
            |x| ops::global_avg_pool(&x.sin()?),
            "can't hold sin, at crates/coreml/tests/export/main.rs",
        ),
        (|x| ops::global_avg_pool(&(x / x.exp())?), "divides only by constants"),
        (|x| x.reshape([3, 16]), "a batch of 1"),
        (|x| x.flatten(1), "the logits are [1, 48], but must be [1, 3]"),
    ];
    for (function, cause) in cases {
        let message =
            export.save_classifier(&path, function).unwrap_err().to_string().replace('\\', "/");
        assert!(message.contains(cause), "{message}");
    }
    let boxes = |x: &Tensor| Ok((x.reshape([1, 16, 3])?, x.reshape([1, 12, 4])?));
    assert!(
        export
            .save_detector(&path, 0.5, 0.5, boxes)
            .unwrap_err()
            .to_string()
            .contains("must be [[1, 16, 3], [1, 16, 4]]")
    );
    assert_eq!(std::fs::read(&path).unwrap(), b"old");
}
