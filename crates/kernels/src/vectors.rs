//! The steps of matrix factorisations that are too thin for a matrix product. Each runs on the calling
//! thread, and panics if its lengths disagree.

use crate::Float;
use crate::number::precompiled;
use crate::simd::{Simd, Vector, vectorized};

precompiled!(
    /// Adds `factor × x` to `y`, which is BLAS's `axpy`.
    pub fn add_scaled<T: Float>(y: &mut [T], factor: T, x: &[T]) -> () {
        #[inline(always)]
        fn add<T: Float, S: Simd<T>>(simd: S, y: &mut [T], factor: T, x: &[T]) {
            let whole = x.len() - x.len() % S::LANES;
            let ((y, y_rest), (x, x_rest)) = (y.split_at_mut(whole), x.split_at(whole));
            for (y, x) in y.chunks_exact_mut(S::LANES).zip(x.chunks_exact(S::LANES)) {
                simd.store(simd.load(x).scale_add(factor, simd.load(y)), y);
            }
            if !x_rest.is_empty() {
                let sum = simd.load_some(x_rest).scale_add(factor, simd.load_some(y_rest));
                simd.store_some(sum, y_rest);
            }
        }
        assert_eq!(y.len(), x.len());
        vectorized!(simd => add(simd, y, factor, x));
    }
);

/// Returns the inner product.
pub fn dot(x: &[f64], y: &[f64]) -> f64 {
    #[inline(always)]
    fn total<S: Simd<f64>>(simd: S, x: &[f64], y: &[f64]) -> f64 {
        // With several sums, each addition needn't wait for the one before.
        let mut sums = [simd.zero(); 4];
        let (xs, ys) = (x.chunks_exact(4 * S::LANES), y.chunks_exact(4 * S::LANES));
        for (x, y) in xs.remainder().chunks(S::LANES).zip(ys.remainder().chunks(S::LANES)) {
            sums[0] = simd.load_some(x).mul_add(simd.load_some(y), sums[0]);
        }
        for (x, y) in xs.zip(ys) {
            for (index, sum) in sums.iter_mut().enumerate() {
                let first = index * S::LANES;
                *sum = simd.load(&x[first..]).mul_add(simd.load(&y[first..]), *sum);
            }
        }
        ((sums[0] + sums[1]) + (sums[2] + sums[3])).total()
    }
    assert_eq!(x.len(), y.len());
    vectorized!(simd => total(simd, x, y))
}

/// A plane rotation, which replaces two rows `(x, y)` with `(cos x + sin y, cos y - sin x)`.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// The positions of `x` and `y`, which must differ.
    pub rows: [usize; 2],
    /// The angle's cosine.
    pub cos: f64,
    /// The angle's sine.
    pub sin: f64,
}

/// Applies each rotation in turn to a row-major matrix with rows of `width` elements.
pub fn rotate_rows(matrix: &mut [f64], width: usize, rotations: &[Rotation]) {
    vectorized!(for &Rotation { rows, cos, sin } in rotations {
        let rows = rows.map(|row| row * width..(row + 1) * width);
        let [x, y] =
            matrix.get_disjoint_mut(rows).expect("a rotation takes two rows of the matrix");
        for (x, y) in x.iter_mut().zip(y) {
            (*x, *y) = (cos * *x + sin * *y, cos * *y - sin * *x);
        }
    });
}
