//! Constant tensors, such as the 2 in `x * 2`. Each value is uploaded once, and costs no launch.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use overdub_core::backend::Storage;
use overdub_core::op::Full;
use overdub_core::{Result, Tensor};

use super::pool::Pooled;
use super::{Memory, Runtime, lock};
use crate::driver::Driver;

/// The most values that are kept. A learning rate, for one, is new at each step.
const MAX_CONSTANTS: usize = 1024;

/// Buffers that each hold one element, by its bytes.
pub(super) type Constants<B> = Mutex<HashMap<Vec<u8>, Arc<Pooled<B>>>>;

impl<D: Driver> Runtime<D> {
    /// Returns a constant tensor as a broadcast view, which takes the memory of one element.
    pub(super) fn full(&self, Full { value, spec, .. }: &Full) -> Result<Tensor> {
        let (device, dtype, shape) = (spec.device(), spec.dtype(), spec.shape());
        self.expect_dtype(device, dtype)?;
        let bytes = Tensor::full([], *value, dtype)?.to_bytes()?;
        let known = lock(&self.constants).get(&bytes).cloned();
        let buffer = match known {
            Some(buffer) => buffer,
            None => {
                let buffer = Arc::new(self.uploaded(&bytes)?);
                let mut constants = lock(&self.constants);
                if constants.len() == MAX_CONSTANTS {
                    constants.clear();
                }
                constants.insert(bytes, Arc::clone(&buffer));
                buffer
            }
        };
        let memory = Memory { is_constant: true, ..Memory::new(buffer) };
        Storage::new(device, dtype, 1, memory).into_view(shape, &vec![0; shape.len()], 0)
    }
}
