//! The networks, against timm's.

use std::collections::BTreeMap;

use overdub_core::adapt::Role;
use overdub_core::{Adapt, Result, Tensor};
use overdub_networks::{MobileNetV3, ResNet};
use overdub_nn::Layer;

/// The fixtures list the tensors of `timm/resnet18.a1_in1k` and `timm/resnet50.a1_in1k`, from their
/// files' headers, without `num_batches_tracked`.
#[test]
fn tensors_have_timms_names_and_shapes() -> Result<()> {
    let cases = [
        (ResNet::resnet18(1000)?, include_str!("fixtures/resnet18.txt"), 11_689_512),
        (ResNet::resnet50(1000)?, include_str!("fixtures/resnet50.txt"), 25_557_032),
    ];
    for (net, listed, parameters) in cases {
        let ours: Vec<_> =
            net.tensors()?.iter().map(|(name, x)| format!("{name} {:?}", x.shape())).collect();
        assert_eq!(ours, listed.lines().collect::<Vec<_>>());
        let mut count = 0;
        net.adapt(|leaf| {
            count += if leaf.role() == Role::Parameter { leaf.tensor().len() } else { 0 };
            Ok(leaf.tensor().clone())
        })?;
        assert_eq!(count, parameters);
    }
    Ok(())
}

/// From -1 to 1, as `tools/mobilenet.py` makes it.
fn noise(shape: &[usize], seed: usize) -> Result<Tensor> {
    let value =
        |index: usize| (((index * index % 65521) * index % 65521) as f64 / 32760.0 - 1.0) as f32;
    Tensor::from_vec((1000 * seed..).take(shape.iter().product()).map(value).collect(), shape)
}

#[test]
fn mobilenets_compute_what_timms_do_with_seeded_weights() -> Result<()> {
    let fixture: serde_json::Value =
        serde_json::from_str(include_str!("fixtures/mobilenet.json")).unwrap();
    for (size, net) in [("small", MobileNetV3::small(8)?), ("large", MobileNetV3::large(8)?)] {
        let tensors = net.tensors()?;
        let shapes = BTreeMap::from_iter(tensors.iter().map(|(name, x)| (name, x.shape())));
        assert_eq!(serde_json::json!(shapes), fixture[size]["shapes"]);
        let net = net.adapt(|leaf| {
            let (name, x) = (leaf.path(), leaf.tensor());
            let noise = noise(x.shape(), tensors.keys().position(|key| key == name).unwrap())?;
            match x.rank() {
                1 => {
                    (noise * 0.2)?
                        + f64::from(name.ends_with("weight") || name.ends_with("running_var"))
                }
                _ => noise * (4.0 * x.shape()[0] as f64 / x.len() as f64).sqrt(),
            }
        })?;
        let images =
            (noise(&[2, 3, 96, 64], 0)? * Tensor::from_vec(vec![1f32, 9.0], [2, 1, 1, 1]))?;
        let expected = fixture[size]["logits"].as_array().unwrap();
        for (ours, theirs) in net.forward(&images)?.to_vec::<f32>()?.into_iter().zip(expected) {
            assert!(
                (f64::from(ours) - theirs.as_f64().unwrap()).abs() < 1e-5,
                "{size}: {ours} and {theirs}"
            );
        }
    }
    Ok(())
}
