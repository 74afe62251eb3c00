//! The machine code that NVIDIA's compiler makes of our kernels, mostly for an H100.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use overdub::gpu::Target;
use overdub::prelude::*;
use overdub::workloads::Workload;

use super::{downloaded, with_real};
use crate::spy::Spy;

/// A kernel that is bound to a buffer this large is limited by the speed of memory.
const LARGE_BYTES: usize = 1 << 20;

struct Compiled {
    name: String,
    is_large: bool,
    sass: String,
    /// Such as `REG:32 STACK:0 SHARED:0 LOCAL:0`.
    resources: String,
}

/// Compiles each kernel that a workload launches once it has settled.
fn kernels_of(generation: u32, workload: &Workload) -> Result<Vec<Compiled>> {
    let (spy, cubin) = (Spy::idle(Target::cuda(generation)), tempfile::NamedTempFile::new()?);
    let mut step = workload.on(&spy.device())?;
    (0..2).try_for_each(|_| step().map(drop))?;
    spy.log().launches.clear();
    step()?;
    let log = spy.log();
    let mut largest = BTreeMap::new();
    for &(kernel, bytes) in &log.launches {
        largest.entry(kernel).and_modify(|most| *most = bytes.max(*most)).or_insert(bytes);
    }
    let tools = downloaded("disassembler").join("nvidia/cu13/bin");
    let dump = |option| {
        let mut command = Command::new(tools.join("cuobjdump"));
        let output = command.env("PATH", &tools).arg(option).arg(cubin.path()).output()?;
        assert!(output.status.success(), "{output:?}");
        Result::<_>::Ok(String::from_utf8(output.stdout).unwrap())
    };
    // cuBLAS and cuDNN run the products.
    let programs = largest.into_iter().map(|(kernel, bytes)| (&log.programs[kernel], bytes));
    let ours =
        programs.filter(|(program, _)| !["matmul", "conv", "fused"].contains(&program.name()));
    ours.map(|(program, bytes)| {
        fs::write(&cubin, overdub_cuda::compile(&program.cuda_c(), generation)?)?;
        let (name, sass, resources) =
            (format!("{} in {workload}", program.name()), dump("-sass")?, dump("-res-usage")?);
        let resources = resources[resources.find("REG:").unwrap()..].trim().to_owned();
        Ok(Compiled { name, is_large: bytes >= LARGE_BYTES, sass, resources })
    })
    .collect()
}

#[track_caller]
fn assert_never_spills(Compiled { name, resources, .. }: &Compiled) {
    assert!(
        resources.contains(" STACK:0 ") && resources.contains(" LOCAL:0 "),
        "{name}: {resources}"
    );
}

#[test]
#[ignore = "needs what tools/get-cuda downloads"]
fn memory_bound_kernels_load_16_bytes_at_once_and_never_spill() {
    with_real(&["cuda12"], || {
        let ops = [
            "add",
            "gelu",
            "layer-norm",
            "rms-norm",
            "batch-norm",
            "softmax",
            "cross-entropy",
            "adamw",
        ];
        for (name, dtype) in
            ops.into_iter().flat_map(|name| [(name, DType::F32), (name, DType::BF16)])
        {
            let kernels =
                kernels_of(90, &Workload::new(name)?.training(name != "adamw").dtype(dtype))?;
            kernels.iter().for_each(assert_never_spills);
            let large = Vec::from_iter(kernels.iter().filter(|kernel| kernel.is_large));
            assert!(!large.is_empty(), "{name}");
            for kernel in large {
                assert!(kernel.sass.contains("LDG.E.128"), "{}: {}", kernel.name, kernel.sass);
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs what tools/get-cuda downloads"]
fn attention_uses_tensor_cores_and_never_spills() {
    with_real(&["cuda12"], || {
        for (features, dtype) in [
            (64, DType::BF16),
            (80, DType::F16),
            (96, DType::BF16),
            (128, DType::BF16),
            (64, DType::F32),
            (128, DType::F32),
        ] {
            let workload = Workload::new("attention")?.size("features", features)?;
            let kernels = kernels_of(90, &workload.training(true).dtype(dtype))?;
            assert_eq!(kernels.len(), 3);
            for kernel in kernels {
                assert_never_spills(&kernel);
                assert_eq!(
                    kernel.sass.contains("HMMA.16816.F32"),
                    dtype.is_half(),
                    "{}",
                    kernel.name
                );
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs what tools/get-cuda downloads"]
fn the_fused_kernels_of_whole_steps_never_spill() {
    with_real(&["cuda12"], || {
        let gpt2 =
            Workload::new("gpt2")?.size("batch", 8)?.size("layers", 2)?.size("vocabulary", 8192)?;
        for workload in [gpt2, Workload::new("resnet18")?.size("batch", 32)?] {
            kernels_of(90, &workload.training(true).dtype(DType::BF16))?
                .iter()
                .for_each(assert_never_spills);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs what tools/get-cuda downloads"]
fn older_gpus_use_the_tensor_cores_that_they_have() {
    with_real(&["cuda11"], || {
        for (generation, dtype) in [(75, DType::F16), (75, DType::BF16), (80, DType::BF16)] {
            let kernels = kernels_of(generation, &Workload::new("attention")?.dtype(dtype))?;
            let is_native = generation >= 80 || dtype == DType::F16;
            assert_eq!(kernels[0].sass.contains("HMMA"), is_native, "{generation}, {dtype}");
        }
        Ok(())
    });
}
