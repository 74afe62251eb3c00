//! Factorisations and solvers, which take a device's matrices through the host.

use overdub_linalg::{cholesky, det, eigh, pinv, qr, slogdet, solve, svd};

use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[Case] = cases! {
    "cholesky": F32, [Any(&[2, 3, 9])], |x| cholesky(&x[0].matmul(&x[0].transpose(1, 2)?)?);
    "solve": FLOATS, [Any(&[2, 4, 4]), Any(&[4, 3])], |x| solve(&x[0], &x[1]);
    "determinants": F32, [Any(&[2, 3, 3])], |x| joined([det(&x[0]), Ok(slogdet(&x[0])?.1)]);
    "qr and pinv": F32, [Any(&[5, 3])], |x| joined([Ok(qr(&x[0])?.0), pinv(&x[0])]);
    "eigh and svd": F32, [Any(&[4, 4])], |x| joined([Ok(eigh(&x[0])?.1), Ok(svd(&x[0])?.0)]);
};
