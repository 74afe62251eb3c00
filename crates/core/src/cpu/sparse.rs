//! Storage for a matrix whose rows are nearly all the same, such as the gradient of an embedding.
//!
//! A scatter of a few rows makes it. Element-wise ops, an optimiser's checks, and the updates that
//! leave unused rows alone all take time for only the rows that it lists. To any other op it is a
//! plain matrix, which is written out when it is first read. So it changes no result.

use std::sync::OnceLock;

use overdub_kernels::Buffer;

use super::memory::{self, bytes_in_order, data_mut, is_writable, read, storage};
use crate::backend::Task;
use crate::op::*;
use crate::{Error, ErrorKind, Result, Tensor};

/// A smaller matrix is written out in less time than its rows take to list.
const MIN_ELEMENTS: usize = 1 << 16;
/// A matrix is only sparse if it has this many rows for each that is listed.
const MIN_SPARSITY: usize = 4;
/// Sorting a row's number into the list takes about as long as writing this many elements.
const ELEMENTS_PER_LISTING: usize = 256;

/// Whether listing this many rows of a matrix is quicker than writing it out.
fn is_worthwhile(listed: usize, [height, width]: [usize; 2]) -> bool {
    let most = (height / MIN_SPARSITY).min(height * width / ELEMENTS_PER_LISTING);
    height * width >= MIN_ELEMENTS && (1..=most).contains(&listed)
}

/// What sparse storage holds.
pub(super) struct Sparse {
    height: usize,
    /// The rows that are listed, in ascending order.
    rows: Vec<i64>,
    /// A row for each of those, and then the *filler*, which all other rows equal.
    values: Tensor,
    written_out: OnceLock<Buffer<u8>>,
}

impl Sparse {
    /// Returns what a tensor's storage holds, if that is sparse and the tensor is all of it.
    fn of(x: &Tensor) -> Option<&Self> {
        let sparse = memory::sparse(x.storage())?;
        (x.view.is_slice && x.shape() == sparse.shape()).then_some(sparse)
    }

    /// Like [`of`](Self::of), but only if the rows that aren't listed are zeros.
    fn of_gradient(x: &Tensor) -> Option<&Self> {
        let sparse = Self::of(x)?;
        let is_zero = || sparse.values.at(0, -1)?.eq(0)?.min(0)?.item::<bool>();
        is_zero().ok()?.then_some(sparse)
    }

    fn tensor(height: usize, rows: Vec<i64>, values: Tensor) -> Result<Tensor> {
        let sparse = Self { height, rows, values, written_out: OnceLock::new() };
        let (dtype, shape) = (sparse.values.dtype(), sparse.shape());
        memory::from_sparse(sparse, dtype, shape[0] * shape[1]).into_tensor(&shape)
    }

    fn shape(&self) -> [usize; 2] {
        [self.height, self.values.shape()[1]]
    }

    /// The bytes of the whole matrix, in row-major order.
    pub(super) fn bytes(&self) -> Result<&[u8]> {
        if let Some(bytes) = self.written_out.get() {
            return Ok(bytes);
        }
        let values = bytes_in_order(&self.values, &[0, 1])?;
        let (listed, filler) =
            values.split_at(values.len() / (self.rows.len() + 1) * self.rows.len());
        let mut bytes = Buffer::new(self.height * filler.len())?;
        match filler.iter().all(|&byte| byte == 0) {
            true => bytes.fill(0),
            false => bytes.chunks_mut(filler.len()).for_each(|row| row.copy_from_slice(filler)),
        }
        write_rows(&mut bytes, &self.rows, listed);
        Ok(self.written_out.get_or_init(|| bytes))
    }

    /// Returns the values of these rows, and then the filler.
    fn values_at(&self, rows: &[i64]) -> Result<Tensor> {
        if rows == self.rows {
            return Ok(self.values.clone());
        }
        let filler = self.rows.len();
        let places = rows.iter().map(|row| self.rows.binary_search(row).unwrap_or(filler));
        self.values.index_select(0, &vector(places.chain([filler]).map(|place| place as i64))?)
    }
}

fn vector(numbers: impl IntoIterator<Item = i64>) -> Result<Tensor> {
    let numbers = Vec::from_iter(numbers);
    let len = numbers.len();
    Tensor::from_vec(numbers, [len])
}

/// Returns the distinct rows, in ascending order.
fn distinct(mut rows: Vec<i64>) -> Vec<i64> {
    rows.sort_unstable();
    rows.dedup();
    rows
}

/// Copies each row of `values` to its place in a row-major matrix.
fn write_rows(matrix: &mut [u8], rows: &[i64], values: &[u8]) {
    let row_bytes = values.len() / rows.len();
    for (&row, values) in rows.iter().zip(values.chunks(row_bytes)) {
        matrix[row as usize * row_bytes..][..row_bytes].copy_from_slice(values);
    }
}

/// Returns a sparse result, if the task scatters a few whole rows of floats into a large matrix.
pub(super) fn scatter(op: &Scatter, task: &mut Task<'_>) -> Result<Option<Outputs>> {
    let [values, indices] = exactly(task.inputs())?;
    let (&[height, width], dtype) = (task.specs()[0].shape(), values.dtype()) else {
        return Ok(None);
    };
    let is_of_rows = op.axis == 0 && (width == 1 || indices.strides()[1] == 0);
    let is_wide_float = dtype.is_float() && !dtype.is_half();
    if !is_of_rows || !is_wide_float || !is_worthwhile(indices.shape()[0], [height, width]) {
        return Ok(None);
    }
    let targets = read::<i64>(&indices.at(1, 0)?)?;
    if targets.iter().any(|&row| row as u64 >= height as u64) {
        // The usual kernel reports that.
        return Ok(None);
    }
    let rows = distinct(targets.clone());
    let places = targets.iter().map(|row| rows.partition_point(|other| other < row) as i64);
    let sums = values.scatter(0, &vector(places)?.along(0, values.dims())?, rows.len() + 1)?;
    sparse_result(task, rows, sums)
}

