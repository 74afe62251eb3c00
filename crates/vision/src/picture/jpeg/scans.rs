//! Following a JPEG's Huffman codes to the end of its image, without working out any pixel.
//!
//! Sequential scans are read as in annex F of ITU-T T.81, and progressive ones as in annex G.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use image::RgbImage;
use image::codecs::jpeg::JpegEncoder;

use super::segments::{
    BASELINE_FRAME, HUFFMAN_TABLES, PROGRESSIVE_FRAME, RESTART_INTERVAL, START_OF_SCAN, segments,
};

/// Encoders write about ten. The bound keeps a damaged file from taking long.
const MAX_SCANS: usize = 256;

/// Why the end of an image wasn't found.
pub(super) enum ScanError {
    /// A scan's data ends before its last block, or a table or a scan's header runs on into something else.
    CutShort,
    /// The coded data breaks the standard, or the scans leave some coefficients out.
    Irregular,
}

use ScanError::{CutShort, Irregular};

/// Where in the file the scan ends that completes the image.
pub(super) fn end_of_last(bytes: &[u8]) -> Result<usize, ScanError> {
    let (mut frame, mut tables, mut restart_interval) = (None, Tables::standard()?, 0);
    let mut scans = 0;
    for segment in segments(bytes) {
        match (segment.marker, segment.content, &mut frame) {
            (marker @ BASELINE_FRAME..=PROGRESSIVE_FRAME, header, None) => {
                frame = Some(Frame::new(header, marker == PROGRESSIVE_FRAME).ok_or(Irregular)?);
            }
            // This is the frame of another image, which follows the cut.
            (BASELINE_FRAME..=PROGRESSIVE_FRAME, ..) => break,
            (HUFFMAN_TABLES, definitions, _) => tables.define(definitions).ok_or(CutShort)?,
            (RESTART_INTERVAL, &[high, low], _) => {
                restart_interval = u16::from_be_bytes([high, low])
            }
            (START_OF_SCAN, header, Some(frame)) if scans < MAX_SCANS => {
                let mut bits = Bits { unread: segment.coded, byte: 0, count: 0 };
                frame.follow(header, &tables, restart_interval.into(), &mut bits)?;
                scans += 1;
                if frame.components.iter().all(|component| component.complete == u64::MAX) {
                    let end = segment.end - bits.unread.len();
                    return if is_true_end(&bytes[..end], &bits) {
                        Ok(end)
                    } else {
                        Err(Irregular)
                    };
                }
            }
            _ => {}
        }
    }
    Err(Irregular)
}

/// Whether the image really ends here. Bytes appended to a truncated file may decode as the missing
/// blocks, but they seldom end as an encoder does, with ones to fill the byte. Nor does an image
/// end in the middle of padding or text.
fn is_true_end(image: &[u8], bits: &Bits<'_>) -> bool {
    // About one scan in 100,000 ends in this many printable bytes by chance.
    const TEXT_LEN: usize = 12;
    let Some(&next) = bits.unread.first() else { return true };
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let is_amid_text = is_text(&next) && image.iter().rev().take(TEXT_LEN).all(is_text);
    bits.byte.trailing_ones() >= bits.count && !image.ends_with(&[next; 2]) && !is_amid_text
}

struct Frame {
    is_progressive: bool,
    /// The width and the height, in pixels.
    size: [usize; 2],
    components: Vec<Component>,
}

struct Component {
    id: u8,
    /// Its blocks across and down a minimum coded unit (MCU).
    sampling: [usize; 2],
    /// A bit for each of the 64 coefficients whose lowest bit has been sent.
    complete: u64,
    /// For each block of a progressive image, a bit for each coefficient that isn't zero so far.
    nonzero: Vec<u64>,
}

impl Frame {
    fn new(header: &[u8], is_progressive: bool) -> Option<Self> {
        let ([_precision, size @ .., _count], components) = header.split_first_chunk::<6>()?;
        let size = [2, 0].map(|at| u16::from_be_bytes([size[at], size[at + 1]]).into());
        let component = |&[id, factors, _quantization]: &[u8; 3]| Component {
            id,
            sampling: nibbles(factors).map(|factor| factor.max(1).into()),
            complete: 0,
            nonzero: Vec::new(),
        };
        let components = components.as_chunks().0.iter().map(component).collect();
        Some(Self { is_progressive, size, components })
    }

