//! Ops that write over the tensors that are donated to them, and never over one that can still be seen.

use overdub::context::{Call, Context, Outputs};
use overdub::op::{self, SgdStep};
use overdub::prelude::*;

use super::{scalar, tensor, values, vector};

/// Subtracts a gradient, and tells whether that happened in place.
fn subtract(weights: &mut [Tensor; 1], gradient: &Tensor) -> Result<bool> {
    let (step, others) = (SgdStep::new(0.0, false), [gradient, &scalar(1.0)]);
    let is_in_place = op::runs_in_place(&step, weights, &others);
    op::apply_in_place(&step, weights, &others)?;
    Ok(is_in_place)
}

#[test]
fn only_the_last_handle_is_written() -> Result<()> {
    let (mut weights, gradient) = ([vector(&[1.0, 2.0, 3.0])], vector(&[0.5; 3]));
    let view = weights[0].slice(0, 1..3)?;
    assert!(!subtract(&mut weights, &gradient)?);
    assert!(subtract(&mut weights, &gradient)?);
    assert_eq!((values(&weights[0]), values(&view)), (vec![0.0, 1.0, 2.0], vec![2.0, 3.0]));

    let mut part = [view];
    assert!(subtract(&mut part, &vector(&[1.0, 5.0]))?);
    assert_eq!(values(&part[0]), [1.0, -2.0]);
    Ok(())
}

#[test]
fn a_view_that_repeats_or_skips_elements_is_not_written() -> Result<()> {
    let mut repeated = [Tensor::ones([2], DType::F32)?];
    let mut column = [tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]).at(1, 0)?];
    for weights in [&mut repeated, &mut column] {
        assert!(!subtract(weights, &vector(&[1.0, 2.0]))?);
    }
    assert_eq!([values(&repeated[0]), values(&column[0])], [[0.0, -1.0], [0.0, 1.0]]);
    Ok(())
}

#[test]
fn a_product_does_not_use_the_packed_form_of_weights_that_were_overwritten() -> Result<()> {
    let x = tensor(&[1.0; 64 * 64], [64, 64]);
    let mut weights = [(&x * 3)?];
    for _ in 0..3 {
        assert_eq!(values(&x.matmul(&weights[0])?), [192.0; 64 * 64]);
    }
    assert!(subtract(&mut weights, &x)?);
    assert_eq!(values(&x.matmul(&weights[0])?), [128.0; 64 * 64]);
    Ok(())
}

#[test]
fn a_context_sees_the_op_and_an_error_changes_nothing() -> Result<()> {
    struct Refuse;

    impl Context for Refuse {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            Err(overdub::Error::new(overdub::ErrorKind::Unsupported, call.op().name()))
        }
    }

    let (mut weights, gradient) = ([vector(&[1.0, 2.0])], vector(&[1.0, 1.0]));
    assert!(within(Refuse, || subtract(&mut weights, &gradient)).is_err());
    let error = subtract(&mut weights, &vector(&[1.0])).unwrap_err().to_string();
    assert!(error.contains("the gradient must have the shape [2]"), "{error}");
    let error = op::apply_in_place(&op::Unary::Neg, &mut [], &[&gradient]).unwrap_err().to_string();
    assert!(error.contains("1 results, but 0 tensors were donated"), "{error}");
    assert_eq!(values(&weights[0]), [1.0, 2.0]);
    Ok(())
}
