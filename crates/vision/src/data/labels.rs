//! One photo's labels as a file gives them, in the file's own units.

use super::Standing;
use crate::geometry::{Bounds, Size};

/// A normalised coordinate stays below this even for a box over the edge, and no real box in pixels
/// does.
pub(super) const MAX_SHARE: f32 = 1.5;
/// The class of boxes that have none.
pub(super) const UNNAMED: &str = "object";

/// What a box's numbers are measured in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Frame {
    /// Fractions of the upright photo's sides.
    Shares,
    /// The upright photo's pixels.
    #[default]
    Pixels,
    /// The pixels of an image of this size, which tells whether it was upright.
    Declared(Size),
}

impl Frame {
    /// Writers that don't know the size leave it out, or give 0.
    pub(super) fn of(width: Option<f32>, height: Option<f32>) -> Self {
        match [width, height].map(|side| side.unwrap_or(0.0).round() as u32) {
            [0, _] | [_, 0] => Self::Pixels,
            [width, height] => Self::Declared(Size::new(width, height)),
        }
    }
}

/// A box as a file has it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mark {
    pub(super) label: String,
    pub(super) bounds: Bounds,
    pub(super) standing: Standing,
}

impl Mark {
    pub(super) fn new(label: &str, bounds: Bounds) -> Self {
        Self { label: label.trim().to_owned(), bounds, standing: Standing::Counted }
    }

    pub(super) fn flagged(self, is_difficult: bool, is_crowd: bool) -> Self {
        match (is_difficult, is_crowd) {
            (_, true) => Self { standing: Standing::Crowd, ..self },
            (true, _) => Self { standing: Standing::Difficult, ..self },
            _ => self,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Labels {
    /// The classes of the whole photo. A classifier needs exactly one.
    pub(super) classes: Vec<String>,
    pub(super) marks: Vec<Mark>,
    pub(super) frame: Frame,
    /// The number of points and lines, which have no box.
    pub(super) strokes: usize,
}

impl Labels {
    pub(super) fn of_classes(classes: Vec<String>) -> Self {
        Self { classes, ..Self::default() }
    }

    pub(super) fn of_marks(marks: Vec<Mark>, frame: Frame) -> Self {
        Self { marks, frame, ..Self::default() }
    }

    /// Adds a shape, which is a point or a line if it has no `bounds`.
    pub(super) fn add_shape(&mut self, label: &str, bounds: Option<Bounds>) {
        self.marks.extend(bounds.map(|bounds| Mark::new(label, bounds)));
        self.strokes += usize::from(bounds.is_none());
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.classes.iter().chain(self.marks.iter().map(|mark| &mark.label)).map(String::as_str)
    }

    pub(super) fn names_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.classes.iter_mut().chain(self.marks.iter_mut().map(|mark| &mut mark.label))
    }
}
