//! Whole networks on a GPU.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use image::{Rgb, RgbImage};
use overdub::checkpoint::{self, Reader};
use overdub::gpu::Target;
use overdub::gpu::driver::{self, Driver, Program, Recorder, Replay};
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::vision::networks::{MobileNetV3, ResNet};
use overdub::vision::{Dataset, Event, Method, Trainer};
use overdub::{ErrorKind, hub};

use crate::gpu;
use crate::spy::Spy;

/// Forty photos to train on, each with a red or a blue square on a slope of colours.
fn squares(folder: &Path) -> Result<Dataset> {
    let mut table = "file,label,xmin,ymin,xmax,ymax\n".to_owned();
    for number in 0..44 {
        let (left, top, side) = (number * 7 % 30, number * 11 % 30, 14 + number % 17);
        let (name, colour) = [("red", [220, 20, 20]), ("blue", [20, 20, 220])][number as usize % 2];
        let pixel = |x: u32, y: u32| match (left..left + side).contains(&x)
            && (top..top + side).contains(&y)
        {
            true => Rgb(colour),
            false => Rgb([3 * x, 100 + x * y % 90, 3 * y].map(|value| value as u8)),
        };
        RgbImage::from_fn(64, 64, pixel).save(folder.join(format!("{number}.png"))).unwrap();
        table += &format!("{number}.png,{name},{left},{top},{},{}\n", left + side, top + side);
    }
    std::fs::write(folder.join("boxes.csv"), table)?;
    Dataset::open(folder)
}

fn detector() -> Trainer {
    Trainer::new().resolution(64).epochs(2)
}

fn small_detector() -> Trainer {
    detector().method(Method::FromScratch).backbone("mobilenetv3-small")
}

