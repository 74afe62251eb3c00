//! YAML as a tree. Scalars stay as they were typed, so the names `no`, `007` and `1.0` are still those.

use std::collections::HashMap;

use serde_json::{Map, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use super::MAX_DEPTH;

/// How much anchors and aliases may copy, in values and bytes. A few lines of them can stand for billions.
const MAX_COPIED: usize = 1 << 20;

/// The first document of a text. An empty one is null.
pub(in crate::data) fn parse(text: &str) -> Result<Value, String> {
    // Text that was copied from a web page has these in place of spaces.
    let text = text.replace('\u{a0}', " ");
    let mut loader =
        Loader { parser: Parser::new_from_str(&text), anchors: HashMap::new(), copied: 0 };
    Ok(loader.value(0)?.unwrap_or_default())
}

struct Loader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    anchors: HashMap<usize, Value>,
    copied: usize,
}

impl Loader<'_> {
    /// The next value, or `None` at the end of a list or a map.
    fn value(&mut self, depth: usize) -> Result<Option<Value>, String> {
        if depth > MAX_DEPTH {
            return Err(format!("the YAML nests over {MAX_DEPTH} deep"));
        }
        let (event, _) =
            self.parser.next_token().map_err(|error| format!("the YAML is damaged ({error})"))?;
        let (value, anchor) = match event {
            Event::StreamStart | Event::DocumentStart => return self.value(depth),
            Event::Scalar(text, TScalarStyle::Plain, anchor, _) if ["", "~"].contains(&&*text) => {
                (Value::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (text.into(), anchor),
            Event::SequenceStart(anchor, _) => (self.values(depth)?.into(), anchor),
            Event::MappingStart(anchor, _) => (mapping(self.values(depth)?)?.into(), anchor),
            Event::Alias(anchor) => {
                let value = self.anchors.get(&anchor).cloned().unwrap_or_default();
                self.count(&value, depth)?;
                (value, 0)
            }
            _ => return Ok(None),
        };
        // Anchors are numbered from 1.
        if anchor > 0 {
            self.count(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(Some(value))
    }

    fn values(&mut self, depth: usize) -> Result<Vec<Value>, String> {
        std::iter::from_fn(|| self.value(depth + 1).transpose()).collect()
    }

    /// Counts a copy against the limits.
    fn count(&mut self, value: &Value, depth: usize) -> Result<(), String> {
        self.copied += 1 + value.as_str().map_or(0, str::len);
        if self.copied > MAX_COPIED || depth > MAX_DEPTH {
            return Err("the YAML's aliases stand for too much; write them out".into());
        }
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.count(item, depth + 1)),
            Value::Object(fields) => fields.iter().try_for_each(|(key, field)| {
                self.copied += key.len();
                self.count(field, depth + 1)
            }),
            _ => Ok(()),
        }
    }
}

/// Builds a map from keys and values in turn. The key `<<` merges other maps in.
fn mapping(items: Vec<Value>) -> Result<Map<String, Value>, String> {
    let (mut fields, mut merged, mut items) = (Map::new(), Vec::new(), items.into_iter());
    while let Some((key, value)) = items.next().zip(items.next()) {
        match (key.as_str().map_or_else(|| key.to_string(), str::to_owned), value) {
            (key, Value::Array(maps)) if key == "<<" => merged.extend(maps),
            (key, map) if key == "<<" => merged.push(map),
            (key, value) if fields.get(&key).is_some_and(|earlier| *earlier != value) => {
                return Err(format!("the YAML gives two values for `{key}`"));
            }
            (key, value) => _ = fields.insert(key, value),
        }
    }
    for (key, value) in merged.iter().filter_map(Value::as_object).flatten() {
        fields.entry(key).or_insert_with(|| value.clone());
    }
    Ok(fields)
}
