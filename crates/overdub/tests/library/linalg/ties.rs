//! Derivatives where eigenvalues or singular values repeat.

use super::*;

type Function = fn(&Tensor) -> Result<Tensor>;

/// Returns matrices with these values along their axes, and along random directions.
fn with_values(values: &[f64], rows: usize, is_symmetric: bool) -> Result<[Tensor; 2]> {
    let size = values.len();
    let values = Tensor::from_vec(values.to_vec(), [size])?;
    let (left, right) =
        (linalg::qr(&normal(1, [rows, size]))?.0, linalg::qr(&normal(2, [size, size]))?.0);
    let right = transposed(if is_symmetric { &left } else { &right });
    Ok([(eye(rows).slice(1, ..size)? * &values)?, composed(&left, &values, &right)?])
}

/// Returns `V f(Λ) Vᵀ`, for the symmetric part of `x`.
fn of_eigenvalues(x: &Tensor, function: Function) -> Result<Tensor> {
    let (values, vectors) = linalg::eigh(&((x + transposed(x))? / 2.0)?)?;
    composed(&vectors, &function(&values)?, &transposed(&vectors))
}

/// Returns `U f(S) Vᵀ`.
fn of_singular_values(a: &Tensor, function: Function) -> Result<Tensor> {
    let (u, s, vh) = linalg::svd(a)?;
    composed(&u, &function(&s)?, &vh)
}

fn polar_factor(a: &Tensor) -> Result<Tensor> {
    let (u, _, vh) = linalg::svd(a)?;
    u.matmul(&vh)
}

fn best_of_rank_one(a: &Tensor) -> Result<Tensor> {
    let (u, s, vh) = linalg::svd(a)?;
    composed(&u.slice(1, ..1)?, &s.slice(0, ..1)?, &vh.slice(0, ..1)?)
}

/// Checks the gradients of several sums of a function's elements. Those with a pattern would fool a
/// backward pass that relied on the axes as its basis.
#[track_caller]
fn assert_gradients(at: &Tensor, function: Function) -> Result<()> {
    let y = function(at)?;
    let (random, ones) = (normal(3, y.shape()), y.full_like(1)?);
    let second_element = Tensor::arange(y.len())?.eq(1)?.cast(DType::F64)?.reshape(y.shape())?;
    for weights in [random, ones, second_element] {
        // The last term keeps the gradient's size from being zero.
        let loss = |a: &Tensor| (function(a)? * weights.cast(a.dtype()))?.sum_all()? + a.sum_all();
        let expected = differences(at, loss)?;
        assert_close(&grad(at, loss)?, &expected, 1e-7);
        assert_close(&grad(&at.cast(DType::F32)?, loss)?, &expected, 1e-3);
    }
    Ok(())
}

#[test]
fn a_function_of_a_symmetric_matrix_has_its_gradient() -> Result<()> {
    for values in [[1.0; 4], [0.5, 2.0, 2.0, 3.0], [1.0, 1.0, 4.0, 4.0]] {
        for a in with_values(&values, 4, true)? {
            assert_gradients(&a, |a| of_eigenvalues(a, |values| Ok(values.clone())))?;
            assert_gradients(&a, |a| of_eigenvalues(a, |values| values.pow(-0.5)))?;
        }
    }
    for a in with_values(&[0.0, 0.0, 0.0, 1.0], 4, true)? {
        assert_gradients(&a, |a| of_eigenvalues(a, Tensor::exp))?;
    }
    Ok(())
}

#[test]
fn functions_of_singular_vectors_have_their_gradients() -> Result<()> {
    for (values, rows) in [([1.0; 3], 3), ([3.0, 2.0, 2.0], 3), ([2.0, 2.0, 0.5], 5)] {
        for tall in with_values(&values, rows, false)? {
            for a in [transposed(&tall), tall] {
                assert_gradients(&a, polar_factor)?;
                assert_gradients(&a, |a| of_singular_values(a, Tensor::square))?;
            }
        }
    }
    Ok(())
}

#[test]
fn repeated_values_that_are_left_out_do_no_harm() -> Result<()> {
    for (values, rows) in [([3.0, 1.0, 1.0], 3), ([2.0, 0.0, 0.0], 3), ([2.0, 0.0, 0.0], 4)] {
        for a in with_values(&values, rows, false)? {
            assert_gradients(&a, best_of_rank_one)?;
            let (change, loss) =
                (normal(4, a.shape()), |a: &Tensor| best_of_rank_one(a)?.sum_all());
            let expected = (differences(&a, loss)? * &change)?.sum_all()?;
            assert_close(&jvp(&a, &change, loss)?.1, &expected, 1e-7);
        }
    }
    Ok(())
}

