//! A back end from outside the library that runs only the primitives, on memory of its own.
//! On it, every composite takes its decomposition.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use overdub::backend::{Backend, Storage, Task};
use overdub::op::{self, *};
use overdub::prelude::*;

#[derive(Default)]
pub(crate) struct Toy {
    pub(crate) uploads: Arc<AtomicUsize>,
}

pub(crate) fn device() -> Device {
    Device::new(Toy::default())
}

fn bytes(storage: &Storage) -> &[u8] {
    storage.data::<Vec<u8>>().unwrap()
}

/// It declines even the primitives that have parts.
fn is_primitive(op: &dyn Op) -> bool {
    match op.primitive() {
        None | Some(Primitive::Unary(Unary::Relu) | Primitive::Binary(Binary::Gate)) => false,
        Some(Primitive::Reduce(op)) => op.reduction != Reduction::Prod,
        Some(_) => true,
    }
}

impl Backend for Toy {
    fn name(&self) -> &str {
        "toy"
    }

    fn upload(&self, device: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        self.uploads.fetch_add(1, Ordering::Relaxed);
        Ok(Storage::new(device, dtype, bytes.len() / dtype.size(), bytes.to_vec()))
    }

    fn download(&self, storage: &Storage, elements: Range<usize>, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&bytes(storage)[elements.start * storage.dtype().size()..][..to.len()]);
        Ok(())
    }

    /// Borrows the CPU's arithmetic, since only the seam is under test here.
    fn run(&self, task: &mut Task<'_>) -> Result<Option<Outputs>> {
        let spec = &task.specs()[0];
        let result = match task.op().downcast_ref::<Full>() {
            Some(full) => Tensor::full(spec.shape(), full.value, spec.dtype())?,
            None if is_primitive(task.op()) => {
                let inputs: Vec<_> =
                    task.inputs().iter().map(|x| x.to(&Device::cpu())).collect::<Result<_>>()?;
                op::apply(task.op(), &inputs.iter().collect::<Vec<_>>())?.one()?
            }
            None => return Ok(None),
        };
        let storage = Storage::new(spec.device(), spec.dtype(), result.len(), result.to_bytes()?);
        Ok(Some(storage.into_tensor(spec.shape())?.into()))
    }
}
