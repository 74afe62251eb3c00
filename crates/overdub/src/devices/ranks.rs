//! Giving each rank on a host a GPU of its own.

use super::{EXTENSIONS, device, gpus};
use crate::distributed::World;
use crate::{Device, Result, ensure};

/// Returns this rank's device of the given name. `cuda` or `wgpu` without a number gives each rank
/// on a host a different GPU, and is an error if there are too few. All ranks must call this
/// together.
pub fn device_for(world: &World, name: &str) -> Result<Device> {
    let extension = name.to_ascii_lowercase();
    if !EXTENSIONS.contains(&&*extension) {
        return device(name);
    }
    // A launcher may have shown each rank only the GPUs that are its own.
    let visible = std::env::var_os("CUDA_VISIBLE_DEVICES").filter(|_| extension == "cuda");
    let views = world.gather(visible.unwrap_or_default().as_encoded_bytes())?;
    let (place, rivals) = place(world.rank(), world.neighbors(), &views);
    let mut all = gpus(&extension);
    if all.iter().any(|gpu| !gpu.info.is_software) {
        all.retain(|gpu| !gpu.info.is_software);
    }
    if all.len() < rivals {
        // If there is no usable GPU at all, this error explains why.
        device(&format!("{extension}:0"))?;
    }
    ensure!(
        rivals <= all.len(),
        Device,
        "{rivals} ranks on this host would share {} of {extension}'s GPUs; start one rank for each \
         GPU, or use the device `cpu`",
        all.len()
    );
    device(&all.get(place).map_or(format!("{extension}:0"), |gpu| gpu.info.name.clone()))
}

/// Like [`best_device`](crate::best_device), for a rank. It picks the kind of device that is best
/// for rank 0, and assigns one as [`device`](crate::distributed::device) does. All ranks must call
/// this together.
pub fn best_device_for(world: &World) -> Result<Device> {
    if world.size() == 1 {
        return Ok(super::best_device());
    }
    let best = (world.rank() == 0).then(super::best_device);
    let kind = best.as_ref().and_then(|best| best.name().split(':').next()).unwrap_or_default();
    device_for(world, &String::from_utf8_lossy(&world.gather(kind.as_bytes())?[0]))
}

/// Returns a rank's index among the ranks on its host that see the same GPUs, and how many those
/// are.
fn place(rank: usize, neighbors: &[usize], views: &[Vec<u8>]) -> (usize, usize) {
    let rivals = neighbors.iter().filter(|&&other| views[other] == views[rank]);
    (rivals.clone().filter(|&&other| other < rank).count(), rivals.count())
}

#[test]
fn ranks_that_see_the_same_gpus_take_them_in_turn() {
    let views = |all: [&str; 4]| all.map(|view| view.as_bytes().to_vec());
    assert_eq!(place(3, &[1, 3], &views([""; 4])), (1, 2));
    assert_eq!(place(2, &[0, 1, 2, 3], &views(["0", "1", "2", "3"])), (0, 1));
    assert_eq!(place(2, &[0, 1, 2, 3], &views(["0,1", "0,1", "2,3", "2,3"])), (0, 2));
}
