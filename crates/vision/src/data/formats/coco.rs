//! COCO's JSON: lists of `images`, `annotations` and `categories`, which refer to each other by id.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Content, Document, Layout, Record};
use crate::data::SPLIT_NAMES;
use crate::data::labels::{BoxLabel, Frame, Labels};
use crate::data::syntax::json::{self, Fields};
use crate::geometry::Bounds;

/// One annotation. Its fields stay untyped, so that an error can name its photo. A segmentation is
/// large, and is parsed only if there is no box.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotation<'a> {
    image_id: Value,
    category_id: Value,
    bbox: Value,
    /// Detectron2's field: 0 for two corners, and 1 for COCO's usual corner and size.
    bbox_mode: Value,
    #[serde(borrow)]
    segmentation: Option<&'a RawValue>,
    iscrowd: Value,
    ignore: Value,
    attributes: Value,
    caption: Value,
}

pub(super) fn has_format(fields: &Fields<'_>) -> bool {
    let is_list = |key: &str| fields.get(key).is_some_and(|value| value.get().starts_with('['));
    is_list("images") && (is_list("annotations") || is_list("categories"))
}

/// Whether an item of a list is in COCO's format for a detector's results.
pub(super) fn is_result(item: &Value) -> bool {
    ["image_id", "category_id", "score"].iter().all(|key| item.get(key).is_some())
}

pub(super) fn read(fields: &Fields<'_>) -> Result<Content, String> {
    let annotations: Vec<Annotation<'_>> =
        fields.get("annotations").map_or(Ok(Vec::new()), |list| json::parse(list))?;
    if !fields.contains_key("annotations")
        && fields.values().any(|value| value.get().contains("\"image_id\""))
    {
        return Err("its list of annotations must be called `annotations`".into());
    }
    if !fields.contains_key("annotations")
        || annotations.first().is_some_and(|first| !first.caption.is_null())
    {
        return Ok(Content::Other(Some("holding no boxes or classes".into())));
    }
    let (classes, names) = categories(&json::field(fields, "categories")?)?;
    // Without any shapes, each annotation is the class of a whole photo.
    let is_for_boxes = annotations.is_empty()
        || annotations.iter().any(|one| !one.bbox.is_null() || one.segmentation.is_some());
    let mut by_image = HashMap::<_, Vec<_>>::new();
    for annotation in &annotations {
        by_image.entry(json::text(&annotation.image_id)).or_default().push(annotation);
    }
    let images = json::field(fields, "images")?;
    let mut uses = HashMap::<_, usize>::new();
    json::items(&images)
        .iter()
        .for_each(|image| *uses.entry(json::text(&image["id"])).or_default() += 1);
    let mut records = Vec::new();
    for (image, position) in json::items(&images).iter().zip(1..) {
        let name = json::text(&image["file_name"])
            .ok_or_else(|| format!("image {position} has no `file_name`"))?;
        let (id, side) = (json::text(&image["id"]), |key| json::number(image, key).ok());
        let mut labels =
            Labels { frame: Frame::of(side("width"), side("height")), ..Labels::default() };
        let mut add = |annotation: &&Annotation<'_>| {
            let label = json::text(&annotation.category_id).and_then(|id| names.get(&id));
            let label = label
                .ok_or_else(|| format!("the category {} isn't listed", annotation.category_id))?;
            if is_for_boxes {
                labels.box_labels.push(annotation.box_label(label)?)
            } else {
                labels.classes.push(label.clone())
            }
            Ok(())
        };
        let added = if id.is_some() && uses[&id] == 1 {
            by_image.get(&id).into_iter().flatten().try_for_each(&mut add)
        } else {
            Err("it has no `id` of its own".to_owned())
        };
        let part =
            ["split", "subset"].iter().find_map(|key| SPLIT_NAMES.exact(image[key].as_str()?));
        records.push(Record { part, ..Record::new(name, added.map(|()| Some(labels))) });
    }
    let strays: usize = by_image
        .iter()
        .filter(|(id, _)| !uses.contains_key(*id))
        .map(|(_, strays)| strays.len())
        .sum();
    if strays == annotations.len() && strays > 0 {
        return Err("no annotation's `image_id` is the `id` of one of its images".into());
    }
    let faults = (strays > 0).then(|| {
        format!("{strays} of its annotations are for images that it doesn't list, and are left out")
    });
    let document = Document::new(Layout::Coco, records);
    Ok(Content::Labels(Document {
        classes,
        is_for_boxes,
        faults: Vec::from_iter(faults),
        ..document
    }))
}

/// Returns the categories' names in order, and a map from their ids to their names.
fn categories(list: &Value) -> Result<(Vec<String>, HashMap<String, String>), String> {
    let (mut classes, mut names) = (Vec::new(), HashMap::new());
    for (category, position) in json::items(list).iter().zip(1..) {
        let named = json::text(&category["id"]).zip(json::text(&category["name"]));
        let (id, name) =
            named.ok_or_else(|| format!("category {position} needs an `id` and a `name`"))?;
        if let Some(other) = names.insert(id.clone(), name.clone()).filter(|other| *other != name) {
            return Err(format!(
                "the category id {id} is used twice, for `{other}` and for `{name}`; give each its own"
            ));
        }
        classes.push(name);
    }
    Ok((classes, names))
}

impl Annotation<'_> {
    fn box_label(&self, label: &str) -> Result<BoxLabel, String> {
        let bounds = match (&json::flat_numbers(&self.bbox)?[..], self.segmentation) {
            (corners @ [_, _, _, _], _) if self.bbox_mode == 0 => Bounds::around(corners)?,
            (&[x, y, width, height], _) => Bounds::from_corner([x, y], [width, height]),
            ([], Some(outline)) if outline.get().starts_with('[') && !self.bbox.is_string() => {
                Bounds::around(&json::flat_numbers(&json::parse(outline)?)?)
                    .map_err(|_| "an annotation has no `bbox`")?
            }
            _ => return Err("a `bbox` isn't four numbers".into()),
        };
        // CVAT keeps a turned box as it was before, with the angle among its attributes.
        let is_turned =
            !self.attributes["rotation"].is_null() && !json::items(&self.bbox).is_empty();
        let degrees = if is_turned { json::number(&self.attributes, "rotation")? } else { 0.0 };
        let is_difficult =
            json::is_set(&self.ignore) || json::is_set(&self.attributes["difficult"]);
        Ok(BoxLabel::new(label, bounds.rotated(degrees))
            .flagged(is_difficult, json::is_set(&self.iscrowd)))
    }
}
