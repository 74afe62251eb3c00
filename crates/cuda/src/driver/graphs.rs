//! Recording work as a CUDA graph.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use overdub_core::Result;
use overdub_gpu::driver::{Recorder, Replay};

use super::{Buffer, Stream};
use crate::bindings::cuda::{CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUgraphExec};
use crate::bindings::{call, output};

pub(super) struct Graphs(Arc<Stream>);

struct Executable(CUgraphExec, Arc<Stream>);

impl Graphs {
    /// Returns `None` if the driver lacks the graph functions, as it does before CUDA 11.
    pub(super) fn new(stream: &Arc<Stream>) -> Option<Self> {
        let api = stream.api;
        let needed = [
            api.cuStreamBeginCapture_v2.is_present(),
            api.cuStreamEndCapture.is_present(),
            api.cuGraphInstantiateWithFlags.is_present() || api.cuGraphInstantiate_v2.is_present(),
            api.cuGraphLaunch.is_present(),
        ];
        (!needed.contains(&false)).then(|| Self(Arc::clone(stream)))
    }
}

impl Recorder<Buffer> for Graphs {
    fn record(&self, queue: &dyn Fn() -> Result<()>) -> Result<Replay> {
        let (Self(stream), api) = (self, self.0.api);
        let guard = stream.for_capture();
        // SAFETY: The capture is ended even if queuing fails, and the graph is destroyed after its last use.
        let handle = stream.current(|| unsafe {
            call!(
                api,
                cuStreamBeginCapture_v2(stream.handle, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            )?;
            let queued = queue();
            let graph = output(|out| call!(api, cuStreamEndCapture(stream.handle, out)))?;
            let instantiate = |out| match api.cuGraphInstantiateWithFlags.is_present() {
                true => call!(api, cuGraphInstantiateWithFlags(out, graph, 0)),
                false => call!(api, cuGraphInstantiate_v2(out, graph, null_mut(), null_mut(), 0)),
            };
            let handle = queued.and_then(|()| output(instantiate));
            _ = call!(api, cuGraphDestroy(graph));
            handle
        })?;
        drop(guard);
        let executable = Executable(handle, Arc::clone(stream));
        Ok(Box::new(move || executable.launch()))
    }

    fn copy(&self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) -> Result<()> {
        let (Self(stream), [from, to]) =
            (self, [from, to].map(|(buffer, start)| buffer.address + start as u64));
        // SAFETY: The runtime keeps within its buffers, which outlive the work that is queued.
        stream.current(|| unsafe {
            call!(stream.api, cuMemcpyDtoDAsync_v2(to, from, bytes, stream.handle))
        })
    }
}

impl Executable {
    fn launch(&self) -> Result<()> {
        let Self(handle, stream) = self;
        // SAFETY: The runtime keeps a recording's buffers for as long as its replay.
        stream.current(|| unsafe { call!(stream.api, cuGraphLaunch(*handle, stream.handle)) })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let Self(handle, stream) = self;
        // SAFETY: We own the graph, and its launches have finished.
        stream.release(|| unsafe { call!(stream.api, cuGraphExecDestroy(*handle)) });
    }
}
