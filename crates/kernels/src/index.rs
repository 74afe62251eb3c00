//! Reading and accumulating at given indices, along the middle axis of `[outer, len, inner]`.
//!
//! The indices have the shape `[outer, count, inner]`, or `[outer, count]` to pick whole rows.

use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::simd::{Pack, Simd, for_packs, vectorized};
use crate::threads::{self, GRAIN};
use crate::{Error, Float, Number, Result};

precompiled!(
    /// `picked[o, c, i] = table[o, indices[o, c, i], i]`, for a `table` of the given shape.
    pub fn gather<T: Number>(
        table: &[T],
        shape: [usize; 3],
        indices: &[i64],
        picked: &mut [T],
    ) -> Result<()> {
        let Some(plan) = Plan::new(table.len(), shape, indices, picked.len())? else {
            return Ok(());
        };
        let per_task = GRAIN.div_ceil(plan.run);
        let tasks = picked.chunks_mut(per_task * plan.run).zip(indices.chunks(per_task));
        threads::for_each(tasks.enumerate(), |(task, (picked, indices))| {
            let offsets = plan.offsets(task * per_task, indices);
            for (to, offset) in picked.chunks_exact_mut(plan.run).zip(offsets) {
                match to {
                    [one] => *one = table[offset],
                    row => row.copy_from_slice(&table[offset..offset + plan.run]),
                }
            }
        });
        Ok(())
    }
);

precompiled!(
    /// `out[o, c, i] = Σ weights[t, c] × table[o, indices[t, c], i]`, for `taps` values of `t`.
    pub fn resample<T: Float>(
        table: &[T],
        shape: [usize; 3],
        taps: usize,
        indices: &[i64],
        weights: &[T],
        out: &mut [T],
    ) -> Result<()> {
        let ([outer, len, inner], count) = (shape, indices.len() / taps.max(1));
        ensure!(taps > 0, "there must be a tap");
        check_len("the table", table.len(), &shape)?;
        check_len("the weights", weights.len(), &[taps, count])?;
        check_len("the output", out.len(), &[outer, count, inner])?;
        if let Some(&index) = indices.iter().find(|&&index| index as u64 >= len as u64) {
            return Err(Error::Index { index, len });
        }
        let per_task = GRAIN.div_ceil(inner.max(1));
        threads::for_each(out.chunks_mut(per_task * inner.max(1)).enumerate(), |(task, out)| {
            let (mut slab, mut position) = (task * per_task / count, task * per_task % count);
            vectorized!(simd => for out in out.chunks_mut(inner) {
                let terms = (0..taps).map(|tap| tap * count + position);
                let terms = terms.map(|at| (&table[(slab * len + indices[at] as usize) * inner..], weights[at]));
                weighted_sum(simd, terms, out);
                (slab, position) = if position + 1 == count { (slab + 1, 0) } else { (slab, position + 1) };
            });
        });
        Ok(())
    }
);

#[inline(always)]
fn weighted_sum<'a, T: Float, S: Simd<T>>(
    simd: S,
    terms: impl Iterator<Item = (&'a [T], T)> + Clone,
    out: &mut [T],
) {
    if let [one] = out {
        return *one = terms.fold(T::ZERO, |sum, (row, weight)| sum + row[0] * weight);
    }
    for_packs!(S, out.len(), |N, lanes| {
        let mut sum = Pack::<T, S, N>::splat(simd, T::ZERO);
        for (row, weight) in terms.clone() {
            sum = Pack::load(simd, &row[lanes()]).mul_add(Pack::splat(simd, weight), sum);
        }
        sum.store(&mut out[lanes()]);
    });
}

precompiled!(
    /// The transpose of [`gather`]: zeroes `table`, then adds each value at its index, in order.
    pub fn scatter<T: Number>(
        values: &[T],
        indices: &[i64],
        shape: [usize; 3],
        table: &mut [T],
    ) -> Result<()> {
        let Some(plan) = Plan::new(table.len(), shape, indices, values.len())? else {
            table.fill(T::ZERO);
            return Ok(());
        };
        let [_, len, inner] = shape;
        let slabs = GRAIN.div_ceil(len.max(plan.count) * inner);
        let values = values.chunks(slabs * plan.count * inner);
        let indices = indices.chunks(slabs * plan.count * inner / plan.run);
        let tasks = table.chunks_mut(slabs * len * inner).zip(values).zip(indices);
        threads::for_each(tasks, |((table, values), indices)| {
            table.fill(T::ZERO);
            for (from, offset) in values.chunks_exact(plan.run).zip(plan.offsets(0, indices)) {
                for (sum, &value) in table[offset..].iter_mut().zip(from) {
                    *sum = sum.plus(value);
                }
            }
        });
        Ok(())
    }
);

struct Plan {
    len: usize,
    count: usize,
    inner: usize,
    /// The consecutive elements that share an index: `inner` or 1.
    run: usize,
}

impl Plan {
    /// Checks the sizes and every index. Returns `None` if no element is picked.
    fn new(
        table: usize,
        shape: [usize; 3],
        indices: &[i64],
        picked: usize,
    ) -> Result<Option<Self>> {
        check_len("the table", table, &shape)?;
        let [outer, len, inner] = shape;
        if let Some(&index) = indices.iter().find(|&&index| index as u64 >= len as u64) {
            return Err(Error::Index { index, len });
        }
        let run = if indices.len() == picked { 1 } else { inner };
        ensure!(
            picked.is_multiple_of(outer * inner) && indices.len().checked_mul(run) == Some(picked),
            "{} indices into {shape:?} don't pick {picked} elements",
            indices.len()
        );
        Ok((picked > 0).then(|| Self { len, count: picked / (outer * inner), inner, run }))
    }

    /// Returns each index's offset in the table. `first` is the position of `indices[0]` among all
    /// indices.
    fn offsets(&self, first: usize, indices: &[i64]) -> impl Iterator<Item = usize> {
        let Self { len, count, inner, run } = *self;
        let first = first * run;
        let (mut slab, mut row, mut column) =
            (first / inner / count, first / inner % count, first % inner);
        indices.iter().map(move |&index| {
            let offset = (slab * len + index as usize) * inner + column;
            column += run;
            if column == inner {
                (row, column) = (row + 1, 0);
                if row == count {
                    (slab, row) = (slab + 1, 0);
                }
            }
            offset
        })
    }
}
