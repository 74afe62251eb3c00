//! Factorisations, solvers and norms.

use overdub::linalg::{self, MatrixNorm, Triangle};
use overdub::ops;
use overdub::prelude::*;

use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("factorized_cholesky", |x| linalg::cholesky(&symmetric(&x[0])?)),
    ("factorized_cholesky_solve", |x| linalg::cholesky_solve(&x[0], &x[1])),
    ("factorized_solve_triangular", |x| {
        let triangles = [Triangle::Lower, Triangle::Upper, Triangle::UnitLower, Triangle::UnitUpper];
        joined(triangles.map(|triangle| linalg::solve_triangular(&x[0], &x[1], triangle)))
    }),
    ("factorized_solve", |x| linalg::solve(&x[0], &x[1])),
    ("factorized_inv", |x| linalg::inv(&x[0])),
    ("factorized_det", |x| linalg::det(&x[0])),
    ("factorized_slogdet", |x| joined(<[_; 2]>::from(linalg::slogdet(&x[0])?).map(Ok))),
    ("factorized_lu", |x| joined(<[_; 3]>::from(linalg::lu(&x[0])?).map(Ok))),
    ("factorized_qr", |x| joined(<[_; 2]>::from(linalg::qr(&x[0])?).map(Ok))),
    // Multiplying each vector by its first element cancels its arbitrary sign.
    ("factorized_svd", |x| {
        let (u, s, vh) = linalg::svd(&x[0])?;
        joined([&u * u.slice(-2, ..1), Ok(s), vh.transpose(-1, -2) * u.slice(-2, ..1)?])
    }),
    ("factorized_eigh", |x| {
        let (values, vectors) = linalg::eigh(&symmetric(&x[0])?)?;
        joined([Ok(values), &vectors * vectors.slice(-2, ..1)])
    }),
    ("factorized_svdvals", |x| linalg::svdvals(&x[0])),
    ("factorized_eigvalsh", |x| linalg::eigvalsh(&symmetric(&x[0])?)),
    ("factorized_pinv", |x| linalg::pinv(&x[0])),
    ("factorized_lstsq", |x| linalg::lstsq(&x[0], &x[1])),
    ("factorized_deficient_lstsq", |x| linalg::lstsq(&doubled(&x[0])?, &x[1])),
    ("factorized_matrix_rank", |x| linalg::matrix_rank(&doubled(&x[0])?)),
    ("factorized_matrix_norm", |x| matrix_norms(&x[0], [MatrixNorm::Nuclear, MatrixNorm::Spectral])),
    ("diagonal", |x| linalg::diagonal(&x[0])),
    ("diag_embed", |x| linalg::diag_embed(&x[0])),
    ("trace", |x| linalg::trace(&x[0])),
    ("matrix_norm", |x| matrix_norms(&x[0], [MatrixNorm::Frobenius, MatrixNorm::One, MatrixNorm::Infinity])),
    ("vector_norm", |x| vector_norms(&x[0], [1.0, 2.0, 3.0, 0.5, -1.0, f64::INFINITY, f64::NEG_INFINITY])),
    ("vector_norm_of_zeros", |x| vector_norms(&x[0], [0.0, 1.0, 3.0])),
];

fn joined<const N: usize>(parts: [Result<Tensor>; N]) -> Result<Tensor> {
    ops::concat(parts.into_iter().map(|part| part?.flatten(0)).collect::<Result<Vec<_>>>()?, 0)
}

fn symmetric(x: &Tensor) -> Result<Tensor> {
    x + x.transpose(-1, -2)
}

fn doubled(x: &Tensor) -> Result<Tensor> {
    ops::concat([x, &x.slice(-1, ..1)?], -1)
}

fn matrix_norms<const N: usize>(a: &Tensor, norms: [MatrixNorm; N]) -> Result<Tensor> {
    joined(norms.map(|norm| linalg::matrix_norm(a, norm)))
}

fn vector_norms<const N: usize>(x: &Tensor, orders: [f64; N]) -> Result<Tensor> {
    joined(orders.map(|order| linalg::vector_norm(x, order, -1)))
}
