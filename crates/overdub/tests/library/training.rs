//! Whole training loops.

use std::process::Command;

use overdub::checkpoint::{self, Run};
use overdub::data::Loader;
use overdub::nn;
use overdub::ops::{self, Conv, Pool};
use overdub::optim::{Adam, Average, MixedPrecision, Schedule, Sgd, rules};
use overdub::random::{self, Generator};

use crate::*;

type Job = Run<nn::Sequential, rules::Adam>;

/// A run, and data whose task is to tell which half of an image is brighter.
fn start(adam: Adam, device: &Device) -> Result<(Job, (Tensor, Tensor))> {
    let (net, images) = Generator::new(11).scope(|| {
        let net = nn::Sequential::new().then(nn::Conv2d::new(1, 8, 3, Conv::new().padding(1))?);
        let net = net.then(nn::BatchNorm::new(8)?.relu()).then(nn::MaxPool(Pool::new(2)));
        let net = net.then(nn::Flatten).then(nn::Dropout(0.1)).then(nn::Linear::new(32, 2)?);
        (net, random::normal([64, 1, 4, 4], DType::F32)?).to(device)
    })?;
    let labels = images.reshape([64, 2, 8])?.sum(2)?.argmax(1)?;
    Ok((Run::new(net, adam, 12), (images, labels)))
}

fn train(run: &mut Job, data: &(Tensor, Tensor), end: u64) -> Result<()> {
    for batch in Loader::new(data.clone(), 32)?.shuffle(13).batches(run.position..end) {
        let (x, labels) = batch?;
        let loss = |net: &nn::Sequential| ops::cross_entropy(&net.forward(&x)?, &labels);
        run.generator.scope(|| {
            training(|| match &mut run.precision {
                Some(mixed) => mixed.step(&mut run.optimizer, &mut run.model, loss).map(drop),
                None => {
                    let gradients = grad(&run.model, loss)?;
                    run.optimizer.step(&mut run.model, &gradients)
                }
            })
        })?;
        run.position += 1;
    }
    Ok(())
}

#[test]
fn a_network_learns_on_every_back_end_and_in_mixed_precision() -> Result<()> {
    for device in &devices() {
        for precision in [None, Some(MixedPrecision::new(DType::F16))] {
            let (mut run, data) = start(Adam::new(Schedule::one_cycle(0.05, 100)), device)?;
            run.precision = precision;
            train(&mut run, &data, 100)?;
            let hits =
                run.model.forward(&data.0)?.argmax(1)?.eq(&data.1)?.sum_all()?.item::<i64>()?;
            assert!(hits >= 62, "{hits} on {device}");
        }
    }
    Ok(())
}

#[test]
fn five_steps_and_five_more_in_a_new_process_give_the_bits_of_ten() -> Result<()> {
    const FILE: &str = "OVERDUB_TEST_RESUME_FROM";
    // The new process has the wrong schedule until it has read the file.
    let resumed = std::env::var_os(FILE);
    let schedule =
        if resumed.is_some() { 1.0.into() } else { Schedule::cosine(0.05, 0.0, 4).warmup(1) };
    let (mut run, data) =
        start(Adam::new(schedule).accumulate(2).average(Average::Uniform(0)), &Device::cpu())?;
    run.precision = Some(MixedPrecision::new(DType::F16));
    if let Some(file) = resumed {
        run.resume(&file)?;
        return train(&mut run, &data, 10).and_then(|()| run.save(file));
    }
    let folder = tempfile::tempdir()?;
    let [resumed, straight] = ["resumed", "straight"].map(|name| folder.path().join(name));
    train(&mut run, &data, 5).and_then(|()| run.save(&resumed))?;
    let mut this_test = Command::new(std::env::current_exe()?);
    assert!(
        this_test.arg("five_steps_and_five_more").env(FILE, &resumed).output()?.status.success()
    );
    train(&mut run, &data, 10).and_then(|()| run.save(&straight))?;
    assert!(std::fs::read(&resumed)? == std::fs::read(&straight)?);

    checkpoint::save(&straight, &checkpoint::load(&resumed, &run.model)?)?;
    assert!(run.resume(&straight).unwrap_err().to_string().contains("no run to resume"));
    Ok(())
}

#[test]
fn flushing_applies_the_mean_of_what_has_accumulated() -> Result<()> {
    let (mut weight, mut sgd) = (scalar(0.0), Sgd::new(1.0).accumulate(3));
    [1.0, 3.0].iter().try_for_each(|&gradient| sgd.step(&mut weight, &scalar(gradient)))?;
    assert_eq!(values(&weight), [0.0]);
    sgd.flush(&mut weight).and_then(|()| sgd.flush(&mut weight))?;
    assert_eq!(values(&weight), [-2.0]);
    Ok(())
}

#[test]
fn an_optimisers_state_follows_a_move_and_a_failed_step_changes_nothing() -> Result<()> {
    let (mut model, mut sgd) = ((scalar(0.0), scalar(0.0)), Sgd::new(1.0).momentum(0.5));
    let gradients = (scalar(1.0), scalar(1.0));
    sgd.step(&mut model, &gradients)?;
    assert!(sgd.step(&mut model, &(scalar(1.0), ones([2]))).is_err());
    let (mut model, gradients) = (model, gradients).to(&toy_backend::device())?;
    sgd.step(&mut model, &gradients)?;
    assert_eq!([&model.0, &model.1].map(values), [[-2.5]; 2]);
    assert!(
        Adam::new(1.0).restore(&sgd.state()?).is_err()
            && Sgd::new(1.0).restore(&sgd.state()?).is_err()
    );
    Ok(())
}
