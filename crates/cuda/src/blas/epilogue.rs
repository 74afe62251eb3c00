//! A matrix product with its bias, residual and activation, as one call of cuBLASLt.
//!
//! cuBLASLt computes the column-major `D = activation(A × B + C + bias)`. So for our row-major
//! `x × w`, `A` is `w`, `B` is `x`, and `C` is the residual.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use overdub_core::op::{Activation, Epilogue, Fused, Unary};
use overdub_core::{DType, Result, Tensor, ensure};
use overdub_gpu::driver::Offer;

use super::matrices::{Matrices, row_major_copy};
use super::{Blas, WORKSPACE_BYTES};
use crate::bindings::cublas::{
    CUBLAS_OP_N, CUBLAS_STATUS_SUCCESS, CUDA_R_32F, cublasComputeType_t, cudaDataType, cudaStream_t,
};
use crate::bindings::cublaslt::*;
use crate::bindings::{Owned, call, output};
use crate::driver::{Cuda, Stream, overwriting, queue_all};
use crate::trial::{Precision, expect_matches_cpu, samples, with_nan};

/// The alignment in bytes of every allocation, which is also the most that cuBLASLt asks for.
const FULL_ALIGNMENT: usize = 256;

/// cuBLASLt on one GPU. Threads may share its handle.
#[derive(Clone, Copy)]
pub(super) struct Lt {
    api: &'static Functions,
    handle: cublasLtHandle_t,
    stream: cudaStream_t,
}

impl Lt {
    pub(super) fn new(api: &'static Functions, stream: &Arc<Stream>) -> Result<Self> {
        // SAFETY: The call writes one handle, which is never destroyed.
        let handle = stream.current(|| output(|out| unsafe { call!(api, cublasLtCreate(out)) }))?;
        Ok(Self { api, handle, stream: stream.handle })
    }
}

/// An activation that cuBLASLt has.
#[derive(Clone, Copy)]
struct Ending {
    /// The end of its trial's name.
    name: &'static str,
    without_bias: cublasLtEpilogue_t,
    with_bias: cublasLtEpilogue_t,
}

impl Ending {
    fn of(epilogue: &Epilogue) -> Option<Self> {
        let (name, without_bias, with_bias) = match epilogue.activation() {
            None => ("a bias", CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS),
            Some(op) if matches!(op.downcast_ref(), Some(Unary::Relu)) => {
                ("a ReLU", CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_RELU_BIAS)
            }
            // cuBLASLt's GELU is the approximation by `tanh`.
            Some(op) if matches!(op.downcast_ref(), Some(Activation::GeluTanh { .. })) => {
                ("a GELU", CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS)
            }
            Some(_) => return None,
        };
        Some(Self { name, without_bias, with_bias })
    }
}

/// Returns the largest power of two, up to the full alignment, that divides the address of `x` or
/// of its copy.
fn alignment(x: &Tensor, is_copy: bool) -> u32 {
    let start = if is_copy { 0 } else { x.offset() * x.dtype().size() };
    1 << (start | FULL_ALIGNMENT).trailing_zeros()
}

impl Blas {
    /// Runs a fused product, or returns `None` if cuBLASLt lacks its type or its activation.
    pub(super) fn multiply_fused(
        &self,
        offer: &Offer<'_, Cuda>,
        op: &Fused,
    ) -> Result<Option<Tensor>> {
        let precision = Precision::of(offer.inputs()[0].dtype());
        let (Some(lt), Some(ending)) = (self.lt, Ending::of(op.epilogue())) else {
            return Ok(None);
        };
        if precision.dtype == DType::F64 {
            return Ok(None);
        }
        let (kind, compute, _) = self.arithmetic(precision.dtype);
        let run = |epilogue: &Epilogue, inputs: &[&Tensor]| {
            let product = Product::new(lt, (kind, compute), inputs, epilogue, ending)?;
            let suggestion = self.stream.current(|| product.suggestion())?;
            product.run(offer, suggestion)
        };
        // The NaN is there because cuBLASLt doesn't promise that its activations keep one.
        let trial = || {
            let mut inputs = samples(&[&[24, 32], &[40, 32], &[40], &[24, 40]], precision.dtype)?;
            (inputs[1], inputs[3]) = (inputs[1].transpose(0, 1)?, with_nan(&inputs[3])?);
            [false, true].into_iter().try_for_each(|has_residual| {
                let epilogue = op.epilogue().adding(true, has_residual);
                let (op, inputs) =
                    (Fused::matmul(epilogue), &inputs[..3 + usize::from(has_residual)]);
                expect_matches_cpu(offer, &op, inputs, precision.tolerance(), |x| run(&epilogue, x))
            })
        };
        let name = format!("cuBLASLt's products of {precision} with {}", ending.name);
        offer.trusts(&name, trial)?.then(|| run(op.epilogue(), offer.inputs())).transpose()
    }
}

