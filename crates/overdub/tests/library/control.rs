//! `cond`, `scan` and `while_loop`: eagerly, compiled, under derivatives and under contexts.

use std::sync::{Arc, Mutex};

use overdub::context::{Call, Context, Outputs};
use overdub::op::Math;
use overdub::prelude::*;
use overdub::random::Generator;
use overdub::{ErrorKind, State, compile, cond, nn, ops, scan, while_loop};

use crate::{assert_near, devices, ones, scalar, values, vector};

type Function = fn(&(Tensor, Tensor)) -> Result<Tensor>;

/// `w Σx²` if the sum is positive, and otherwise `Σx + 3w`.
fn branching((w, x): &(Tensor, Tensor)) -> Result<Tensor> {
    let total = x.sum_all()?;
    cond(&total.gt(0)?, || x.square()?.sum_all() * w, || &total + w * 3)
}

/// The polynomial in `w` whose coefficients are `x`, by Horner's rule, plus the sum of the steps' values.
fn horner((w, x): &(Tensor, Tensor)) -> Result<Tensor> {
    let (value, before) = scan(&w.full_like(0)?, x, |sum, x| Ok(((sum * w + x)?, sum.clone())))?;
    value + before.sum_all()
}

/// `Σx`, multiplied by `w` until it is at least 20.
fn growing((w, x): &(Tensor, Tensor)) -> Result<Tensor> {
    while_loop(&x.sum_all()?, |y| y.lt(20), |y| y * w)
}

/// For each `x`, in turn: the sum so far, times `w` if `x` is positive, plus `x`.
fn nested((w, x): &(Tensor, Tensor)) -> Result<Tensor> {
    let step =
        |sum: &Tensor, x: &Tensor| Ok(((cond(&x.gt(0)?, || sum * w, || Ok(sum.clone())) + x)?, ()));
    Ok(scan(&w.full_like(1)?, x, step)?.0)
}

/// The function, `x`, and at `w = 2` its value, its slope along `w`, that slope's own, and its slopes along `x`.
type Case = (Function, &'static [f32], [f32; 3], &'static [f32]);

const CASES: &[&[Case]] = &[
    &[
        (branching, &[1.0, 2.0], [10.0, 5.0, 0.0], &[4.0, 8.0]),
        (branching, &[1.0, -2.0, -3.0], [2.0, 3.0, 0.0], &[1.0, 1.0, 1.0]),
    ],
    &[
        // 3w² + w + 5, plus 0 + 3 + (3w + 1).
        (horner, &[3.0, 1.0, 5.0], [29.0, 16.0, 6.0], &[7.0, 3.0, 1.0]),
        (horner, &[4.0], [4.0, 0.0, 0.0], &[1.0]),
        (horner, &[], [0.0, 0.0, 0.0], &[]),
    ],
    &[
        // 3w³, and then 12w.
        (growing, &[1.0, 2.0], [24.0, 36.0, 36.0], &[8.0, 8.0]),
        (growing, &[12.0], [24.0, 12.0, 0.0], &[2.0]),
        (growing, &[30.0], [30.0, 0.0, 0.0], &[1.0]),
    ],
    &[
        // (w + 1 - 2) w + 3.
        (nested, &[1.0, -2.0, 3.0], [5.0, 3.0, 2.0], &[2.0, 2.0, 1.0]),
        (nested, &[-1.0], [0.0, 0.0, 0.0], &[1.0]),
    ],
];

/// The value, both gradients, the tangent along `w`, and the second derivative along `w`.
fn derivatives(function: Function, at: &(Tensor, Tensor)) -> Result<[Tensor; 5]> {
    let (value, (along_w, along_x)) = value_and_grad(at, function)?;
    let (_, tangent) = jvp(at, &(at.0.full_like(1)?, at.1.full_like(0)?), function)?;
    let (second, _) = grad(at, |at| grad(at, function)?.0 + &at.0 * 0)?;
    Ok([value, along_w, along_x, tangent, second])
}

