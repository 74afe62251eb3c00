//! Matrix products in cuBLAS, and those with an epilogue in cuBLASLt.
#![allow(unsafe_code)]

mod epilogue;
mod gemm;
mod matrices;

use std::ptr::without_provenance_mut;
use std::sync::{Arc, Mutex};

use epilogue::Lt;
use overdub_core::op::{Fused, MatMul, Op};
use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::{Offer, Settings};

use crate::bindings::cublas::*;
use crate::bindings::{call, output};
use crate::discovery::{Cublas, Loaded};
use crate::driver::{Buffer, Cuda, Stream};

/// The workspace size that NVIDIA advises for its newest GPUs. Without a workspace from us, cuBLAS
/// would allocate inside a CUDA graph.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(crate) struct Blas {
    api: &'static Loaded<Cublas>,
    handle: Mutex<cublasHandle_t>,
    stream: Arc<Stream>,
    lt: Option<Lt>,
    _workspace: Option<Buffer>,
}

impl Blas {
    pub(crate) fn new(api: &'static Loaded<Cublas>, stream: &Arc<Stream>) -> Result<Self> {
        let has_workspace = api.cublasSetWorkspace_v2.is_present();
        let workspace = has_workspace.then(|| stream.allocate(WORKSPACE_BYTES)).transpose()?;
        // SAFETY: The handle is never destroyed, and the workspace is stored with it.
        let handle = stream.current(|| unsafe {
            let handle = output(|out| call!(api, cublasCreate_v2(out)))?;
            call!(api, cublasSetStream_v2(handle, stream.handle))?;
            if api.cuda >= 11 {
                call!(
                    api,
                    cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
                )?;
            }
            // Setting the stream resets the workspace, so this must come after it.
            if let Some(workspace) = &workspace {
                let address = without_provenance_mut(workspace.address as usize);
                call!(api, cublasSetWorkspace_v2(handle, address, WORKSPACE_BYTES))?;
            }
            Ok(handle)
        })?;
        let lt = api.lt.as_ref().and_then(|lt| Lt::new(lt, stream).ok());
        Ok(Self {
            api,
            handle: handle.into(),
            stream: Arc::clone(stream),
            lt,
            _workspace: workspace,
        })
    }

    /// Whether `op` is a matrix product, with or without an epilogue.
    pub(crate) fn is_product(op: &dyn Op) -> bool {
        op.downcast_ref().map_or(op, Fused::product).is::<MatMul>()
    }

    pub(crate) fn has_bf16(&self) -> bool {
        self.api.cuda >= 11
    }

    /// Returns cuBLAS's element type, compute type and algorithm for `dtype`. From CUDA 11, 16-bit
    /// floats use the tensor cores by default. Before it, the compute type is a plain data type,
    /// and asking for tensor cores would round `f32`s.
    fn arithmetic(&self, dtype: DType) -> (cudaDataType, cublasComputeType_t, cublasGemmAlgo_t) {
        let is_old = self.api.cuda < 11;
        match dtype {
            DType::F64 if is_old => (CUDA_R_64F, CUDA_R_64F, CUBLAS_GEMM_DEFAULT),
            DType::F32 if is_old => (CUDA_R_32F, CUDA_R_32F, CUBLAS_GEMM_DEFAULT),
            _ if is_old => (CUDA_R_16F, CUDA_R_32F, CUBLAS_GEMM_DEFAULT_TENSOR_OP),
            DType::F64 => (CUDA_R_64F, CUBLAS_COMPUTE_64F, CUBLAS_GEMM_DEFAULT),
            DType::F32 if Settings::current().allows_tf32 => {
                (CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_GEMM_DEFAULT)
            }
            DType::F32 => (CUDA_R_32F, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
            DType::F16 => (CUDA_R_16F, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
            _ => (CUDA_R_16BF, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        }
    }

    /// Runs a plain or a fused matrix product, or returns `None` to decline it.
    pub(crate) fn accept(self: &Arc<Self>, offer: &Offer<'_, Cuda>) -> Result<Option<Tensor>> {
        match offer.op().downcast_ref() {
            _ if offer.inputs()[0].dtype() == DType::BF16 && !self.has_bf16() => Ok(None),
            Some(fused) => self.multiply_fused(offer, fused),
            None => self.multiply(offer),
        }
    }
}
