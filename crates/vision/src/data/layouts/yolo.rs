//! YOLO's text: a line for each box, with its class's number, its centre and its size as shares.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use yaml_rust2::parser::{Event, Parser};

use super::{Frame, Labels, Layout, Mark, Reading};
use crate::data::survey::{File, Survey};
use crate::data::{Notice, text};
use crate::geometry::Bounds;
use crate::malformed;

/// What a data set says of its label files.
#[derive(Default, PartialEq)]
struct Legend {
    names: BTreeMap<usize, String>,
    /// Whether further numbers on a line are key points. Otherwise the line is an outline.
    has_key_points: bool,
}

pub(super) fn read(survey: &Survey) -> Reading {
    let mut reading = Reading::new(Layout::Yolo);
    let files = survey.label_files(&["txt"]).filter(|file| !is_list_of_names(file));
    let files = Vec::from_iter(files.map(|file| (file, survey.namesake(file), text::read(file))));
    let is_numbers =
        |text: &str| text.split_whitespace().take(5).filter_map(text::number).count() == 5;
    // Captions are text files beside photos too.
    if !files.iter().any(|(_, photo, text)| photo.is_ok() && text.as_deref().is_ok_and(is_numbers))
    {
        return reading;
    }
    let legends = legends(survey, &mut reading);
    let blank = Legend::default();
    for (file, photo, text) in files {
        // The nearest, so that two data sets can lie side by side.
        let nearest =
            file.ancestors().find_map(|folder| legends.get(folder)).or(legends.values().next());
        let legend = nearest.map_or(&blank, |(_, legend)| legend);
        match (photo, text) {
            (Ok(photo), Ok(text)) => match marks(&text, legend) {
                Ok(marks) => reading.add_single(photo, Labels::Boxes(marks, Frame::Shares), file),
                Err(cause) => reading.reject(&photo, file, cause),
            },
            (Ok(photo), Err(error)) => reading.reject(&photo, file, error),
            (Err(cause), Ok(text)) if is_numbers(&text) => {
                reading.note(Notice::skipped(file, cause))
            }
            (Err(_), _) => {}
        }
    }
    reading
}

fn marks(text: &str, legend: &Legend) -> Result<Vec<Mark>, String> {
    let lines =
        text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty() && !line.starts_with('#'));
    lines
        .map(|(line, number)| mark(line, legend).map_err(|cause| format!("line {number} {cause}")))
        .collect()
}

fn mark(line: &str, legend: &Legend) -> Result<Mark, String> {
    let numbers: Option<Vec<f32>> =
        line.split_whitespace().map(|word| text::number(word.trim_end_matches(','))).collect();
    let (class, bounds) = match numbers.as_deref() {
        // A sixth number is a confidence.
        Some(&[class, x, y, width, height, ref rest @ ..])
            if rest.len() < 2 || legend.has_key_points =>
        {
            (class, Bounds::from_centre([x, y], [width, height]))
        }
        Some(&[class, ref points @ ..]) if points.len() >= 6 && points.len() % 2 == 0 => {
            let along = |axis: usize| points[axis..].iter().step_by(2).copied();
            let [[xmin, xmax], [ymin, ymax]] = [0, 1].map(|axis| {
                [along(axis).fold(f32::MAX, f32::min), along(axis).fold(f32::MIN, f32::max)]
            });
            (class, Bounds { xmin, ymin, xmax, ymax })
        }
        _ => return Err("isn't a class's number and four more".into()),
    };
    if bounds.extent().iter().any(|&side| side > 2.0) {
        return Err("is in pixels, not shares of the photo's sides".into());
    }
    let is_whole = class >= 0.0 && class.fract() == 0.0;
    match legend.names.get(&(class as usize)) {
        Some(name) if is_whole => Ok(Mark::new(name, bounds)),
        None if is_whole && legend.names.is_empty() => Ok(Mark::new(&class.to_string(), bounds)),
        _ => Err(format!("has the class {class}, which isn't listed")),
    }
}

