//! The `predict` command.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use overdub::vision::{self, Bounds, LabelWriter, Model, Picture, Prediction, Scores};
use overdub::{Error, ErrorKind, Result};
use overdub_files::Ledger;
use serde::{Serialize, Serializer};

use crate::arguments::SaveOptions;
use crate::diagnostics::Diagnostics;
use crate::drawings::DrawingFolder;
use crate::{Job, note};

impl Job {
    /// Predicts on each photo. A file that fails is reported, and the rest go on.
    pub(crate) fn predict(
        &self,
        model: &Model,
        paths: &[PathBuf],
        saving: &SaveOptions,
        diagnostics: &Diagnostics,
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
        let mut write_options = saving.write.map(LabelWriter::options);
        for path in paths {
            match photos(path, saving.draw.is_some() || saving.write.is_some()) {
                Ok(found) => {
                    for (file, name) in found {
                        files.push(file);
                        names.push(name);
                    }
                    if path.is_dir() {
                        write_options = write_options.map(|options| options.found_in(path));
                    }
                }
                Err(error) => fail(error),
            }
        }
        ledger.reads(&files)?;
        let mut labels = None;
        if let Some(mut options) = write_options.filter(|_| !files.is_empty()) {
            if let Some(out) = &saving.out {
                options = options.out(out);
            }
            labels = Some(options.create_in(ledger, model.task(), model.classes(), &files)?);
        }
        let claim = |folder| DrawingFolder::claim(folder, &files, &names, labels.as_ref(), ledger);
        let drawings = saving.draw.as_deref().map(claim).transpose()?;
        diagnostics.around(|| {
            for ((index, file), prediction) in
                files.iter().enumerate().zip(model.predict_files_with_sizes(&files))
            {
                let Ok((prediction, size)) = prediction.map_err(&mut fail) else { continue };
                self.print(
                    &Line::new(file, &prediction),
                    format_args!("{}: {prediction}", file.display()),
                )?;
                if let Some(labels) = &mut labels {
                    labels.add(file, size, &prediction).unwrap_or_else(&mut fail);
                }
                if let Some(drawings) = &drawings {
                    let drawing =
                        Picture::open(file).map(|photo| photo.into_annotated(&prediction));
                    drawing
                        .and_then(|drawing| drawings.save(index, &drawing))
                        .unwrap_or_else(&mut fail);
                }
            }
            Ok(())
        })?;
        if let Some(labels) = labels {
            note(labels.finish()?);
        }
        Ok(status)
    }
}

/// Lists a file, or the photos in a folder, each with its path from that folder. When drawings or
/// labels are being saved, earlier drawings are left out.
fn photos(path: &Path, is_saving: bool) -> Result<Vec<(PathBuf, PathBuf)>> {
    if !path.is_dir() {
        return Ok(vec![(path.to_owned(), path.file_name().unwrap_or_default().into())]);
    }
    let (mut files, notices) = vision::photos_in(path)?;
    notices.iter().for_each(note);
    if is_saving {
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
