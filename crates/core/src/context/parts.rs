//! Listing the ops that a composite is made of, without running any.

use std::sync::{Mutex, PoisonError};

use super::{Call, Context, Outputs};
use crate::Result;
use crate::backend::Storage;
use crate::op::Op;

/// A context that decomposes each op down to primitives, and returns placeholders as their results.
#[derive(Default)]
pub(super) struct Parts(Mutex<Vec<Box<dyn Op>>>);

impl Parts {
    /// Takes the list of every op that the context has seen, including composites.
    pub(super) fn take(&self) -> Vec<Box<dyn Op>> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Context for Parts {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(call.op().to_owned());
        match call.decompose()? {
            Some(outputs) => Ok(outputs),
            None => call.specs().iter().map(|spec| Storage::placeholder(spec, ())).collect(),
        }
    }
}
