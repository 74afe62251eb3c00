//! Random changes to text and to bytes.

use std::ops::Range;

use fastrand::Rng;

/// Each is at the edge of some type or check. None is a size that would merely take long.
pub(super) const EDGES: [i64; 18] = [
    0,
    1,
    2,
    3,
    4,
    7,
    65,
    255,
    -1,
    -2,
    -3,
    -65,
    1 << 40,
    1 << 62,
    -(1 << 40),
    i64::MAX - 1,
    i64::MAX,
    i64::MIN,
];

#[rustfmt::skip]
const ODD_WORDS: [&str; 18] = [
    "", "0.5", "1e-45", "3e38", "-3e38", "1e999", "NaN", "inf", "4294967295", "18446744073709551615",
    "null", "true", "[]", "{}", "\"\"", "../..", "İß\u{202e}", "\0",
];

fn span(random: &mut Rng, len: usize) -> Range<usize> {
    let (start, most) = (random.usize(..=len), 1 << random.usize(..7));
    start..len.min(start + random.usize(1..=most))
}

/// Changes, drops or repeats a few bytes, or cuts the end off.
pub(super) fn bytes(random: &mut Rng, file: &[u8]) -> Vec<u8> {
    let mut span = span(random, file.len());
    let new = match random.usize(..8) {
        0 => {
            span.end = file.len();
            Vec::new()
        }
        1 => Vec::new(),
        // Many repeats of an opening bracket or tag make deep nesting.
        2 => file[span.clone()].repeat([2, 3, 5000][random.usize(..3)]),
        3 => vec![[0, 0xFF][random.usize(..2)]; span.len()],
        _ => {
            span.end = span.end.min(span.start + 1);
            vec![[random.u8(..), random.u8(..8)][random.usize(..2)]; span.len()]
        }
    };
    [&file[..span.start], &new, &file[span.end..]].concat()
}

/// Mostly replaces one word or number, which leaves the syntax sound.
pub(super) fn text(random: &mut Rng, file: &[u8]) -> Vec<u8> {
    let is_wordy = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte);
    let mut parts = Vec::from_iter(file.chunk_by(|a, b| is_wordy(a) == is_wordy(b)));
    let places = |fits: &dyn Fn(&u8) -> bool| {
        Vec::from_iter((0..parts.len()).filter(|&place| fits(&parts[place][0])))
    };
    let (words, numbers) = (places(&is_wordy), places(&u8::is_ascii_digit));
    let among = [&words, &numbers, &numbers][random.usize(..3)];
    let (Some(&place), Some(&other)) = (random.choice(among), random.choice(among)) else {
        return bytes(random, file);
    };
    let edge = EDGES[random.usize(..EDGES.len())].to_string();
    parts[place] = match random.usize(..5) {
        0 => return bytes(random, file),
        1 => parts[other],
        2 => ODD_WORDS[random.usize(..ODD_WORDS.len())].as_bytes(),
        _ => edge.as_bytes(),
    };
    parts.concat()
}
