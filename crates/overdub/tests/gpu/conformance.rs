//! The built-in kernels, against the CPU and through other compilers.

use naga::back::msl;
use naga::valid::{ValidationFlags, Validator};
use overdub::conformance::{self, Verdict};
use overdub::context::{Call, Context, Outputs};
use overdub::gpu::driver::Interpreter;
use overdub::gpu::{self, Language, Target};
use overdub::prelude::*;
use overdub::{Error, ErrorKind};

use crate::spy::Spy;

/// Every case must pass, but those of one type, which must be refused.
pub(crate) fn assert_conforms(device: &Device, lacking: Option<DType>) {
    let is_wrong = |outcome: &conformance::Outcome| {
        outcome.verdict
            != if Some(outcome.dtype) == lacking { Verdict::Lacking } else { Verdict::Passed }
    };
    let faults = Vec::from_iter(
        conformance::run(device).filter(is_wrong).map(|outcome| outcome.to_string()),
    );
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert_eq!(device.dropped_paths(), []);
}

#[test]
#[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
fn a_real_driver_conforms() {
    let device = crate::gpu();
    let has_f64 = Tensor::zeros([], DType::F64).and_then(|x| x.to(&device)).is_ok();
    assert_conforms(&device, Some(DType::F64).filter(|_| !has_f64));
}

#[test]
fn cases_that_run_in_parallel_pass_and_keep_their_order() {
    let outcomes = conformance::run_in_parallel(&gpu::driver::device(Interpreter::default()));
    assert_eq!(
        Vec::from_iter(outcomes.iter().map(ToString::to_string)),
        Vec::from_iter(conformance::run(&Device::cpu()).map(|outcome| outcome.to_string()))
    );
}

#[test]
fn cases_that_run_in_parallel_have_the_callers_contexts() {
    struct Refuse;
    impl Context for Refuse {
        fn intercept(&self, _: Call<'_>) -> Result<Outputs> {
            Err(Error::new(ErrorKind::Unsupported, "no op may run"))
        }
    }
    let outcomes = within(Refuse, || conformance::run_in_parallel(&Device::cpu()));
    assert!(outcomes.iter().all(|outcome| outcome.verdict != Verdict::Passed));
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
