//! What an optimiser does with gradients that are absent, tiny, huge or not finite.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use overdub::op::{Op, Outputs, SgdStep, Spec};
use overdub::optim::rules::Rule;
use overdub::optim::{Adam, AdamW, Average, Optimizer, Sgd};
use overdub::{Error, ErrorKind};

use crate::*;

type Heads = [Tensor; 2];

fn first_head(heads: &Heads) -> Result<Heads> {
    grad(heads, |heads| heads[0].sum_all())
}

#[test]
fn a_parameter_that_took_no_part_is_untouched() -> Result<()> {
    let compiled = overdub::compile(first_head);
    type Way<'a> = &'a dyn Fn(&Heads) -> Result<Heads>;
    let ways: [Way<'_>; 5] = [
        &first_head,
        &|heads| overdub::distributed::World::alone().sum(&first_head(heads)?),
        &|heads| compiled.call(heads),
        &|heads| first_head(heads)?.to(&Device::cpu())?.to(heads[0].device()),
        &|heads| {
            let other = first_head(heads)?.tensors()?;
            first_head(heads)?
                .adapt(|leaf| ((leaf.tensor() + &other[leaf.path()])? / 2)?.clamp(-1, 1))
        },
    ];
    for (device, gradient_of) in devices().iter().flat_map(|device| ways.map(|way| (device, way))) {
        let mut heads = [ones([2]), ones([2])].to(device)?;
        let mut adam = AdamW::new(0.01).weight_decay(0.0).clip_norm(10.0);
        let both = grad(&heads, |[a, b]| (a + b)?.sum_all())?;
        adam.step(&mut heads, &both)?;
        for _ in 0..5 {
            let gradients = gradient_of(&heads)?;
            assert_eq!(values(&gradients[1]), [0.0; 2]);
            adam.step(&mut heads, &gradients)?;
        }
        // While its gradient is constant, Adam moves a weight by the rate.
        assert_near(&heads[0], &[0.94; 2], 1e-5);
        assert_near(&heads[1], &[0.99; 2], 1e-6);
        assert_eq!(adam.state()?["steps/1"].item::<i64>()?, 1);
    }
    Ok(())
}

#[test]
fn a_gradient_that_came_out_as_zeros_still_decays_its_weights() -> Result<()> {
    let mut heads = [ones([1]), ones([1])];
    let gradients = grad(&heads, |heads| (&heads[0] * 0)?.sum_all())?;
    Sgd::new(0.5).weight_decay(0.5).step(&mut heads, &gradients)?;
    assert_eq!(heads.each_ref().map(values), [[0.75], [1.0]]);
    Ok(())
}

#[test]
fn small_updates_add_up_in_16_bit_weights_and_across_a_restart() -> Result<()> {
    for (device, dtype) in
        devices().iter().flat_map(|device| [(device, DType::BF16), (device, DType::F16)])
    {
        let mut weights = Tensor::ones([2], dtype)?.to(device)?;
        let (gradient, mut adam) = (weights.clone(), Adam::new(1e-3));
        for _ in 0..100 {
            let state = adam.state()?;
            adam = Adam::new(1e-3);
            adam.restore(&state)?;
            adam.step(&mut weights, &gradient)?;
        }
        assert_near(&weights.promoted()?, &[0.9; 2], 2e-3);

        // What the program sets is what the next step starts from.
        weights = weights.full_like(0)?;
        adam.step(&mut weights, &gradient)?;
        assert_near(&weights.promoted()?, &[-1e-3; 2], 1e-5);
    }
    Ok(())
}

