//! The schedule that watches the loss, against PyTorch's rates.

use overdub::checkpoint::Run;
use overdub::optim::{Plateau, Sgd};

use crate::*;

fn tuned() -> Plateau {
    Plateau::new(1.0).factor(0.5).patience(1).cooldown(2).threshold(0.1).least_rate(0.004)
}

fn trace(name: &str) -> Result<Vec<f64>> {
    pytorch_trace(&format!("plateau.{name}"))?.to_vec()
}

#[test]
fn the_rates_are_pytorchs_across_restarts() -> Result<()> {
    let score = Plateau::new(1.0).maximize().patience(3).absolute_threshold(0.25);
    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    for (name, plateau) in [("default", Plateau::new(1.0)), ("tuned", tuned()), ("score", score)] {
        let (mut run, mut rates) = (Run::new(ones([1]), Sgd::new(plateau), 0), Vec::new());
        for losses in trace("losses")?.chunks(7) {
            run.save(&*file)?;
            run = Run::new(ones([1]), Sgd::new(0.0), 0);
            run.resume(&file)?;
            for &loss in losses {
                run.optimizer.observe(loss)?;
                rates.push(run.optimizer.rate());
            }
        }
        assert_eq!(rates, trace(name)?, "{name}");
    }
    Ok(())
}

#[test]
fn a_compiled_step_takes_each_new_rate_without_compiling_again() -> Result<()> {
    let step = overdub::compile_mut(|(x, sgd): &mut (Tensor, Sgd), gradient: &Tensor| {
        sgd.step(x, gradient)
    });
    let mut state = (scalar(0.0), Sgd::new(tuned()));
    for loss in trace("losses")? {
        state.1.observe(loss)?;
        step.call(&mut state, &scalar(-1.0))?;
    }
    assert_near(&state.0, &[trace("tuned")?.iter().sum::<f64>() as f32], 1e-4);
    // The first update makes the optimiser's count of steps.
    assert_eq!(step.compilations(), 2);
    Ok(())
}

#[test]
fn a_loss_that_nothing_can_use_is_an_error() {
    let error = Sgd::new(0.1).observe(1.0).unwrap_err().to_string();
    assert!(error.contains("make it a `Plateau`"), "{error}");
    assert!(Sgd::new(Plateau::new(0.1).factor(1.0)).observe(1.0).is_err());
}
