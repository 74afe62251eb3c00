//! The metadata of our own files, through everything that acts on it.

use std::sync::Arc;

use fastrand::Rng;
use overdub::ErrorKind;
use overdub::checkpoint::Reader;
use overdub::vision::{Dataset, Model, Picture, Trainer};

use super::{change, folder, fuzz};
use crate::{stored, stored_model, with_header};

/// The metadata comes first in a header, and gets most of the changes.
fn change_header(random: &mut Rng, file: &[u8]) -> Vec<u8> {
    with_header(file, |header| {
        let end = header
            .windows(3)
            .position(|window| window == b"\"},")
            .filter(|_| random.usize(..5) > 0);
        let (start, rest) = header.split_at(end.unwrap_or(header.len()));
        [&change::text(random, start), rest].concat()
    })
}

#[test]
fn an_unfinished_run() {
    let (folder, data) = (folder("run"), Dataset::open(stored("bands")).unwrap());
    let seeds = [("model", stored_model("unfinished"))];
    fuzz(&folder, &seeds, 400, change_header, |path| {
        let model = Model::open(path)?;
        model.report(&model.evaluate(data.scored())?, folder.join("report.html"))?;
        let one_step = Trainer::new().out(path).resume(true).stop_on(Arc::new(true.into()));
        match one_step.train(&data, |_| {}) {
            Err(error) if error.kind() != ErrorKind::Interrupted => Err(error),
            _ => Reader::open(path).map(drop),
        }
    });
}

#[test]
fn a_run_with_no_batch_is_refused() {
    let (path, data) = (folder("no-batch").join("model"), Dataset::open(stored("bands")).unwrap());
    let change = |header: &[u8]| {
        str::from_utf8(header).unwrap().replace(r#"batch\\\":9"#, r#"batch\\\":0"#).into_bytes()
    };
    std::fs::write(&path, with_header(&stored_model("unfinished"), change)).unwrap();
    let error = Trainer::new().out(path).resume(true).train(&data, |_| {}).unwrap_err();
    assert!(error.to_string().contains("record of training is damaged"), "{error}");
}

#[test]
fn a_detector() {
    let picture = Picture::open(stored("photo.png")).unwrap();
    fuzz(&folder("detector"), &[("model", stored_model("detector"))], 40, change_header, |path| {
        Model::open(path)?.predict(&picture).map(drop)
    });
}
