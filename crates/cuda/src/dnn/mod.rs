//! The ops that cuDNN runs. Whatever it declines goes to our own kernels.
#![allow(unsafe_code)]

mod convolution;
mod descriptors;
mod layout;
mod norm;
mod pass;
mod pooling;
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
use layout::Layout;
use overdub_core::Result;
use overdub_core::op::{BatchNorm, BatchNormGrad, Outputs, PoolingGrad};
use overdub_core::tuning::Winners;
use overdub_gpu::driver::Offer;
use problem::Problem;

use crate::bindings::cudnn::cudnnHandle_t;
use crate::bindings::{call, output};
use crate::driver::{Cuda, Stream};
use crate::{Gpu, lock};

pub(crate) struct Dnn {
    api: Api,
    stream: Arc<Stream>,
    handle: Mutex<cudnnHandle_t>,
    generation: u32,
    /// The most bytes of workspace for one convolution, unless a scope sets another limit.
    workspace_limit: usize,
    /// The plan for each problem seen so far, or `None` if cuDNN declined it.
    plans: Mutex<HashMap<Problem, Option<Arc<Plan>>>>,
    winners: Winners,
    /// The number of times that tuning has started or ended.
    revision: AtomicU64,
}

impl Dnn {
    pub(crate) fn new(api: Api, gpu: &Gpu, stream: &Arc<Stream>) -> Result<Self> {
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
            winners: tuning::winners(&gpu.model, api.version),
            revision: AtomicU64::new(0),
        })
    }

    pub(crate) fn has_bf16(&self) -> bool {
        descriptors::has_bf16(self.api)
    }

    fn with_handle<R>(&self, body: impl FnOnce(cudnnHandle_t) -> Result<R>) -> Result<R> {
        let handle = lock(&self.handle);
        self.stream.current(|| body(*handle))
    }

    pub(crate) fn accept(self: &Arc<Self>, offer: &Offer<'_, Cuda>) -> Result<Option<Outputs>> {
        let op = offer.op();
        let pooling = op
            .downcast_ref()
            .or_else(|| op.downcast_ref().map(|gradient: &PoolingGrad| &gradient.pooling));
        let normalize = (op.downcast_ref().map(|norm: &BatchNorm| norm.normalize))
            .or_else(|| op.downcast_ref().map(|gradient: &BatchNormGrad| gradient.normalize));
        match (op.downcast_ref(), pooling, normalize) {
            (Some(convolution), ..) => Ok(self.convolve(offer, convolution)?.map(Into::into)),
            (_, Some(pooling), _) => self.pool(offer, pooling),
            (.., Some(normalize)) => self.normalize(offer, normalize),
            _ => Ok(None),
        }
    }
}
