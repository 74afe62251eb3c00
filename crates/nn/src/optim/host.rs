//! Numbers that stay on the host, but that a graph must take anew at each call.

use std::sync::Arc;

use overdub_core::adapt::Walk;
use overdub_core::context::TraceOrigin;
use overdub_core::{Adapt, DType, Error, ErrorKind, Result, Tensor, ensure};

/// Host numbers that [`Adapt`] exposes as a tensor, so that changing them causes no recompilation.
///
/// That tensor holds their bytes, which every device can store and no cast rounds.
#[derive(Clone, Debug)]
pub(super) enum OnHost<const N: usize> {
    Known([f64; N]),
    /// A placeholder, while a step is being captured.
    Traced(Tensor),
}

impl<const N: usize> OnHost<N> {
    pub(super) fn from_tensor(bytes: &Tensor) -> Result<Self> {
        let has_numbers = !bytes.storage().is_placeholder()
            && bytes.dtype() == DType::U8
            && bytes.len() == size_of::<[f64; N]>();
        if !has_numbers {
            return Ok(Self::Traced(bytes.clone()));
        }
        let bytes = bytes.to_bytes()?;
        let numbers = bytes.as_chunks().0;
        Ok(Self::Known(std::array::from_fn(|index| f64::from_le_bytes(numbers[index]))))
    }

    pub(super) fn to_tensor(&self) -> Result<Tensor> {
        match self {
            Self::Known(numbers) => {
                let bytes = numbers.map(f64::to_le_bytes);
                Tensor::from_bytes(bytes.as_flattened(), DType::U8, [size_of_val(&bytes)])
            }
            Self::Traced(bytes) => Ok(bytes.clone()),
        }
    }

    pub(super) fn known(&self) -> Option<[f64; N]> {
        if let Self::Known(numbers) = self { Some(*numbers) } else { None }
    }

    pub(super) fn read(&self) -> Result<[f64; N]> {
        let message = "an optimiser's numbers have no value while its step is being captured";
        self.known().ok_or_else(|| Error::new(ErrorKind::Captured, message))
    }
}

impl<const N: usize> Default for OnHost<N> {
    fn default() -> Self {
        Self::Known([0.0; N])
    }
}

impl<const N: usize> Adapt for OnHost<N> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        Self::from_tensor(&walk.inner(&self.to_tensor()?)?)
    }
}

/// Records where a value that changes at each step was created, to tell whether a captured function
/// closes over it. Clones and copies of the value share its lineage.
#[derive(Clone, Debug, Default)]
pub(super) struct Lineage(Arc<TraceOrigin>);

impl Lineage {
    /// Refuses to step a value that a captured function closes over, or a clone of one. Every run of the
    /// graph would start again from what that value is now.
    pub(super) fn check(&self, what: &str, is_argument: bool) -> Result<()> {
        ensure!(
            is_argument || !self.0.is_outside(),
            Captured,
            "{what} comes from outside the captured function, so each call would repeat the same step; \
             make it part of the state that `compile_mut` is given"
        );
        Ok(())
    }
}

impl Adapt for Lineage {
    fn rebuild(&self, _: &mut Walk<'_>) -> Result<Self> {
        Ok(self.clone())
    }
}
