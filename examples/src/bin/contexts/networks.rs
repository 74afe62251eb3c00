//! Looking inside a network that knows nothing of it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;

use overdub::contexts::hooks::Hooks;
use overdub::contexts::memoize::Memoize;
use overdub::contexts::profile::{By, Profile};
use overdub::prelude::*;
use overdub::vision::Picture;
use overdub::vision::networks::{ResNet, standardize};
use overdub::{checkpoint, hub, nn, ops, optim, random};

pub(crate) fn grad_cam(photo: &Path, out: &Path) -> Result<()> {
    let net = checkpoint::load(
        hub::file("timm/resnet18.a1_in1k", "model.safetensors")?,
        &ResNet::resnet18(1000)?,
    )?;
    let pixels =
        Picture::open(photo)?.center_crop(224)?.pixels()?.unsqueeze(0)?.cast(DType::F32)?;
    let x = standardize(&pixels)?;

    // The first run keeps the result of each op in the last stage.
    let (sender, results) = channel();
    let keep = Hooks::in_region("layer4").after(move |_, outputs| {
        _ = sender.send(outputs[0].clone());
        Ok(outputs)
    });
    let class = keep.run(|| net.forward(&x))?.argmax(1)?.item::<i64>()? as usize;
    let (last, features) = results.iter().enumerate().last().expect("the stage has ops");

    // The second puts the last of those in its place, to differentiate by it.
    let slopes = grad(&features, |features| {
        let (features, count) = (features.clone(), AtomicUsize::new(0));
        let swap = Hooks::in_region("layer4").after(move |_, outputs| {
            Ok(if count.fetch_add(1, Ordering::Relaxed) == last {
                features.clone().into()
            } else {
                outputs
            })
        });
        swap.run(|| net.forward(&x)?.at(1, class))
    })?;
    let map = (slopes.mean(Keep([2, 3])) * features)?.sum(Keep(1))?.relu()?;
    let map =
        ops::resize(&(&map / map.max(..)?.maximum(1e-30))?, [224, 224], ops::Resize::linear())?;
    Picture::from_pixels(&(pixels * ((map * 0.85)? + 0.15))?.at(0, 0)?.cast(DType::U8)?)?
        .save(out)?;
    println!("The bright part of {} made it class {class}", out.display());
    Ok(())
}

pub(crate) fn profile() -> Result<()> {
    let (net, x) = (ResNet::resnet18(1000)?, random::normal([4, 3, 224, 224], DType::F32)?);
    let step = || training(|| grad(&net, |net| net.forward(&x)?.square()?.mean(..)));
    let profile = Arc::new(Profile::new());
    step().and_then(|_| within(profile.clone(), step))?;
    println!("{:.5}\n\n{:.3}", profile.table(By::Op), profile.table(By::Layer));
    Ok(())
}

pub(crate) fn memoize() -> Result<()> {
    let (backbone, images) =
        (Frozen::new(ResNet::resnet18(64)?), random::normal([8, 3, 64, 64], DType::F32)?);
    let (labels, cache) = (Tensor::arange(8)?, Arc::new(Memoize::new(1 << 30)));
    for rate in [0.001, 0.01, 0.1] {
        let (mut head, mut adam, mut loss) = (nn::Linear::new(64, 8)?, optim::Adam::new(rate), 0.0);
        for _ in 0..50 {
            let (value, gradients) = value_and_grad(&head, |head| {
                within(cache.clone(), || {
                    ops::cross_entropy(&head.forward(&backbone.forward(&images)?)?, &labels)
                })
            })?;
            adam.step(&mut head, &gradients)?;
            loss = value.item::<f32>()?;
        }
        println!("At a rate of {rate}, the loss is {loss:.3}");
    }
    println!("{} of the backbone's ops ran, and {} were reused", cache.misses(), cache.hits());
    Ok(())
}
