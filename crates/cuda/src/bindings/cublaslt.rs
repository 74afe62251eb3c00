//! Matrix products with an epilogue, from `cublasLt.h`.

use std::ffi::{c_int, c_void};

use overdub_core::Result;

use super::Handle;
use super::cublas::{self, cublasComputeType_t, cublasStatus_t, cudaDataType, cudaStream_t};

/// An algorithm with its configuration, which only cuBLASLt can read.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Algorithm {
    data: [u64; 8],
}

/// An algorithm that cuBLASLt's heuristic suggests.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Suggestion {
    pub(crate) algo: Algorithm,
    pub(crate) workspaceSize: usize,
    pub(crate) state: cublasStatus_t,
    pub(crate) wavesCount: f32,
    pub(crate) reserved: [c_int; 4],
}

interface! {
    status cublasStatus_t;
    types {
        cublasLtEpilogue_t = c_int;
        cublasLtReductionScheme_t = c_int;
        cublasLtMatmulDescAttributes_t = c_int;
        cublasLtMatmulPreferenceAttributes_t = c_int;
        cublasLtHandle_t = Handle;
        cublasLtMatmulDesc_t = Handle;
        cublasLtMatrixLayout_t = Handle;
        cublasLtMatmulPreference_t = Handle;
        cublasLtMatmulAlgo_t = Algorithm;
        cublasLtMatmulHeuristicResult_t = Suggestion;
    }
    constants {
        CUBLASLT_EPILOGUE_DEFAULT: cublasLtEpilogue_t = 1;
        CUBLASLT_EPILOGUE_RELU: cublasLtEpilogue_t = 2;
        CUBLASLT_EPILOGUE_BIAS: cublasLtEpilogue_t = 4;
        CUBLASLT_EPILOGUE_RELU_BIAS: cublasLtEpilogue_t = 6;
        CUBLASLT_EPILOGUE_GELU: cublasLtEpilogue_t = 32;
        CUBLASLT_EPILOGUE_GELU_BIAS: cublasLtEpilogue_t = 36;
        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE: cublasLtReductionScheme_t = 2;
        CUBLASLT_MATMUL_DESC_TRANSA: cublasLtMatmulDescAttributes_t = 3;
        CUBLASLT_MATMUL_DESC_TRANSB: cublasLtMatmulDescAttributes_t = 4;
        CUBLASLT_MATMUL_DESC_EPILOGUE: cublasLtMatmulDescAttributes_t = 7;
        CUBLASLT_MATMUL_DESC_BIAS_POINTER: cublasLtMatmulDescAttributes_t = 8;
        CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: cublasLtMatmulPreferenceAttributes_t = 1;
        CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: cublasLtMatmulPreferenceAttributes_t = 3;
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: cublasLtMatmulPreferenceAttributes_t = 5;
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: cublasLtMatmulPreferenceAttributes_t = 6;
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: cublasLtMatmulPreferenceAttributes_t = 7;
    }
    functions {
        cublasLtCreate(handle: *mut cublasLtHandle_t);
        cublasLtMatmulDescCreate(product: *mut cublasLtMatmulDesc_t, compute: cublasComputeType_t, scale: cudaDataType);
        cublasLtMatmulDescDestroy(product: cublasLtMatmulDesc_t);
        cublasLtMatmulDescSetAttribute(
            product: cublasLtMatmulDesc_t, name: cublasLtMatmulDescAttributes_t, value: *const c_void, bytes: usize
        );
        cublasLtMatrixLayoutCreate(
            layout: *mut cublasLtMatrixLayout_t, dtype: cudaDataType, rows: u64, columns: u64, lead: i64
        );
        cublasLtMatrixLayoutDestroy(layout: cublasLtMatrixLayout_t);
        cublasLtMatmulPreferenceCreate(preference: *mut cublasLtMatmulPreference_t);
        cublasLtMatmulPreferenceDestroy(preference: cublasLtMatmulPreference_t);
        cublasLtMatmulPreferenceSetAttribute(
            preference: cublasLtMatmulPreference_t, name: cublasLtMatmulPreferenceAttributes_t,
            value: *const c_void, bytes: usize
        );
        cublasLtMatmulAlgoGetHeuristic(
            handle: cublasLtHandle_t, product: cublasLtMatmulDesc_t,
            a: cublasLtMatrixLayout_t, b: cublasLtMatrixLayout_t, c: cublasLtMatrixLayout_t, d: cublasLtMatrixLayout_t,
            preference: cublasLtMatmulPreference_t,
            room: c_int, results: *mut cublasLtMatmulHeuristicResult_t, count: *mut c_int
        );
        cublasLtMatmul(
            handle: cublasLtHandle_t, product: cublasLtMatmulDesc_t, alpha: *const c_void,
            a_data: *const c_void, a: cublasLtMatrixLayout_t, b_data: *const c_void, b: cublasLtMatrixLayout_t,
            beta: *const c_void,
            c_data: *const c_void, c: cublasLtMatrixLayout_t, d_data: *mut c_void, d: cublasLtMatrixLayout_t,
            algorithm: *const cublasLtMatmulAlgo_t, workspace: *mut c_void, bytes: usize, stream: cudaStream_t
        );
    }
    newer {}
}

impl Functions {
    /// Turns any failure into an `Unsupported` error, as for the rest of cuBLAS.
    pub(crate) fn check(&self, function: &str, status: cublasStatus_t) -> Result<()> {
        cublas::check(function, status)
    }
}
