//! The driver, from `cuda.h`.

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};
use std::ptr::null;

use overdub_core::{ErrorKind, Result};

use super::{Handle, failure};

interface! {
    status CUresult;
    types {
        CUresult = c_int;
        CUdevice = c_int;
        CUdevice_attribute = c_int;
        CUstreamCaptureMode = c_int;
        CUdeviceptr = u64;
        CUcontext = Handle;
        CUstream = Handle;
        CUevent = Handle;
        CUmodule = Handle;
        CUfunction = Handle;
        CUgraph = Handle;
        CUgraphNode = Handle;
        CUgraphExec = Handle;
    }
    constants {
        CUDA_SUCCESS: CUresult = 0;
        CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: CUdevice_attribute = 75;
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: CUdevice_attribute = 76;
        CU_STREAM_NON_BLOCKING: c_uint = 1;
        CU_EVENT_DISABLE_TIMING: c_uint = 2;
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: CUstreamCaptureMode = 1;
    }
    functions {
        cuInit(flags: c_uint);
        cuDriverGetVersion(version: *mut c_int);
        cuGetErrorName(status: CUresult, name: *mut *const c_char);
        cuDeviceGetCount(count: *mut c_int);
        cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
        cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
        cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
        cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
        cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
        cuCtxPushCurrent_v2(context: CUcontext);
        cuCtxPopCurrent_v2(context: *mut CUcontext);
        cuStreamCreate(stream: *mut CUstream, flags: c_uint);
        cuStreamSynchronize(stream: CUstream);
        cuEventCreate(event: *mut CUevent, flags: c_uint);
        cuEventRecord(event: CUevent, stream: CUstream);
        cuEventQuery(event: CUevent);
        cuEventSynchronize(event: CUevent);
        cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
        cuMemFree_v2(address: CUdeviceptr);
        cuMemFreeHost(start: *mut c_void);
        cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
        cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
        cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
        cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
        cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
        cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
        cuLaunchKernel(
            function: CUfunction,
            groups_x: c_uint, groups_y: c_uint, groups_z: c_uint,
            threads_x: c_uint, threads_y: c_uint, threads_z: c_uint,
            shared_bytes: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
        );
    }
    newer {
        cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
        cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
        cuGraphInstantiate_v2(
            executable: *mut CUgraphExec, graph: CUgraph, culprit: *mut CUgraphNode, log: *mut c_char, len: usize
        );
        cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong);
        cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
        cuGraphDestroy(graph: CUgraph);
        cuGraphExecDestroy(executable: CUgraphExec);
    }
}

impl Functions {
    pub(crate) fn check(&self, function: &str, status: CUresult) -> Result<()> {
        let kind = match status {
            CUDA_SUCCESS => return Ok(()),
            CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        };
        let mut name = null();
        // SAFETY: `cuGetErrorName` sets `name` to a static string, or to null.
        unsafe {
            _ = self.cuGetErrorName.get().map(|get| get(status, &raw mut name));
            Err(failure(kind, function, status, name))
        }
    }
}
