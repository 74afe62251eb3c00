//! COCO's JSON, which is an object of three lists, and Create ML's, which is a list of photos.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::Value;

use super::{Frame, Labels, Layout, Mark, Reading, Record, originals_first};
use crate::data::survey::Survey;
use crate::data::{Notice, text};
use crate::geometry::Bounds;

/// As COCO, as Create ML with boxes, and as Create ML with classes.
pub(super) fn read(survey: &Survey, notices: &mut Vec<Notice>) -> [Reading; 3] {
    let [mut coco, mut boxes, mut classes] =
        [Layout::Coco, Layout::CreateMl, Layout::CreateMl].map(Reading::new);
    for file in originals_first(survey.label_files(&["json"])) {
        let parsed = text::read(file).map(|text| {
            if text.trim_start().starts_with('[') {
                let photos: Vec<CreateMl> = serde_json::from_str(&text)?;
                let has_classes = photos.iter().any(|photo| photo.class().is_some());
                let records = photos.iter().map(|photo| photo.record(has_classes));
                if has_classes { &mut classes } else { &mut boxes }
                    .add_listing(survey, file, records);
            } else {
                let (names, records) = serde_json::from_str::<Coco>(&text)?
                    .records(|cause| coco.note(Notice::fault(file, cause)));
                coco.declared.extend(names);
                coco.add_listing(survey, file, records);
            }
            Ok::<_, serde_json::Error>(())
        });
        match parsed {
            Ok(Ok(())) => {}
            Ok(Err(error)) if error.is_data() => {
                notices.push(Notice::skipped(
                    file,
                    format_args!("it isn't COCO or Create ML ({error})"),
                ));
            }
            Ok(Err(error)) => {
                notices.push(Notice::skipped(file, format_args!("the JSON is damaged ({error})")))
            }
            Err(error) => notices.push(Notice::skipped(file, error)),
        }
    }
    [coco, boxes, classes]
}

/// Writers differ on whether a number is quoted.
fn number(value: &Value) -> Option<f32> {
    text::number(&name(value)?)
}

fn name(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
        Value::Number(number) => Some(
            number
                .as_f64()
                .filter(|_| number.is_f64())
                .map_or(number.to_string(), |number| number.to_string()),
        ),
        _ => None,
    }
}

/// Its fields are taken as they come, so that one bad record spoils no other. Outlines aren't kept.
#[derive(Deserialize)]
struct Coco {
    images: Vec<Value>,
    annotations: Vec<Annotation>,
    categories: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotation {
    image_id: Value,
    category_id: Value,
    bbox: Value,
    iscrowd: Value,
}

impl Coco {
    /// The classes, and the photos. Records that belong to no photo are told to `complain`.
    fn records(self, mut complain: impl FnMut(String)) -> (Vec<String>, Vec<Record>) {
        let categories = Vec::from_iter(
            self.categories.iter().filter_map(|own| name(&own["id"]).zip(name(&own["name"]))),
        );
        let names = HashMap::<_, _>::from_iter(categories.iter().cloned());
        let mut marks = BTreeMap::<_, Vec<_>>::new();
        for annotation in &self.annotations {
            marks.entry(name(&annotation.image_id)).or_default().push(annotation);
        }
        let mut uses = HashMap::<_, usize>::new();
        self.images.iter().for_each(|image| *uses.entry(name(&image["id"])).or_default() += 1);
        let mut records = Vec::new();
        for (image, position) in self.images.iter().zip(1..) {
            let (id, Some(file)) = (name(&image["id"]), name(&image["file_name"])) else {
                complain(format!("image {position} has no `file_name`, and is left out"));
                continue;
            };
            let own =
                marks.get(&id).into_iter().flatten().map(|annotation| annotation.mark(&names));
            let frame = Frame::of(number(&image["width"]), number(&image["height"]));
            let labels = match id.is_some() && uses[&id] == 1 {
                true => own.collect::<Result<_, _>>().map(|marks| Labels::Boxes(marks, frame)),
                false => Err("it has no `id` of its own".into()),
            };
            records.push(Record { name: file, labels, part: None });
        }
        let strays: usize =
            marks.iter().filter(|(id, _)| !uses.contains_key(*id)).map(|(_, own)| own.len()).sum();
        if strays > 0 {
            complain(format!(
                "{strays} of its annotations are for images that it doesn't list, and are left out"
            ));
        }
        (categories.into_iter().map(|(_, name)| name).collect(), records)
    }
}

impl Annotation {
    fn mark(&self, names: &HashMap<String, String>) -> Result<Mark, String> {
        let label = name(&self.category_id).and_then(|id| names.get(&id));
        let label =
            label.ok_or_else(|| format!("the category {} isn't listed", self.category_id))?;
        let numbers: Option<Vec<f32>> =
            self.bbox.as_array().and_then(|values| values.iter().map(number).collect());
        let Some(&[x, y, width, height]) = numbers.as_deref() else {
            return Err("a `bbox` isn't four numbers".into());
        };
        let is_crowd = self.iscrowd == true || number(&self.iscrowd) == Some(1.0);
        Ok(Mark { is_crowd, ..Mark::new(label, Bounds::from_corner([x, y], [width, height])) })
    }
}

#[derive(Deserialize)]
struct CreateMl {
    #[serde(alias = "imagefilename", alias = "imageFilename", alias = "filename", alias = "path")]
    image: String,
    #[serde(alias = "annotation", alias = "label")]
    annotations: Value,
}

impl CreateMl {
    fn class(&self) -> Option<String> {
        name(self.annotations.get(0).unwrap_or(&self.annotations))
    }

    fn record(&self, has_classes: bool) -> Record {
        let mark = |own: &Value| {
            let [x, y, width, height] =
                ["x", "y", "width", "height"].map(|key| number(&own["coordinates"][key]));
            Some(Mark::new(&name(&own["label"])?, Bounds::from_centre([x?, y?], [width?, height?])))
        };
        let labels = if has_classes {
            self.class()
                .filter(|_| self.annotations.get(1).is_none())
                .map(Labels::Class)
                .ok_or("it needs exactly one class")
        } else {
            let marks = self.annotations.as_array().and_then(|all| all.iter().map(mark).collect());
            marks.map(|marks| Labels::Boxes(marks, Frame::Pixels)).ok_or(
                "each annotation needs a `label`, and `coordinates` of x, y, width and height",
            )
        };
        Record { name: self.image.clone(), labels: labels.map_err(str::to_owned), part: None }
    }
}
