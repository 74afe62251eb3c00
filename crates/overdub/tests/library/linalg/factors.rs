//! Each factorisation against its definition, at sizes on both sides of its blocks, and on awkward matrices.

use overdub::linalg::Triangle;

use super::*;

const SHAPES: [[usize; 2]; 12] = [
    [0, 0],
    [0, 3],
    [3, 0],
    [1, 1],
    [1, 4],
    [2, 2],
    [5, 1],
    [9, 9],
    [12, 30],
    [19, 17],
    [70, 66],
    [150, 20],
];

/// Returns matrices that are random, of low rank, graded, sparse, or at the ends of the exponent's range.
fn awkward([rows, columns]: [usize; 2]) -> Result<Vec<Tensor>> {
    let random = normal(1, [rows, columns]);
    let grades = (Tensor::linspace(0.0, -60.0, columns, DType::F64)?).exp()?;
    let mut matrices = vec![random.clone(), normal(2, [rows, 2]).matmul(&normal(3, [2, columns]))?];
    if rows * columns < 1000 {
        matrices.extend([
            random.full_like(0)?,
            random.full_like(1)?,
            random.full_like(1)?.triu(1)?.tril(1)?,
            random.gt(1.2)?.cast(DType::F64)?,
            (&random * &grades)?,
            (&random * grades.flip(0))?,
            (&random * 1e-250)?,
            (&random * 1e250)?,
        ]);
    }
    Ok(matrices)
}

fn each_awkward(check: impl Fn(&Tensor) -> Result<()>) -> Result<()> {
    SHAPES.into_iter().try_for_each(|shape| awkward(shape)?.iter().try_for_each(&check))
}

#[track_caller]
fn assert_orthonormal(columns: &Tensor) {
    let products = transposed(columns).matmul(columns).unwrap();
    assert_close(&products, &eye(products.shape()[0]), 1e-13);
}

#[test]
fn lu_factors_are_triangles_whose_product_is_the_matrix() -> Result<()> {
    each_awkward(|a| {
        let (p, l, u) = linalg::lu(a)?;
        assert_orthonormal(&p);
        assert!(l.to_vec::<f64>()?.iter().all(|multiplier| multiplier.abs() <= 1.0));
        assert_close(&p.matmul(&l.tril(0)?)?.matmul(&u.triu(0)?)?, a, 1e-13);
        Ok(())
    })
}

#[test]
fn qr_factors_are_orthonormal_and_triangular() -> Result<()> {
    each_awkward(|a| {
        let (q, r) = linalg::qr(a)?;
        assert_orthonormal(&q);
        assert_close(&r, &r.triu(0)?, 0.0);
        assert_close(&q.matmul(&r)?, a, 1e-13);
        Ok(())
    })
}

#[test]
fn singular_vectors_are_orthonormal_and_rebuild_the_matrix() -> Result<()> {
    each_awkward(|a| {
        let (u, s, vh) = linalg::svd(a)?;
        assert_orthonormal(&u);
        assert_orthonormal(&transposed(&vh));
        assert!(s.to_vec::<f64>()?.iter().chain(&[0.0]).is_sorted_by(|a, b| a >= b));
        assert_close(&composed(&u, &s, &vh)?, a, 1e-13);
        assert_close(&linalg::svdvals(a)?, &s, 0.0);
        Ok(())
    })
}

#[test]
fn eigenvectors_are_orthonormal_and_rebuild_the_matrix() -> Result<()> {
    each_awkward(|x| {
        let size = x.shape()[0].min(x.shape()[1]);
        let x = x.slice(0, ..size)?.slice(1, ..size)?;
        let a = (&x + transposed(&x))?;
        let (values, vectors) = linalg::eigh(&a)?;
        assert_orthonormal(&vectors);
        assert!(values.to_vec::<f64>()?.is_sorted());
        assert_close(&composed(&vectors, &values, &transposed(&vectors))?, &a, 1e-13);
        assert_close(&linalg::eigvalsh(&a)?, &values, 0.0);
        Ok(())
    })
}

/// These are Penrose's four conditions, which only one matrix meets.
#[test]
fn the_pseudo_inverse_is_right_at_any_rank() -> Result<()> {
    for [rows, columns, rank] in [[7, 4, 4], [4, 7, 2], [6, 6, 3], [3, 2, 0], [0, 2, 0]] {
        let a = normal(1, [rows, rank]).matmul(&normal(2, [rank, columns]))?;
        for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-4)] {
            let a = a.cast(dtype)?;
            assert_eq!(linalg::matrix_rank(&a)?.item::<i64>()?, rank as i64);
            let inverse = linalg::pinv(&a)?;
            for [x, y] in [[&a, &inverse], [&inverse, &a]] {
                let projection = x.matmul(y)?;
                assert_close(&projection.matmul(x)?, x, tolerance);
                assert_close(&transposed(&projection), &projection, tolerance);
            }
        }
    }
    Ok(())
}

#[test]
fn many_rows_in_f32_do_not_hide_a_small_column() -> Result<()> {
    let a = (normal(1, [20_000, 2]) * matrix(&[[1.0, 1e-3]]))?.cast(DType::F32)?;
    let x = Tensor::from_vec(vec![1.0f32, 500.0], [2])?;
    assert_close(&linalg::lstsq(&a, &a.matmul(&x)?)?, &x, 1e-4);
    Ok(())
}

