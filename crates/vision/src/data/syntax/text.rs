//! Bytes as text, in the encoding that a file or the user declares, and otherwise in UTF-8.

use encoding_rs::{Encoding, UTF_8};

/// A file's text, whose lines end in `\n` alone.
pub(in crate::data) struct Text {
    /// If there is a `problem`, only its ASCII can be trusted.
    pub(in crate::data) content: String,
    /// Why the bytes aren't text in that encoding.
    pub(in crate::data) problem: Option<String>,
}

impl Text {
    /// A byte-order mark overrules `encoding`.
    pub(in crate::data) fn decode(bytes: &[u8], encoding: Option<&'static Encoding>) -> Self {
        let (text, encoding, has_errors) = encoding.unwrap_or(UTF_8).decode(bytes);
        let line = |place: usize| 1 + text[..place].matches('\n').count();
        let problem = match (
            text.find('\0'),
            text.find(char::REPLACEMENT_CHARACTER).filter(|_| has_errors),
        ) {
            (Some(place), _) => Some(format!(
                "line {} has a NUL character; remove it, or if the file is UTF-16, give --encoding utf-16le",
                line(place)
            )),
            (_, Some(place)) => Some(format!(
                "line {} isn't {} text; save it as UTF-8, or name its encoding, as in --encoding windows-1252",
                line(place),
                encoding.name()
            )),
            _ => None,
        };
        let content = if text.contains(['\r', '\0']) {
            text.replace('\0', "").replace("\r\n", "\n").replace('\r', "\n")
        } else {
            text.into_owned()
        };
        Self { content, problem }
    }

    pub(in crate::data) fn checked(self) -> Result<String, String> {
        self.problem.map_or(Ok(self.content), Err)
    }
}

/// The lines that are neither blank nor comments, trimmed, each with its number.
pub(in crate::data) fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(text.lines().map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

/// The start of a text that may be long, for a message.
pub(in crate::data) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("`{}…`", &text[..end]),
        None => format!("`{text}`"),
    }
}

/// Whether a flag is set, if the text is one.
pub(in crate::data) fn flag(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "1" | "1.0" | "1,0" | "true" | "yes" => Some(true),
        "0" | "0.0" | "0,0" | "false" | "no" => Some(false),
        _ => None,
    }
}
