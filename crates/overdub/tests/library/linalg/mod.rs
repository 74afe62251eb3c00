//! Linear algebra, beyond the oracle's small and well-conditioned cases.

mod factors;
mod refusals;
mod ties;
mod transforms;

use overdub::linalg;
use overdub::prelude::*;
use overdub::random::{self, Generator};

fn normal(seed: u64, shape: impl overdub::size::Shape) -> Tensor {
    Generator::new(seed).scope(|| random::normal(shape, DType::F64)).unwrap()
}

fn matrix<const N: usize>(rows: &[[f64; N]]) -> Tensor {
    Tensor::from_vec(rows.concat(), [rows.len(), N]).unwrap()
}

fn eye(size: usize) -> Tensor {
    Tensor::eye(size, DType::F64).unwrap()
}

fn transposed(a: &Tensor) -> Tensor {
    a.transpose(-1, -2).unwrap()
}

fn positive_definite(seed: u64, size: usize) -> Result<Tensor> {
    let x = normal(seed, [size, size]);
    (x.matmul(&transposed(&x))? / size.max(1) as f64)? + eye(size)
}

/// Returns `left × diag(values) × right`.
fn composed(left: &Tensor, values: &Tensor, right: &Tensor) -> Result<Tensor> {
    (left * values.unsqueeze(-2))?.matmul(right)
}

/// Checks each element, to within `tolerance` times the largest that is expected.
#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f64) {
    let [a, b] = [found, expected].map(|x| x.cast(DType::F64).unwrap().to_vec::<f64>().unwrap());
    let allowed = tolerance * b.iter().fold(0.0, |largest, b| b.abs().max(largest));
    let is_close = a.iter().zip(&b).all(|(a, b)| (a - b).abs() <= allowed);
    assert!(is_close && found.shape() == expected.shape(), "\n{found}\nisn't\n{expected}");
}

/// Returns the gradient by central differences.
fn differences(at: &Tensor, loss: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    const STEP: f64 = 1e-5;
    let slope = |step: Tensor| {
        let step = (step.reshape(at.shape())? * STEP)?;
        (loss(&(at + &step)?)? - loss(&(at - &step)?))? / (2.0 * STEP)
    };
    let slopes = eye(at.len()).unstack(0)?.into_iter().map(slope).collect::<Result<Vec<_>>>()?;
    overdub::ops::stack(slopes, 0)?.reshape(at.shape())
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, text: &str) {
    let error = result.err().expect("it should be an error").to_string();
    assert!(error.contains(text), "{error}");
}
