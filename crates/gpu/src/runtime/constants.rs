//! Scalars from the host, such as the 2 in `x * 2`. Each value is uploaded once, and costs no launch.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use overdub_core::backend::Storage;
use overdub_core::op::Full;
use overdub_core::{DType, Device, Result, Tensor};

use super::pool::Pooled;
use super::{Memory, Runtime, lock};
use crate::driver::Driver;

/// The most values that are kept. A learning rate, for one, is new at each step.
const MAX_CONSTANTS: usize = 1024;

/// Buffers that each hold one element, by its bytes. All storage of one buffer has the same id, so
/// that a replay needn't copy in a value that it already has.
pub(super) type Constants<B> = Mutex<HashMap<Vec<u8>, (Arc<Pooled<B>>, u64)>>;

impl<D: Driver> Runtime<D> {
    /// Returns storage for one element, which is never overwritten.
    pub(super) fn constant(&self, device: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        let known = lock(&self.constants).get(bytes).cloned();
        let memory = match known {
            Some((buffer, id)) => Memory { id, ..Memory::new(buffer) },
            None => {
                let memory = Memory::new(Arc::new(self.uploaded(bytes)?));
                let mut constants = lock(&self.constants);
                if constants.len() == MAX_CONSTANTS {
                    constants.clear();
                }
                constants.insert(bytes.to_vec(), (Arc::clone(&memory.buffer), memory.id));
                memory
            }
        };
        Ok(Storage::new(device, dtype, 1, Memory { is_constant: true, ..memory }))
    }

    /// Returns a constant tensor as a broadcast view, which takes the memory of one element.
    pub(super) fn full(&self, Full { value, spec, .. }: &Full) -> Result<Tensor> {
        let (device, dtype, shape) = (spec.device(), spec.dtype(), spec.shape());
        self.expect_dtype(device, dtype)?;
        let bytes = Tensor::full([], *value, dtype)?.to_bytes()?;
        self.constant(device, dtype, &bytes)?.into_view(shape, &vec![0; shape.len()], 0)
    }
}
