//! Choosing parts of a model by their field paths.

/// Whether `path` is a part that `pattern` names, or lies inside such a part. A `*` in the pattern
/// matches any text, so `*.lora_*` names each field below the top level that starts with `lora_`.
#[doc(hidden)]
pub fn is_inside(path: &str, pattern: &str) -> bool {
    let ends = path.match_indices('.').map(|(dot, _)| dot).chain([path.len()]);
    !pattern.is_empty() && ends.into_iter().any(|end| matches(&path[..end], pattern))
}

fn matches<'a>(text: &'a str, pattern: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return text == pattern };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    let after = |text: &'a str, piece: &str| Some(text.split_once(piece)?.1);
    between.and_then(|text| middle.split('*').try_fold(text, after)).is_some()
}
