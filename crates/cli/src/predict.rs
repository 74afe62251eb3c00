//! `predict`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use overdub::vision::{self, Bounds, Model, Picture, Prediction, Scores};
use overdub::{Error, ErrorKind, Result};
use overdub_files::Ledger;
use serde::{Serialize, Serializer};

use crate::gallery::Gallery;
use crate::watch::Watcher;
use crate::{Job, note};

impl Job {
    /// A file that fails is reported, and the rest still get their turn.
    pub(crate) fn predict(
        &self,
        model: &Model,
        paths: &[PathBuf],
        draw: Option<&Path>,
        watcher: &Watcher,
        ledger: &mut Ledger,
    ) -> Result<ExitCode> {
        let (mut status, mut advised) = (ExitCode::SUCCESS, HashSet::new());
        let mut fail = |error: Error| {
            // How to install a decoder is said once, however many photos need it.
            let (text, is_lack) = (error.to_string(), error.kind() == ErrorKind::Unsupported);
            let repeat = text
                .rsplit_once("; ")
                .filter(|(_, how)| is_lack && !advised.insert(how.to_string()));
            note(format_args!("error: {}", repeat.map_or(&*text, |(cause, _)| cause)));
            status = ExitCode::FAILURE;
        };
        let (mut files, mut names) = (Vec::new(), Vec::new());
        for path in paths {
            match photos(path, draw.is_some()) {
                Ok(found) => found.into_iter().for_each(|(file, name)| {
                    files.push(file);
                    names.push(name);
                }),
                Err(error) => fail(error),
            }
        }
        ledger.reads(&files)?;
        let gallery =
            draw.map(|folder| Gallery::claim(folder, &files, &names, ledger)).transpose()?;
        watcher.around(|| {
            for ((index, file), prediction) in
                files.iter().enumerate().zip(model.predict_files(&files))
            {
                let Ok(prediction) = prediction.map_err(&mut fail) else { continue };
                self.print(
                    &Line::new(file, &prediction),
                    format_args!("{}: {prediction}", file.display()),
                )?;
                if let Some(gallery) = &gallery {
                    gallery.draw(index, file, &prediction).unwrap_or_else(&mut fail);
                }
            }
            Ok(())
        })?;
        Ok(status)
    }
}

/// A file, or the photos in a folder. Each comes with its path from that folder. When drawing, earlier
/// drawings aren't among them.
fn photos(path: &Path, is_drawing: bool) -> Result<Vec<(PathBuf, PathBuf)>> {
    if !path.is_dir() {
        return Ok(vec![(path.to_owned(), path.file_name().unwrap_or_default().into())]);
    }
    let (mut files, notices) = vision::photos_in(path)?;
    notices.iter().for_each(note);
    if is_drawing {
        files.retain(|file| !Picture::is_drawing(file));
    }
    if files.is_empty() {
        return Err(Error::new(ErrorKind::Io, "it holds no photos").in_file(path));
    }
    Ok(files
        .iter()
        .map(|file| (file.clone(), file.strip_prefix(path).unwrap_or(file).to_owned()))
        .collect())
}

/// One line of `--json`.
#[derive(Serialize)]
struct Line<'a> {
    file: String,
    #[serde(flatten)]
    class: Option<Class<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    boxes: Option<Vec<Found<'a>>>,
}

#[derive(Serialize)]
struct Class<'a> {
    label: &'a str,
    #[serde(serialize_with = "by_class")]
    scores: &'a Scores<'a>,
}

#[derive(Serialize)]
struct Found<'a> {
    label: &'a str,
    score: f32,
    xmin: f32,
    ymin: f32,
    xmax: f32,
    ymax: f32,
}

impl<'a> Line<'a> {
    fn new(file: &Path, prediction: &'a Prediction<'a>) -> Self {
        let blank = Self { file: file.to_string_lossy().into_owned(), class: None, boxes: None };
        match prediction {
            Prediction::Class(scores) => {
                Self { class: Some(Class { label: scores.label(), scores }), ..blank }
            }
            Prediction::Boxes(found) => {
                let boxes = found.iter().map(|object| {
                    let Bounds { xmin, ymin, xmax, ymax } = object.bounds;
                    Found { label: object.label, score: object.score, xmin, ymin, xmax, ymax }
                });
                Self { boxes: Some(boxes.collect()), ..blank }
            }
            _ => blank,
        }
    }
}

fn by_class<S: Serializer>(scores: &Scores<'_>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(scores.iter())
}
