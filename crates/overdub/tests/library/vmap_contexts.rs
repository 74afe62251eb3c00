//! The ready-made contexts and ONNX export, around `vmap` and inside it.

use std::sync::Arc;

use overdub::contexts::constraints::Constraint;
use overdub::contexts::convexity::{self, Curvature, Sign};
use overdub::contexts::debug::{CheckFinite, CrossCheck};
use overdub::contexts::fuzz::Fuzz;
use overdub::contexts::hooks::Hooks;
use overdub::contexts::memoize::Memoize;
use overdub::contexts::probabilistic::{Distribution, sample};
use overdub::contexts::profile::{By, Profile};
use overdub::contexts::reproducible::Reproducible;
use overdub::contexts::{intervals, rounding::Rounding};
use overdub::op::Unary;
use overdub::prelude::*;
use overdub::{ErrorKind, optim, vmap};

use crate::vmap::{assert_refused, looped, normal};
use crate::{assert_near, tensor, values, vector};

fn layer(x: &Tensor) -> Result<Tensor> {
    tensor(&[1.0, -2.0, 0.3, 0.7], [2, 2]).matmul(x)?.relu()
}

type Under<'a> = &'a dyn Fn(&dyn Fn() -> Result<Tensor>) -> Result<Tensor>;

/// Checks that a context gives what it gives in a loop, on either side of `vmap`.
#[track_caller]
fn assert_works(under: Under<'_>, tolerance: f32) {
    let xs = normal(1, [4, 2]);
    let expected = looped(&xs, |x| under(&|| layer(x)));
    assert_near(&under(&|| vmap(&xs, layer)).unwrap(), &expected, tolerance);
    assert_near(&vmap(&xs, |x| under(&|| layer(x))).unwrap(), &expected, tolerance);
}

#[test]
fn contexts_that_replace_or_watch_ops_work_on_either_side() {
    assert_works(&|body| Hooks::new().replace(Unary::Relu, |x| x[0].sin()).run(body), 1e-6);
    assert_works(&|body| within(Rounding::new(8), body), 0.0);
    assert_works(&|body| within(Reproducible::new(), body), 0.0);
    assert_works(&|body| within(optim::Autocast::new(DType::F16)?, body)?.cast(DType::F32), 1e-2);
    let cache = Arc::new(Memoize::new(1 << 20).by_value());
    assert_works(&|body| within(cache.clone(), body), 1e-6);
}

#[test]
fn a_profile_counts_the_batch_around_vmap_and_one_sample_inside() -> Result<()> {
    let ([around, inside], xs) = ([(); 2].map(|()| Arc::new(Profile::new())), normal(1, [4, 2]));
    within(around.clone(), || vmap(&xs, layer))?;
    vmap(&xs, |x| within(inside.clone(), || layer(x)))?;
    let flops = |profile: &Profile| {
        profile.table(By::Op).rows.iter().find(|row| row.name == "matmul").map(|row| row.flops)
    };
    assert_eq!((flops(&around), flops(&inside)), (Some(32), Some(8)));
    Ok(())
}

#[test]
fn contexts_that_read_values_work_around_vmap_and_refuse_inside() -> Result<()> {
    let (xs, zeros) = (vector(&[1e-5, -1.0]), vector(&[0.0, 0.0]));
    let checked = within(CheckFinite::new(), || vmap(&xs, Tensor::log));
    assert_refused(checked, ErrorKind::Invalid, "`log` made");
    let lossy = |x: &Tensor| (x.relu()? + 1000)? - 1000;
    let crossed = within(CrossCheck::with_dtype(DType::F64), || vmap(&xs, lossy));
    assert_refused(crossed, ErrorKind::Invalid, "`sub` differs");
    let (low, high) = intervals::around(&zeros, 1.0, |xs| vmap(xs, Tensor::exp))?;
    assert_near(&low, &[(-1.0f32).exp(); 2], 1e-4);
    assert_near(&high, &[1.0f32.exp(); 2], 1e-4);
    let found = Fuzz::new().run(&(&zeros - 1)?, &(&zeros + 1)?, |xs| vmap(xs, Tensor::sqrt))?;
    assert!(found.is_some());

    let refused = |inside: &dyn Fn(&Tensor) -> Result<()>| {
        assert_refused(vmap(&xs, inside), ErrorKind::Context, "vmap")
    };
    refused(&|x| within(CheckFinite::new(), || x.exp()).map(drop));
    refused(&|x| within(CrossCheck::with_dtype(DType::F64), || x.exp()).map(drop));
    refused(&|x| intervals::around(x, 1.0, Tensor::exp).map(drop));
    refused(&|x| Fuzz::new().run(x, x, Tensor::exp).map(drop));
    Ok(())
}

#[test]
fn contexts_that_trace_formulas_work_around_vmap_and_refuse_a_sample_as_a_constant() -> Result<()> {
    let xs = vector(&[1.0, -1.0]);
    let verdict = convexity::analyze(&xs, Sign::Unknown, |xs| vmap(xs, Tensor::exp)?.sum_all())?;
    assert!(matches!(verdict.curvature, Curvature::Convex));
    let halves = Constraint::new(&xs, &[[2.0, 2.0]], |xs| vmap(xs, |x| x * 2))?;
    let region = halves.contract(&[[-5.0, 5.0]; 2])?.unwrap();
    assert!(region.iter().flatten().all(|end| (end - 1.0).abs() < 1e-6), "{region:?}");

    let convex = vmap(&xs, |x| convexity::analyze(&xs, Sign::Unknown, |y| y.exp()? * x).map(drop));
    assert_refused(convex, ErrorKind::Context, "vmap");
    let constrained = vmap(&xs, |x| Constraint::new(&xs, &[[0.0, 1.0]], |y| y * x).map(drop));
    assert_refused(constrained, ErrorKind::Context, "vmap");
    Ok(())
}

#[test]
fn a_random_choice_is_refused_but_its_density_is_mapped() -> Result<()> {
    let xs = vector(&[0.5, 2.0]).cast(DType::F64)?;
    let drawn = vmap(&xs, |_| sample("noise", Distribution::normal(0.0, 1.0)?));
    assert_refused(drawn, ErrorKind::Context, "the effect `sample`");
    let density = |x: &Tensor| Distribution::gamma(x, 1.0)?.log_density(x)?.cast(DType::F32);
    assert_eq!(values(&vmap(&xs, density)?), looped(&xs, density));
    Ok(())
}

#[cfg(feature = "onnx")]
#[test]
fn an_export_of_vmap_takes_any_batch_and_an_import_is_mapped() -> Result<()> {
    use overdub::onnx::{Export, Model, Tensors};

    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    let function = |x: &Tensor| overdub::cond(&x.sum_all()?.gt(0)?, || layer(x), || x * 2);
    Export::new().save(&file, &normal(1, [4, 2]), |xs| vmap(xs, function))?;
    let (model, xs) = (Model::open(&file)?, normal(2, [7, 2]));
    let run = |xs: &Tensor| {
        Ok(model.run(&Tensors::from([("input".into(), xs.clone())]))?["output"].clone())
    };
    assert_near(&run(&xs)?, &looped(&xs, function), 1e-6);
    assert_near(&vmap(&xs.unsqueeze(1)?, run)?, &looped(&xs, function), 1e-6);
    Ok(())
}
