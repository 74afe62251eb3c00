//! Cases that GPUs are known to get wrong. Each has a known result, so it needs no CPU reference.

use overdub_core::ops::{self, Conv};
use overdub_core::{Adapt, DType, Device, ErrorKind, Result, Tensor, ensure};
use overdub_graph::compile_mut;

use crate::compare::agree;
use crate::lacks;

type Trap = fn(&Device) -> Result<()>;

pub(crate) const ALL: &[(&str, Trap)] = &[
    ("full precision in a conv", precision),
    ("70,000 products at once", many_products),
    ("an add of 34 million", large_add),
    ("a sum of 20 million", large_sum),
    ("a mean far from zero", far_mean),
    ("a NaN of either sign", signed_nans),
    ("bad indices and divisors", faults),
    ("a step that is replayed", replayed_step),
];

fn exactly(found: Result<Tensor>, expected: Result<Tensor>) -> Result<()> {
    agree(&found?, &expected?, 0.0, true)
}

/// Checks that a convolution keeps full `f32` precision. Tensor cores would round the input to 1.
fn precision(device: &Device) -> Result<()> {
    let x = Tensor::full([1, 64, 8, 8], 1.0 + 2f64.powi(-12), DType::F32)?;
    let identity = Tensor::eye(64, DType::F32)?.reshape([64, 64, 1, 1])?;
    exactly(ops::conv(&x.to(device)?, &identity.to(device)?, &Conv::new()), Ok(x))
}

/// Checks a batch of 70,000 products, which is more than the workgroups along one axis of a grid.
fn many_products(device: &Device) -> Result<()> {
    let counting = |step: f32| {
        Tensor::from_vec((0..70_000).map(|i| i as f32 * step).collect(), [70_000, 1, 1])
    };
    let threes = Tensor::full([70_000, 1, 1], 3, DType::F32)?;
    exactly(counting(1.0)?.to(device)?.matmul(&threes.to(device)?), counting(3.0))
}

/// Checks an addition of 34 million elements, which is more than one buffer binding holds.
fn large_add(device: &Device) -> Result<()> {
    const LEN: usize = 34_000_000;
    let cycling =
        |step: f32| Tensor::from_vec((0..LEN).map(|i| (i % 9973) as f32 * step).collect(), [LEN]);
    exactly(cycling(1.0)?.to(device)? + cycling(2.0)?.to(device)?, cycling(3.0))
}

/// Checks long sums of ones. A running sum in `f32` stops growing at 2²⁴, and one in `f16` at
/// 2,048.
fn large_sum(device: &Device) -> Result<()> {
    exactly(
        Tensor::ones([20_000_000], DType::F32)?.to(device)?.sum_all(),
        Tensor::full([], 2e7, DType::F32),
    )?;
    exactly(Tensor::ones([70_000], DType::F16)?.to(device)?.mean(..), Tensor::ones([], DType::F16))
}

fn far_mean(device: &Device) -> Result<()> {
    let x = Tensor::from_vec(vec![40_000f32, 40_001.0, 40_002.0, 40_003.0], [4])?.to(device)?;
    let expected = Tensor::from_vec(vec![-1.3416f32, -0.4472, 0.4472, 1.3416], [4])?;
    agree(&ops::layer_norm(&x, &x.full_like(1)?, None, 1e-5)?, &expected, 1e-3, true)
}

/// Checks that a NaN whose sign bit is set counts as one. NVIDIA's GPUs make such NaNs in `f64`.
fn signed_nans(device: &Device) -> Result<()> {
    let values = Tensor::from_vec(vec![f64::NAN, -f64::NAN, f64::NEG_INFINITY], [3])?;
    [DType::F32, DType::F64].into_iter().filter(|&dtype| !lacks(device, dtype)).try_for_each(
        |dtype| {
            let found = values.cast(dtype)?.to(device)?.is_nan();
            exactly(found, Tensor::from_vec(vec![true, true, false], [3]))
        },
    )
}

/// Checks that bad indices and zero divisors are errors. The error may come from the op, or from
/// reading what was computed from its result.
fn faults(device: &Device) -> Result<()> {
    let x = Tensor::arange(3)?.to(device)?;
    let wrong = |index: i64| Tensor::from_vec(vec![0, index, 1], [3])?.to(device);
    for (result, kind, cause) in [
        (x.gather(0, &wrong(3)?), ErrorKind::Index, "index 3 "),
        (x.gather(0, &wrong(1 << 32)?), ErrorKind::Index, "index 4294967296 "),
        (x.scatter(0, &wrong(-1)?, 3), ErrorKind::Index, "index -1 "),
        (x.quotient(&x), ErrorKind::Invalid, "divided by zero"),
    ] {
        let outcome = result.and_then(|y| (y * 2)?.to_vec::<i64>());
        let is_refused = outcome
            .as_ref()
            .is_err_and(|error| error.kind() == kind && error.to_string().contains(cause));
        ensure!(is_refused, Invalid, "`{cause}` should be in an error, but there is {outcome:?}");
    }
    exactly(&x + 1, Tensor::from_vec(vec![1i64, 2, 3], [3]))
}

/// Checks a compiled step that is called often enough to be recorded and replayed. Each call must see
/// its own input, and leave the earlier results alone.
fn replayed_step(device: &Device) -> Result<()> {
    let pair =
        |first: u8, second: u8| Tensor::from_vec(vec![f32::from(first), f32::from(second)], [2]);
    let step = compile_mut(|totals: &mut Tensor, x: &Tensor| {
        *totals = (&*totals + x)?;
        totals.square()
    });
    let mut totals = pair(0, 0)?.to(device)?;
    let squares = (1..=6).map(|number| step.call(&mut totals, &pair(number, 1)?.to(device)?));
    let squares = squares.collect::<Result<Vec<_>>>()?;
    for (count, square) in (1..).zip(squares) {
        exactly(Ok(square), pair(count * (count + 1) / 2, count)?.square())?;
    }
    Ok(())
}
