//! YOLO: a text file of boxes for each photo (`lines`), whose classes are numbers in a list (`names`).
//! Ultralytics' `data.yaml` declares those names and the splits (`manifest`).

mod lines;
mod manifest;
mod names;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

pub(super) use lines::starts_as_labels;
use lines::{Extras, Line};
pub(in crate::data) use manifest::{Manifest, Place};
use names::Names;

use super::recognise::text_of;
use super::{Content, Document, Input, Layout, Record, evidence};
use crate::data::files::{File, paths};
use crate::data::labels::{BoxLabel, Frame, Labels};
use crate::data::syntax::text::Text;

/// What a data set says of its label files.
#[derive(Clone, Default)]
struct Legend {
    names: Names,
    has_key_points: bool,
}

/// Whether a file's name is that of a `data.yaml` or a list of classes, which hold no labels themselves.
pub(super) fn is_declaration(file: &Path) -> bool {
    Manifest::may_be(file) || names::may_be(file)
}

/// Reads the text files that are named after photos. If none of them starts as YOLO's do, they are
/// something else, such as captions.
pub(super) fn read_all(
    files: Vec<(Input<'_>, Text)>,
    manifests: &[Manifest],
) -> Vec<(File, Content)> {
    let is_labels = |(input, text): &&(Input<'_>, Text)| {
        let is_placed = || {
            input.finder.sidecar_photo().is_ok()
                || input.file.ancestors().any(|folder| paths::name(folder) == "labels")
        };
        starts_as_labels(&text.content) && is_placed()
    };
    // If all are empty, no photo has a box.
    let is_blank = files.iter().all(|(_, text)| text.content.trim().is_empty());
    let Some((first, _)) = files.iter().find(is_labels).or(files.first().filter(|_| is_blank))
    else {
        let other = |(input, text): &(Input<'_>, Text)| {
            (input.file.clone(), evidence::in_unknown(input, &text.content))
        };
        return files.iter().map(other).collect();
    };
    let parsed =
        Vec::from_iter(files.iter().map(|(_, text)| {
            text.problem.clone().map_or_else(|| lines::parse(&text.content), Err)
        }));
    let all = || parsed.iter().flatten().flatten();
    let legends = match legends(first, manifests, &all().map(|line| line.class).collect()) {
        Ok(legends) => legends,
        Err((file, cause)) => return vec![(file, Content::Damaged(cause))],
    };
    let (extras, blank) = (Extras::of(all()), Legend::default());
    let mut declared = Vec::from_iter(legends.iter());
    declared.sort_by_key(|(folder, _)| *folder);
    let mut classes =
        Vec::from_iter(declared.iter().flat_map(|(_, legend)| legend.names.values().cloned()));
    let only = declared
        .first()
        .map(|(_, legend)| *legend)
        .filter(|first| declared.iter().all(|(_, other)| other.names == first.names));
    let read = |((input, _), lines): (&(Input<'_>, Text), &Result<Vec<Line>, String>)| {
        // The nearest list of classes applies, so that two data sets can lie side by side.
        let legend = match input.file.ancestors().find_map(|folder| legends.get(folder)).or(only) {
            None if !legends.is_empty() => {
                Err("several lists of classes could be its own; put the right one beside it"
                    .to_owned())
            }
            legend => Ok(legend.unwrap_or(&blank)),
        };
        let box_labels = lines.clone().and_then(|lines| box_labels(&lines, legend?, extras));
        let record = Record::of_sidecar(
            None,
            box_labels.map(|box_labels| Labels::of_boxes(box_labels, Frame::Normalized)),
        );
        let choices = legends
            .is_empty()
            .then(|| "classes named by their numbers, with no data.yaml or classes.txt".to_owned());
        let document = Document {
            classes: std::mem::take(&mut classes),
            choices,
            ..Document::new(Layout::Yolo, vec![record])
        };
        (input.file.clone(), Content::Labels(document))
    };
    files.iter().zip(&parsed).map(read).collect()
}

fn box_labels(lines: &[Line], legend: &Legend, extras: Extras) -> Result<Vec<BoxLabel>, String> {
    let box_label = |line: &Line| {
        let bounds = line.bounds(if legend.has_key_points { Extras::Ignored } else { extras })?;
        match legend.names.get(&line.class) {
            Some(name) => Ok(BoxLabel::new(name, bounds)),
            None if legend.names.is_empty() => Ok(BoxLabel::new(&line.class.to_string(), bounds)),
            None => Err(format!("has the class {}, which isn't listed", line.class)),
        }
    };
    lines
        .iter()
        .map(|line| box_label(line).map_err(|cause| format!("line {} {cause}", line.number)))
        .collect()
}

/// Finds each folder's list of classes. A `data.yaml` overrides any other list, as it does for
/// Ultralytics.
fn legends<'a>(
    input: &Input<'a>,
    manifests: &'a [Manifest],
    used: &BTreeSet<usize>,
) -> Result<HashMap<&'a Path, Legend>, (File, String)> {
    let named = manifests.iter().filter(|manifest| !manifest.names.is_empty());
    let mut found = Vec::from_iter(named.map(|manifest| {
        (
            &manifest.file,
            Legend { names: manifest.names.clone(), has_key_points: manifest.has_key_points },
        )
    }));
    if found.is_empty() {
        for file in input.inventory.documents.iter().filter(|file| names::may_be(file)) {
            let text = text_of(file, input.inventory, input.options).and_then(Text::checked);
            // A photo may be called `labels.jpg`.
            let is_sidecar = input.inventory.finder(file).sidecar_photo().is_ok();
            let parse = |text: String| match (text.trim().is_empty(), is_sidecar) {
                (true, false) => Err("it is empty".to_owned()),
                (_, true) if starts_as_labels(&text) => Ok(Names::new()),
                _ => names::parse(&text, used),
            };
            let names = text.and_then(parse).map_err(|cause| (file.clone(), cause))?;
            let has_key_points = manifests.iter().any(|manifest| manifest.has_key_points);
            found.extend((!names.is_empty()).then_some((file, Legend { names, has_key_points })));
        }
    }
    let mut by_folder = HashMap::<&Path, (&File, Legend)>::new();
    for (file, legend) in found {
        let (first, kept) = by_folder
            .entry(file.parent().unwrap_or(file))
            .or_insert_with(|| (file, legend.clone()));
        if kept.names != legend.names {
            return Err((
                file.clone(),
                format!("it names the classes otherwise than {} does; remove one", first.display()),
            ));
        }
    }
    Ok(by_folder.into_iter().map(|(folder, (_, legend))| (folder, legend)).collect())
}