    /// The number of blocks that cover the image, for a component with these sampling factors.
    fn block_count(&self, sampling: [usize; 2]) -> usize {
        let along = |axis: usize| {
            let finest = self.components.iter().map(|component| component.sampling[axis]).max();
            (self.size[axis] * sampling[axis]).div_ceil(8 * finest.unwrap_or(1))
        };
        along(0) * along(1)
    }

    /// Reads all the blocks of one scan.
    fn follow(
        &mut self,
        header: &[u8],
        tables: &Tables<'_>,
        restart_interval: usize,
        bits: &mut Bits<'_>,
    ) -> Result<(), ScanError> {
        let &[_count, ref selectors @ .., first, last, approximation] = header else {
            return Err(CutShort);
        };
        let (band, [previous_bit, lowest_bit]) = match self.is_progressive {
            // A sequential scan, which has every coefficient, would belong to an image after a cut.
            true if first <= last && last < 64 && (first > 0 || last == 0) => {
                (first..=last, nibbles(approximation))
            }
            true => return Err(CutShort),
            false => (0..=63, [0, 0]),
        };
        let mut members = Vec::new();
        for &[id, selector] in selectors.as_chunks().0 {
            let index = self.components.iter().position(|component| component.id == id);
            members.push((index.ok_or(CutShort)?, tables.selected(selector).ok_or(CutShort)?));
        }
        // In a scan of one component, each block is an MCU.
        let (mcus, is_interleaved) = match members[..] {
            [] => return Err(CutShort),
            [(index, _)] => (self.block_count(self.components[index].sampling), false),
            _ => (self.block_count([1, 1]), true),
        };
        for &(index, _) in &members {
            let component = &mut self.components[index];
            if lowest_bit == 0 {
                component.complete |= mask(&band);
            }
            if self.is_progressive && !is_interleaved {
                component.nonzero.resize(mcus, 0);
            }
        }
        let mut scan = Scan { bits, band, is_refinement: previous_bit > 0, empty_blocks: 0 };
        for mcu in 0..mcus {
            if restart_interval > 0 && mcu > 0 && mcu % restart_interval == 0 {
                scan.bits.restart()?;
                scan.empty_blocks = 0;
            }
            for &(index, tables) in &members {
                let Component { sampling: [across, down], nonzero, .. } =
                    &mut self.components[index];
                for _ in 0..if is_interleaved { *across * *down } else { 1 } {
                    scan.block(tables, nonzero.get_mut(mcu).unwrap_or(&mut 0))?;
                }
            }
        }
        Ok(())
    }
}

struct Scan<'a, 'b> {
    bits: &'a mut Bits<'b>,
    /// The coefficients that it holds, in zigzag order.
    band: RangeInclusive<u8>,
    /// Whether it adds a bit to coefficients that an earlier scan began.
    is_refinement: bool,
    /// How many more blocks have no new coefficient, which the standard calls EOBRUN.
    empty_blocks: u32,
}

impl Scan<'_, '_> {
    fn block(&mut self, [dc, ac]: [Table<'_>; 2], nonzero: &mut u64) -> Result<(), ScanError> {
        let (mut next, last) = self.band.clone().into_inner();
        if next == 0 {
            let len = if self.is_refinement { 1 } else { self.bits.symbol(dc)? };
            self.bits.read(len.into())?;
            next = 1;
        }
        while next <= last && self.empty_blocks == 0 {
            let [mut zeros, len] = nibbles(self.bits.symbol(ac)?);
            if len == 0 && zeros < 15 {
                self.empty_blocks = (1 << zeros) + self.bits.read(zeros.into())?;
                break;
            }
            self.bits.read(len.into())?;
            // A refinement has a bit for each earlier coefficient that it passes on its way.
            loop {
                if next > last {
                    return Err(Irregular);
                } else if self.is_refinement && *nonzero >> next & 1 == 1 {
                    self.bits.read(1)?;
                } else if zeros == 0 {
                    break;
                } else {
                    zeros -= 1;
                }
                next += 1;
            }
            *nonzero |= u64::from(len > 0) << next;
            next += 1;
        }
        if self.empty_blocks > 0 {
            self.empty_blocks -= 1;
            if self.is_refinement {
                self.bits.read((*nonzero & mask(&(next..=last))).count_ones())?;
            }
        }
        Ok(())
    }
}

/// A Huffman table.
#[derive(Clone, Copy, Default)]
struct Table<'a> {
    /// The number of codes of each length from 1 to 16.
    counts: &'a [u8],
    symbols: &'a [u8],
}

