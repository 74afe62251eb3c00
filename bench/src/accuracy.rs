//! Scores a ResNet-18 in `f32`, in int8 and in `bf16`, on the test split of a folder of photos by class.
//!
//! `cargo run --release -p overdub-bench --bin accuracy -- DATA`
//!
//! The network has ImageNet's weights, and a last layer that is fitted to the training split.

use overdub::checkpoint::Reader;
use overdub::context::{Call, Context, Outputs};
use overdub::op::{Convolution, MatMul, Op};
use overdub::optim::AdamW;
use overdub::prelude::*;
use overdub::quantize::Calibration;
use overdub::vision::networks::{ResNet, standardize};
use overdub::vision::{Dataset, Split};
use overdub::{Error, ErrorKind, hub, nn, ops, random};

const BATCH: usize = 16;
const CALIBRATION_BATCHES: usize = 8;

/// Returns images and their labels. The photos are dealt out in turn, so each batch mixes the classes.
fn batches(split: &Split) -> Result<Vec<(Tensor, Tensor)>> {
    let count = split.len().div_ceil(BATCH);
    let batch = |first: usize| {
        let (mut images, mut labels) = (Vec::new(), Vec::new());
        for example in (first..split.len()).step_by(count).map(|index| split.get(index)) {
            let example = example?;
            images.push(standardize(&example.picture()?.center_crop(224)?.pixels()?)?);
            labels.push(example.class().ok_or_else(|| invalid("the photos need classes"))? as i64);
        }
        Ok((ops::stack(&images, 0)?, Tensor::from_vec(labels, [images.len()])?))
    };
    (0..count).map(batch).collect()
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// A backbone, and a linear layer on its features.
#[derive(Clone, Adapt)]
struct Classifier {
    backbone: ResNet,
    head: nn::Linear,
}

impl Classifier {
    fn fit(batches: &[(Tensor, Tensor)], classes: usize) -> Result<Self> {
        let weights = Reader::open(hub::file("timm/resnet18.a1_in1k", "model.safetensors")?)?;
        let backbone = weights.load(&ResNet::resnet18(1000)?)?;
        let (features, labels) = outputs(batches, |images| backbone.features(images))?;
        let mut head = random::Generator::new(0).scope(|| nn::Linear::new(512, classes))?;
        let mut optimizer = AdamW::new(1e-2);
        for _ in 0..300 {
            let loss = |head: &nn::Linear| ops::cross_entropy(&head.forward(&features)?, &labels);
            let gradients = grad(&head, loss)?;
            optimizer.step(&mut head, &gradients)?;
        }
        Ok(Self { backbone, head })
    }
}

impl Layer for Classifier {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.backbone.features(images)?)
    }
}

/// Rounds the factors of every product to `bf16`, which is the most that `Autocast` does on any CPU.
struct RoundFactors;

impl Context for RoundFactors {
    fn wants(&self, op: &dyn Op) -> bool {
        op.is::<Convolution>() || op.is::<MatMul>()
    }

    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let round = |index: usize| call.inputs()[index].cast(DType::BF16)?.cast(DType::F32);
        call.proceed_with(&[&round(0)?, &round(1)?])
    }
}

/// Returns the function's results for all the images, and their labels.
fn outputs(
    batches: &[(Tensor, Tensor)],
    function: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<(Tensor, Tensor)> {
    let results = batches.iter().map(|(images, _)| function(images)).collect::<Result<Vec<_>>>()?;
    let labels = Vec::from_iter(batches.iter().map(|(_, labels)| labels.clone()));
    Ok((ops::concat(&results, 0)?, ops::concat(&labels, 0)?))
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).ok_or_else(|| invalid("give a folder of photos"))?;
    let photos = Dataset::open(folder)?;
    let (Some(train), Some(test)) = (photos.train(), photos.test()) else {
        return Err(invalid("the folder needs a training split and a test split"));
    };
    let (classes, train, test) = (train.classes().len(), batches(train)?, batches(test)?);

    let net = Classifier::fit(&train, classes)?;
    let calibration = Calibration::new(&net)?;
    for (images, _) in train.iter().take(CALIBRATION_BATCHES) {
        within(calibration.clone(), || net.forward(images))?;
    }
    let (quantized, halved) = (calibration.quantize(&net)?, net.cast_floats(DType::BF16)?);
    let in_integers = overdub::compile(|images| quantized.forward(images));

    type Run<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let runs: [(&str, Run<'_>); _] = [
        ("`f32`", &|images| net.forward(images)),
        ("int8", &|images| in_integers.call(images)),
        ("`bf16` factors in every product", &|images| within(RoundFactors, || net.forward(images))),
        ("`bf16` in every op", &|images| halved.forward(&images.cast(DType::BF16)?)),
    ];
    println!("| ResNet-18 in | Accuracy | Same answer as in `f32` |\n|---|--:|--:|");
    let mut in_floats = None;
    for (name, run) in runs {
        let (answers, labels) = outputs(&test, |images| run(images)?.argmax(1))?;
        let percent = |others: &Tensor| -> Result<f32> {
            (answers.eq(others)?.cast(DType::F32)?.mean(..)? * 100)?.item()
        };
        let in_floats = in_floats.get_or_insert_with(|| answers.clone());
        println!("| {name} | {:.1}% | {:.1}% |", percent(&labels)?, percent(in_floats)?);
    }
    Ok(())
}
