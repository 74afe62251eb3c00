//! The layers, losses and initialisers of Flux that the other families lack.

use overdub::nn::*;
use overdub::ops::{self, Conv, Resize};
use overdub::prelude::*;
use overdub::{checkpoint, init, loss};

use super::layers::{flat, with};
use super::training::reduced;
use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("EmbeddingBag_mean", |x| both_forms(EmbeddingBag::from_weights(x[2].clone())?, x)),
    ("EmbeddingBag_sum", |x| both_forms(EmbeddingBag::from_weights(x[2].clone())?.sum(), x)),
    ("EmbeddingBag_max", |x| both_forms(EmbeddingBag::from_weights(x[2].clone())?.max(), x)),
    ("WeightNorm_linear", |x| with(x, normalized_linear())?.forward(&x[0])),
    ("WeightNorm_conv", |x| with(x, normalized_conv())?.forward(&x[0])),
    ("WeightNorm_transposed", |x| with(x, normalized_transposed())?.forward(&x[0])),
    ("same_padding", |x| with(x, Conv2d::new(2, 3, [4, 3], Conv::new().dilation([1, 2])))?.same_padding()?.forward(&x[0])),
    ("same_padding_transposed", |x| with(x, ConvTranspose1d::new(2, 1, 5, Conv::new().stride(2)))?.same_padding()?.forward(&x[0])),
    ("Scale", |x| with(x, Scale::new([3, 1]))?.forward(&x[0])),
    ("Maxout", |x| Parallel::max().and(Apply(Tensor::sin)).and(Apply(Tensor::cos)).and(Apply(Tensor::tanh)).forward(&x[0])),
    ("PairwiseFusion", |x| {
        let layers = Sequential::from_iter([Apply(Tensor::sin), Apply(Tensor::cos), Apply(Tensor::tanh)]);
        ops::stack(PairwiseFusion::new(layers, |y, x| y - x).run(x)?, 0)
    }),
    ("GruV3", |x| flat(with(x, GruV3::new(2, 3))?.run(&x[0], Some(&x[1])))),
    ("resizing_layers", |x| {
        let larger = Sequential::new().then(PixelShuffle(2.into())).then(Upsample([2, 3].into(), Resize::linear()));
        larger.then(AdaptiveAvgPool([5, 4].into())).forward(&x[0])
    }),
    ("AdaptiveMaxPool", |x| AdaptiveMaxPool(2.into()).forward(&x[0])),
    ("msle", |x| reduced(loss::msle(&x[0], &x[1], 1.0))),
    ("squared_hinge", |x| reduced(loss::squared_hinge(&x[0], &x[1]))),
    ("contrastive", |x| reduced(loss::contrastive(&x[0], &x[1], 1.25))),
    ("tversky", |x| reduced(loss::tversky(&x[0], &x[1], [0.3, 0.7], 1.0))),
    ("identity_weight", |x| &x[0] * init::identity(x[0].shape(), 2.0)?.cast(x[0].dtype())?.to(x[0].device())),
];

fn both_forms(table: EmbeddingBag, x: &[Tensor]) -> Result<Tensor> {
    ops::concat([table.forward(&x[0])?, table.ragged(&x[1], &[0, 2, 2, 5])?], 0)
}

fn normalized_linear() -> Result<WeightNorm<Linear>> {
    WeightNorm::new(Linear::new(3, 2)?, 0)
}

fn normalized_conv() -> Result<WeightNorm<Conv1d>> {
    WeightNorm::new(Conv1d::new(2, 3, 3, Conv::new().stride(2))?, 2)
}

fn normalized_transposed() -> Result<WeightNorm<ConvTranspose1d>> {
    WeightNorm::new(ConvTranspose1d::new(2, 3, 3, Conv::new().stride(2))?.output_padding(1), 0)
}

#[test]
fn these_layers_have_pytorchs_names_and_shapes() -> Result<()> {
    let layers = (
        normalized_linear()?,
        normalized_conv()?,
        normalized_transposed()?,
        EmbeddingBag::new(5, 3)?,
    );
    checkpoint::load(fixture("pytorch_flux"), &layers).map(drop)
}
