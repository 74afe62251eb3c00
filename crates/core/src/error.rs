//! The one error type, and how it gathers the op, the shapes and the caller's line.

use std::fmt::{self, Display};
use std::panic::Location;
use std::path::Path;

use crate::{Tensor, context};

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, an axis or a parameter is wrong.
    Invalid,
    /// An element type is wrong, or two differ.
    DType,
    /// A device is missing or has failed, or two differ.
    Device,
    /// An index is out of range.
    Index,
    /// An allocation could not be met.
    OutOfMemory,
    /// An op has no kernel or no derivative, and no decomposition to get one from.
    Unsupported,
    /// A tensor was used outside a context that it needs, or a context broke its contract.
    Context,
    /// A value was needed while its function was being captured, and so didn't exist.
    Captured,
    /// A graph was given sizes that it wasn't captured for. A compiled function is then captured again.
    Guard,
    /// A file could not be read or written.
    Io,
    /// A file's contents are damaged, or aren't what was expected.
    Format,
    /// A long job stopped because it was asked to.
    Interrupted,
}

/// What went wrong, and where. It prints as one line.
///
/// ```
/// use overdub::prelude::*;
///
/// let a = Tensor::zeros([2, 3], DType::F32)?;
/// let message = a.matmul(&a).unwrap_err().to_string();
/// assert!(message.starts_with("matmul of f32[2, 3], f32[2, 3]: the inner sizes 3 and 2 differ"));
/// # Ok::<(), overdub::Error>(())
/// ```
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    /// What the error is about: the op and its inputs, or the file.
    subject: Option<String>,
    region: String,
    location: Option<&'static Location<'static>>,
}

impl Error {
    /// An error with a message. If it leaves an op, it gains that op's name, inputs and line.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self(Box::new(Details {
            kind,
            message,
            subject: None,
            region: String::new(),
            location: None,
        }))
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The line of the program that called the op, if it was an op that failed.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.location
    }

    /// Returns the error without its source line, for messages to people who didn't write the
    /// program.
    #[must_use]
    pub fn without_location(mut self) -> Self {
        self.0.location = None;
        self
    }

    /// Names the function that failed, its inputs, the current region and the caller's line.
    #[cold]
    #[must_use]
    #[track_caller]
    pub fn in_op(self, name: &str, inputs: &[&Tensor]) -> Self {
        self.in_op_at(name, inputs, context::caller())
    }

    /// Calls [`in_op`](Self::in_op), unless the error already names an op or another subject.
    pub(crate) fn or_in_op(self, name: &str) -> Self {
        if self.0.subject.is_some() { self } else { self.in_op(name, &[]) }
    }

    /// Names the file that was being read or written.
    #[cold]
    #[must_use]
    pub fn in_file(self, path: impl AsRef<Path>) -> Self {
        self.in_part(path.as_ref().display())
    }

    /// Names the part of a larger whole that failed, such as a node of a model.
    #[cold]
    #[must_use]
    pub fn in_part(mut self, part: impl Display) -> Self {
        let inner = self.0.subject.take().map_or(String::new(), |inner| format!(": {inner}"));
        self.0.subject = Some(format!("{part}{inner}"));
        self
    }

    /// Names the op, its inputs and its line. A composite op overwrites the name that one of its
    /// parts set, so the error names the op that the program called.
    #[cold]
    pub(crate) fn in_op_at(
        mut self,
        name: &str,
        inputs: &[&Tensor],
        location: &'static Location<'static>,
    ) -> Self {
        self.name_op(name, inputs, location);
        self
    }

    /// [`in_op_at`](Self::in_op_at), for an error that stays where it is.
    #[cold]
    pub(crate) fn name_op(
        &mut self,
        name: &str,
        inputs: &[&Tensor],
        location: &'static Location<'static>,
    ) {
        let inputs: Vec<_> =
            inputs.iter().map(|x| format!("{}{:?}", x.dtype(), x.dims())).collect();
        let of = if inputs.is_empty() { "" } else { " of " };
        self.0.subject = Some(format!("{name}{of}{}", inputs.join(", ")));
        self.0.region = context::path();
        self.0.location = Some(location);
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, subject, region, location, .. } = &*self.0;
        if let Some(subject) = subject {
            write!(f, "{subject}: ")?;
        }
        f.write_str(message)?;
        if !region.is_empty() {
            write!(f, ", in {region}")?;
        }
        location.map_or(Ok(()), |location| write!(f, ", at {location}"))
    }
}

/// Prints the kind and then the same line as `Display`, because `unwrap` and `main` use `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

#[doc(hidden)]
impl From<overdub_files::Error> for Error {
    fn from(error: overdub_files::Error) -> Self {
        Self::new(ErrorKind::Io, error.cause()).in_file(error.path())
    }
}

#[doc(hidden)]
impl From<overdub_kernels::Error> for Error {
    fn from(error: overdub_kernels::Error) -> Self {
        let kind = match error {
            overdub_kernels::Error::Index { .. } => ErrorKind::Index,
            overdub_kernels::Error::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            _ => ErrorKind::Invalid,
        };
        Self::new(kind, error)
    }
}

/// Returns an error of a kind, with a formatted message, unless the condition holds.
///
/// ```
/// fn check(rate: f64) -> overdub::Result<()> {
///     overdub::ensure!(rate > 0.0, Invalid, "the rate is {rate}, but must be positive");
///     Ok(())
/// }
/// assert!(check(-1.0).is_err());
/// ```
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+)));
        }
    };
}
pub(crate) use crate::ensure;

/// Names the function that a check belongs to, when the check runs before any op is made.
pub(crate) trait InOp<T> {
    fn in_op(self, name: &str, inputs: &[&Tensor]) -> Result<T>;
}

impl<T> InOp<T> for Result<T> {
    #[inline]
    #[track_caller]
    fn in_op(self, name: &str, inputs: &[&Tensor]) -> Self {
        match self {
            Err(error) => Err(error.in_op(name, inputs)),
            fine => fine,
        }
    }
}
