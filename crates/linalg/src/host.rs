//! Bringing batches of matrices to the CPU, and running a routine on each of them.

use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use overdub_core::backend::HostBytes;
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Device, Element, Error, ErrorKind, Result, Size, Tensor, ensure};
use overdub_kernels::{Buffer, Number, threads};

/// Runs the function called `name` on the CPU, in `f32` or `f64`. Its results get the inputs' device,
/// and its floats their type.
///
/// The moves are ops, so a compiled graph knows that its GPU must wait for the host.
#[track_caller]
pub(crate) fn on_host<const N: usize, const M: usize>(
    name: &str,
    inputs: [&Tensor; N],
    body: impl FnOnce([&Tensor; N]) -> Result<[Tensor; M]>,
) -> Result<[Tensor; M]> {
    function(name, &inputs, || {
        let moved = to_host(&inputs)?;
        let mut results = body(std::array::from_fn(|index| &moved[index]))?;
        for y in &mut results {
            let dtype = if y.dtype().is_float() { inputs[0].dtype() } else { y.dtype() };
            *y = y.cast(dtype)?.to(inputs[0].device())?;
        }
        Ok(results)
    })
}

fn to_host(inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let (dtype, device) = (inputs[0].dtype(), inputs[0].device());
    for x in inputs {
        let (found, place) = (x.dtype(), x.device());
        expect_real(x)?;
        ensure!(found == dtype, DType, "expected {dtype} but found {found}; convert with `cast`");
        let advice = "move them with `to`";
        ensure!(place == device, Device, "the inputs are on both {device} and {place}; {advice}");
    }
    inputs.iter().map(|x| x.to(&Device::cpu())?.promoted()).collect()
}

pub(crate) fn expect_real(x: &Tensor) -> Result<()> {
    let found = x.dtype();
    ensure!(found.is_float(), DType, "expected real floats but found {found}");
    Ok(())
}

/// Returns the sizes of a batch of matrices: those of the batch, the rows and the columns.
pub(crate) fn matrix_dims(a: &Tensor) -> Result<(&[Size], Size, Size)> {
    match *a.dims() {
        [ref batch @ .., rows, columns] => Ok((batch, rows, columns)),
        _ => Err(Error::new(ErrorKind::Invalid, "a matrix needs two axes")),
    }
}

/// Returns the sizes of a batch of square matrices: those of the batch, and the side.
pub(crate) fn square_dims(a: &Tensor) -> Result<(&[Size], Size)> {
    let (batch, rows, columns) = matrix_dims(a)?;
    ensure!(rows.must_equal(columns), Invalid, "the matrix must be square, not {rows}×{columns}");
    Ok((batch, rows))
}

/// Returns the distance from 1 to the next number, in `f32` or `f64`.
pub(crate) fn epsilon(dtype: DType) -> f64 {
    if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}