/// One fused product, as it is described to cuBLASLt.
struct Product<'a> {
    descriptors: Descriptors,
    /// `A`, `B` and any `C`, each with its layout.
    matrices: Vec<(&'a Tensor, Matrices)>,
    bias: Option<&'a Tensor>,
    shape: [usize; 2],
}

struct Descriptors {
    lt: Lt,
    product: Owned,
    /// The layouts of `A`, `B`, `C` and `D`.
    layouts: [Owned; 4],
}

impl<'a> Product<'a> {
    fn new(
        lt: Lt,
        (kind, compute): (cudaDataType, cublasComputeType_t),
        inputs: &[&'a Tensor],
        epilogue: &Epilogue,
        ending: Ending,
    ) -> Result<Self> {
        let (x, w, [bias, residual]) = (inputs[0], inputs[1], epilogue.terms(inputs));
        let (api, m, n, k) = (lt.api, w.size(1)?, x.size(0)?, x.size(1)?);
        let (a, b, c) = (Matrices::of(w)?, Matrices::of(x)?, residual.map(Matrices::row_major));
        let c = c.transpose()?;

        // A layout has the shape that is in memory, before any transpose.
        let layout = |operation, rows: usize, columns: usize, lead: i64| {
            let [rows, columns] =
                if operation == CUBLAS_OP_N { [rows, columns] } else { [columns, rows] };
            // SAFETY: The call writes one handle, of the kind that the destructor takes.
            unsafe {
                Owned::new(api.cublasLtMatrixLayoutDestroy, |out| {
                    call!(
                        api,
                        cublasLtMatrixLayoutCreate(out, kind, rows as u64, columns as u64, lead)
                    )
                })
            }
        };
        let layouts = [
            layout(a.operation, m, k, a.lead.into())?,
            layout(b.operation, k, n, b.lead.into())?,
            layout(CUBLAS_OP_N, m, n, c.map_or(m as i64, |c| c.lead.into()))?,
            layout(CUBLAS_OP_N, m, n, m as i64)?,
        ];
        // SAFETY: As above.
        let product = unsafe {
            Owned::new(api.cublasLtMatmulDescDestroy, |out| {
                call!(api, cublasLtMatmulDescCreate(out, compute, CUDA_R_32F))
            })
        }?;
        let descriptors = Descriptors { lt, product, layouts };
        descriptors.set(CUBLASLT_MATMUL_DESC_TRANSA, a.operation)?;
        descriptors.set(CUBLASLT_MATMUL_DESC_TRANSB, b.operation)?;
        let code = if bias.is_some() { ending.with_bias } else { ending.without_bias };
        descriptors.set(CUBLASLT_MATMUL_DESC_EPILOGUE, code)?;

        let matrices = Vec::from_iter([(w, a), (x, b)].into_iter().chain(residual.zip(c)));
        Ok(Self { descriptors, matrices, bias, shape: [n, m] })
    }

    /// Returns what the algorithm must allow for: our workspace, and our tensors' offsets.
    fn preference(&self) -> Result<Owned> {
        let api = self.descriptors.lt.api;
        // SAFETY: The call writes one handle, of the kind that the destructor takes.
        let preference = unsafe {
            Owned::new(api.cublasLtMatmulPreferenceDestroy, |out| {
                call!(api, cublasLtMatmulPreferenceCreate(out))
            })
        }?;
        // SAFETY: The call reads the bytes of `value`.
        let prefer = |name, value: &[u8]| unsafe {
            let (start, bytes) = (value.as_ptr().cast(), value.len());
            call!(api, cublasLtMatmulPreferenceSetAttribute(preference.handle, name, start, bytes))
        };
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(WORKSPACE_BYTES as u64).to_ne_bytes())?;
        // The other schemes would round the partial sums of a long product to 16 bits.
        let schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE.to_ne_bytes();
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &schemes)?;
        let names = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        ];
        for (name, (x, matrices)) in names.into_iter().zip(&self.matrices) {
            prefer(name, &alignment(x, matrices.is_copy).to_ne_bytes())?;
        }
        // The bias has no such preference. The heuristic looks at its address, and doesn't read it.
        if let Some(bias) = self.bias {
            let stand_in = alignment(bias, is_strided(bias)) as usize;
            self.descriptors.set_bias(without_provenance_mut(stand_in))?;
        }
        Ok(preference)
    }

    /// Returns the algorithm that cuBLASLt expects to be fastest. The GPU's context must be current.
    fn suggestion(&self) -> Result<Suggestion> {
        let Descriptors { lt: Lt { api, handle, .. }, product, layouts } = &self.descriptors;
        let ([a, b, c, d], preference) =
            (layouts.each_ref().map(|layout| layout.handle), self.preference()?);
        let (product, preference, mut best) =
            (product.handle, preference.handle, Suggestion::default());
        // SAFETY: Each descriptor is of the kind that the call expects, and there is room for one
        // result.
        let count: c_int = output(|count| unsafe {
            call!(
                api,
                cublasLtMatmulAlgoGetHeuristic(
                    *handle,
                    product,
                    a,
                    b,
                    c,
                    d,
                    preference,
                    1,
                    &raw mut best,
                    count
                )
            )
        })?;
        let is_found = count > 0 && best.state == CUBLAS_STATUS_SUCCESS;
        ensure!(is_found, Unsupported, "cuBLASLt has no algorithm for it");
        Ok(best)
    }

    /// Queues the product with its algorithm. Only now is anything copied.
    fn run(self, offer: &Offer<'_, Cuda>, suggestion: Suggestion) -> Result<Tensor> {
        let Suggestion { algo: algorithm, workspaceSize: bytes, .. } = suggestion;
        let Self { descriptors, matrices, bias, shape, .. } = self;
        let (dtype, has_residual) = (matrices[0].0.dtype(), matrices.len() == 3);
        let mut reads = matrices
            .iter()
            .map(|(x, layout)| layout.arrange(offer, x))
            .collect::<Result<Vec<_>>>()?;
        if let Some(bias) = bias {
            reads.push(if is_strided(bias) { row_major_copy(offer, bias)? } else { bias.clone() });
        }
        let has_bias = bias.is_some();
        let (y, workspace) = (offer.blank(&shape, &[0, 1], dtype)?, offer.workspace(bytes)?);

        queue_all(offer, &[&y, &workspace], &Vec::from_iter(&reads), move |writes, reads| {
            let Descriptors { lt: Lt { api, handle, stream }, product, layouts } = &descriptors;
            let ([one, zero], y, workspace) = (overwriting(dtype), writes[0], writes[1]);
            let (beta, residual) = if has_residual { (one, reads[2]) } else { (zero, y) };
            if has_bias {
                descriptors.set_bias(reads[reads.len() - 1])?;
            }
            let [a, b, c, d] = layouts.each_ref().map(|layout| layout.handle);
            // SAFETY: The tensors are as their layouts say, and the workspace has `bytes`.
            unsafe {
                call!(
                    api,
                    cublasLtMatmul(
                        *handle,
                        product.handle,
                        one,
                        reads[0],
                        a,
                        reads[1],
                        b,
                        beta,
                        residual,
                        c,
                        y,
                        d,
                        &raw const algorithm,
                        workspace,
                        bytes,
                        *stream,
                    )
                )
            }
        })?;
        Ok(y)
    }
}

