//! Plain matrix products, singly or in a batch.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;

use overdub_core::op::MatMul;
use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::Offer;

use super::Blas;
use super::matrices::Matrices;
use crate::bindings::call;
use crate::driver::{Cuda, int, overwriting, queue};
use crate::lock;
use crate::trial::{Precision, expect_matches_cpu, samples};

/// The most products in one batched call. Some versions of cuBLAS are wrong for 65,536 or more.
const MAX_BATCH: usize = 63 << 10;

impl Blas {
    /// Runs the offer's product, if cuBLAS has passed its trial for that type.
    pub(super) fn multiply(self: &Arc<Self>, offer: &Offer<'_, Cuda>) -> Result<Option<Tensor>> {
        let precision = Precision::of(offer.inputs()[0].dtype());
        let name = format!("cuBLAS's products of {precision}");
        let is_trusted = offer.trusts(&name, || self.trial(offer, precision))?;
        is_trusted.then(|| self.gemm(offer, offer.inputs(), offer.specs()[0].dtype())).transpose()
    }

    /// Tries one product with a column-major factor, and then a batch whose 16-bit factors give an
    /// `f32` result.
    fn trial(self: &Arc<Self>, offer: &Offer<'_, Cuda>, precision: Precision) -> Result<()> {
        let (dtype, tolerance) = (precision.dtype, precision.tolerance());
        let mut single = samples(&[&[24, 32], &[40, 32]], dtype)?;
        single[1] = single[1].transpose(0, 1)?;
        expect_matches_cpu(offer, &MatMul::PLAIN, &single, tolerance, |x| {
            self.gemm(offer, x, dtype)
        })?;

        let (batch, mut op) = (samples(&[&[3, 5, 9], &[3, 9, 7]], dtype)?, MatMul::PLAIN);
        op.promotes = dtype.is_half();
        let result = if op.promotes { DType::F32 } else { dtype };
        expect_matches_cpu(offer, &op, &batch, tolerance, |x| self.gemm(offer, x, result))
    }

    /// Queues a product whose result has the type `result`. A row-major `x × w` is computed as the
    /// column-major `wᵀ × xᵀ`.
    fn gemm(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        factors: &[&Tensor],
        result: DType,
    ) -> Result<Tensor> {
        let (x, w, dtype) = (factors[0], factors[1], factors[0].dtype());
        let ((kind, compute, algorithm), (result_kind, ..)) =
            (self.arithmetic(dtype), self.arithmetic(result));
        let (a, b) = (Matrices::of(w)?, Matrices::of(x)?);
        let (w, x) = (a.arrange(offer, w)?, b.arrange(offer, x)?);
        let shape = [&x.shape()[..x.rank() - 1], &[w.size(-1)?]].concat();
        let (y, blas) =
            (offer.blank(&shape, &Vec::from_iter(0..x.rank()), result)?, Arc::clone(self));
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
