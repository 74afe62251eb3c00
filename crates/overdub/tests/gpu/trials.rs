//! Fast paths that are wrong on a device, and are dropped at their first use.

use std::env;
use std::process::Command;

use overdub::gpu::Target;
use overdub::gpu::driver::{self, Driver, Interpreter, Program};
use overdub::ops::{self, Attend};
use overdub::prelude::*;
use overdub::random::{self, Generator};

type Buffer = <Interpreter as Driver>::Buffer;

/// An H100 whose compiler is faulty: any kernel whose source has this text writes nothing.
struct Faulty(&'static str);

impl Driver for Faulty {
    type Buffer = Buffer;
    type Kernel = Option<Program>;

    fn name(&self) -> &str {
        "faulty"
    }

    fn description(&self) -> String {
        format!("a test's GPU that mistreats {}", self.0)
    }

    fn target(&self) -> Target {
        Target::cuda(90)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Interpreter::default().allocate(bytes)
    }

    fn write(&self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        Interpreter::default().write(buffer, bytes)
    }

    fn read(&self, buffer: &Buffer, start: usize, bytes: &mut [u8]) -> Result<()> {
        Interpreter::default().read(buffer, start, bytes)
    }

    fn compile(&self, program: &Program) -> Result<Self::Kernel> {
        let source = program.cuda_c();
        let (_, body) = source.split_once("_kernel(").unwrap();
        Ok((!body.contains(self.0)).then(|| program.clone()))
    }

    fn launch(
        &self,
        kernel: &Self::Kernel,
        buffers: &[(&Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()> {
        kernel
            .iter()
            .try_for_each(|program| Interpreter::default().launch(program, buffers, parameters))
    }
}

/// Uses vectors, shuffles, conversions, tables and tensor cores.
fn work(x: &Tensor) -> Result<Tensor> {
    let half = x.cast(DType::BF16)?;
    let mixed = ops::attention(&half, &half, &half, None, &Attend::new())?.promoted()?;
    ops::concat([(&mixed + x)?.softmax(1)?, mixed, x.clone()], 0)
}

#[test]
fn a_wrong_path_is_dropped_with_its_reason_and_the_results_stay_right() -> Result<()> {
    // What is dropped is noted in the cache folder, so the test runs again with a folder of its own.
    if env::var_os("OVERDUB_TEST_STEP").is_none() {
        let (cache, mut command) = (tempfile::tempdir()?, Command::new(env::current_exe()?));
        command
            .arg("trials::")
            .env("OVERDUB_TEST_STEP", "0")
            .env("OVERDUB_CACHE_DIR", cache.path());
        let output = String::from_utf8(command.output()?.stdout).unwrap();
        assert!(output.contains("ok. 1 passed"), "{output}");
        return Ok(());
    }
    let x = Generator::new(0).scope(|| random::normal([40, 32], DType::F32))?;
    let expected = work(&x)?;
    for (text, path) in [
        ("Words<4>*", Some("vector loads and stores")),
        ("__shfl_xor_sync", Some("shuffles within a subgroup")),
        ("pack_f16", Some("instructions that convert 16-bit floats")),
        (".members[", Some("many tensors in one launch")),
        ("multiply_bf16", Some("fused attention of bf16 on tensor cores")),
        ("nothing at all", None),
    ] {
        let device = driver::device(Faulty(text));
        let error = (work(&x.to(&device)?)?.to(&Device::cpu()) - &expected)?.abs()?.max(..)?;
        assert!(error.item::<f32>()? < 0.05, "without {text}, it is off by {error}");
        let dropped = device.dropped_paths();
        assert_eq!(dropped.is_empty(), path.is_none(), "{dropped:?}");
        if let Some(path) = path {
            let found = dropped.iter().find(|dropped| dropped.name == path);
            assert!(
                found.is_some_and(|found| found.reason.contains("on the plain path")),
                "{dropped:?}"
            );
            // Another process would learn of it in the same way, without running anything.
            assert_eq!(driver::device(Faulty(text)).dropped_paths(), dropped);
        }
    }
    Ok(())
}
