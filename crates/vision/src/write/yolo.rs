//! YOLO's text: a line for each box, with its class's number, and its normalised centre and size.
//! It has no scores, because Ultralytics and labelImg both refuse a sixth number.

use serde_json::Value;

use super::record::{Object, Record};

pub(super) fn text(record: &Record<'_>) -> String {
    let sides = [record.size.width, record.size.height].map(f64::from);
    let shares = |[x, y]: [f64; 2]| [x / sides[0], y / sides[1]];
    let line = |object: &Object<'_>| {
        let ([x, y], [width, height]) = (shares(object.centre()), shares(object.extent()));
        format!("{} {x:.6} {y:.6} {width:.6} {height:.6}\n", object.class)
    };
    record.objects.iter().map(line).collect()
}

/// Ultralytics' description of a data set. It has no `train` or `val`, since the photos are in no split.
pub(super) fn data_yaml(classes: &[String]) -> String {
    // A JSON string is a quoted YAML string too, so that `no` and `1.0` stay text in any YAML version.
    let entry =
        |(number, class): (usize, &String)| format!("  {number}: {}\n", Value::from(&**class));
    format!("names:\n{}", String::from_iter(classes.iter().enumerate().map(entry)))
}
