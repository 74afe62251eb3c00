//! NumPy's `.npy`: a magic string, a version, a header that is a Python dictionary, and the elements.
//!
//! The `npyz` crate would need a C compiler, which the library with no features must not. It also
//! allocates whatever length a header claims, and refuses the files that Python 2 wrote.

use std::io::Read;

use overdub_core::{DType, Result, Tensor, ensure};

use super::entry::{Entry, byte_count, malformed, read_bytes};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit is 10,000 bytes.
const MAX_HEADER: usize = 1 << 16;

/// Each NumPy type code, and the type that it is read as. Codes that have to be widened come last.
const TYPES: [(&str, DType); 13] = [
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("f2", DType::F16),
    ("i8", DType::I64),
    ("i4", DType::I32),
    ("i1", DType::I8),
    ("u1", DType::U8),
    ("b1", DType::Bool),
    ("c8", DType::C64),
    ("c16", DType::C128),
    ("i2", DType::I32),
    ("u2", DType::I32),
    ("u4", DType::I64),
];

pub(super) fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    let code = TYPES.iter().find(|pair| pair.1 == tensor.dtype()).map(|pair| pair.0);
    let code = code.ok_or_else(|| {
        malformed(format!("NumPy has no {}; cast it, or save it as safetensors", tensor.dtype()))
    })?;
    let order = if tensor.dtype().size() == 1 {
        '|'
    } else if cfg!(target_endian = "big") {
        '>'
    } else {
        '<'
    };
    let shape = Vec::from_iter(tensor.shape().iter().map(usize::to_string)).join(", ")
        + if tensor.rank() == 1 { "," } else { "" };
    let header =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // Spaces and a newline pad the header, so that the elements start at a multiple of 64 bytes.
    let len = (MAGIC.len() + 4 + header.len() + 1).next_multiple_of(64) - MAGIC.len() - 4;
    let prefix = u16::try_from(len).map_err(|_| malformed("it has too many axes"))?.to_le_bytes();
    Ok([
        MAGIC,
        &[1, 0],
        &prefix,
        format!("{header:<0$}\n", len - 1).as_bytes(),
        &tensor.to_bytes()?,
    ]
    .concat())
}

pub(super) struct Header {
    code: String,
    is_big_endian: bool,
    is_column_major: bool,
    shape: Vec<usize>,
}

impl Header {
    /// Reads an array's header, and checks that it describes `len` bytes, header included.
    pub(super) fn read(from: &mut impl Read, len: u64) -> Result<Self> {
        let start = read_bytes(&mut *from, &[8], 1)?;
        ensure!(start.starts_with(MAGIC), Format, "it isn't a NumPy array");
        ensure!(
            (1..=3).contains(&start[6]),
            Format,
            "it has version {} of NumPy's format, not 1 to 3",
            start[6]
        );
        let prefix = read_bytes(&mut *from, &[if start[6] == 1 { 2 } else { 4 }], 1)?;
        let header_len = prefix.iter().rfold(0, |len, &byte| len << 8 | usize::from(byte));
        ensure!(
            header_len <= MAX_HEADER,
            Format,
            "its header has {header_len} bytes, above the limit of {MAX_HEADER}"
        );
        let text = String::from_utf8_lossy(&read_bytes(from, &[header_len], 1)?).replace('"', "'");
        let header = Self::parse(&text.split_whitespace().collect::<String>());
        let header = header.ok_or_else(|| {
            malformed("its header is damaged, or describes records and not numbers")
        })?;
        if header.dtype().is_ok() {
            let expected = byte_count(&header.shape, header.size())
                .saturating_add(8 + prefix.len() + header_len);
            ensure!(
                len == expected as u64,
                Format,
                "it has {len} bytes, but its header describes {expected}; copy it again"
            );
        }
        Ok(header)
    }

    fn parse(text: &str) -> Option<Self> {
        let after = |key: &str| Some(text.split_once(key)?.1);
        let (order, code) = after("'descr':'")?.split_once('\'')?.0.split_at_checked(1)?;
        let is_big_endian = match order {
            "<" | ">" => order == ">",
            "|" | "=" => cfg!(target_endian = "big"),
            _ => return None,
        };
        let layout = after("'fortran_order':")?;
        let is_column_major =
            ["False", "True"].iter().position(|word| layout.starts_with(word))? == 1;
        // Python 2 wrote an `L` after a long integer.
        let sizes = after("'shape':(")?.split_once(')')?.0.split_terminator(',');
        let shape =
            sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
        Some(Self { code: code.to_owned(), is_big_endian, is_column_major, shape })
    }

    fn dtype(&self) -> Result<DType, String> {
        TYPES
            .iter()
            .find(|pair| pair.0 == self.code)
            .map(|pair| pair.1)
            .ok_or_else(|| format!("NumPy's {}", self.code))
    }

    /// Returns the size in bytes of one stored element. The type code must be a supported one.
    fn size(&self) -> usize {
        self.code[1..].parse().unwrap_or_default()
    }

    pub(super) fn entry(&self, name: &str) -> Entry {
        Entry::new(name, self.shape.clone(), self.dtype())
    }

    /// Reads the elements that follow the header.
    pub(super) fn tensor(&self, from: impl Read) -> Result<Tensor> {
        let (dtype, size) = (self.dtype().map_err(malformed)?, self.size());
        let mut bytes = read_bytes(from, &self.shape, size)?;
        if self.is_big_endian {
            bytes.chunks_mut(size.min(dtype.real().size())).for_each(<[u8]>::reverse);
        }
        if size < dtype.size() {
            let fill = |value: &[u8]| {
                if self.code.starts_with('i') && value[size - 1] >= 128 { 255 } else { 0 }
            };
            let widen = |value: &[u8]| {
                Vec::from_iter(
                    value.iter().copied().chain(std::iter::repeat(fill(value))).take(dtype.size()),
                )
            };
            bytes = bytes.chunks(size).flat_map(widen).collect();
        }
        if cfg!(target_endian = "big") {
            bytes.chunks_mut(dtype.real().size()).for_each(<[u8]>::reverse);
        }
        if !self.is_column_major {
            return Tensor::from_bytes(&bytes, dtype, &self.shape);
        }
        let reversed =
            Tensor::from_bytes(&bytes, dtype, Vec::from_iter(self.shape.iter().rev().copied()))?;
        reversed.permute(Vec::from_iter((0..self.shape.len()).rev()))
    }
}