#[test]
fn values_and_derivatives_are_those_worked_out_by_hand() {
    for device in devices() {
        for cases in CASES {
            let function = cases[0].0;
            let (all, plain) = (compile(|at| derivatives(function, at)), compile(function));
            for &(_, x, [value, slope, second], along_x) in *cases {
                let at = (scalar(2.0), vector(x)).to(&device).unwrap();
                let expected = [&[value][..], &[slope], along_x, &[slope], &[second]];
                for found in [derivatives(function, &at).unwrap(), all.call(&at).unwrap()] {
                    assert_eq!(found.each_ref().map(values), expected, "at {x:?}");
                }
                assert_eq!(values(&plain.call(&at).unwrap()), [value]);
                let plan = plain.plan(&at).unwrap();
                let through_plan = grad(&at, |at| Ok(plan.run(at)?[0].clone())).unwrap();
                assert_eq!(values(&through_plan.0), [slope]);
            }
            assert_eq!((all.compilations(), plain.compilations()), (1, 1));
        }
    }
}

#[test]
fn only_the_chosen_branch_runs() {
    let safe = compile(|(table, index): &(Tensor, Tensor)| {
        cond(&index.lt(table.dim(0)?)?, || table.index_select(0, index), || table.sum_all())
    });
    for (index, expected) in [(9i64, 3.0), (1, 2.0), (2, 3.0)] {
        let index = Tensor::from_vec(vec![index], []).unwrap();
        assert_eq!(values(&safe.call((&vector(&[1.0, 2.0]), &index)).unwrap()), [expected]);
    }
}

#[test]
fn branches_may_give_different_sizes() {
    let pick = |x: &Tensor| cond(&x.at(0, 0)?.gt(0)?, || x.masked(&x.gt(0)?), || x.repeat(0, 2));
    let fast = compile(|x: &Tensor| Ok((pick(x)?, grad(x, |x| pick(x)?.square()?.sum_all())?)));
    for (x, picked, slopes) in [
        (&[1.0, -2.0, 3.0][..], &[1.0, 3.0][..], &[2.0, 0.0, 6.0][..]),
        (&[-1.0, 2.0], &[-1.0, 2.0, -1.0, 2.0], &[-4.0, 8.0]),
        (&[5.0, -1.0], &[5.0], &[10.0, 0.0]),
    ] {
        let (y, slope) = fast.call(&vector(x)).unwrap();
        assert_eq!((&values(&y)[..], &values(&slope)[..]), (picked, slopes));
    }
    assert_eq!(fast.compilations(), 1);
}

#[test]
fn a_loop_draws_the_keys_that_it_would_eagerly_and_its_gradient_repeats_them() {
    let noisy = |x: &Tensor| {
        let masked = |(): &(), row: &Tensor| {
            Ok(((), cond(&row.sum_all()?.gt(0)?, || ops::dropout(row, 0.5), || Ok(row.clone()))?))
        };
        let (y, pullback) = overdub::vjp(x, |x| Ok(scan(&(), x, masked)?.1))?;
        Ok([pullback.apply_once(x)?, y, ops::dropout(x, 0.5)?])
    };
    let (fast, x) = (compile(noisy), ones([5, 16]).with_slice(0, 1..2, -1).unwrap());
    let twice = |function: &dyn Fn() -> Result<[Tensor; 3]>| {
        Generator::new(1).scope(|| [(); 2].map(|()| function().unwrap().each_ref().map(values)))
    };
    let [first, second] = twice(&|| fast.call(&x));
    assert_eq!(first[0], first[1]);
    assert_ne!(first[1][..16], first[1][32..48]);
    assert_eq!([first, second], twice(&|| noisy(&x)));
}

