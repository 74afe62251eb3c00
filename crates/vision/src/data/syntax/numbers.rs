//! A box's numbers, with a decimal point or a decimal comma, and with or without thousands separators.

use super::text::excerpt;

/// No photo is this wide, so `123.456` has no thousands separator.
const MAX_PIXELS: f32 = 30_000.0;

/// The mark that a file puts before a fraction. It matters only for numbers such as `1,065`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::data) enum Notation {
    Point,
    Comma,
    /// The numbers don't show which, but this kind of file is written by programs, and they write
    /// points.
    MachineWritten,
    Unknown,
}

impl Notation {
    /// Infers the notation from the numbers that can be read in only one way. If there are none, it
    /// is `usual`.
    pub(in crate::data) fn of<'a>(numbers: impl Iterator<Item = &'a str>, usual: Self) -> Self {
        let shown = numbers.filter_map(|text| match readings(text) {
            [Some(_), None] if text.contains('.') => Some(Self::Point),
            [None, Some(_)] if text.contains(',') => Some(Self::Comma),
            _ => None,
        });
        shown.reduce(|a, b| if a == b { a } else { Self::Unknown }).unwrap_or(usual)
    }

    pub(in crate::data) fn parse(self, text: &str) -> Result<f32, String> {
        match readings(text) {
            [Some(point), Some(comma)] if point != comma => match self {
                Self::Point => Ok(point),
                Self::Comma => Ok(comma),
                Self::MachineWritten if text.contains('.') => Ok(point),
                _ => Err(format!(
                    "`{}` may be {} or {}; write it with no thousands separator, or with a fourth decimal",
                    text.trim(),
                    point.max(comma),
                    point.min(comma)
                )),
            },
            [point, comma] => {
                point.or(comma).ok_or_else(|| format!("{} isn't a number", excerpt(text)))
            }
        }
    }
}

/// A number that has no fraction, such as a photo's width, so that `1.920` isn't in doubt.
pub(in crate::data) fn whole(text: &str) -> Option<f32> {
    readings(text).into_iter().flatten().reduce(f32::max)
}

/// Whether it is a number in any notation.
pub(in crate::data) fn is_number(text: &str) -> bool {
    readings(text) != [None; 2]
}

/// Its value if the decimal mark is a point, and if it is a comma.
fn readings(text: &str) -> [Option<f32>; 2] {
    [('.', ','), (',', '.')].map(|(decimal, thousands)| read(text.trim(), decimal, thousands))
}

fn read(text: &str, decimal: char, thousands: char) -> Option<f32> {
    let (whole, fraction) = text.split_at(text.find(decimal).unwrap_or(text.len()));
    let separators = [thousands, ' ', '\u{a0}', '\u{202f}', '\'', '’'];
    let (digits, limit) = match whole.split_once(separators) {
        Some((first, last))
            if last.len() == 3
                && first.ends_with(|c: char| c.is_ascii_digit())
                && !first.trim_start_matches('-').starts_with('0') =>
        {
            ([first, last].concat(), MAX_PIXELS)
        }
        _ => (whole.to_owned(), f32::MAX),
    };
    let plain = digits.replace('−', "-") + &fraction.replacen(decimal, ".", 1);
    let is_foreign = plain.len() == text.len() && text.contains(thousands);
    plain.parse().ok().filter(|number: &f32| number.abs() <= limit && !is_foreign)
}
