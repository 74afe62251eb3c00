//! Has NVIDIA's own cuDNN plan our graphs. Given a description of a GPU, it chooses engines and
//! compiles their kernels without one.
#![allow(unsafe_code)]
#![expect(clippy::disallowed_methods, reason = "the test makes its own files")]

use std::process::Command;

use overdub_core::op::{Attention, ConvPass, Epilogue};
use overdub_core::ops::{Attend, Conv};
use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::sample;

use super::backend::{Descriptors, Value};
use super::plan::{Plan, Target};
use super::{Graph, Policy};
use crate::bindings::call;
use crate::bindings::headers::downloaded;
use crate::discovery::{cudnn_in, nvrtc_in};
use crate::dnn::attention::{self, Heads};
use crate::dnn::descriptors::Api;
use crate::dnn::graph_convolution;

const CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR: i32 = 38;
const CUDNN_TYPE_CHAR: i32 = 24;
const CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION: i32 = 2702;
const CUDNN_ATTR_ENGINEHEUR_DEVICEPROP: i32 = 204;
const CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP: i32 = 407;

/// The driver's functions that cuDNN's compiling engines look for, apart from the [`LOADERS`].
const OTHER_FUNCTIONS: &str = "CtxGetCurrent CtxGetLimit CtxPopCurrent CtxPushCurrent DeviceGet \
    DeviceGetCount DriverGetVersion GetErrorName GetErrorString KernelGetAttribute \
    KernelSetAttribute LaunchCooperativeKernel LaunchKernel LaunchKernelEx LibraryLoadFromFile \
    LibraryUnload LinkAddData LinkComplete LinkCreate LinkDestroy ModuleUnload \
    OccupancyMaxPotentialClusterSize StreamGetCtx TensorMapEncodeIm2col TensorMapEncodeTiled";
/// Those that load a kernel. Each must write a handle that isn't null.
const LOADERS: &str =
    "KernelGetFunction LibraryGetKernel LibraryLoadData ModuleGetFunction ModuleLoadData";

/// Loads cuDNN and NVRTC, after a driver whose every function does nothing and succeeds.
fn cudnn() -> Result<Api> {
    let folder = tempfile::tempdir()?;
    let define = |names: &str, rest: &str| {
        String::from_iter(names.split_whitespace().map(|name| format!("int cu{name}{rest}\n")))
    };
    let source = define(LOADERS, "(void** handle) { *handle = handle; return 0; }")
        + &define(OTHER_FUNCTIONS, "(void) { return 0; }");
    std::fs::write(folder.path().join("driver.c"), source)?;
    let arguments = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.c", "-o", "driver.so"];
    assert!(Command::new("gcc").current_dir(&folder).args(arguments).status()?.success());
    // SAFETY: The library has no initialisers.
    let driver = unsafe { libloading::Library::new(folder.path().join("driver.so")) }.unwrap();
    Box::leak(Box::new((driver, nvrtc_in(&downloaded("cuda12/nvidia/cuda_nvrtc/lib"))?)));
    Ok(Box::leak(Box::new(cudnn_in(&downloaded("cudnn9-cuda12/nvidia/cudnn/lib"))?)))
}

/// Describes a GPU of generation 8.0 or 9.0, such as an A100 or an H100.
fn described(descriptors: &mut Descriptors, generation: u32) -> Result<Target> {
    let shared_bytes = if generation == 80 { 163 << 10 } else { 227 << 10 };
    let json = format!(
        r#"{{"deviceVer": {generation}0, "maxSharedMemoryPerBlockOptin": {shared_bytes},
        "deviceName": "GPU", "cudaDeviceId": 0, "pciDeviceId": 0, "driverVer": 12090, "isTccDriver": 0,
        "multiProcessorCount": 108, "smCountOrigin": 0, "warpSize": 32, "supportCoopLaunch": 1,
        "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
        "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32,
        "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
        "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0,
        "totalGlobalMem": 85899345920, "l2CacheSize": 41943040, "memoryBusWidth": 5120,
        "smClockRateKHz": 1410000, "memClockRateKHz": 1593000}}"#
    );
    let (api, gpu) = (descriptors.api, descriptors.blank(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)?);
    let (name, len) = (CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, json.len() as i64);
    let json = json + "\0";
    // SAFETY: The text has `len` characters, and then its terminator.
    unsafe {
        call!(
            api,
            cudnnBackendSetAttribute(gpu, name, CUDNN_TYPE_CHAR, len, json.as_ptr().cast())
        )?;
        call!(api, cudnnBackendFinalize(gpu))?;
    }
    Ok(Target {
        graph: None,
        heuristic: Some((CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, Value::Descriptor(gpu))),
        plan: (CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, Value::Descriptor(gpu)),
    })
}

