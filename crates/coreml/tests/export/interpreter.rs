//! Runs a network's layers as Apple's `NeuralNetwork.proto` describes them, and panics where one breaks
//! its rule. The numbers of the fields are those of that file.

use std::collections::HashMap;

use overdub_core::{Result, Tensor};

use crate::wire::Message;

/// Every blob by its name, as `[channels, height, width]`.
pub(crate) fn run<'a>(network: &Message<'a>, image: &Tensor) -> Result<HashMap<&'a str, Tensor>> {
    let mut blobs = HashMap::from([("image", image.at(0, 0)?)]);
    for layer in network.messages(1) {
        let inputs = Vec::from_iter(layer.strings(2).into_iter().map(|name| &blobs[name]));
        let kind = layer.last_number();
        let output = run_layer(kind, &layer.message(kind), &inputs)?;
        assert!(blobs.insert(layer.strings(3)[0], output).is_none(), "a blob is written twice");
    }
    Ok(blobs)
}

fn run_layer(kind: u64, settings: &Message<'_>, inputs: &[&Tensor]) -> Result<Tensor> {
    let x = inputs[0];
    let constant = || {
        let shape = match settings.sizes(1)[..] {
            [channels] => [channels, 1, 1],
            [channels, height, width] => [channels, height, width],
            _ => panic!("a constant has one axis or three"),
        };
        Tensor::from_vec(settings.message(2).floats(1), shape)
    };
    match kind {
        120 => pool(settings, x),
        130 => activate(settings, x),
        210 => {
            let (&[channels, height, width], factors) = (x.shape(), settings.sizes(1)) else {
                unreachable!("a blob has three axes");
            };
            x.reshape([channels, height, 1, width, 1])?
                .broadcast_to([channels, height, factors[0], width, factors[1]])?
                .reshape([channels, height * factors[0], width * factors[1]])
        }
        220 => {
            assert_eq!(settings.integer(1), 7, "only the threshold function is interpreted");
            (x * settings.float(5))?.maximum(settings.float(2))
        }
        230 => x + second_input(x, inputs[1]),
        231 => x * second_input(x, inputs[1]),
        245 => x * second_input(x, &constant()?),
        250 => x + second_input(x, &constant()?),
        300 => x.reshape(settings.sizes(1))?.at(0, 0),
        310 => x.unsqueeze(0)?.permute(settings.sizes(1))?.at(0, 0),
        _ => panic!("layer {kind} isn't interpreted"),
    }
}

/// Checks that `second` has one of the four shapes that the format broadcasts to that of `first`.
fn second_input<'a>(first: &Tensor, second: &'a Tensor) -> &'a Tensor {
    let &[channels, height, width] = first.shape() else { unreachable!("a blob has three axes") };
    let allowed = [[1, 1, 1], [channels, 1, 1], [1, height, width], [channels, height, width]];
    assert!(
        allowed.iter().any(|shape| shape == second.shape()),
        "{:?} doesn't broadcast to the first input's {:?}",
        second.shape(),
        first.shape()
    );
    second
}

/// Only global averages.
fn pool(settings: &Message<'_>, x: &Tensor) -> Result<Tensor> {
    assert_eq!([settings.integer(1), settings.integer(60)], [1, 1]);
    x.flatten(1)?.mean(1)?.reshape([x.size(0)?, 1, 1])
}

fn activate(settings: &Message<'_>, x: &Tensor) -> Result<Tensor> {
    let curve = settings.last_number();
    let line = settings.message(curve);
    let y = ((x * line.float(1))? + line.float(2))?;
    match curve {
        5 => Ok(y),
        41 => y.maximum(0.0)?.minimum(1.0),
        _ => panic!("activation {curve} isn't interpreted"),
    }
}
