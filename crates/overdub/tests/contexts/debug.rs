//! Planted faults, and contexts in stacks.

use std::sync::Arc;

use overdub::contexts::debug::{CheckFinite, CrossCheck};
use overdub::contexts::profile::{By, Profile};
use overdub::gpu::driver::{self, Interpreter};
use overdub::op::{Op, Outputs, Spec, apply};
use overdub::ops::Attend;

use crate::*;

#[test]
fn a_planted_variance_is_found_with_its_layer_and_its_inputs() -> Result<()> {
    let broken = small_network()?.adapt(|leaf| match leaf.path() {
        "1.running_var" => leaf.tensor() - 2,
        _ => Ok(leaf.tensor().clone()),
    })?;
    let outcome = within(CheckFinite::new(), || loss(&broken, &normal(0, [2, 2, 8, 8])));
    assert_refused(
        outcome,
        ErrorKind::Invalid,
        &["`normalize` made 1024 NaNs", "[-1.000e0]", ", in 1, "],
    );
    Ok(())
}

#[test]
fn a_fault_in_the_backward_pass_has_the_forward_line() {
    let (distance, line) = (|x: &Tensor| x.square()?.sum_all()?.sqrt(), line!());
    let error =
        within(CheckFinite::new(), || grad(&vector(&[0.0; 2]), |x| distance(x)? + 1)).unwrap_err();
    assert!(
        error.to_string().contains("backward pass") && error.location().unwrap().line() == line,
        "{error}"
    );
}

#[test]
fn masks_and_large_finite_values_are_no_faults() -> Result<()> {
    let x = normal(0, [1, 4, 4]);
    within(CheckFinite::new(), || {
        grad(&x, |x| ops::attention(x, x, x, None, &Attend::new().causal())?.sum_all())?;
        (x.gt(9)?.not()?.select(&x, f64::NEG_INFINITY)? * 2)?.logsumexp(2)?;
        (vector(&[1.0, f32::NEG_INFINITY]) + 1)?.softmax(0).and(vector(&[3e38; 2]).abs()).map(drop)
    })
}

/// It is wrong on any device but the CPU.
#[derive(Clone, Debug)]
struct Fickle;

impl Op for Fickle {
    fn name(&self) -> &str {
        "fickle"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(Spec::like(inputs[0]).into())
    }

    fn decompose(&self, x: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some((x[0] * if *x[0].device() == Device::cpu() { 1.0 } else { 1.01 })?.into()))
    }
}

#[test]
fn the_first_op_where_two_devices_or_precisions_part_is_named() -> Result<()> {
    let (gpu, net, images) =
        (driver::device(Interpreter::default()), small_network()?, normal(0, [3, 2, 8, 8]));
    for compare in [CrossCheck::with_device(&gpu), CrossCheck::with_dtype(DType::F64)] {
        within(compare, || grad(&net, |net| loss(net, &ops::dropout(&images, 0.1)?)))?;
    }
    let fickle = || apply(&Fickle, &[&images.exp()?])?.one()?.sin();
    assert_refused(
        within(CrossCheck::with_device(&gpu), fickle),
        ErrorKind::Invalid,
        &["`fickle` differs from its result on interpreter by 9.9e-3"],
    );
    let x = (normal(0, [50]) + 1000)?;
    let variance = || x.square()?.mean(0) - x.mean(0)?.square()?;
    assert_refused(
        within(CrossCheck::with_dtype(DType::F64), variance),
        ErrorKind::Invalid,
        &["`sub` differs from its result in f64"],
    );
    Ok(())
}

#[test]
fn profile_debug_and_grad_give_one_gradient_in_every_order() -> Result<()> {
    let (net, images) = (small_network()?, normal(0, [3, 2, 8, 8]));
    let expected = bytes(&training(|| grad(&net.clone(), |net| loss(net, &images)))?);
    for order in ["pdg", "pgd", "dpg", "dgp", "gpd", "gdp"] {
        fn under<R>(letters: &str, profile: &Arc<Profile>, body: &mut dyn FnMut() -> R) -> R {
            match letters.split_at_checked(1) {
                Some(("p", rest)) => within(profile.clone(), || under(rest, profile, body)),
                Some((_, rest)) => within(CheckFinite::new(), || under(rest, profile, body)),
                None => body(),
            }
        }
        let ((outer, inner), profile) = (order.split_once('g').unwrap(), Arc::new(Profile::new()));
        let mut step =
            || grad(&net.clone(), |net| under(inner, &profile, &mut || loss(net, &images)));
        assert!(bytes(&training(|| under(outer, &profile, &mut step))?) == expected, "{order}");
        let names = Vec::from_iter(profile.table(By::Op).rows.into_iter().map(|row| row.name));
        assert_eq!(names.contains(&"conv_weight_grad".into()), outer.contains('p'), "{order}");
    }
    Ok(())
}
