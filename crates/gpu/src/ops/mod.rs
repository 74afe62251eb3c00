//! The ops' kernels, which every GPU shares. Nearly all are a map, a fold, a contraction or attention.
//!
//! Their indices come from shapes that were validated, so they are checked only under
//! [`checked`](crate::checked). Element-wise ops, norms, pooling, depthwise convolutions and attention
//! keep their input's order in memory. Most other results are row-major.

mod attention;
mod builder;
mod chunks;
mod circuit;
mod contraction;
mod cross_entropy;
mod depthwise;
mod elementwise;
pub(crate) mod features;
mod fold;
mod fold_kernel;
mod for_each;
mod index;
mod map;
mod norms;
mod optim;
mod order;
mod pooling;
mod products;
mod random;
mod reduce;
mod row_kernel;
mod stencil;
mod streams;
mod summarize;
mod tiles;
mod windows;

use for_each::Application;
pub(crate) use order::{blank, blank_gradients, is_dense};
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

pub(crate) fn run(
    launcher: &dyn Launcher,
    op: &dyn Op,
    inputs: &[&Tensor],
    specs: &[Spec],
) -> Result<Option<Outputs>> {
    let job = |name| Job { launcher, name, inputs, specs };
    // For these, cuDNN's default choices are several times slower than our own kernels.
    if let Some(y) = products::depthwise(op, job("depthwise_conv"))? {
        return Ok(y.outputs());
    }
    // Plain products and convolutions offer themselves to the driver, in `products`.
    let is_product = op.is::<MatMul>() || op.is::<Convolution>();
    if !is_product && let Some((outputs, _)) = launcher.offer(op, inputs, specs)? {
        return Ok(Some(outputs));
    }
    if let Some(primitive) = op.primitive() {
        return Ok(match primitive {
            Primitive::Unary(_)
            | Primitive::Math(_)
            | Primitive::Binary(_)
            | Primitive::Compare(_)
            | Primitive::Select(_)
            | Primitive::Cast(_)
            | Primitive::Reduce(_)
            | Primitive::Locate(_) => builder::run(op, job("operation"))?,
            Primitive::Full(_) => unreachable!("the runtime keeps constants"),
            Primitive::Contiguous(_) => {
                job("copy").converted(inputs[0], specs[0].dtype())?.outputs()
            }
            Primitive::MatMul(op) => products::matmul(op, job("matmul"))?.outputs(),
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
        ForEach as "for_each" => for_each::run,
        Summarize as "summarize" => summarize::run,
        RequireFinite as "require_finite" => optim::require_finite,
        Concat as "concat" => index::concat,
        ArgSort as "argsort" => index::argsort,
        Convolution as "conv" => products::convolution,
        Fused as "fused" => products::fused,
        Pooling as "pool" => pooling::forward,
        PoolingGrad as "pool_grad" => pooling::gradient,
        Attention as "attention" => attention::forward,
        AttentionGrad as "attention_grad" => attention::gradient,
        ClassLosses as "cross_entropy" => builder::run,
        ClassLossesGrad as "cross_entropy" => builder::run,
    }
    match op.downcast_ref::<Launch>() {
        Some(launch) => users(launch, job("copy")).map(Some),
        None => builder::run(op, job("operation")),
    }
}

/// Returns the op that is applied, and the inputs of each application. Only a [`ForEach`] has several.
fn applications<'a>(
    op: &'a dyn Op,
    inputs: &[&'a Tensor],
) -> Result<(&'a dyn Op, Vec<Vec<&'a Tensor>>)> {
    match op.downcast_ref::<ForEach>() {
        Some(each) => Ok((each.op(), each.members(inputs)?)),
        None => Ok((op, vec![inputs.to_vec()])),
    }
}

/// Whether an op can write its results over its first inputs, if nothing else holds those. It must
/// be element-wise, so that each thread reads its elements before it writes them.
pub(crate) fn accepts_in_place(
    launcher: &dyn Launcher,
    op: &dyn Op,
    inputs: &[&Tensor],
    specs: &[Spec],
) -> Result<bool> {
    let job = Job { launcher, name: "update", inputs, specs };
    let (op, members) = applications(op, inputs)?;
    let fits = |(x, spec): (&&Tensor, &Spec)| Spec::like(x) == *spec;
    for_each::jobs(job, &members).try_fold(inputs.iter().zip(specs).all(fits), |all, member| {
        Ok(all && builder::runs_as_one_map(op, member)?)
    })
}

pub(crate) fn run_in_place(
    launcher: &dyn Launcher,
    op: &dyn Op,
    inputs: &[&Tensor],
    specs: &[Spec],
) -> Result<()> {
    let (op, members) = applications(op, inputs)?;
    let application =
        |inputs: Vec<_>| Application { outputs: inputs[..op.donated()].to_vec(), inputs };
    Job { launcher, name: "update", inputs, specs }
        .apply_each(op, &Vec::from_iter(members.into_iter().map(application)))
}

/// Returns, for each donated input, the order in memory that it should change to, if any.
///
/// That is the order of the tensor that it is updated from. So the first step leaves a convolution's
/// weight channels-last like its gradient, and no later step rearranges either.
pub(crate) fn better_orders(op: &dyn Op, inputs: &[&Tensor]) -> Result<Vec<Option<Vec<usize>>>> {
    let ((op, members), mut orders) = (applications(op, inputs)?, Vec::new());
    for (donated, others) in members.iter().map(|member| member.split_at(op.donated())) {
        for x in donated {
            let source =
                order::leader(others, x.shape()).filter(|source| !order::are_alike(source, x));
            orders.push(source.map(order::of).filter(|order| *order != order::of(x)));
        }
    }
    Ok(orders)
}

/// Returns a dense copy of `x`, with this order in memory or else its own.
pub(crate) fn copy(
    launcher: &dyn Launcher,
    x: &Tensor,
    order: Option<Vec<usize>>,
) -> Result<Tensor> {
    let order = order.unwrap_or_else(|| order::of(x));
    let y = blank(launcher, x.device(), x.shape(), &order, x.dtype())?;
    fill(launcher, &y, x, |element| element).map(|()| y)
}

/// Fills `y` with a function of each element of `x`.
pub(crate) fn fill(
    launcher: &dyn Launcher,
    y: &Tensor,
    x: &Tensor,
    function: impl Fn(Value) -> Value,
) -> Result<()> {
    let job = Job { launcher, name: "copy", inputs: &[x], specs: &[Spec::like(y)] };
    job.map_into(y, &[x], move |values| function(values[0]))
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

    /// Returns the number of bindings that `x` takes.
    fn pieces(self, x: &Tensor) -> usize {
        self.target().pieces(x.storage().len() * x.dtype().size())
    }

    /// Whether one kernel can bind all the inputs and results, the buffer for failed checks, and
    /// `others` besides.
    fn fits(self, others: usize) -> bool {
        let bytes = |spec: &Spec| spec.shape().iter().product::<usize>() * spec.dtype().size();
        let results = self.specs.iter().map(|spec| self.target().pieces(bytes(spec)));
        self.inputs.iter().map(|x| self.pieces(x)).chain(results).sum::<usize>() + others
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
