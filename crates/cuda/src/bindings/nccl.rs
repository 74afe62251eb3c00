//! Collectives between GPUs, from `nccl.h`.

use std::ffi::{c_char, c_int, c_void};

use overdub_core::{ErrorKind, Result};

use super::{Handle, failure};

/// The identifier by which the ranks find each other. It is passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub(crate) [u8; 128]);

interface! {
    status ncclResult_t;
    types {
        ncclResult_t = c_int;
        ncclDataType_t = c_int;
        ncclRedOp_t = c_int;
        ncclUniqueId = UniqueId;
        ncclComm_t = Handle;
        cudaStream_t = Handle;
    }
    constants {
        ncclSuccess: ncclResult_t = 0;
        ncclSum: ncclRedOp_t = 0;
        ncclInt64: ncclDataType_t = 4;
        ncclFloat32: ncclDataType_t = 7;
        ncclFloat64: ncclDataType_t = 8;
    }
    functions {
        ncclGetVersion(version: *mut c_int);
        ncclGetErrorString(status: ncclResult_t) -> *const c_char;
        ncclGetUniqueId(id: *mut ncclUniqueId);
        ncclCommInitRank(ranks: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int);
        ncclAllReduce(
            from: *const c_void, to: *mut c_void, count: usize, dtype: ncclDataType_t,
            operation: ncclRedOp_t, ranks: ncclComm_t, stream: cudaStream_t
        );
    }
    newer {}
}

impl Functions {
    pub(crate) fn check(&self, function: &str, status: ncclResult_t) -> Result<()> {
        if status == ncclSuccess {
            return Ok(());
        }
        // SAFETY: `ncclGetErrorString` returns a static string for any status.
        unsafe {
            let name = self.ncclGetErrorString.get()?(status);
            Err(failure(ErrorKind::Device, function, status, name))
        }
    }
}