/// Whether a bias has to be copied, because its elements aren't adjacent.
fn is_strided(bias: &Tensor) -> bool {
    bias.len() > 1 && bias.strides()[0] != 1
}

impl Descriptors {
    fn set<T: Copy>(&self, name: cublasLtMatmulDescAttributes_t, value: T) -> Result<()> {
        let (product, value) = (self.product.handle, (&raw const value).cast());
        // SAFETY: The call reads the bytes of `value`. Only one thread at a time has the descriptor:
        // the one that made it, and then whichever runs the queued work.
        unsafe {
            call!(self.lt.api, cublasLtMatmulDescSetAttribute(product, name, value, size_of::<T>()))
        }
    }

    fn set_bias(&self, address: *mut c_void) -> Result<()> {
        self.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address)
    }
}

/// NVIDIA's cuBLASLt checks each attribute's size without a GPU, though it can't choose an algorithm.
#[test]
#[ignore = "needs what tools/get-cuda downloads"]
fn nvidias_cublaslt_accepts_our_descriptors() -> Result<()> {
    use crate::bindings::cublas::{CUBLAS_COMPUTE_32F, CUDA_R_16BF};
    use crate::bindings::{Handle, headers::downloaded};

    let cublas = crate::discovery::cublas_in(&downloaded("cudnn9-cuda12/nvidia/cublas/lib"))?;
    let api = Box::leak(Box::new(cublas)).lt.as_ref().unwrap();
    let lt = Lt { api, handle: Handle::default(), stream: Handle::default() };
    let inputs = samples(&[&[24, 32], &[32, 40], &[40], &[24, 40]], DType::BF16)?;
    let (inputs, epilogue) = (Vec::from_iter(&inputs), Epilogue::RELU.adding(true, true));
    let (arithmetic, ending) = ((CUDA_R_16BF, CUBLAS_COMPUTE_32F), Ending::of(&epilogue).unwrap());
    let product = Product::new(lt, arithmetic, &inputs, &epilogue, ending)?;
    product.preference()?;
    assert!(product.descriptors.set(CUBLASLT_MATMUL_DESC_EPILOGUE, 1u8).is_err());
    Ok(())
}
