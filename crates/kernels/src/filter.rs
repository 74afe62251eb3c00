//! Choosing some of many elements: the non-zero ones, and each row's largest.

use crate::error::{check_len, check_rows, ensure};
use crate::number::precompiled;
use crate::threads::{self, GRAIN};
use crate::{Number, Result};

/// The positions of the bytes that aren't zero, in order.
pub fn nonzero(mask: &[u8]) -> Vec<i64> {
    let mut parts = vec![Vec::new(); mask.len().div_ceil(GRAIN)];
    threads::for_each(mask.chunks(GRAIN).zip(&mut parts).enumerate(), |(task, (mask, part))| {
        let count = mask.iter().filter(|&&byte| byte != 0).count();
        // Every position is written, but `kept` only advances past non-zero bytes, so there is no
        // branch to mispredict.
        part.resize(count + 1, 0);
        let mut kept = 0;
        for (position, &byte) in (task * GRAIN..).zip(mask) {
            part[kept] = position as i64;
            kept += usize::from(byte != 0);
        }
        part.truncate(count);
    });
    parts.concat()
}

precompiled!(
    /// Writes the first `k` positions that [`order`](crate::sort::order) gives for each row of
    /// `len` elements, without sorting the others.
    pub fn top_k<T: Number>(
        x: &[T],
        len: usize,
        k: usize,
        descending: bool,
        out: &mut [i64],
    ) -> Result<()> {
        check_rows(x.len(), len)?;
        ensure!(k <= len, "there are only {len} elements to take {k} from");
        check_len("the output", out.len(), &[x.len() / len.max(1), k])?;
        if out.is_empty() {
            return Ok(());
        }
        let rows = (GRAIN / 4).div_ceil(len);
        let tasks = x.chunks(rows * len).zip(out.chunks_mut(rows * k));
        threads::try_for_each(tasks, |ranked: &mut Vec<u128>, (x, out)| {
            for (x, out) in x.chunks(len).zip(out.chunks_mut(k)) {
                rank_best(x, k, descending, ranked);
                for (out, &entry) in out.iter_mut().zip(&*ranked) {
                    *out = entry as i64;
                }
            }
            Ok(())
        })
    }
);

/// Fills `ranked` with the first `k` elements of a row's order, where `k` is at least 1. Each entry has
/// the position in its low half, so one integer comparison also breaks ties.
///
/// Whenever the candidates fill their room, only the best `k` are kept, and the worst of those becomes
/// the bar that later elements must beat. Few do, so most of the row is passed over a block at a time.
fn rank_best<T: Number>(row: &[T], k: usize, descending: bool, ranked: &mut Vec<u128>) {
    /// A few vectors' worth, so that one branch covers many comparisons.
    const BLOCK: usize = 32;
    let (flip, room) = (if descending { u64::MAX } else { 0 }, 2 * k + BLOCK);
    // A tie loses, since the earlier element comes first. A NaN on either side never loses here, and
    // is left to its key.
    let loses = |value: T, bar: T| if descending { value <= bar } else { value >= bar };
    let mut bar = None;
    ranked.clear();
    for (start, block) in (0usize..).step_by(BLOCK).zip(row.chunks(BLOCK)) {
        if bar.is_some_and(|bar| block.iter().fold(true, |all, &value| all & loses(value, bar))) {
            continue;
        }
        for (position, &value) in (start..).zip(block) {
            if !bar.is_some_and(|bar| loses(value, bar)) {
                ranked.push(u128::from(sort_key(value) ^ flip) << 64 | position as u128);
            }
        }
        if ranked.len() >= room {
            let (_, &mut worst, _) = ranked.select_nth_unstable(k - 1);
            bar = Some(row[worst as u64 as usize]);
            ranked.truncate(k);
        }
    }
    ranked.select_nth_unstable(k - 1);
    ranked.truncate(k);
    ranked.sort_unstable();
}

/// Maps a number to an integer with the same ordering. NaN is the largest, and both zeros are
/// equal.
fn sort_key<T: Number>(value: T) -> u64 {
    const SIGN: u64 = 1 << 63;
    if !T::IS_FLOAT {
        return value.convert::<i64>() as u64 ^ SIGN;
    }
    match (value.to_f64() + 0.0).to_bits() {
        _ if value.is_unordered() => u64::MAX,
        bits if bits & SIGN == 0 => bits | SIGN,
        bits => !bits,
    }
}