fn is_list_of_names(file: &Path) -> bool {
    ["names", "labels"].contains(&&*text::extension(file))
        || ["classes.txt", "_classes.txt", "labels.txt", "names.txt", "predefined_classes.txt"]
            .contains(&&*text::name(file))
}

/// By folder, each with its file.
fn legends<'a>(
    survey: &'a Survey,
    reading: &mut Reading,
) -> BTreeMap<&'a Path, (&'a File, Legend)> {
    let lists = survey.documents(&["txt", "names", "labels"]).filter(|file| is_list_of_names(file));
    let mut legends = BTreeMap::<&Path, (&File, Legend)>::new();
    for file in survey.documents(&["yaml", "yml"]).chain(lists) {
        let legend = text::read(file).map_err(|error| error.to_string()).and_then(|text| {
            match is_list_of_names(file) {
                true => Ok(Legend {
                    names: (0..)
                        .zip(text.trim().lines().map(|name| name.trim().to_owned()))
                        .collect(),
                    ..Legend::default()
                }),
                false => from_yaml(&text),
            }
        });
        match (legend, file.parent()) {
            (Ok(mut legend), Some(folder)) if !legend.names.is_empty() => {
                legend.names.retain(|_, name| !name.is_empty());
                reading.declared.extend(legend.names.values().cloned());
                match legends.get(folder) {
                    Some((first, own)) if own.names != legend.names => {
                        let message = format!(
                            "{} and {} name the classes differently; remove one",
                            first.display(),
                            file.display()
                        );
                        reading.conflict.get_or_insert(malformed(message));
                    }
                    Some(_) => {}
                    None => _ = legends.insert(folder, (file, legend)),
                }
            }
            (Err(cause), _) => reading.note(Notice::skipped(file, cause)),
            _ => {}
        }
    }
    if legends.is_empty() {
        reading.note(Notice::remark(
            &survey.root,
            "it has no data.yaml or classes.txt, so the classes are named by their numbers",
        ));
    }
    legends
}

/// Its `names` are a list, or a map from numbers. It is read as events, so aliases can't blow it up.
fn from_yaml(text: &str) -> Result<Legend, String> {
    // The texts directly inside each top-level key's value, and whether that is a map.
    let mut values = HashMap::<String, (bool, Vec<String>)>::new();
    let (mut parser, mut depth, mut key) = (Parser::new_from_str(text), 0, None);
    loop {
        let (event, _) =
            parser.next_token().map_err(|error| format!("the YAML is damaged ({error})"))?;
        let is_map = matches!(event, Event::MappingStart(..));
        match (event, depth, &key) {
            (Event::StreamEnd, ..) => break,
            (Event::MappingStart(..) | Event::SequenceStart(..), ..) => {
                depth += 1;
                values.extend(
                    key.clone().filter(|_| depth == 2).map(|key| (key, (is_map, Vec::new()))),
                );
            }
            (Event::MappingEnd | Event::SequenceEnd, ..) => {
                depth -= 1;
                key = key.filter(|_| depth > 1);
            }
            (Event::Scalar(text, ..), 1, None) => key = Some(text),
            (Event::Scalar(..) | Event::Alias(_), 1, Some(_)) => key = None,
            (Event::Scalar(text, ..), 2, Some(key)) => {
                values.entry(key.clone()).or_default().1.push(text)
            }
            _ => {}
        }
    }
    let names = match values.remove("names").unwrap_or_default() {
        (false, names) => Some((0..).zip(names).collect()),
        (true, pairs) => pairs
            .as_chunks()
            .0
            .iter()
            .map(|[number, name]| Some((number.parse().ok()?, name.clone())))
            .collect(),
    };
    let names = names.ok_or("its `names` must be a list, or a map from numbers")?;
    Ok(Legend { names, has_key_points: values.contains_key("kpt_shape") })
}
