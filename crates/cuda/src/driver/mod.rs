//! One GPU, as the shared runtime drives it.
#![allow(unsafe_code)]

mod graphs;
mod staging;
mod stream;

use std::ffi::{CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, Mutex};

use graphs::Graphs;
use overdub_core::op::Outputs;
use overdub_core::{DType, Error, ErrorKind, Result, Tensor};
use overdub_gpu::Target;
use overdub_gpu::driver::{Driver, Offer, Program, Recorder, Settings};
use staging::Staging;
pub(crate) use stream::{Buffer, Stream};

use crate::bindings::cuda::CUfunction;
use crate::bindings::{call, output};
use crate::blas::Blas;
use crate::compiler::Compiler;
use crate::dnn::Dnn;
use crate::{Gpu, Nccl, lock};

pub(crate) struct Cuda {
    gpu: &'static Gpu,
    stream: Arc<Stream>,
    compiler: Compiler<'static>,
    staging: Mutex<Staging>,
    graphs: Option<Graphs>,
    pub(crate) blas: Option<Arc<Blas>>,
    pub(crate) dnn: Option<Arc<Dnn>>,
}

/// A loaded kernel. Its module is never unloaded.
pub(crate) struct Kernel {
    function: CUfunction,
    group_size: u32,
    /// The number of pointers in each argument after the parameters.
    arguments: Vec<usize>,
}

impl Cuda {
    pub(crate) fn new(
        gpu: &'static Gpu,
        stream: &Arc<Stream>,
        compiler: Compiler<'static>,
    ) -> Self {
        let (graphs, stream) = (Graphs::new(stream), Arc::clone(stream));
        Self { gpu, stream, compiler, staging: Mutex::default(), graphs, blas: None, dnn: None }
    }
}

impl Driver for Cuda {
    type Buffer = Buffer;
    type Kernel = Kernel;

    fn name(&self) -> &str {
        self.gpu.name()
    }

    fn description(&self) -> String {
        self.gpu.description()
    }

    /// An NVRTC that is older than the GPU lacks some of its instructions.
    fn target(&self) -> Target {
        let mut target = Target::cuda(self.gpu.generation);
        let is_current = self.compiler.generation() >= self.gpu.generation.min(80);
        target.has_half_conversions &= is_current;
        target.has_tensor_cores &= is_current && self.compiler.version().major >= 11;
        target
    }

    /// Tensor cores take `bf16` from Ampere on, and it is the libraries that use them.
    fn has_fast_bf16(&self) -> bool {
        self.gpu.generation >= 80
            && self.blas.as_ref().is_some_and(|blas| blas.has_bf16())
            && self.dnn.as_ref().is_some_and(|dnn| dnn.has_bf16())
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.stream.allocate(bytes)
    }

    fn write(&self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        let _guard = self.stream.outside_capture();
        self.stream.current(|| lock(&self.staging).upload(&self.stream, buffer.address, bytes))
    }

