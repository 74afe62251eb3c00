//! Scattering with ONNX's reductions, including `none`, where the last update of a position wins.

use overdub_core::op::{Op, Outputs, Spec, exactly};
use overdub_core::{Adapt, DType, Result, Tensor, ensure, ops, size};

use super::Setup;
use super::arrange::positions;
use super::index::checked;

/// A composite op that takes the data, the indices and the updates. It is an op so that it can see
/// the indices' strides when it runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct ScatterElements {
    pub(super) axis: usize,
    pub(super) reduction: Reduction,
}

impl Op for ScatterElements {
    fn name(&self) -> &str {
        "scatter_elements"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [data, indices, updates] = exactly(inputs)?;
        let shape = data.dims();
        // Each call checks this again, so it needs no guard.
        let is_inside =
            |axis: usize| axis == self.axis || indices.dims()[axis].hint() <= shape[axis].hint();
        let fits = indices.rank() == shape.len()
            && (0..shape.len()).all(is_inside)
            && size::must_match(updates.dims(), indices.dims());
        ensure!(fits, Invalid, "the indices and the updates must have one shape, within {shape:?}");
        Ok(Spec::like(data).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let ([data, indices, updates], shape) = (exactly(inputs)?, inputs[0].shape());
        // PyTorch exports `x[rows] = values` with the rows expanded to the shape of the values.
        let is_repeated = |axis: usize| {
            indices.shape()[axis] == shape[axis]
                && (shape[axis] == 1 || indices.strides()[axis] == 0)
        };
        if !indices.is_empty()
            && (0..shape.len()).all(|axis| axis == self.axis || is_repeated(axis))
        {
            let [rows, indices, updates] =
                [data, indices, updates].map(|x| x.transpose(0, self.axis));
            let line = (1..shape.len()).try_fold(indices?, |indices, _| indices.at(1, 0))?;
            let places = checked(&line, shape[self.axis].into())?;
            let scattered = self.reduction.scatter(&rows?, &places, &updates?)?;
            return Ok(Some(scattered.transpose(0, self.axis)?.into()));
        }
        let mut places = indices.cast(DType::I64)?.full_like(0)?;
        for (axis, &size) in shape.iter().enumerate() {
            let along = match axis == self.axis {
                true => checked(indices, size.into())?,
                false => positions(data, indices.shape()[axis], axis, shape.len())?,
            };
            places = ((places * size as i64)? + along)?;
        }
        let scattered = self.reduction.scatter(&data.reshape([data.len()])?, &places, updates)?;
        Ok(Some(scattered.reshape(shape)?.into()))
    }
}

/// How the updates of one position are combined with each other and with its old value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reduction {
    Last,
    Add,
    Mean,
    Mul,
    Max,
    Min,
}

impl Reduction {
    pub(super) fn of(node: &mut Setup<'_>) -> Self {
        use Reduction::*;
        node.choice(
            "reduction",
            &[
                ("none", Last),
                ("add", Add),
                ("mean", Mean),
                ("mul", Mul),
                ("max", Max),
                ("min", Min),
            ],
        )
    }

    fn combine(self, earlier: &Tensor, later: &Tensor) -> Result<Tensor> {
        match self {
            Self::Last => Ok(later.clone()),
            Self::Add | Self::Mean if earlier.dtype() != DType::Bool => earlier + later,
            Self::Mul if earlier.dtype() != DType::Bool => earlier * later,
            Self::Max | Self::Add | Self::Mean => earlier.maximum(later),
            Self::Min | Self::Mul => earlier.minimum(later),
        }
    }

    /// Returns `rows`, with each row of `given` combined into the row that `places` names for it.
    pub(super) fn scatter(self, rows: &Tensor, places: &Tensor, given: &Tensor) -> Result<Tensor> {
        let (count, len) = (places.len(), rows.shape()[0]);
        if given.is_empty() {
            return Ok(rows.clone());
        }
        // Once sorted, the updates of a row are neighbours. A segmented scan combines them, and
        // each round doubles the number that a result covers.
        let (places, order) = places.reshape([count])?.sort(0, false)?;
        ensure!(given.dtype() == rows.dtype(), DType, "the updates must be {}", rows.dtype());
        let is_narrow =
            self == Self::Mean && matches!(rows.dtype(), DType::I8 | DType::U8 | DType::I32);
        let wide = |x: &Tensor| if is_narrow { x.cast(DType::I64) } else { x.promoted() };
        let old = wide(&rows.reshape([len, given.len() / count])?)?;
        let mut updates =
            wide(&given.reshape([count, given.len() / count])?)?.index_select(0, &order)?;
        let rounds = if self == Self::Last { 0 } else { count.next_power_of_two().ilog2() };
        for shift in (0..rounds).map(|round| 1 << round) {
            let is_same =
                places.slice(0, shift..)?.eq(places.slice(0, ..count - shift))?.unsqueeze(1)?;
            let (earlier, later) = (updates.slice(0, ..count - shift)?, updates.slice(0, shift..)?);
            updates = updates.with_slice(
                0,
                shift..,
                is_same.select(&self.combine(&earlier, &later)?, &later),
            )?;
        }
        let following =
            ops::concat([places.slice(0, 1..)?, places.slice(0, ..1)?.full_like(-1)?], 0)?;
        let lasts = places
            .ne(following)?
            .select(&Tensor::arange(count)?.to(rows.device())?, 0)?
            .scatter(0, &places, len)?;
        let hits = places.full_like(1)?.scatter(0, &places, len)?.unsqueeze(1)?;

        let mut new = self.combine(&old, &updates.index_select(0, &lasts)?)?;
        if self == Self::Mean {
            let terms = (&hits + 1)?.cast(new.dtype())?;
            new = if new.dtype().is_float() { new / terms } else { new.floor_divide(terms) }?;
        }
        hits.ne(0)?.select(&new, old)?.cast(rows.dtype())?.reshape(rows.shape())
    }
}
