//! Pascal VOC's XML: an `annotation` with a `size`, and an `object` for each box.

use super::{Document, Layout, Record};
use crate::data::labels::{BoxLabel, Frame, Labels};
use crate::data::syntax::numbers::Notation;
use crate::data::syntax::text;
use crate::data::syntax::xml::Element;
use crate::geometry::Bounds;

pub(super) fn read(root: &Element) -> Document {
    let side = |path| Notation::MachineWritten.parse(root.text(path)?).ok();
    let frame = Frame::of(side("size/width"), side("size/height"));
    let box_labels = root.all("object").zip(1..).map(|(object, position)| {
        box_label(object).map_err(|cause| format!("in object {position}, {cause}"))
    });
    let labels = box_labels.collect::<Result<_, _>>().and_then(|box_labels| {
        // Any other wrapper around the objects would make the photo pass for background.
        match root
            .children
            .iter()
            .find(|child| child.name != "object" && child.at("object").is_some())
        {
            Some(wrapper) => {
                Err(format!("its objects are inside `{}`, where Pascal VOC has none", wrapper.name))
            }
            None => Ok(Labels::of_boxes(box_labels, frame)),
        }
    });
    let filename = root.text("filename").map(str::to_owned);
    Document::new(Layout::Voc, vec![Record::of_sidecar(filename, labels)])
}

fn box_label(object: &Element) -> Result<BoxLabel, String> {
    let name = object.text("name").ok_or("there is no `name`")?;
    let edge = |edge: &str| {
        let text = object.at("bndbox").and_then(|bounds| bounds.text(edge));
        Notation::MachineWritten.parse(text.ok_or_else(|| format!("the `bndbox` has no `{edge}`"))?)
    };
    let bounds = Bounds::around(&[edge("xmin")?, edge("ymin")?, edge("xmax")?, edge("ymax")?])?;
    // CVAT keeps a turned box as it was before, with the angle among its attributes.
    let mut attributes =
        object.all("attributes").flat_map(|attributes| attributes.all("attribute"));
    let rotation = attributes.find(|attribute| attribute.text("name") == Some("rotation"));
    let degrees = rotation
        .and_then(|rotation| rotation.text("value"))
        .map_or(Ok(0.0), |text| Notation::MachineWritten.parse(text))?;
    let is_difficult = object.text("difficult").and_then(text::flag) == Some(true);
    Ok(BoxLabel::new(name, bounds.rotated(degrees)).flagged(is_difficult, false))
}
