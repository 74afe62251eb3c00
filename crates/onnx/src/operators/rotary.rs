//! Rotary position embeddings, which rotate pairs of features by angles that depend on a token's
//! position.

use overdub_core::{Result, Tensor, ensure};
use overdub_nn::layers::{Pairing, Rotation};

use super::attention::{join_heads, split_heads};
use super::{Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[op("RotaryEmbedding", 23, 3..=4, |node| {
    let rotary = Rotary::of(node);
    one(move |x| rotary.run(&x[0], [&x[1], &x[2]], x.get(3)))
})
.settings_from(1)];

/// The rotation that a node's cosines and sines describe. They are `[batch, tokens, pairs]`, or else
/// tables of `[positions, pairs]` in which to look up `positions` of `[batch, tokens]`.
pub(super) fn rotation(
    tables: [&Tensor; 2],
    positions: Option<&Tensor>,
    is_interleaved: bool,
) -> Result<Rotation> {
    let [cosines, sines] = tables.map(|table| match positions {
        Some(positions) => table.index_select(0, positions),
        None => Ok(table.clone()),
    });
    let pairing = if is_interleaved { Pairing::Interleaved } else { Pairing::Halves };
    Rotation::new(&cosines?, &sines?, pairing)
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
    pub(super) fn run(
        self,
        x: &Tensor,
        tables: [&Tensor; 2],
        positions: Option<&Tensor>,
    ) -> Result<Tensor> {
        let turned = 2 * tables[0].size(-1)?;
        let heads = match x.rank() {
            4 => x.clone(),
            _ => split_heads(x, self.heads.unwrap_or(x.size(-1)? / turned.max(1)))?,
        };
        let wanted = self.turned.unwrap_or(heads.size(3)?);
        ensure!(turned == wanted, Invalid, "the tables turn {turned} features, not {wanted}");
        let y = rotation(tables, positions, self.is_interleaved)?.apply(&heads)?;
        if x.rank() == 4 { Ok(y) } else { join_heads(&y) }
    }
}
