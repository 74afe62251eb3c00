//! How models and tensors print, how weights start, and weights that are kept packed.

use overdub::random::{self, Generator};
use overdub::{init, nn, ops};

use crate::*;

#[test]
fn a_model_prints_as_a_tree_in_which_a_tie_counts_once() -> Result<()> {
    #[derive(Adapt)]
    struct Model {
        table: Tied<nn::Embedding>,
        blocks: Vec<nn::Skip<nn::Linear>>,
        norm: Frozen<nn::LayerNorm>,
        head: Tied<nn::Embedding>,
    }

    let table = Tied::new(nn::Embedding::new(1000, 4)?);
    let blocks = vec![nn::Skip::sum(nn::Linear::new(4, 4)?.without_bias()); 2];
    let model = Model {
        table: table.clone(),
        blocks,
        norm: Frozen::new(nn::LayerNorm::new(4)?),
        head: table,
    };
    let expected = "\
Model                                                   4,032
├─ table: Embedding (weight [1000, 4])                  4,000
├─ blocks.0: Skip                                          16
│  └─ layer: Linear (weight [4, 4])                        16
├─ blocks.1: Skip                                          16
│  └─ layer: Linear (weight [4, 4])                        16
└─ norm: LayerNorm (frozen weight [4], frozen bias [4])
4,032 parameters, and 8 frozen";
    assert_eq!(model.summary()?.to_string(), expected);
    Ok(())
}

#[test]
fn tensors_print_in_rows_and_large_ones_by_their_ends() -> Result<()> {
    let cube = Tensor::arange(4)?.reshape([2, 1, 2])?;
    let cases = [
        (scalar(2.5).cast(DType::BF16)?, "2.5000 bf16[]"),
        (ones([0, 1 << 40]), "[] f32[0, 1099511627776]"),
        (vector(&[1e-6, f32::NAN]), "[1.0000e-6,       NaN] f32[2]"),
        (cube.gt(0)?, "[[[false,  true]],\n\n [[ true,  true]]] bool[2, 1, 2]"),
        (
            cube.at(1, 0)?.transpose(0, 1)?.to(&toy_backend::device())?,
            "[[0, 2],\n [1, 3]] i64[2, 2] on toy",
        ),
        (Tensor::arange(2000)?, "[   0,    1,    2, …, 1997, 1998, 1999] i64[2000]"),
    ];
    for (x, expected) in cases {
        assert_eq!(x.to_string(), expected);
    }
    Ok(())
}

#[test]
fn initial_weights_have_the_stated_spread() -> Result<()> {
    // The fan-in is 400 and the fan-out 1200. A normal cut at two deviations keeps 0.8796 of its own.
    let shape = [300, 100, 2, 2];
    Generator::new(0).scope(|| {
        let cases = [
            (init::xavier_uniform(shape, 2.0)?, 0.0707, 3f32.sqrt()),
            (init::xavier_normal(shape, 2.0)?, 0.0707, 6.0),
            (init::kaiming_uniform(shape, 2.0)?, 0.1, 3f32.sqrt()),
            (init::kaiming_normal(shape, 2.0)?, 0.1, 6.0),
            (init::truncated_normal(shape, 1.0)?, 0.8796, 2.0 / 0.8796),
        ];
        for (weights, deviation, reach) in cases {
            assert_near(&(weights.square()?.mean(..)?.sqrt()? / deviation)?, &[1.0], 0.01);
            assert!(weights.abs()?.max(..)?.item::<f32>()? <= 1.001 * reach * deviation);
        }
        for (shape, equation) in [([3, 2, 4], "iab,jab->ij"), ([7, 3, 1], "aib,ajb->ij")] {
            let weights = init::orthogonal(shape, 2.0)?;
            assert_near(
                &ops::einsum(equation, [&weights, &weights])?,
                &values(&(Tensor::eye(3, DType::F32)? * 4)?),
                1e-5,
            );
        }
        let dropped = training(|| nn::ChannelDropout(0.25).forward(&ones([100, 40, 3])))?;
        assert!(values(&dropped.min(2)?) == values(&dropped.max(2)?));
        assert_near(&dropped.eq(0)?.cast(DType::F32)?.mean(..)?, &[0.25], 0.03);
        let sloped = Tensor::full([4000], -1, DType::F32)?.rrelu(0.25, 0.75)?;
        assert_near(
            &ops::stack([sloped.min(0)?, sloped.mean(0)?, sloped.max(0)?], 0)?,
            &[-0.75, -0.5, -0.25],
            0.01,
        );
        Ok(())
    })
}

#[test]
fn a_weight_that_is_kept_packed_gives_the_same_bits_and_serves_no_other_view() -> Result<()> {
    let draw = |shape| Generator::new(0).scope(|| random::normal(shape, DType::F32));
    let (x, weight) = (draw([5, 70])?, draw([70, 70])?);
    for view in [weight.clone(), weight.transpose(0, 1)?].iter().cycle().take(6) {
        let (fresh, bias) = (tensor(&values(view), [70, 70]), x.at(0, 0)?);
        assert!(values(&x.matmul(view)?) == values(&x.matmul(&fresh)?));
        assert!(
            values(&ops::linear(&x, view, Some(&bias))?)
                == values(&ops::linear(&x, &(fresh * 1)?, Some(&bias))?)
        );
    }
    Ok(())
}
