//! Finding libraries that fit, and going without those that don't.

use std::{env, fs};

use overdub::ErrorKind;
use overdub::ops::{self, Conv};
use overdub::prelude::*;

use super::machine::{Calls, Machine};
use super::{assert_agrees, cuda, downloaded, first_gpu, library, normal, try_in_child, with_real};

/// Of NVRTC, cuBLAS and cuDNN.
fn versions() -> Vec<String> {
    first_gpu()
        .libraries
        .into_iter()
        .skip(1)
        .map(|library| library.version.unwrap_or_default())
        .collect()
}

#[track_caller]
fn assert_has(text: Option<String>, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| text.as_ref().is_some_and(|text| text.contains(part))),
        "{text:?}"
    );
}

/// Checks that the CPU is the best device, and that asking for the GPU gives the same reason as the list.
#[track_caller]
fn assert_unusable(parts: &[&str]) -> Result<()> {
    let error = overdub::device("cuda:0").unwrap_err();
    assert_eq!((error.kind(), overdub::best_device()), (ErrorKind::Device, Device::cpu()));
    assert_has(Some(error.to_string()), parts);
    assert_has(first_gpu().reason, parts);
    Ok(())
}

/// Runs a small network, and tells whether cuBLAS's products and cuDNN's convolution took part.
fn libraries_at_work(dtype: DType) -> Result<[bool; 2]> {
    let inputs = normal([&[2, 3, 6, 6], &[4, 3, 3, 3], &[16, 5]], dtype);
    let network =
        |x: &[Tensor]| ops::conv(&x[0], &x[1], &Conv::new().stride(2))?.flatten(1)?.matmul(&x[2]);
    let calls = Calls::of(|| assert_agrees(&cuda(), &inputs, network))?;
    Ok(["gemm", "cudnnConvolutionForward"].map(|name| calls.count(name) > 0))
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn each_library_adds_its_part_and_what_is_missing_has_its_command() {
    Machine::driver(1204).run(|| {
        assert_unusable(&["no libnvrtc.so.* was found", "`pip install nvidia-cuda-nvrtc-cu12`"])
    });
    Machine::driver(1300).nvrtc("a", 1300).run(|| {
        assert_eq!(libraries_at_work(DType::F32)?, [false; 2]);
        assert_eq!(library("cuBLAS").install.unwrap(), "pip install \"nvidia-cublas==13.*\"");
        Ok(())
    });
    Machine::driver(1300).nvrtc("a", 1108).cublas("b", 1111).run(|| {
        assert_eq!(libraries_at_work(DType::F32)?, [true, false]);
        assert_eq!(library("cuDNN").install.unwrap(), "pip install nvidia-cudnn-cu11");
        Ok(())
    });
    Machine::whole().run(|| {
        let (info, cudnn) = (first_gpu(), library("cuDNN"));
        assert_eq!(
            info.description,
            "cuda:0 (Simulated 90, 4 GiB, driver 12.4, NVRTC 12.4, cuBLAS 12.4.1, cuDNN 9.29.2)"
        );
        assert!(
            info.libraries
                .iter()
                .all(|library| library.problem.is_none() && library.install.is_none())
        );
        assert!(cudnn.path.unwrap().ends_with("a/libcudnn.so.9"));
        assert_eq!(libraries_at_work(DType::F32)?, [true; 2]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_broken_driver_or_compiler_leaves_the_cpu() {
    Machine::whole()
        .set("GPUS", "")
        .run(|| assert_unusable(&["a/libcuda.so.1", "CUDA_ERROR_NO_DEVICE"]));
    Machine::driver(800).run(|| assert_unusable(&["it is for CUDA 8.0"]));
    Machine::whole()
        .hiding("libcuda.", "cuLaunchKernel")
        .run(|| assert_unusable(&["it lacks cuLaunchKernel"]));
    Machine::whole()
        .cutting_short("libcuda.so.1")
        .run(|| assert_unusable(&["libcuda.so.1 (the file is cut short)"]));
    Machine::whole()
        .hiding("libnvrtc.", "nvrtcGetPTX")
        .run(|| assert_unusable(&["it lacks nvrtcGetPTX"]));
    Machine::whole()
        .without("libnvrtc-builtins.so.12.4")
        .run(|| assert_unusable(&["it lacks libnvrtc-builtins.so.12.4"]));
    Machine::whole()
        .set("FAILURES", "nvrtcCompileProgram")
        .run(|| assert_unusable(&["NVRTC 12.4 could not compile"]));
    Machine::whole()
        .set("FAILURES", "cuLaunchKernel")
        .run(|| assert_unusable(&["CUDA_ERROR_ILLEGAL_ADDRESS"]));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_rejected_module_is_caught_by_the_probe_with_both_versions() {
    Machine::driver(1202).nvrtc("a", 1209).set("FAILURES", "cuModuleLoadData").run(|| {
        assert_unusable(&[
            "the driver, for CUDA 12.2, rejected a module from NVRTC 12.9",
            "CUDA_ERROR_INVALID_IMAGE",
        ])
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_broken_cublas_or_cudnn_is_left_out_with_the_reason() {
    let cases = [
        (
            Machine::whole().without("libcudnn_graph.so.9"),
            "cuDNN",
            "a/libcudnn.so.9 (it lacks libcudnn_graph.so.9)",
        ),
        (Machine::whole().without("libcudnn_cnn.so.9"), "cuDNN", "it lacks libcudnn_cnn.so.9"),
        (
            Machine::whole().cutting_short("libcudnn_ops.so.9"),
            "cuDNN",
            "libcudnn_ops.so.9: the file is cut short",
        ),
        (
            Machine::whole().without("libcudnn_ops.so.9").cudnn("b", 905, 13),
            "cuDNN",
            "its parts are of different versions",
        ),
        (
            Machine::whole().set("FAILURES", "cudnnCreate"),
            "cuDNN",
            "it doesn't work on this GPU: cudnnCreate gave",
        ),
        (Machine::whole().without("libcublasLt.so.12"), "cuBLAS", "it lacks libcublasLt.so.12"),
        (
            Machine::whole().set("FAILURES", "cublasCreate_v2 cudnnCreate"),
            "cuBLAS",
            "it doesn't work on this GPU",
        ),
    ];
    for (machine, name, cause) in cases {
        machine.run(|| {
            assert_has(library(name).problem, &[cause]);
            assert_eq!(libraries_at_work(DType::F32)?, [name != "cuBLAS", false]);
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_cudnn_that_lacks_one_symbol_is_used_for_the_rest() {
    Machine::whole().hiding("libcudnn.", "cudnnConvolutionBackwardData").run(|| {
        assert_has(
            library("cuDNN").problem,
            &["it lacks cudnnConvolutionBackwardData, and the rest is used"],
        );
        assert_eq!(libraries_at_work(DType::F32)?, [true; 2]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn the_jit_install_is_used_without_its_legacy_api() {
    Machine::jit().run(|| {
        assert_eq!(versions(), ["12.4", "12.4.1", "9.29.2"]);
        assert_has(library("cuDNN").problem, &["it is the JIT install"]);
        assert_eq!(libraries_at_work(DType::F32)?, [true, false]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_gpu_from_before_turing_is_given_a_cudnn_from_before_9_11() {
    const ADVICE: &str = "pip install \"nvidia-cudnn-cu12<9.11\"";
    let too_new = || Machine::without_cudnn().cudnn("a", 911, 12);
    for (machine, cause) in [
        (Machine::without_cudnn().set("GPUS", "70"), "no libcudnn.so.* was found"),
        (too_new().set("GPUS", "70"), "cuDNN 9.11.2 is too new for a GPU of generation 7.0"),
        (too_new().set("GPUS", "61 90"), "cuDNN 9.11.2 is too new for a GPU of generation 6.1"),
    ] {
        machine.run(|| {
            assert_has(library("cuDNN").problem, &[cause]);
            assert_eq!(library("cuDNN").install.as_deref(), Some(ADVICE));
            assert_eq!(libraries_at_work(DType::F32)?, [true, false]);
            Ok(())
        });
    }
    for (gpu, version) in [("70", "9.10.2"), ("75", "9.11.2")] {
        too_new().cudnn("b", 910, 12).set("GPUS", gpu).run(|| {
            assert_eq!((&*versions()[2], libraries_at_work(DType::F32)?), (version, [true; 2]));
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn of_mixed_versions_the_fullest_set_that_fits_is_taken() {
    let both = |driver| {
        Machine::driver(driver)
            .nvrtc("a", 1300)
            .cublas("a", 1300)
            .nvrtc("b", 1204)
            .cublas("b", 1204)
    };
    let cases = [
        (both(1300), ["13.0", "13.0.1", ""]),
        (both(1300).cudnn("b", 901, 12), ["12.4", "12.4.1", "9.1.2"]),
        (both(1208).cudnn("a", 905, 13).cudnn("b", 901, 12), ["12.4", "12.4.1", "9.1.2"]),
        (both(1300).cudnn("a", 905, 13).set("GPUS", "90 61"), ["12.4", "12.4.1", ""]),
    ];
    for (machine, expected) in cases {
        machine.run(|| {
            assert_eq!(versions(), expected);
            libraries_at_work(DType::F32).map(drop)
        });
    }
    Machine::driver(1204).nvrtc("a", 1204).cublas("a", 1111).cudnn("a", 809, 11).run(|| {
        assert_eq!(versions(), ["12.4", "", ""]);
        assert_has(library("cuBLAS").problem, &["a/libcublas.so.11 (it is for CUDA 11, not 12)"]);
        Ok(())
    });
    Machine::driver(1204)
        .nvrtc("a", 1300)
        .run(|| assert_unusable(&["it is for CUDA 13, but the driver runs only 12.4"]));
    Machine::driver(1300).nvrtc("a", 1300).set("GPUS", "61").run(|| {
        assert_unusable(&[
            "NVRTC 13.0 is too new for a GPU of generation 6.1",
            "nvidia-cuda-nvrtc-cu12",
        ])
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_cubin_is_preferred_and_ptx_is_never_newer_than_the_driver() {
    for (driver, nvrtc, gpu, expected) in [
        (1200, 1204, "89", "sm_89"),
        (1208, 1204, "120", "compute_90"),
        (1200, 1204, "87", "sm_86"),
    ] {
        Machine::driver(driver).nvrtc("a", nvrtc).set("GPUS", gpu).run(|| {
            let calls = Calls::of(|| overdub::device("cuda:0"))?;
            assert_eq!(
                calls.starting("cuModuleLoadData"),
                [format!("cuModuleLoadData {expected}")]
            );
            Ok(())
        });
    }
    Machine::driver(1200)
        .nvrtc("a", 1204)
        .set("GPUS", "120")
        .run(|| assert_unusable(&["NVRTC 12.4 is newer than the driver, which runs CUDA 12.0"]));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn old_versions_do_without_cubins_graphs_and_bf16() {
    let nine =
        Machine::driver(902).nvrtc("a", 902).cublas("a", 902).cudnn("a", 706, 9).set("GPUS", "70");
    let nine = nine
        .hiding("libcuda.", "cuGraph* cuStream*Capture*")
        .hiding("libnvrtc.", "*CUBIN* *SupportedArchs");
    nine.hiding("libcublas.", "cublasSetWorkspace_v2").run(|| {
        assert_eq!(
            Calls::of(|| overdub::device("cuda:0"))?.starting("cuModuleLoadData"),
            ["cuModuleLoadData compute_70"]
        );
        for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
            assert_eq!(libraries_at_work(dtype)?, [dtype != DType::BF16; 2]);
        }
        let (square, x) = (overdub::compile(|x: &Tensor| x * x), crate::vector([3f32], &cuda()));
        (0..3).try_for_each(|_| square.call(&x)?.item::<f32>().map(|y| assert_eq!(y, 9.0)))
    });
    Machine::driver(1108)
        .nvrtc("a", 1108)
        .cublas("a", 1111)
        .cudnn("a", 809, 11)
        .run(|| libraries_at_work(DType::BF16).map(|all| assert_eq!(all, [true; 2])));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn nvidias_cudnn_9_is_identified() {
    with_real(&["cuda12", "cudnn9-cuda12"], || {
        assert_eq!(versions(), ["12.9", "12.9.3", "9.29.0"]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn nvidias_cudnn_9_is_never_called_without_its_parts() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), downloaded("cudnn9-cuda12"));
    fs::copy(whole.join("nvidia/cudnn/lib/libcudnn.so.9"), folder.path().join("libcudnn.so.9"))
        .unwrap();
    let path = env::join_paths([folder.path(), &whole.join("nvidia/cublas/lib")]).unwrap();
    let outcome = try_in_child(
        |command| _ = command.env("OVERDUB_CUDA_PATH", path),
        || {
            assert_has(library("cuDNN").problem, &["libcudnn.so.9 (it lacks libcudnn_graph.so.9)"]);
            Ok(())
        },
    );
    assert_eq!(outcome, Ok(()));
}

#[test]
#[cfg(unix)]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn the_three_files_of_nvidias_jit_install_are_enough() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), downloaded("cudnn9-cuda12/nvidia"));
    for part in ["", "_graph", "_engines_runtime_compiled"] {
        let name = format!("libcudnn{part}.so.9");
        std::os::unix::fs::symlink(whole.join("cudnn/lib").join(&name), folder.path().join(name))
            .unwrap();
    }
    let path = env::join_paths([folder.path(), &whole.join("cublas/lib")]).unwrap();
    let outcome = try_in_child(
        |command| _ = command.env("OVERDUB_CUDA_PATH", path),
        || {
            assert_eq!(versions()[2], "9.29.0");
            assert_has(library("cuDNN").problem, &["it is the JIT install"]);
            Ok(())
        },
    );
    assert_eq!(outcome, Ok(()));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda --all downloads"]
fn slow_nvidias_other_versions_are_identified_even_among_each_other() {
    let cases: [(&[&str], _); 4] = [
        (&["cudnn7-cuda9"], ["9.2", "9.2.0", "7.6.5"]),
        (&["cuda11", "cudnn8-cuda11"], ["11.8", "11.11.3", "8.9.6"]),
        (&["cuda13", "cudnn9-cuda13"], ["13.5", "13.11.0", "9.29.0"]),
        (
            &["cudnn9-cuda13", "cudnn8-cuda11", "cuda12", "cudnn9-cuda12"],
            ["12.9", "12.9.3", "9.29.0"],
        ),
    ];
    for (folders, expected) in cases {
        with_real(folders, || {
            assert_eq!(versions(), expected, "{:?}", first_gpu());
            Ok(())
        });
    }
}
