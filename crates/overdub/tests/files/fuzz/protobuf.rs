//! Random changes to a protocol buffer, which keep the lengths around them right.

use fastrand::Rng;

use super::change::EDGES;

#[derive(Clone)]
enum Value {
    Integer(u64),
    Float([u8; 4]),
    /// A message, text or elements.
    Bytes(Vec<u8>),
}

type Fields = Vec<(u64, Value)>;

fn take_integer(bytes: &mut &[u8]) -> Option<u64> {
    let len = 1 + bytes.iter().take(10).position(|&byte| byte < 0x80)?;
    Some(
        bytes
            .split_off(..len)?
            .iter()
            .rfold(0, |number, &byte| number << 7 | u64::from(byte & 0x7F)),
    )
}

fn put_integer(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

/// There are none if the bytes aren't a message.
fn decode(mut bytes: &[u8]) -> Option<Fields> {
    let mut fields = Fields::new();
    while !bytes.is_empty() {
        let key = take_integer(&mut bytes).filter(|&key| key >= 8)?;
        let value = match key & 7 {
            0 => Value::Integer(take_integer(&mut bytes)?),
            2 => {
                let len = take_integer(&mut bytes)? as usize;
                Value::Bytes(bytes.split_off(..len)?.to_vec())
            }
            5 => Value::Float(bytes.split_off(..4)?.try_into().ok()?),
            _ => return None,
        };
        fields.push((key, value));
    }
    Some(fields).filter(|fields| !fields.is_empty())
}

fn encode(fields: &Fields) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (key, value) in fields {
        put_integer(&mut bytes, *key);
        match value {
            Value::Integer(value) => put_integer(&mut bytes, *value),
            Value::Float(value) => bytes.extend(value),
            Value::Bytes(value) => {
                put_integer(&mut bytes, value.len() as u64);
                bytes.extend(value);
            }
        }
    }
    bytes
}

/// How much there is to change in a field. Numbers count for more than names.
fn weight(value: &Value) -> usize {
    let Value::Bytes(bytes) = value else { return 4 };
    match decode(bytes) {
        Some(fields) => fields.iter().map(|(_, value)| weight(value)).sum(),
        None if bytes.iter().all(u8::is_ascii_graphic) => 1,
        None => 8,
    }
}

/// Changes, drops or repeats one field, at any depth.
pub(super) fn change(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let Some(mut fields) = decode(bytes) else { return change_elements(random, bytes) };
    let mut left = random.usize(..fields.iter().map(|(_, value)| weight(value)).sum::<usize>());
    let is_passed =
        |(_, value): &(u64, Value)| left.checked_sub(weight(value)).map(|rest| left = rest);
    let place = fields.iter().map_while(is_passed).count();
    let edge = EDGES[random.usize(..EDGES.len())];
    match (random.usize(..30), &mut fields[place].1) {
        (0, _) => _ = fields.remove(place),
        (1, _) => fields.insert(place, fields[place].clone()),
        (_, Value::Integer(value)) => *value = edge as u64,
        (_, Value::Float(value)) => *value = float(random, edge),
        (_, Value::Bytes(value)) => *value = change(random, value),
    }
    encode(&fields)
}

fn float(random: &mut Rng, edge: i64) -> [u8; 4] {
    let all = [edge as f32, 1.0 / edge as f32, f32::NAN];
    all[random.usize(..all.len())].to_le_bytes()
}

/// Takes them for `i64`s, for `f32`s or for a list of small integers, and changes one.
fn change_elements(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let edge = EDGES[random.usize(..EDGES.len())];
    let (size, mut new) = ([8, 8, 4, 1][random.usize(..4)], Vec::new());
    match size {
        8 => new.extend(edge.to_le_bytes()),
        4 => new.extend(float(random, edge)),
        _ => put_integer(&mut new, edge as u64),
    }
    let mut elements = Vec::from_iter(bytes.chunks(size));
    let place = random.usize(..elements.len().max(1));
    elements.splice(place..elements.len().min(place + 1), [&new[..]]);
    elements.concat()
}
