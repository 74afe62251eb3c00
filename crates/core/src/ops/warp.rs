//! Affine maps of images: their sampling grids, and rotation.

use super::create::table;
use super::{Outside, Resize, grid_sample};
use crate::error::ensure;
use crate::{Adapt, Device, Result, Size, Tensor};

/// Makes the grid with which [`grid_sample`] applies an affine map to each image.
///
/// For results of `size` pixels along each of their axes, `matrices` is `[batch, axes, axes + 1]`. Each
/// takes a result's point `(x, y, 1)` or `(x, y, z, 1)` to the point that it reads. Give `grid_sample` the
/// same `align_corners`.
#[track_caller]
pub fn affine_grid(
    matrices: &Tensor,
    size: impl AsRef<[usize]>,
    align_corners: bool,
) -> Result<Tensor> {
    let size = size.as_ref();
    matrices.formula("affine_grid", |matrices| {
        let (batch, axes) = (matrices.dim(0)?, size.len());
        ensure!((1..=3).contains(&axes), Invalid, "images have one to three axes, not {axes}");
        matrices.expect("the matrices", (batch, axes, axes + 1), matrices)?;
        let mut shape = vec![Size::from(1); axes + 2];
        (shape[0], shape[axes + 1]) = (batch, axes.into());
        let column = |index: usize| matrices.at(2, index)?.reshape(&shape);
        let mut grid = column(axes)?;
        for (axis, &len) in size.iter().enumerate() {
            let span = if align_corners { len.max(2) - 1 } else { len };
            let coordinate = |pixel: usize| (2.0 * pixel as f64 + 1.0 - len as f64) / span as f64;
            let coordinates = table(len, coordinate, &Device::cpu())?.cast(grid.dtype())?;
            let coordinates = coordinates.to(grid.device())?.along(1 + axis, vec![1; axes + 2])?;
            // A point's coordinates start with that of the last axis.
            grid = (grid + coordinates * column(axes - 1 - axis))?;
        }
        Ok(grid)
    })
}

/// Turns images of `[batch, channels, height, width]` anticlockwise by `angle` radians, and keeps their
/// size. What comes in from outside is zero.
///
/// They turn about their middle, unless `centre` gives another `[row, column]`. The first pixel's own
/// centre is `[0.0, 0.0]`.
///
/// ```
/// use overdub::ops::{Resize, rotate};
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [1, 1, 2, 2])?;
/// let turned = rotate(&x, 90f64.to_radians(), None, Resize::nearest())?;
/// assert_eq!(turned.to_vec::<f32>()?, [2.0, 4.0, 1.0, 3.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn rotate(x: &Tensor, angle: f64, centre: Option<[f64; 2]>, method: Resize) -> Result<Tensor> {
    x.formula("rotate", |x| {
        ensure!(x.rank() == 4, Invalid, "it takes [batch, channels, height, width]");
        let size = [x.size(2)?, x.size(3)?];
        let [height, width] = size.map(|len| len as f64);
        let [row, column] = centre.unwrap_or([(height - 1.0) / 2.0, (width - 1.0) / 2.0]);
        let is_finite = [angle, row, column].iter().all(|number| number.is_finite());
        ensure!(is_finite, Invalid, "the angle and the centre must be finite");

        // The grid runs from -1 to 1 along both axes, so a turn must allow for the aspect ratio.
        let pivot = [(2.0 * column + 1.0) / width - 1.0, (2.0 * row + 1.0) / height - 1.0];
        let (sin, cos) = angle.sin_cos();
        let turn = [[cos, -sin * height / width], [sin * width / height, cos]];
        let rows = turn.iter().zip(pivot).flat_map(|(&[of_x, of_y], fixed)| {
            [of_x, of_y, fixed - of_x * pivot[0] - of_y * pivot[1]]
        });
        let grid = affine_grid(&Tensor::from_vec(rows.collect(), [1, 2, 3])?, size, false)?;
        let grid = grid.cast(x.dtype())?.to(x.device())?;
        let grid = grid.broadcast_to((x.dims()[0], size[0], size[1], 2))?;
        grid_sample(x, &grid, method.align_corners(false), Outside::Zeros)
    })
}
