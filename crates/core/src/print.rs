//! A tensor's elements as text.

use std::fmt;

use overdub_kernels::half::widen;

use crate::backend::Storage;
use crate::cpu::half_format;
use crate::{Complex, DType, Result, Scalar, Tensor};

/// A tensor with more elements than this prints only the ends of each axis.
const MAX_WHOLE: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 100;

/// Rows in brackets, as NumPy prints them, and then the type and shape. A precision, as in `{:.2}`,
/// sets the number of decimals, which is 4 by default.
///
/// ```
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![0.5f32, -12.0, 3.0, 4.0], [2, 2])?;
/// assert_eq!(format!("{x:.1}"), "[[  0.5, -12.0],\n [  3.0,   4.0]] f32[2, 2]");
/// # Ok::<(), overdub::Error>(())
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.shape().iter().map(|&size| shown(size, self.len())).collect();
        let mut offsets = vec![self.offset()];
        for (positions, stride) in shown.iter().zip(self.strides()) {
            let along =
                |&first: &usize| positions.iter().flatten().map(move |at| first + at * stride);
            offsets = offsets.iter().flat_map(along).collect();
        }
        match offsets
            .into_iter()
            .map(|offset| element(self.storage(), offset))
            .collect::<Result<Vec<_>>>()
        {
            Ok(values) if values.is_empty() => f.write_str("[]")?,
            Ok(values) => {
                let texts = texts(&values, self.dtype(), f.precision().unwrap_or(4));
                let width = texts.iter().map(String::len).max().unwrap_or(0);
                write_axis(
                    f,
                    &shown,
                    1,
                    &mut texts.iter().map(|text| format!("{text:>width$}")),
                    width,
                )?;
            }
            Err(error) => write!(f, "<{error}>")?,
        }
        write!(f, " {}{:?}", self.dtype(), self.shape())?;
        if *self.device() == crate::Device::cpu() {
            Ok(())
        } else {
            write!(f, " on {}", self.device())
        }
    }
}

/// The positions that are shown along an axis, with `None` for those left out.
fn shown(size: usize, elements: usize) -> Vec<Option<usize>> {
    match elements {
        0 => Vec::new(),
        _ if elements <= MAX_WHOLE || size <= 2 * EDGE => (0..size).map(Some).collect(),
        _ => (0..EDGE).map(Some).chain([None]).chain((size - EDGE..size).map(Some)).collect(),
    }
}

/// One element of the storage, read without an op, so that no context sees it.
fn element(storage: &Storage, offset: usize) -> Result<Scalar> {
    storage.expect_elements()?;
    let (mut words, dtype) = ([0u64; 2], storage.dtype());
    let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..dtype.size()];
    let (source, parts) = storage.reals().map_or((storage, 1), |reals| (reals, 2));
    storage.device().backend().download(source, offset * parts..(offset + 1) * parts, bytes)?;
    Ok(match dtype {
        DType::C64 => bytemuck::from_bytes::<Complex<f32>>(bytes).to_owned().into(),
        DType::C128 => bytemuck::from_bytes::<Complex<f64>>(bytes).to_owned().into(),
        DType::F32 => bytemuck::from_bytes::<f32>(bytes).to_owned().into(),
        DType::F64 => bytemuck::from_bytes::<f64>(bytes).to_owned().into(),
        DType::I64 => bytemuck::from_bytes::<i64>(bytes).to_owned().into(),
        DType::I32 => bytemuck::from_bytes::<i32>(bytes).to_owned().into(),
        DType::I8 => bytes[0].cast_signed().into(),
        DType::U8 | DType::Bool => bytes[0].into(),
        half @ (DType::F16 | DType::BF16) => {
            let mut value = [0.0];
            widen(half_format(half), bytemuck::cast_slice(bytes), &mut value)?;
            value[0].into()
        }
    })
}

/// Formats all values in one notation. It is scientific if fixed-point notation would be long, or
/// would lose a small value.
fn texts(values: &[Scalar], dtype: DType, decimals: usize) -> Vec<String> {
    let plain = 0.1f64.powi(decimals as i32)..1e8;
    let is_extreme = |x: f64| x.is_finite() && x != 0.0 && !plain.contains(&x.abs());
    let is_scientific = values.iter().any(|value| match *value {
        Scalar::Int(_) => false,
        Scalar::Float(x) => is_extreme(x),
        Scalar::Complex(Complex { re, im }) => is_extreme(re.hypot(im)),
    });
    let text = |value: &Scalar| match *value {
        Scalar::Int(value) if dtype == DType::Bool => (value != 0).to_string(),
        Scalar::Int(value) => value.to_string(),
        Scalar::Float(value) if is_scientific => format!("{value:.decimals$e}"),
        Scalar::Float(value) => format!("{value:.decimals$}"),
        Scalar::Complex(Complex { re, im }) if is_scientific => {
            format!("{re:.decimals$e}{im:+.decimals$e}i")
        }
        Scalar::Complex(value) => format!("{value:.decimals$}"),
    };
    values.iter().map(text).collect()
}

fn write_axis(
    f: &mut fmt::Formatter<'_>,
    axes: &[Vec<Option<usize>>],
    depth: usize,
    texts: &mut dyn Iterator<Item = String>,
    width: usize,
) -> fmt::Result {
    let Some((positions, inner)) = axes.split_first() else {
        return f.write_str(&texts.next().unwrap_or_default());
    };
    let per_line = (LINE_WIDTH.saturating_sub(depth) / (width + 2)).max(1);
    f.write_str("[")?;
    for (index, position) in positions.iter().enumerate() {
        match index {
            0 => {}
            _ if inner.is_empty() && index % per_line != 0 => f.write_str(", ")?,
            _ => write!(f, ",{}{:depth$}", "\n".repeat(inner.len().clamp(1, 2)), "")?,
        }
        match position {
            Some(_) => write_axis(f, inner, depth + 1, texts, width)?,
            None => f.write_str("…")?,
        }
    }
    f.write_str("]")
}
