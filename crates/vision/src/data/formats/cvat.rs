//! CVAT's XML: an `image` with shapes and tags for each photo, or a `track` for each object in a video.

use std::collections::BTreeMap;

use super::{Document, Layout, Record};
use crate::data::SPLIT_NAMES;
use crate::data::labels::{Frame, Labels};
use crate::data::syntax::numbers::Notation;
use crate::data::syntax::xml::Element;
use crate::geometry::Bounds;

pub(super) fn has_format(root: &Element) -> bool {
    root.at("meta").is_some()
        || root
            .children
            .iter()
            .any(|child| child.attribute("name").or(child.attribute("label")).is_some())
}

/// Reads a document. `photos` is how many photos the data has.
pub(super) fn read(root: &Element, photos: usize) -> Document {
    // The subject of an export is a task, a job or a project.
    let subjects = || root.all("meta").flat_map(|meta| &meta.children);
    let labels =
        subjects().flat_map(|subject| subject.all("labels")).flat_map(|labels| labels.all("label"));
    let classes = labels.filter_map(|label| label.text("name")).map(str::to_owned).collect();
    let subset = subjects().find_map(|subject| subject.text("subset"));
    let size = root.all("meta").chain(subjects()).find_map(|parent| parent.at("original_size"));
    let side = |name| size?.text(name)?.parse().ok();

    let mut records = Vec::from_iter(root.all("image").map(|image| {
        let side = |name| number(image, name).ok();
        let shapes = image.children.iter().map(|shape| (shape.attribute("label"), shape));
        let frame = Frame::of(side("width"), side("height"));
        record(
            image.attribute("name").unwrap_or_default(),
            image.attribute("subset"),
            frame,
            shapes,
        )
    }));
    let mut frames = BTreeMap::<_, Vec<_>>::new();
    for track in root.all("track") {
        for shape in track.children.iter().filter(|shape| shape.name != "attribute") {
            let name = format!("frame_{:0>6}", shape.attribute("frame").unwrap_or_default());
            frames
                .entry((track.attribute("subset"), name))
                .or_default()
                .push((track.attribute("label"), shape));
        }
    }
    // A frame that no track touches has nothing in it. There can't be more frames than photos.
    let setting = |name| subjects().find_map(|subject| subject.text(name)?.parse::<usize>().ok());
    if !frames.is_empty() && frames.keys().all(|(subset, _)| subset.is_none()) {
        let (start, count) =
            (setting("start_frame").unwrap_or(0), setting("size").unwrap_or(0).min(photos));
        for number in start..start.saturating_add(count) {
            frames.entry((None, format!("frame_{number:06}"))).or_default();
        }
    }
    let frame = Frame::of(side("width"), side("height"));
    records.extend(
        frames.into_iter().map(|((subset, name), shapes)| record(&name, subset, frame, shapes)),
    );
    records.iter_mut().for_each(|record| {
        record.part = record.part.or(subset.and_then(|subset| SPLIT_NAMES.mentioned_in(subset)))
    });
    Document { classes, ..Document::new(Layout::Cvat, records) }
}

/// In a project, each subset's photos have a folder of their own, and their names may repeat.
fn record<'a>(
    name: &str,
    subset: Option<&str>,
    frame: Frame,
    shapes: impl IntoIterator<Item = (Option<&'a str>, &'a Element)>,
) -> Record {
    let mut labels = Labels { frame, ..Labels::default() };
    // A track marks the frame in which its object has gone.
    let mut visible =
        shapes.into_iter().filter(|(_, shape)| shape.attribute("outside") != Some("1"));
    let added = visible.try_for_each(|(label, shape)| {
        let label = label.ok_or_else(|| format!("a `{}` has no `label`", shape.name))?;
        match &*shape.name {
            "tag" => labels.classes.push(label.to_owned()),
            _ => labels.add_shape(label, bounds(shape)?),
        }
        Ok(())
    });
    let name = subset.map_or(name.to_owned(), |subset| format!("{subset}/{name}"));
    Record {
        part: subset.and_then(|subset| SPLIT_NAMES.mentioned_in(subset)),
        ..Record::new(name, added.map(|()| Some(labels)))
    }
}

fn bounds(shape: &Element) -> Result<Option<Bounds>, String> {
    let pair = |[x, y]: [&str; 2]| Ok::<_, String>([number(shape, x)?, number(shape, y)?]);
    let degrees = shape.attribute("rotation").map_or(Ok(0.0), |_| number(shape, "rotation"))?;
    Ok(Some(match &*shape.name {
        "box" => Bounds::around(&[pair(["xtl", "ytl"])?, pair(["xbr", "ybr"])?].concat())?
            .rotated(degrees),
        "ellipse" => Bounds::of_ellipse(pair(["cx", "cy"])?, pair(["rx", "ry"])?, degrees),
        "mask" => Bounds::from_corner(pair(["left", "top"])?, pair(["width", "height"])?),
        "polygon" => {
            let coordinates = shape.attribute("points").unwrap_or_default().split([',', ';']);
            Bounds::around(
                &coordinates
                    .map(|text| Notation::Point.parse(text))
                    .collect::<Result<Vec<_>, _>>()?,
            )?
        }
        "cuboid" => {
            let corners = ["tl1", "bl1", "tr1", "br1", "tl2", "bl2", "tr2", "br2"];
            let corners =
                corners.iter().map(|corner| pair([&format!("x{corner}"), &format!("y{corner}")]));
            Bounds::around(&corners.collect::<Result<Vec<_>, _>>()?.concat())?
        }
        "points" | "polyline" | "skeleton" => return Ok(None),
        other => return Err(format!("CVAT has no shape `{other}`")),
    }))
}

fn number(element: &Element, attribute: &str) -> Result<f32, String> {
    let text = element.attribute(attribute);
    Notation::MachineWritten
        .parse(text.ok_or_else(|| format!("a `{}` has no `{attribute}`", element.name))?)
}
