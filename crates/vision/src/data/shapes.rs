//! The axis-aligned boxes around shapes. Angles are in degrees, clockwise on the screen.

use crate::geometry::Bounds;

impl Bounds {
    /// The box around some points, which are given as x and y in turn.
    pub(super) fn around(coordinates: &[f32]) -> Result<Self, String> {
        let ([first, rest @ ..], []) = coordinates.as_chunks::<2>() else {
            return Err("a shape needs points, each with an x and a y".into());
        };
        let at = |&[x, y]: &[f32; 2]| Self::new([x, y, x, y]);
        Ok(rest.iter().map(at).fold(at(first), Self::union))
    }

    pub(super) fn union(self, other: Self) -> Self {
        Self::new([
            self.xmin.min(other.xmin),
            self.ymin.min(other.ymin),
            self.xmax.max(other.xmax),
            self.ymax.max(other.ymax),
        ])
    }

    /// The box around this one after it is rotated about a point.
    pub(super) fn rotated_about(self, pivot: [f32; 2], degrees: f32) -> Self {
        if degrees == 0.0 {
            return self;
        }
        let ((sin, cos), [width, height], [x, y]) =
            (sin_cos(degrees), self.extent(), self.centre());
        let [right, down] = [x - pivot[0], y - pivot[1]];
        let centre = [pivot[0] + right * cos - down * sin, pivot[1] + right * sin + down * cos];
        let [sin, cos] = [sin.abs(), cos.abs()];
        Self::from_centre(centre, [width * cos + height * sin, width * sin + height * cos])
    }

    /// The box around this one after it is rotated about its centre.
    pub(super) fn rotated(self, degrees: f32) -> Self {
        self.rotated_about(self.centre(), degrees)
    }

    pub(super) fn of_ellipse(centre: [f32; 2], [across, down]: [f32; 2], degrees: f32) -> Self {
        let (sin, cos) = sin_cos(degrees);
        let radii = [(across * cos).hypot(down * sin), (across * sin).hypot(down * cos)];
        Self::from_centre(centre, radii.map(|radius| 2.0 * radius))
    }
}

/// Computes in `f64`, so that a right angle leaves no rounding error in the pixels.
fn sin_cos(degrees: f32) -> (f32, f32) {
    let (sin, cos) = f64::from(degrees).to_radians().sin_cos();
    (sin as f32, cos as f32)
}
