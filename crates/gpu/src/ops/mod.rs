//! The ops' kernels, which every GPU shares. Nearly all are a `map`, a `fold` or a `contraction`.
//!
//! Their indices come from shapes that were validated, so they are checked only under
//! [`checked`](crate::checked). Element-wise ops and pooling keep their input's order in memory, and other
//! results are row-major.

mod contraction;
mod elementwise;
mod fold;
mod index;
mod map;
mod norms;
mod optim;
mod order;
mod pooling;
mod products;
mod random;
mod reduce;
mod stencil;
mod tiles;

pub(crate) use optim::{accepts_in_place, run_in_place};
pub(crate) use order::blank;
use overdub_core::backend::Task;
use overdub_core::op::*;
use overdub_core::{DType, Device, Result, Tensor};

use crate::language::trace::Request;
use crate::launch::Launch;
use crate::runtime::Launcher;
use crate::{Grid, Target, Value};

/// An op that is being run.
#[derive(Clone, Copy)]
struct Job<'a> {
    launcher: &'a dyn Launcher,
    name: &'static str,
    inputs: &'a [&'a Tensor],
    specs: &'a [Spec],
}

pub(crate) fn run(launcher: &dyn Launcher, task: &Task<'_>) -> Result<Option<Outputs>> {
    let (op, inputs, specs) = (task.op(), task.inputs(), task.specs());
    let job = |name| Job { launcher, name, inputs, specs };
    // Products and convolutions offer themselves to the driver, in `products`.
    let is_product = op.is::<MatMul>() || op.is::<Convolution>() || op.is::<Fused>();
    if !is_product && let Some((outputs, _)) = launcher.offer(op, inputs, specs)? {
        return Ok(Some(outputs));
    }
    if let Some(primitive) = op.primitive() {
        return Ok(match primitive {
            Primitive::Unary(_)
            | Primitive::Math(_)
            | Primitive::Binary(_)
            | Primitive::Compare(_)
            | Primitive::Select(_) => elementwise::single(op, job("operation"))?.outputs(),
            Primitive::Full(op) => elementwise::full(op, job("full"))?.outputs(),
            Primitive::Cast(op) => elementwise::cast(op, job("cast"))?.outputs(),
            Primitive::Contiguous(op) => elementwise::copy(op, job("copy"))?.outputs(),
            Primitive::MatMul(op) => products::matmul(op, job("matmul"))?.outputs(),
            Primitive::Reduce(op) => reduce::reduce(op, job("reduce"))?.outputs(),
            Primitive::Locate(op) => reduce::locate(op, job("locate"))?.outputs(),
            Primitive::Gather(op) => index::gather(op, job("gather"))?.outputs(),
            Primitive::Scatter(op) => index::scatter(op, job("scatter"))?.outputs(),
            Primitive::Uniform(op) => random::uniform(op, job("uniform"))?.outputs(),
        });
    }
    // Each row is a composite, its kernel's name, and a function that runs it or declines it.
    macro_rules! kernels {
        ($($op:ty as $name:literal => $kernel:path,)*) => {$(
            if let Some(op) = op.downcast_ref::<$op>() {
                return $kernel(op, job($name)).map(Ran::outputs);
            }
        )*};
    }
    kernels! {
        Chain as "chain" => elementwise::chain,
        AdamStep as "adam_step" => optim::adam,
        SgdStep as "sgd_step" => optim::sgd,
        RequireFinite as "require_finite" => optim::require_finite,
        Concat as "concat" => index::concat,
        ArgSort as "argsort" => index::argsort,
        Softmax as "softmax" => reduce::softmax,
        LogSumExp as "logsumexp" => reduce::log_sum_exp,
        Convolution as "conv" => products::convolution,
        Fused as "fused" => products::fused,
        Pooling as "pool" => pooling::forward,
        PoolingGrad as "pool_grad" => pooling::gradient,
        Normalize as "normalize" => norms::normalize,
        BatchNorm as "batch_norm" => norms::batch_norm,
        BatchNormGrad as "batch_norm_grad" => norms::batch_norm_grad,
        BatchMoments as "batch_moments" => norms::batch_moments,
        BatchNormParameterGrad as "batch_norm_parameter_grad" => norms::batch_norm_parameter_grad,
        BatchNormInputGrad as "batch_norm_input_grad" => norms::batch_norm_input_grad,
        LayerNorm as "layer_norm" => norms::layer_norm,
        LayerNormGrad as "layer_norm_grad" => norms::layer_norm_grad,
    }
    match op.downcast_ref::<Launch>() {
        Some(launch) => users(launch, job("copy")).map(Some),
        None => elementwise::single(op, job("operation")).map(Ran::outputs),
    }
}

