//! Image data sets, networks, and a classifier that trains in a few lines.
//! Use them through the `overdub` crate, with its `vision` feature.
//!
//! ```
//! use overdub_vision::{Dataset, Trainer};
//!
//! let data = Dataset::fashion_mnist_sample()?;
//! let classifier = Trainer::new().epochs(1).train(&data, |_| {})?;
//! let evaluation = classifier.evaluate(data.test().expect("the sample has a test split"))?;
//! assert!(evaluation.accuracy() > 0.7);
//! # Ok::<(), overdub_core::Error>(())
//! ```

mod classifier;
mod data;
pub mod networks;
mod picture;

pub use classifier::{Classifier, Evaluation, Prediction, Progress, Stage, Trainer};
pub use data::{Dataset, Split};
pub use picture::Picture;

use overdub_core::{Error, ErrorKind};

fn malformed(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Format, message)
}
