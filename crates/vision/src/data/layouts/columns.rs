//! Telling what a table's columns hold, from their headings and their cells.

use std::collections::HashSet;

use csv::StringRecord;

use super::table::cell;
use crate::data::parts::Part;
use crate::data::text;

/// The rows that are looked at to find the column of files.
const SAMPLE: usize = 200;

// Headings, in lower case and with only their letters and digits. Earlier ones are preferred.
const FILE: &str =
    "filename filepath file path imagepath imagename imagefile image img photo picture imageid";
const CLASS: &str = "classname labelname categoryname label class category labels classes species breed type tag target name classid labelid categoryid";
const SPLIT: &str = "split set subset dataset datasets partition phase usage";
const CORNERS: [[&str; 4]; 6] = [
    ["xmin", "ymin", "xmax", "ymax"],
    ["minx", "miny", "maxx", "maxy"],
    ["x1", "y1", "x2", "y2"],
    ["x0", "y0", "x1", "y1"],
    ["left", "top", "right", "bottom"],
    ["xtl", "ytl", "xbr", "ybr"],
];
const CORNER: [&str; 2] = ["bboxx boxx xmin left x1 x0 x", "bboxy boxy ymin top y1 y0 y"];
const CENTRE: [&str; 2] =
    ["xcenter xcentre centerx centrex cx xc", "ycenter ycentre centery centrey cy yc"];
const EXTENT: [&str; 2] =
    ["bboxwidth boxwidth bboxw boxw w width", "bboxheight boxheight bboxh boxh h height"];
const SIZE: [&str; 2] = ["imagewidth imgwidth imgw width", "imageheight imgheight imgh height"];

pub(super) struct Columns {
    pub(super) count: usize,
    pub(super) file: usize,
    pub(super) class: Class,
    pub(super) split: Option<usize>,
    pub(super) boxes: Option<(Geometry, [usize; 4])>,
    /// The photo's width and height.
    pub(super) size: Option<[usize; 2]>,
}

pub(super) enum Class {
    Named(usize),
    /// A column of zeros and ones for each class.
    Ticked(Vec<(usize, String)>),
    /// Boxes that are all of one kind.
    Unnamed,
}

#[derive(Clone, Copy)]
pub(super) enum Geometry {
    Corners,
    CornerAndSize,
    CentreAndSize,
}

/// The columns that have no role yet.
struct Free<'a> {
    /// Each with its simplified heading.
    columns: Vec<(usize, String)>,
    rows: &'a [StringRecord],
}

impl Free<'_> {
    fn find(&self, headings: &str) -> Option<usize> {
        headings
            .split(' ')
            .find_map(|heading| Some(self.columns.iter().find(|(_, own)| own == heading)?.0))
    }

    /// Takes a column for each list of headings, or none.
    fn take<const N: usize>(&mut self, headings: [&str; N]) -> Option<[usize; N]> {
        let found: Vec<usize> =
            headings.iter().map(|headings| self.find(headings)).collect::<Option<_>>()?;
        self.remove(&found);
        found.try_into().ok()
    }

    fn remove(&mut self, taken: &[usize]) {
        self.columns.retain(|(column, _)| !taken.contains(column));
    }

    fn filled(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| cell(row, column)).filter(|cell| !cell.is_empty())
    }

    /// Those in which nearly all cells that aren't empty pass a test.
    fn mostly(&self, test: impl Fn(&str) -> bool) -> Vec<usize> {
        let passes = |&column: &usize| {
            10 * self.filled(column).filter(|cell| test(cell)).count()
                > 8 * self.filled(column).count()
        };
        self.columns.iter().map(|&(column, _)| column).filter(passes).collect()
    }
}

