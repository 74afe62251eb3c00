//! Products and convolutions that a library runs together with their bias, residual and activation.

use overdub::gpu;
use overdub::op::{Epilogue, Fused, apply};
use overdub::ops::{self, Conv};
use overdub::prelude::*;

use super::machine::{Calls, Machine};
use super::{assert_agrees, assert_close, cuda, dropped, normal};

const PRODUCT: &str = "cublasLtMatmul ";
const GRAPH: &str = "cudnnBackendExecute convolution ";

type Function = fn(&[Tensor]) -> Result<Tensor>;

/// Runs a compiled function on the GPU, checks it against the CPU, and returns the calls of its run
/// on other values. The first run may hold trials, and the second must use its own buffers.
fn calls_of(inputs: &[Tensor], function: Function) -> Result<Calls> {
    let run = |inputs: Vec<Tensor>| {
        let compiled = overdub::compile(move |x: &Vec<Tensor>| function(x));
        let (expected, on_gpu) = (function(&inputs)?, inputs.to(&cuda())?);
        Calls::of(|| assert_close(&compiled.call(&on_gpu)?, &expected))
    };
    run(inputs.to_vec())?;
    run(inputs.iter().map(|x| -x).collect::<Result<_>>()?)
}

fn linear(x: &[Tensor]) -> Result<Tensor> {
    ops::linear(&x[0], &x[1], Some(&x[2]))
}

fn conv(x: &[Tensor]) -> Result<Tensor> {
    ops::conv_with_bias(&x[0], &x[1], Some(&x[2]), &Conv::new().padding(1))
}

fn matrices(dtype: DType) -> [Tensor; 4] {
    normal([&[9, 16], &[12, 16], &[12], &[9, 12]], dtype)
}

