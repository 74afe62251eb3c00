//! What a kernel is given, and small steps that many kernels share.

use std::collections::BTreeSet;
use std::ops::Index;

use overdub_core::{Adapt, DType, Device, Element, Error, ErrorKind, Result, Size, Tensor, ensure};

use crate::tensor;

/// The most entries of a list that a node reads as a setting, or builds from its settings.
const MAX_ENTRIES: usize = 1 << 26;

#[derive(Clone)]
pub(crate) struct Operand {
    pub(crate) tensor: Tensor,
    /// Whether the tensor is computed from constants and sizes alone, and so is on the CPU and has
    /// the file's type.
    pub(crate) is_on_host: bool,
}

/// One run of a node. Indexing gives an input that its operator requires.
pub(crate) struct Call<'a> {
    pub(crate) operands: Vec<Option<Operand>>,
    /// The operands, on the model's device and with its type of float.
    pub(crate) tensors: Vec<Option<Tensor>>,
    pub(crate) outputs: usize,
    pub(crate) device: &'a Device,
    /// The type that the model's floats have been cast to, if they have been.
    pub(crate) floats: Option<DType>,
}

impl Index<usize> for Call<'_> {
    type Output = Tensor;

    fn index(&self, input: usize) -> &Tensor {
        self.get(input).expect("loading checked that the required inputs are there")
    }
}

impl Call<'_> {
    pub(super) fn get(&self, input: usize) -> Option<&Tensor> {
        self.tensors.get(input)?.as_ref()
    }

    /// The same run with other inputs, which are on the model's device.
    pub(super) fn with(&self, inputs: impl IntoIterator<Item = Option<Tensor>>) -> Self {
        let tensors = Vec::from_iter(inputs);
        let operand =
            |tensor: &Option<Tensor>| Some(Operand { tensor: tensor.clone()?, is_on_host: false });
        Self { operands: tensors.iter().map(operand).collect(), tensors, ..*self }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.iter().flatten()
    }

    /// Whether an input is left out, or can be read without losing its gradient or ending a capture.
    pub(super) fn is_known(&self, input: usize) -> bool {
        let operand = self.operands.get(input).and_then(Option::as_ref);
        operand.is_none_or(|x| x.is_on_host && !x.tensor.storage().is_placeholder())
    }

    /// Returns an input as it was before being moved to the model's device and cast to its float
    /// type.
    pub(super) fn as_given(&self, input: usize) -> Option<&Tensor> {
        Some(&self.operands.get(input)?.as_ref()?.tensor)
    }

    /// Reads an integer input as a list of sizes, which may be symbolic.
    pub(super) fn sizes(&self, input: usize) -> Result<Option<Vec<Size>>> {
        let Some(tensor) = self.as_given(input) else { return Ok(None) };
        check_entries(tensor.len())?;
        ensure!(!tensor.dtype().is_float(), DType, "input {input} must hold integers");
        overdub_graph::sizes_in(tensor).map(Some)
    }

    /// Like [`sizes`](Self::sizes), for a setting that is an input in newer opsets and an attribute
    /// in older ones.
    pub(super) fn sizes_or(
        &self,
        input: usize,
        attribute: &Option<Vec<i64>>,
    ) -> Result<Option<Vec<Size>>> {
        let fixed = || Some(attribute.as_ref()?.iter().map(|&size| size.into()).collect());
        Ok(self.sizes(input)?.or_else(fixed))
    }

    /// Like [`sizes`](Self::sizes), for an input that is one number.
    pub(super) fn size(&self, input: usize) -> Result<Option<Size>> {
        let Some(all) = self.sizes(input)? else { return Ok(None) };
        ensure!(all.len() == 1, Invalid, "input {input} must be one number, not {}", all.len());
        Ok(Some(all[0]))
    }

    /// Reads the elements of an input that is a setting.
    pub(super) fn list<T: Element>(&self, input: usize) -> Result<Option<Vec<T>>> {
        let Some(tensor) = self.as_given(input) else {
            return Ok(None);
        };
        check_entries(tensor.len())?;
        ensure!(
            T::DTYPE.is_float() || !tensor.dtype().is_float(),
            DType,
            "input {input} must hold integers"
        );
        tensor::read(tensor).map(Some)
    }

    /// Like `list`, for a setting that is an input in newer opsets and an attribute in older ones.
    pub(super) fn list_or(
        &self,
        input: usize,
        attribute: &Option<Vec<i64>>,
    ) -> Result<Option<Vec<i64>>> {
        Ok(self.list(input)?.or_else(|| attribute.clone()))
    }

    pub(super) fn scalar<T: Element>(&self, input: usize) -> Result<Option<T>> {
        let Some(all) = self.list(input)? else { return Ok(None) };
        ensure!(all.len() == 1, Invalid, "input {input} must be one number, not {}", all.len());
        Ok(Some(all[0]))
    }

    /// Returns the vector of `entry(i)` for each `i` below `len`, on the model's device.
    pub(super) fn table<T: Element>(
        &self,
        len: usize,
        entry: impl Fn(usize) -> T,
    ) -> Result<Tensor> {
        check_entries(len)?;
        self.place(&Tensor::from_vec((0..len).map(entry).collect(), [len])?)
    }

    /// Moves `x` to the model's device. If it holds floats, it is also cast to the model's float
    /// type.
    pub(super) fn place(&self, x: &Tensor) -> Result<Tensor> {
        x.cast(self.floats.filter(|_| x.dtype().is_float()).unwrap_or(x.dtype()))?.to(self.device)
    }
}

