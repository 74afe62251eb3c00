//! Holding out a validation split where there is none.

use std::collections::BTreeMap;

use overdub_core::Result;

use super::{Example, Part, Split, fixed_shuffle};

/// One example in this many is held out.
const HOLD_OUT_EVERY: usize = 10;
/// A larger validation split would slow each epoch, and choose among them no better.
const MAX_HELD_OUT: usize = 2000;

/// Takes a tenth of each class for validation, and returns the rest and that tenth. An example with
/// several classes counts for its rarest.
pub(super) fn hold_out<S: Split>(split: &S) -> Result<(S, Option<S>)> {
    let (examples, counts) = (split.items(), split.counts());
    let mut strata = BTreeMap::<_, Vec<usize>>::new();
    for index in fixed_shuffle(examples.len())? {
        let rarest = examples[index].classes().min_by_key(|&class| (counts[class], class));
        strata.entry(rarest).or_default().push(index);
    }
    let every = HOLD_OUT_EVERY.max(examples.len() / MAX_HELD_OUT);
    let mut is_held_out = vec![false; examples.len()];
    // A class of one or two can't spare any.
    for stratum in strata.values().filter(|stratum| stratum.len() > 2) {
        let count = ((stratum.len() + every / 2) / every).max(1);
        for &index in &stratum[..count] {
            is_held_out[index] = true;
        }
    }
    let (mut kept, mut held_out) = (Vec::new(), Vec::new());
    for (example, is_held_out) in examples.iter().zip(is_held_out) {
        if is_held_out { &mut held_out } else { &mut kept }.push(example.clone());
    }
    let validation = (!held_out.is_empty()).then(|| split.subset(Part::Validation, held_out));
    Ok((split.with_items(kept), validation))
}
