//! Trains a variational autoencoder (Kingma and Welling, 2014) on Fashion-MNIST, and draws new
//! clothes with it.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use overdub::data::Loader;
use overdub::nn::{Linear, Relu, Sequential};
use overdub::optim::Adam;
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::vision::{Dataset, Picture, Split};
use overdub::{loss, math, ops};
use overdub_examples::{Failure, exit};

/// Trains a variational autoencoder on the built-in sample of Fashion-MNIST, and draws from it.
#[derive(Parser)]
struct Arguments {
    /// The picture to write, with 64 new photos
    out: PathBuf,
    /// The number of passes over the training photos
    #[arg(long, default_value_t = 30)]
    epochs: u64,
}

const SIDE: usize = 28;
const HIDDEN: usize = 256;
/// The numbers in a photo's code.
const LATENT: usize = 16;

#[derive(Adapt)]
struct Vae {
    /// From pixels to the mean and the log-variance of each number in the code.
    encoder: Sequential,
    /// From a code to the logit of each pixel.
    decoder: Sequential,
}

impl Vae {
    fn new() -> Result<Self> {
        let network = |inputs, outputs| -> Result<_> {
            let hidden = Sequential::new().then(Linear::new(inputs, HIDDEN)?).then(Relu);
            Ok(hidden.then(Linear::new(HIDDEN, outputs)?))
        };
        Ok(Self {
            encoder: network(SIDE * SIDE, 2 * LATENT)?,
            decoder: network(LATENT, SIDE * SIDE)?,
        })
    }

    /// The two terms of the negative evidence lower bound, in nats for each photo: the cost of its
    /// pixels given a code, and the divergence of its codes from the standard normal prior.
    fn losses(&self, photos: &Tensor) -> Result<[Tensor; 2]> {
        let [mean, log_variance] = self.encoder.forward(photos)?.chunk(1)?;
        // The code is a differentiable function of the noise, so its gradient reaches the encoder.
        let noise = random::normal(mean.dims(), mean.dtype())?;
        let code = (&mean + (&log_variance * 0.5)?.exp()? * noise)?;
        let pixels = loss::binary_cross_entropy(&self.decoder.forward(&code)?, photos)?.each();
        let (square, variance) = (mean.square()?, log_variance.exp()?);
        let divergence = math!((square + variance - log_variance - 1.0) / 2.0)?;
        Ok([pixels.sum(1)?.mean(..)?, divergence.sum(1)?.mean(..)?])
    }

    /// A square of `count × count` photos, from codes that are drawn from the prior.
    fn draw(&self, count: usize) -> Result<Picture> {
        let codes = random::normal([count * count, LATENT], DType::F32)?;
        let shades = (self.decoder.forward(&codes)?.sigmoid()? * 255)?.round()?.cast(DType::U8)?;
        let grid = shades.reshape([count, count, SIDE, SIDE])?.transpose(1, 2)?;
        let side = count * SIDE;
        Picture::from_pixels(&grid.reshape([side, side])?.broadcast_to([3, side, side])?)
    }
}

/// The photos as `[photos, pixels]`, from 0 to 1. They are grey, so one channel is enough.
fn pixels(split: &Split) -> Result<Tensor> {
    let photos = split.examples().map(|example| example.picture()?.pixels()?.at(0, 0)?.flatten(0));
    ops::stack(photos.collect::<Result<Vec<_>>>()?, 0)?.cast(DType::F32)? / 255
}

fn main() -> ExitCode {
    exit(Generator::new(0).scope(|| run(&Arguments::parse())))
}

fn run(Arguments { out, epochs }: &Arguments) -> Result<(), Failure> {
    let data = Dataset::fashion_mnist_sample()?;
    let (train, test) = data.train().zip(data.test()).ok_or("the sample lacks a split")?;
    let (loader, test) = (Loader::new(pixels(train)?, 64)?.shuffle(0), pixels(test)?);

    let (mut vae, mut optimizer) = (Vae::new()?, Adam::new(2e-3));
    for epoch in 0..*epochs {
        for photos in loader.epoch(epoch) {
            let photos = photos?;
            let gradients = grad(&vae, |vae| {
                let [reconstruction, divergence] = vae.losses(&photos)?;
                reconstruction + divergence
            })?;
            optimizer.step(&mut vae, &gradients)?;
        }
        let [reconstruction, divergence] = vae.losses(&test)?;
        let (reconstruction, divergence) =
            (reconstruction.item::<f32>()?, divergence.item::<f32>()?);
        println!(
            "Epoch {}: {:.1} nats a test photo, of which {reconstruction:.1} reconstruction and {divergence:.1} divergence",
            epoch + 1,
            reconstruction + divergence
        );
    }
    Ok(vae.draw(8)?.save(out)?)
}
