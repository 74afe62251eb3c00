//! Why a kernel refused a call, and the size checks that every kernel shares.

use std::fmt;

/// The result of a kernel.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a kernel refused a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A size or a parameter is impossible, or disagrees with another.
    Invalid(String),
    /// An index lies outside its axis.
    #[non_exhaustive]
    Index {
        /// The index that was given.
        index: i64,
        /// The length of the axis.
        len: usize,
    },
    /// The system refused an allocation.
    #[non_exhaustive]
    OutOfMemory {
        /// The size that was asked for.
        bytes: u128,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(reason) => f.write_str(reason),
            Self::Index { index, len } => write!(f, "index {index} is out of range 0..{len}"),
            Self::OutOfMemory { bytes } => write!(f, "could not allocate {bytes} bytes"),
        }
    }
}

impl std::error::Error for Error {}

/// Returns [`Error::Invalid`] with a formatted reason unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

/// The product of `sizes`. It is an error if the non-zero ones multiply past `isize::MAX`, so that
/// once a shape has passed, no product of some of its sizes can overflow.
pub(crate) fn volume(sizes: &[usize]) -> Result<usize> {
    let bound = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
    ensure!(bound.is_some_and(|n| isize::try_from(n).is_ok()), "the sizes {sizes:?} overflow");
    Ok(sizes.iter().product())
}

/// Checks that the slice called `name`, which has `len` elements, holds exactly `shape`.
pub(crate) fn check_len(name: &str, len: usize, shape: &[usize]) -> Result<()> {
    let needed = volume(shape)?;
    ensure!(len == needed, "{name} has {len} elements, but its shape {shape:?} needs {needed}");
    Ok(())
}

/// Checks that `len` elements divide into whole rows of `row` elements.
pub(crate) fn check_rows(len: usize, row: usize) -> Result<()> {
    ensure!(len.is_multiple_of(row), "{len} elements aren't whole rows of {row}");
    Ok(())
}
