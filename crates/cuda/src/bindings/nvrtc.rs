//! The compiler, from `nvrtc.h`.

use std::ffi::{c_char, c_int};
use std::ptr::null;

use overdub_core::{ErrorKind, Result};

use super::{Handle, failure};

interface! {
    status nvrtcResult;
    types {
        nvrtcResult = c_int;
        nvrtcProgram = Handle;
    }
    constants {
        NVRTC_SUCCESS: nvrtcResult = 0;
    }
    functions {
        nvrtcVersion(major: *mut c_int, minor: *mut c_int);
        nvrtcGetErrorString(status: nvrtcResult) -> *const c_char;
        nvrtcCreateProgram(
            program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char
        );
        nvrtcDestroyProgram(program: *mut nvrtcProgram);
        nvrtcCompileProgram(program: nvrtcProgram, option_count: c_int, options: *const *const c_char);
        nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize);
        nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
        nvrtcGetPTXSize(program: nvrtcProgram, bytes: *mut usize);
        nvrtcGetPTX(program: nvrtcProgram, ptx: *mut c_char);
    }
    newer {
        nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize);
        nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
        nvrtcGetNumSupportedArchs(count: *mut c_int);
        nvrtcGetSupportedArchs(generations: *mut c_int);
    }
}

impl Functions {
    pub(crate) fn check(&self, function: &str, status: nvrtcResult) -> Result<()> {
        if status == NVRTC_SUCCESS {
            return Ok(());
        }
        // SAFETY: `nvrtcGetErrorString` returns a static string for any status.
        unsafe {
            let name = self.nvrtcGetErrorString.get().map_or(null(), |get| get(status));
            Err(failure(ErrorKind::Device, function, status, name))
        }
    }
}
