//! `predict`.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use overdub::vision::{self, Bounds, Model, Picture, Prediction, Scores};
use overdub::{Error, ErrorKind, Result};
use serde::{Serialize, Serializer};

use crate::{Job, note};

impl Job {
    /// A file that fails is reported, and the rest still get their turn.
    pub(crate) fn predict(
        &self,
        model: &Model,
        paths: &[PathBuf],
        draw: Option<&Path>,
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
            match photos(path, draw) {
                Ok(found) => found.into_iter().for_each(|(file, name)| {
                    files.push(file);
                    names.push(name);
                }),
                Err(error) => fail(error),
            }
        }
        let mut gallery = draw.map(|folder| Gallery::new(folder, &files)).transpose()?;
        for ((file, name), prediction) in files.iter().zip(names).zip(model.predict_files(&files)) {
            match prediction {
                Ok(prediction) => {
                    self.print(
                        &Line::new(file, &prediction),
                        format_args!("{}: {prediction}", file.display()),
                    )?;
                    gallery
                        .iter_mut()
                        .try_for_each(|gallery| gallery.add(file, &name, &prediction))
                        .unwrap_or_else(&mut fail);
                }
                Err(error) => fail(error),
            }
        }
        Ok(status)
    }
}

/// A file, or the photos in a folder but for those drawn there. Each comes with its path from that folder.
fn photos(path: &Path, draw: Option<&Path>) -> Result<Vec<(PathBuf, PathBuf)>> {
    if !path.is_dir() {
        return Ok(vec![(path.to_owned(), path.file_name().unwrap_or_default().into())]);
    }
    let (mut files, notices) = vision::photos_in(path)?;
    notices.iter().for_each(note);
    let inside = |draw: &Path| {
        Some(path.join(draw.canonicalize().ok()?.strip_prefix(path.canonicalize().ok()?).ok()?))
    };
    if let Some(drawn) = draw.and_then(inside).filter(|drawn| drawn != path) {
        files.retain(|file| !file.starts_with(&drawn));
    }
    if files.is_empty() {
        return Err(Error::new(ErrorKind::Io, "it holds no photos").in_file(path));
    }
    Ok(files
        .iter()
        .map(|file| (file.clone(), file.strip_prefix(path).unwrap_or(file).to_owned()))
        .collect())
}

/// Where `--draw` saves its pictures.
struct Gallery {
    folder: PathBuf,
    /// The names that this run has used, in lower case since some file systems don't tell that apart.
    taken: HashSet<String>,
}

impl Gallery {
    fn new(folder: &Path, originals: &[PathBuf]) -> Result<Self> {
        let real = fs::create_dir_all(folder)
            .and_then(|()| folder.canonicalize())
            .map_err(|error| Error::from(error).in_file(folder))?;
        if originals
            .iter()
            .any(|file| file.canonicalize().is_ok_and(|file| file.starts_with(&real)))
        {
            let message =
                "it holds the photos themselves, which drawing could replace; give a new folder";
            return Err(Error::new(ErrorKind::Io, message).in_file(folder));
        }
        Ok(Self { folder: folder.to_owned(), taken: HashSet::new() })
    }

    /// A PNG stays one, and anything else becomes a JPEG. A name that is taken gets a number.
    fn add(&mut self, file: &Path, name: &Path, prediction: &Prediction<'_>) -> Result<()> {
        let is_kept = |own: &&str| ["png", "jpg", "jpeg"].contains(&&*own.to_lowercase());
        let extension =
            name.extension().and_then(|own| own.to_str()).filter(is_kept).unwrap_or("jpg");
        let stem = name.file_stem().unwrap_or_default().to_string_lossy();
        let numbered = (2..).map(|number| format!("{stem}-{number}.{extension}"));
        let mut names = [format!("{stem}.{extension}")]
            .into_iter()
            .chain(numbered)
            .map(|own| name.with_file_name(own));
        let out = self.folder.join(
            names
                .find(|own| self.taken.insert(own.to_string_lossy().to_lowercase()))
                .unwrap_or_default(),
        );
        out.parent()
            .map(fs::create_dir_all)
            .transpose()
            .map_err(|error| Error::from(error).in_file(&out))?;
        Picture::open(file)?.annotated(prediction).save(out)
    }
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
