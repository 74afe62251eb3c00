//! Telling whether a document in a format that we don't know may hold labels.

use std::collections::HashSet;

use super::{Content, Input};
use crate::data::SPLIT_NAMES;
use crate::data::files::paths;
use crate::data::syntax::numbers::is_number;
use crate::data::syntax::text::{self, excerpt};

/// A file shows what it is within this many bytes.
const SAMPLE_BYTES: usize = 1 << 20;
/// Keys and headings that only labels have. They are compared by their letters alone.
const BOX_WORDS: [&str; 12] = [
    "annotation",
    "annotations",
    "bbox",
    "bboxes",
    "bndbox",
    "boundingbox",
    "boundingboxes",
    "boxes",
    "xmin",
    "polygon",
    "shapes",
    "regions",
];
/// Keys and headings that suggest labels, if the file is also about a photo.
const CLASS_WORDS: [&str; 11] = [
    "label",
    "labels",
    "class",
    "classes",
    "classname",
    "category",
    "categories",
    "objects",
    "object",
    "tags",
    "points",
];
const DELIMITERS: [char; 13] = ['"', '\'', '<', '>', ',', ';', '\t', '|', '\n', '[', ']', '{', '}'];

pub(super) const UNKNOWN_SPLITS: &str = "it may give the photos' splits, in a form that isn't read; list them in train.txt and test.txt";

pub(super) fn in_unknown(input: &Input<'_>, text: &str) -> Content {
    let end = (0..=SAMPLE_BYTES.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    let (text, extension) = (&text[..end.unwrap_or(0)], paths::extension(input.file));
    let is_sidecar = input.finder.sidecar_photo().is_ok();
    let is_lines =
        !["xml", "json", "jsonl", "ndjson", "manifest", "yaml", "yml", "csv", "tsv", "tab"]
            .contains(&&*extension);
    let name = input.file.file_name().unwrap_or_default().to_string_lossy();
    if SPLIT_NAMES.is_about_splits(&name) && !is_sidecar {
        return Content::Unknown(UNKNOWN_SPLITS.into());
    }
    let is_named_for_boxes = paths::words(&name).iter().any(|word| BOX_WORDS.contains(&&**word));
    let sign = match (is_lines, is_sidecar) {
        (true, true) => in_caption(text),
        (true, false) => {
            in_note(input, text).or_else(|| has_box(text).filter(|_| is_named_for_boxes))
        }
        (false, true) => has_word(text, &[&BOX_WORDS[..], &CLASS_WORDS].concat())
            .or_else(|| has_box(text).filter(|_| extension.ends_with("sv"))),
        (false, false) => names_photos(input, text).or_else(|| has_word(text, &BOX_WORDS)),
    };
    match sign {
        Some(sign) => {
            Content::Unknown(format!("{sign}; save its labels as CSV, COCO, Pascal VOC or YOLO"))
        }
        None => Content::Other((!is_lines).then(|| "holding no labels".into())),
    }
}

/// Looks for signs of labels in a sidecar text file. A caption is a sentence, while labels are
/// numbers or a single word.
fn in_caption(text: &str) -> Option<String> {
    let is_word = text.split_whitespace().count() == 1;
    has_box(text).or_else(|| {
        is_word.then(|| format!("it may hold its photo's class, {}", excerpt(text.trim())))
    })
}

/// Looks for signs of labels in any other text file. A note may mention a photo, but labels do so
/// on most lines.
fn in_note(input: &Input<'_>, text: &str) -> Option<String> {
    let lines = Vec::from_iter(text::lines(text).map(|(_, line)| line));
    let names = lines.iter().filter_map(|line| {
        line.split([' ', '\t', ',', ';']).find(|word| paths::is_photo_name(word))
    });
    let names = Vec::from_iter(names);
    let has_boxes = !names.is_empty() && has_box(text).is_some();
    (has_boxes || names.len() > 1 && 2 * names.len() > lines.len())
        .then(|| names_photos(input, &names.join("\n")))?
}

pub(super) fn has_box(text: &str) -> Option<String> {
    let numbers = |line: &str| {
        line.split([' ', '\t', ',', ';', '(', ')']).filter(|word| is_number(word)).count()
    };
    let (number, _) = text::lines(text).find(|(_, line)| numbers(line) >= 4)?;
    Some(format!("line {number} seems to hold a box, in a format that isn't read"))
}

fn tokens(text: &str) -> impl Iterator<Item = &str> {
    text.split(DELIMITERS).map(str::trim).filter(|token| !token.is_empty())
}

fn has_word(text: &str, words: &[&str]) -> Option<String> {
    let letters = |token: &str| {
        String::from_iter(token.chars().filter(|c| c.is_alphanumeric())).to_lowercase()
    };
    let word = tokens(text).find(|token| token.len() < 20 && words.contains(&&*letters(token)))?;
    Some(format!("it has `{word}`, so it seems to hold labels, in a format that isn't read"))
}

fn names_photos(input: &Input<'_>, text: &str) -> Option<String> {
    let mut seen = HashSet::new();
    let names =
        Vec::from_iter(tokens(text).filter(|token| !is_number(token) && seen.insert(*token)));
    let mut here = names.iter().filter(|name| input.finder.is_photo(name));
    // One plain word may be a photo's name by chance.
    match (here.next(), here.next()) {
        (Some(first), second) if second.is_some() || paths::is_photo_name(first) => Some(format!(
            "it names photos, such as {}, in a format that isn't read",
            excerpt(first)
        )),
        _ => None,
    }
}
