//! The built-in fast paths, each with the trial that it must pass against the CPU.

use overdub_core::op::{Binary, ForEach, Fusion, Op, Summarize, Unary, apply};
use overdub_core::ops::Conv;
use overdub_core::{Adapt, DType, Device, Result, Tensor, ops, vjp};

use super::Job;
use crate::Target;
use crate::driver::Program;
use crate::runtime::expect_agreement;

/// A feature of the kernel language. Kernels do without it if it fails its trial.
pub(crate) struct Feature {
    pub(crate) name: &'static str,
    pub(crate) is_used_by: fn(&Program) -> bool,
    pub(crate) disable: fn(&mut Target),
    pub(crate) trial: fn(&Device) -> Result<()>,
}

pub(crate) const FEATURES: [Feature; 3] = [
    Feature {
        name: "vector loads and stores",
        is_used_by: Program::accesses_vectors,
        disable: |target| target.has_vector_access = false,
        trial: |device| {
            let inputs = [sample(&[32, 40], DType::F32)?, sample(&[32, 40], DType::BF16)?];
            agrees(device, &inputs, 0.0, |x| {
                Ok(vec![x[0].cast(DType::BF16)?, x[1].cast(DType::F32)?])
            })
        },
    },
    Feature {
        name: "shuffles within a subgroup",
        is_used_by: Program::shuffles,
        disable: |target| target.subgroup_size = 1,
        trial: |device| {
            agrees(device, &[sample(&[9, 100], DType::F32)?], 1e-5, |x| Ok(vec![x[0].sum(1)?]))
        },
    },
    Feature {
        name: "instructions that convert 16-bit floats",
        is_used_by: Program::converts_halves,
        disable: |target| target.has_half_conversions = false,
        trial: |device| {
            // These have ties, a subnormal and an overflow in `f16`, and a NaN.
            let values =
                [1.0 + 2f32.powi(-8), -1.0 - 3.0 * 2f32.powi(-11), 1e-6, 7e4, f32::NAN, 0.3];
            let x = Tensor::from_vec(values.repeat(200), [values.len() * 200])?;
            let there_and_back = |x: &Tensor, dtype| x.cast(dtype)?.cast(DType::F32);
            agrees(device, &[x], 0.0, |x| {
                Ok(vec![there_and_back(&x[0], DType::F16)?, there_and_back(&x[0], DType::BF16)?])
            })
        },
    },
];

/// Returns a tensor on the CPU for a trial. Its values are from -1 to 1, with no short period.
pub fn sample(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let len = shape.iter().product::<usize>();
    let values = (len..2 * len).map(|index| (index as f64).powi(2).sin() as f32);
    Tensor::from_vec(values.collect(), shape)?.cast(dtype)
}

/// Returns a [`sample`] of each of these shapes.
pub fn samples(shapes: &[&[usize]], dtype: DType) -> Result<Vec<Tensor>> {
    shapes.iter().map(|shape| sample(shape, dtype)).collect()
}

/// Checks that a function gives the same results on `device` as on the CPU, where `inputs` are.
pub(super) fn agrees(
    device: &Device,
    inputs: &[Tensor],
    tolerance: f64,
    function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<()> {
    expect_agreement(&function(&inputs.to_vec().to(device)?)?, &function(inputs)?, tolerance)
}

/// Returns a function's result, and the gradients at its inputs.
pub(super) fn with_gradients(
    inputs: &[Tensor],
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let (y, pullback) = vjp(&inputs.to_vec(), |inputs| function(inputs))?;
    let gradients = pullback.apply_once(&sample(y.shape(), y.dtype())?.to(y.device())?)?;
    Ok([vec![y], gradients].concat())
}

impl Job<'_> {
    /// Whether the path `name` may be used. Its trial runs `function` on `f32` samples of these shapes.
    fn trusts(
        self,
        name: &str,
        shapes: &[&[usize]],
        function: fn(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<bool> {
        self.launcher
            .trusts(name, &|| agrees(self.device(), &samples(shapes, DType::F32)?, 1e-4, function))
    }
}

fn applied(op: &dyn Op, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    Ok(apply(op, &Vec::from_iter(inputs))?.to_vec())
}

pub(super) fn trusts_fusion(job: Job<'_>) -> Result<bool> {
    job.trusts("fused element-wise ops", &[&[5, 7], &[7]], |x| {
        let steps = Fusion::new().then(&Binary::Mul, &[0, 1]).then(&Unary::Relu, &[2]);
        applied(&steps.returning(&[2, 3]), x)
    })
}

pub(super) fn trusts_rows(job: Job<'_>) -> Result<bool> {
    job.trusts("norms and softmax in registers", &[&[5, 75], &[75]], |x| {
        with_gradients(x, |x| ops::layer_norm(&x[0], &x[1], None, 1e-5))
    })
}

pub(super) fn trusts_depthwise(job: Job<'_>) -> Result<bool> {
    job.trusts("depthwise convolutions", &[&[2, 13, 11, 8], &[8, 1, 3, 3]], |x| {
        let options = Conv::new().stride([1, 2]).padding(1).groups(8);
        // The sample that is the output's gradient is then channels-last too, and is read as vectors.
        with_gradients(x, |x| {
            ops::conv(&x[0].permute([0, 3, 1, 2])?, &x[1], &options)?.permute([0, 2, 3, 1])
        })
    })
}

pub(super) fn trusts_tables(job: Job<'_>) -> Result<bool> {
    job.trusts("many tensors in one launch", &[&[3], &[5003], &[9, 7]], |x| {
        Ok([applied(&ForEach::new(&Unary::Neg, x.len()), x)?, applied(&Summarize::Sums, x)?]
            .concat())
    })
}
