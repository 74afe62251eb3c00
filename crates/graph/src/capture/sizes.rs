//! Symbolic tracking of small integer tensors whose elements are sizes.
//!
//! Exporters compute a reshape's sizes with ops on the result of `Shape`. Evaluating those ops
//! during capture turns them back into formulas.

use overdub_core::context::{Call, Outputs, without_contexts};
use overdub_core::op::{
    Binary, Compare, Concat, FromSizes, Gather, Primitive, Reduction, Select, Split, Unary, View,
    apply,
};
use overdub_core::size::{self, Size};
use overdub_core::{DType, Device, Error, ErrorKind, Result, Tensor, ops};

use super::recorder::Placeholder;
use crate::graph::is_plain;
use crate::symbols::has_formulas;

/// No tensor has more axes, so no list of sizes is longer.
const MAX_LEN: i64 = 128;

/// What is known of an op's results.
pub(super) enum Followed {
    /// The results themselves, so that the op needn't be recorded.
    Numbers(Outputs),
    /// The elements of each result, as formulas.
    Formulas(Vec<Vec<Size>>),
}

/// Returns the elements of an integer tensor as sizes. During capture, this is an error unless they
/// follow from constants and from [`Tensor::from_sizes`].
pub fn sizes_in(tensor: &Tensor) -> Result<Vec<Size>> {
    if let Some(sizes) = carried_by(tensor) {
        return Ok(sizes.iter().map(|size| size.simplified()).collect());
    }
    if tensor.dtype().is_float() {
        return Err(
            Error::new(ErrorKind::DType, "sizes must be integers").in_op("sizes_in", &[tensor])
        );
    }
    let numbers = without_contexts(|| tensor.cast(DType::I64)?.to_vec::<i64>())?;
    Ok(numbers.into_iter().map(Size::from).collect())
}

pub(super) fn carried_by(tensor: &Tensor) -> Option<&[Size]> {
    tensor.storage().data::<Placeholder>()?.sizes.as_deref()
}

fn is_small_list(dims: &[Size], dtype: DType, device: &Device) -> bool {
    matches!(dtype, DType::I64 | DType::I32 | DType::Bool)
        && *device == Device::cpu()
        && dims.iter().all(|size| size.constant().is_some())
        && size::product(dims).hint() <= MAX_LEN
}

pub(super) fn follow(call: Call<'_>) -> Result<Option<Followed>> {
    let (op, inputs, specs) = (call.op(), call.inputs(), call.specs());
    let is_known = |x: &&Tensor| {
        carried_by(x).is_some() || (is_plain(x) && is_small_list(x.dims(), x.dtype(), x.device()))
    };
    let can_follow =
        specs.iter().all(|spec| is_small_list(spec.dims(), spec.dtype(), spec.device()))
            && inputs.iter().all(is_known)
            && !op.is_effect();
    if !can_follow {
        return Ok(None);
    }
    if let Some(FromSizes { sizes, .. }) = op.downcast_ref() {
        return Ok(Some(Followed::Formulas(vec![sizes.clone()])));
    }
    if has_formulas(op) {
        return Ok(None);
    }
    without_contexts(|| {
        if inputs.iter().all(|x| is_plain(x)) {
            return Ok(Some(Followed::Numbers(apply(op, inputs)?)));
        }
        let Some(contents) =
            moved(call)?.map_or_else(|| computed(call), |moved| Ok(Some(moved)))?
        else {
            return Ok(None);
        };
        if contents.iter().flatten().any(|size| size.constant().is_none()) {
            return Ok(Some(Followed::Formulas(contents)));
        }
        let results = contents.iter().zip(specs);
        let results = results
            .map(|(sizes, spec)| Tensor::from_sizes(sizes, spec.shape())?.cast(spec.dtype()));
        Ok(Some(Followed::Numbers(results.collect::<Result<_>>()?)))
    })
}

/// The sizes in several tensors, as one list. An op that moves elements can then run on indices
/// into the list, in place of the sizes.
#[derive(Default)]
struct Pool(Vec<Size>);

impl Pool {
    fn add(&mut self, x: &Tensor) -> Result<Tensor> {
        let first = self.0.len();
        self.0.extend(sizes_in(x)?);
        Tensor::progression(first, 1, x.len())?.reshape(x.shape())
    }

    fn pick(&self, positions: &Tensor) -> Result<Vec<Size>> {
        Ok(positions.to_vec::<i64>()?.into_iter().map(|at| self.0[at as usize]).collect())
    }
}

