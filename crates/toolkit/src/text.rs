//! Comparing the names of files and classes, and putting them in messages.

use std::fmt::Display;

use unicode_normalization::UnicodeNormalization;

/// How many items [`first_few`] names.
const FEW: usize = 3;

/// Escapes whatever could break a line or steer a terminal. Use it on the names of classes and files.
pub fn printable(text: impl Display) -> String {
    let mut plain = String::new();
    for c in text.to_string().chars() {
        // These ranges aren't control characters, but they break lines or reorder text.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            plain.extend(c.escape_default());
        } else {
            plain.push(c);
        }
    }
    plain
}

/// Names the first few items and counts the rest, as in `a, b, c and 5 more`.
pub fn first_few(items: impl IntoIterator<Item: Display>) -> String {
    let mut items = items.into_iter();
    let named = Vec::from_iter(items.by_ref().take(FEW).map(printable)).join(", ");
    match items.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// The text in lower case and with its accents composed, since systems differ on both in file names.
pub fn folded(text: &str) -> String {
    if text.is_ascii() { text.to_ascii_lowercase() } else { text.to_lowercase().nfc().collect() }
}

/// Splits a name into [`folded`] words. A word ends at anything but a letter, and before a capital
/// that follows a small letter.
pub fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut follows_small) = (String::new(), false);
    for letter in name.chars() {
        if follows_small && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphabetic() { letter } else { ' ' });
        follows_small = letter.is_lowercase();
    }
    spaced.split_whitespace().map(folded).collect()
}
