//! Rotary position embeddings, which rotate pairs of features by angles that grow with a token's
//! position.

use overdub_core::op::function;
use overdub_core::{Adapt, DType, Result, Size, Tensor, ensure, ops, size};

/// Which two of the rotated features make a pair. A checkpoint works only with the pairing that it
/// was trained with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Adapt)]
#[adapt(crate = "overdub_core")]
pub enum Pairing {
    /// One feature from each half, as in GPT-NeoX and in Hugging Face's Llama.
    Halves,
    /// Two neighbours, as in RoFormer and GPT-J.
    Interleaved,
}

/// The settings of a rotary position embedding (Su and others, 2021). At position `p`, pair `i` is
/// rotated by `p / base^(2i / features)` radians.
///
/// Make one [`Rotation`] for each batch of tokens, and apply it to the queries and the keys of every
/// layer.
///
/// ```
/// use overdub::nn::Rotary;
/// use overdub::prelude::*;
///
/// let queries = Tensor::from_vec(vec![1.0f64, 0.0, 1.0, 0.0], [1, 1, 2, 2])?;
/// let rotated = Rotary::new(2).starting_at(0, &queries)?.apply(&queries)?;
/// let expected = Tensor::from_vec(vec![1.0, 0.0, 1f64.cos(), 1f64.sin()], [1, 1, 2, 2])?;
/// assert!((rotated - expected)?.norm(..)?.item::<f64>()? < 1e-12);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Adapt)]
#[adapt(crate = "overdub_core")]
#[must_use]
pub struct Rotary {
    features: usize,
    base: f64,
    pairing: Pairing,
}

impl Rotary {
    /// Rotates the first `features` of each head, and leaves any others as they are. The base is
    /// 10,000, and the pairing is [`Pairing::Halves`].
    pub fn new(features: usize) -> Self {
        Self { features, base: 10_000.0, pairing: Pairing::Halves }
    }

    /// Sets the base of the frequencies, which Hugging Face calls `rope_theta`.
    pub fn base(self, base: f64) -> Self {
        Self { base, ..self }
    }

    /// Sets which features make a pair.
    pub fn pairing(self, pairing: Pairing) -> Self {
        Self { pairing, ..self }
    }

    /// The rotation for tokens at `positions` of `[tokens]` or `[batch, tokens]`, which may be
    /// fractions. It applies to tensors of type `dtype`, on the device of the positions.
    #[track_caller]
    pub fn at(&self, positions: &Tensor, dtype: DType) -> Result<Rotation> {
        function("rotary", &[positions], || {
            let Self { features, base, pairing } = *self;
            ensure!(features.is_multiple_of(2), Invalid, "{features} features can't be paired");
            ensure!(base > 0.0 && base.is_finite(), Invalid, "the base can't be {base}");
            ensure!(dtype.is_float(), DType, "only floats can be rotated, not {dtype}");
            ensure!(positions.dtype() != DType::Bool, DType, "the positions must be numbers");
            let fits = matches!(positions.rank(), 1 | 2);
            ensure!(fits, Invalid, "the positions must be [tokens] or [batch, tokens]");

            // Sixteen bits would round neighbouring positions to the same angle.
            let dtype = if dtype.is_half() { DType::F32 } else { dtype };
            let frequencies = self.frequencies(dtype)?.to(positions.device())?;
            let angles = (positions.cast(dtype)?.unsqueeze(-1)? * frequencies)?;
            Rotation::new(&angles.cos()?, &angles.sin()?, pairing)
        })
    }

    /// The rotation for the tokens of `x`, which is `[…, tokens, features]`, if the first is at
    /// position `first`. In decoding, that is [`KvCache::tokens`](super::KvCache::tokens).
    #[track_caller]
    pub fn starting_at(&self, first: impl Into<Size>, x: &Tensor) -> Result<Rotation> {
        function("rotary", &[x], || {
            let positions = Tensor::progression(first, 1, x.dim(-2)?)?;
            self.at(&positions.to(x.device())?, x.dtype())
        })
    }

