//! Scaled dot-product attention: the functions that programs call.

mod blocks;
mod forward;
mod gradient;
mod options;

pub use forward::{Attention, AttentionInputs};
pub use gradient::AttentionGrad;
pub use options::{Attend, Causal};

use crate::error::ensure;
use crate::op::{apply, function};
use crate::random::keys::next_key;
use crate::size::{self, Size, Sizes};
use crate::{Adapt, DType, Result, Tensor};

/// The error for a mask of zeros and ones that isn't bools. As floats it would be added to the
/// scores, and so would hide nothing.
const BOOL_MASK: &str = "a mask of zeros and ones must be bools; convert it with `ne(0)`";

/// `softmax(query × keyᵀ × scale + mask) × value`, over the last two axes. The others broadcast.
///
/// The inputs are `[…, queries, features]`, `[…, keys, features]` and `[…, keys, outputs]`. A mask
/// broadcasts to `[…, queries, keys]`: floats are added, and bools are `true` where a query may look.
/// A query that may look nowhere gets zeros.
///
/// If all three are `[batch, heads, tokens, features]`, the keys and values may have fewer heads than the
/// queries. With 9 query heads over 3 key heads, the first three share the first key head, and so on.
/// Inputs with fewer axes are never grouped, since their first axis could be the batch.
///
/// A mask is ambiguous if it has fewer axes than the scores and its first size equals the batch
/// size, since that axis may or may not be the batch. Such a mask is an error. Give it all the axes
/// of the scores, as [`key_mask`] and [`pair_mask`] do.
///
/// ```
/// use overdub::ops::{Attend, attention};
/// use overdub::prelude::*;
///
/// let same = Tensor::ones([3, 8], DType::F64)?;
/// let values = Tensor::from_vec(vec![2.0, 4.0, 9.0], [3, 1])?;
/// let means = attention(&same, &same, &values, None, &Attend::new().causal())?;
/// assert_eq!(means.round()?.to_vec::<f64>()?, [2.0, 3.0, 5.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn attention(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    mask: Option<&Tensor>,
    options: &Attend,
) -> Result<Tensor> {
    let given = [query, key, value];
    function("attention", &given, || attend(given, None, mask, options))
}

/// [`attention`], where each sample has only its first `key_lengths[sample]` keys and values. Whatever
/// lies beyond them has no effect, even if it is NaN.
///
/// The lengths are integers of `[batch]`, which is the inputs' first axis. One that is negative, or
/// more than there are keys, is an error.
///
/// ```
/// use overdub::ops::{Attend, attention_with_lengths};
/// use overdub::prelude::*;
///
/// let (query, key) = (Tensor::ones([2, 1, 8], DType::F64)?, Tensor::ones([2, 3, 8], DType::F64)?);
/// let values = Tensor::from_vec(vec![2.0, 4.0, 9.0, 2.0, 4.0, f64::NAN], [2, 3, 1])?;
/// let lengths = Tensor::from_vec(vec![3, 2], [2])?;
/// let means = attention_with_lengths(&query, &key, &values, &lengths, None, &Attend::new())?;
/// assert_eq!(means.round()?.to_vec::<f64>()?, [5.0, 3.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn attention_with_lengths(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    key_lengths: &Tensor,
    mask: Option<&Tensor>,
    options: &Attend,
) -> Result<Tensor> {
    function("attention", &[query, key, value, key_lengths], || {
        let dtype = key_lengths.dtype();
        ensure!(dtype.is_integer(), DType, "the key lengths must be integers, not {dtype}");
        attend([query, key, value], Some(key_lengths.cast(DType::I64)?), mask, options)
    })
}

fn attend(
    given: [&Tensor; 3],
    key_lengths: Option<Tensor>,
    mask: Option<&Tensor>,
    options: &Attend,
) -> Result<Tensor> {
    ensure!(given.iter().all(|x| x.rank() >= 2), Invalid, "each input needs at least two axes");
    let [query_axes, key_axes, value_axes] = given.map(|x| &x.dims()[..x.rank() - 2]);
    let mut key_batch = size::broadcast(key_axes, value_axes)?;
    // Key heads that are shared stay as they are. For broadcasting, they count as one.
    let mut shared_heads = None;
    if given.iter().all(|x| x.rank() >= 4)
        && let (Some(&heads), Some(key_heads)) = (query_axes.last(), key_batch.last_mut())
        && !heads.is(*key_heads)
        && heads > 1
    {
        ensure!(
            heads.get()?.is_multiple_of(key_heads.get()?),
            Invalid,
            "{heads} query heads can't share {key_heads} key heads equally"
        );
        shared_heads = Some(std::mem::replace(key_heads, 1.into()));
    }
    let batch = size::broadcast(query_axes, &key_batch)?;
    let key_batch = match shared_heads {
        Some(heads) => size::resized(&batch, batch.len() - 1, heads),
        None => batch.clone(),
    };
    let whole =
        |(x, batch): (&Tensor, &Sizes)| x.broadcast_to([batch, &x.dims()[x.rank() - 2..]].concat());
    let batches = [&batch, &key_batch, &key_batch];
    let mut inputs = given.into_iter().zip(batches).map(whole).collect::<Result<Vec<_>>>()?;
    if let Some(mask) = mask {
        check_unambiguous(mask, &batch)?;
        let leading = vec![Size::from(1); (batch.len() + 2).saturating_sub(mask.rank())];
        inputs.push(mask.reshape([&leading, mask.dims()].concat())?);
    }
    let op = Attention::new(*options, mask.is_some(), key_lengths.is_some());
    inputs.extend(key_lengths);
    if options.dropout_chance() != 0.0 {
        inputs.push(next_key()?.to(given[0].device())?);
    }
    let [out, _] = apply(&op, &Vec::from_iter(&inputs))?.array()?;
    Ok(out)
}

/// Rejects a mask whose first axis could be meant as the batch, where broadcasting would align that
/// axis with the queries or the heads.
fn check_unambiguous(mask: &Tensor, batch: &[Size]) -> Result<()> {
    let (shape, rank) = (mask.dims(), batch.len() + 2);
    let is_ambiguous = (2..rank).contains(&shape.len()) && shape[0] == batch[0] && batch[0] > 1;
    let advice = match (shape.len(), rank) {
        (2, 4) => {
            "pass it through `ops::key_mask` if it is [batch, keys], or `ops::pair_mask` if it is [queries, keys]"
        }
        _ => "use `unsqueeze` to give it an axis of 1 for each that it lacks",
    };
    ensure!(
        !is_ambiguous,
        Invalid,
        "a mask of {shape:?} has fewer than {rank} axes, and its first may or may not be the batch; {advice}"
    );
    Ok(())
}

/// Reshapes a padding mask of `[batch, keys]`, which is `true` for the real tokens, so that it
/// broadcasts to `[batch, heads, queries, keys]`.
#[track_caller]
pub fn key_mask(mask: &Tensor) -> Result<Tensor> {
    function("key_mask", &[mask], || {
        ensure!(mask.rank() == 2, Invalid, "the mask must be [batch, keys]");
        ensure!(mask.dtype() == DType::Bool, DType, "{BOOL_MASK}");
        mask.unsqueeze(1)?.unsqueeze(1)
    })
}

/// Reshapes a mask of `[queries, keys]` so that it broadcasts to `[batch, heads, queries, keys]`.
#[track_caller]
pub fn pair_mask(mask: &Tensor) -> Result<Tensor> {
    function("pair_mask", &[mask], || {
        ensure!(mask.rank() == 2, Invalid, "the mask must be [queries, keys]");
        mask.unsqueeze(0)?.unsqueeze(0)
    })
}
