//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};

/// Trains and runs image classifiers.
#[derive(Parser)]
#[command(name = "overdub", version)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print results as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// The device to run on [default: the best there is]
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) device: Option<String>,
    /// The number of CPU threads [default: as many as the process may use]
    #[arg(long, global = true, value_name = "N", env = "OVERDUB_THREADS")]
    pub(crate) threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Train on a built-in sample of Fashion-MNIST
    Demo {
        /// Where to save the model
        #[arg(long, value_name = "MODEL")]
        out: Option<PathBuf>,
        #[command(flatten)]
        training: Training,
    },
    /// Train a classifier
    Train {
        /// A folder of IDX files, plain or gzipped, named as MNIST's are
        data: PathBuf,
        /// Where to save the model, as one safetensors file
        #[arg(long, value_name = "MODEL")]
        out: PathBuf,
        /// Go on from MODEL, with its epochs and seed unless others are given
        #[arg(long)]
        resume: bool,
        #[command(flatten)]
        training: Training,
    },
    /// Score a model, on the data's test split if it has one
    Evaluate {
        /// A file that `train` or `demo` saved
        model: PathBuf,
        /// A folder of IDX files
        data: PathBuf,
    },
    /// Name the class of each image
    Predict {
        /// A file that `train` or `demo` saved
        model: PathBuf,
        /// PNG or JPEG files
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<PathBuf>,
    },
    /// Time this CPU's convolution algorithms on the built-in networks, and remember the winners
    Tune,
}

#[derive(Args)]
pub(crate) struct Training {
    /// The number of passes over the training images [default: 5]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1_000_000))]
    pub(crate) epochs: Option<usize>,
    /// The seed of the first weights and of the order of the images [default: 0]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
}
