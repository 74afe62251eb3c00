//! Matrix products, from `cublas_api.h`.

use std::ffi::{c_int, c_longlong, c_void};

use overdub_core::{Result, ensure};

use super::Handle;

interface! {
    status cublasStatus_t;
    types {
        cublasStatus_t = c_int;
        cublasOperation_t = c_int;
        cublasComputeType_t = c_int;
        cublasGemmAlgo_t = c_int;
        cublasMath_t = c_int;
        cudaDataType = c_int;
        libraryPropertyType = c_int;
        cublasHandle_t = Handle;
        cudaStream_t = Handle;
    }
    constants {
        CUBLAS_STATUS_SUCCESS: cublasStatus_t = 0;
        MAJOR_VERSION: libraryPropertyType = 0;
        MINOR_VERSION: libraryPropertyType = 1;
        PATCH_LEVEL: libraryPropertyType = 2;
        CUBLAS_OP_N: cublasOperation_t = 0;
        CUBLAS_OP_T: cublasOperation_t = 1;
        CUDA_R_32F: cudaDataType = 0;
        CUDA_R_64F: cudaDataType = 1;
        CUDA_R_16F: cudaDataType = 2;
        CUDA_R_16BF: cudaDataType = 14;
        CUBLAS_COMPUTE_32F: cublasComputeType_t = 68;
        CUBLAS_COMPUTE_64F: cublasComputeType_t = 70;
        CUBLAS_COMPUTE_32F_FAST_TF32: cublasComputeType_t = 77;
        CUBLAS_GEMM_DEFAULT: cublasGemmAlgo_t = -1;
        CUBLAS_GEMM_DEFAULT_TENSOR_OP: cublasGemmAlgo_t = 99;
        CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: cublasMath_t = 16;
    }
    functions {
        cublasGetProperty(property: libraryPropertyType, value: *mut c_int);
        cublasCreate_v2(handle: *mut cublasHandle_t);
        cublasSetStream_v2(handle: cublasHandle_t, stream: cudaStream_t);
        cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t);
        cublasGemmEx(
            handle: cublasHandle_t, op_a: cublasOperation_t, op_b: cublasOperation_t,
            m: c_int, n: c_int, k: c_int, alpha: *const c_void,
            a: *const c_void, a_type: cudaDataType, a_lead: c_int,
            b: *const c_void, b_type: cudaDataType, b_lead: c_int, beta: *const c_void,
            c: *mut c_void, c_type: cudaDataType, c_lead: c_int,
            compute: cublasComputeType_t, algorithm: cublasGemmAlgo_t
        );
    }
    newer {
        cublasGemmStridedBatchedEx(
            handle: cublasHandle_t, op_a: cublasOperation_t, op_b: cublasOperation_t,
            m: c_int, n: c_int, k: c_int, alpha: *const c_void,
            a: *const c_void, a_type: cudaDataType, a_lead: c_int, a_step: c_longlong,
            b: *const c_void, b_type: cudaDataType, b_lead: c_int, b_step: c_longlong, beta: *const c_void,
            c: *mut c_void, c_type: cudaDataType, c_lead: c_int, c_step: c_longlong,
            count: c_int, compute: cublasComputeType_t, algorithm: cublasGemmAlgo_t
        );
        cublasSetWorkspace_v2(handle: cublasHandle_t, workspace: *mut c_void, bytes: usize);
    }
}

impl Functions {
    pub(crate) fn check(&self, function: &str, status: cublasStatus_t) -> Result<()> {
        check(function, status)
    }
}

/// Turns any failure into an `Unsupported` error. Our own kernel then runs, and will report any real
/// problem with the device.
pub(super) fn check(function: &str, status: cublasStatus_t) -> Result<()> {
    ensure!(status == CUBLAS_STATUS_SUCCESS, Unsupported, "{function} gave status {status}");
    Ok(())
}