#[test]
fn running_state_moves_at_each_step_and_not_again_in_the_backward_pass() {
    let slope = |(norm, batches): &(nn::BatchNorm, Tensor)| {
        let total = |norm: &nn::BatchNorm| {
            scan(&(), batches, |(), x| Ok(((), norm.forward(x)?)))?.1.sum_all()
        };
        training(|| grad(norm, total))
    };
    let (passed, borrowed) = (nn::BatchNorm::new(1).unwrap(), State::new(scalar(0.0)));
    let batches = crate::tensor(&[1.0, 3.0, 10.0, 30.0], [2, 2, 1]);
    compile(slope).call((&passed, &batches)).unwrap();
    // A tenth of the way from 0 to 2, and then to 20.
    assert_near(&passed.tensors().unwrap()["running_mean"], &[2.18], 1e-6);

    let count =
        compile(|x: &Tensor| scan(&(), x, |(), x| Ok(((), borrowed.set(&(borrowed.get() + x)?)?))));
    count.call(&vector(&[1.0, 2.0])).unwrap();
    count.call(&vector(&[4.0])).unwrap();
    assert_eq!(values(&borrowed.get().unwrap()), [7.0]);
}

/// Replaces each sine by a cosine, and lists the ops that it meets.
#[derive(Default)]
struct Cosines(Mutex<Vec<String>>);

impl Context for Cosines {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        self.0.lock().unwrap().push(call.op().name().to_owned());
        match call.op().downcast_ref() {
            Some(Math::Sin) => Ok(call.inputs()[0].cos()?.into()),
            _ => call.recurse(),
        }
    }
}

#[test]
fn a_context_sees_the_ops_of_a_body_wherever_it_stands() {
    let sines = |x: &Tensor| Ok(scan(&scalar(0.0), x, |sum, x| Ok(((sum + x.sin())?, ())))?.0);
    let (zeros, context) = (vector(&[0.0; 3]), Arc::new(Cosines::default()));
    let (inside, plan) =
        (compile(|x| within(context.clone(), || sines(x))), compile(sines).plan(&zeros).unwrap());
    assert_eq!(values(&inside.call(&zeros).unwrap()), [3.0]);
    assert_eq!(*context.0.lock().unwrap(), ["sin", "add", "scan"]);
    assert_eq!(values(&within(Cosines::default(), || sines(&zeros)).unwrap()), [3.0]);
    assert_eq!(values(&within(Cosines::default(), || plan.run(&zeros)).unwrap()[0]), [3.0]);
}

#[test]
fn what_a_graph_cannot_hold_is_refused_with_the_cause() {
    let refusal = |function: fn(&Tensor) -> Result<Tensor>| {
        let error = compile(function).call(&ones([2])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Captured, "{error}");
        error.to_string()
    };
    let growing = refusal(|x| while_loop(x, |x| x.sum_all()?.lt(9), |x| x.repeat(0, 2)));
    assert!(
        growing.contains("turns Tensor(f32[2] on cpu) in the carry into Tensor(f32[4] on cpu)"),
        "{growing}"
    );
    let counting = refusal(|x| Ok(scan(&0usize, x, |count, x| Ok((count + 1, x.clone())))?.1));
    assert!(counting.contains("differ in their structure or their plain data"), "{counting}");
    let ranks = refusal(|x| cond(&x.sum_all()?.gt(0)?, || Ok(x.clone()), || x.sum_all()));
    assert!(
        ranks.contains("one branch gives f32[2] on cpu, where the other gives f32[] on cpu"),
        "{ranks}"
    );
    let seeded = refusal(|x| {
        Generator::new(0).scope(|| Ok(scan(&(), x, |(), x| Ok(((), ops::dropout(x, 0.5)?)))?.1))
    });
    assert!(seeded.contains("make it outside"), "{seeded}");

    let error = cond(&ones([2]).gt(0).unwrap(), || Ok(()), || Ok(())).unwrap_err().to_string();
    assert!(error.contains("must be one bool, not [2]"), "{error}");
    let error = scan(&(), &(ones([2]), ones([3])), |(), _| Ok(((), ()))).unwrap_err().to_string();
    assert!(error.contains("both 2 and 3 steps"), "{error}");
}
