//! Compiling CUDA C with NVRTC, and keeping the results on disk.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::ptr::null;

use overdub_core::{Error, ErrorKind, Result};
use overdub_files::CacheFile;

use crate::bindings::nvrtc::{Functions, nvrtcProgram, nvrtcResult};
use crate::bindings::{Symbol, call, output, text};
use crate::discovery::{Loaded, Version};

/// NVRTC, set up for one generation of GPU.
#[derive(Clone, Copy)]
pub(crate) struct Compiler<'a> {
    nvrtc: &'a Loaded<Functions>,
    /// The compute capability that it compiles for, which may be older than the GPU's.
    generation: u32,
    /// Whether it makes machine code, and not PTX for the driver to finish.
    makes_cubins: bool,
}

/// Returns the compute capabilities that NVRTC compiles for. Before 11.2 it can't be asked, so a
/// table is used.
fn generations(nvrtc: &Loaded<Functions>) -> Vec<u32> {
    // SAFETY: The first call writes a count, and the second writes that many integers.
    let asked = unsafe {
        output(|count| call!(nvrtc, nvrtcGetNumSupportedArchs(count))).and_then(|count| {
            let mut all = vec![0; usize::try_from(count).unwrap_or_default()];
            call!(nvrtc, nvrtcGetSupportedArchs(all.as_mut_ptr())).map(|()| all)
        })
    };
    let known: &[c_int] = match nvrtc.version.major {
        ..10 => &[30, 35, 50, 52, 60, 61, 70],
        10 => &[30, 35, 50, 52, 60, 61, 70, 75],
        _ => &[35, 50, 52, 60, 61, 70, 75, 80],
    };
    asked.as_deref().unwrap_or(known).iter().map(|generation| generation.cast_unsigned()).collect()
}

impl<'a> Compiler<'a> {
    /// Chooses between cubins and PTX for a GPU. A cubin runs on later GPUs of its own family,
    /// under any driver of NVRTC's major version. PTX runs on any later GPU, but a driver refuses
    /// PTX that is newer than itself.
    pub(crate) fn new(
        nvrtc: &'a Loaded<Functions>,
        driver: Option<Version>,
        gpu: u32,
    ) -> Result<Self> {
        let (version, major, minor) = (nvrtc.version, gpu / 10, gpu % 10);
        let refusal = |cause: String| {
            Error::new(
                ErrorKind::Device,
                format!("NVRTC {version} {cause} a GPU of generation {major}.{minor}"),
            )
        };
        let generation =
            generations(nvrtc).into_iter().filter(|&generation| generation <= gpu).max();
        let generation = generation.ok_or_else(|| refusal("is too new for".into()))?;
        let has_cubins = nvrtc.nvrtcGetCUBINSize.is_present() && nvrtc.nvrtcGetCUBIN.is_present();
        let makes_cubins = match driver.filter(|&driver| driver < version) {
            None => has_cubins && generation == gpu,
            Some(_) if has_cubins && generation / 10 == major => true,
            Some(driver) => {
                return Err(refusal(format!(
                    "is newer than the driver, which runs CUDA {driver}, and has no cubins for"
                )));
            }
        };
        Ok(Self { nvrtc, generation, makes_cubins })
    }

    pub(crate) fn generation(&self) -> u32 {
        self.generation
    }

    pub(crate) fn version(&self) -> Version {
        self.nvrtc.version
    }

    fn option(&self) -> String {
        format!(
            "--gpu-architecture={}_{}",
            if self.makes_cubins { "sm" } else { "compute" },
            self.generation
        )
    }

    /// Returns the cubin or PTX for `source`, from the disk cache if it is there. The cache file's
    /// heading has the whole source, so no two kernels can be confused.
    pub(crate) fn cached(&self, source: &str) -> Result<Vec<u8>> {
        let (version, option) = (self.version(), self.option());
        let heading = format!("Overdub CUDA kernel, format 1; NVRTC {version}; {option}\n{source}");
        let file = CacheFile::new("cuda/*.bin", heading);
        // A failure to write the file is ignored, since it only costs a recompilation.
        file.read().map_or_else(|| self.compile(source).inspect(|image| _ = file.write(image)), Ok)
    }

    pub(crate) fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let c_string =
            |text: &str| CString::new(text).map_err(|error| Error::new(ErrorKind::Invalid, error));
        let (nvrtc, source, option) = (self.nvrtc, c_string(source)?, c_string(&self.option())?);
        let mut options = vec![option.as_ptr(), c"--disable-warnings".as_ptr()];
        // The kernels need C++11, which is a default only from NVRTC 12 on.
        options.extend((nvrtc.version.major < 12).then_some(c"--std=c++11".as_ptr()));
        // SAFETY: The strings outlive the program, which is destroyed once, after its last use.
        unsafe {
            let mut program = output(|program| {
                call!(
                    nvrtc,
                    nvrtcCreateProgram(
                        program,
                        source.as_ptr(),
                        c"kernel.cu".as_ptr(),
                        0,
                        null(),
                        null()
                    )
                )
            })?;
            let image = match call!(
                nvrtc,
                nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr())
            ) {
                Ok(()) if self.makes_cubins => {
                    self.fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
                }
                Ok(()) => self.fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
                Err(error) => {
                    let log =
                        self.fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog);
                    let (log, version) = (text(&log.unwrap_or_default()), self.version());
                    let cause = log.lines().next().map_or_else(|| error.to_string(), Into::into);
                    Err(Error::new(
                        ErrorKind::Device,
                        format!("NVRTC {version} could not compile a kernel: {cause}"),
                    ))
                }
            };
            _ = call!(nvrtc, nvrtcDestroyProgram(&raw mut program));
            image
        }
    }

    /// # Safety
    /// The program must be alive, and `get` must write as many bytes as `size` says.
    unsafe fn fetch(
        &self,
        program: nvrtcProgram,
        size: Symbol<unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult>,
        get: Symbol<unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult>,
    ) -> Result<Vec<u8>> {
        // SAFETY: The caller guarantees that the program is alive, and that `size` and `get` agree.
        unsafe {
            let mut bytes =
                vec![0u8; output(|len| self.nvrtc.check(size.name, size.get()?(program, len)))?];
            self.nvrtc.check(get.name, get.get()?(program, bytes.as_mut_ptr().cast()))?;
            Ok(bytes)
        }
    }
}