pub(super) fn check_entries(len: usize) -> Result<()> {
    ensure!(
        len <= MAX_ENTRIES,
        Invalid,
        "it would need a list of {len} entries, and the limit is {MAX_ENTRIES}"
    );
    Ok(())
}

pub(super) fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// Resolves an axis that may count from the end.
pub(super) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis + rank as i64 } else { axis };
    usize::try_from(position)
        .ok()
        .filter(|&at| at < rank)
        .ok_or_else(|| invalid(format!("there is no axis {axis} among {rank}")))
}

/// Resolves a list of axes, which must all differ.
pub(super) fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    tensor::check_rank(rank)?;
    let axes = given
        .iter()
        .take(rank + 1)
        .map(|&number| axis(number, rank))
        .collect::<Result<Vec<_>>>()?;
    ensure!(BTreeSet::from_iter(&axes).len() == given.len(), Invalid, "the axes {given:?} repeat");
    Ok(axes)
}

/// The axes that a setting lists, or else the first `count`.
pub(super) fn listed_axes(
    given: Option<Vec<i64>>,
    count: usize,
    rank: usize,
) -> Result<Vec<usize>> {
    axes(&given.unwrap_or_else(|| (0..count as i64).collect()), rank)
}

pub(super) fn sizes(given: &[i64]) -> Result<Vec<usize>> {
    let sizes: Option<_> = given.iter().map(|&size| size.try_into().ok()).collect();
    sizes.ok_or_else(|| invalid(format!("the sizes {given:?} can't be negative")))
}

/// Returns the smaller of two sizes. Comparing them records a guard, which keeps the formulas
/// simple. If a size depends on tensor values a guard is costly, so a symbolic `min` is used.
pub(super) fn smaller(a: Size, b: Size) -> Size {
    match (a - b).depends_on_values() {
        true => a.min(b),
        false if a <= b => a,
        false => b,
    }
}

/// Returns the larger of two sizes, in the same way as `smaller`.
pub(super) fn larger(a: Size, b: Size) -> Size {
    match (a - b).depends_on_values() {
        true => a.max(b),
        false if a >= b => a,
        false => b,
    }
}

/// `shape` with another size along one axis.
pub(super) fn resized<S: Copy>(shape: &[S], axis: usize, size: S) -> Vec<S> {
    [&shape[..axis], &[size], &shape[axis + 1..]].concat()
}

/// Reshapes a vector to lie along one axis of a tensor of this rank.
pub(super) fn along(vector: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    ensure!(axis < rank, Invalid, "the input has no axis {axis}");
    vector.reshape(resized(&vec![1.into(); rank], axis, vector.count()))
}

/// Runs a function of floats on any numbers, and converts its result back.
pub(super) fn as_floats(
    x: &Tensor,
    function: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    function(&x.cast(if x.dtype().is_float() { x.dtype() } else { DType::F64 })?)?.cast(x.dtype())
}
