//! What the programs in `src/bin` share with each other and with their tests.
#![forbid(unsafe_code)]

pub mod gpt2;

use std::path::Path;
use std::process::ExitCode;

use overdub::prelude::*;
use overdub::vision::Picture;
use overdub::{ops, random};

/// Any error, since these programs use other libraries too.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Prints an error as one line.
pub fn exit(outcome: Result<(), Failure>) -> ExitCode {
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Draws a class from a vector of logits. At temperature 0 it is the likeliest.
pub fn sample(logits: &Tensor, temperature: f64) -> Result<i64> {
    overdub::ensure!(temperature >= 0.0, Invalid, "the temperature can't be {temperature}");
    if temperature == 0.0 {
        return logits.argmax(0)?.item();
    }
    // The largest logit after Gumbel noise has the softmax's distribution.
    let noise = (-random::uniform(logits.shape(), logits.dtype())?.log()?)?.log()?;
    (logits - noise * temperature)?.argmax(0)?.item()
}

/// A photo's middle square at 224×224, as a batch of one with values up to 255.
pub fn middle_square(photo: &Path) -> Result<Tensor> {
    let pixels = Picture::open(photo)?.pixels()?.unsqueeze(0)?;
    let (height, width) = (pixels.size(2)?, pixels.size(3)?);
    let middle = |size: usize| (size - height.min(width)) / 2..(size + height.min(width)) / 2;
    let square = pixels.slice(2, middle(height))?.slice(3, middle(width))?.cast(DType::F32)?;
    ops::adaptive_avg_pool(&square, 224)
}

/// Such pixels, scaled by ImageNet's mean and deviation.
pub fn standardised(pixels: &Tensor) -> Result<Tensor> {
    let by_channel = |values: [f32; 3]| Tensor::from_vec(values.to_vec(), [3, 1, 1]);
    ((pixels / 255)? - by_channel([0.485, 0.456, 0.406]))? / by_channel([0.229, 0.224, 0.225])
}