/// Evaluates `$body` with `$T` as the element type of `$x`, which is `f32` or `f64`.
macro_rules! with_element {
    ($x:expr, $T:ident => $body:expr) => {
        if $x.dtype() == overdub_core::DType::F64 {
            type $T = f64;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}
pub(crate) use with_element;

/// Returns the bytes of `x` as `dtype`, in row-major order. They are only copied if they don't lie so.
pub(crate) fn bytes_of(x: &Tensor, dtype: DType) -> Result<HostBytes> {
    HostBytes::of(&x.to(&Device::cpu())?.cast(dtype)?.reshape([x.len()])?)
}

/// Row-major elements, in one run for each matrix of a batch, that are about to become a tensor.
pub(crate) struct HostBatch<T> {
    bytes: Buffer<u8>,
    shape: Vec<usize>,
    /// The elements in each run.
    run_len: usize,
    device: Device,
    element: PhantomData<T>,
}

impl<T: Number + Element> HostBatch<T> {
    /// Reserves a run of the shape `run` for each matrix of `a`. Its values are unspecified.
    pub(crate) fn for_each_of(a: &Tensor, run: &[usize]) -> Result<Self> {
        let shape = [batch_shape(a), run].concat();
        let bytes = Buffer::new(shape.iter().product::<usize>().saturating_mul(size_of::<T>()))?;
        let (run_len, device) = (run.iter().product(), a.device().clone());
        Ok(Self { bytes, shape, run_len, device, element: PhantomData })
    }

    /// Copies `x`, which has a matrix or a vector for each matrix of `a`.
    pub(crate) fn copy_of(a: &Tensor, x: &Tensor) -> Result<Self> {
        let mut copy = Self::for_each_of(a, &x.shape()[a.rank() - 2..])?;
        copy.bytes.copy_from_slice(bytes_of(x, T::DTYPE)?.get()?);
        Ok(copy)
    }

    /// Returns each matrix's run, and then empty ones without end.
    pub(crate) fn runs(&mut self) -> impl Iterator<Item = &mut [T]> {
        let runs = bytemuck::cast_slice_mut(&mut self.bytes).chunks_mut(self.run_len.max(1));
        runs.chain(std::iter::repeat_with(Default::default))
    }

    /// Returns the elements as `dtype`, on the device of the matrices.
    pub(crate) fn into_tensor(self, dtype: DType) -> Result<Tensor> {
        HostBytes::vector(T::DTYPE, self.bytes)?.reshape(self.shape)?.cast(dtype)?.to(&self.device)
    }
}

fn batch_shape(a: &Tensor) -> &[usize] {
    &a.shape()[..a.rank() - 2]
}

/// Runs `routine` on one of `items` for each matrix of `a`, unless the matrices are empty. A batch is shared
/// among the threads, while a lone matrix leaves them to its routine.
///
/// If some fail, the error is the first one's, and names it.
pub(crate) fn each_matrix<Item: Send>(
    a: &Tensor,
    mut items: impl Iterator<Item = Item>,
    routine: impl Fn(Item) -> Result<()> + Sync,
) -> Result<()> {
    let count = if a.is_empty() { 0 } else { batch_shape(a).iter().product() };
    let first_failure = Mutex::new(None::<(usize, Error)>);
    threads::for_each((0..count).map(|index| (index, items.next())), |(index, item)| {
        if let Some(Err(error)) = item.map(&routine) {
            let mut first = first_failure.lock().unwrap_or_else(PoisonError::into_inner);
            if first.as_ref().is_none_or(|(earliest, _)| index < *earliest) {
                *first = Some((index, error));
            }
        }
    });
    match first_failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
        Some((index, error)) => Err(naming_matrix(error, index, batch_shape(a))),
        None => Ok(()),
    }
}

/// Completes a [`flaw`](crate::dense::flaw) with the name of the matrix at a row-major position.
fn naming_matrix(error: Error, mut position: usize, batch: &[usize]) -> Error {
    if error.kind() != ErrorKind::Invalid {
        return error;
    }
    let mut index = batch.to_vec();
    for size in index.iter_mut().rev() {
        (*size, position) = (position % *size, position / *size);
    }
    let name = match batch {
        [] => "the matrix".into(),
        _ => format!("matrix {index:?} of the batch"),
    };
    Error::new(ErrorKind::Invalid, format_args!("{name} {error}"))
}

/// Implements the methods of `Op` that are alike for every op here, which is called `$name`. Unless another
/// batching rule is given, the samples of a `vmap` are one more batch axis.
macro_rules! op_named {
    ($name:expr) => {
        op_named!($name, |op, batch: &overdub_core::op::Batch<'_>| batch.leading(op, ..));
    };
    ($name:expr, $batching_rule:expr) => {
        fn name(&self) -> &str {
            $name
        }

        fn signature(&self) -> Option<overdub_core::op::Signature> {
            Some(overdub_core::op::Signature::of(self))
        }

        fn batch(&self, batch: &overdub_core::op::Batch<'_>) -> Result<Option<Outputs>> {
            $batching_rule(self, batch)
        }
    };
}
pub(crate) use op_named;
