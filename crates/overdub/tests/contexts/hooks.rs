//! Hooks on an unmodified ResNet.

use std::sync::{Arc, Mutex};

use overdub::context::{Call, Context, Outputs};
use overdub::contexts::hooks::Hooks;
use overdub::op::Unary;
use overdub::vision::networks::ResNet;

use crate::*;

/// Keeps the path of each ReLU, even one that is fused.
#[derive(Default)]
struct Relus(Mutex<Vec<String>>);

impl Context for Relus {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        if call.op().name() == "relu" || format!("{:?}", call.op()).contains("Some(Relu)") {
            self.0.lock().unwrap().push(call.path());
        }
        call.proceed()
    }
}

fn resnet() -> Result<(ResNet, Tensor)> {
    Ok((Generator::new(0).scope(|| ResNet::resnet18(5))?, normal(0, [1, 3, 64, 64])))
}

#[test]
fn the_relus_of_one_stage_are_swapped_even_where_they_are_fused() -> Result<()> {
    let ((net, x), seen, swaps) = (resnet()?, Arc::new(Relus::default()), Arc::new(Mutex::new(0)));
    let swapped = |slope: f64| {
        let swaps = swaps.clone();
        let leaky = move |x: &[&Tensor]| {
            *swaps.lock().unwrap() += 1;
            x[0].leaky_relu(slope)
        };
        Hooks::in_region("layer2").replace(Unary::Relu, leaky).run(|| net.forward(&x))
    };
    let leaky = within(seen.clone(), || swapped(0.5))?;
    let stages = Vec::from_iter(
        seen.0.lock().unwrap().iter().map(|path| path.get(..6).unwrap_or("stem").to_owned()),
    );
    assert_eq!((*swaps.lock().unwrap(), stages.len()), (4, 13));
    assert!(!stages.contains(&"layer2".into()));
    let plain = net.forward(&x)?;
    let off = |y: Tensor| ((y - &plain)?.norm(..)? / plain.norm(..))?.item::<f32>();
    let (same, other) = (off(swapped(0.0)?)?, off(leaky)?);
    assert!(same < 1e-5 && other > 1e-3, "{same} {other}");
    Ok(())
}

/// After a mean and a linear layer, Grad-CAM's weights are that layer's, over the number of pixels.
#[test]
fn grad_cam_of_the_last_stage_is_the_class_activation_map() -> Result<()> {
    let (net, x) = resnet()?;
    let (features, count) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(0)));
    let (kept, counted) = (features.clone(), count.clone());
    let keep = move |y: &[Tensor]| {
        kept.lock().unwrap().push(y[0].clone());
        Ok(())
    };
    let count_ops = move |_: Call<'_>| {
        *counted.lock().unwrap() += 1;
        Ok(())
    };
    Hooks::in_region("layer4").before(count_ops).after_region(keep).run(|| net.forward(&x))?;
    let [features] = &features.lock().unwrap()[..] else { panic!("the stage ran once") };
    let slopes = grad(features, |features| {
        let features = features.clone();
        let put_last = move |_: Call<'_>, outputs: Outputs| {
            *count.lock().unwrap() -= 1;
            Ok(if *count.lock().unwrap() == 0 { features.clone().into() } else { outputs })
        };
        Hooks::in_region("layer4").after(put_last).run(|| net.forward(&x)?.at(1, 3))
    })?;
    let map = (slopes.mean(Keep([2, 3])) * features)?.sum(1)?;
    let expected =
        ((net.tensors()?["fc.weight"].at(0, 3)?.reshape([512, 1, 1]) * features)?.sum(1)? / 4)?;
    assert_eq!(map.shape(), [1, 2, 2]);
    assert!(
        (map - &expected)?.abs()?.max(..)?.item::<f32>()?
            < 1e-4 * expected.abs()?.max(..)?.item::<f32>()?
    );
    Ok(())
}

#[test]
fn a_region_is_entered_once_for_each_run_and_one_that_is_never_met_is_an_error() -> Result<()> {
    let (x, names) = (vector(&[1.0]), Arc::new(Mutex::new(Vec::new())));
    let stage = |name: &str| overdub::context::region(name, || x.exp()?.sin());
    let seen = names.clone();
    let note = move |call: Call<'_>| {
        seen.lock().unwrap().push(call.op().name().to_owned());
        Ok(())
    };
    Hooks::in_region("a")
        .before_region(note)
        .run(|| stage("a").and(stage("ab")).and(stage("a.inner")))?;
    assert_eq!(*names.lock().unwrap(), ["exp", "exp"]);
    assert_refused(
        Hooks::in_region("b").run(|| stage("a")),
        ErrorKind::Invalid,
        &["no op was in the region `b`"],
    );
    Ok(())
}
