//! Sizes and boxes.

use serde::{Deserialize, Serialize};

/// The size of an image, in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Size {
    pub(crate) width: u32,
    pub(crate) height: u32,
}

impl Size {
    pub(crate) fn middle_square(self) -> Bounds {
        Bounds::from_centre(self.bounds().centre(), [self.width.min(self.height) as f32; 2])
    }

    pub(crate) fn new(width: u32, height: u32) -> Self {
        Self { width, height }
    }

    pub(crate) fn transposed(self) -> Self {
        Self::new(self.height, self.width)
    }

    /// The width and the height.
    pub(crate) fn extent(self) -> [f32; 2] {
        [self.width as f32, self.height as f32]
    }

    /// The last two axes of a tensor of such images.
    pub(crate) fn axes(self) -> [usize; 2] {
        [self.height as usize, self.width as usize]
    }

    pub(crate) fn bounds(self) -> Bounds {
        Bounds::from_corner([0.0; 2], self.extent())
    }

    /// Scales both sides by a factor, to at least one pixel each.
    pub(crate) fn scaled(self, factor: f32) -> Self {
        let [width, height] = self.extent().map(|side| (side * factor).round().max(1.0) as u32);
        Self { width, height }
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}×{}", self.width, self.height)
    }
}

/// A box, in pixels from the top left corner of an upright image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    /// Its left edge.
    pub xmin: f32,
    /// Its top edge.
    pub ymin: f32,
    /// Its right edge.
    pub xmax: f32,
    /// Its bottom edge.
    pub ymax: f32,
}

impl Bounds {
    /// The whole of an image, in normalised coordinates.
    pub(crate) const UNIT: Self = Self { xmin: 0.0, ymin: 0.0, xmax: 1.0, ymax: 1.0 };

    pub(crate) fn new([xmin, ymin, xmax, ymax]: [f32; 4]) -> Self {
        Self { xmin, ymin, xmax, ymax }
    }

    pub(crate) fn from_corner([x, y]: [f32; 2], [width, height]: [f32; 2]) -> Self {
        Self::new([x, y, x + width, y + height])
    }

    pub(crate) fn from_centre([x, y]: [f32; 2], [width, height]: [f32; 2]) -> Self {
        Self::new([x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0])
    }

    pub(crate) fn edges(self) -> [f32; 4] {
        [self.xmin, self.ymin, self.xmax, self.ymax]
    }

    pub(crate) fn centre(self) -> [f32; 2] {
        [self.xmin.midpoint(self.xmax), self.ymin.midpoint(self.ymax)]
    }

    /// The width and the height, which are 0 if it is empty.
    pub(crate) fn extent(self) -> [f32; 2] {
        [(self.xmax - self.xmin).max(0.0), (self.ymax - self.ymin).max(0.0)]
    }

    pub(crate) fn area(self) -> f32 {
        self.extent().iter().product()
    }

    /// The part of this box that lies inside `other`.
    pub(crate) fn clipped_to(self, other: Self) -> Self {
        let [xmin, xmax] = [self.xmin, self.xmax].map(|x| x.max(other.xmin).min(other.xmax));
        let [ymin, ymax] = [self.ymin, self.ymax].map(|y| y.max(other.ymin).min(other.ymax));
        Self { xmin, ymin, xmax, ymax }
    }

    /// The intersection over union.
    pub(crate) fn iou(self, other: Self) -> f32 {
        let shared = self.clipped_to(other).area();
        if shared > 0.0 { shared / (self.area() + other.area() - shared) } else { 0.0 }
    }

    /// Applies to this box the scaling and translation that take `from` to `to`.
    pub(crate) fn remapped(self, from: Self, to: Self) -> Self {
        let ([from_width, from_height], [width, height]) = (from.extent(), to.extent());
        let x = |x: f32| to.xmin + (x - from.xmin) * (width / from_width);
        let y = |y: f32| to.ymin + (y - from.ymin) * (height / from_height);
        Self::new([x(self.xmin), y(self.ymin), x(self.xmax), y(self.ymax)])
    }

    /// Flips the box horizontally, in an image of this width.
    pub(crate) fn mirrored(self, width: f32) -> Self {
        Self { xmin: width - self.xmax, xmax: width - self.xmin, ..self }
    }

    /// Swaps the box's x and y axes.
    pub(crate) fn transposed(self) -> Self {
        Self::new([self.ymin, self.xmin, self.ymax, self.xmax])
    }
}
