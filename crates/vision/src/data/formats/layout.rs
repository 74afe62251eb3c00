//! The names of the formats.

use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;

use overdub_core::{Error, ErrorKind, Result};

use crate::data::files::paths;

/// A form that labels come in. Of two that hold the same labels, the earlier is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Layout {
    /// Pascal VOC: an XML file for each photo, beside it or in a folder of their own.
    Voc,
    /// COCO's JSON.
    Coco,
    /// Create ML's JSON, which is also Turi Create's.
    CreateMl,
    /// CVAT's XML, for images or for a video's frames.
    Cvat,
    /// LabelMe: a JSON file for each photo.
    LabelMe,
    /// Label Studio's JSON, JSON-MIN or CSV.
    LabelStudio,
    /// The VGG Image Annotator's JSON or CSV.
    Via,
    /// YOLO: a text file for each photo.
    Yolo,
    /// A table of files, with a class or boxes in each row.
    Csv,
    /// A folder for each class.
    Folders,
    /// MNIST's files of grey images and their labels.
    Idx,
}

impl Layout {
    /// Each layout with its name, its description and the extensions of its files.
    const ALL: [(Self, &'static str, &'static str, &'static str); 11] = [
        (Self::Voc, "voc", "Pascal VOC", "xml"),
        (Self::Coco, "coco", "COCO JSON", "json"),
        (Self::CreateMl, "createml", "Create ML JSON", "json"),
        (Self::Cvat, "cvat", "CVAT XML", "xml"),
        (Self::LabelMe, "labelme", "LabelMe JSON", "json"),
        (Self::LabelStudio, "labelstudio", "Label Studio", "json csv tsv"),
        (Self::Via, "via", "VIA", "json csv"),
        (Self::Yolo, "yolo", "YOLO text", "txt yaml yml names labels"),
        (Self::Csv, "csv", "CSV", "csv tsv xlsx xls ods"),
        (Self::Folders, "folders", "class folders", ""),
        (Self::Idx, "idx", "IDX", ""),
    ];

    /// The word that it is parsed from, such as `voc`.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// The command's options that choose between labels in this layout and in another.
    pub(in crate::data) fn options_against(self, other: Self) -> String {
        if self == other {
            "--labels FILE".to_owned()
        } else {
            format!("--layout {} or --layout {}", self.name(), other.name())
        }
    }

    /// Whether a file has one of the extensions that this layout uses.
    pub(in crate::data) fn may_be_in(self, file: &Path) -> bool {
        Self::ALL[self as usize]
            .3
            .split_whitespace()
            .any(|extension| extension == paths::extension(file))
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].2)
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = name.replace(['-', '_', ' '], "");
        let found = Self::ALL.iter().find(|(_, known, ..)| known.eq_ignore_ascii_case(&name));
        let names = || Self::ALL.map(|(_, name, ..)| name).join(", ");
        found
            .map(|(layout, ..)| *layout)
            .ok_or_else(|| Error::new(ErrorKind::Invalid, format!("give one of {}", names())))
    }
}
