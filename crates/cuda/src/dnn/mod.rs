//! The ops that cuDNN runs. Whatever it declines goes to our own kernels.
//!
//! Its pooling and batch norm aren't used. Its max pooling turns -∞ into the lowest finite number, and
//! its batch norm of channels-last images is tens of times slower than ours.
#![allow(unsafe_code)]

mod attention;
mod convolution;
mod descriptors;
mod graph;
mod graph_convolution;
mod layout;
mod pass;
mod problem;
#[cfg(test)]
mod tests;
mod trial;
mod tuning;

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use convolution::Plan;
use descriptors::Api;
use graph::Plans;
use graph_convolution::Layer;
use layout::Layout;
use overdub_core::op::{Epilogue, Fused, Outputs};
use overdub_core::tuning::Winners;
use overdub_core::{DType, Result};
use overdub_gpu::driver::Offer;
use problem::Problem;

use crate::bindings::cudnn::cudnnHandle_t;
use crate::bindings::{call, output};
use crate::discovery::expect_cudnn_supports;
use crate::driver::{Cuda, Stream};
use crate::trial::Precision;
use crate::{Gpu, lock};

pub(crate) struct Dnn {
    api: Api,
    stream: Arc<Stream>,
    handle: Mutex<cudnnHandle_t>,
    generation: u32,
    /// The most bytes of workspace for one convolution, unless a scope sets another limit.
    workspace_limit: usize,
    /// The legacy API's plan for each problem seen so far, or `None` if cuDNN declined it.
    plans: Mutex<HashMap<Problem, Option<Arc<Plan>>>>,
    /// The graph API's plans.
    convolution_plans: Plans,
    attention_plans: Plans,
    winners: Winners,
    /// The number of times that tuning has started or ended.
    revision: AtomicU64,
}

impl Dnn {
    pub(crate) fn new(api: Api, gpu: &Gpu, stream: &Arc<Stream>) -> Result<Self> {
        expect_cudnn_supports(api.version, gpu.generation)?;
        // SAFETY: Neither the handle nor the stream is ever destroyed.
        let handle = stream.current(|| unsafe {
            let handle = output(|out| call!(api, cudnnCreate(out)))?;
            call!(api, cudnnSetStream(handle, stream.handle)).map(|()| handle)
        })?;
        Ok(Self {
            api,
            stream: Arc::clone(stream),
            handle: handle.into(),
            generation: gpu.generation,
            workspace_limit: (gpu.memory / 16).min(4 << 30),
            plans: Mutex::default(),
            convolution_plans: Plans::with_capacity(usize::MAX),
            attention_plans: Plans::with_capacity(attention::MAX_PLANS),
            winners: tuning::winners(&gpu.model, api.version),
            revision: AtomicU64::new(0),
        })
    }

    pub(crate) fn has_bf16(&self) -> bool {
        self.api.version.major >= 8
    }

    /// Whether this is cuDNN 9's JIT install, which has only the graph API.
    fn is_jit(&self) -> bool {
        !self.api.has_legacy_api()
    }

    /// Returns the precision of a convolution of `dtype`. TF32 came with cuDNN 8 and Ampere.
    fn precision(&self, dtype: DType) -> Precision {
        let has_tf32 = self.api.version.major >= 8 && self.generation >= 80;
        Precision { dtype, is_tf32: has_tf32 && Precision::of(dtype).is_tf32 }
    }

    fn uses_tensor_cores(&self, precision: Precision) -> bool {
        precision.is_tf32 || precision.dtype.is_half() && self.generation >= 70
    }

    fn with_handle<R>(&self, body: impl FnOnce(cudnnHandle_t) -> Result<R>) -> Result<R> {
        let handle = lock(&self.handle);
        self.stream.current(|| body(*handle))
    }

    pub(crate) fn accept(self: &Arc<Self>, offer: &Offer<'_, Cuda>) -> Result<Option<Outputs>> {
        let op = offer.op();
        if offer.inputs().first().is_some_and(|x| x.dtype() == DType::BF16) && !self.has_bf16() {
            return Ok(None);
        }
        if let Some(attention) = op.downcast_ref() {
            return self.attend(offer, attention);
        }
        if let Some(gradient) = op.downcast_ref() {
            return self.attend_backward(offer, gradient);
        }
        if let Some(fused) = op.downcast_ref::<Fused>()
            && let Some(convolution) = fused.convolution()
            && *fused.epilogue() != Epilogue::NONE
        {
            let layer = Layer { convolution, epilogue: *fused.epilogue() };
            return Ok(self.convolve_by_graph(offer, layer)?.map(Into::into));
        }
        let Some(convolution) = op.downcast_ref() else { return Ok(None) };
        let y = match self.is_jit() {
            true => {
                self.convolve_by_graph(offer, Layer { convolution, epilogue: Epilogue::NONE })?
            }
            false => self.convolve(offer, convolution)?,
        };
        Ok(y.map(Into::into))
    }
}