impl Columns {
    /// The columns, and the rows below any headings.
    pub(super) fn of(
        mut rows: Vec<StringRecord>,
        is_photo: impl Fn(&str) -> bool,
    ) -> Result<(Self, Vec<StringRecord>), String> {
        // A title, or a spreadsheet's `sep=;`, may stand above the table.
        let is_title = |row: &&StringRecord| {
            row.iter().filter(|cell| !cell.is_empty()).count() < 2 && !row.iter().any(&is_photo)
        };
        rows.drain(..rows.iter().take_while(is_title).count());
        let first = rows.first().cloned().ok_or("it isn't a table of photos and their labels")?;
        let simplified = |heading: &str| {
            String::from_iter(heading.to_lowercase().chars().filter(|c| c.is_alphanumeric()))
        };
        let headings = Vec::from_iter(first.iter().map(simplified));
        let likeness = |column: usize| {
            let sample =
                rows.iter().step_by(rows.len().div_ceil(SAMPLE)).map(|row| cell(row, column));
            let photos = HashSet::<_>::from_iter(sample.filter(|name| is_photo(name)));
            // Row numbers and class numbers may happen to be photos' names too.
            let is_likely = FILE.split(' ').any(|own| own == headings[column])
                || photos.iter().any(|name| text::number(name).is_none());
            (!photos.is_empty()).then_some((is_likely, photos.len(), std::cmp::Reverse(column)))
        };
        let (.., std::cmp::Reverse(file)) = (0..first.len())
            .filter_map(likeness)
            .max()
            .ok_or("none of its columns names a photo that is here")?;
        let has_extension =
            |name: &str| name.rsplit_once('.').is_some_and(|(_, end)| (3..=4).contains(&end.len()));
        let has_headings = !is_photo(&first[file])
            && (!has_extension(&first[file]) || FILE.contains(&headings[file]));
        if has_headings {
            rows.remove(0);
        }
        let columns = headings
            .into_iter()
            .map(|heading| if has_headings { heading } else { String::new() })
            .enumerate();
        let mut free =
            Free { columns: columns.filter(|&(column, _)| column != file).collect(), rows: &rows };
        let empty =
            Vec::from_iter((0..first.len()).filter(|&column| free.filled(column).next().is_none()));
        free.remove(&empty);
        Ok((Self::with_roles(free, file, &first, has_headings)?, rows))
    }

    fn with_roles(
        mut free: Free<'_>,
        file: usize,
        first: &StringRecord,
        has_headings: bool,
    ) -> Result<Self, String> {
        let splits = free.mostly(|cell| Part::named_in(cell).is_some());
        let named_split = free.find(SPLIT).filter(|column| splits.contains(column));
        let split = named_split.or(splits
            .first()
            .copied()
            .filter(|&column| free.columns.len() > 1 && free.find(CLASS) != Some(column)));
        free.remove(split.as_slice());

        let corners = CORNERS.into_iter().find_map(|headings| free.take(headings));
        let mut boxes = corners.map(|columns| (Geometry::Corners, columns));
        for (geometry, [x, y]) in
            [(Geometry::CentreAndSize, CENTRE), (Geometry::CornerAndSize, CORNER)]
        {
            boxes = boxes.or_else(|| Some((geometry, free.take([x, y, EXTENT[0], EXTENT[1]])?)));
        }
        let (size, class) = (free.take(SIZE), free.take([CLASS]));
        let numbers = free.mostly(|cell| text::number(cell).is_some());
        let ticks = free.mostly(|cell| matches!(text::number(cell), Some(0.0 | 1.0)));
        let is_ticked =
            has_headings && class.is_none() && ticks.len() > 1 && ticks.len() == free.columns.len();
        if boxes.is_none() && numbers.len() >= 4 && !is_ticked {
            let repeats = HashSet::<_>::from_iter(free.filled(file)).len() < free.rows.len();
            match numbers[..] {
                [x0, y0, x1, y1] if !has_headings => {
                    boxes = Some((Geometry::Corners, [x0, y0, x1, y1]))
                }
                _ if repeats || !has_headings => {
                    return Err(
                        "it seems to hold boxes; head their columns xmin, ymin, xmax and ymax"
                            .into(),
                    );
                }
                _ => {}
            }
            free.remove(&numbers);
        }

        // Of columns with unknown headings, the class is the one of words, or else the one that repeats.
        let mut rest = Vec::from_iter(free.columns.iter().map(|&(column, _)| column));
        let repeats = |column: &usize| {
            HashSet::<_>::from_iter(free.filled(*column)).len() < free.filled(*column).count()
        };
        for test in
            [&|column: &usize| !numbers.contains(column), &repeats] as [&dyn Fn(&usize) -> bool; 2]
        {
            if rest.iter().any(test) {
                rest.retain(test);
            }
        }
        let class = match (class, &rest[..]) {
            (Some([column]), _) => Class::Named(column),
            _ if is_ticked => Class::Ticked(
                ticks.into_iter().map(|column| (column, first[column].to_owned())).collect(),
            ),
            (None, &[column]) if boxes.is_none() || !numbers.contains(&column) => {
                Class::Named(column)
            }
            (None, []) if boxes.is_some() => Class::Unnamed,
            _ => {
                return Err(
                    "it isn't clear which column holds the class; head that one `label`".into()
                );
            }
        };
        Ok(Self { count: first.len(), file, class, split, boxes, size })
    }
}
