//! Making one batch of sequences that differ in length.

use overdub_core::op::function;
use overdub_core::{Adapt, Result, Scalar, Tensor, ensure, ops};

/// Pads sequences of `[time, …]` at their ends with `value`, and stacks them as `[batch, time, …]`. It also
/// returns their lengths as `i64`s, which a recurrent layer's `run_padded` and
/// [`attention_with_lengths`](ops::attention_with_lengths) take.
///
/// ```
/// use overdub::prelude::*;
///
/// let (batch, lengths) = overdub::data::pad_sequences(&[Tensor::arange(1)?, Tensor::arange(3)?], -1)?;
/// assert_eq!(batch.to_vec::<i64>()?, [0, -1, -1, 0, 1, 2]);
/// assert_eq!(lengths.to_vec::<i64>()?, [1, 3]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn pad_sequences(sequences: &[Tensor], value: impl Into<Scalar>) -> Result<(Tensor, Tensor)> {
    let value = value.into();
    function("pad_sequences", &[], || {
        ensure!(!sequences.is_empty(), Invalid, "there are no sequences");
        let lengths = sequences.iter().map(|x| x.dim(0)).collect::<Result<Vec<_>>>()?;
        let longest = lengths.iter().fold(lengths[0], |longest, &length| longest.max(length));
        let padded = sequences.iter().map(|x| {
            let missing = [&[longest - x.dims()[0]], &x.dims()[1..]].concat();
            let filler = Tensor::full([], value, x.dtype())?.to(x.device())?;
            ops::concat([x, &filler.broadcast_to(missing)?], 0)
        });
        let batch = ops::stack(padded.collect::<Result<Vec<_>>>()?, 0)?;
        let lengths = Tensor::from_sizes(&lengths, [lengths.len()])?.to(batch.device())?;
        Ok((batch, lengths))
    })
}
