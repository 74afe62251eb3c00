//! The workloads do the work that they are named for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use overdub_core::context::{Call, Context, Outputs, within};
use overdub_core::op::{MatMul, Precision};
use overdub_core::{DType, Device, Result};
use overdub_workloads::Workload;

fn sized(name: &str, sizes: &[(&str, usize)]) -> Result<Workload> {
    let mut workload = Workload::new(name)?;
    for &(name, size) in sizes {
        workload = workload.size(name, size)?;
    }
    Ok(workload)
}

fn losses(workload: Workload) -> Result<Vec<f32>> {
    let mut step = workload.training(true).on(&Device::cpu())?;
    (0..4).map(|_| step()?.item()).collect()
}

#[test]
fn a_training_step_starts_at_chance_and_learns_its_batch_in_each_precision() -> Result<()> {
    let gpt2 = sized("gpt2", &[("batch", 2), ("tokens", 16), ("layers", 1), ("vocabulary", 100)])?;
    for (workload, classes) in [(gpt2, 100f32), (sized("small-cnn", &[("batch", 8)])?, 10.0)] {
        let exact = losses(workload.clone())?;
        assert!((exact[0] - classes.ln()).abs() < 0.5, "{workload}: {exact:?}");
        assert!(exact.is_sorted_by(|earlier, later| earlier > later), "{workload}: {exact:?}");
        for dtype in [DType::BF16, DType::F16] {
            let mixed = losses(workload.clone().dtype(dtype))?;
            let is_close = mixed.iter().zip(&exact).all(|(a, b)| (a - b).abs() < 0.05);
            assert!(is_close, "{workload}: {mixed:?} beside {exact:?}");
            // A CPU rounds to `bf16` only where that is faster, so the next test looks at the ops.
            assert!(dtype == DType::BF16 || mixed != exact, "{workload} was not rounded");
        }
    }
    Ok(())
}

/// Counts the matrix products that may round their factors to `bf16`.
#[derive(Clone, Default)]
struct CountRounded(Arc<AtomicUsize>);

impl Context for CountRounded {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        if call.op().downcast_ref::<MatMul>().is_some_and(|op| op.precision == Precision::Bf16) {
            self.0.fetch_add(1, Relaxed);
        }
        call.proceed()
    }
}

#[test]
fn only_a_step_in_bf16_lets_its_products_round() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let (workload, count) = (sized("small-cnn", &[("batch", 2)])?, CountRounded::default());
        within(count.clone(), || losses(workload.dtype(dtype)))?;
        assert_eq!(count.0.load(Relaxed) > 0, dtype == DType::BF16, "{dtype}");
    }
    Ok(())
}

#[test]
fn each_op_and_its_gradient_have_the_sizes_and_the_type_that_were_asked_for() -> Result<()> {
    let matrix = [("rows", 3), ("columns", 5)];
    let heads = [("batch", 2), ("heads", 3), ("tokens", 5), ("features", 4)];
    let cases: [(Workload, &[usize]); 8] = [
        (sized("add", &matrix)?, &[3, 5]),
        (sized("gelu", &matrix)?, &[3, 5]),
        (sized("layer-norm", &matrix)?, &[3, 5]),
        (sized("rms-norm", &matrix)?, &[3, 5]),
        (sized("softmax", &matrix)?, &[3, 5]),
        (sized("batch-norm", &[("batch", 2), ("channels", 3), ("side", 4)])?, &[2, 3, 4, 4]),
        (sized("matmul", &[("side", 3)])?, &[3, 3]),
        (sized("attention", &heads)?, &[2, 3, 5, 4]),
    ];
    for (workload, shape) in cases {
        for trains in [false, true] {
            let workload = workload.clone().dtype(DType::BF16).training(trains);
            let result = workload.on(&Device::cpu())?()?;
            assert_eq!((result.shape(), result.dtype()), (shape, DType::BF16), "{workload}");
        }
    }
    let loss = sized("cross-entropy", &matrix)?;
    assert_eq!(loss.on(&Device::cpu())?()?.rank(), 0);
    assert_eq!(loss.training(true).on(&Device::cpu())?()?.shape(), [3, 5]);
    Ok(())
}
