//! The ways that a fetch can fail, and how long to wait before trying it again.

use std::time::Duration;
use std::{io, thread};

use overdub_core::{Error, ErrorKind};

pub(super) type Outcome<T> = Result<T, Failure>;

pub(super) enum Failure {
    /// The file isn't available, though the model may hold its weights in another form.
    NotFound(String),
    /// The connection failed, broke or stalled.
    Connection(String),
    /// The server can't answer now, and may have said how long to wait.
    Busy(String, Option<Duration>),
    /// Trying again wouldn't help.
    Fatal(Error),
}

impl Failure {
    pub(super) fn fatal(message: String) -> Self {
        Self::Fatal(Error::new(ErrorKind::Io, message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// Converts a file system error. Network errors are converted where they occur.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::fatal(format!("the cache can't be used ({error}); set HF_HOME to another folder"))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let message = match failure {
            Failure::NotFound(message) => message,
            Failure::Connection(cause) => format!("{cause}; check the connection, and try again"),
            Failure::Busy(cause, Some(wait)) if !wait.is_zero() => {
                format!("{cause}; try again in {} s", wait.as_secs())
            }
            Failure::Busy(cause, _) => format!("{cause}; try again later"),
            Failure::Fatal(error) => return error,
        };
        Self::new(ErrorKind::Io, message)
    }
}

/// Counts the failures in a row, and waits after each. The numbers are those of Python's client.
#[derive(Default)]
pub(super) struct Backoff {
    pub(super) retries: u32,
}

impl Backoff {
    pub(super) const MAX_RETRIES: u32 = 5;
    /// The hub's rate limits are counted over five minutes, so it never asks for a longer wait.
    const MAX_WAIT: Duration = Duration::from_secs(300);

    /// Waits until it is time to try again, or gives the failure back if it is time to give up.
    pub(super) fn wait(&mut self, failure: Failure) -> Outcome<()> {
        let wait = match failure {
            Failure::Connection(_) => Duration::from_secs(1),
            Failure::Busy(_, Some(asked)) => asked,
            Failure::Busy(_, None) => Duration::from_secs((1 << self.retries).min(8)),
            Failure::NotFound(_) | Failure::Fatal(_) => return Err(failure),
        };
        if self.retries == Self::MAX_RETRIES || wait > Self::MAX_WAIT {
            return Err(failure);
        }
        self.retries += 1;
        thread::sleep(wait);
        Ok(())
    }
}
