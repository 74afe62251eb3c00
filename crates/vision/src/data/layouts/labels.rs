//! What a file says of one photo, in its own units, and whether two files say the same.

use std::path::Path;

use crate::data::check;
use crate::geometry::{Bounds, Size};

/// How far two forms of one box may differ, in pixels. Some count from 1, and some round.
const TOLERANCE: f32 = 1.5;

/// What a box's numbers are measured in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum Frame {
    /// Shares of the upright photo's sides.
    Shares,
    /// The upright photo's pixels.
    Pixels,
    /// The pixels of an image of this size, which tells whether it was upright.
    Declared(Size),
}

impl Frame {
    pub(super) fn of(width: Option<f32>, height: Option<f32>) -> Self {
        match [width, height].map(|side| side.unwrap_or(0.0).round() as u32) {
            [0, _] | [_, 0] => Self::Pixels,
            [width, height] => Self::Declared(Size::new(width, height)),
        }
    }
}

/// A box as a file has it.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) struct Mark {
    pub(in crate::data) label: String,
    pub(in crate::data) bounds: Bounds,
    pub(in crate::data) is_crowd: bool,
}

impl Mark {
    /// A box between two corners, which may come in either order.
    pub(super) fn between(label: &str, [x0, y0, x1, y1]: [f32; 4]) -> Self {
        Self::new(label, Bounds::new([x0.min(x1), y0.min(y1), x0.max(x1), y0.max(y1)]))
    }

    pub(super) fn new(label: &str, bounds: Bounds) -> Self {
        Self { label: label.trim().to_owned(), bounds, is_crowd: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) enum Labels {
    Class(String),
    Boxes(Vec<Mark>, Frame),
}

impl Labels {
    pub(in crate::data) fn names(&self) -> impl Iterator<Item = &str> {
        let (class, marks) = match self {
            Self::Class(class) => (Some(class), &[][..]),
            Self::Boxes(marks, _) => (None, &marks[..]),
        };
        class.into_iter().chain(marks.iter().map(|mark| &mark.label)).map(String::as_str)
    }

    /// Whether both say the same of a photo, in whatever order and units.
    pub(in crate::data) fn agrees_with(&self, other: &Self, photo: &Path) -> bool {
        let (Self::Boxes(own, own_frame), Self::Boxes(other, other_frame)) = (self, other) else {
            return self == other;
        };
        if (own, own_frame) == (other, other_frame) {
            return true;
        }
        // A photo that can't be read is skipped under either.
        let Ok((header, _)) = check::inspect(photo) else { return true };
        let placed = |marks: &[Mark], frame| {
            let place = check::placement(frame, header).ok()?;
            let marks = marks
                .iter()
                .map(|mark| (mark.label.clone(), place(mark.bounds).within(header.size.bounds())));
            Some(Vec::from_iter(
                marks.filter(|(_, bounds)| bounds.extent().iter().all(|&side| side > TOLERANCE)),
            ))
        };
        let (Some(own), Some(mut other)) = (placed(own, *own_frame), placed(other, *other_frame))
        else {
            return true;
        };
        own.len() == other.len()
            && own.iter().all(|(label, bounds)| {
                let is_near = |edges: [f32; 4]| {
                    bounds.edges().iter().zip(edges).all(|(a, b)| (a - b).abs() <= TOLERANCE)
                };
                let twin = other
                    .iter()
                    .position(|(name, bounds)| name == label && is_near(bounds.edges()));
                twin.map(|twin| other.swap_remove(twin)).is_some()
            })
    }
}
