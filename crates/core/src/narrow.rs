//! `f32` tensors whose elements are stored in fewer bits.

use overdub_kernels::narrow::{self as kernels, Levels};

use crate::context::without_contexts;
use crate::cpu::narrow::{self as stored, Stored};
use crate::error::{InOp, ensure};
use crate::op::{Dequantize, Op};
use crate::ops::{Padding, pad};
use crate::{DType, Device, Result, Tensor};

/// How [`Tensor::narrowed`] stores each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Narrow {
    /// As an `f16`.
    F16,
    /// As a `bf16`.
    BF16,
    /// In 8 bits, with a scale for each 64 along the last axis. That is 8.5 bits in all.
    Int8,
    /// In 4 bits, with a scale for each 32 along the last axis. That is 5 bits in all.
    Int4,
}

impl Tensor {
    /// Rounds floats on the CPU, and returns them as an `f32` tensor that is stored in fewer bits.
    ///
    /// It works in every op, as the values that it was rounded to. A matrix product reads it as it is
    /// stored if it is the right factor, as a linear layer's weight is, and so does a lookup of its
    /// rows. Saving it, or moving it to another device, gives those values as plain `f32`s.
    ///
    /// ```
    /// use overdub::{Narrow, ops, prelude::*};
    ///
    /// let weight = Tensor::from_vec(vec![0.5f32, -2.0, 0.26, 1.0], [2, 2])?.narrowed(Narrow::Int4)?;
    /// assert_eq!(weight.to_vec::<f32>()?, [0.5, -2.0, 0.25, 1.0]);
    /// let y = ops::linear(&Tensor::ones([1, 2], DType::F32)?, &weight, None)?;
    /// assert_eq!(y.to_vec::<f32>()?, [-1.5, 1.25]);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    #[track_caller]
    pub fn narrowed(&self, format: Narrow) -> Result<Self> {
        let narrow = || {
            self.expect_float()?;
            self.expect_plain()?;
            without_contexts(|| match format {
                _ if self.is_empty() => self.cast(DType::F32),
                Narrow::F16 => stored::over_halves(&rounded(self, DType::F16)?),
                Narrow::BF16 => stored::over_halves(&rounded(self, DType::BF16)?),
                Narrow::Int8 => quantized(self, Levels::I8, 64),
                Narrow::Int4 => quantized(self, Levels::U4, 32),
            })
        };
        narrow().in_op("narrowed", &[self])
    }

    /// Makes a [narrow](Self::narrowed) tensor from levels that have been quantised elsewhere.
    ///
    /// `bytes` is `[…, bytes of a block]`. It holds `i8` levels, or `u8`s of two 4-bit levels with
    /// the first in the low bits. `scales` and `zeros` are `f32`s, one for each block. The result is
    /// `(level - zero) × scale`, as `[…, levels of a block]`. Without `zeros`, zero is the middle level.
    #[doc(hidden)]
    #[track_caller]
    pub fn from_blocks(bytes: &Self, scales: &Self, zeros: Option<&Self>) -> Result<Self> {
        let build = || {
            ensure!(bytes.rank() > 0 && !bytes.is_empty(), Invalid, "there must be a block");
            let levels = if bytes.dtype() == DType::U8 { Levels::U4 } else { Levels::I8 };
            bytes.expect_dtype(if levels == Levels::U4 { DType::U8 } else { DType::I8 })?;
            let mut shape = bytes.shape().to_vec();
            let block = shape.pop().unwrap_or(1) * levels.per_byte();
            for values in [scales].into_iter().chain(zeros) {
                values.expect("each block's grid", &shape, values)?;
                values.expect_dtype(DType::F32)?;
            }
            let flat = |x: &Self| {
                x.expect_plain()?;
                if x.layout().is_row_major() && x.identity().is_some() {
                    return Ok(x.clone());
                }
                Self::from_bytes(&x.to_bytes()?, x.dtype(), x.shape())
            };
            let grid = (flat(scales)?, zeros.map(flat).transpose()?);
            stored::storage(Stored::Quantized(levels, flat(bytes)?, grid))
                .into_tensor(&[&shape[..], &[block]].concat())
        };
        build().in_op("from_blocks", &[bytes, scales])
    }

    fn expect_plain(&self) -> Result<()> {
        self.storage().expect_elements()?;
        ensure!(*self.device() == Device::cpu(), Device, "only the CPU has narrow tensors");
        ensure!(
            self.attachments.is_empty(),
            Context,
            "rounding would lose what a context is tracking"
        );
        Ok(())
    }
}

