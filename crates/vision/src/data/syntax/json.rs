//! JSON as its writers vary: with numbers in quotes, and with Python's spelling in a cell.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::numbers::Notation;
use super::yaml;

/// An object whose values are yet to be parsed, so that a large file is never held as one tree.
pub(in crate::data) type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub(in crate::data) enum Top<'a> {
    Object(Fields<'a>),
    /// An array, or the lines of a JSON Lines file.
    List(Vec<&'a RawValue>),
}

pub(in crate::data) fn top(text: &str) -> Result<Top<'_>, String> {
    let values = serde_json::Deserializer::from_str(text).into_iter();
    let values: Vec<&RawValue> = values.collect::<Result<_, _>>().map_err(damaged)?;
    Ok(match values[..] {
        [] => return Err("it is empty".into()),
        [only] if only.get().starts_with('{') => Top::Object(parse(only)?),
        [only] if only.get().starts_with('[') => Top::List(parse(only)?),
        _ => Top::List(values),
    })
}

pub(in crate::data) fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Result<T, String> {
    serde_json::from_str(value.get()).map_err(damaged)
}

/// The tree of one of an object's values, or null if it has no such key.
pub(in crate::data) fn field(fields: &Fields<'_>, key: &str) -> Result<Value, String> {
    fields.get(key).map_or(Ok(Value::Null), |value| parse(value))
}

fn damaged(error: serde_json::Error) -> String {
    let cause = if error.is_eof() { "cut short" } else { "damaged" };
    format!("the JSON is {cause} ({error})")
}

/// The list or the map in a table's cell. Python prints one with single quotes, which is YAML.
pub(in crate::data) fn in_cell(cell: &str) -> Option<Value> {
    if !cell.starts_with(['[', '{']) || !cell.ends_with([']', '}']) {
        return None;
    }
    serde_json::from_str(cell).ok().or_else(|| yaml::parse(cell).ok())
}

/// A string or a number as trimmed text, unless that is empty.
pub(in crate::data) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
        // Without the `.0` that some writers put after an id.
        Value::Number(number) if number.is_f64() => {
            number.as_f64().map(|number| number.to_string())
        }
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(truth) => Some(truth.to_string()),
        _ => None,
    }
}

/// The number under a key.
pub(in crate::data) fn number(object: &Value, key: &str) -> Result<f32, String> {
    as_number(&object[key]).map_err(|cause| format!("`{key}` {cause}"))
}

pub(in crate::data) fn as_number(value: &Value) -> Result<f32, String> {
    let text = text(value).ok_or("has no number")?;
    // NumPy prints one as `np.float64(2.5)`.
    let wrapped =
        text.strip_prefix("np.").and_then(|call| call.split_once('(')?.1.strip_suffix(')'));
    Notation::MachineWritten
        .parse(wrapped.unwrap_or(&text))
        .map_err(|cause| format!("can't be read: {cause}"))
}

/// The numbers under these keys.
pub(in crate::data) fn numbers<const N: usize>(
    object: &Value,
    keys: [&str; N],
) -> Result<[f32; N], String> {
    let mut numbers = [0.0; N];
    for (slot, key) in numbers.iter_mut().zip(keys) {
        *slot = number(object, key)?;
    }
    Ok(numbers)
}

/// All the numbers of a list, or of a list of lists.
pub(in crate::data) fn flat_numbers(list: &Value) -> Result<Vec<f32>, String> {
    let flat = items(list).iter().flat_map(one_or_many);
    flat.map(|item| as_number(item).map_err(|cause| format!("a coordinate {cause}"))).collect()
}

/// The items of a list. Any other value has none.
pub(in crate::data) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The items of a list, or any other value by itself.
pub(in crate::data) fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub(in crate::data) fn is_set(flag: &Value) -> bool {
    text(flag).and_then(|text| super::text::flag(&text)) == Some(true)
}
