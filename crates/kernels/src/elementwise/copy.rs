//! Copying strided views into dense order, with SIMD transposes where axes change places.

use super::in_parallel;
use crate::error::{check_len, ensure};
use crate::gemm::Matrix;
use crate::number::precompiled;
use crate::threads::{self, GRAIN};
use crate::{Float, Number, Result, Strided};

precompiled!(
    /// Copies the view's elements to `out`, in order.
    pub fn copy<T: Number>(x: &Strided<'_, T>, out: &mut [T]) -> Result<()> {
        x.check_len(out.len())?;
        // Transposing only moves bits, so integers are treated as floats of the same size.
        let contiguous = x.axes.iter().rev().skip(1).position(|&(_, stride)| stride == 1);
        match (contiguous.filter(|_| x.axes[x.axes.len() - 1].1 > 1), size_of::<T>()) {
            (Some(inner), 4) => transpose::<T, f32>(x, inner, out),
            (Some(inner), 8) => transpose::<T, f64>(x, inner, out),
            _ => in_parallel(out, &|start, out| x.copy_to(start, out)),
        }
        Ok(())
    }
);

precompiled!(
    /// Concatenates views side by side: each of the output's `rows` holds that row of every part in
    /// turn.
    pub fn concat<T: Number>(parts: &[Strided<'_, T>], rows: usize, out: &mut [T]) -> Result<()> {
        let mut starts = vec![0usize];
        for len in parts.iter().map(Strided::len) {
            ensure!(len.is_multiple_of(rows), "{len} elements aren't {rows} whole rows");
            starts.push(starts[starts.len() - 1].saturating_add(len / rows.max(1)));
        }
        let width = starts[parts.len()];
        check_len("the output", out.len(), &[rows, width])?;
        in_parallel(out, &|mut at, mut out| {
            while !out.is_empty() {
                let (row, column) = (at / width, at % width);
                let part = starts.partition_point(|&start| start <= column) - 1;
                let (start, end) = (starts[part], starts[part + 1]);
                let (to, rest) = out.split_at_mut(out.len().min(end - column));
                parts[part].copy_to(row * (end - start) + column - start, to);
                (at, out) = (at + to.len(), rest);
            }
        });
        Ok(())
    }
);

/// Copies a view whose contiguous axis has `between` others between it and the last.
fn transpose<T: Number, Bits: Float>(x: &Strided<'_, T>, between: usize, out: &mut [T]) {
    /// Whole cache lines of the source are read at a time.
    const ROW_UNIT: usize = 16;
    let (outer, rest) = x.axes.split_at(x.axes.len() - between - 2);
    let (rows, middle, (columns, step)) = (rest[0].0, &rest[1..=between], rest[between + 1]);
    let pitch = middle.iter().map(|&(size, _)| size).product::<usize>() * columns;
    let data: &[Bits] = bytemuck::cast_slice(x.data);

    let band = (GRAIN / pitch).max(1).next_multiple_of(ROW_UNIT);
    let planes = bytemuck::cast_slice_mut(out).chunks_mut(rows * pitch).enumerate();
    let bands = planes.flat_map(|(plane, out): (usize, &mut [Bits])| {
        let first = offset(outer, plane);
        (first..).step_by(band).zip(out.chunks_mut(band * pitch))
    });
    let mut bands: Vec<_> = bands.collect();
    let per_task = (GRAIN / (band.min(rows) * pitch)).max(1);
    threads::for_each(bands.chunks_mut(per_task), |bands| {
        for (first, out) in bands {
            for index in 0..pitch / columns {
                let data = &data[*first + offset(middle, index)..];
                let from = Matrix { data, rows: out.len() / pitch, columns, strides: [1, step] };
                from.copy_to(&mut out[index * columns..], pitch);
            }
        }
    });
}

/// Returns the memory offset of the element at a row-major position of these axes.
fn offset(axes: &[(usize, usize)], position: usize) -> usize {
    let step = |(offset, rest), &(size, stride)| (offset + rest % size * stride, rest / size);
    axes.iter().rev().fold((0, position), step).0
}
