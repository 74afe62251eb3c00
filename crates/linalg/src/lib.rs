//! Matrix factorisations, solvers and norms, with the conventions of `torch.linalg`.
//!
//! A matrix is a tensor's last two axes, and any others are a batch. Every function can be differentiated
//! in both modes, to any order. Factorisations and solvers run on the CPU, so a GPU's tensors go through
//! the host. They take 16-bit floats as `f32`, and round each result once.
//!
//! ```
//! use overdub::linalg;
//! use overdub::prelude::*;
//!
//! let a = Tensor::from_vec(vec![4.0f32, 2.0, 2.0, 5.0], [2, 2])?;
//! assert_eq!(linalg::cholesky(&a)?.to_vec::<f32>()?, [2.0, 0.0, 1.0, 2.0]);
//! let b = Tensor::from_vec(vec![8.0f32, 12.0], [2])?;
//! assert_eq!(linalg::solve(&a, &b)?.to_vec::<f32>()?, [1.0, 2.0]);
//! assert_eq!(grad(&a, linalg::det)?.to_vec::<f32>()?, [5.0, -2.0, -2.0, 4.0]);
//! # Ok::<(), overdub::Error>(())
//! ```
#![forbid(unsafe_code)]

mod cholesky;
mod dense;
mod determinant;
mod diagonal;
mod eigh;
mod host;
mod least_squares;
mod lu;
mod norm;
mod qr;
mod solve;
mod spectrum;
mod svd;
mod system;
mod ties;
mod triangular;

pub use cholesky::{cholesky, cholesky_solve};
pub use determinant::{det, slogdet};
pub use diagonal::{diag_embed, diagonal, trace};
pub use eigh::{eigh, eigvalsh};
pub use least_squares::{lstsq, matrix_rank, pinv};
pub use lu::lu;
pub use norm::{MatrixNorm, matrix_norm, vector_norm};
use overdub_core::{Result, Tensor};
pub use qr::qr;
pub use solve::{inv, solve};
pub use svd::{svd, svdvals};
pub use triangular::{Triangle, solve_triangular};

/// Transposes each matrix.
fn transposed(a: &Tensor) -> Result<Tensor> {
    a.transpose(-1, -2)
}