    /// The radians that each pair turns by from one position to the next.
    fn frequencies(&self, dtype: DType) -> Result<Tensor> {
        let pairs = self.features / 2;
        ensure!(pairs <= MAX_PAIRS, Invalid, "at most {} features can be rotated", 2 * MAX_PAIRS);
        let each = (0..pairs).map(|pair| self.base.powf(-(pair as f64) / pairs as f64));
        // Rounding here, and not with a cast, keeps `f64` out of exported graphs.
        match dtype {
            DType::F64 => Tensor::from_vec(each.collect(), [pairs]),
            _ => Tensor::from_vec(each.map(|frequency| frequency as f32).collect(), [pairs]),
        }
    }
}

/// Far more than any head has. It stops a wrong setting from exhausting the memory.
const MAX_PAIRS: usize = 1 << 19;

/// The rotation of each pair of features at each token. [`Rotary`] makes the usual one.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Rotation {
    /// The two columns of each pair's rotation matrix. Each is `[batch, tokens, 1, 2, pairs]`, with
    /// the last two axes swapped if the pairs are interleaved.
    columns: [Tensor; 2],
    pairing: Pairing,
}

impl Pairing {
    /// For a head that is reshaped into pairs, the axis that picks one member of a pair, and the
    /// axis that picks the pair.
    fn axes(self) -> [isize; 2] {
        match self {
            Self::Halves => [-2, -1],
            Self::Interleaved => [-1, -2],
        }
    }
}

impl Rotation {
    /// A rotation by any angles, such as those of a model whose frequencies are rescaled. The
    /// cosines and the sines are `[tokens, pairs]` or `[batch, tokens, pairs]`.
    #[track_caller]
    pub fn new(cosines: &Tensor, sines: &Tensor, pairing: Pairing) -> Result<Self> {
        function("rotary", &[cosines, sines], || {
            ensure!(
                matches!(cosines.rank(), 2 | 3) && size::must_match(cosines.dims(), sines.dims()),
                Invalid,
                "the cosines and the sines must both be [tokens, pairs] or [batch, tokens, pairs]"
            );
            ensure!(cosines.dtype().is_float(), DType, "the cosines and the sines must be floats");
            let [member_axis, _] = pairing.axes();
            let column = |top: &Tensor, bottom: &Tensor| {
                let for_all_heads =
                    ops::stack([top, bottom], member_axis)?.promoted()?.unsqueeze(-3);
                if cosines.rank() == 2 { for_all_heads?.unsqueeze(0) } else { for_all_heads }
            };
            Ok(Self { columns: [column(cosines, sines)?, column(&(-sines)?, cosines)?], pairing })
        })
    }

    /// Rotates the first features of each head of `x`, which is `[batch, heads, tokens, features]`.
    #[track_caller]
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        function("rotary", &[x], || {
            ensure!(x.rank() == 4, Invalid, "the input must be [batch, heads, tokens, features]");
            let ([left, right], [member_axis, pair_axis]) = (&self.columns, self.pairing.axes());
            let (tokens, rotated, features) = (left.dim(1)?, 2 * left.size(pair_axis)?, x.size(3)?);
            ensure!(
                x.dim(2)?.must_equal(tokens) && rotated <= features,
                Invalid,
                "the rotation is for {tokens} tokens, with at least {rotated} features in a head"
            );

            // A rotated pair is its first member times one column of the rotation matrix, plus its
            // second times the other. Once compiled, that takes a single pass over `x`.
            let by_token = x.transpose(1, 2)?;
            let leading = &by_token.dims()[..3];
            let pairs = by_token.slice(3, ..rotated)?.promoted()?;
            let pairs = pairs.reshape([leading, &left.dims()[3..]].concat())?;
            let first = (pairs.slice(member_axis, ..1)? * left)?;
            let second = (pairs.slice(member_axis, 1..)? * right)?;
            let mut y = (first + second)?.reshape([leading, &[rotated.into()]].concat())?;
            y = y.cast(x.dtype())?;
            if rotated < features {
                y = ops::concat([y, by_token.slice(3, rotated..)?], 3)?;
            }
            y.transpose(1, 2)
        })
    }
}
