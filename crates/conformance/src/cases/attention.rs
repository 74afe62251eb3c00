//! Attention, at sizes that fill no tile and with each kind of mask.

use overdub_core::op::Attention;
use overdub_core::ops::{self, Attend};
use overdub_core::{Result, Tensor};

use super::{Case, F32, FLOATS, MIXED, applied};
use crate::inputs::Input::{Any, Indices};

fn attend(x: &[Tensor], mask: Option<&Tensor>, options: Attend) -> Result<Tensor> {
    ops::attention(&x[0], &x[1], &x[2], mask, &options)
}

/// Attends over the heads of one projection, so that the inputs are views of the same tensor.
fn packed(x: &[Tensor]) -> Result<Tensor> {
    let parts = (0..3).map(|part| x[0].at(2, part)?.transpose(1, 2));
    attend(&parts.collect::<Result<Vec<_>>>()?, None, Attend::new().causal())
}

/// Uses the large negative numbers that many models mask with. They swamp every score of a query that
/// may look nowhere, which then weighs its keys equally.
fn with_penalties(x: &[Tensor]) -> Result<Tensor> {
    let mask = (x[3].gt(0)?.cast(x[0].dtype())? * -1e9)?;
    attend(x, Some(&mask), Attend::new())
}

#[rustfmt::skip]
pub(super) const CASES: &[Case] = cases! {
    "attention": F32, [Any(&[2, 9, 8]); 3], |x| attend(x, None, Attend::new().causal());
    "attention over several tiles": FLOATS, [Any(&[67, 19]), Any(&[131, 19]), Any(&[131, 21])], |x| attend(x, None, Attend::new());
    "causal attention within one projection": MIXED, [Any(&[1, 70, 3, 2, 16])], packed;
    "attention with wide heads": MIXED, [Any(&[5, 128]), Any(&[19, 128]), Any(&[19, 128])], |x| attend(x, None, Attend::new().causal_after(9));
    "attention with grouped heads and key lengths": FLOATS, [Any(&[3, 4, 2, 8]), Any(&[3, 2, 7, 8]), Any(&[3, 2, 7, 5]), Indices(&[3], 8)], |x| ops::attention_with_lengths(&x[0], &x[1], &x[2], &x[3], None, &Attend::new().causal_at_end());
    "attention with a mask that blinds some queries": MIXED, [Any(&[2, 33, 8]), Any(&[2, 3, 8]), Any(&[2, 3, 8]), Any(&[1, 33, 3])], |x| attend(x, Some(&x[3].gt(0)?), Attend::new());
    "attention with penalties": F32, [Any(&[2, 33, 8]), Any(&[2, 3, 8]), Any(&[2, 3, 8]), Any(&[1, 33, 3])], with_penalties;
    "attention with dropout": MIXED, [Any(&[2, 35, 8]), Any(&[2, 70, 8]), Any(&[2, 70, 8])], |x| attend(x, None, Attend::new().dropout(0.3));
    "attention and its log-sum-exp": F32, [Any(&[2, 3, 4]), Any(&[2, 5, 4]), Any(&[2, 5, 4])], |x| applied(&Attention::new(Attend::new(), false, false), x);
    "attention and its log-sum-exp, with a learnt mask": F32, [Any(&[2, 3, 4]), Any(&[2, 5, 4]), Any(&[2, 5, 4]), Any(&[1, 3, 5])], |x| applied(&Attention::new(Attend::new(), true, false), x);
};
