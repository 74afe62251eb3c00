//! The names of classes: which spellings mean the same class, in a data set or between it and a model.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use unicode_normalization::UnicodeNormalization;

/// Above this, a name such as `45.000` is taken to have decimals, since classes aren't numbered so high.
/// Stored models depend on it for their classes' names.
const MAX_THOUSANDS: f64 = 30.0;
const AMBIGUOUS: &str = "may be one class or two; give --merge-classes if they are one, or --keep-classes if they are two";

/// What the user wants done with similar names, such as `Red` and `red`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookalikes {
    /// They are one class.
    Merged,
    /// They are different classes.
    Kept,
}

/// Removes the differences that nobody can see. Names with the same canonical form are always one class.
pub fn canonical(name: &str) -> String {
    let is_invisible = |c: char| c.is_whitespace() || matches!(c, '\0' | '\u{200b}' | '\u{feff}');
    name.trim_matches(is_invisible).replace('\u{a0}', " ").nfc().collect()
}

/// Names with the same key may be one class or two, like `Red` and `red`, or `1` and `1.0`.
fn similarity_key(name: &str) -> String {
    let name = String::from_iter(canonical(name).nfkc()).to_lowercase();
    // In `A-` and `-A`, the dash is a sign and not a separator.
    let is_signed = name.starts_with(['-', '_']) || name.ends_with(['-', '_']);
    match numeric_value(&name) {
        Some(number) => number.to_string(),
        None if is_signed => name,
        None => {
            Vec::from_iter(name.split([' ', '_', '-']).filter(|word| !word.is_empty())).join(" ")
        }
    }
}

/// The value of a name that is a number, unless it has more digits than an `f64` can tell apart.
pub fn numeric_value(name: &str) -> Option<f64> {
    let is_numeral = name.bytes().all(|byte| byte.is_ascii_digit() || b"+-.,".contains(&byte))
        || name.to_lowercase().contains("e+");
    name.replace(',', ".").parse().ok().filter(|number: &f64| is_numeral && number.abs() < 1e15)
}

/// The integer that a name such as `1.0` stands for. `1,000` and `1.000` could also be a thousand.
fn written_as_float(name: &str) -> Option<f64> {
    let number = numeric_value(name).filter(|number| number.fract() == 0.0)?;
    let may_have_thousands = name.split_once(['.', ',']).is_some_and(|(thousands, rest)| {
        rest == "000" && !thousands.starts_with('0') && (1.0..=MAX_THOUSANDS).contains(&number)
    });
    (name.parse::<i64>().is_err() && !may_have_thousands).then_some(number)
}

/// The names as a model stores them.
///
/// A spreadsheet or pandas may have rewritten a whole column of `0` and `1` as `0.0` and `1.0`. That is
/// undone, unless `keeps_numbers` is set.
pub fn normalized(names: &[String], keeps_numbers: bool) -> Vec<String> {
    let integers: Option<Vec<f64>> = names.iter().map(|name| written_as_float(name)).collect();
    match integers {
        Some(integers) if !keeps_numbers => integers.iter().map(f64::to_string).collect(),
        _ => names.iter().map(|name| canonical(name)).collect(),
    }
}

/// Maps each name that has other spellings to the most common of them, given how often each is used.
///
/// Similar names are an error unless the user has said what to do with them.
pub fn preferred_spellings(
    counts: &BTreeMap<String, usize>,
    lookalikes: Option<Lookalikes>,
) -> Result<BTreeMap<String, String>, String> {
    let key = if lookalikes == Some(Lookalikes::Kept) { canonical } else { similarity_key };
    let mut groups = BTreeMap::<String, Vec<&String>>::new();
    for name in counts.keys() {
        groups.entry(key(name)).or_default().push(name);
    }
    let mut spellings = BTreeMap::new();
    for names in groups.values().filter(|names| names.len() > 1) {
        let most_common = names.iter().rev().max_by_key(|name| counts[**name]);
        let preferred = most_common.map(|name| canonical(name)).unwrap_or_default();
        if lookalikes.is_none()
            && let Some(other) = names.iter().find(|name| canonical(name) != preferred)
        {
            return Err(format!("`{preferred}` and `{other}` {AMBIGUOUS}"));
        }
        spellings.extend(names.iter().map(|&name| (name.clone(), preferred.clone())));
    }
    Ok(spellings)
}

/// Sorts classes by the order that a file declares, then as numbers, and then alphabetically.
pub fn in_order(used: BTreeSet<&str>, declared: &[String]) -> Vec<String> {
    let positions = first_positions(declared.iter().cloned());
    let mut classes = Vec::from_iter(used);
    classes.sort_by_key(|&name| {
        (positions.get(name).copied().unwrap_or(usize::MAX), name.parse().unwrap_or(u64::MAX))
    });
    classes.into_iter().map(str::to_owned).collect()
}

/// Matches a data set's classes to a model's by name.
///
/// Returns the model's classes followed by any that only the data has, and the position in that list
/// of each of the data's classes.
pub fn align(
    data: &[String],
    model: &[String],
    lookalikes: Option<Lookalikes>,
) -> Result<(Vec<String>, Vec<usize>), String> {
    let same = [model.to_vec(), normalized(model, true), normalized(model, false)];
    let same = same.map(first_positions);
    let similar = first_positions(model.iter().map(|name| similarity_key(name)));
    let (mut classes, mut positions) = (model.to_vec(), Vec::new());
    for name in data {
        let exact = same.iter().find_map(|positions| positions.get(name));
        positions.push(match (exact, similar.get(&similarity_key(name)), lookalikes) {
            (Some(&position), ..) | (_, Some(&position), Some(Lookalikes::Merged)) => position,
            (_, Some(&position), None) => {
                return Err(format!(
                    "its `{name}` and the model's `{}` {AMBIGUOUS}",
                    model[position]
                ));
            }
            _ => {
                classes.push(name.clone());
                classes.len() - 1
            }
        });
    }
    Ok((classes, positions))
}

fn first_positions(names: impl IntoIterator<Item = String>) -> HashMap<String, usize> {
    let mut positions = HashMap::new();
    for (position, name) in names.into_iter().enumerate() {
        positions.entry(name).or_insert(position);
    }
    positions
}

/// A weight for each class that makes it count as much as any other. The mean over the examples is 1.
pub fn balancing_weights(counts: &[usize]) -> Vec<f32> {
    let examples: usize = counts.iter().sum();
    let classes = counts.iter().filter(|&&count| count > 0).count();
    counts.iter().map(|&count| examples as f32 / (classes * count.max(1)) as f32).collect()
}
