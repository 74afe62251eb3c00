//! The ResNets against timm's.

use overdub_core::adapt::Role;
use overdub_core::{Adapt, Result};
use overdub_vision::networks::ResNet;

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
