//! Forward mode, whole matrices of derivatives, rules of one's own, and recomputation.

use std::sync::{Arc, Mutex};

use overdub::backend::Storage;
use overdub::context::{Call, Context};
use overdub::op::{self, Derivative, Forward, Op, Outputs, Spec};
use overdub::ops::{self, Attend};
use overdub::random::{self, Generator};
use overdub::{hessian, hvp, jacobian, nn, recompute, vjp};

use crate::*;

type Function<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
type Mode = fn(&Tensor, Function<'_>) -> Result<Tensor>;

const MODES: [Mode; 3] = [
    |x, f| grad(x, f),
    |x, f| Ok(jvp(x, &x.full_like(1)?, f)?.1),
    |x, f| grad(x, |x| recompute(|| f(x))),
];

#[test]
fn no_mix_of_modes_confuses_its_variables() -> Result<()> {
    let (one, three) = (scalar(1.0), scalar(3.0));
    for (outer, inner) in MODES.iter().flat_map(|outer| MODES.map(|inner| (outer, inner))) {
        assert_eq!(values(&outer(&one, &|x| x * inner(&one, &|y| x + y))?), [1.0]);
        assert_eq!(values(&outer(&one, &|x| x * inner(x, &|y| x + y))?), [1.0]);
        assert_eq!(values(&outer(&three, &|x| inner(x, &|x| x * x * x))?), [18.0]);
        assert_eq!(values(&outer(&three, &|x| inner(x, &|x| x * x * x.stop_gradient()?))?), [6.0]);
        for third in MODES {
            assert_eq!(
                values(&third(&three, &|x| outer(x, &|x| inner(x, &|x| x.pow(4))))?),
                [72.0]
            );
        }
    }
    Ok(())
}

#[test]
fn jacobians_and_hessians_match_those_worked_by_hand() -> Result<()> {
    let (w, x) = (tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]), vector(&[5.0, 6.0]));
    let (by_w, by_x) = jacobian(&(w, x.clone()), |(w, x)| w.matmul(x))?;
    assert_eq!(
        (by_w.shape(), values(&by_w)),
        (&[2, 2, 2][..], vec![5.0, 6.0, 0.0, 0.0, 0.0, 0.0, 5.0, 6.0])
    );
    assert_eq!(values(&by_x), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(jacobian(&x, |x| x.slice(0, ..0))?.shape(), [0, 2]);

    let function = |x: &Tensor| x.at(0, 0)?.square()? * x.at(0, 1);
    assert_eq!(values(&hessian(&x, function)?), [12.0, 10.0, 10.0, 0.0]);
    assert_eq!(values(&hvp(&x, &vector(&[1.0, -1.0]), function)?), [2.0, 10.0]);

    let (_, pullback) = vjp(&x, |x| Ok((x.square()?, x.clone(), x.argmax(0)?)))?;
    let seed = |a, b| (vector(&[a; 2]), vector(&[b; 2]), x.argmax(0).unwrap());
    assert_eq!(
        [seed(1.0, 0.0), seed(0.5, 2.0)].map(|seed| values(&pullback.apply(&seed).unwrap())),
        [[10.0, 12.0], [7.0, 8.0]]
    );
    Ok(())
}

/// `x³` in plain Rust, with a rule for one direction only.
#[derive(Clone, Debug)]
struct Cube {
    forwards: bool,
}