/// Casts to 16 bits. It is an error if a finite value overflows.
fn rounded(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let y = x.cast(dtype)?;
    let overflows = || x.is_finite()?.gt(y.is_finite()?)?.max(..)?.item::<bool>();
    ensure!(x.dtype() == dtype || !overflows()?, Invalid, "some value is too large for {dtype}");
    // Memory that its owner may change is copied.
    if y.identity().is_some() {
        Ok(y)
    } else {
        Tensor::from_bytes(&y.to_bytes()?, dtype, y.shape())
    }
}

/// Quantises each row in blocks of up to `longest`, and pads it to whole blocks.
fn quantized(x: &Tensor, levels: Levels, longest: usize) -> Result<Tensor> {
    let width = x.shape().last().copied().unwrap_or(1);
    let (rows, block) = (x.len() / width, longest.min(width.next_multiple_of(2)));
    let padded = width.next_multiple_of(block);
    let matrix = x.cast(DType::F32)?.reshape([rows, width])?;
    let weights = pad(&matrix, vec![[0, padded - width]], Padding::Constant(0.0))?.to_vec()?;
    let (mut bytes, mut scales) =
        (vec![0; weights.len() / levels.per_byte()], vec![0.0; weights.len() / block]);
    kernels::quantize(levels, &weights, &mut bytes, &mut scales)?;
    let (blocks, dtype) = (scales.len(), if levels == Levels::U4 { DType::U8 } else { DType::I8 });
    let bytes = Tensor::from_bytes(&bytes, dtype, [blocks, bytes.len() / blocks])?;
    let all = Tensor::from_blocks(&bytes, &Tensor::from_vec(scales, [blocks])?, None)?;
    all.reshape([rows, padded])?.slice(1, ..width)?.reshape(x.shape())
}

impl Dequantize {
    /// Returns the op's result as a [narrow](Tensor::narrowed) tensor, which shares the levels'
    /// memory where it can. It returns `None` unless they have 8 bits and an `f32` scale, and are
    /// plain tensors on the CPU.
    pub fn narrowly(inputs: [&Tensor; 3]) -> Result<Option<Tensor>> {
        Self.infer(&inputs)?;
        let [levels, scale, zero] = inputs;
        let is_plain = inputs.iter().all(|x| x.expect_plain().is_ok() && x.identity().is_some());
        if !is_plain
            || levels.dtype().size() > 1
            || scale.dtype() != DType::F32
            || levels.is_empty()
        {
            return Ok(None);
        }
        without_contexts(|| {
            // A block's levels must be consecutive. For `[terms / block, block, outputs]`, this order
            // makes each output's consecutive too.
            let (scale, zero) =
                (scale.broadcast_to(levels.shape())?, zero.broadcast_to(levels.shape())?);
            let is_shared = |&axis: &usize| {
                levels.shape()[axis] > 1 && scale.strides()[axis] + zero.strides()[axis] == 0
            };
            let (shared, mut order): (Vec<_>, Vec<_>) = (0..levels.rank()).partition(is_shared);
            order.sort_by_key(|&axis| shared.last().is_some_and(|&last| axis < last));
            let (blocks, leading) =
                (order.iter().map(|&axis| levels.shape()[axis]).product::<usize>(), order.len());
            order.extend(shared);

            let per_block = |part: &Tensor| {
                let first = (leading..order.len())
                    .try_fold(part.permute(&order[..])?, |part, _| part.at(leading, 0));
                first?.reshape([blocks])?.cast(DType::F32)
            };
            let permuted = levels.permute(&order[..])?;
            let (bytes, shift) = as_bytes(&permuted.reshape([blocks, levels.len() / blocks])?)?;
            let all = Tensor::from_blocks(
                &bytes,
                &per_block(&scale)?,
                Some(&(per_block(&zero)? + shift)?),
            )?;
            let mut inverse = order.clone();
            inverse.sort_by_key(|&position| order[position]);
            all.reshape(permuted.shape())?.permute(inverse).map(Some)
        })
    }
}

/// Returns blocks of levels as [`Tensor::from_blocks`] takes them, in 4 bits if they fit, and what
/// has been added to each level.
fn as_bytes(levels: &Tensor) -> Result<(Tensor, i32)> {
    let [blocks, block] = [levels.size(0)?, levels.size(1)?];
    let extreme = |extreme: Result<Tensor>| extreme?.cast(DType::I32)?.item::<i32>();
    let [lowest, highest] = [extreme(levels.min(..))?, extreme(levels.max(..))?];
    if highest - lowest < 16 && block.is_multiple_of(2) {
        let pairs = (levels - lowest)?.cast(DType::U8)?.reshape([blocks, block / 2, 2])?;
        return Ok((((pairs.at(2, 1)? * 16)? + pairs.at(2, 0))?, -lowest));
    }
    match levels.dtype() {
        DType::I8 => Ok((levels.clone(), 0)),
        _ => Ok(((levels - 128)?.cast(DType::I8)?, -128)),
    }
}
