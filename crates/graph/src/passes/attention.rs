//! Recognising attention that was written as separate ops, as exporters write it.

use overdub_core::op::Binary;
use overdub_core::op::{Attention, Compare, MatMul, Precision, Select, Softmax, View, apply};
use overdub_core::ops::Attend;
use overdub_core::size;

use super::pattern::{either, is_private, number, scaled, transposed};
use super::recognize::Whole;
use crate::Value;

/// Matches `softmax(query × keyᵀ × scale + mask) × value`, where the query and the key may each
/// carry part of the scale.
pub(super) fn attention(y: Value<'_>) -> Option<Whole<'_>> {
    let (&MatMul { promotes: false, precision, .. }, [given, value]) = y.made_by()? else {
        return None;
    };
    let unguarded = without_nan_guard(given);
    let weights = unguarded.unwrap_or(given);
    let (&Softmax { axis, log: false, .. }, [scores]) = weights.made_by()? else { return None };
    if axis + 1 != y.dims().len() || !is_private(given) || !is_private(scores) {
        return None;
    }
    let masked = either(scores, Binary::Add, |scores, mask| Some((product(scores)?, Some(mask))));
    let (([query, keys], scale, first_precision), mask) =
        masked.or_else(|| Some((product(scores)?, None)))?;
    let shared = transposed(keys).and_then(shared_heads).zip(shared_heads(value));
    Some(Box::new(move |new| {
        let mut inputs = match shared.filter(|(key, value)| key.dims()[1].is(value.dims()[1])) {
            Some((key, value)) => vec![new[key].squeeze(2)?, new[value].squeeze(2)?],
            None => vec![new[keys].transpose(-1, -2)?, new[value].clone()],
        };
        inputs.insert(0, new[query].clone());
        if let Some(mask) = mask.map(|mask| &new[mask]) {
            let leading = vec![1.into(); y.dims().len() - mask.rank()];
            inputs.push(mask.reshape([&leading, mask.dims()].concat())?);
        }
        let mut op =
            Attention::new(Attend::new().scale(scale).plain_softmax(), mask.is_some(), false);
        op.precision = if precision == first_precision { precision } else { Precision::Full };
        let [out, log_sum_exp] = apply(&op, &Vec::from_iter(&inputs))?.array()?;
        if unguarded.is_none() {
            return Ok(out);
        }
        // A query's weights are NaN exactly when its log-sum-exp isn't finite.
        log_sum_exp.is_finite()?.unsqueeze(-1)?.select(&out, 0)
    }))
}

fn unscaled(x: Value<'_>) -> (Value<'_>, f64) {
    scaled(x).filter(|_| is_private(x)).unwrap_or((x, 1.0))
}

/// Matches scores that are a scaled matrix product, and returns its factors, the total scale and its precision.
fn product(scores: Value<'_>) -> Option<([Value<'_>; 2], f64, Precision)> {
    let (raw, scale) = unscaled(scores);
    let (&MatMul { promotes: false, precision, .. }, factors) =
        raw.made_by().filter(|_| is_private(scores) && is_private(raw))?
    else {
        return None;
    };
    let [(query, first), (keys, second)] = factors.map(unscaled);
    Some(([query, keys], scale * first * second, precision))
        .filter(|(_, scale, _)| scale.is_finite())
}

/// Matches `select(weights ≠ weights, 0, weights)`, and returns `weights`. That is how PyTorch's
/// exporter gives zeros to a fully masked query.
fn without_nan_guard(y: Value<'_>) -> Option<Value<'_>> {
    let (_, [is_nan, zero, weights]) = y.made_by::<Select, 3>()?;
    let (Compare::Ne, compared) = is_nan.made_by()? else { return None };
    let is_guard = compared == [weights; 2] && number(zero) == Some(0.0);
    (is_guard && weights.is_shaped_like(y) && weights.readers().len() == 3).then_some(weights)
}

/// Matches heads that are repeated for grouped-query attention, once for each query head of a
/// group. Returns the original heads, of `[batch, heads, 1, tokens, features]`.
fn shared_heads(y: Value<'_>) -> Option<Value<'_>> {
    let (View::Reshape { .. }, [copies]) = y.made_by()? else { return None };
    let (View::Broadcast { .. }, [heads]) = copies.made_by()? else { return None };
    let &[batch, count, group, tokens, features] = copies.dims() else { return None };
    let fits = size::are_same(heads.dims(), &[batch, count, 1.into(), tokens, features])
        && size::are_same(y.dims(), &[batch, count * group, tokens, features]);
    fits.then_some(heads)
}
