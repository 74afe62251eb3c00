//! Solving a triangular system by substitution.

use overdub_core::Result;
use overdub_kernels::Float;
use overdub_kernels::vectors::add_scaled;

use super::{Block, FEW_ROWS, divide, expect_finite, flaw, subtract_product};
use crate::Triangle;

/// Overwrites `b`, which has rows of `width` elements, with the `x` for which `a × x = b`.
pub(crate) fn solve<T: Float>(
    a: Block<'_, T>,
    triangle: Triangle,
    b: &mut [T],
    width: usize,
) -> Result<()> {
    if b.is_empty() {
        return Ok(());
    }
    for row in (0..b.len() / width).filter(|_| !triangle.is_unit()) {
        expect_finite(&[a.get(row, row)])?;
        if a.get(row, row) == T::ZERO {
            return Err(flaw(format_args!("is singular: element {row} of its diagonal is 0")));
        }
    }
    substitute(a, triangle, b, width)
}

fn substitute<T: Float>(
    a: Block<'_, T>,
    triangle: Triangle,
    b: &mut [T],
    width: usize,
) -> Result<()> {
    let size = b.len() / width;
    if size <= FEW_ROWS {
        substitute_by_rows(a, triangle, b, width);
        return Ok(());
    }
    let half = size / 2;
    let (top, bottom) = b.split_at_mut(half * width);
    let mut parts = [(0, top), (half, bottom)];
    if triangle.is_upper() {
        parts.reverse();
    }
    let [(early_row, early), (late_row, late)] = parts;
    substitute(a.starting_at(early_row, early_row), triangle, early, width)?;
    let factors = [a.starting_at(late_row, early_row), Block::by_rows(early, width)];
    subtract_product(late, [width, 0], factors, early.len() / width)?;
    substitute(a.starting_at(late_row, late_row), triangle, late, width)
}

fn substitute_by_rows<T: Float>(a: Block<'_, T>, triangle: Triangle, b: &mut [T], width: usize) {
    let size = b.len() / width;
    for step in 0..size {
        let row = if triangle.is_upper() { size - 1 - step } else { step };
        let (above, rest) = b.split_at_mut(row * width);
        let (unknown, below) = rest.split_at_mut(width);
        let (first, solved) = if triangle.is_upper() { (row + 1, below) } else { (0, above) };
        for (column, known) in (first..).zip(solved.chunks(width)) {
            add_scaled(unknown, -a.get(row, column), known);
        }
        if !triangle.is_unit() {
            divide(unknown, a.get(row, row));
        }
    }
}
