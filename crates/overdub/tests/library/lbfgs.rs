//! L-BFGS, against PyTorch's iterates.

use overdub::checkpoint::{self, Reader};
use overdub::optim::Lbfgs;
use overdub::{ErrorKind, math, nn, ops};

use crate::*;

fn rosenbrock(x: &Tensor) -> Result<Tensor> {
    let (earlier, later) = (x.slice(0, ..3)?, x.slice(0, 1..)?);
    let (valley, slope) = ((later - earlier.square())?, (1.0 - earlier)?);
    math!(100.0 * &valley * &valley + &slope * &slope)?.sum_all()
}

fn ripples(x: &Tensor) -> Result<Tensor> {
    ((x * 5)?.sin()? + x.square()? * 0.05)?.sum_all()? + x.sum_all()?.square()? * 0.1
}

/// The point is split among parameters of several shapes, beside a frozen one. Each step is taken by a new
/// optimiser that has only the last one's saved state.
#[test]
fn each_step_ends_where_pytorchs_does_after_as_many_evaluations() -> Result<()> {
    type Loss = fn(&Tensor) -> Result<Tensor>;
    let cases: [(&str, Loss, Lbfgs); 4] = [
        ("rosenbrock", rosenbrock, Lbfgs::new().iterations(8)),
        ("short", rosenbrock, Lbfgs::new().iterations(6).evaluations(100).history(2).rate(0.01)),
        ("ripples", ripples, Lbfgs::new().iterations(3).evaluations(100).rate(30.0)),
        ("starved", ripples, Lbfgs::new().iterations(3).evaluations(2).rate(5.0)),
    ];
    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    for (device, (name, loss, blank)) in
        devices().iter().flat_map(|device| cases.iter().map(move |case| (device, case)))
    {
        let model = (scalar(-1.25), Frozen::new(scalar(1.0)), tensor(&[1.0, 0.5, -2.0], [3, 1]));
        let mut model = model.cast_floats(DType::F64)?.to(device)?;
        let point = |(first, one, rest): &(Tensor, Frozen, Tensor)| {
            ops::concat([first.reshape([1])?, rest.reshape([3])?], 0)? * &**one
        };
        let (mut lbfgs, mut evaluations) = (blank.clone(), 0.0);
        for expected in pytorch_trace(&format!("lbfgs.{name}"))?.unstack(0)? {
            checkpoint::save(&*file, &std::mem::replace(&mut lbfgs, blank.clone()).state())?;
            lbfgs.restore(&Reader::open(&file)?.tensors()?)?;
            let reached = lbfgs.step(&mut model, |model| {
                evaluations += 1.0;
                loss(&point(model)?)
            })?;
            assert!(
                gap(&point(&model)?, &expected.slice(0, ..4)?)? < 1e-7,
                "{name}: {}\n{expected}",
                point(&model)?
            );
            assert_eq!(evaluations, expected.at(0, 4)?.item::<f64>()?, "{name}");
            assert_eq!(reached, loss(&point(&model)?)?.item::<f64>()?);
        }
    }
    Ok(())
}

#[test]
fn a_compiled_loss_fits_a_layer() -> Result<()> {
    let (x, y) =
        (tensor(&[0.0, 1.0, 1.0, 0.0, 2.0, 3.0], [3, 2]), tensor(&[-2.0, 3.0, -4.0], [3, 1]));
    let compiled = overdub::compile(|layer: &nn::Linear| {
        value_and_grad(layer, |layer| (layer.forward(&x)? - &y)?.square()?.sum_all())
    });
    let mut layer = nn::Linear::from_weights(ones([1, 2]), Some(ones([1])))?;
    Lbfgs::new().step_with(&mut layer, |layer| compiled.call(layer))?;
    assert_near(&layer.weight, &[2.0, -3.0], 1e-3);
    Ok(())
}

#[test]
fn a_complex_parameter_moves_in_both_its_parts() -> Result<()> {
    let (mut z, target) = (ones([2]).view_as_complex()?, vector(&[3.0, -2.0]).view_as_complex()?);
    Lbfgs::new().step(&mut z, |z| (z - &target)?.abs()?.square())?;
    assert_near(&z.view_as_real()?, &[3.0, -2.0], 1e-3);
    Ok(())
}

#[test]
fn the_line_search_backs_away_from_a_loss_that_is_not_finite() -> Result<()> {
    let mut x = scalar(3.0);
    Lbfgs::new().rate(50.0).iterations(100).step(&mut x, |x| x - x.log())?;
    assert_near(&x, &[1.0], 1e-3);
    Ok(())
}

#[test]
fn what_cannot_be_minimised_is_an_error_and_changes_nothing() -> Result<()> {
    let (mut lbfgs, mut x) = (Lbfgs::new(), vector(&[-1.0, 2.0]));
    let error = lbfgs.step(&mut x, |x| x.log()?.sum_all()).unwrap_err().to_string();
    assert!(error.contains("lbfgs") && error.contains("isn't finite"), "{error}");
    let mut calls = 0;
    let failing = |x: &Tensor| {
        calls += 1;
        x.pow(4)?.sum(if calls < 4 { 0 } else { 1 })
    };
    assert!(lbfgs.step(&mut x, failing).is_err());
    assert!(values(&x) == [-1.0, 2.0] && lbfgs.state().is_empty());

    lbfgs.step(&mut x, |x| x.pow(4)?.sum_all())?;
    assert!(lbfgs.step(&mut ones([3]), |x| x.pow(4)?.sum_all()).is_err());
    assert!(lbfgs.restore(&overdub::optim::Sgd::new(0.1).state()?).is_err());
    assert!(Lbfgs::new().step(&mut Frozen::new(ones([1])), |x| x.sum_all()).is_err());
    let compiled =
        overdub::compile_mut(|x: &mut Tensor, (): &()| Lbfgs::new().step(x, Tensor::sum_all));
    assert_eq!(compiled.call(&mut x, &()).unwrap_err().kind(), ErrorKind::Captured);
    Ok(())
}
