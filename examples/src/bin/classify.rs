//! Names what a photo shows, with a ResNet that was trained on ImageNet.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use overdub::prelude::*;
use overdub::vision::Picture;
use overdub::vision::networks::{ResNet, standardize};
use overdub::{checkpoint, hub};
use overdub_examples::{Failure, exit};
use serde::Deserialize;

/// Names what a photo shows, with ResNet-18.
#[derive(Parser)]
struct Arguments {
    /// An image file
    photo: PathBuf,
    /// A model on huggingface.co, or a folder
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// A model or a folder whose config.json names the classes
    #[arg(long, default_value = "microsoft/resnet-50")]
    labels: String,
}

#[derive(Deserialize)]
struct Labels {
    id2label: HashMap<i64, String>,
}

fn main() -> ExitCode {
    exit(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<(), Failure> {
    let pixels = Picture::open(&arguments.photo)?.center_crop(224)?.pixels()?;
    let input = standardize(&pixels)?.unsqueeze(0)?;
    let labels: Labels =
        serde_json::from_slice(&std::fs::read(hub::file(&arguments.labels, "config.json")?)?)?;
    let network = checkpoint::load(
        hub::file(&arguments.model, "model.safetensors")?,
        &ResNet::resnet18(1000)?,
    )?;
    let (chances, classes) = network.forward(&input)?.softmax(1)?.top_k(1, 5)?;
    for (chance, class) in chances.to_vec::<f32>()?.into_iter().zip(classes.to_vec::<i64>()?) {
        println!(
            "{:5.1}%  {}",
            100.0 * chance,
            labels.id2label.get(&class).unwrap_or(&class.to_string())
        );
    }
    Ok(())
}
