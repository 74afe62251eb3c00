//! The CPU back end. It lays tensors out as `overdub-kernels` wants them, and calls it.

mod append;
mod arrays;
mod attention;
mod elementwise;
mod fourier;
mod half;
pub(crate) mod host;
mod images;
mod in_place;
mod integer;
mod memory;
pub(crate) mod narrow;
mod optim;
mod packed;
mod products;
mod recurrent;
mod rows;
mod sparse;

use std::ops::Range;

use overdub_kernels::gemm::has_fast_bf16;
use overdub_kernels::{instruction_set, threads};

use crate::backend::{Backend, Form, Storage, Task};
use crate::op::*;
use crate::{DType, Device, Result};
pub(crate) use elementwise::is_free_of_nan;
pub(crate) use half::half_format;
pub(crate) use memory::{Owner, filled, foreign, may_change, read, read_bytes};

pub(crate) struct Cpu;

/// Evaluates `$body` with `$T` bound to the Rust type that kernels use for `$dtype`.
macro_rules! typed {
    (Number, $dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => typed!(@ $T = f32, $body),
            $crate::DType::F64 => typed!(@ $T = f64, $body),
            $crate::DType::I64 => typed!(@ $T = i64, $body),
            $crate::DType::I32 => typed!(@ $T = i32, $body),
            $crate::DType::I8 => typed!(@ $T = i8, $body),
            $crate::DType::U8 | $crate::DType::Bool => typed!(@ $T = u8, $body),
            other => unreachable!("{other} is widened or taken apart before any kernel sees it"),
        }
    };
    (Float, $dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => typed!(@ $T = f32, $body),
            $crate::DType::F64 => typed!(@ $T = f64, $body),
            other => unreachable!("validation lets no {other} through to a kernel for floats"),
        }
    };
    (@ $T:ident = $type:ty, $body:expr) => {{
        type $T = $type;
        $body
    }};
}
pub(crate) use typed;

