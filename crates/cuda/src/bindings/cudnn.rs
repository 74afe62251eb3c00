//! Convolution and the graph API, from `cudnn.h`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null;

use overdub_core::{ErrorKind, Result};

use super::cublas::{cudaStream_t, libraryPropertyType};
use super::cudnn_graph::{
    cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, cudnnBackendDescriptor_t,
    cudnnBackendDescriptorType_t,
};
use super::{Handle, failure};

/// cuDNN's performance result for one algorithm. Each of the three passes has its own struct, with
/// this same layout.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Performance {
    pub(crate) algo: c_int,
    pub(crate) status: cudnnStatus_t,
    /// The time in milliseconds.
    pub(crate) time: f32,
    pub(crate) memory: usize,
    pub(crate) determinism: cudnnDeterminism_t,
    pub(crate) mathType: cudnnMathType_t,
    pub(crate) reserved: [c_int; 3],
}

interface! {
    status cudnnStatus_t;
    types {
        cudnnStatus_t = c_int;
        cudnnDataType_t = c_int;
        cudnnTensorFormat_t = c_int;
        cudnnMathType_t = c_int;
        cudnnDeterminism_t = c_int;
        cudnnConvolutionMode_t = c_int;
        cudnnConvolutionFwdAlgo_t = c_int;
        cudnnConvolutionBwdDataAlgo_t = c_int;
        cudnnConvolutionBwdFilterAlgo_t = c_int;
        cudnnNanPropagation_t = c_int;
        cudnnHandle_t = Handle;
        cudnnTensorDescriptor_t = Handle;
        cudnnFilterDescriptor_t = Handle;
        cudnnConvolutionDescriptor_t = Handle;
        cudnnConvolutionFwdAlgoPerf_t = Performance;
        cudnnConvolutionBwdDataAlgoPerf_t = Performance;
        cudnnConvolutionBwdFilterAlgoPerf_t = Performance;
    }
    constants {
        CUDNN_STATUS_SUCCESS: cudnnStatus_t = 0;
        CUDNN_DATA_FLOAT: cudnnDataType_t = 0;
        CUDNN_DATA_DOUBLE: cudnnDataType_t = 1;
        CUDNN_DATA_HALF: cudnnDataType_t = 2;
        CUDNN_DATA_BFLOAT16: cudnnDataType_t = 9;
        CUDNN_TENSOR_NCHW: cudnnTensorFormat_t = 0;
        CUDNN_TENSOR_NHWC: cudnnTensorFormat_t = 1;
        CUDNN_DEFAULT_MATH: cudnnMathType_t = 0;
        CUDNN_TENSOR_OP_MATH: cudnnMathType_t = 1;
        CUDNN_FMA_MATH: cudnnMathType_t = 3;
        CUDNN_PROPAGATE_NAN: cudnnNanPropagation_t = 1;
        CUDNN_DETERMINISTIC: cudnnDeterminism_t = 1;
        CUDNN_CROSS_CORRELATION: cudnnConvolutionMode_t = 1;
        CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM: c_int = 0;
        CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM: c_int = 1;
        CUDNN_CONVOLUTION_FWD_ALGO_GEMM: c_int = 2;
        CUDNN_CONVOLUTION_FWD_ALGO_DIRECT: c_int = 3;
        CUDNN_CONVOLUTION_FWD_ALGO_FFT: c_int = 4;
        CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING: c_int = 5;
        CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD: c_int = 6;
        CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED: c_int = 7;
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_0: c_int = 0;
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_1: c_int = 1;
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT: c_int = 2;
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING: c_int = 3;
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD: c_int = 4;
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED: c_int = 5;
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0: c_int = 0;
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1: c_int = 1;
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT: c_int = 2;
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3: c_int = 3;
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD: c_int = 4;
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED: c_int = 5;
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING: c_int = 6;
    }
    functions {
        cudnnGetProperty(property: libraryPropertyType, value: *mut c_int);
        cudnnGetCudartVersion() -> usize;
        cudnnGetErrorString(status: cudnnStatus_t) -> *const c_char;
        cudnnCreate(handle: *mut cudnnHandle_t);
        cudnnSetStream(handle: cudnnHandle_t, stream: cudaStream_t);

        cudnnCreateTensorDescriptor(tensor: *mut cudnnTensorDescriptor_t);
        cudnnDestroyTensorDescriptor(tensor: cudnnTensorDescriptor_t);
        cudnnSetTensorNdDescriptor(
            tensor: cudnnTensorDescriptor_t, dtype: cudnnDataType_t,
            rank: c_int, shape: *const c_int, strides: *const c_int
        );
        cudnnCreateFilterDescriptor(filter: *mut cudnnFilterDescriptor_t);
        cudnnDestroyFilterDescriptor(filter: cudnnFilterDescriptor_t);
        cudnnSetFilterNdDescriptor(
            filter: cudnnFilterDescriptor_t, dtype: cudnnDataType_t, format: cudnnTensorFormat_t,
            rank: c_int, shape: *const c_int
        );
        cudnnCreateConvolutionDescriptor(convolution: *mut cudnnConvolutionDescriptor_t);
        cudnnDestroyConvolutionDescriptor(convolution: cudnnConvolutionDescriptor_t);
        cudnnSetConvolutionNdDescriptor(
            convolution: cudnnConvolutionDescriptor_t, axes: c_int,
            padding: *const c_int, stride: *const c_int, dilation: *const c_int,
            mode: cudnnConvolutionMode_t, compute: cudnnDataType_t
        );
        cudnnSetConvolutionGroupCount(convolution: cudnnConvolutionDescriptor_t, groups: c_int);
        cudnnSetConvolutionMathType(convolution: cudnnConvolutionDescriptor_t, math: cudnnMathType_t);
        cudnnGetConvolutionNdForwardOutputDim(
            convolution: cudnnConvolutionDescriptor_t, x: cudnnTensorDescriptor_t, w: cudnnFilterDescriptor_t,
            rank: c_int, shape: *mut c_int
        );

        cudnnGetConvolutionForwardAlgorithm_v7(
            handle: cudnnHandle_t, x: cudnnTensorDescriptor_t, w: cudnnFilterDescriptor_t,
            convolution: cudnnConvolutionDescriptor_t, y: cudnnTensorDescriptor_t,
            room: c_int, count: *mut c_int, results: *mut cudnnConvolutionFwdAlgoPerf_t
        );
        cudnnFindConvolutionForwardAlgorithmEx(
            handle: cudnnHandle_t, x: cudnnTensorDescriptor_t, x_data: *const c_void,
            w: cudnnFilterDescriptor_t, w_data: *const c_void,
            convolution: cudnnConvolutionDescriptor_t, y: cudnnTensorDescriptor_t, y_data: *mut c_void,
            room: c_int, count: *mut c_int, results: *mut cudnnConvolutionFwdAlgoPerf_t,
            workspace: *mut c_void, bytes: usize
        );
        cudnnGetConvolutionForwardWorkspaceSize(
            handle: cudnnHandle_t, x: cudnnTensorDescriptor_t, w: cudnnFilterDescriptor_t,
            convolution: cudnnConvolutionDescriptor_t, y: cudnnTensorDescriptor_t,
            algorithm: cudnnConvolutionFwdAlgo_t, bytes: *mut usize
        );
        cudnnConvolutionForward(
            handle: cudnnHandle_t, alpha: *const c_void, x: cudnnTensorDescriptor_t, x_data: *const c_void,
            w: cudnnFilterDescriptor_t, w_data: *const c_void, convolution: cudnnConvolutionDescriptor_t,
            algorithm: cudnnConvolutionFwdAlgo_t, workspace: *mut c_void, bytes: usize,
            beta: *const c_void, y: cudnnTensorDescriptor_t, y_data: *mut c_void
        );

        cudnnGetConvolutionBackwardDataAlgorithm_v7(
            handle: cudnnHandle_t, w: cudnnFilterDescriptor_t, dy: cudnnTensorDescriptor_t,
            convolution: cudnnConvolutionDescriptor_t, dx: cudnnTensorDescriptor_t,
            room: c_int, count: *mut c_int, results: *mut cudnnConvolutionBwdDataAlgoPerf_t
        );
        cudnnFindConvolutionBackwardDataAlgorithmEx(
            handle: cudnnHandle_t, w: cudnnFilterDescriptor_t, w_data: *const c_void,
            dy: cudnnTensorDescriptor_t, dy_data: *const c_void,
            convolution: cudnnConvolutionDescriptor_t, dx: cudnnTensorDescriptor_t, dx_data: *mut c_void,
            room: c_int, count: *mut c_int, results: *mut cudnnConvolutionBwdDataAlgoPerf_t,
            workspace: *mut c_void, bytes: usize
        );
        cudnnGetConvolutionBackwardDataWorkspaceSize(
            handle: cudnnHandle_t, w: cudnnFilterDescriptor_t, dy: cudnnTensorDescriptor_t,
            convolution: cudnnConvolutionDescriptor_t, dx: cudnnTensorDescriptor_t,
            algorithm: cudnnConvolutionBwdDataAlgo_t, bytes: *mut usize
        );
        cudnnConvolutionBackwardData(
            handle: cudnnHandle_t, alpha: *const c_void, w: cudnnFilterDescriptor_t, w_data: *const c_void,
            dy: cudnnTensorDescriptor_t, dy_data: *const c_void, convolution: cudnnConvolutionDescriptor_t,
            algorithm: cudnnConvolutionBwdDataAlgo_t, workspace: *mut c_void, bytes: usize,
            beta: *const c_void, dx: cudnnTensorDescriptor_t, dx_data: *mut c_void
        );

        cudnnGetConvolutionBackwardFilterAlgorithm_v7(
            handle: cudnnHandle_t, x: cudnnTensorDescriptor_t, dy: cudnnTensorDescriptor_t,
            convolution: cudnnConvolutionDescriptor_t, dw: cudnnFilterDescriptor_t,
            room: c_int, count: *mut c_int, results: *mut cudnnConvolutionBwdFilterAlgoPerf_t
        );
        cudnnFindConvolutionBackwardFilterAlgorithmEx(
            handle: cudnnHandle_t, x: cudnnTensorDescriptor_t, x_data: *const c_void,
            dy: cudnnTensorDescriptor_t, dy_data: *const c_void,
            convolution: cudnnConvolutionDescriptor_t, dw: cudnnFilterDescriptor_t, dw_data: *mut c_void,
            room: c_int, count: *mut c_int, results: *mut cudnnConvolutionBwdFilterAlgoPerf_t,
            workspace: *mut c_void, bytes: usize
        );
        cudnnGetConvolutionBackwardFilterWorkspaceSize(
            handle: cudnnHandle_t, x: cudnnTensorDescriptor_t, dy: cudnnTensorDescriptor_t,
            convolution: cudnnConvolutionDescriptor_t, dw: cudnnFilterDescriptor_t,
            algorithm: cudnnConvolutionBwdFilterAlgo_t, bytes: *mut usize
        );
        cudnnConvolutionBackwardFilter(
            handle: cudnnHandle_t, alpha: *const c_void, x: cudnnTensorDescriptor_t, x_data: *const c_void,
            dy: cudnnTensorDescriptor_t, dy_data: *const c_void, convolution: cudnnConvolutionDescriptor_t,
            algorithm: cudnnConvolutionBwdFilterAlgo_t, workspace: *mut c_void, bytes: usize,
            beta: *const c_void, dw: cudnnFilterDescriptor_t, dw_data: *mut c_void
        );
    }
    newer {
        cudnnOpsInferVersionCheck();
        cudnnOpsTrainVersionCheck();
        cudnnCnnInferVersionCheck();
        cudnnCnnTrainVersionCheck();
        cudnnOpsVersionCheck();
        cudnnCnnVersionCheck();

        cudnnBackendCreateDescriptor(kind: cudnnBackendDescriptorType_t, descriptor: *mut cudnnBackendDescriptor_t);
        cudnnBackendDestroyDescriptor(descriptor: cudnnBackendDescriptor_t);
        cudnnBackendSetAttribute(
            descriptor: cudnnBackendDescriptor_t, name: cudnnBackendAttributeName_t,
            kind: cudnnBackendAttributeType_t, count: i64, values: *const c_void
        );
        cudnnBackendGetAttribute(
            descriptor: cudnnBackendDescriptor_t, name: cudnnBackendAttributeName_t,
            kind: cudnnBackendAttributeType_t, room: i64, count: *mut i64, values: *mut c_void
        );
        cudnnBackendFinalize(descriptor: cudnnBackendDescriptor_t);
        cudnnBackendExecute(handle: cudnnHandle_t, plan: cudnnBackendDescriptor_t, pack: cudnnBackendDescriptor_t);
    }
}

impl Functions {
    /// Whether it has the API from before graphs, which cuDNN 9's small JIT install leaves out.
    pub(crate) fn has_legacy_api(&self) -> bool {
        self.cudnnCreateTensorDescriptor.is_present()
    }

    /// Turns any failure into an `Unsupported` error. Our own kernel then runs, and will report any
    /// real problem with the device.
    pub(crate) fn check(&self, function: &str, status: cudnnStatus_t) -> Result<()> {
        if status == CUDNN_STATUS_SUCCESS {
            return Ok(());
        }
        // SAFETY: `cudnnGetErrorString` returns a static string for any status.
        unsafe {
            let name = self.cudnnGetErrorString.get().map_or(null(), |get| get(status));
            Err(failure(ErrorKind::Unsupported, function, status, name))
        }
    }
}