/// Fills `y` with a function of each element of `x`.
pub(crate) fn fill(
    launcher: &dyn Launcher,
    y: &Tensor,
    x: &Tensor,
    function: impl Fn(Value) -> Value,
) -> Result<()> {
    let job = Job { launcher, name: "copy", inputs: &[x], specs: &[Spec::like(y)] };
    job.map_into([y], &[x], |values| [function(values[0])])
}

/// Converts whatever a kernel's function returns to the op's outputs, or to `None` if it declined.
trait Ran {
    fn outputs(self) -> Option<Outputs>;
}

impl Ran for Tensor {
    fn outputs(self) -> Option<Outputs> {
        Some(self.into())
    }
}

impl<const N: usize> Ran for [Tensor; N] {
    fn outputs(self) -> Option<Outputs> {
        Some(self.into())
    }
}

impl Ran for Outputs {
    fn outputs(self) -> Option<Outputs> {
        Some(self)
    }
}

impl<T: Ran> Ran for Option<T> {
    fn outputs(self) -> Option<Outputs> {
        self?.outputs()
    }
}

fn users(launch: &Launch, job: Job<'_>) -> Result<Outputs> {
    let (firsts, reads) = job.inputs.split_at(launch.outputs);
    let outputs = firsts.iter().map(|x| job.converted(x, x.dtype())).collect::<Result<Vec<_>>>()?;
    let (&Launch { name, grid, .. }, writes) = (launch, Vec::from_iter(&outputs));
    let request = Request { name, grid, writes: &writes, reads, is_checked: true };
    job.launcher.launch(request, &*launch.bound(&outputs, reads)?)?;
    Ok(outputs.into_iter().collect())
}

/// Returns the type in which sums of `dtype` are accumulated.
fn wide(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::I8 | DType::U8 | DType::Bool => DType::I32,
        other => other,
    }
}

impl Job<'_> {
    fn target(self) -> Target {
        self.launcher.target()
    }

    fn device(&self) -> &Device {
        self.specs[0].device()
    }

    /// Allocates an uninitialised row-major tensor.
    fn blank(self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.launcher.allocate(self.device(), dtype, shape.iter().product())?.into_tensor(shape)
    }

    /// Allocates one of the op's results, uninitialised.
    fn output(self, index: usize) -> Result<Tensor> {
        self.blank(self.specs[index].shape(), self.specs[index].dtype())
    }

    /// Whether one kernel can bind all the inputs and results, and the buffer for failed checks.
    fn fits(self) -> bool {
        let results = self
            .specs
            .iter()
            .map(|spec| spec.shape().iter().product::<usize>() * spec.dtype().size());
        let inputs = self.inputs.iter().map(|x| x.storage().len() * x.dtype().size());
        inputs.chain(results).map(|bytes| self.target().pieces(bytes)).sum::<usize>()
            < self.target().max_bindings
    }

    fn launch(
        self,
        grid: Grid,
        writes: &[&Tensor],
        reads: &[&Tensor],
        kernel: impl Fn(),
    ) -> Result<()> {
        self.launcher
            .launch(Request { name: self.name, grid, writes, reads, is_checked: false }, &kernel)
    }
}