/// The mean loss of the epoch after each step. It stops after `most` of them, or on a
/// GPU a few steps later.
fn losses(trainer: Trainer, data: &Dataset, device: &Device, most: usize) -> Result<Vec<f64>> {
    let (mut losses, stop) = (Vec::new(), Arc::new(AtomicBool::new(false)));
    let outcome = trainer.device(device).stop_on(stop.clone()).train(data, |event| {
        if let Event::Step(progress) = event {
            losses.push(progress.loss);
            stop.store(losses.len() + 1 >= most, Ordering::Relaxed);
        }
    });
    match outcome {
        Err(error) if error.kind() != ErrorKind::Interrupted => Err(error),
        _ => Ok(losses),
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, and downloads ResNet-18 from huggingface.co"]
fn slow_a_detector_has_the_cpus_losses_and_resumes_on_either_device() -> Result<()> {
    let (photos, models) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (data, cpu) = (squares(photos.path())?, Device::cpu());
    let expected = losses(detector(), &data, &cpu, 99)?;
    let mut runs = vec![losses(detector(), &data, &gpu(), 99)?];
    let saved = detector().out(models.path().join("model")).resume(true);
    let parts = [(&cpu, 3), (&gpu(), 3), (&cpu, 99)]
        .map(|(device, most)| losses(saved.clone(), &data, device, most));
    runs.push(parts.into_iter().collect::<Result<Vec<_>>>()?.concat());
    for found in runs {
        let worst =
            found.iter().zip(&expected).map(|(a, b)| (a / b - 1.0).abs()).fold(0.0, f64::max);
        println!("the losses differ by up to {worst:.1e}");
        assert!(found.len() == 10 && worst < 0.01, "{found:?} aren't {expected:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, and downloads ResNet-18 from huggingface.co"]
fn pretrained_resnet_18_gives_the_cpus_logits() -> Result<()> {
    let weights = Reader::open(hub::file("timm/resnet18.a1_in1k", "model.safetensors")?)?;
    let net = weights.load(&ResNet::resnet18(1000)?)?;
    let images = Generator::new(0).scope(|| random::normal([1, 3, 224, 224], DType::F32))?;
    let (expected, (net, images)) = (net.forward(&images)?, (net, images).to(&gpu())?);
    for logits in [net.forward(&images)?, overdub::compile(|x| net.forward(x)).call(&images)?] {
        let worst = (logits.to(&Device::cpu()) - &expected)?.abs()?.max(..)?.item::<f32>()?;
        println!("the logits differ by up to {worst:.1e}");
        assert!(worst < 1e-3);
    }
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan or Metal driver"]
fn slow_a_detector_in_bf16_has_nearly_the_losses_of_f32() -> Result<()> {
    let photos = tempfile::tempdir()?;
    let (data, trainer) = (squares(photos.path())?, small_detector().epochs(1));
    let expected = losses(trainer.clone(), &data, &Device::cpu(), 99)?;
    for (precision, tolerance) in [(DType::F32, 0.01), (DType::BF16, 0.05)] {
        let found = losses(trainer.clone().precision(precision), &data, &gpu(), 99)?;
        let is_close = found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < tolerance);
        println!("{precision}: {found:?} beside {expected:?}");
        assert!(found.len() == 5 && is_close, "{found:?} aren't {expected:?}");
    }
    Ok(())
}

/// An idle [`Spy`] that has fast `bf16`, and counts how often its recordings are replayed.
#[derive(Clone)]
struct Card {
    spy: Spy,
    replays: Arc<AtomicUsize>,
}

type Buffer = <Spy as Driver>::Buffer;

impl Card {
    fn new() -> Self {
        Self { spy: Spy { is_idle: true, ..Spy::default() }, replays: Arc::default() }
    }
}

impl Driver for Card {
    type Buffer = Buffer;
    type Kernel = ();

    fn name(&self) -> &str {
        "card"
    }

    fn description(&self) -> String {
        self.name().into()
    }

    fn target(&self) -> Target {
        self.spy.target()
    }

    fn has_fast_bf16(&self) -> bool {
        true
    }

    fn needs_trials(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.spy.allocate(bytes)
    }

    fn write(&self, _: &Buffer, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, buffer: &Buffer, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.spy.read(buffer, start, bytes)
    }

    fn compile(&self, _: &Program) -> Result<()> {
        Ok(())
    }

    fn launch(&self, (): &(), _: &[(&Buffer, usize)], _: &[u32]) -> Result<()> {
        Ok(())
    }

    fn recorder(&self) -> Option<&dyn Recorder<Buffer>> {
        Some(self)
    }
}

impl Recorder<Buffer> for Card {
    fn record(&self, _: &dyn Fn() -> Result<()>) -> Result<Replay> {
        let replays = self.replays.clone();
        Ok(Box::new(move || {
            replays.fetch_add(1, Ordering::Relaxed);
            Ok(())
        }))
    }

    fn copy(&self, _: (&Buffer, usize), _: (&Buffer, usize), _: usize) -> Result<()> {
        Ok(())
    }
}

/// Trains for three epochs of at least ten steps, and checks how the last one used the device.
fn assert_replayed_eight_at_a_time(trainer: Trainer, data: &Dataset) -> Result<()> {
    let (card, mut replays, mut reads) = (Card::new(), Vec::new(), Vec::new());
    trainer.epochs(3).device(&driver::device(card.clone())).train(data, |event| {
        let Event::Step(progress) = event else { return };
        let new_replays = card.replays.swap(0, Ordering::Relaxed);
        let new_reads = std::mem::take(&mut card.spy.log().reads);
        // The last step of an epoch is followed by validation.
        if progress.epoch == 3 && progress.ended.is_none() {
            replays.push(new_replays);
            reads.extend(new_reads);
        }
    })?;
    // Eight steps are queued, each as one replay, before the first of them is reported.
    assert_eq!(replays[..8], [8, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(replays.iter().sum::<usize>(), replays.len() + 1, "{replays:?}");
    // These are the losses, the records of checks, and a number for each parameter.
    assert!(reads.iter().all(|&bytes| bytes < 10_000), "{reads:?}");
    Ok(())
}

#[test]
fn a_classifiers_steps_are_replayed_without_waiting_for_each_loss() -> Result<()> {
    assert_replayed_eight_at_a_time(Trainer::new().batch(500), &Dataset::fashion_mnist_sample()?)
}

/// Mosaics give each batch another number of boxes, and the batches have 2 or 3 photos.
#[test]
fn a_detectors_steps_are_replayed_whatever_the_number_of_boxes() -> Result<()> {
    let photos = tempfile::tempdir()?;
    assert_replayed_eight_at_a_time(small_detector().batch(3), &squares(photos.path())?)
}

#[test]
fn a_fine_tuned_detectors_frozen_stem_is_part_of_the_replay() -> Result<()> {
    let (photos, backbone) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let config = r#"{"architecture": "mobilenetv3_small_100"}"#;
    std::fs::write(backbone.path().join("config.json"), config)?;
    checkpoint::save(backbone.path().join("model.safetensors"), &MobileNetV3::small(10)?)?;
    let trainer = detector().backbone(backbone.path()).batch(3);
    assert_replayed_eight_at_a_time(trainer, &squares(photos.path())?)
}

#[test]
fn bf16_is_the_default_only_where_it_is_fast() -> Result<()> {
    let data = Dataset::fashion_mnist_sample()?;
    let (card, plain) = (driver::device(Card::new()), Card::new().spy.device());
    let trainer = Trainer::new().epochs(1).batch(2700);
    for (trainer, expected) in [
        (trainer.clone().device(&card), true),
        (trainer.clone().device(&card).precision(DType::F32), false),
        (trainer.device(&plain), false),
    ] {
        let mut is_mixed = false;
        trainer.train(&data, |event| {
            is_mixed |= matches!(event, Event::Note(line) if line.contains("products in bf16"));
        })?;
        assert_eq!(is_mixed, expected);
    }
    Ok(())
}
