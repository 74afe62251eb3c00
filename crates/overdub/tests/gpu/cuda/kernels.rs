//! The emitted CUDA C, through NVIDIA's compiler and on the host.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_uint, c_void};
use std::path::Path;
use std::sync::Mutex;
use std::{env, fs, thread};

use overdub::gpu::driver::{self, Driver, Interpreter, Program};
use overdub::gpu::{Grid, Kernel, Target, kernel, thread};
use overdub::ops::{self, Conv};
use overdub::prelude::*;

use super::machine::{Calls, Machine};
use super::{STEP, assert_agrees, cuda, normal, with_real};
use crate::conformance::assert_conforms;
use crate::{language, vector};

/// A file that gathers the source of each kernel that runs. It starts empty.
fn gathering(path: &'static str) -> &'static str {
    if env::var_os(STEP).is_none() {
        fs::write(path, "").unwrap();
    }
    path
}

/// Every op, and every part of the language.
fn assert_all_run(device: &Device) -> Result<()> {
    assert_conforms(device, None);
    language::all(device)
}

fn assert_compile(gathered: &str, generation: u32, start: &[u8]) -> Result<()> {
    let text = fs::read_to_string(gathered)?;
    let sources = BTreeSet::from_iter(text.split_terminator('\0'));
    assert!(sources.len() > 1000);
    println!("{} kernels", sources.len());
    // Starting a compilation takes longer than most kernels do, so they go in batches.
    let apart = |(number, source): (usize, &&str)| {
        let source = source.replace("_kernel(", &format!("_kernel{number}("));
        format!("namespace n{number} {{\n{source}}}\n")
    };
    let sources = Vec::from_iter(sources.iter().enumerate().map(apart));
    let rest = Mutex::new(sources.chunks(32).map(<[_]>::concat));
    let work = || {
        while let Some(source) = { rest.lock().unwrap().next() } {
            let image = overdub_cuda::compile(&source, generation)
                .unwrap_or_else(|error| panic!("{error}"));
            assert!(image.starts_with(start));
        }
    };
    thread::scope(|scope| (0..overdub::threads()).for_each(|_| _ = scope.spawn(work)));
    let error =
        overdub_cuda::compile("__global__ void kernel() { absent(); }", generation).unwrap_err();
    assert!(error.to_string().contains("\"absent\" is undefined"), "{error}");
    Ok(())
}

/// A driver that runs CUDA C on the host. Each launch has copies of exactly the bytes that are in use, so the
/// sanitizer sees any access beyond them.
struct Host {
    generation: u32,
    compile: unsafe extern "C" fn(*const c_char) -> *const c_void,
    launch: unsafe extern "C" fn(*const c_void, c_uint, c_uint, *const u32, *const *mut u8),
    _simulator: libloading::Library,
}

fn host(generation: u32) -> Device {
    let path = Path::new(&env::var_os("SIMULATED_KERNELS").unwrap()).join("../libsimulator.so");
    // SAFETY: These are the declarations of `simulator/host.h`.
    driver::device(unsafe {
        let simulator = libloading::Library::new(path).unwrap();
        let (compile, launch) =
            (*simulator.get("host_compile").unwrap(), *simulator.get("host_launch").unwrap());
        Host { generation, compile, launch, _simulator: simulator }
    })
}

impl Driver for Host {
    type Buffer = Mutex<Vec<u8>>;
    /// Its address, and the threads of a group.
    type Kernel = (usize, c_uint);

    fn name(&self) -> &str {
        "host"
    }

    fn description(&self) -> String {
        "host".into()
    }

    fn target(&self) -> Target {
        Target::cuda(self.generation)
    }

    fn allocate(&self, bytes: usize) -> Result<Self::Buffer> {
        Interpreter::default().allocate(bytes)
    }

    fn write(&self, buffer: &Self::Buffer, bytes: &[u8]) -> Result<()> {
        Interpreter::default().write(buffer, bytes)
    }

    fn read(&self, buffer: &Self::Buffer, start: usize, bytes: &mut [u8]) -> Result<()> {
        Interpreter::default().read(buffer, start, bytes)
    }

    fn compile(&self, program: &Program) -> Result<Self::Kernel> {
        let source = CString::new(program.cuda_c()).unwrap();
        // SAFETY: It only reads the string.
        let kernel = unsafe { (self.compile)(source.as_ptr()) };
        assert!(!kernel.is_null(), "{source:?}");
        Ok((kernel.expose_provenance(), program.group_size() as c_uint))
    }

    fn launch(
        &self,
        &(kernel, size): &Self::Kernel,
        buffers: &[(&Self::Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()> {
        // A position that failed its check is read as the first, even in an empty tensor.
        let exact = |&(buffer, used): &(&Self::Buffer, usize)| {
            buffer.lock().unwrap()[..if used == 0 { 8 } else { used }].to_vec()
        };
        let mut copies = Vec::from_iter(buffers.iter().map(exact));
        let pointers = Vec::from_iter(copies.iter_mut().map(|copy| copy.as_mut_ptr()));
        let kernel = std::ptr::with_exposed_provenance(kernel);
        // SAFETY: These are the kernel's arguments, and the sanitizer watches what it does with them.
        unsafe {
            (self.launch)(kernel, parameters[0], size, parameters.as_ptr(), pointers.as_ptr())
        };
        buffers.iter().zip(copies).try_for_each(|((buffer, _), copy)| self.write(buffer, &copy))
    }
}

#[kernel]
fn overreach(y: &mut Tensor, x: &Tensor) {
    // SAFETY: There is none, which is the point.
    y[thread()] = unsafe { x[thread() + 1] };
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn every_kernel_matches_the_cpu_under_the_sanitizer_and_compiles_under_nvrtc_11_12_and_13() {
    let sources = gathering(concat!(env!("CARGO_TARGET_TMPDIR"), "/cuda-sources"));
    Machine::default().set("SOURCES", sources).run(|| assert_all_run(&host(90)));
    Machine::whole().set("SOURCES", sources).run(|| {
        assert_all_run(&cuda())?;
        let calls = Calls::take();
        for name in ["gemm", "cudnnConvolutionBackwardFilter"] {
            assert!(calls.count(name) > 4, "{name}");
        }
        Ok(())
    });
    for (folder, generation) in [("cuda11", 80), ("cuda12", 90), ("cuda13", 120)] {
        with_real(&[folder], || assert_compile(sources, generation, b"\x7fELF"));
    }
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda --all downloads"]
fn slow_every_kernel_compiles_under_nvrtc_9() {
    let sources = gathering(concat!(env!("CARGO_TARGET_TMPDIR"), "/cuda-9-sources"));
    let nine =
        Machine::driver(902).nvrtc("a", 902).cublas("a", 902).cudnn("a", 706, 9).set("GPUS", "70");
    nine.set("SOURCES", sources).run(|| assert_all_run(&cuda()));
    Machine::default().set("SOURCES", sources).run(|| assert_all_run(&host(35)));
    with_real(&["cudnn7-cuda9"], || assert_compile(sources, 35, b"//"));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn the_sanitizer_sees_one_element_too_many() {
    let outcome = Machine::default().try_run(|| {
        let x = vector([1f32; 3], &host(90));
        Kernel::new(overreach).launch(Grid::threads(3), &x, &x).map(drop)
    });
    assert!(outcome.unwrap_err().contains("heap-buffer-overflow"));
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn kernels_are_kept_on_disk_unless_they_are_damaged() {
    let compiled = || {
        let inputs = normal([&[2, 3, 6], &[4, 3, 3]], DType::F32);
        let calls = Calls::of(|| {
            assert_agrees(&cuda(), &inputs, |x| ops::conv(&x[0], &x[1], &Conv::new()))
        })?;
        Result::<_>::Ok(calls.count("nvrtcCompileProgram"))
    };
    let machine = Machine::driver(1204).nvrtc("a", 1204);
    machine.run(|| compiled().map(|count| assert!(count > 3)));
    machine.run(|| compiled().map(|count| assert_eq!(count, 0)));
    machine.run(|| {
        let mut files =
            fs::read_dir(Path::new(&env::var_os("OVERDUB_CACHE_DIR").unwrap()).join("cuda"))?;
        let [cut, changed] = [(); 2].map(|()| files.next().unwrap().unwrap().path());
        fs::write(&cut, &fs::read(&cut)?[..200])?;
        fs::write(&changed, fs::read_to_string(&changed)?.replace("sm 90", "sm 91"))?;
        compiled().map(|count| assert_eq!(count, 2))
    });
}