/// Runs an op that has a narrow or a sparse input, or returns `None` if its usual kernel should.
fn run_unusual(task: &mut Task<'_>) -> Result<Option<Outputs>> {
    match task.inputs().iter().any(|x| x.storage().is_narrow()) {
        true => narrow::run(task),
        false => sparse::run(task),
    }
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn description(&self) -> String {
        let threads = threads::count();
        format!(
            "cpu ({}{}, {threads} thread{})",
            instruction_set(),
            if has_fast_bf16() { " with bf16" } else { "" },
            if threads == 1 { "" } else { "s" }
        )
    }

    fn upload(&self, _: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        memory::upload(dtype, bytes)
    }

    fn download(&self, storage: &Storage, elements: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let size = storage.dtype().size();
        if storage.is_narrow() {
            let part = storage.clone().into_view(&[elements.len()], &[1], elements.start)?;
            bytes.copy_from_slice(&memory::bytes_in_order(&part, &[0])?);
            return Ok(());
        }
        bytes.copy_from_slice(
            &memory::elements(storage)?[elements.start * size..elements.end * size],
        );
        Ok(())
    }

    fn accepts_in_place(&self, job: &InPlace<'_>) -> bool {
        in_place::kernel(job).is_some()
    }

    fn run_in_place(&self, job: &mut InPlace<'_>) -> Result<()> {
        in_place::kernel(job).expect("the job has just been accepted")(job)
    }

    fn run(&self, task: &mut Task<'_>) -> Result<Option<Outputs>> {
        if task.inputs().iter().any(|x| x.storage().form() != Form::Plain)
            && let Some(outputs) = run_unusual(task)?
        {
            return Ok(Some(outputs));
        }
        let result = task.specs()[0].dtype();
        let input = task.inputs().first().map_or(result, |input| input.dtype());
        // Calls a kernel, given its class of types (`Number` or `Float`), and whether the input or
        // the result decides the type.
        macro_rules! call {
            ($kind:ident $dtype:ident, $module:ident::$kernel:ident($op:ident)) => {
                match task.inputs().iter().any(|x| x.dtype().is_half()) || result.is_half() {
                    true => half::run_widened(task).map(Some),
                    false => typed!($kind, $dtype, T => $module::$kernel::<T>($op, task)).map(Some),
                }
            };
        }
        if let Some(primitive) = task.op().primitive() {
            return match primitive {
                Primitive::Binary(op) => call!(Number input, elementwise::binary(op)),
                Primitive::Full(op) => call!(Number result, elementwise::full(op)),
                Primitive::Unary(op) => call!(Number input, elementwise::unary(op)),
                Primitive::Math(op) => call!(Float input, elementwise::math(op)),
                Primitive::Compare(op) => call!(Number input, elementwise::compare(op)),
                Primitive::Select(op) => call!(Number result, elementwise::select(op)),
                Primitive::Cast(op) => call!(Number input, elementwise::cast(op)),
                Primitive::Contiguous(op) => call!(Number input, elementwise::contiguous(op)),
                Primitive::MatMul(op) => call!(Float input, products::matmul(op)),
                Primitive::Reduce(op) => call!(Number input, arrays::reduce(op)),
                Primitive::Locate(op) => call!(Number input, arrays::locate(op)),
                Primitive::Gather(op) => call!(Number input, arrays::gather(op)),
                Primitive::Scatter(op) => match sparse::scatter(op, task)? {
                    None => call!(Number input, arrays::scatter(op)),
                    outputs => Ok(outputs),
                },
                Primitive::Uniform(op) => call!(Float result, elementwise::uniform(op)),
            };
        }
        let op: &dyn std::any::Any = task.op();
        let id = op.type_id();
        // Each row is a composite, the type for its kernel, any condition, and the kernel.
        macro_rules! kernels {
            ($($op:ty: $kind:ident $dtype:ident $(if $accepts:path)? => $module:ident::$kernel:ident,)*) => {$(
                if id == std::any::TypeId::of::<$op>() && let Some(op) = op.downcast_ref::<$op>() $(&& $accepts(op))? {
                    return call!($kind $dtype, $module::$kernel(op));
                }
            )*};
        }
        kernels! {
            AdamStep: Float input => optim::adam,
            SgdStep: Float input => optim::sgd,
            Activation: Float input if Activation::has_kernel => elementwise::activation,
            ActivationGrad: Float input => elementwise::activation_grad,
            Chain: Float result => elementwise::chain,
            Fourier: Float input => fourier::whole,
            ShortTimeFourier: Float input => fourier::short_time,
            Concat: Number input => arrays::concat,
            Resample: Float input => arrays::resample,
            ArgSort: Number input => rows::argsort,
            TopK: Number input => rows::top_k,
            LayerNorm: Float input => rows::layer_norm,
            LayerNormGrad: Float input => rows::layer_norm_grad,
            RecurrentSteps: Float input => recurrent::forward,
            RecurrentStepsGrad: Float input => recurrent::gradient,
            ClassLosses: Float input => rows::class_losses,
            ClassLossesGrad: Float input => rows::class_losses_grad,
            Softmax: Float input => rows::softmax,
            SoftmaxGrad: Float input => rows::softmax_grad,
            Fused: Float input => products::fused,
            Attention: Float input if attention::has_forward_kernel => attention::forward,
            AttentionGrad: Float input if attention::has_gradient_kernel => attention::gradient,
            Convolution: Float input => images::convolution,
            Pooling: Float input => images::pooling,
            PoolingGrad: Float input => images::pooling_grad,
            Normalize: Float input => images::normalize,
            BatchNorm: Float input => images::batch_norm,
            BatchNormGrad: Float input => images::batch_norm_grad,
            BatchMoments: Float input => images::batch_moments,
            BatchNormParameterGrad: Float input => images::batch_norm_parameter_grad,
            BatchNormInputGrad: Float input => images::batch_norm_input_grad,
        }
        if let Some(op) = op.downcast_ref() {
            return images::separable(op, task);
        }
        if let Some(op) = op.downcast_ref() {
            return integer::product(op, task);
        }
        if op.is::<Quantize>() || op.is::<Dequantize>() {
            return integer::convert(task);
        }
        if op.is::<MaskNan>() {
            return Ok(elementwise::without_nan(task));
        }
        Ok(None)
    }
}
