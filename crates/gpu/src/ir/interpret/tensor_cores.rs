//! NVIDIA's matrix instructions, as the PTX manual defines them.
//!
//! A word holds two neighbouring elements of a row. Four neighbouring threads hold eight columns of
//! one row, so a warp holds an 8×8 matrix in each register.

use overdub_core::{DType, Result, ensure};

use super::Group;
use crate::grid::WARP;
use crate::ir::Operand;
use crate::ir::scalar::{Bits, widened};

/// Returns the first thread of each active warp.
fn warps(active: &[usize]) -> Result<Vec<usize>> {
    let warps = || active.chunk_by(|a, b| a / WARP == b / WARP);
    let are_whole = warps().all(|threads| threads.len() == WARP);
    ensure!(are_whole, Invalid, "only a part of a warp reaches a matrix instruction");
    Ok(warps().map(|threads| threads[0]).collect())
}

impl Group<'_> {
    fn set(&mut self, register: usize, thread: usize, bits: u64) {
        self.registers[register * self.threads + thread] = bits;
    }

    pub(super) fn load_matrices(
        &mut self,
        first: u32,
        array: u32,
        index: Operand,
        is_transposed: bool,
        active: &[usize],
    ) -> Result<()> {
        for warp in warps(active)? {
            let mut rows = [[0; 8]; WARP];
            for (lane, row) in rows.iter_mut().enumerate() {
                let index = self.read(self.reader(index), warp + lane) as usize;
                let elements = self.arrays[array as usize].words(index, 4)?.as_chunks().0;
                *row = std::array::from_fn(|i| u64::from(u16::from_le_bytes(elements[i])));
            }
            for (register, matrix) in (first as usize..).zip(rows.chunks(8)) {
                let element = |row: usize, column: usize| match is_transposed {
                    true => matrix[column][row],
                    false => matrix[row][column],
                };
                for lane in 0..WARP {
                    let (row, column) = (lane / 4, lane % 4 * 2);
                    let word = element(row, column + 1) << 16 | element(row, column);
                    self.set(register, warp + lane, word);
                }
            }
        }
        Ok(())
    }

    pub(super) fn multiply_matrices(
        &mut self,
        first: u32,
        dtype: DType,
        operands: &[Operand],
        active: &[usize],
    ) -> Result<()> {
        let readers = Vec::from_iter(operands.iter().map(|&operand| self.reader(operand)));
        for warp in warps(active)? {
            // One row of the 8×8 matrices in two operands, side by side.
            let line = |operands: [usize; 2], row: usize| -> [f32; 16] {
                std::array::from_fn(|k| {
                    let word = self.read(readers[operands[k / 8]], warp + 4 * row + k % 8 / 2);
                    widened(dtype, word >> (k % 2 * 16))
                })
            };
            let rows: [_; 16] = std::array::from_fn(|row| line([row / 8, row / 8 + 2], row % 8));
            let columns: [_; 8] = std::array::from_fn(|column| line([4, 5], column));
            for (lane, i) in (0..WARP).flat_map(|lane| (0..4).map(move |i| (lane, i))) {
                let (row, column) = (rows[lane / 4 + i / 2 * 8], columns[lane % 4 * 2 + i % 2]);
                let product: f32 = row.iter().zip(column).map(|(a, b)| a * b).sum();
                let sum = f32::of(self.read(readers[6 + i], warp + lane)) + product;
                self.set(first as usize + i, warp + lane, sum.bits());
            }
        }
        Ok(())
    }
}