    fn read(&self, buffer: &Buffer, start: usize, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            Ok(())
        } else {
            self.stream.read(buffer.address + start as u64, bytes)
        }
    }

    fn compile(&self, program: &Program) -> Result<Kernel> {
        let (api, image) = (self.stream.api, self.compiler.cached(&program.cuda_c())?);
        let name = CString::new(program.cuda_name()).expect("it is an identifier");
        // SAFETY: The image is complete, as NVRTC made it, and each call writes one handle.
        let function = self.stream.current(|| unsafe {
            let module = output(|out| call!(api, cuModuleLoadData(out, image.as_ptr().cast())))?;
            output(|out| call!(api, cuModuleGetFunction(out, module, name.as_ptr())))
        });
        let explained = |error: Error| {
            let (driver, nvrtc) = (self.gpu.driver.version, self.compiler.version());
            let what =
                format!("the driver, for CUDA {driver}, rejected a module from NVRTC {nvrtc}");
            Error::new(error.kind(), format!("{what}: {error}"))
        };
        Ok(Kernel {
            function: function.map_err(explained)?,
            group_size: program.group_size() as u32,
            arguments: program.cuda_arguments().collect(),
        })
    }

    fn launch(
        &self,
        kernel: &Kernel,
        buffers: &[(&Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()> {
        let (stream, &Kernel { function, group_size, .. }) = (&self.stream, kernel);
        let addresses = Vec::from_iter(buffers.iter().map(|(buffer, _)| buffer.address));
        let (mut arguments, mut rest) =
            (vec![parameters.as_ptr().cast::<c_void>()], &addresses[..]);
        for &count in &kernel.arguments {
            arguments.push(rest.as_ptr().cast());
            rest = &rest[count..];
        }
        let (groups, arguments) = (parameters[0], arguments.as_mut_ptr().cast());
        // SAFETY: These are the arguments that `Program::cuda_c` declares, and the call only copies them.
        stream.current(|| unsafe {
            call!(
                stream.api,
                cuLaunchKernel(
                    function,
                    groups,
                    1,
                    1,
                    group_size,
                    1,
                    1,
                    0,
                    stream.handle,
                    arguments,
                    null_mut()
                )
            )
        })
    }

    fn accept(&self, offer: &Offer<'_, Self>) -> Result<Option<Outputs>> {
        if let Some(nccl) = offer.op().downcast_ref::<Nccl>() {
            return nccl.accept(offer).map(Some);
        }
        let is_empty = offer.inputs().iter().any(|x| x.is_empty())
            || offer.specs().iter().any(|spec| spec.shape().contains(&0));
        let outcome = match (&self.blas, &self.dnn) {
            _ if is_empty => return Ok(None),
            (Some(blas), _) if Blas::is_product(offer.op()) => {
                blas.accept(offer).map(|y| y.map(Into::into))
            }
            (_, Some(dnn)) => dnn.accept(offer),
            _ => return Ok(None),
        };
        outcome.or_else(|error| match error.kind() {
            ErrorKind::Unsupported => Ok(None),
            // Our own kernels need no copies or workspace, so they may still fit. They round
            // differently, so deterministic mode can't fall back to them.
            ErrorKind::OutOfMemory if !Settings::current().is_deterministic => {
                offer.offer_again();
                Ok(None)
            }
            _ => Err(error),
        })
    }

    fn revision(&self) -> u64 {
        self.dnn.as_ref().map_or(0, |dnn| dnn.revision())
    }

    fn recorder(&self) -> Option<&dyn Recorder<Buffer>> {
        self.graphs.as_ref().map(|graphs| graphs as _)
    }
}

/// Queues a library's call. `call` is given the address of the first element of each of `writes`
/// and `reads`.
pub(crate) fn queue<const W: usize, const R: usize>(
    offer: &Offer<'_, Cuda>,
    writes: [&Tensor; W],
    reads: [&Tensor; R],
    call: impl Fn([*mut c_void; W], [*mut c_void; R]) -> Result<()> + Send + 'static,
) -> Result<()> {
    queue_all(offer, &writes, &reads, move |writes, reads| {
        call(std::array::from_fn(|i| writes[i]), std::array::from_fn(|i| reads[i]))
    })
}

/// Like [`queue`], for a call that has a varying number of operands.
pub(crate) fn queue_all(
    offer: &Offer<'_, Cuda>,
    writes: &[&Tensor],
    reads: &[&Tensor],
    call: impl Fn(&[*mut c_void], &[*mut c_void]) -> Result<()> + Send + 'static,
) -> Result<()> {
    let starts = Vec::from_iter(writes.iter().chain(reads).map(|x| x.offset() * x.dtype().size()));
    let write_count = writes.len();
    offer.queue(writes, reads, move |cuda, buffers| {
        let address = |(buffer, start): (&&Buffer, &usize)| {
            without_provenance_mut(buffer.address as usize + start)
        };
        let addresses = Vec::from_iter(buffers.iter().zip(&starts).map(address));
        let (writes, reads) = addresses.split_at(write_count);
        cuda.stream.current(|| call(writes, reads))
    })
}

/// Returns pointers to `alpha = 1` and `beta = 0`, which make a library overwrite its output. They
/// have the type that `dtype` is accumulated in.
pub(crate) fn overwriting(dtype: DType) -> [*const c_void; 2] {
    static SINGLE: [f32; 2] = [1.0, 0.0];
    static DOUBLE: [f64; 2] = [1.0, 0.0];
    [0, 1].map(|i| {
        if dtype == DType::F64 {
            (&raw const DOUBLE[i]).cast()
        } else {
            (&raw const SINGLE[i]).cast()
        }
    })
}

/// Converts a size to the `i32` that the libraries take, or fails as `Unsupported` if it is too
/// large.
pub(crate) fn int(size: usize) -> Result<i32> {
    size.try_into().map_err(|_| Error::new(ErrorKind::Unsupported, "a size doesn't fit 32 bits"))
}
