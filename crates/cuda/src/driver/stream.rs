//! A GPU's context, its one stream, and its memory.
#![allow(unsafe_code)]

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use overdub_core::{Error, ErrorKind, Result};

use crate::bindings::cuda::*;
use crate::bindings::{call, output};

pub(crate) struct Stream {
    pub(crate) api: &'static Functions,
    /// The device's primary context, which cuBLAS, cuDNN and any other user of CUDA in the process
    /// share.
    context: CUcontext,
    pub(crate) handle: CUstream,
    /// This is write-locked while the stream is being captured, when no other thread may copy or
    /// wait on the stream.
    capture: RwLock<()>,
}

/// Memory on the device. It is freed once the work that is queued has finished.
pub(crate) struct Buffer {
    pub(crate) address: CUdeviceptr,
    stream: Arc<Stream>,
}

impl Stream {
    pub(crate) fn new(api: &'static Functions, device: CUdevice) -> Result<Arc<Self>> {
        // SAFETY: The call writes one handle.
        let context = output(|out| unsafe { call!(api, cuDevicePrimaryCtxRetain(out, device)) })?;
        let mut stream =
            Self { api, context, handle: CUstream::default(), capture: RwLock::default() };
        // SAFETY: The call writes one handle.
        let create = |out| unsafe { call!(api, cuStreamCreate(out, CU_STREAM_NON_BLOCKING)) };
        stream.handle = stream.current(|| output(create))?;
        Ok(Arc::new(stream))
    }

    /// Runs `body` with this context current, and then restores the thread's previous context.
    pub(crate) fn current<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        // SAFETY: The context is never released.
        unsafe { call!(self.api, cuCtxPushCurrent_v2(self.context)) }?;
        let outcome = body();
        // SAFETY: The call writes one handle.
        let popped = output(|out| unsafe { call!(self.api, cuCtxPopCurrent_v2(out)) });
        outcome.and_then(|result| popped.map(|_| result))
    }

    pub(super) fn outside_capture(&self) -> RwLockReadGuard<'_, ()> {
        self.capture.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn for_capture(&self) -> RwLockWriteGuard<'_, ()> {
        self.capture.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for all that is queued. The context must be current.
    pub(super) fn finish(&self) -> Result<()> {
        // SAFETY: The stream is never destroyed.
        unsafe { call!(self.api, cuStreamSynchronize(self.handle)) }
    }

    /// Waits for queued work, and then calls `release` to free something that the work may have
    /// used. Errors are ignored, since after one the work never runs.
    pub(super) fn release(&self, release: impl FnOnce() -> Result<()>) {
        let _guard = self.outside_capture();
        _ = self.current(|| {
            _ = self.finish();
            release()
        });
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        // SAFETY: The call writes one address.
        let address =
            self.current(|| output(|out| unsafe { call!(self.api, cuMemAlloc_v2(out, bytes)) }));
        address.map(|address| Buffer { address, stream: Arc::clone(self) }).map_err(|error| {
            match error.kind() {
                kind @ ErrorKind::OutOfMemory => {
                    Error::new(kind, format!("could not allocate {bytes} bytes on the GPU"))
                }
                _ => error,
            }
        })
    }

    pub(super) fn read(&self, from: CUdeviceptr, bytes: &mut [u8]) -> Result<()> {
        let _guard = self.outside_capture();
        self.current(|| {
            let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
            // SAFETY: The copy finishes before the borrow of `bytes` ends.
            unsafe { call!(self.api, cuMemcpyDtoHAsync_v2(to, from, len, self.handle)) }?;
            self.finish()
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: We own the memory, and no queued work is left to use it.
        self.stream.release(|| unsafe { call!(self.stream.api, cuMemFree_v2(self.address)) });
    }
}
