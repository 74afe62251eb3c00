//! Rotary position embeddings, which rotate pairs of features by angles that depend on a token's
//! position.

use overdub_core::{Result, Size, Tensor, ensure, ops};

use super::attention::{join_heads, split_heads};
use super::{Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[op("RotaryEmbedding", 23, 3..=4, |node| {
    let rotary = Rotary::of(node);
    one(move |x| {
        let angles = match x.get(3) {
            Some(positions) => Angles::at([&x[1], &x[2]], positions)?,
            None => Angles([x[1].clone(), x[2].clone()]),
        };
        rotary.run(&x[0], &angles)
    })
})
.settings_from(1)];

/// The cosines and the sines, as `[batch, tokens, pairs]`. A batch of 1 broadcasts.
pub(super) struct Angles([Tensor; 2]);

impl Angles {
    /// Looks up `positions` of `[batch, tokens]` in tables of `[positions, pairs]`.
    pub(super) fn at([cosines, sines]: [&Tensor; 2], positions: &Tensor) -> Result<Self> {
        Ok(Self([cosines.index_select(0, positions)?, sines.index_select(0, positions)?]))
    }

    /// Rotates the leading pairs of each head of `[batch, heads, tokens, features]`. A pair's two
    /// features are neighbours if `is_interleaved`, and otherwise half of the rotated features
    /// apart.
    pub(super) fn turn(&self, x: &Tensor, is_interleaved: bool) -> Result<Tensor> {
        let [cosines, sines] = &self.0;
        let (tokens, features, pairs) = (x.dim(2)?, x.size(3)?, cosines.size(-1)?);
        let fits =
            cosines.rank() == 3 && cosines.dim(1)?.must_equal(tokens) && 2 * pairs <= features;
        ensure!(fits, Invalid, "angles of {:?} don't fit heads of {:?}", cosines.dims(), x.dims());

        // A rotated pair is its first number times one column of the rotation matrix, plus its
        // second times the other. That takes a single pass over `x`, and all layers share the
        // columns.
        let (axis, paired) = if is_interleaved { (4, [pairs, 2]) } else { (3, [2, pairs]) };
        let column = |top: &Tensor, bottom: &Tensor| {
            ops::stack([top, bottom], axis - 1)?.promoted()?.unsqueeze(2)
        };
        let by_token = x.transpose(1, 2)?;
        let leading = &by_token.dims()[..3];
        let given = by_token
            .slice(3, ..2 * pairs)?
            .promoted()?
            .reshape([leading, &paired.map(Size::from)].concat())?;
        let first = (given.slice(axis, ..1)? * column(cosines, sines))?;
        let second = (given.slice(axis, 1..)? * column(&(-sines)?, cosines))?;
        let mut turned = (first + second)?
            .reshape([leading, &[(2 * pairs).into()]].concat())?
            .cast(x.dtype())?;
        if 2 * pairs < features {
            turned = ops::concat([turned, by_token.slice(3, 2 * pairs..)?], 3)?;
        }
        turned.transpose(1, 2)
    }
}

/// The attributes that the standard operator and ONNX Runtime's share.
#[derive(Clone, Copy)]
pub(super) struct Rotary {
    is_interleaved: bool,
    /// The number of heads, for an input whose heads are joined. By default, each head is as wide
    /// as the features that the angles rotate.
    heads: Option<usize>,
    /// The number of features that are rotated, if not all are.
    turned: Option<usize>,
}

impl Rotary {
    pub(super) fn of(node: &mut Setup<'_>) -> Self {
        let [heads, turned] = ["num_heads", "rotary_embedding_dim"].map(|name| {
            let count = usize::try_from(node.int(name).unwrap_or(0));
            if count.is_err() {
                node.refuse(format_args!("a negative `{name}`"));
            }
            count.ok().filter(|&count| count > 0)
        });
        Self { is_interleaved: node.flag("interleaved", false), heads, turned }
    }

    /// `x` is `[batch, heads, tokens, features]`, or `[batch, tokens, heads × features]`.
    pub(super) fn run(self, x: &Tensor, angles: &Angles) -> Result<Tensor> {
        let turned = 2 * angles.0[0].size(-1)?;
        let heads = match x.rank() {
            4 => x.clone(),
            _ => split_heads(x, self.heads.unwrap_or(x.size(-1)? / turned.max(1)))?,
        };
        let wanted = self.turned.unwrap_or(heads.size(3)?);
        ensure!(turned == wanted, Invalid, "the tables turn {turned} features, not {wanted}");
        let y = angles.turn(&heads, self.is_interleaved)?;
        if x.rank() == 4 { Ok(y) } else { join_heads(&y) }
    }
}