/// Each is the sum of the squared elements.
#[test]
fn functions_of_the_values_alone_have_derivatives_in_both_modes() -> Result<()> {
    let losses: [Function; 4] = [
        |a| linalg::eigh(a)?.0.square()?.sum_all(),
        |a| linalg::eigvalsh(a)?.square()?.sum_all(),
        |a| linalg::svd(a)?.1.square()?.sum_all(),
        |a| linalg::svdvals(a)?.square()?.sum_all(),
    ];
    let change = positive_definite(4, 3)?;
    for (a, loss) in
        with_values(&[2.0, 2.0, 1.0], 3, true)?.iter().flat_map(|a| losses.map(|f| (a, f)))
    {
        assert_close(&grad(a, loss)?, &(a * 2.0)?, 1e-12);
        assert_close(&jvp(a, &change, loss)?.1, &((a * &change)?.sum_all()? * 2.0)?, 1e-12);
        let second = grad(a, |a| (grad(a, loss)? * &change)?.sum_all())?;
        assert_close(&second, &(&change * 2.0)?, 1e-12);
    }
    Ok(())
}

#[test]
fn a_derivative_that_cannot_be_had_is_an_error_or_nan() -> Result<()> {
    let (a, change) = (eye(2), positive_definite(4, 2)?);
    let first_vector = |a: &Tensor| linalg::eigh(a)?.1.at(1, 0)?.sum_all();
    assert_fails(
        grad(&a, first_vector),
        "equal values at positions 0 to 1, and there is no gradient",
    );
    let logarithm = |a: &Tensor| of_eigenvalues(a, Tensor::log)?.sum_all();
    assert_fails(grad(&a, logarithm), "the gradient can't be found");

    let root = |a: &Tensor| of_eigenvalues(a, Tensor::sqrt)?.sum_all();
    let slope = |a: &Tensor| (grad(a, root)? * &change)?.sum_all();
    assert!(jvp(&a, &change, root)?.1.item::<f64>()?.is_nan());
    assert!(jvp(&a, &change, slope)?.1.item::<f64>()?.is_nan());
    assert!(grad(&a, slope).and_then(|y| y.sum_all()?.item::<f64>()).map_or(true, f64::is_nan));

    let deficient = matrix(&[[1.0, 0.0], [0.0, 0.0], [0.0, 0.0]]);
    let corner = |a: &Tensor| of_singular_values(a, |s| Ok(s.clone()))?.at(0, 2)?.at(0, 1);
    assert!(!grad(&deficient, corner)?.sum_all()?.item::<f64>()?.is_finite());
    Ok(())
}

/// The zero eigenvalues come out as distinct tiny numbers, which `1 + x` rounds away.
#[test]
fn a_function_of_a_matrix_of_low_rank_has_its_gradient_or_an_error() -> Result<()> {
    let rounding: [Function; 2] = [|x| (x + 1)?.log(), |x| x.exp()? - 1];
    let accurate: [Function; 3] = [|x| Ok(x.clone()), Tensor::log1p, |x| (x + 0.01)?.pow(-0.5)];
    let [_, rotated] = with_values(&[0.0, 0.0, 0.0, 3.0], 4, true)?;
    let outer = matrix(&[[1.0, 2.0, 3.0], [2.0, 4.0, 6.0], [3.0, 6.0, 9.0]]);
    for a in [Tensor::ones([3, 3], DType::F64)?, outer, rotated] {
        let clamped = grad(&a, |a| of_eigenvalues(a, Tensor::relu)?.at(0, 0)?.at(0, 1))?;
        assert!(clamped.abs()?.max(..)?.item::<f64>()? <= 1.0);
        let functions = rounding.map(|f| (f, false)).into_iter().chain(accurate.map(|f| (f, true)));
        for (function, is_accurate) in functions {
            let loss = |a: &Tensor| of_eigenvalues(a, function)?.at(0, 0)?.at(0, 1);
            let expected = differences(&a, loss)?;
            for (dtype, tolerance) in [(DType::F64, 1e-5), (DType::F32, 1e-2)] {
                match grad(&a.cast(dtype)?, loss) {
                    Ok(found) => assert_close(&found, &expected, tolerance),
                    refusal if is_accurate => drop(refusal?),
                    refusal => assert_fails(refusal, "the gradient can't be found"),
                }
            }
        }
    }
    Ok(())
}
