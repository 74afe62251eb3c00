//! Whole training loops.

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use overdub::checkpoint::{self, Reader};
use overdub::nn;
use overdub::ops::{self, Conv, Pool};
use overdub::optim::{Adam, OneCycle, Sgd};
use overdub::random::{self, Generator};

use crate::*;

const SEED: u64 = 11;

/// Everything that a run needs to go on. The task is to tell which half of an image is brighter.
struct Run {
    net: nn::Sequential,
    adam: Adam,
    generator: Generator,
    images: Tensor,
    labels: Tensor,
}

impl Run {
    fn new(device: &Device) -> Result<Self> {
        let generator = Generator::new(SEED);
        let (net, images) = generator.scope(|| {
            let net = nn::Sequential::new().then(nn::Conv2d::new(1, 8, 3, Conv::new().padding(1))?);
            let net = net.then(nn::BatchNorm::new(8)?.relu()).then(nn::MaxPool(Pool::new(2)));
            let net = net.then(nn::Flatten).then(nn::Dropout(0.1)).then(nn::Linear::new(32, 2)?);
            (net, random::normal([64, 1, 4, 4], DType::F32)?).to(device)
        })?;
        let labels = images.reshape([64, 2, 8])?.sum(2)?.argmax(1)?;
        Ok(Self { net, adam: Adam::new(0.0), generator, images, labels })
    }

    fn train(&mut self, steps: Range<u64>, of: u64) -> Result<()> {
        self.generator.scope(|| {
            for step in steps {
                let picked = random::permutation(64)?.slice(0, ..32)?.to(self.images.device())?;
                let (x, labels) =
                    (self.images.index_select(0, &picked)?, self.labels.index_select(0, &picked)?);
                let gradients = training(|| {
                    grad(&self.net, |net| ops::cross_entropy(&net.forward(&x)?, &labels))
                })?;
                self.adam.set_rate(OneCycle::new(0.05, of).rate(step));
                self.adam.step(&mut self.net, &gradients)?;
            }
            Ok(())
        })
    }

    fn save(&self, folder: &Path) -> Result<()> {
        let position = Tensor::from_vec(vec![self.generator.position() as i64], [])?;
        checkpoint::save(folder.join("model"), &(self.net.clone(), position))?;
        checkpoint::save(folder.join("adam"), &self.adam.state()?)
    }

    fn restore(&mut self, folder: &Path) -> Result<()> {
        let (net, position) = checkpoint::load(
            folder.join("model"),
            &(self.net.clone(), Tensor::zeros([], DType::I64)?),
        )?;
        (self.net, self.generator) = (net, Generator::resume(SEED, position.item::<i64>()? as u64));
        self.adam.restore(&Reader::open(folder.join("adam"))?.tensors()?)
    }
}

#[test]
fn a_network_learns_on_a_back_end_of_primitives_as_on_the_cpu() -> Result<()> {
    for device in &devices() {
        let mut run = Run::new(device)?;
        run.train(0..100, 100)?;
        let hits = run.net.forward(&run.images)?.argmax(1)?.eq(&run.labels)?.sum_all()?;
        assert!(hits.item::<i64>()? >= 62, "{:?} on {device}", hits.item::<i64>());
    }
    Ok(())
}

#[test]
fn five_steps_and_five_more_in_a_new_process_give_the_bits_of_ten() -> Result<()> {
    const FOLDER: &str = "OVERDUB_TEST_RESUME_FROM";
    let mut run = Run::new(&Device::cpu())?;
    if let Some(folder) = std::env::var_os(FOLDER) {
        run.restore(folder.as_ref())?;
        run.train(5..10, 10)?;
        return run.save(folder.as_ref());
    }
    let (resumed, straight) = (tempfile::tempdir()?, tempfile::tempdir()?);
    run.train(0..5, 10)?;
    run.save(resumed.path())?;
    let mut this_test = Command::new(std::env::current_exe()?);
    assert!(
        this_test
            .arg("five_steps_and_five_more")
            .env(FOLDER, resumed.path())
            .output()?
            .status
            .success()
    );
    run.train(5..10, 10)?;
    run.save(straight.path())?;
    for name in ["model", "adam"] {
        assert!(
            std::fs::read(resumed.path().join(name))? == std::fs::read(straight.path().join(name))?,
            "{name}"
        );
    }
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
