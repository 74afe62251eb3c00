//! The tags of a TIFF's first page, read where they lie in the file. BigTIFF has the same with longer words.

use tiff::tags::Tag;

#[derive(Clone, Copy)]
pub(super) struct Directory<'a> {
    pub(super) file: &'a [u8],
    /// The length of a count or an offset.
    word_len: usize,
    first_entry: usize,
    entry_count: usize,
}

impl<'a> Directory<'a> {
    /// `None` if the file ends before the directory does.
    pub(super) fn first(file: &'a [u8]) -> Option<Self> {
        const BIG_TIFF: u64 = 43;
        let number_at = |start: usize, len| Some(number(file, file.get(start..)?.get(..len)?));
        let (word_len, count_len) = if number_at(2, 2)? == BIG_TIFF { (8, 8) } else { (4, 2) };
        let start = usize::try_from(number_at(word_len, word_len)?).ok()?;
        let entry_count = usize::try_from(number_at(start, count_len)?).ok()?;
        let directory = Self { file, word_len, first_entry: start + count_len, entry_count };
        let room = (file.len() - directory.first_entry) / directory.entry_len();
        (entry_count <= room).then_some(directory)
    }

    /// An entry is a tag and a type of two bytes each, then a count and a value or its offset.
    fn entry_len(self) -> usize {
        4 + 2 * self.word_len
    }

    /// Where each entry starts.
    fn entries(self) -> impl Iterator<Item = usize> {
        (self.first_entry..).step_by(self.entry_len()).take(self.entry_count)
    }

    fn entry(self, tag: Tag) -> Option<usize> {
        self.entries().filter(|&entry| self.field(entry, 2) == u64::from(tag.to_u16())).last()
    }

    fn field(self, start: usize, len: usize) -> u64 {
        number(self.file, &self.file[start..][..len])
    }

    /// How many values each tag declares.
    pub(super) fn counts(self) -> impl Iterator<Item = u64> {
        self.entries().map(move |entry| self.field(entry + 4, self.word_len))
    }

    /// The bytes of a tag's values, and the length of each number in them. A fraction is two numbers.
    pub(super) fn values(self, tag: Tag) -> Option<(&'a [u8], usize)> {
        let entry = self.entry(tag)?;
        let (number_len, value_len) = match self.field(entry + 2, 2) {
            // BYTE and UNDEFINED; SHORT; LONG and IFD; RATIONAL; LONG8 and IFD8.
            1 | 7 => (1, 1),
            3 => (2, 2),
            4 | 13 => (4, 4),
            5 => (4, 8),
            16 | 18 => (8, 8),
            _ => return None,
        };
        let len =
            usize::try_from(self.field(entry + 4, self.word_len)).ok()?.checked_mul(value_len)?;
        let mut start = entry + 4 + self.word_len;
        if len > self.word_len {
            start = usize::try_from(self.field(start, self.word_len)).ok()?;
        }
        Some((self.file.get(start..)?.get(..len)?, number_len))
    }

    /// A tag's numbers. There are none if the tag is missing.
    pub(super) fn numbers(self, tag: Tag) -> impl Iterator<Item = u64> {
        let (bytes, number_len) = self.values(tag).unwrap_or((&[], 1));
        bytes.chunks(number_len).map(move |digits| number(self.file, digits))
    }

    /// The first of a tag's numbers.
    pub(super) fn number(self, tag: Tag) -> Option<u32> {
        self.numbers(tag).next().map(|number| number.try_into().unwrap_or(u32::MAX))
    }

    pub(super) fn fractions<const N: usize>(self, tag: Tag) -> Option<[f32; N]> {
        let mut numbers = self.numbers(tag).map(|number| number as f32);
        let fractions = std::iter::from_fn(|| Some(numbers.next()? / numbers.next()?));
        Vec::from_iter(fractions.take(N).filter(|fraction| fraction.is_finite())).try_into().ok()
    }

    /// Gives a tag, if it is there, this one value in a copy of the file.
    pub(super) fn overwrite(self, copy: &mut [u8], tag: Tag, value: u32) {
        const LONG: u64 = 4;
        let Some(entry) = self.entry(tag) else { return };
        let mut start = entry + 2;
        for (field, len) in [(LONG, 2), (1, self.word_len), (value.into(), 4)] {
            let digits = &mut copy[start..][..len];
            digits.copy_from_slice(&field.to_le_bytes()[..len]);
            if is_big_endian(self.file) {
                digits.reverse();
            }
            start += len;
        }
    }
}

fn is_big_endian(file: &[u8]) -> bool {
    file.starts_with(b"MM")
}

fn number(file: &[u8], digits: &[u8]) -> u64 {
    let append = |number: u64, &digit: &u8| number << 8 | u64::from(digit);
    if is_big_endian(file) { digits.iter().fold(0, append) } else { digits.iter().rfold(0, append) }
}
