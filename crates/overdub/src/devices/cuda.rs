//! The GPUs that NVIDIA's driver offers.

use overdub_cuda::{Gpu, Report};

use super::{Candidate, DeviceInfo, LibraryInfo};

pub(super) fn gpus() -> Vec<Candidate> {
    let candidate =
        |gpu: &'static Gpu| Candidate::new(gpu.name(), gpu.description(), || gpu.open());
    let all = match overdub_cuda::gpus() {
        Ok(all) => all.iter().map(candidate).collect(),
        Err(error) => vec![Candidate::absent("cuda", error.to_string())],
    };
    all.into_iter().map(|candidate| Candidate { complete, ..candidate }).collect()
}

fn complete(info: &mut DeviceInfo) {
    let gpu = overdub_cuda::gpus().unwrap_or_default().iter().find(|gpu| gpu.name() == info.name);
    let library = |Report { name, found, problem, install }| {
        let (path, version) = found.unzip();
        LibraryInfo { name: name.into(), path, version, problem, install }
    };
    let reports = gpu.map_or_else(overdub_cuda::libraries, Gpu::libraries);
    info.libraries = reports.into_iter().map(library).collect();
    info.searched = overdub_cuda::folders().to_vec();
}
