//! Activations with the bias that comes before them.

use super::plus;
use crate::operators::functions::swish;
use crate::operators::{Operator, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("Gelu", 1, 1..=1, |_| one(|x| x[0].gelu())),
    op("BiasGelu", 1, 2..=2, |_| one(|x| (&x[0] + &x[1])?.gelu())),
    op("FastGelu", 1, 1..=2, |_| one(|x| plus(&x[0], x.get(1))?.gelu_tanh())),
    op("QuickGelu", 1, 1..=1, |node| {
        let alpha = node.float_or("alpha", 1.702);
        one(move |x| swish(&x[0], alpha))
    }),
    op("BiasSplitGelu", 1, 2..=2, |_| {
        one(|x| {
            let [values, gates] = (&x[0] + &x[1])?.chunk(-1)?;
            values * gates.gelu()
        })
    }),
    op("BiasAdd", 1, 3..=3, |_| one(|x| &x[0] + &x[1] + &x[2])),
];