fn numbers(tensors: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Vec<f64>>> {
    tensors.into_iter().map(|(name, x)| Ok((name, x.cast(DType::F64)?.to_vec()?))).collect()
}

#[test]
fn a_gradient_that_is_not_finite_is_an_error_and_changes_nothing() -> Result<()> {
    let cases = [(f32::NAN, 0, false), (f32::INFINITY, 2, false), (f32::NAN, 2, true)];
    for (device, (bad, steps_before, clips)) in
        devices().iter().flat_map(|device| cases.map(|case| (device, case)))
    {
        let mut heads = [ones([2]), ones([2])].to(device)?;
        let (good, bad) = (heads.clone(), [ones([2]), vector(&[1.0, bad])].to(device)?);
        let adam = Adam::new(0.01).average(Average::Exponential(0.5));
        let mut adam = if clips { adam.clip_value(5.0).clip_norm(5.0) } else { adam };
        for _ in 0..steps_before {
            adam.step(&mut heads, &good)?;
        }
        // Read on the host, since some devices lack `f64`.
        let snapshot = |heads: &Heads, adam: &Adam| {
            numbers((heads.clone(), adam.state()?).to(&Device::cpu())?.tensors()?)
        };
        let before = snapshot(&heads, &adam)?;

        let (stepped, read) = (adam.step(&mut heads, &bad), good[0].to_vec::<f32>());
        let is_queued = *device != Device::cpu() && device.name() != toy_backend::device().name();
        assert_eq!([stepped.is_ok(), read.is_err()], [is_queued; 2]);
        let message = stepped.err().or(read.err()).unwrap().to_string();
        assert!(message.contains("the gradient of `1` isn't finite"), "{message}");
        assert_eq!(snapshot(&heads, &adam)?, before);

        adam.step(&mut heads, &good)?;
        assert_near(&heads[1], &[0.99 - 0.01 * steps_before as f32; 2], 1e-5);
    }
    Ok(())
}

#[test]
fn a_norm_whose_square_overflows_is_still_clipped() -> Result<()> {
    for (device, scale) in
        devices().iter().flat_map(|device| [1.0, 1e19, 1e37].map(|scale| (device, scale)))
    {
        let mut weights = [vector(&[0.0]), vector(&[0.0])].to(device)?;
        let gradients = [vector(&[3.0 * scale]), vector(&[-4.0 * scale])].to(device)?;
        Sgd::new(1.0).clip_norm(1.0).step(&mut weights, &gradients)?;
        assert_near(&weights[0], &[-0.6], 1e-6);
        assert_near(&weights[1], &[0.8], 1e-6);
    }
    Ok(())
}

#[test]
fn a_step_writes_over_its_own_weights_and_moments_and_leaves_clones_alone() -> Result<()> {
    // The toy back end runs nothing in place.
    for device in devices().iter().filter(|device| device.name() != toy_backend::device().name()) {
        let (mut weights, gradient) = (vector(&[1.0, 2.0]), vector(&[1.0, -1.0])).to(device)?;
        let mut adam = AdamW::new(0.25).weight_decay(0.0);
        adam.step(&mut weights, &gradient)?;
        let mut earlier = (weights.clone(), adam.clone());
        adam.step(&mut weights, &gradient)?;

        let before = addresses(&(weights.clone(), adam.clone()), 2)?;
        adam.step(&mut weights, &gradient)?;
        assert_eq!(addresses(&(weights.clone(), adam.clone()), 2)?, before);
        // While its gradient is constant, Adam moves a weight by the rate.
        assert_near(&weights, &[0.25, 2.75], 1e-5);
        assert_near(&earlier.0, &[0.75, 2.25], 1e-5);
        earlier.1.step(&mut earlier.0, &gradient)?;
        assert_near(&earlier.0, &[0.5, 2.5], 1e-5);
    }
    Ok(())
}

/// Descent whose op can't be run for weights of a certain length, as if memory had run out.
#[derive(Clone, Debug)]
struct FailingAt(Arc<AtomicUsize>);

impl Op for FailingAt {
    fn name(&self) -> &str {
        "failing"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        SgdStep::new(0.5, false).infer(inputs)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        if inputs[0].len() == self.0.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::OutOfMemory, "there is no room"));
        }
        SgdStep::new(0.5, false).decompose(inputs)
    }
}

impl Rule for FailingAt {
    fn slots(&self) -> &[&str] {
        &["velocity"]
    }

    fn update(&self, _: &Tensor, _: &Tensor, _: &mut [Tensor], _: &[Tensor]) -> Result<Tensor> {
        unreachable!("it has an op")
    }

    fn fused(&self, _: f64) -> Result<Option<Box<dyn Op>>> {
        Ok(Some(Box::new(self.clone())))
    }
}

#[test]
fn an_update_that_fails_part_of_the_way_gives_back_what_was_donated() -> Result<()> {
    let (length, gradients) = (Arc::new(AtomicUsize::new(0)), [vector(&[1.0]), vector(&[1.0; 2])]);
    let mut descent = Optimizer::with_rule(FailingAt(Arc::clone(&length)), 1.0);
    let mut weights = [vector(&[0.0]), vector(&[0.0; 2])];
    descent.step(&mut weights, &gradients)?;
    length.store(2, Ordering::Relaxed);
    assert_eq!(descent.step(&mut weights, &gradients).unwrap_err().kind(), ErrorKind::OutOfMemory);
    length.store(0, Ordering::Relaxed);
    descent.step(&mut weights, &gradients)?;
    assert_eq!(weights.each_ref().map(values), [vec![-2.5], vec![-2.5; 2]]);
    Ok(())
}

/// Each step is taken by a new optimiser that has only the last one's state.
fn resumes<R: Rule + Clone>(blank: Optimizer<R>) -> Result<()> {
    let start = tensor(&[1.0, -2.0, 0.5, 3.0], [2, 1, 2]);
    let (mut whole, mut resumed) = ((start.clone(), blank.clone()), (start, blank.clone()));
    for _ in 0..4 {
        let state = std::mem::replace(&mut resumed.1, blank.clone()).state()?;
        resumed.1.restore(&state)?;
        for (weights, optimizer) in [&mut whole, &mut resumed] {
            let gradient = weights.sin()?;
            optimizer.step(weights, &gradient)?;
        }
    }
    assert_eq!(values(&resumed.0), values(&whole.0));
    Ok(())
}

#[test]
fn the_less_common_rules_resume_from_their_state() -> Result<()> {
    use overdub::optim::{AdaBelief, AdaMax, AmsGrad, Muon, OAdam, RmsProp, Rprop, SparseAdam};

    resumes(AmsGrad::new(0.5))?;
    resumes(AdaMax::new(0.5))?;
    resumes(AdaBelief::new(0.5))?;
    resumes(OAdam::new(0.5))?;
    resumes(SparseAdam::new(0.5))?;
    resumes(RmsProp::new(0.5).centered(true).momentum(0.5))?;
    resumes(Rprop::new(0.5))?;
    resumes(Muon::new(0.5))
}

#[test]
fn muon_refuses_a_vector_by_name() -> Result<()> {
    let mut layer = overdub::nn::Linear::new(2, 2)?;
    let (gradients, mut muon) = (layer.clone(), overdub::optim::Muon::new(0.1));
    let error = muon.step(&mut layer, &gradients).unwrap_err().to_string();
    assert!(error.contains("only updates matrices") && error.contains("in bias"), "{error}");
    Ok(())
}