#[test]
fn cholesky_factors_rebuild_the_matrix_and_solve_it() -> Result<()> {
    for size in [0, 1, 8, 9, 37, 400] {
        for (dtype, tolerance) in [(DType::F64, 1e-13), (DType::F32, 2e-5)] {
            let (a, b) = (positive_definite(1, size)?, normal(2, [size, 3])).cast_floats(dtype)?;
            let l = linalg::cholesky(&a)?;
            assert_close(&l.tril(0)?.matmul(&transposed(&l))?, &a, tolerance);
            assert_close(&a.matmul(&linalg::cholesky_solve(&l, &b)?)?, &b, tolerance);
        }
    }
    Ok(())
}

#[test]
fn solutions_leave_no_residual() -> Result<()> {
    for [size, width] in [[0, 2], [3, 0], [1, 1], [9, 1], [45, 45], [130, 7]] {
        let (a, b) = (normal(1, [2, size, size]), normal(2, [2, size, width]));
        assert_close(&a.matmul(&linalg::solve(&a, &b)?)?, &b, 1e-11);
        let identity = eye(size).broadcast_to(a.shape())?;
        assert_close(&a.matmul(&linalg::inv(&a)?)?, &identity, 1e-11);
        let a = (a / size.max(1) as f64)?;
        let parts = [
            (Triangle::UnitLower, (a.tril(-1)? + &identity)?),
            (Triangle::UnitUpper, (a.triu(1)? + &identity)?),
        ];
        for (triangle, part) in parts {
            assert_close(&part.matmul(&linalg::solve_triangular(&a, &b, triangle)?)?, &b, 1e-13);
        }
    }
    Ok(())
}

#[test]
fn the_other_triangle_is_never_read() -> Result<()> {
    let (a, b) = (positive_definite(1, 20)?, normal(2, [20]));
    let damaged = (a.tril(0)? + a.full_like(f64::NAN)?.triu(1))?;
    let solved = |a: &Tensor| linalg::solve_triangular(a, &b, Triangle::Lower);
    assert_close(&linalg::cholesky(&damaged)?, &linalg::cholesky(&a)?, 0.0);
    assert_close(&linalg::eigvalsh(&damaged)?, &linalg::eigvalsh(&a)?, 0.0);
    assert_close(&solved(&damaged)?, &solved(&a)?, 0.0);
    Ok(())
}

#[test]
fn a_large_choleskys_gradient_matches_finite_differences() -> Result<()> {
    let (a, weights, change) =
        (positive_definite(1, 201)?, normal(2, [201, 201]), positive_definite(3, 201)?);
    let loss = |a: &Tensor| (linalg::cholesky(a)? * &weights)?.sum_all();
    let expected = differences(&matrix(&[[0.0]]), |t| loss(&(&change * t + &a)?))?.sum_all()?;
    let gradient = grad(&a, loss)?;
    assert_close(&gradient, &transposed(&gradient), 1e-12);
    assert_close(&(gradient * &change)?.sum_all()?, &expected, 1e-7);
    assert_close(&jvp(&a, &change, loss)?.1, &expected, 1e-7);
    Ok(())
}

#[test]
fn a_singular_matrixs_determinant_has_the_derivatives_of_its_polynomial() -> Result<()> {
    let triple_product = |a: &Tensor| {
        let rolled = |row: i32, shift| a.at(0, row)?.roll(0, shift);
        let cross = ((rolled(1, -1)? * rolled(2, 1))? - rolled(1, 1)? * rolled(2, -1))?;
        (a.at(0, 0)? * cross)?.sum_all()
    };
    let counting = matrix(&[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]]);
    for a in [counting.clone(), counting.full_like(1)?, counting.full_like(0)?, counting.tril(-1)?]
    {
        let derivatives = |det: &dyn Fn(&Tensor) -> Result<Tensor>| {
            let second = |a: &Tensor| grad(a, |a| (grad(a, det)? * normal(1, [3, 3]))?.sum_all());
            let (second, third) = jvp(&a, &normal(2, [3, 3]), second)?;
            overdub::ops::stack([grad(&a, det)?, second, third], 0)
        };
        assert_close(&derivatives(&linalg::det)?, &derivatives(&triple_product)?, 1e-13);
    }
    Ok(())
}

#[test]
fn slogdet_is_right_where_the_determinant_overflows_or_is_zero() -> Result<()> {
    let numbers = |a: &Tensor| -> Result<[f64; 2]> {
        let (sign, logarithm) = linalg::slogdet(a)?;
        Ok([sign.item()?, logarithm.item()?])
    };
    let [sign, logarithm] = numbers(&(eye(3).flip(0)? * 1e200)?)?;
    assert!(sign == -1.0 && (logarithm - 600.0 * 10f64.ln()).abs() < 1e-10);
    assert_eq!(numbers(&eye(3).full_like(1)?)?, [0.0, f64::NEG_INFINITY]);
    assert_eq!(numbers(&eye(0))?, [1.0, 0.0]);
    Ok(())
}