impl Op for Cube {
    fn name(&self) -> &str {
        "cube"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(Spec::like(op::exactly::<1>(inputs)?[0]).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(scalar(inputs[0].item::<f32>()?.powi(3)).into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [x] = forward.inputs()?;
        let rule = move |change: &Tensor| change * (x.square()? * 3);
        Ok(Some(match self.forwards {
            true => Derivative::new().pushforward(move |tangents| {
                Ok(vec![tangents[0].as_ref().map(&rule).transpose()?])
            }),
            false => Derivative::new().input(0, rule),
        }))
    }
}

#[test]
fn a_rule_for_one_direction_serves_both_to_any_order() -> Result<()> {
    for forwards in [false, true] {
        let cube = |x: &Tensor| op::apply(&Cube { forwards }, &[x])?.one();
        for outer in MODES {
            assert_eq!(values(&outer(&scalar(2.0), &cube)?), [12.0]);
            for inner in MODES {
                assert_eq!(values(&outer(&scalar(3.0), &|x| inner(x, &cube))?), [18.0]);
            }
        }
    }
    Ok(())
}

#[test]
fn recomputing_repeats_a_dropout_mask_and_moves_a_running_mean_once() -> Result<()> {
    let run = |recomputes: bool| {
        Generator::new(5).scope(|| {
            let net =
                nn::Sequential::new().then(nn::Linear::new(4, 4)?).then(nn::BatchNorm::new(4)?);
            let net = net.then(nn::Dropout(0.5)).then(nn::TransformerBlock::new(4, 2, 8)?);
            let x = random::normal([3, 4, 4], DType::F32)?;
            let twice = |net: &nn::Sequential| {
                let pass = |x: &Tensor| {
                    if recomputes { recompute(|| net.forward(x)) } else { net.forward(x) }
                };
                (pass(&pass(&x)?)? * &x)?.sum_all()
            };
            let all = (training(|| grad(&net, twice))?, net, random::uniform([], DType::F32)?);
            Result::<_>::Ok(Vec::from_iter(all.tensors()?.values().map(values)))
        })
    };
    assert!(run(true)? == run(false)?);
    Ok(())
}

/// Keeps the storage of every result of `sin`.
#[derive(Default)]
struct Sines(Mutex<Vec<Storage>>);

impl Context for Sines {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let outputs = call.proceed()?;
        if call.op().name() == "sin" {
            self.0.lock().unwrap().push(outputs[0].storage().clone());
        }
        Ok(outputs)
    }
}

#[test]
fn recomputing_keeps_no_activation_and_runs_under_the_original_contexts() -> Result<()> {
    for recomputes in [false, true] {
        let (sines, x) = (Arc::new(Sines::default()), scalar(0.0).to(&toy_backend::device())?);
        let body = |x: &Tensor| x.sin()?.square()? + x;
        let (_, pullback) = within(sines.clone(), || {
            vjp(&x, |x| if recomputes { recompute(|| body(x)) } else { body(x) })
        })?;
        assert_eq!(sines.0.lock().unwrap()[0].data_mut::<Vec<u8>>().is_some(), recomputes);
        assert_eq!(values(&pullback.apply(&x.full_like(1)?)?), [1.0]);
        assert_eq!(sines.0.lock().unwrap().len(), 1 + usize::from(recomputes));
    }
    Ok(())
}

#[test]
fn attention_never_holds_scores_for_all_pairs() -> Result<()> {
    /// The most elements of any result, among the parts of every op.
    #[derive(Default)]
    struct Largest(Mutex<usize>);

    impl Context for Largest {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            let outputs = call.recurse()?;
            let mut largest = self.0.lock().unwrap();
            *largest = outputs.iter().map(Tensor::len).fold(*largest, usize::max);
            Ok(outputs)
        }
    }

    let largest = |len: usize| {
        let largest = Arc::new(Largest::default());
        let loss = |x: &Tensor| ops::attention(x, x, x, None, &Attend::new().causal())?.sum_all();
        within(largest.clone(), || grad(&ones([len, 2]), loss)).map(|_| *largest.0.lock().unwrap())
    };
    assert_eq!(largest(2048)?, 4 * largest(512)?);
    Ok(())
}

#[test]
fn attentions_dropout_is_the_same_in_both_passes_and_differs_between_blocks() -> Result<()> {
    let (same, identity) = (ones([256, 1]), Tensor::eye(256, DType::F32)?);
    let attend =
        |value: &Tensor| ops::attention(&same, &same, value, None, &Attend::new().dropout(0.5));
    let (weights, pullback) = Generator::new(1).scope(|| vjp(&identity, attend))?;
    assert!(values(&pullback.apply(&identity)?) == values(&weights.transpose(0, 1)?));
    assert!(values(&weights.at(0, 0)?) != values(&weights.at(0, 128)?));
    assert_near(&weights.eq(0)?.cast(DType::F32)?.mean(..)?, &[0.5], 0.01);
    Ok(())
}