/// Returns the sizes in an op's results if it only rearranges elements, and `None` otherwise.
fn moved(call: Call<'_>) -> Result<Option<Vec<Vec<Size>>>> {
    let (op, mut pool) = (call.op(), Pool::default());
    let inputs = match *call.inputs() {
        [table, indices] if op.is::<Gather>() && is_plain(indices) => {
            vec![pool.add(table)?, indices.clone()]
        }
        [mask, a, b] if op.is::<Select>() && is_plain(mask) => {
            vec![mask.clone(), pool.add(a)?, pool.add(b)?]
        }
        ref parts if op.is::<View>() || op.is::<Concat>() || op.is::<Split>() => {
            parts.iter().map(|x| pool.add(x)).collect::<Result<_>>()?
        }
        _ => return Ok(None),
    };
    let positions = apply(op, &Vec::from_iter(&inputs))?;
    positions.iter().map(|positions| pool.pick(positions)).collect::<Result<_>>().map(Some)
}

/// Returns the sizes in the result of an arithmetic op or a comparison, if they can be tracked.
fn computed(call: Call<'_>) -> Result<Option<Vec<Vec<Size>>>> {
    let (op, spec, mut pool) = (call.op(), &call.specs()[0], Pool::default());
    let result = match (op.primitive(), call.inputs()) {
        (Some(Primitive::Cast(_)), &[x]) => {
            sizes_in(x)?.into_iter().map(|size| cast(size, spec.dtype())).collect()
        }
        (Some(Primitive::Unary(Unary::Neg)), &[x]) => {
            Some(sizes_in(x)?.into_iter().map(|size| -size).collect())
        }
        (Some(Primitive::Reduce(op)), &[x]) if spec.dims().iter().all(|size| size.is(1)) => {
            match op.reduction {
                Reduction::Prod => Some(vec![size::product(&sizes_in(x)?)]),
                Reduction::Sum => Some(vec![sizes_in(x)?.into_iter().sum()]),
                Reduction::Max | Reduction::Min => None,
            }
        }
        (Some(Primitive::Binary(_) | Primitive::Compare(_)), &[a, b]) => {
            let [a, b] = [a, b].map(|x| pool.add(x)?.broadcast_to(spec.shape()));
            let pairs = pool.pick(&ops::stack([a?, b?], -1)?)?;
            pairs.chunks(2).map(|pair| combined(call, pair[0], pair[1])).collect()
        }
        _ => None,
    };
    Ok(result.map(|sizes| vec![sizes]))
}

/// Returns what a cast makes of a size, or `None` if that can't be tracked.
fn cast(size: Size, dtype: DType) -> Option<Size> {
    match dtype {
        DType::Bool => Some(i64::from(!is_equal(size, 0.into())?).into()),
        DType::I32 => i32::try_from(size.hint()).is_ok().then_some(size),
        _ => Some(size),
    }
}

fn combined(call: Call<'_>, a: Size, b: Size) -> Option<Size> {
    Some(match (call.op().downcast_ref(), call.op().downcast_ref()) {
        (Some(Binary::Add), _) => a + b,
        (Some(Binary::Sub), _) => a - b,
        (Some(Binary::Mul), _) => a * b,
        (Some(Binary::Maximum), _) => a.max(b),
        (Some(Binary::Minimum), _) => a.min(b),
        // The ops round towards zero, and sizes round down.
        (Some(Binary::Quotient), _) if is_at_least(a, 0.into())? && is_at_least(b, 1.into())? => {
            a / b
        }
        (Some(Binary::Rem), _) if is_at_least(a, 0.into())? && is_at_least(b, 1.into())? => a % b,
        (_, Some(Compare::Le)) => i64::from(is_at_least(b, a)?).into(),
        (_, Some(Compare::Lt)) => i64::from(!is_at_least(a, b)?).into(),
        (_, Some(Compare::Eq)) => i64::from(is_equal(a, b)?).into(),
        (_, Some(Compare::Ne)) => i64::from(!is_equal(a, b)?).into(),
        _ => return None,
    })
}

/// Returns `a >= b`, or `None` if deciding that needs a guard on a data-dependent size.
fn is_at_least(a: Size, b: Size) -> Option<bool> {
    let difference = (a - b).simplified();
    let is_settled = difference.max(-1).min(0).constant().is_some();
    (is_settled || !difference.depends_on_values()).then(|| a >= b)
}

/// Returns `a == b`, or `None` if deciding that needs a guard on a data-dependent size.
fn is_equal(a: Size, b: Size) -> Option<bool> {
    let difference = (a - b).simplified();
    let is_settled = difference.max(-1).min(1).constant().is_some();
    (is_settled || !difference.depends_on_values()).then(|| a == b)
}
