//! Pavings of sets whose areas and points are known.

use std::f64::consts::PI;

use overdub::contexts::constraints::Constraint;

use crate::*;

fn plane() -> Tensor {
    Tensor::zeros([2], DType::F64).unwrap()
}

fn holds(region: &[[f64; 2]], point: &[f64], slack: f64) -> bool {
    region.iter().zip(point).all(|([low, high], x)| low - slack <= *x && *x <= high + slack)
}

#[test]
fn inner_and_outer_pavings_bracket_the_area_of_a_ring() -> Result<()> {
    let [inner, outer] = Constraint::new(&plane(), &[[1.0, 2.0]], |x| x.norm(0))?
        .pave(&[[-5.0, 5.0]; 2], 0.01)?
        .volume();
    assert!(inner < 3.0 * PI && 3.0 * PI < outer && outer - inner < 0.15, "{inner} {outer}");
    Ok(())
}

#[test]
fn all_four_roots_of_a_system_are_enclosed_and_nothing_else() -> Result<()> {
    // A circle of radius 5 meets the hyperbola `xy = 12` at the sides of a 3-4-5 triangle.
    let system = Constraint::new(&plane(), &[[25.0; 2], [12.0; 2]], |x| {
        Ok([x.square()?.sum(0)?, x.prod(0)?])
    })?;
    let (paving, roots) = (
        system.pave(&[[-1e6, 1e6]; 2], 1e-9)?,
        [[3.0, 4.0], [4.0, 3.0], [-3.0, -4.0], [-4.0, -3.0]],
    );
    assert!(
        paving.inner.is_empty()
            && roots.iter().all(|root| paving.boundary.iter().any(|cell| holds(cell, root, 0.0)))
    );
    assert!(paving.boundary.iter().all(|cell| roots.iter().any(|root| holds(cell, root, 1e-7))));
    assert_eq!(system.contract(&[[0.0, 2.0], [0.0, 9.0]])?, None);
    Ok(())
}

#[test]
fn a_paving_agrees_with_the_function_at_every_sampled_point() -> Result<()> {
    let net = Generator::new(0).scope(|| {
        Result::<_>::Ok(
            nn::Sequential::new()
                .then(nn::Linear::new(2, 6)?)
                .then(nn::Relu)
                .then(nn::Linear::new(6, 1)?),
        )
    })?;
    let net = net.cast_floats(DType::F64)?;
    type Function<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let functions: [Function<'_>; 6] = [
        &|x| (net.forward(x)? * 3)?.abs()?.sum(0),
        &|x| x.at(0, 0)?.sin()? + (x.at(0, 1)? * 3)?.cos(),
        &|x| x.at(0, 0)?.log()? + x.at(0, 1)?.sqrt(),
        &|x| x.at(0, 0)?.pow(3)? / x.at(0, 1)? - x.at(0, 1)?.pow(-2)?,
        &|x| x.softmax(0)?.min(0)? + x.sigmoid()?.max(0)? * x.tanh()?.expm1()?.sum(0),
        &|x| x.at(0, 1)?.log().and(x.logsumexp(0)),
    ];
    for (number, function) in functions.into_iter().enumerate() {
        let paving =
            Constraint::new(&plane(), &[[0.1, 0.9]], function)?.pave(&[[-3.0, 3.0]; 2], 0.1)?;
        assert!(paving.volume()[0] > 0.1, "{number}");
        for point in values(&normal(1, [300, 2]).clamp(-3, 3)?).chunks(2) {
            let is_solution = (0.1..=0.9)
                .contains(&function(&Tensor::from_vec(point.to_vec(), [2])?)?.item::<f64>()?);
            let [inner, boundary] = [&paving.inner, &paving.boundary]
                .map(|all| all.iter().any(|cell| holds(cell, point, 0.0)));
            assert!(if is_solution { inner || boundary } else { !inner }, "{number} at {point:?}");
        }
    }
    Ok(())
}

#[test]
fn what_has_no_rule_and_what_does_not_fit_is_refused() -> Result<()> {
    assert_refused(
        Constraint::new(&plane(), &[[0.0; 2]], Tensor::floor),
        ErrorKind::Unsupported,
        &["`floor`"],
    );
    assert_refused(
        Constraint::new(&plane(), &[[0.0; 2]; 3], Tensor::exp),
        ErrorKind::Invalid,
        &["2 results, but 3 ranges"],
    );
    let constraint = Constraint::new(&plane(), &[[0.0, 1.0]], Tensor::exp)?;
    assert_refused(constraint.pave(&[[0.0, 1.0]], 0.1), ErrorKind::Invalid, &["2 variables"]);
    assert_refused(
        constraint.pave(&[[0.0, f64::INFINITY]; 2], 0.1),
        ErrorKind::Invalid,
        &["finite"],
    );
    Ok(())
}
