//! Factorisations in compiled functions, and under the ready-made contexts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use overdub::contexts::debug::{CheckFinite, CrossCheck};
use overdub::contexts::memoize::Memoize;
use overdub::contexts::profile::{By, Profile};
use overdub::contexts::reproducible::Reproducible;
use overdub::contexts::rounding::Rounding;
use overdub::contexts::{convexity, intervals};

use super::*;

/// A loss that goes through every op.
fn loss(x: &Tensor) -> Result<Tensor> {
    let a = x.transpose(0, 1)?.matmul(x)?;
    let (u, s, vh) = linalg::svd(x)?;
    let terms = [
        linalg::cholesky_solve(&linalg::cholesky(&a)?, &x.at(0, 0)?)?,
        linalg::inv(&a)?,
        linalg::det(&a)?.log()?,
        linalg::slogdet(&a)?.1,
        linalg::lu(x)?.2,
        linalg::qr(x)?.0,
        linalg::eigh(&a)?.1.abs()?,
        composed(&u, &s.sqrt()?, &vh)?,
        linalg::lstsq(x, &x.at(1, 0)?.square()?)?,
    ];
    terms.iter().map(Tensor::sum_all).reduce(|sum, term| sum? + term).unwrap()
}

#[test]
fn one_compilation_serves_other_sizes_on_every_device() -> Result<()> {
    for device in crate::devices() {
        let captures = AtomicUsize::new(0);
        let compiled = overdub::compile(|x: &Tensor| {
            captures.fetch_add(1, Ordering::Relaxed);
            grad(x, loss)
        });
        // A GPU records a graph at its second call, and replays it from the third.
        for (seed, shape) in (1..).zip([[7, 3], [7, 3], [7, 3], [7, 3], [9, 4]]) {
            let x = normal(seed, shape);
            let found = compiled.call(&x.cast(DType::F32)?.to(&device)?)?;
            assert_eq!(found.device(), &device);
            assert_close(&found, &grad(&x, loss)?, 1e-3);
        }
        assert_eq!(captures.load(Ordering::Relaxed), 1);
        let singular = Tensor::ones([7, 3], DType::F32)?.to(&device)?;
        assert_fails(compiled.call(&singular), "the matrix is");
    }
    Ok(())
}

#[test]
fn per_sample_gradients_and_hessians_go_through_factorisations() -> Result<()> {
    let xs = normal(1, [3, 7, 3]);
    let looped = xs.unstack(0)?.iter().map(|x| grad(x, loss)).collect::<Result<Vec<_>>>()?;
    let looped = overdub::ops::stack(looped, 0)?;
    assert_close(&overdub::vmap(&xs, |x| grad(x, loss))?, &looped, 1e-10);
    assert_close(&grad(&xs, |xs| overdub::vmap(xs, loss)?.sum_all())?, &looped, 1e-10);

    let x = xs.at(0, 0)?;
    let first_row = differences(&x, |x| grad(x, loss)?.at(0, 0)?.at(0, 0))?;
    assert_close(&overdub::hessian(&x, loss)?.at(0, 0)?.at(0, 0)?, &first_row, 1e-6);
    Ok(())
}

#[test]
fn contexts_that_watch_or_round_work_through_factorisations() -> Result<()> {
    let x = normal(1, [7, 3]).cast(DType::F32)?;
    let (gradient, profile) = (|| grad(&x, loss), Arc::new(Profile::new()));
    let results = [
        within(profile.clone(), gradient),
        within(CheckFinite::new(), gradient),
        within(CrossCheck::with_device(&crate::toy_backend::device()), gradient),
        within(Memoize::new(1 << 20), gradient),
        within(Rounding::new(22), gradient),
    ];
    for result in results {
        assert_close(&result?, &gradient()?, 1e-3);
    }
    within(CrossCheck::with_dtype(DType::F64), || loss(&x))?;
    assert!(profile.table(By::Op).to_string().contains("cholesky"));
    Ok(())
}

#[test]
fn contexts_that_need_a_rule_refuse_a_factorisation_by_name() -> Result<()> {
    let a = positive_definite(1, 3)?;
    assert_fails(within(Reproducible::new(), || linalg::cholesky(&a)), "`cholesky`");
    assert_fails(intervals::around(&a, 0.01, linalg::det), "`det`");
    assert_fails(convexity::minimize(&a, 1, linalg::det), "`det`");
    Ok(())
}
