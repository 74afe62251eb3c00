//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};

/// Trains image classifiers, and runs those and ONNX models.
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
        /// JPEG, PNG, WebP, BMP, TIFF, GIF or HEIC files
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<PathBuf>,
    },
    /// Write a model in a format that other programs run
    Export {
        /// A file that `train` or `demo` saved
        model: PathBuf,
        /// Where to write it: a name that ends in .onnx
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Run an ONNX model
    Run {
        /// The model
        #[arg(value_name = "FILE.onnx")]
        model: PathBuf,
        /// Its inputs by name, as .npz or .safetensors. A model of one input takes a .npy too
        #[arg(long, value_name = "FILE")]
        inputs: Option<PathBuf>,
        /// Where to write its outputs, in the same formats
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Time an ONNX model
    Bench {
        /// The model
        #[arg(value_name = "FILE.onnx")]
        model: PathBuf,
        #[command(flatten)]
        sample: Sample,
    },
    /// Time this CPU's convolution algorithms, and remember the winners
    Tune {
        /// The model to tune for [default: the built-in networks]
        #[arg(value_name = "FILE.onnx")]
        model: Option<PathBuf>,
        #[command(flatten)]
        sample: Sample,
    },
}

/// What an ONNX model is timed on.
#[derive(Args)]
pub(crate) struct Sample {
    /// Its inputs, as for `run` [default: made up]
    #[arg(long, value_name = "FILE", requires = "model", conflicts_with = "sizes")]
    pub(crate) inputs: Option<PathBuf>,
    /// The size of a free axis of the made-up inputs, such as batch=16 [default: 1 for a first axis,
    /// and 128 for any other]
    #[arg(long = "size", value_name = "NAME=N", value_parser = named_size, requires = "model")]
    pub(crate) sizes: Vec<(String, usize)>,
}

fn named_size(text: &str) -> Result<(String, usize), String> {
    let parsed =
        text.rsplit_once('=').and_then(|(name, size)| Some((name.to_owned(), size.parse().ok()?)));
    parsed.ok_or_else(|| "give a name and a whole number, such as batch=16".to_owned())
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