fn images(dtype: DType) -> [Tensor; 4] {
    normal([&[2, 3, 6, 7], &[4, 3, 3, 3], &[4], &[2, 4, 6, 7]], dtype)
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn cublaslt_applies_the_epilogues_that_it_has() {
    Machine::whole().run(|| {
        let cases: [(Function, &[&str]); 6] = [
            (linear, &["aligned bias"]),
            (|x| linear(x)?.relu(), &["aligned bias relu"]),
            (|x| (linear(x) + &x[3])?.gelu_tanh(), &["aligned bias residual gelu"]),
            (|x| ops::linear(&x[0], &x[1], None)?.relu(), &["aligned relu"]),
            (|x| ops::linear(&x[0], &x[1], None)? + &x[3], &["aligned residual"]),
            (|x| linear(x)?.gelu(), &[]),
        ];
        for (function, expected) in cases {
            let calls = calls_of(&matrices(DType::F32), function)?;
            assert_eq!(calls.details(PRODUCT), expected);
            assert_eq!(calls.count("gemm"), 1 - expected.len());
        }
        for (dtype, count) in [(DType::F16, 1), (DType::BF16, 1), (DType::F64, 0)] {
            assert_eq!(calls_of(&matrices(dtype), linear)?.count(PRODUCT), count);
        }
        let calls = gpu::tf32(|| calls_of(&matrices(DType::F32), linear))?;
        assert_eq!((calls.details(PRODUCT), dropped()), (vec!["aligned tf32 bias"], vec![]));
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn cublaslt_reads_views_at_any_offset() {
    Machine::whole().run(|| {
        let op = Fused::matmul(Epilogue::NONE.adding(true, true));
        // Each is `x`, `w`, the bias and the residual, as views of one matrix.
        let run = |all: &Tensor, [x, w, bias, residual]: [usize; 4], is_transposed: bool| {
            let view = |first: usize| all.slice(0, 0..8)?.slice(1, first..first + 8);
            let (bias, residual) = match is_transposed {
                true => (view(bias)?.at(1, 0)?, view(residual)?.transpose(0, 1)?),
                false => (view(bias)?.at(0, 0)?, view(residual)?),
            };
            apply(&op, &[&view(x)?, &view(w)?, &bias, &residual])?.one()
        };
        let [all] = normal([&[9, 16]], DType::F32);
        let on_gpu = all.to(&cuda())?;
        for (offsets, is_transposed, expected) in [
            ([0, 4, 8, 4], false, "aligned"),
            ([1, 4, 8, 4], false, "unaligned"),
            ([0, 2, 8, 4], false, "unaligned"),
            ([0, 4, 3, 4], false, "unaligned"),
            ([0, 4, 8, 5], false, "unaligned"),
            // The bias and the residual are copied, so their offsets no longer matter.
            ([0, 4, 3, 5], true, "aligned"),
        ] {
            assert_close(
                &run(&on_gpu, offsets, is_transposed)?,
                &run(&all, offsets, is_transposed)?,
            )?;
            let last = Calls::take().details(PRODUCT).last().map(ToString::to_string);
            assert_eq!(last, Some(format!("{expected} bias residual")));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn without_cublaslt_our_own_kernel_applies_the_epilogue() {
    let ten = Machine::driver(1002).nvrtc("a", 1002).cublas("a", 1002).set("GPUS", "70");
    for machine in [
        ten,
        Machine::without_cudnn().hiding("libcublasLt.", "cublasLtMatmul"),
        Machine::without_cudnn().set("FAILURES", "cublasLtMatmulAlgoGetHeuristic"),
    ] {
        machine.run(|| {
            let calls = calls_of(&matrices(DType::F32), |x| linear(x)?.relu())?;
            assert_eq!([calls.count(PRODUCT), calls.count("gemm")], [0, 1]);
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_relu_that_loses_a_nan_is_dropped_and_the_bias_is_kept() {
    Machine::without_cudnn().set("SLOPPY", "1").run(|| {
        assert_eq!(calls_of(&matrices(DType::F32), |x| linear(x)?.relu())?.count(PRODUCT), 0);
        assert_eq!(calls_of(&matrices(DType::F32), linear)?.count(PRODUCT), 1);
        let reason = "element 0 of result 0 was 0, and NaN on the plain path";
        assert_eq!(dropped(), [format!("cuBLASLt's products of f32 with a ReLU: {reason}")]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn cudnn_fuses_a_convolution_on_tensor_cores_if_it_need_not_compile() {
    Machine::whole().run(|| {
        let block: Function = |x| (conv(x) + &x[3])?.relu();
        let cases: [(Function, _, &[&str]); 5] = [
            (conv, DType::F16, &["racing and 1"]),
            (block, DType::BF16, &["racing and 3"]),
            (block, DType::F32, &[]),
            (|x| conv(x)?.silu(), DType::BF16, &[]),
            (|x| ops::conv(&x[0], &x[1], &Conv::new())?.relu(), DType::BF16, &[]),
        ];
        for (function, dtype, expected) in cases {
            let calls = calls_of(&images(dtype), function)?;
            assert_eq!(calls.details(GRAPH), expected);
            assert_eq!(calls.count("cudnnConvolutionForward"), 1 - expected.len());
        }
        let fused = |dtype| calls_of(&images(dtype), block);
        assert_eq!(gpu::tf32(|| fused(DType::F32))?.details(GRAPH), ["racing and 3"]);
        let limited = [
            gpu::deterministic(|| fused(DType::BF16))?,
            gpu::workspace_limit(0, || fused(DType::BF16))?,
        ];
        for calls in limited {
            assert_eq!((calls.details(GRAPH), calls.count("plan")), (vec!["precompiled and 3"], 0));
        }
        assert_eq!(dropped(), [""; 0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn the_jit_install_runs_every_pass_and_more_activations() {
    Machine::jit().run(|| {
        let cases: [(&[usize], &[usize], _); 3] = [
            (
                &[2, 6, 7, 8],
                &[4, 3, 3, 2],
                Conv::new().groups(2).stride([2, 1]).uneven_padding(1, 0),
            ),
            (&[2, 3, 11], &[4, 3, 3], Conv::new().dilation(2).padding(1)),
            (&[1, 2, 3, 4, 5], &[3, 2, 2, 3, 2], Conv::new()),
        ];
        for (x, w, options) in cases {
            let inputs = normal([x, w], DType::F16);
            assert_agrees(&cuda(), &inputs, |x| ops::conv(&x[0], &x[1], &options))?;
            // The forward pass runs with the gradients and alone, and the first shape has the trials.
            assert!([4, 7].contains(&Calls::take().count(GRAPH)));
        }
        let activations: [Function; 4] = [
            |x| conv(x)?.silu(),
            |x| conv(x)?.sigmoid(),
            |x| conv(x)?.gelu(),
            |x| conv(x)?.gelu_tanh(),
        ];
        for function in activations {
            assert_eq!(calls_of(&images(DType::F16), function)?.details(GRAPH), ["compiled and 2"]);
        }
        // Our own kernel applies an activation that cuDNN lacks.
        let calls = calls_of(&images(DType::F16), |x| conv(x)?.relu6())?;
        assert_eq!((calls.details(GRAPH), dropped()), (vec!["compiled and 0"], vec![]));
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn without_an_engine_a_convolution_is_run_apart_from_its_epilogue() {
    let eight = Machine::driver(1108).nvrtc("a", 1108).cublas("a", 1111).cudnn("a", 809, 11);
    for (machine, legacy_calls) in [
        (eight, 1),
        (Machine::whole().set("FAILURES", "plan"), 1),
        (Machine::jit().set("ENGINES", "none"), 0),
    ] {
        machine.run(|| {
            let calls = calls_of(&images(DType::F16), |x| conv(x)?.relu())?;
            assert_eq!(
                [calls.count(GRAPH), calls.count("cudnnConvolutionForward")],
                [0, legacy_calls]
            );
            Ok(())
        });
    }
}
