//! The order of each row's elements.

use std::cmp::Ordering;

use crate::error::{check_len, check_rows};
use crate::number::precompiled;
use crate::threads::{self, GRAIN};
use crate::{Number, Result};

precompiled!(
    /// Writes the indices that sort each row of `len` elements. The sort is stable, and NaN counts
    /// as the largest.
    pub fn order<T: Number>(x: &[T], len: usize, descending: bool, out: &mut [i64]) -> Result<()> {
        check_len("the output", out.len(), &[x.len()])?;
        check_rows(x.len(), len)?;
        let compare = |a: T, b: T| -> Ordering {
            a.partial_cmp(&b).unwrap_or_else(|| a.is_unordered().cmp(&b.is_unordered()))
        };
        let task = (GRAIN / 16).next_multiple_of(len.max(1));
        threads::for_each(x.chunks(task).zip(out.chunks_mut(task)), |(x, out)| {
            for (x, out) in x.chunks(len).zip(out.chunks_mut(len)) {
                out.iter_mut().zip(0..).for_each(|(out, position)| *out = position);
                out.sort_by(|&a, &b| {
                    let (first, second) = if descending { (b, a) } else { (a, b) };
                    compare(x[first as usize], x[second as usize])
                });
            }
        });
        Ok(())
    }
);
