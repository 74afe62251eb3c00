//! Counts, memory and traces.

use std::sync::Arc;

use overdub::backend::{Backend, Storage, Task};
use overdub::context::with_paths;
use overdub::contexts::profile::{By, Profile, Row};
use overdub::gpu::{Grid, Kernel, kernel, thread};
use overdub::vision::networks::ResNet;

use crate::*;

fn profiled<R>(body: impl FnOnce() -> Result<R>) -> Result<Arc<Profile>> {
    let profile = Arc::new(Profile::new());
    within(profile.clone(), body).map(|_| profile)
}

fn row(profile: &Profile, by: By, name: &str) -> Row {
    profile.table(by).rows.into_iter().find(|row| row.name == name).unwrap()
}

#[test]
fn resnet_18s_flops_match_a_count_by_hand() -> Result<()> {
    let (net, x) = (ResNet::resnet18(1000)?, normal(0, [1, 3, 224, 224]));
    let profile = profiled(|| with_paths(&net, || net.forward(&x)))?;
    let (stem, full) = (112 * 112 * 64 * 3 * 49, 56 * 56 * 64 * 64 * 9);
    // Each later stage has three full convolutions, one of half the inputs, and a 1×1 shortcut.
    let multiply_adds = stem + 4 * full + 3 * (3 * full + full / 2 + full / 18);
    assert_eq!(multiply_adds, 1_813_561_344);
    let conv = row(&profile, By::Op, "conv");
    assert_eq!((conv.calls, conv.flops), (20, 2 * multiply_adds));
    assert_eq!(row(&profile, By::Op, "affine").flops, 2 * 512 * 1000 + 1000);
    assert_eq!(row(&profile, By::Op, "max_pool").flops, 64 * 56 * 56 * 9);
    assert_eq!(row(&profile, By::Op, "add").flops, 2 * 64 * 56 * 56 * 15 / 8);
    let first = row(&profile, By::Layer, "conv1");
    assert_eq!(
        (first.flops, first.bytes),
        (2 * stem, 4 * (3 * 224 * 224 + 64 * 3 * 49 + 64 * 112 * 112))
    );
    let totals = [By::Op, By::Layer, By::Line]
        .map(|by| profile.table(by).rows.iter().map(|row| row.flops).sum::<u64>());
    assert!(totals == [totals[0]; 3] && profile.table(By::Op).total.uncounted == 0);
    Ok(())
}

#[test]
fn the_peak_counts_results_while_they_live_and_views_never() -> Result<()> {
    let x = normal(0, [1000]);
    let chain = profiled(|| (0..9).try_fold(x.clone(), |x, _| x.sin()?.reshape([10, 100])))?;
    let kept = profiled(|| (0..9).map(|_| x.sin()).collect::<Result<Vec<_>>>())?;
    assert_eq!(
        [&chain, &kept].map(|profile| profile.table(By::Op).total.peak_bytes),
        [8000, 36_000]
    );
    assert_eq!(row(&chain, By::Op, "reshape").bytes, 0);
    Ok(())
}

#[test]
fn an_integer_product_counts_as_the_float_one_does() -> Result<()> {
    let (layer, x) = (overdub::nn::Linear::new(16, 8)?, normal(0, [4, 16]));
    let calibration = overdub::quantize::Calibration::new(&layer)?;
    within(calibration.clone(), || layer.forward(&x))?;
    let small = calibration.quantize(&layer)?;
    let plan = overdub::compile(|x| small.forward(x)).plan(&x)?;
    let profile = profiled(|| plan.run(&x))?;
    assert_eq!(row(&profile, By::Op, "integer_matmul").flops, 2 * 4 * 16 * 8);
    Ok(())
}

#[test]
fn a_backward_op_has_its_forward_line_in_the_table_and_the_trace() -> Result<()> {
    let x = normal(0, [4, 4]);
    let (profile, line) = (profiled(|| grad(&x, |x| x.matmul(x)?.sum_all()))?, line!());
    assert_eq!(row(&profile, By::Line, &format!("{}:{line}", file!())).flops, 3 * 128 + 2 * 16);
    let trace: serde_json::Value = serde_json::from_str(&profile.chrome_trace()).unwrap();
    let products = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["name"] == "matmul" && event["ph"] == "X");
    assert_eq!(
        Vec::from_iter(products.map(|event| event["cat"].as_str().unwrap())),
        ["forward", "backward", "backward"]
    );
    let text = format!("{:.1}", profile.table(By::Op));
    assert!(
        text.lines().count() == 4 && text.contains(" more ") && text.starts_with("Op "),
        "{text}"
    );
    Ok(())
}

#[kernel]
fn twice(y: &mut Tensor, x: &Tensor) {
    y[thread()] = 2.0 * x[thread()];
}

#[test]
fn a_kernel_of_unknown_cost_is_marked_and_not_taken_for_free() -> Result<()> {
    let x = vector(&[1.0]);
    let table = profiled(|| Kernel::new(twice).launch(Grid::threads(1), &x, &x))?.table(By::Op);
    assert!(table.total.uncounted == 1 && table.to_string().contains(">0.0"));
    Ok(())
}

/// A device whose ops are done only when something is read.
#[derive(Default)]
struct Lazy(Arc<std::sync::Mutex<usize>>);

impl Backend for Lazy {
    fn name(&self) -> &str {
        "lazy"
    }

    fn upload(&self, device: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        Ok(Storage::new(device, dtype, bytes.len() / dtype.size(), ()))
    }

    fn download(&self, _: &Storage, _: std::ops::Range<usize>, bytes: &mut [u8]) -> Result<()> {
        *self.0.lock().unwrap() = 0;
        bytes.fill(0);
        Ok(())
    }

    fn run(&self, task: &mut Task<'_>) -> Result<Option<overdub::op::Outputs>> {
        *self.0.lock().unwrap() += 1;
        let x = task.inputs()[0];
        Ok(Some(Storage::new(x.device(), x.dtype(), x.len(), ()).into_tensor(x.shape())?.into()))
    }
}

#[test]
fn an_asynchronous_device_is_waited_for_within_each_op() -> Result<()> {
    let lazy = Lazy::default();
    let (waiting, x) = (lazy.0.clone(), vector(&[1.0]).to(&Device::new(lazy))?);
    let step = || x.exp().map(|_| *waiting.lock().unwrap());
    assert_eq!([step()?, step()?, within(Profile::new(), step)?], [1, 2, 0]);
    Ok(())
}