/// Returns the graphs of both passes of an attention over views of one projection.
fn attention_graphs(options: Attend, key_heads: usize, dtype: DType) -> Result<[Graph; 2]> {
    let projection = sample(&[2, 256, 4 + 2 * key_heads, 64], dtype)?;
    let inputs = projection.transpose(1, 2)?.split(1, [4, key_heads, key_heads])?;
    let op = Attention::new(options, false, false);
    let problem = attention::Problem::new(&op, &Vec::from_iter(&inputs))?.unwrap();
    let output = Heads::of(&sample(inputs[0].shape(), dtype)?)?;
    // Inputs of one shape get gradients that are views of one tensor too.
    let layout = |x: &Tensor| {
        if key_heads == 4 { Heads::of(x) } else { Heads::of(&sample(x.shape(), dtype)?) }
    };
    let gradients = inputs.iter().map(layout).collect::<Result<Vec<_>>>()?;
    Ok([problem.forward(), problem.backward(&output, &output, &gradients)])
}

/// Returns the graph of one pass of a padded 3×3 convolution, from 16 channels to 24.
fn convolution_graph(pass: ConvPass, epilogue: Epilogue, dtype: DType) -> Result<Graph> {
    let (x, w, y): (&[usize], &[usize], &[usize]) =
        (&[2, 16, 6, 7], &[24, 16, 3, 3], &[2, 24, 6, 5]);
    let (mut shapes, result) = match pass {
        ConvPass::Forward => (vec![x, w], y),
        ConvPass::InputGrad => (vec![y, w], x),
        ConvPass::WeightGrad => (vec![x, y], w),
    };
    let [bias, residual] = epilogue.terms(&[(); 4]);
    shapes.extend(bias.map(|()| &y[1..2]).into_iter().chain(residual.map(|()| y)));
    let inputs =
        shapes.iter().map(|&shape| Tensor::ones(shape, dtype)).collect::<Result<Vec<_>>>()?;
    let options = Conv::new().padding([1, 0]);
    graph_convolution::graph((pass, &options), epilogue, &Vec::from_iter(&inputs), result)
}

#[test]
#[ignore = "needs gcc, and what tools/get-cuda downloads"]
fn cudnn_9_has_engines_for_our_graphs() -> Result<()> {
    let api = cudnn()?;
    let mut descriptors = Descriptors::new(api);
    let [ampere, hopper] = [described(&mut descriptors, 80)?, described(&mut descriptors, 90)?];
    let plan = |target, graph: Graph, policy| Plan::new(api, target, &graph, policy).map(drop);

    for (target, options, key_heads, dtype) in
        [(&ampere, Attend::new(), 2, DType::F16), (&hopper, Attend::new().causal(), 4, DType::BF16)]
    {
        for graph in attention_graphs(options, key_heads, dtype)? {
            plan(target, graph, attention::POLICY)?;
        }
    }

    let precompiled =
        Policy { may_compile: false, is_deterministic: true, workspace_limit: 1 << 30 };
    let whole = Epilogue::RELU.adding(true, true);
    for (target, dtype) in [(&ampere, DType::F16), (&hopper, DType::BF16), (&hopper, DType::F32)] {
        for epilogue in [Epilogue::BIAS, whole] {
            plan(target, convolution_graph(ConvPass::Forward, epilogue, dtype)?, precompiled)?;
        }
        for pass in [ConvPass::InputGrad, ConvPass::WeightGrad] {
            plan(target, convolution_graph(pass, Epilogue::NONE, dtype)?, precompiled)?;
        }
    }

    // A ReLU with no bias before it has no precompiled engine.
    let relu = || convolution_graph(ConvPass::Forward, Epilogue::RELU, DType::F16);
    let refusal = plan(&ampere, relu()?, precompiled).unwrap_err();
    assert_eq!(refusal.without_location().to_string(), "cuDNN has no engine for it");
    plan(&ampere, relu()?, Policy { may_compile: true, ..precompiled })
}