fn sparse_result(task: &mut Task<'_>, rows: Vec<i64>, values: Tensor) -> Result<Option<Outputs>> {
    // A plan's buffer goes back to the cache, where it will be found if the matrix is written out.
    drop(task.take_buffer(0));
    Ok(Some(Sparse::tensor(task.specs()[0].shape()[0], rows, values)?.into()))
}

/// Runs an op that has a sparse input, or returns `None` if that has to be written out.
pub(super) fn run(task: &mut Task<'_>) -> Result<Option<Outputs>> {
    let (op, inputs) = (task.op(), task.inputs());
    if Chain::accepts(op) || op.is::<Chain>() || op.is::<Cast>() {
        return elementwise(task);
    }
    if op.is::<Summarize>() && inputs.iter().any(|x| Sparse::of_gradient(x).is_some()) {
        let listed =
            inputs.iter().map(|&x| Sparse::of_gradient(x).map_or(x, |sparse| &sparse.values));
        return apply(op, &Vec::from_iter(listed)).map(Some);
    }
    let (state, others) = inputs.split_at(op.donated());
    if gradient_of(op, others).is_none() {
        return Ok(None);
    }
    // Something else holds the weights or their state, or they are yet to be given memory of their own.
    let copy = |x: &&Tensor| storage(x.dtype(), bytes_in_order(x, &[0, 1])?).into_tensor(x.shape());
    let mut state = state.iter().map(copy).collect::<Result<Vec<_>>>()?;
    update_rows(op, &mut state, others)?;
    Ok(Some(state.into_iter().collect()))
}

/// Runs an element-wise op on the listed rows and the filler, if each input is sparse or one number.
fn elementwise(task: &mut Task<'_>) -> Result<Option<Outputs>> {
    let (inputs, shape) = (task.inputs(), task.specs()[0].shape());
    let &[height, width] = shape else { return Ok(None) };
    let fits = |x: &&Tensor| x.len() == 1 || (Sparse::of(x).is_some() && x.shape() == shape);
    let all_sparse = inputs.iter().filter_map(|x| Sparse::of(x));
    let rows = distinct(all_sparse.flat_map(|sparse| sparse.rows.iter().copied()).collect());
    if !inputs.iter().all(fits) || !is_worthwhile(rows.len(), [height, width]) {
        return Ok(None);
    }
    let listed = |&x: &&Tensor| {
        Sparse::of(x).map_or_else(|| Ok(x.clone()), |sparse| sparse.values_at(&rows))
    };
    let listed = inputs.iter().map(listed).collect::<Result<Vec<_>>>()?;
    let values = apply(task.op(), &Vec::from_iter(&listed))?.one()?;
    sparse_result(task, rows, values)
}

/// Returns the gradient of an update that leaves rows without one alone, if that gradient is sparse.
/// `others` are the inputs after the weights and their state.
fn gradient_of<'a>(op: &dyn Op, others: &[&'a Tensor]) -> Option<&'a Sparse> {
    let keeps_unused_rows = op.is::<SparseAdamStep>()
        || op.downcast_ref().is_some_and(|op: &SgdStep| op.momentum == 0.0)
        || op.downcast_ref().is_some_and(|op: &AdaGradStep| op.epsilon as f32 > 0.0);
    Sparse::of_gradient(others.first().filter(|_| keeps_unused_rows)?)
}

/// Whether the job is an update that [`update_in_place`] can make.
pub(super) fn fits_in_place(job: &InPlace<'_>) -> bool {
    gradient_of(job.op(), job.others()).is_some()
        && job.donated().iter().all(|x| is_writable(x.storage()) && x.view.is_slice)
}

pub(super) fn update_in_place(job: &mut InPlace<'_>) -> Result<()> {
    let (op, others) = (job.op(), job.others());
    update_rows(op, job.donated_mut(), others)
}

/// Runs an update on only the rows that its gradient lists, and writes those over `state`.
fn update_rows(op: &dyn Op, state: &mut [Tensor], others: &[&Tensor]) -> Result<()> {
    let dense = || Error::new(ErrorKind::Invalid, "the gradient isn't sparse");
    let Sparse { rows, values, .. } = Sparse::of(others[0]).ok_or_else(dense)?;
    let (indices, gradient) = (vector(rows.iter().copied())?, values.slice(0, ..rows.len())?);
    let old = state.iter().map(|x| x.index_select(0, &indices)).collect::<Result<Vec<_>>>()?;
    let inputs = old.iter().chain([&gradient]).chain(others[1..].iter().copied());
    let new = apply(op, &Vec::from_iter(inputs))?;
    // Nothing is written until all that may fail is done.
    let new = new.iter().map(|x| bytes_in_order(x, &[0, 1])).collect::<Result<Vec<_>>>()?;
    for (x, new) in state.iter_mut().zip(new) {
        write_rows(data_mut(x)?, rows, &new);
    }
    Ok(())
}
