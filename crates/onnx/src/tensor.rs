//! Tensors and their element types, as ONNX stores them.

use overdub_core::context::without_contexts;
use overdub_core::{DType, Element, Result, Tensor, ensure};
use prost::bytes::Bytes;

use crate::{malformed, proto};

const CODES: [(i32, DType); 9] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (16, DType::BF16),
];

const UINT4: i32 = 21;
const INT4: i32 = 22;

/// The most axes that a tensor may have. Some ops take time that grows with the square of the rank.
const MAX_RANK: usize = 64;

pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(
        rank <= MAX_RANK,
        Invalid,
        "a tensor would have {rank} axes, and the limit is {MAX_RANK}"
    );
    Ok(())
}

/// Returns the element type with this code. The error describes a type that isn't supported.
pub(crate) fn dtype(code: i32) -> Result<DType, String> {
    let name = match code {
        4 => "uint16",
        5 => "int16",
        8 => "string",
        12 => "uint32",
        13 => "uint64",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        UINT4 | INT4 => "4-bit integer",
        23 => "float4",
        25 | 26 => "2-bit integer",
        27 | 28 => "float6",
        _ => &format!("number {code}"),
    };
    let known = CODES.iter().find(|(known, _)| *known == code);
    known.map(|&(_, dtype)| dtype).ok_or_else(|| format!("the element type {name}"))
}

pub(crate) fn code(dtype: DType) -> i32 {
    CODES.iter().find(|(_, known)| *known == dtype).map_or(0, |&(code, _)| code)
}

/// A tensor's type, its shape, and the bytes that those need.
pub(crate) fn describe(tensor: &proto::Tensor) -> Result<(DType, Vec<usize>, usize)> {
    let dtype = dtype(tensor.data_type).map_err(|name| malformed(format!("it has {name}")))?;
    ensure!(tensor.segment.is_none(), Format, "it is stored in segments");
    check_rank(tensor.dims.len())?;
    let shape: Option<Vec<usize>> = tensor.dims.iter().map(|&size| size.try_into().ok()).collect();
    let bytes = |shape: Vec<usize>| {
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size))?;
        Some((dtype, shape, bytes))
    };
    shape
        .and_then(bytes)
        .ok_or_else(|| malformed(format!("its shape {:?} is impossible", tensor.dims)))
}

/// Decodes a tensor. It uses the raw bytes in place if there are any, and otherwise the list of
/// numbers.
pub(crate) fn decode(tensor: &proto::Tensor) -> Result<Tensor> {
    let (dtype, shape, needed) = describe(tensor)?;
    let listed = || -> Vec<u8> {
        match dtype {
            DType::F32 => tensor.floats.iter().flat_map(|x| x.to_le_bytes()).collect(),
            DType::F64 => tensor.doubles.iter().flat_map(|x| x.to_le_bytes()).collect(),
            DType::I64 => tensor.int64s.iter().flat_map(|x| x.to_le_bytes()).collect(),
            _ => tensor
                .int32s
                .iter()
                .flat_map(|x| x.to_le_bytes().into_iter().take(dtype.size()))
                .collect(),
        }
    };
    let bytes = tensor.raw.clone().filter(|raw| !raw.is_empty()).unwrap_or_else(|| listed().into());
    let found = bytes.len();
    ensure!(found == needed, Format, "it has {found} bytes, but {dtype}{shape:?} needs {needed}");
    if cfg!(target_endian = "big") {
        return Tensor::from_reader(&bytes[..], dtype, shape);
    }
    Tensor::from_owner(bytes, dtype, shape)
}

/// If the tensor holds 4-bit integers, returns the same tensor as a vector of their bytes.
pub(crate) fn as_packed_bytes(tensor: &proto::Tensor) -> Option<proto::Tensor> {
    let len =
        tensor.dims.iter().try_fold(1u64, |len, &size| len.checked_mul(size.try_into().ok()?));
    let dims = vec![len.map_or(-1, |len| len.div_ceil(2) as i64)];
    [UINT4, INT4].contains(&tensor.data_type).then(|| proto::Tensor {
        dims,
        data_type: code(DType::U8),
        ..tensor.clone()
    })
}

/// Returns the 4-bit integers of `stored` as 8-bit ones, given their bytes.
pub(crate) fn unpacked(stored: &proto::Tensor, bytes: &Tensor) -> Result<Tensor> {
    check_rank(stored.dims.len())?;
    let shape = Vec::from_iter(stored.dims.iter().map(|&size| size as usize));
    let levels = nibbles(bytes)?.slice(0, ..shape.iter().product::<usize>())?.reshape(shape)?;
    if stored.data_type == UINT4 {
        Ok(levels)
    } else {
        levels.cast(DType::I8)? - (levels.ge(8)?.cast(DType::I8)? * 16)
    }
}

/// Splits each byte along the last axis into its low 4 bits and its high 4 bits.
pub(crate) fn nibbles(bytes: &Tensor) -> Result<Tensor> {
    let mut shape = bytes.shape().to_vec();
    shape.last_mut().into_iter().for_each(|len| *len *= 2);
    Tensor::from_vec(
        bytes.to_vec::<u8>()?.into_iter().flat_map(|byte| [byte & 15, byte >> 4]).collect(),
        shape,
    )
}

pub(crate) fn encode(name: &str, tensor: &Tensor) -> Result<proto::Tensor> {
    let mut bytes = tensor.to_bytes()?;
    if cfg!(target_endian = "big") {
        bytes.chunks_mut(tensor.dtype().size()).for_each(<[u8]>::reverse);
    }
    Ok(proto::Tensor {
        name: name.to_owned(),
        dims: signed(tensor.shape()),
        data_type: code(tensor.dtype()),
        raw: Some(Bytes::from(bytes)),
        ..Default::default()
    })
}

pub(crate) fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

/// A vector of `i64`s.
pub(crate) fn ints(values: Vec<i64>) -> Result<Tensor> {
    let len = values.len();
    Tensor::from_vec(values, [len])
}

/// Reads the elements of a tensor of any type as `T`s, without any context seeing the conversion.
pub(crate) fn read<T: Element>(tensor: &Tensor) -> Result<Vec<T>> {
    // Copying the bytes drops anything that differentiation has attached to the tensor.
    let plain = Tensor::from_bytes(&tensor.to_bytes()?, tensor.dtype(), tensor.shape())?;
    without_contexts(|| plain.cast(T::DTYPE)?.to_vec())
}