/// The four tables for DC coefficients, and the four for AC.
#[derive(Default)]
struct Tables<'a>([[Table<'a>; 4]; 2]);

impl<'a> Tables<'a> {
    /// The tables of annex K, which a webcam's frames use without defining them, and which our
    /// encoder writes.
    fn standard() -> Result<Self, ScanError> {
        static SAMPLE: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| {
            let mut bytes = Vec::new();
            JpegEncoder::new(&mut bytes).encode_image(&RgbImage::new(1, 1)).ok()?;
            Some(bytes)
        });
        let mut tables = Self::default();
        for segment in segments(SAMPLE.as_ref().ok_or(Irregular)?) {
            if segment.marker == HUFFMAN_TABLES {
                tables.define(segment.content).ok_or(Irregular)?;
            }
        }
        Ok(tables)
    }

    fn define(&mut self, mut definitions: &'a [u8]) -> Option<()> {
        while let Some(&name) = definitions.split_off_first() {
            let counts = definitions.split_off(..16)?;
            let symbols = definitions.split_off(..counts.iter().copied().map(usize::from).sum())?;
            let [class, slot] = nibbles(name).map(usize::from);
            *self.0.get_mut(class)?.get_mut(slot)? = Table { counts, symbols };
        }
        Some(())
    }

    fn selected(&self, selector: u8) -> Option<[Table<'a>; 2]> {
        match nibbles(selector).map(usize::from) {
            [dc @ 0..4, ac @ 0..4] => Some([self.0[0][dc], self.0[1][ac]]),
            _ => None,
        }
    }
}

/// A scan's coded data.
struct Bits<'a> {
    unread: &'a [u8],
    byte: u8,
    /// How many of the low bits of `byte` are yet to be read.
    count: u32,
}

impl Bits<'_> {
    fn next(&mut self) -> Result<u32, ScanError> {
        if self.count == 0 {
            (self.byte, self.unread) = match self.unread {
                [0xFF, 0x00, rest @ ..] => (0xFF, rest),
                [] | [0xFF] => return Err(CutShort),
                [0xFF, ..] => return Err(Irregular),
                [byte, rest @ ..] => (*byte, rest),
            };
            self.count = 8;
        }
        self.count -= 1;
        Ok(u32::from(self.byte >> self.count & 1))
    }

    /// Only the last 32 bits are returned.
    fn read(&mut self, count: u32) -> Result<u32, ScanError> {
        (0..count).try_fold(0, |number, _| Ok(number << 1 | self.next()?))
    }

    fn symbol(&mut self, table: Table<'_>) -> Result<u8, ScanError> {
        // The codes of one length are consecutive numbers, and `rank` counts from the first of them.
        let (mut rank, mut shorter_codes) = (0, 0);
        for count in table.counts.iter().copied().map(usize::from) {
            rank = 2 * rank + self.next()? as usize;
            if rank < count {
                return Ok(table.symbols[shorter_codes + rank]);
            }
            (rank, shorter_codes) = (rank - count, shorter_codes + count);
        }
        Err(Irregular)
    }

    /// Passes the rest of this byte, any fill bytes, and a restart marker.
    fn restart(&mut self) -> Result<(), ScanError> {
        let fill_len = self.unread.iter().take_while(|&&byte| byte == 0xFF).count();
        self.unread = match &self.unread[fill_len..] {
            [0xD0..=0xD7, rest @ ..] if fill_len > 0 => rest,
            [] => return Err(CutShort),
            _ => return Err(Irregular),
        };
        self.count = 0;
        Ok(())
    }
}

fn nibbles(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15]
}

/// A bit for each coefficient of a band that isn't empty.
fn mask(band: &RangeInclusive<u8>) -> u64 {
    u64::MAX << band.start() & u64::MAX >> (63 - band.end())
}
