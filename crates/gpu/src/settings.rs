//! How ops run on a GPU within a scope.

use overdub_core::context::{marked, marker};

#[derive(Clone)]
struct Checked;

#[derive(Clone)]
struct Deterministic;

#[derive(Clone)]
struct Tf32;

#[derive(Clone)]
struct WorkspaceLimit(usize);

/// Runs `body` with every index of every kernel checked, even in `unsafe` blocks and in the built-in ops.
pub fn checked<R>(body: impl FnOnce() -> R) -> R {
    marked(Checked, body)
}

/// Runs `body` with only those built-in kernels and library algorithms that give the same bits every time,
/// on one GPU with one set of libraries.
pub fn deterministic<R>(body: impl FnOnce() -> R) -> R {
    marked(Deterministic, body)
}

/// Runs `body` with `f32` products and convolutions allowed to round their inputs to TF32's 10-bit
/// mantissa, for NVIDIA's tensor cores. Other devices ignore it.
pub fn tf32<R>(body: impl FnOnce() -> R) -> R {
    marked(Tf32, body)
}

/// Runs `body` with this much scratch memory at most for one convolution in a vendor's library.
pub fn workspace_limit<R>(bytes: usize, body: impl FnOnce() -> R) -> R {
    marked(WorkspaceLimit(bytes), body)
}

pub(crate) fn is_checked() -> bool {
    marker::<Checked>().is_some()
}

/// The settings of the scopes that enclose an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Settings {
    /// See [`checked`].
    pub is_checked: bool,
    /// See [`deterministic`].
    pub is_deterministic: bool,
    /// See [`tf32`].
    pub allows_tf32: bool,
    /// See [`workspace_limit`].
    pub workspace_limit: Option<usize>,
}

impl Settings {
    /// Returns the settings that are in effect on this thread.
    pub fn current() -> Self {
        Self {
            is_checked: is_checked(),
            is_deterministic: marker::<Deterministic>().is_some(),
            allows_tf32: marker::<Tf32>().is_some(),
            workspace_limit: marker().map(|WorkspaceLimit(bytes)| bytes),
        }
    }
}
