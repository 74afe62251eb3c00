//! Pascal VOC's XML: an `annotation` with a `size`, and an `object` for each box.

use std::collections::HashMap;

use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::Event;

use super::{Frame, Labels, Layout, Mark, Reading, originals_first};
use crate::data::survey::Survey;
use crate::data::{Notice, text};

/// Each element's text, by its path of lower-case names.
type Fields = HashMap<String, String>;

pub(super) fn read(survey: &Survey) -> Reading {
    let mut reading = Reading::new(Layout::Voc);
    // A file's own name is surer than the `filename` in it, which stays when both are renamed.
    let files = originals_first(survey.label_files(&["xml"]));
    let mut files = Vec::from_iter(files.into_iter().map(|file| (file, survey.namesake(file))));
    files.sort_by_key(|(_, namesake)| namesake.is_err());
    for (file, namesake) in files {
        let parsed =
            text::read(file).map_err(|error| error.to_string()).and_then(|text| parse(&text));
        let named = parsed.as_ref().ok().and_then(|(fields, _)| fields.get("filename"));
        let photo =
            namesake.or_else(|cause| named.map_or(Err(cause), |name| survey.find(name, file)));
        match (photo, parsed.and_then(|(fields, objects)| labels(&fields, &objects))) {
            (Ok(photo), Ok(labels)) => reading.add_single(photo, labels, file),
            (Ok(photo), Err(cause)) => reading.reject(&photo, file, cause),
            (Err(cause), Ok(_)) => reading.note(Notice::skipped(file, cause)),
            (Err(_), Err(cause)) => reading.note(Notice::skipped(file, cause)),
        }
    }
    reading
}

fn labels(fields: &Fields, objects: &[Fields]) -> Result<Labels, String> {
    let number = |fields: &Fields, path: &str| text::number(fields.get(path)?);
    let mark = |(object, position): (&Fields, usize)| {
        let name = object.get("name").filter(|name| !name.is_empty());
        let edges =
            ["xmin", "ymin", "xmax", "ymax"].map(|edge| number(object, &format!("bndbox/{edge}")));
        match (name, edges) {
            (Some(name), [Some(x0), Some(y0), Some(x1), Some(y1)]) => {
                Ok(Mark::between(name, [x0, y0, x1, y1]))
            }
            (Some(_), _) => Err(format!("object {position} needs four numbers in its `bndbox`")),
            (None, _) => Err(format!("object {position} has no `name`")),
        }
    };
    let frame = Frame::of(number(fields, "size/width"), number(fields, "size/height"));
    Ok(Labels::Boxes(objects.iter().zip(1..).map(mark).collect::<Result<_, _>>()?, frame))
}

/// The fields of the annotation, and those of each object.
fn parse(text: &str) -> Result<(Fields, Vec<Fields>), String> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    reader.config_mut().allow_dangling_amp = true;
    let (mut fields, mut objects) = (Fields::new(), Vec::<Fields>::new());
    let (mut open, mut content) = (Vec::new(), String::new());
    loop {
        match reader.read_event().map_err(|error| format!("the XML is damaged ({error})"))? {
            Event::Start(tag) => {
                open.push(tag.local_name().as_ref().to_lowercase());
                content.clear();
                match &open[..] {
                    [root] if root != "annotation" => return Err("the XML isn't Pascal VOC".into()),
                    [_, name] if name == "object" => objects.push(Fields::new()),
                    _ => {}
                }
            }
            Event::End(_) => {
                let value = std::mem::take(&mut content).trim().to_owned();
                match (&open[..], objects.last_mut()) {
                    ([_], _) => return Ok((fields, objects)),
                    ([_, _, _, _, _, ..], _) => None,
                    ([_, name, path @ ..], Some(object)) if name == "object" => {
                        object.insert(path.join("/"), value)
                    }
                    ([_, path @ ..], _) => fields.insert(path.join("/"), value),
                    ([], _) => None,
                };
                open.pop();
            }
            Event::Text(text) => content += &text.xml10_content(),
            Event::CData(text) => content += &text.xml10_content(),
            Event::GeneralRef(name) => {
                let written = format!("&{};", name.xml10_content());
                content += &unescape(&written).unwrap_or(written.as_str().into());
            }
            Event::Eof => return Err("the XML is cut short".into()),
            _ => {}
        }
    }
}
