//! Naive formulas break, and stable ones don't.

use overdub::contexts::fuzz::{Finding, Fuzz};

use crate::*;

fn search(
    seed: u64,
    bound: f64,
    function: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Option<Finding<Tensor>>> {
    let [low, high] = [-bound, bound].map(|value| Tensor::full([6], value, DType::F32).unwrap());
    Fuzz::new().seed(seed).trials(300).run(&low, &high, function)
}

#[test]
fn a_naive_softmax_breaks_and_what_is_found_is_shrunk() -> Result<()> {
    // The corners and zero are all safe, since only differences count.
    let naive = |x: &Tensor| {
        let weights = (x - x.mean(0))?.exp()?;
        &weights / weights.sum(0)
    };
    for seed in 0..3 {
        let Finding { input, cause, .. } = search(seed, 60.0, naive)?.unwrap();
        assert!(cause.contains("`exp` made 1 infinity") && cause.contains(file!()), "{cause}");
        assert!(
            values(&input).iter().all(|value| value.fract() == 0.0 && value.abs() <= 60.0),
            "{input}"
        );
        assert!(search(seed, 60.0, |x| x.softmax(0)? * x.log_softmax(0))?.is_none());
    }
    let [low, high] = [0.0, 100.0].map(|value| vector(&[value; 6]));
    let plain = Fuzz::new().run(&low, &high, |x| x.exp()? / x.exp()?.sum(0))?.unwrap();
    assert_eq!(values(&plain.input), [0.0, 0.0, 0.0, 0.0, 0.0, 100.0]);
    Ok(())
}

#[test]
fn the_one_point_where_a_root_of_squares_has_no_gradient_is_found() -> Result<()> {
    let centre = normal(3, [6]);
    for seed in 0..3 {
        let finding = search(seed, 10.0, |x| (x - &centre)?.square()?.sum_all()?.sqrt())?.unwrap();
        assert!(
            values(&finding.input) == values(&centre) && finding.cause.contains("backward pass"),
            "{finding:?}"
        );
        assert!(search(seed, 10.0, |x| (x - &centre)?.norm(..))?.is_none());
    }
    Ok(())
}

#[test]
fn bounds_must_be_finite_alike_and_in_order() {
    let run = |low: &[f32], high: &[f32]| Fuzz::new().run(&vector(low), &vector(high), Tensor::exp);
    assert_refused(run(&[1.0], &[0.0]), ErrorKind::Invalid, &["at most its high one"]);
    assert_refused(run(&[0.0], &[f32::INFINITY]), ErrorKind::Invalid, &["must be finite"]);
    assert!(run(&[0.0], &[1.0, 2.0]).is_err());
}
