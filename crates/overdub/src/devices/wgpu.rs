//! The GPUs that Metal or Vulkan offers.

use overdub_wgpu::Adapter;

use super::Candidate;

pub(super) fn gpus() -> Vec<Candidate> {
    let candidate = |adapter: &'static Adapter| {
        let mut candidate =
            Candidate::new(adapter.name(), adapter.description(), || adapter.open());
        candidate.info.is_software = adapter.is_software();
        candidate
    };
    let advice = "no Vulkan or Metal driver offers a GPU; install your GPU's, such as Debian's mesa-vulkan-drivers";
    match overdub_wgpu::adapters() {
        [] => vec![Candidate::absent("wgpu", advice.into())],
        adapters => adapters.iter().map(candidate).collect(),
    }
}
