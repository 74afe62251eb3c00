//! Choosing the column or attribute that holds the class. If two could, the user is asked.

use std::collections::{HashMap, HashSet};

use crate::data::files::paths;
use crate::data::syntax::numbers::is_number;

/// Headings that name the class column. All the headings here are [`simplified`].
pub(super) const CLASS: &str = "label labels class classes category categories target classname labelname categoryname classid labelid categoryid classlabel annotation annotations";
/// Headings that name something other than the class.
pub(super) const NOT_CLASS: &str = "note notes comment comments remarks description caption url link license licence photographer credit date time timestamp createdat updatedat leadtime agreement annotator annotationid width height channels filesize bytes md5 sha1 sha256 hash checksum extension fold kfold index unnamed0 confidence conf probability truncated occluded verified";
/// The ones among those that are for free text, which people also put classes under.
const FREE_TEXT: &str = "note notes comment comments remarks description caption";
/// Headings that rarely name the class, and never do beside boxes. They can't be ruled out, since
/// there are classifiers of poses.
const RARELY_CLASS: &str = "source author format size depth score area pose";
/// With more rows than this, a column that has a different text or a running number in each isn't
/// the class.
const MAX_UNIQUE: usize = 10;

/// A heading in lower case, with only its letters and digits.
pub(super) fn simplified(heading: &str) -> String {
    heading.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect()
}

pub(super) fn is_among(headings: &str, heading: &str) -> bool {
    let heading = simplified(heading);
    headings.split(' ').any(|known| known == heading)
}

/// Whether they are the whole numbers from 0 or from 1, each once and in any order.
pub(super) fn is_numbering<'a>(values: impl Iterator<Item = &'a str>) -> bool {
    let Ok(mut numbers) = values.map(str::parse).collect::<Result<Vec<usize>, _>>() else {
        return false;
    };
    numbers.sort_unstable();
    numbers.first().is_some_and(|&first| {
        first <= 1 && numbers.iter().copied().eq(first..first + numbers.len())
    })
}

/// A column, or an attribute of boxes.
pub(super) struct Field<'a> {
    pub(super) heading: &'a str,
    /// One for each row, of which some may be empty.
    pub(super) values: Vec<&'a str>,
}

impl Field<'_> {
    pub(super) fn may_be_class(&self) -> bool {
        self.distinct() > 0 && !is_among(NOT_CLASS, self.heading) && !self.is_key()
    }

    /// Whether it is headed as free text, but has one of a few values in every row.
    fn is_categorical_text(&self) -> bool {
        let is_full = self.filled().count() == self.values.len();
        is_among(FREE_TEXT, self.heading)
            && is_full
            && (2..self.values.len()).contains(&self.distinct())
    }

    fn filled(&self) -> impl Iterator<Item = &str> {
        self.values.iter().copied().filter(|value| !value.is_empty())
    }

    fn distinct(&self) -> usize {
        HashSet::<_>::from_iter(self.filled()).len()
    }

    fn is_numbers(&self) -> bool {
        self.filled().all(is_number)
    }

    /// Whether it only tells the rows apart, as a title, a checksum or a running number does.
    fn is_key(&self) -> bool {
        let is_id =
            simplified(self.heading).is_empty() || self.heading.to_lowercase().ends_with("id");
        let is_reference = |value: &str| {
            value.len() >= 16 && value.bytes().all(|digit| digit.is_ascii_hexdigit())
                || value.contains("://")
                || paths::is_photo_name(value)
        };
        let is_measure = is_among(RARELY_CLASS, self.heading) && self.is_numbers();
        let is_title =
            self.values.len() > MAX_UNIQUE && (!self.is_numbers() || is_numbering(self.filled()));
        self.filled().all(is_reference)
            || self.distinct() == self.values.len() && (is_id || is_measure || is_title)
    }

    /// Whether both divide the rows in the same way, as a class's number and its name do.
    fn is_equivalent_to(&self, other: &Self) -> bool {
        let pairs = HashMap::<_, _>::from_iter(self.values.iter().zip(&other.values));
        self.distinct() == other.distinct()
            && self
                .values
                .iter()
                .zip(&other.values)
                .all(|(value, duplicate)| pairs[value] == duplicate)
    }
}

/// The position of the field that the user named, by its heading or else by that in any spelling.
pub(super) fn named<'a>(
    headings: impl Iterator<Item = &'a str> + Clone,
    target: &str,
) -> Option<usize> {
    let loosely = || headings.clone().position(|heading| simplified(heading) == simplified(target));
    headings.clone().position(|heading| heading == target.trim()).or_else(loosely)
}

/// The position of the field that holds the class, if any does. `kind` is what the format calls a field.
pub(super) fn class_field(
    fields: &[Field<'_>],
    kind: &str,
    is_for_boxes: bool,
) -> Result<Option<usize>, String> {
    let mut candidates =
        Vec::from_iter(fields.iter().enumerate().filter(|(_, field)| field.distinct() > 0));
    let is_declared = candidates.iter().any(|(_, field)| is_among(CLASS, field.heading));
    if is_declared {
        // A name beside the declared number is the better label.
        let (declared, others): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|(_, field)| is_among(CLASS, field.heading));
        let is_name = |(_, field): &(_, &Field<'_>)| {
            field.heading.to_lowercase().contains("name")
                && !field.is_key()
                && declared
                    .iter()
                    .all(|(_, number)| number.is_numbers() && number.is_equivalent_to(field))
        };
        candidates = others.into_iter().filter(is_name).chain(declared.iter().copied()).collect();
    } else {
        candidates.retain(|(_, field)| {
            field.may_be_class() && !(is_for_boxes && is_among(RARELY_CLASS, field.heading))
        });
    }
    if candidates.is_empty() {
        candidates
            .extend(fields.iter().enumerate().filter(|(_, field)| field.is_categorical_text()));
    }
    // Under unknown headings, two columns may be equivalent by chance, as when each hospital sent
    // one diagnosis.
    candidates.sort_by_key(|(_, field)| field.is_numbers());
    match &candidates[..] {
        [] => Ok(None),
        [(position, first), rest @ ..]
            if ![RARELY_CLASS, FREE_TEXT]
                .iter()
                .any(|headings| is_among(headings, first.heading))
                && rest.iter().all(|(_, field)| {
                    is_declared && field.is_numbers() && field.is_equivalent_to(first)
                }) =>
        {
            Ok(Some(*position))
        }
        _ => {
            candidates.sort_by_key(|&(position, _)| position);
            let headings = Vec::from_iter(
                candidates.iter().take(12).map(|(_, field)| format!("`{}`", field.heading)),
            );
            Err(format!(
                "the class could be in the {kind} {}; name it with --target {}",
                headings.join(" or "),
                kind.to_uppercase()
            ))
        }
    }
}
