//! What the format can't hold is refused. `tools/vision_check.py` checks what it can.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

use overdub_core::{Result, Tensor, ops};
use overdub_coreml::Export;

#[test]
fn what_can_not_be_written_is_named_and_leaves_the_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, export) =
        (folder.path().join("model.mlmodel"), Export::new([3, 4, 4], ["a", "b", "c"]));
    std::fs::write(&path, "old").unwrap();
    type Function = fn(&Tensor) -> Result<Tensor>;
    let cases: [(Function, &str); 4] = [
        (|x| ops::global_avg_pool(&x.sin()?), "can't hold sin, at crates/coreml/tests/export.rs"),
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
