//! MNIST's file format: two zero bytes, a type, a rank, big-endian sizes, then the elements.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use overdub_core::{DType, Error, ErrorKind, Result, Tensor};

use crate::malformed;

const UNSIGNED_BYTE: u8 = 0x08;
const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];

pub(super) enum Source {
    File(PathBuf),
    BuiltIn(&'static str, &'static [u8]),
}

impl Source {
    fn path(&self) -> &Path {
        match self {
            Self::File(path) => path,
            Self::BuiltIn(name, _) => Path::new(name),
        }
    }

    /// The bytes from the start, unpacked if their content says that they are gzipped.
    fn reader(&self) -> io::Result<Box<dyn Read>> {
        let mut stored: Box<dyn BufRead> = match *self {
            Self::File(ref path) => Box::new(BufReader::new(std::fs::File::open(path)?)),
            Self::BuiltIn(_, bytes) => Box::new(bytes),
        };
        let gzipped = stored.fill_buf()?.starts_with(&GZIP_MAGIC);
        Ok(if gzipped { Box::new(MultiGzDecoder::new(stored)) } else { stored })
    }
}

/// A file of bytes whose length is known to match its header.
pub(super) struct Idx {
    source: Source,
    shape: Vec<usize>,
}

impl Idx {
    /// Reads the file through once, keeping nothing, so that a false header reserves no memory.
    pub(super) fn open(source: Source, rank: u8) -> Result<Self> {
        let shape = measure(&source, rank).map_err(|error| error.in_file(source.path()))?;
        Ok(Self { source, shape })
    }

    pub(super) fn path(&self) -> &Path {
        self.source.path()
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(super) fn read(&self) -> Result<Tensor> {
        let read = || {
            let (header, mut bytes) = (4 + 4 * self.shape.len(), Vec::new());
            let len = header + self.shape.iter().product::<usize>();
            bytes
                .try_reserve_exact(len)
                .map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
            self.source.reader()?.take(len as u64).read_to_end(&mut bytes).map_err(damaged)?;
            Tensor::from_bytes(bytes.get(header..).unwrap_or_default(), DType::U8, &self.shape)
        };
        read().map_err(|error| error.in_file(self.path()))
    }
}

fn damaged(error: io::Error) -> Error {
    malformed(format!("it is cut short or damaged ({error}); copy it again"))
}

fn measure(source: &Source, rank: u8) -> Result<Vec<usize>> {
    let mut reader = source.reader()?;
    let mut word = || {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| bytes).map_err(damaged)
    };
    match word()? {
        [0, 0, UNSIGNED_BYTE, found] if found == rank => {}
        [0, 0, UNSIGNED_BYTE, found] => {
            let expected = if rank == 1 { "labels have 1" } else { "grey images have 3" };
            return Err(malformed(format!("it has {found} axes, but {expected}")));
        }
        [0, 0, other, _] => {
            return Err(malformed(format!(
                "its elements have type {other:#04x}; only unsigned bytes (0x08) are read"
            )));
        }
        _ => return Err(malformed("it isn't an IDX file")),
    }
    let shape =
        (0..rank).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<Vec<_>>>()?;
    let expected: u128 = shape.iter().map(|&size| size as u128).product();
    let limit = u64::try_from(expected + 1).unwrap_or(u64::MAX);
    match u128::from(io::copy(&mut reader.take(limit), &mut io::sink()).map_err(damaged)?) {
        found if found < expected => Err(malformed(format!(
            "it is cut short: its sizes {shape:?} need {expected} bytes, but it has {found}; copy it again"
        ))),
        found if found > expected => {
            Err(malformed(format!("it has more bytes than its sizes {shape:?} describe")))
        }
        0 => Err(malformed(format!("it is empty: its sizes are {shape:?}"))),
        _ => Ok(shape),
    }
}
