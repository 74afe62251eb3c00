//! Each context on a model that is read from an ONNX file.

use std::f64::consts::PI;
use std::sync::Arc;

use overdub::contexts::constraints::Constraint;
use overdub::contexts::convexity::{Curvature, Sign, analyze};
use overdub::contexts::fuzz::Fuzz;
use overdub::contexts::hooks::Hooks;
use overdub::contexts::memoize::Memoize;
use overdub::contexts::reproducible::Reproducible;
use overdub::op::Unary;

use crate::*;

fn row(values: &[f32]) -> Tensor {
    vector(values).unsqueeze(0).unwrap()
}

#[test]
fn its_relus_are_swapped() -> Result<()> {
    let x = row(&[-4.0, 3.0]);
    let model = imported(&x, |x| x.relu()? * 2)?;
    let hooks = Hooks::new().replace(Unary::Relu, |x| x[0].leaky_relu(0.25));
    assert_eq!(values(&hooks.run(|| model.forward(&x))?), [-2.0, 6.0]);
    Ok(())
}

#[test]
fn its_second_run_is_all_remembered() -> Result<()> {
    let (net, x) = (small_network()?, normal(0, [2, 2, 8, 8]));
    let (model, memoize) = (imported(&x, |x| net.forward(x))?, Arc::new(Memoize::new(1 << 24)));
    let run = || within(memoize.clone(), || model.forward(&x));
    let (first, kept) = (run()?, memoize.bytes());
    assert!(bytes(&run()?) == bytes(&first) && memoize.bytes() == kept && memoize.hits() >= 4);
    Ok(())
}

#[test]
fn its_overflow_is_found() -> Result<()> {
    let [low, high] = [0.0, 100.0].map(|value| row(&[value; 3]));
    let naive = imported(&low, |x| x.exp()? / x.exp()?.sum(Keep(1)))?;
    let finding = Fuzz::new().run(&low, &high, |x| naive.forward(x))?.unwrap();
    assert!(finding.cause.contains("`exp` made 1 infinity"), "{finding:?}");
    let stable = imported(&low, |x| x.softmax(1))?;
    assert!(Fuzz::new().trials(100).run(&low, &high, |x| stable.forward(x))?.is_none());
    Ok(())
}

#[test]
fn its_sums_are_the_same_in_any_order() -> Result<()> {
    let orders = [[4096.0, 1e-4, -4096.0], [4096.0, -4096.0, 1e-4], [1e-4, 4096.0, -4096.0]];
    let model = imported(&row(&orders[0]), |x| x.sum(1))?;
    let sums = || orders.map(|terms| values(&model.forward(&row(&terms)).unwrap())[0]);
    let exact = within(Reproducible::new(), sums);
    assert!(exact.iter().all(|&sum| sum == exact[0] && (sum - 1e-4).abs() < 1e-8), "{exact:?}");
    Ok(())
}

#[test]
fn the_inputs_that_give_an_output_are_paved() -> Result<()> {
    let x = row(&[0.0; 2]);
    let model = imported(&x, |x| x.square()?.sum(1))?;
    let disc = Constraint::new(&x, &[[0.0, 1.0]], |x| model.forward(x))?;
    let [inner, outer] = disc.pave(&[[-2.0, 2.0]; 2], 0.02)?.volume();
    assert!(inner < PI && PI < outer && outer - inner < 0.2, "{inner} {outer}");
    Ok(())
}

#[test]
fn its_convexity_is_certified() -> Result<()> {
    let (x, layer) = (row(&[0.0; 3]), Generator::new(0).scope(|| nn::Linear::new(3, 4))?);
    let judge = |sign: f64| {
        let model = imported(&x, |x| layer.forward(x)?.relu()?.sum(1)? * sign)?;
        analyze(&x, Sign::Unknown, |x| model.forward(x)).map(|verdict| verdict.curvature)
    };
    assert_eq!([judge(2.0)?, judge(-2.0)?], [Curvature::Convex, Curvature::Concave]);
    Ok(())
}
