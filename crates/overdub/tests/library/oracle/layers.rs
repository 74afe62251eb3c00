//! Layers, with their parameters as the last inputs.

use overdub::nn::*;
use overdub::ops::{self, Conv, Pool};
use overdub::prelude::*;
use overdub::{State, checkpoint, nn};

use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("batch_norm batch_norm_features", |x| training(|| batch_norm(x)?.forward(&x[0]))),
    ("batch_norm_relu", |x| training(|| batch_norm(x)?.relu().forward(&x[0]))),
    ("batch_norm_running", |x| batch_norm(x).and_then(|norm| training(|| norm.forward(&x[0])).and(norm.forward(&x[0])))),
    ("checkpoint", |x| pytorch_model()?.cast_floats(x[0].dtype())?.to(x[0].device())?.forward(&x[0])),
    ("Bilinear", |x| with(x, Bilinear::new([2, 3], 4))?.combine(&x[0], &x[1])),
    ("Embedding", |x| with(x, Embedding::new(5, 3)?.padding(1))?.forward(&x[0])),
    ("Prelu", |x| with(x, Prelu::new(1))?.forward(&x[0])),
    ("Conv1d", |x| with(x, Conv1d::new(2, 4, 3, Conv::new().stride(2).groups(2)))?.forward(&x[0])),
    ("Conv3d", |x| with(x, Conv3d::new(1, 2, 2, Conv::new()))?.forward(&x[0])),
    ("ConvTranspose1d", |x| with(x, ConvTranspose1d::new(2, 4, 3, Conv::new().stride(2).padding(1).groups(2)))?.output_padding(1).forward(&x[0])),
    ("ConvTranspose2d", |x| with(x, ConvTranspose2d::new(2, 3, 2, Conv::new().stride(2)))?.forward(&x[0])),
    ("ConvTranspose3d", |x| with(x, ConvTranspose3d::new(1, 2, 2, Conv::new()))?.forward(&x[0])),
    ("LayerNorm", |x| with(x, LayerNorm::new(5))?.forward(&x[0])),
    ("RmsNorm", |x| with(x, RmsNorm::new(5))?.forward(&x[0])),
    ("GroupNorm", |x| with(x, GroupNorm::new(2, 4))?.forward(&x[0])),
    ("InstanceNorm", |x| InstanceNorm::new().forward(&x[0])),
    ("Rnn", |x| flat(with(x, Rnn::new(2, 3, deep()))?.run(&x[0], Some(&x[1])))),
    ("Rnn_relu", |x| flat(with(x, Rnn::new(2, 3, Recurrent::new()))?.relu().run(&x[0], None))),
    ("Lstm", |x| flat(with(x, Lstm::new(2, 3, deep()))?.run(&x[0], Some(&(x[1].clone(), x[2].clone()))))),
    ("Gru", |x| flat(with(x, Gru::new(2, 3, deep()))?.run(&x[0], Some(&x[1])))),
    ("RnnCell", |x| flat(with(x, RnnCell::new(2, 3))?.step(&x[0], None))),
    ("LstmCell", |x| flat(with(x, LstmCell::new(2, 9))?.step(&x[0], Some(&(x[1].clone(), x[2].clone()))))),
    ("GruCell", |x| flat(with(x, GruCell::new(2, 3))?.step(&x[0], Some(&x[1])))),
    ("MultiHeadAttention", |x| with(x, MultiHeadAttention::new(4, 2))?.attend(&x[0], &x[1], &x[2], Some(&x[3].reshape([2, 1, 1, 5])?))),
    ("TransformerBlock", |x| with(x, TransformerBlock::new(4, 2, 6))?.forward(&x[0])),
    ("TransformerBlock_causal", |x| with(x, TransformerBlock::new(4, 2, 6))?.causal().norm_first().activation(Tensor::gelu).forward(&x[0])),
    ("Parallel", |x| Parallel::concat(1).and(Parallel::sum().and(Relu).and(Apply(Tensor::sin))).and(Apply(Tensor::cos)).forward(&x[0])),
    ("Skip", |x| Skip::concat(Skip::sum(Apply(Tensor::sin)), -1).forward(&x[0])),
];

fn batch_norm(x: &[Tensor]) -> Result<nn::BatchNorm> {
    let mut norm = nn::BatchNorm::new(3)?;
    (norm.weight, norm.bias) = (x[1].clone(), x[2].clone());
    (norm.running_mean, norm.running_var) =
        (State::new(x[1].full_like(0)?), State::new(x[1].full_like(1)?));
    Ok(norm)
}

fn pytorch_model() -> Result<nn::Sequential> {
    let features = nn::Sequential::new().then(nn::Conv2d::new(2, 4, 3, Conv::new())?);
    let features = features.then(nn::BatchNorm::new(4)?).then(nn::Relu);
    let pooled = features.then(nn::MaxPool(Pool::new(2))).then(nn::AvgPool(Pool::new(2)));
    let model = pooled.then(nn::Flatten).then(nn::Dropout(0.5)).then(nn::Linear::new(4, 3)?);
    checkpoint::load(fixture("pytorch_model"), &model)
}

fn deep() -> Recurrent {
    Recurrent::new().layers(2).bidirectional()
}

/// The layer with the last inputs as its parameters, in the order of their names.
pub(super) fn with<L: Adapt>(inputs: &[Tensor], layer: Result<L>) -> Result<L> {
    let layer = layer?;
    let given: BTreeMap<_, _> =
        layer.tensors()?.into_keys().rev().zip(inputs.iter().rev()).collect();
    layer.adapt(|leaf| Ok(given[leaf.path()].clone()))
}

pub(super) fn flat(results: Result<impl Adapt>) -> Result<Tensor> {
    ops::concat(results?.tensors()?.values().map(|y| y.flatten(0)).collect::<Result<Vec<_>>>()?, 0)
}

#[test]
fn every_layer_has_pytorchs_names_and_shapes() -> Result<()> {
    let block = TransformerBlock::new(4, 2, 6)?;
    let layers = [
        Bilinear::new([2, 3], 4)?.tensors(),
        Embedding::new(5, 3)?.tensors(),
        Prelu::new(1)?.tensors(),
        Conv1d::new(2, 4, 3, Conv::new().groups(2))?.tensors(),
        Conv3d::new(1, 2, 2, Conv::new())?.tensors(),
        ConvTranspose1d::new(2, 4, 3, Conv::new().groups(2))?.tensors(),
        ConvTranspose2d::new(2, 3, 2, Conv::new())?.tensors(),
        ConvTranspose3d::new(1, 2, 2, Conv::new())?.tensors(),
        LayerNorm::new(5)?.tensors(),
        RmsNorm::new(5)?.tensors(),
        GroupNorm::new(2, 4)?.tensors(),
        Rnn::new(2, 3, deep())?.tensors(),
        Rnn::new(2, 3, Recurrent::new())?.tensors(),
        Lstm::new(2, 3, deep())?.tensors(),
        Gru::new(2, 3, deep())?.tensors(),
        RnnCell::new(2, 3)?.tensors(),
        LstmCell::new(2, 9)?.tensors(),
        GruCell::new(2, 3)?.tensors(),
        MultiHeadAttention::new(4, 2)?.tensors(),
        block.tensors(),
        block.tensors(),
    ];
    checkpoint::load(fixture("pytorch_layers"), &layers.into_iter().collect::<Result<Vec<_>>>()?)
        .map(drop)
}
