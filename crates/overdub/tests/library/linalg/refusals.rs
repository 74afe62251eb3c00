//! Matrices and arguments that have no answer.

use overdub::linalg::Triangle;
use overdub::ops::stack;

use super::*;

#[test]
fn an_error_names_the_first_bad_matrix_of_the_batch() -> Result<()> {
    let (good, bad) = (eye(2), eye(2).full_like(1)?);
    let batch = stack([&good, &good, &good, &bad, &good, &bad], 0)?.reshape([2, 3, 2, 2])?;
    let b = normal(1, [2]);
    assert_fails(linalg::solve(&batch, &b), "solve of f64[2, 3, 2, 2], f64[2]: matrix [1, 0] of");
    assert_fails(linalg::inv(&batch), "matrix [1, 0] of the batch is singular, at ");
    assert_fails(linalg::cholesky(&batch), "matrix [1, 0] of the batch isn't positive definite");
    assert_fails(linalg::cholesky(&(-good)?), "the matrix isn't positive definite");
    assert_fails(linalg::solve_triangular(&bad.tril(-1)?, &b, Triangle::Lower), "is singular");
    assert_fails(grad(&bad, |a| Ok(linalg::slogdet(a)?.1)), "the matrix is singular");
    Ok(())
}

#[test]
fn a_pivot_that_is_only_rounding_error_is_refused_but_a_small_one_is_not() -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let tenths = matrix(&[[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]]).cast(dtype)?;
        assert_fails(linalg::inv(&tenths), "is singular");
        assert_fails(
            linalg::cholesky(&tenths.full_like(2)?.slice(0, ..2)?.slice(1, ..2)?),
            "isn't",
        );
        let scaled = matrix(&[[2.0, 1e-15], [1e-15, 1e-30]]).cast(dtype)?;
        assert_close(&linalg::inv(&scaled)?, &matrix(&[[1.0, -1e15], [-1e15, 2e30]]), 1e-6);
        linalg::cholesky(&scaled)?;
    }
    Ok(())
}

#[test]
fn a_matrix_that_is_not_finite_is_refused() -> Result<()> {
    let functions: [fn(&Tensor) -> Result<Tensor>; 8] = [
        linalg::cholesky,
        linalg::inv,
        linalg::det,
        linalg::pinv,
        linalg::svdvals,
        linalg::eigvalsh,
        |a| Ok(linalg::qr(a)?.0),
        |a| Ok(linalg::lu(a)?.1),
    ];
    for value in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        for position in [0, 11 * 12, 12 * 12 - 1] {
            let mut elements = positive_definite(1, 12)?.to_vec::<f64>()?;
            elements[position] = value;
            let a = Tensor::from_vec(elements, [12, 12])?;
            functions
                .iter()
                .for_each(|function| assert_fails(function(&a), "a NaN or an infinity"));
        }
    }
    Ok(())
}

#[test]
fn wrong_shapes_and_types_are_refused() -> Result<()> {
    let (square, tall) = (eye(3), normal(1, [3, 2]));
    assert_fails(linalg::cholesky(&tall), "must be square, not 3×2");
    assert_fails(linalg::solve(&tall, &square), "must be square, not 3×2");
    assert_fails(linalg::cholesky_solve(&tall, &square), "must be square, not 3×2");
    assert_fails(linalg::svd(&normal(1, [3])), "svd of f64[3]: a matrix needs two axes");
    assert_fails(linalg::solve(&square, &normal(1, [2])), "3 rows, but the right-hand side has 2");
    assert_fails(linalg::solve(&square, &normal(1, [])), "a matrix needs two axes");
    assert_fails(linalg::solve(&normal(1, [2, 3, 3]), &normal(1, [4, 3, 1])), "broadcast");
    assert_fails(linalg::solve(&square, &tall.cast(DType::F32)?), "expected f64 but found f32");
    assert_fails(linalg::det(&square.cast(DType::I64)?), "expected real floats but found i64");
    assert_fails(linalg::solve(&square, &tall.to(&crate::toy_backend::device())?), "on both");
    assert_fails(linalg::vector_norm(&tall, f64::NAN, ..), "the order is NaN");
    Ok(())
}
