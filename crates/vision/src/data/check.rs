//! Checking each photo of a reading, and fitting its boxes to it.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use image::metadata::Orientation;
use overdub_core::{Result, ensure};

use super::layouts::{Frame, Labels, Mark, Reading};
use super::parts::Part;
use super::survey::Survey;
use super::{Findings, Item, Notice, Object, Split, Task, Truth};
use crate::geometry::{Bounds, Size};
use crate::picture::{self, Header};
use crate::{Picture, malformed, parallel};

pub(super) fn checksum(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes)
}

pub(super) fn inspect(photo: &Path) -> Result<(Header, u32)> {
    ensure!(
        !Picture::is_drawing(photo),
        Format,
        "it is a drawing of a prediction, and not a photo"
    );
    let bytes = picture::read(photo)?;
    Ok((picture::inspect(&bytes)?, checksum(&bytes)))
}

/// What is usable of a reading, by [`Part`].
pub(super) fn splits(survey: &Survey, reading: Reading) -> Result<([Option<Split>; 3], Findings)> {
    let (task, Reading { entries, declared, mut findings, .. }) = (reading.task(), reading);
    let entries = Vec::from_iter(entries);
    let inspected = parallel::map(&entries, |(photo, _)| inspect(photo));
    let mut usable = Vec::new();
    for ((photo, mut entry), inspected) in entries.into_iter().zip(inspected) {
        let fitted = inspected.and_then(|(header, checksum)| {
            if let Labels::Boxes(marks, frame) = &mut entry.labels {
                *marks = fit(
                    marks,
                    *frame,
                    header,
                    &photo,
                    entry.source.as_deref(),
                    &mut findings.notices,
                )?;
            }
            Ok((header.size, checksum))
        });
        match fitted {
            Ok((size, checksum)) => usable.push((photo, entry, size, checksum)),
            Err(error) => findings.notices.push(Notice::skipped(&photo, error)),
        }
    }
    if usable.is_empty() {
        let message =
            format!("none of its labelled photos can be used{}", Findings::hint(&findings.notices));
        return Err(malformed(message).in_file(&survey.root));
    }

    let used = BTreeSet::from_iter(usable.iter().flat_map(|(_, entry, ..)| entry.labels.names()));
    let classes = in_order(used, &declared);
    let numbers = HashMap::<_, _>::from_iter(classes.iter().map(String::as_str).zip(0..));
    let split = |part| {
        let own = usable.iter().filter(|(_, entry, ..)| entry.part == Some(part));
        let items = own.map(|&(ref photo, ref entry, size, checksum)| {
            let object = |mark: &Mark| Object {
                class: numbers[&*mark.label],
                bounds: mark.bounds,
                is_crowd: mark.is_crowd,
            };
            let truth = match &entry.labels {
                Labels::Class(name) => Truth::Class(numbers[&**name]),
                Labels::Boxes(marks, _) => Truth::Objects(marks.iter().map(object).collect()),
            };
            Item { file: Some(photo.clone()), row: 0, size, checksum, truth }
        });
        let split = Split {
            part,
            task,
            classes: classes.clone().into(),
            items: items.collect(),
            source: survey.root.clone(),
            grey: None,
        };
        (split.len() > 0).then_some(split)
    };
    if task == Task::Detection && classes.is_empty() {
        return Err(malformed(format!(
            "its labels have no usable boxes{}",
            Findings::hint(&findings.notices)
        ))
        .in_file(&survey.root));
    }
    Ok((Part::ALL.map(split), findings))
}

/// In the order that a file declares them in, or else as numbers, or else alphabetically.
fn in_order(used: BTreeSet<&str>, declared: &[String]) -> Vec<String> {
    let mut classes = Vec::from_iter(used.into_iter().map(str::to_owned));
    classes.sort_by_cached_key(|name| {
        (
            declared.iter().position(|own| own == name).unwrap_or(usize::MAX),
            name.parse::<u64>().unwrap_or(u64::MAX),
        )
    });
    classes
}

/// The boxes in the upright photo's pixels, clipped to it.
fn fit(
    marks: &[Mark],
    frame: Frame,
    header: Header,
    photo: &Path,
    source: Option<&Path>,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Mark>> {
    let (whole, place) = (header.size.bounds(), placement(frame, header)?);
    if let Frame::Declared(size) = frame
        && ![size, size.transposed()].contains(&header.size)
    {
        notices.push(Notice::remark(photo, "labelled at another size, so its boxes are scaled"));
    }
    let (mut kept, mut overhangs) = (Vec::new(), false);
    for mark in marks {
        let placed = place(mark.bounds);
        let bounds = placed.within(whole);
        if bounds.area() > 0.0 && placed.area().is_finite() {
            // Pascal VOC counts pixels from 1, and YOLO's shares are rounded.
            overhangs |=
                placed.edges().iter().zip(bounds.edges()).any(|(a, b)| (a - b).abs() > 1.0);
            kept.push(Mark { bounds, ..mark.clone() });
        } else {
            let cause = if placed.area() > 0.0 { "is outside the photo" } else { "has no area" };
            let source = source.map_or(String::new(), |source| format!(" in {}", source.display()));
            let reason = format_args!(
                "the box of `{}` at {:?}{source} {cause}, and is left out",
                mark.label,
                placed.edges()
            );
            notices.push(Notice::fault(photo, reason));
        }
    }
    notices.extend(
        overhangs.then(|| Notice::remark(photo, "with a box that was clipped to its edge")),
    );
    Ok(kept)
}

/// What carries a box from the frame that it was drawn in to the upright photo.
pub(super) fn placement(
    frame: Frame,
    Header { size, orientation }: Header,
) -> Result<impl Fn(Bounds) -> Bounds> {
    // A copy at another size has each side rounded.
    let is_like = |own: Size, other: Size| {
        let ([width, height], [other_width, other_height]) = (own.extent(), other.extent());
        (width * other_height - height * other_width).abs()
            <= width + height + other_width + other_height
    };
    let is_sideways = matches!(orientation.to_exif(), 5..);
    let (from, turn) = match frame {
        Frame::Shares => (Bounds::UNIT, Orientation::NoTransforms),
        Frame::Pixels => (size.bounds(), Orientation::NoTransforms),
        Frame::Declared(own) if is_sideways && own != size && own.transposed() == size => {
            (own.bounds(), orientation)
        }
        Frame::Declared(own) if is_like(own, size) => (own.bounds(), Orientation::NoTransforms),
        Frame::Declared(own) if is_sideways && is_like(own.transposed(), size) => {
            (own.bounds(), orientation)
        }
        Frame::Declared(own) => {
            return Err(malformed(format!(
                "it is {size}, but its boxes are for an image of {own}"
            )));
        }
    };
    Ok(move |bounds: Bounds| {
        let ([width, height], turned) = (from.extent(), bounds.transposed());
        let upright = match turn {
            Orientation::Rotate90FlipH => turned,
            Orientation::Rotate90 => turned.mirrored(height),
            Orientation::Rotate270 => bounds.mirrored(width).transposed(),
            Orientation::Rotate270FlipH => bounds.mirrored(width).transposed().mirrored(height),
            _ => return bounds.carried(from, size.bounds()),
        };
        upright.carried(from.transposed(), size.bounds())
    })
}
