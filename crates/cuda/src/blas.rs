//! Matrix products in cuBLAS.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::without_provenance_mut;
use std::sync::{Arc, Mutex};

use overdub_core::{DType, Result, Tensor, ensure};
use overdub_gpu::driver::{Offer, Settings};

use crate::bindings::cublas::*;
use crate::bindings::{call, output};
use crate::discovery::Loaded;
use crate::driver::{Buffer, Cuda, Stream, int, overwriting, queue};
use crate::lock;

/// The workspace size that NVIDIA advises for its newest GPUs. Without a workspace from us, cuBLAS
/// would allocate inside a CUDA graph.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The most products in one batched call. Some versions of cuBLAS are wrong for 65,536 or more.
const MAX_BATCH: usize = 63 << 10;

pub(crate) struct Blas {
    api: &'static Loaded<Functions>,
    handle: Mutex<cublasHandle_t>,
    _workspace: Option<Buffer>,
}

/// Describes a batch of our matrices to cuBLAS, which is column-major and so sees their transposes.
#[derive(Clone, Copy)]
struct Matrices {
    operation: cublasOperation_t,
    lead: c_int,
    /// The stride from one matrix of the batch to the next.
    step: usize,
}

impl Matrices {
    fn of(x: &Tensor) -> Option<Self> {
        let axes = Vec::from_iter(x.shape().iter().copied().zip(x.strides().iter().copied()));
        let (batch, &[rows, columns]) = axes.split_last_chunk()?;
        let mut batch = batch.iter().filter(|(size, _)| *size > 1).rev().peekable();
        let step = batch.peek().map_or(0, |(_, stride)| *stride);
        batch.try_fold(step, |next, &(size, stride)| (stride == next).then_some(next * size))?;
        let along = |operation, (lines, lead): (usize, usize), (len, stride): (usize, usize)| {
            let lead = if lines == 1 { len } else { lead };
            let lead = int(lead).ok().filter(|_| (len == 1 || stride == 1) && lead >= len)?;
            Some(Self { operation, lead, step })
        };
        along(CUBLAS_OP_N, rows, columns).or_else(|| along(CUBLAS_OP_T, columns, rows))
    }
}

impl Blas {
    pub(crate) fn new(api: &'static Loaded<Functions>, stream: &Arc<Stream>) -> Result<Self> {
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
        Ok(Self { api, handle: handle.into(), _workspace: workspace })
    }

    pub(crate) fn has_bf16(&self) -> bool {
        self.api.cuda >= 11
    }

    /// Returns cuBLAS's element type, compute type and algorithm for `dtype`. From CUDA 11, 16-bit
    /// floats use the tensor cores by default. Before it, the compute type is a plain data type,
    /// and asking for tensor cores would round `f32`s.
    fn arithmetic(
        &self,
        dtype: DType,
    ) -> Result<(cudaDataType, cublasComputeType_t, cublasGemmAlgo_t)> {
        let is_old = self.api.cuda < 11;
        ensure!(dtype != DType::BF16 || self.has_bf16(), Unsupported, "this cuBLAS has no bf16");
        Ok(match dtype {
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
        })
    }

    /// Runs a matrix product. A row-major `x × w` is computed as the column-major `wᵀ × xᵀ`.
    pub(crate) fn multiply(self: &Arc<Self>, offer: &Offer<'_, Cuda>) -> Result<Tensor> {
        let (shape, result) = (offer.specs()[0].shape(), offer.specs()[0].dtype());
        let dtype = offer.inputs()[0].dtype();
        let ((kind, compute, algorithm), order) =
            (self.arithmetic(dtype)?, Vec::from_iter(0..shape.len()));
        let (result_kind, ..) = self.arithmetic(result)?;
        let readable = |x: &Tensor| match Matrices::of(x) {
            Some(matrices) => Result::<_>::Ok((x.clone(), matrices)),
            None => {
                let (rows, columns) = (x.size(-2)?, x.size(-1)?);
                let matrices =
                    Matrices { operation: CUBLAS_OP_N, lead: int(columns)?, step: rows * columns };
                Ok((offer.map(x, &order, dtype, |element| element)?, matrices))
            }
        };
        let ((x, b), (w, a)) = (readable(offer.inputs()[0])?, readable(offer.inputs()[1])?);
        let (y, blas) = (offer.blank(shape, &order, result)?, Arc::clone(self));
        let (m, n, k, step) =
            (int(y.size(-1)?)?, int(y.size(-2)?)?, int(x.size(-1)?)?, y.size(-1)? * y.size(-2)?);
        let count = y.len() / step;
        queue(offer, [&y], [&w, &x], move |[y], [w, x]| {
            let ([one, zero], handle, api) = (overwriting(dtype), lock(&blas.handle), blas.api);
            (0..count).step_by(MAX_BATCH).try_for_each(|first| {
                let [w, x, y] = [(w, a.step, dtype), (x, b.step, dtype), (y, step, result)].map(
                    |(start, step, dtype)| start.wrapping_byte_add(first * step * dtype.size()),
                );
                // SAFETY: The sizes and strides are those of the tensors at these addresses.
                unsafe {
                    match MAX_BATCH.min(count - first) {
                        1 => call!(
                            api,
                            cublasGemmEx(
                                *handle,
                                a.operation,
                                b.operation,
                                m,
                                n,
                                k,
                                one,
                                w,
                                kind,
                                a.lead,
                                x,
                                kind,
                                b.lead,
                                zero,
                                y,
                                result_kind,
                                m,
                                compute,
                                algorithm,
                            )
                        ),
                        count => call!(
                            api,
                            cublasGemmStridedBatchedEx(
                                *handle,
                                a.operation,
                                b.operation,
                                m,
                                n,
                                k,
                                one,
                                w,
                                kind,
                                a.lead,
                                a.step as i64,
                                x,
                                kind,
                                b.lead,
                                b.step as i64,
                                zero,
                                y,
                                result_kind,
                                m,
                                step as i64,
                                count as c_int,
                                compute,
                                algorithm,
                            )
                        ),
                    }
                }
            })
        })?;
        Ok(y)
    }
}
