//! The built-in kernels, against the CPU and through other compilers.

use std::path::Path;
use std::process::Command;

use naga::back::msl;
use naga::valid::{ValidationFlags, Validator};
use overdub::conformance::{self, Verdict};
use overdub::gpu::driver::Interpreter;
use overdub::gpu::{self, Language, Target};
use overdub::prelude::*;

use crate::spy::Spy;

/// Every case must pass, but those of one type, which must be refused.
fn assert_conforms(device: &Device, lacking: Option<DType>) {
    let is_wrong = |own: &conformance::Outcome| {
        own.verdict != if Some(own.dtype) == lacking { Verdict::Lacking } else { Verdict::Passed }
    };
    let faults =
        Vec::from_iter(conformance::run(device).filter(is_wrong).map(|own| own.to_string()));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn a_real_driver_conforms() {
    let device = crate::gpu();
    let has_f64 = Tensor::zeros([], DType::F64).and_then(|x| x.to(&device)).is_ok();
    assert_conforms(&device, Some(DType::F64).filter(|_| !has_f64));
}

#[test]
fn no_built_in_kernel_leaves_its_tensors_even_with_the_least_limits() {
    let mut target = Target::new(Language::Wgsl);
    (target.has_i64, target.has_f64) = (true, true);
    gpu::checked(|| assert_conforms(&gpu::driver::device(Interpreter::posing_as(target)), None));
}

#[test]
fn every_kernel_but_those_of_f64_translates_to_metal() {
    let mut target = Target::new(Language::Wgsl);
    (target.has_i64, target.has_subgroups, target.max_bindings, target.max_shared_bytes) =
        (true, true, 29, 32 << 10);
    let spy = Spy { inner: Interpreter::posing_as(target), ..Spy::default() };
    assert_conforms(&spy.device(), Some(DType::F64));
    crate::language::all(&spy.device()).unwrap();
    let programs = std::mem::take(&mut spy.log().programs);
    assert!(programs.len() > 500, "{}", programs.len());
    for program in programs {
        let source = program.wgsl();
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        let info =
            Validator::new(ValidationFlags::all(), msl::supported_capabilities()).validate(&module);
        let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        let options = msl::Options { lang_version: (2, 3), ..Default::default() };
        let (metal, translation) =
            msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(
            metal.contains("kernel void") && translation.entry_point_names[0].is_ok(),
            "{source}"
        );
    }
}

/// What CUDA C has beyond C++.
const CUDA_SHIM: &str = "
#include <math.h>
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
extern struct Index { unsigned x; } blockIdx, threadIdx;
void __syncthreads();
unsigned __activemask();
int __ffs(unsigned), __float_as_int(float), atomicAdd(int*, int), atomicMin(int*, int), atomicMax(int*, int);
float __int_as_float(int), atomicAdd(float*, float);
long long __double_as_longlong(double);
double __longlong_as_double(long long);
template <typename T> T __shfl_sync(unsigned, T, int);
template <typename T> T __shfl_xor_sync(unsigned, T, int);
";

#[test]
#[ignore = "needs g++"]
fn every_kernel_is_well_formed_cuda_c() -> Result<()> {
    let mut target = Target::new(Language::Cuda);
    (target.has_i64, target.has_f64, target.has_subgroups, target.max_bindings) =
        (true, true, true, 64);
    let spy = Spy { inner: Interpreter::posing_as(target), ..Spy::default() };
    assert_conforms(&spy.device(), None);
    crate::language::all(&spy.device())?;
    let programs = std::mem::take(&mut spy.log().programs);
    let sources = programs.iter().enumerate().map(|(number, program)| {
        format!(
            "#define kernel kernel{number}\nnamespace n{number} {{\n{}}}\n#undef kernel\n",
            program.cuda_c()
        )
    });
    let [shim, all] =
        ["shim.h", "kernels.cc"].map(|name| Path::new(env!("CARGO_TARGET_TMPDIR")).join(name));
    std::fs::write(&shim, CUDA_SHIM)?;
    std::fs::write(&all, String::from_iter(sources))?;
    let output = Command::new("g++")
        .args(["-fsyntax-only", "-fmax-errors=5", "-include"])
        .args([shim, all])
        .output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
