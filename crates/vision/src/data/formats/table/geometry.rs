//! What the four numbers of a box mean, where a table doesn't say.

use std::fmt::{self, Display};
use std::str::FromStr;

use overdub_core::{Error, ErrorKind};

use super::box_columns::DeclaredFormat;
use crate::data::check;
use crate::data::formats::Input;
use crate::geometry::Bounds;

/// How many boxes are tried against their photos.
const SAMPLE: usize = 200;
/// A format is ruled out if more than one box in this many has no area, or leaves its photo.
const MISFITS_ALLOWED: usize = 10;
/// The share of a photo's side by which a box may still pass its edge.
const SLACK: f32 = 0.02;
const ADVICE: &str =
    "say what their numbers are with --box-format xyxy, --box-format xywh or --box-format cxcywh";

/// What the four numbers of a box are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BoxFormat {
    /// `xyxy`: its left, top, right and bottom.
    Corners,
    /// `xywh`: its left, top, width and height, as in COCO.
    CornerAndSize,
    /// `cxcywh`: its centre's x and y, its width and its height, as in YOLO.
    CentreAndSize,
}

impl BoxFormat {
    pub(super) const ALL: [(Self, &'static str); 3] =
        [(Self::Corners, "xyxy"), (Self::CornerAndSize, "xywh"), (Self::CentreAndSize, "cxcywh")];

    /// More than four numbers are the points of an outline. Corners may come in any order.
    pub(super) fn bounds(self, numbers: &[f32]) -> Result<Bounds, String> {
        match (self, numbers) {
            (Self::CornerAndSize, &[x, y, width, height]) => {
                Ok(Bounds::from_corner([x, y], [width, height]))
            }
            (Self::CentreAndSize, &[x, y, width, height]) => {
                Ok(Bounds::from_centre([x, y], [width, height]))
            }
            _ => Bounds::around(numbers),
        }
    }

    fn fits(self, numbers: &[f32], [width, height]: [f32; 2]) -> bool {
        let is_ordered =
            self != Self::Corners || numbers[0] < numbers[2] && numbers[1] < numbers[3];
        let room = Bounds::new([
            -SLACK * width,
            -SLACK * height,
            (1.0 + SLACK) * width,
            (1.0 + SLACK) * height,
        ]);
        is_ordered
            && self
                .bounds(numbers)
                .is_ok_and(|bounds| bounds.area() > 0.0 && bounds.clipped_to(room) == bounds)
    }
}

impl Display for BoxFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].1)
    }
}

impl FromStr for BoxFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|(_, known)| known.eq_ignore_ascii_case(name));
        found
            .map(|&(format, _)| format)
            .ok_or_else(|| Error::new(ErrorKind::Invalid, "give xyxy, xywh or cxcywh"))
    }
}

/// Infers the format of these boxes, each of which comes with its photo's name. If the headings
/// don't say, it is the format under which the boxes lie inside their photos. If several formats
/// fit, the user is asked.
pub(super) fn infer_format(
    input: &Input<'_>,
    declared_format: DeclaredFormat,
    boxes: &[(&str, &[f32])],
    is_normalized: bool,
) -> Result<BoxFormat, String> {
    use BoxFormat::{CentreAndSize, CornerAndSize, Corners};
    // Centres come in pixels only from tools that say so.
    let (usual, formats): (_, &[_]) = match (declared_format, input.options.box_format) {
        (DeclaredFormat::Format(format), _) | (_, Some(format)) => return Ok(format),
        (DeclaredFormat::PositionAndSize, _) => {
            (Some(CornerAndSize), &[CornerAndSize, CentreAndSize])
        }
        (DeclaredFormat::Unheaded | DeclaredFormat::Nothing, _) => {
            let formats =
                &[Corners, CornerAndSize, CentreAndSize][..2 + usize::from(is_normalized)];
            ((declared_format == DeclaredFormat::Unheaded).then_some(Corners), formats)
        }
    };
    let extent = |name: &str| {
        if is_normalized {
            Some([1.0; 2])
        } else {
            Some(
                check::inspect(&input.inventory.storage, &input.finder.find(name).ok()?.photo)
                    .ok()?
                    .header
                    .size
                    .extent(),
            )
        }
    };
    let sample = boxes.iter().step_by(boxes.len().div_ceil(SAMPLE).max(1));
    let sample =
        Vec::from_iter(sample.filter_map(|&(name, numbers)| Some((numbers, extent(name)?))));
    let misfits = |format: BoxFormat| {
        sample.iter().filter(|(numbers, extent)| !format.fits(numbers, *extent)).count()
    };
    let is_possible = |&format: &BoxFormat| MISFITS_ALLOWED * misfits(format) <= sample.len();
    // Some boxes pass their photo's edge, but not most, as when `width` and `height` are the photo's own.
    let is_mostly_right = |format| 2 * misfits(format) <= sample.len();
    match (usual, &Vec::from_iter(formats.iter().copied().filter(is_possible))[..]) {
        (Some(usual), possible) if possible.contains(&usual) => Ok(usual),
        (Some(usual), possible)
            if (possible.is_empty() || !is_normalized && usual == CornerAndSize)
                && is_mostly_right(usual) =>
        {
            Ok(usual)
        }
        (None, &[only]) => Ok(only),
        (None, _) if sample.is_empty() => Ok(CornerAndSize),
        (_, []) => {
            Err(format!("many of its boxes don't lie in their photos; if they are right, {ADVICE}"))
        }
        _ => Err(format!(
            "its boxes may be two corners, a corner and a size, or a centre and a size; {ADVICE}"
        )),
    }
}
