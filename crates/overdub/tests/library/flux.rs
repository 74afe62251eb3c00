//! Flux's layers, initialisers and utilities: what the oracle's cases don't show.

use overdub::adapt::{from_vector, to_vector};
use overdub::nn::*;
use overdub::ops::{Conv, Resize};
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{init, loss};

use crate::{assert_fails, assert_near, ones, values, vector};

#[test]
fn alpha_dropout_keeps_the_mean_and_the_variance() -> Result<()> {
    Generator::new(0).scope(|| {
        let x = random::normal([40_000], DType::F32)?;
        let y = training(|| AlphaDropout(0.25).forward(&x))?;
        assert_near(&y.mean(..)?, &[0.0], 0.02);
        assert_near(&y.var(.., 1)?, &[1.0], 0.03);
        // What PyTorch's `alpha_dropout` makes of a 1 that it drops, and of one that it keeps.
        let y = training(|| AlphaDropout(0.25).forward(&ones([100])))?;
        assert_near(
            &overdub::ops::stack([y.min(..)?, y.max(..)?], 0)?,
            &[-1.143544, 1.248439],
            1e-5,
        );
        assert_eq!(values(&AlphaDropout(0.25).forward(&x)?), values(&x));
        assert_eq!(values(&training(|| AlphaDropout(1.0).forward(&ones([2])))?), [0.0; 2]);
        Ok(())
    })
}

#[test]
fn initialisers_have_their_distributions() -> Result<()> {
    Generator::new(0).scope(|| {
        let weight = init::lecun_normal([400, 25, 2, 2], 2.0)?;
        assert_near(&weight.std(.., 1)?, &[0.2], 0.003);
        assert_near(&weight.abs()?.max(..)?, &[0.4 / 0.8796], 0.002);

        let weight = init::sparse([10, 2000], 0.25, 0.5)?;
        let is_zero = weight.eq(0)?.cast(DType::F32)?;
        assert_eq!(values(&is_zero.sum(0)?), [3.0; 2000]);
        assert_near(&is_zero.mean(1)?, &[0.3; 10], 0.04);
        assert_near(&weight.square()?.mean(..)?, &[0.7 * 0.25], 0.01);
        Ok(())
    })
}

#[test]
fn same_padding_divides_or_multiplies_each_size_by_the_stride() -> Result<()> {
    for (kernel, stride, dilation, length) in
        [(4, 1, 1, 5), (3, 2, 2, 7), (4, 3, 1, 7), (2, 2, 3, 4)]
    {
        let (options, x) = (Conv::new().stride(stride).dilation(dilation), ones([1, 1, length]));
        let conv = Conv1d::new(1, 1, kernel, options.clone())?.same_padding()?;
        assert_eq!(conv.forward(&x)?.shape(), [1, 1, length.div_ceil(stride)]);
        let transposed = ConvTranspose1d::new(1, 1, kernel, options)?.same_padding()?;
        assert_eq!(transposed.forward(&x)?.shape(), [1, 1, length * stride]);
    }
    Ok(())
}

#[test]
fn weight_norm_starts_as_the_layer_that_it_wraps() -> Result<()> {
    let (layer, x) = (Conv1d::new(2, 3, 2, Conv::new())?, ones([1, 2, 4]));
    let normalized = WeightNorm::new(layer.clone(), 1)?;
    assert_near(&normalized.forward(&x)?, &values(&layer.forward(&x)?), 1e-5);
    Ok(())
}

#[test]
fn a_vector_holds_each_trained_number_once_and_passes_gradients() -> Result<()> {
    let tied = Tied::new(vector(&[1.0, 2.0]));
    let model = (tied.clone(), Frozen::new(vector(&[9.0])), tied, crate::scalar(3.0));
    let flat = to_vector(&model)?;
    assert_eq!(values(&flat), [1.0, 2.0, 3.0]);
    let gradient = grad(&flat, |flat| {
        let (a, frozen, b, factor) = from_vector(flat, &model)?;
        (&*a * &*b * &*frozen * &factor)?.sum_all()
    })?;
    assert_eq!(values(&gradient), [54.0, 108.0, 45.0]);
    assert_fails(from_vector(&ones([4]), &model), "a vector of 3 numbers");
    assert_fails(from_vector(&flat.cast(DType::F64)?, &model), "whose type or device");
    assert_fails(to_vector(&Relu), "no parameters");
    Ok(())
}

#[test]
fn finding_an_output_shape_computes_nothing() -> Result<()> {
    let net = Sequential::new().then(BatchNorm::new(3)?).then(Flatten);
    let terabytes = Tensor::ones([1 << 20, 3, 1 << 10, 1 << 10], DType::F32)?;
    let shape = training(|| overdub::graph::output_shape(&terabytes, |x| net.forward(x)))?;
    assert_eq!(shape, [1 << 20, 3 << 20]);
    assert_eq!(values(&net.tensors()?["0.running_mean"]), [0.0; 3]);
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let (table, entries) = (EmbeddingBag::new(5, 2)?, Tensor::arange(4)?);
    for offsets in [&[][..], &[1, 2], &[0, 3, 2], &[0, 5]] {
        assert_fails(table.ragged(&entries, offsets), "the offsets must rise");
    }
    assert_fails(table.forward(&entries), "must be [bags, entries]");
    assert_fails(Scale::new([3])?.forward(&ones([3, 1])), "scale");
    assert_fails(WeightNorm::new(Linear::new(2, 2)?, 2), "no axis 2");
    assert_fails(Upsample(2.into(), Resize::nearest()).forward(&ones([3, 4, 4])), "a batch axis");
    assert_fails(
        ConvTranspose1d::new(1, 1, 2, Conv::new().stride(3))?.same_padding(),
        "stride of 3",
    );
    assert_fails(GruV3::new(2, 3)?.run(&ones([2, 4, 2]), Some(&ones([1, 3]))), "shape [2, 3]");
    let fusion = PairwiseFusion::new(Sequential::new().then(Relu), |y, x| y + x);
    assert_fails(fusion.run(&[]), "needs one input");
    assert_fails(training(|| AlphaDropout(1.5).forward(&ones([2]))), "between 0 and 1");
    assert_fails(init::sparse([2, 2], 1.5, 1.0), "between 0 and 1");
    assert_fails(loss::contrastive(&ones([2]), &ones([2]), -1.0), "can't be negative");
    Ok(())
}
