//! Whole networks on a GPU.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use image::{Rgb, RgbImage};
use overdub::checkpoint::Reader;
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::vision::networks::ResNet;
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

/// The mean loss of the epoch after each step. It stops after `most` of them.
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
fn a_step_reads_back_only_its_loss_and_the_records_of_its_checks() -> Result<()> {
    let photos = tempfile::tempdir()?;
    let scratch = detector().method(Method::FromScratch).backbone("mobilenetv3-small");
    for (trainer, data) in [
        (scratch, squares(photos.path())?),
        (Trainer::new().epochs(1), Dataset::fashion_mnist_sample()?),
    ] {
        let (spy, mut steps) = (Spy { is_idle: true, ..Spy::default() }, 0);
        trainer.device(&spy.device()).train(&data, |event| {
            let reads = std::mem::take(&mut spy.log().reads);
            if matches!(event, Event::Step(progress) if progress.ended.is_none()) {
                // The records, a number for each parameter, and the loss.
                assert!(matches!(reads[..], [..1000, ..1000, 4]), "{reads:?}");
                steps += 1;
            }
        })?;
        assert!(steps >= 8);
    }
    Ok(())
}
