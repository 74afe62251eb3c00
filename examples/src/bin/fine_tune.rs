//! Fine-tunes a pretrained ResNet-18 on a folder of photos by class, with a loop and a loss of its own.

use overdub::checkpoint::Reader;
use overdub::data::{DataSource, Loader};
use overdub::optim::{AdamW, Group, Schedule};
use overdub::prelude::*;
use overdub::vision::networks::{ResNet, standardize};
use overdub::vision::{Dataset, Split};
use overdub::{Error, ErrorKind, hub};

const SIDE: u32 = 160;
const EPOCHS: u64 = 4;

struct Photos(Split);

impl DataSource for Photos {
    type Item = (Tensor, Tensor);

    fn count(&self) -> Result<usize> {
        Ok(self.0.len())
    }

    fn get(&self, index: usize) -> Result<Self::Item> {
        let example = self.0.get(index)?;
        let class = example.class().ok_or_else(|| invalid("the photos have boxes, not classes"))?;
        let image = standardize(&example.picture()?.center_crop(SIDE)?.pixels()?)?;
        Ok((image, Tensor::full([], class as i64, DType::I64)?))
    }
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// Poly-1 (Leng and others, 2022): cross-entropy, plus the chance of a wrong class.
fn poly_loss(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let log_right = logits.log_softmax(1)?.gather(1, &labels.unsqueeze(1)?)?;
    (-log_right.expm1()? - &log_right)?.mean(..)
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).ok_or_else(|| invalid("give a folder of photos"))?;
    let photos = Dataset::open(folder)?;
    let (Some(train), Some(validation)) = (photos.train(), photos.validation()) else {
        return Err(invalid("the folder needs photos to train on, and to validate on"));
    };

    let weights = Reader::open(hub::file("timm/resnet18.a1_in1k", "model.safetensors")?)?;
    let net = weights.load_except(&ResNet::resnet18(train.classes().len())?, ["fc"])?;
    let mut net = Frozen::only(net, ["conv1", "bn1", "layer1", "layer2"])?;

    let loader = Loader::new(Photos(train.clone()), 16)?.shuffle(0).even();
    let schedule = Schedule::cosine(1e-3, 0.0, EPOCHS * loader.batches_per_epoch());
    // The head starts from nothing, so it has further to go.
    let mut optimizer = AdamW::new(schedule).group("fc", Group::new().rate_factor(10.0));
    for epoch in 0..EPOCHS {
        let mut total = 0.0;
        for batch in loader.epoch(epoch) {
            let (images, labels) = batch?;
            let (loss, gradients) = training(|| {
                value_and_grad(&net, |net| poly_loss(&net.forward(&images)?, &labels))
            })?;
            optimizer.step(&mut net, &gradients)?;
            total += loss.item::<f32>()?;
        }
        println!("Epoch {}: loss {:.3}", epoch + 1, total / loader.batches_per_epoch() as f32);
    }

    let mut right = 0;
    for batch in Loader::new(Photos(validation.clone()), 16)?.epoch(0) {
        let (images, labels) = batch?;
        right += net.forward(&images)?.argmax(1)?.eq(&labels)?.sum_all()?.item::<i64>()?;
    }
    println!("Validation accuracy: {:.1}%", 100.0 * right as f64 / validation.len() as f64);
    Ok(())
}
