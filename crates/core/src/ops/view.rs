//! Views, which rearrange a tensor without copying it.

use super::create::progression;
use crate::error::{InOp, ensure};
use crate::identity::identified_by_value;
use crate::layout::{self, Dims, Layout};
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, run};
use crate::size::{self, NewShape, Position, Shape, Size, Sizes, Span};
use crate::{Axes, Axis, Result, Tensor};

/// A rearrangement of one input. The core runs these itself, for every device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum View {
    /// The same elements in row-major order. It copies if no strides can express that.
    #[non_exhaustive]
    Reshape {
        /// The result's shape.
        shape: Vec<Size>,
    },
    /// The axes in another order.
    #[non_exhaustive]
    Permute {
        /// The input's axis for each of the result's.
        axes: Vec<usize>,
    },
    /// Elements repeated along new leading axes, and along axes of size 1.
    #[non_exhaustive]
    Broadcast {
        /// The result's shape.
        shape: Vec<Size>,
    },
    /// Evenly spaced positions along one axis.
    #[non_exhaustive]
    Slice {
        /// The axis.
        axis: usize,
        /// The first position.
        start: Size,
        /// The number of positions.
        len: Size,
        /// The distance between them.
        step: usize,
    },
    /// The same values, but no gradient.
    StopGradient,
}

impl Op for View {
    identified_by_value!();

    fn name(&self) -> &str {
        match self {
            Self::Reshape { .. } => "reshape",
            Self::Permute { .. } => "permute",
            Self::Broadcast { .. } => "broadcast_to",
            Self::Slice { .. } => "slice",
            Self::StopGradient => "stop_gradient",
        }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        let shape: Sizes = match *self {
            Self::Reshape { ref shape } => {
                layout::count(&size::hints(shape))?;
                let (len, needed) = (x.count(), size::product(shape));
                ensure!(
                    len.must_equal(needed),
                    Invalid,
                    "{shape:?} needs {needed} elements, not {len}"
                );
                shape[..].into()
            }
            Self::Permute { ref axes } => {
                let each_once = axes.len() == x.rank() && (0..x.rank()).all(|a| axes.contains(&a));
                ensure!(each_once, Invalid, "{axes:?} doesn't name each axis once");
                axes.iter().map(|&axis| x.dims()[axis]).collect()
            }
            Self::Broadcast { ref shape } => {
                let joint = size::broadcast(x.dims(), shape)?;
                // Each call of a compiled function checks this again, so it needs no guard.
                let fits = size::hints(&joint) == size::hints(shape);
                ensure!(fits, Invalid, "it doesn't broadcast to {shape:?}");
                shape[..].into()
            }
            Self::Slice { axis, start, len, step } => {
                let (size, first, count) = (x.dim(axis)?.hint(), start.hint(), len.hint());
                ensure!(step > 0, Invalid, "the step must be at least 1");
                let reach = (i128::from(count) - 1).saturating_mul(step as i128) + 1;
                let end = i128::from(first) + if count > 0 { reach } else { count.into() };
                let fits = first >= 0 && count >= 0 && end <= size.into();
                ensure!(fits, Invalid, "{first}..{end} isn't within 0..{size}");
                size::resized(x.dims(), axis, len)
            }
            Self::StopGradient => x.dims().into(),
        };
        Ok(Spec::sized(&shape, x).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let mut op = self.clone();
        match &mut op {
            Self::Reshape { shape } | Self::Broadcast { shape } => {
                size::replace_all(shape, replace)
            }
            Self::Slice { start, len, .. } => (*start, *len) = (replace(*start), replace(*len)),
            Self::Permute { .. } | Self::StopGradient => return None,
        }
        Some(Box::new(op))
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        let mut new = x.layout().clone();
        match *self {
            Self::Reshape { ref shape } => match x.layout().reshaped(&size::pinned(shape)) {
                Some(layout) => new = layout,
                None => {
                    let dense = run(&Contiguous, &[x])?;
                    ensure!(dense.layout().is_row_major(), Device, "its copy isn't row-major");
                    return self.evaluate(&[&dense]);
                }
            },
            Self::Permute { ref axes } => {
                new.shape = axes.iter().map(|&axis| x.shape()[axis]).collect();
                new.strides = axes.iter().map(|&axis| x.strides()[axis]).collect();
            }
            Self::Broadcast { ref shape } => {
                let strides = (0..shape.len()).map(|axis| new.broadcast_stride(shape.len(), axis));
                new = Layout { shape: size::pinned(shape), strides: strides.collect(), ..new };
            }
            Self::Slice { axis, start, len, step } => {
                let (start, len) = (start.pinned(), len.pinned());
                new.offset += start * new.strides[axis];
                new.shape[axis] = len;
                new.strides[axis] *= if len > 1 { step } else { 1 };
            }
            Self::StopGradient => {}
        }
        Ok(Some(Tensor::new(x.storage().clone(), new).into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([shape], rule) = (forward.inputs()?.map(|x| Sizes::from(x.dims())), Derivative::new());
        let rule = match *self {
            Self::Reshape { .. } => rule.input(0, move |dy| dy.reshape(&shape)),
            Self::Permute { ref axes } => {
                let mut inverse: Vec<_> = (0..axes.len()).collect();
                inverse.sort_by_key(|&position| axes[position]);
                rule.input(0, move |dy| dy.permute(&inverse[..]))
            }
            Self::Broadcast { .. } => rule.input(0, move |dy| dy.sum_to(&shape)),
            Self::Slice { axis, start, step, .. } => {
                rule.input(0, move |dy| dy.spread(axis, start, step, shape[axis]))
            }
            Self::StopGradient => return Ok(Some(rule)),
        };
        let rule = if matches!(self, Self::Slice { .. }) { rule } else { rule.masking_nothing() };
        Ok(Some(rule.linear()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let batched = |shape: &[Size]| [&[batch.size()], shape].concat();
        let op = match *self {
            Self::Reshape { ref shape } => Self::Reshape { shape: batched(shape) },
            Self::Permute { ref axes } => Self::Permute {
                axes: [0].into_iter().chain(axes.iter().map(|axis| axis + 1)).collect(),
            },
            Self::Broadcast { ref shape } => {
                let aligned = batch.aligned(0, shape.len())?;
                return Ok(Some(aligned.broadcast_to(batched(shape))?.into()));
            }
            Self::Slice { axis, start, len, step } => {
                Self::Slice { axis: axis + 1, start, len, step }
            }
            Self::StopGradient => Self::StopGradient,
        };
        batch.leading(&op, ..)
    }
}

/// The primitive that copies a view into new row-major storage. Only back ends see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Contiguous;

impl Op for Contiguous {
    identified_by_value!();

    fn name(&self) -> &str {
        "contiguous"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        Ok(Spec::like(x).into())
    }
}

/// Returns the start and the exclusive end of a range, or an error if it doesn't fit an axis of
/// this size.
pub(super) fn within(range: impl Span, size: Size) -> Result<[Size; 2]> {
    let [start, end] = range.on_axis(size);
    // The op that takes these checks them again at each call, so this needs no guard.
    let fits = [0, start.hint(), end.hint(), size.hint()].is_sorted();
    ensure!(fits, Invalid, "{start}..{end} isn't within 0..{size}");
    Ok([start, end])
}

/// Returns the sizes of `shape`. One may be -1, and is then inferred so that there are `count`
/// elements in all.
fn completed(shape: &dyn NewShape, count: Size) -> Result<Vec<Size>> {
    let (mut sizes, mut free) = (Vec::new(), Dims::new());
    shape.for_each(&mut |size, is_free| {
        free.extend(is_free.then_some(sizes.len()));
        sizes.push(size);
    });
    ensure!(free.len() <= 1, Invalid, "only one of the sizes {sizes:?} can be -1");
    if let [axis] = free[..] {
        let others = -size::product(&sizes);
        let fits = others.hint() > 0 && count.hint() % others.hint() == 0;
        ensure!(fits, Invalid, "no one size in place of the -1 gives {sizes:?} {count} elements");
        sizes[axis] = count / others;
    }
    Ok(sizes)
}

/// Views. They share the tensor's storage.
impl Tensor {
    /// The size along one axis, as a plain number: see [`shape`](Self::shape).
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> Result<usize> {
        Ok(self.dims()[self.axis("size", axis)?].pinned())
    }

    /// The size along one axis, which may [vary](crate::size) in a compiled function.
    #[track_caller]
    pub fn dim(&self, axis: impl Axis) -> Result<Size> {
        Ok(self.dims()[self.axis("dim", axis)?])
    }

    /// The same elements, in row-major order, under another shape. It copies only if it must.
    /// One size may be -1, for whatever the others leave: `logits.reshape((-1, vocabulary))`.
    #[track_caller]
    pub fn reshape(&self, shape: impl NewShape) -> Result<Self> {
        let shape = completed(&shape, self.count()).in_op("reshape", &[self])?;
        self.unless_shaped(shape, |shape| View::Reshape { shape })
    }

    /// Merges the axes from `first` on into one.
    #[track_caller]
    pub fn flatten(&self, first: impl Axis) -> Result<Self> {
        let (kept, merged) = self.dims().split_at(self.axis("flatten", first)?);
        self.reshape([kept, &[size::product(merged)]].concat())
    }

    /// Adds an axis of size 1, which is the result's `axis`.
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Result<Self> {
        let mut shape = Sizes::from(self.dims());
        shape.insert(axis.resolve(self.rank() + 1).in_op("unsqueeze", &[self])?, 1.into());
        self.reshape(shape)
    }

    /// Removes an axis, which must have size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: impl Axis) -> Result<Self> {
        let mut shape = Sizes::from(self.dims());
        let remove = || {
            let size = shape.remove(axis.resolve(self.rank())?);
            ensure!(size.must_equal(1), Invalid, "the axis has size {size}, not 1");
            Ok(shape)
        };
        self.reshape(remove().in_op("squeeze", &[self])?)
    }

    /// Reorders the axes: the result's axis `i` is this tensor's `axes[i]`.
    #[track_caller]
    pub fn permute(&self, axes: impl Axes) -> Result<Self> {
        let axes = axes.resolve_all(self.rank()).in_op("permute", &[self])?;
        run(&View::Permute { axes: axes.into_vec() }, &[self])
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: impl Axis, b: impl Axis) -> Result<Self> {
        let mut axes: Vec<_> = (0..self.rank()).collect();
        axes.swap(self.axis("transpose", a)?, self.axis("transpose", b)?);
        run(&View::Permute { axes }, &[self])
    }

    /// Repeats the elements along new leading axes, and along axes of size 1.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Shape) -> Result<Self> {
        self.unless_shaped(shape.sizes().into_vec(), |shape| View::Broadcast { shape })
    }

    /// A range of positions along one axis. A negative one counts from the end, and a range that runs
    /// past the end is an error.
    #[track_caller]
    pub fn slice(&self, axis: impl Axis, range: impl Span) -> Result<Self> {
        self.slice_by(axis, range, 1)
    }

    /// One position along an axis, without that axis: PyTorch's `select`. The last is -1.
    #[track_caller]
    pub fn at(&self, axis: impl Axis, position: impl Position) -> Result<Self> {
        self.slice(axis, position..=position)?.squeeze(axis)
    }

    /// Every `step`th position of a range along one axis.
    #[track_caller]
    pub fn slice_by(&self, axis: impl Axis, range: impl Span, step: usize) -> Result<Self> {
        let view = || {
            let axis = axis.resolve(self.rank())?;
            let [start, end] = within(range, self.dims()[axis])?;
            ensure!(step > 0, Invalid, "the step must be at least 1");
            let len = if step == 1 { end - start } else { (end - start - 1) / step + 1 };
            Ok(View::Slice { axis, start, len, step })
        };
        run(&view().in_op("slice", &[self])?, &[self])
    }

    /// Returns the same values, which every derivative treats as a constant.
    #[track_caller]
    pub fn stop_gradient(&self) -> Result<Self> {
        run(&View::StopGradient, &[self])
    }

    /// The transpose of a slice: these elements at `start`, `start + step` and so on, among zeros.
    pub(crate) fn spread(
        &self,
        axis: usize,
        start: impl Into<Size>,
        step: usize,
        size: impl Into<Size>,
    ) -> Result<Self> {
        let (start, len, size) = (start.into(), self.dims()[axis], size.into());
        if len.is(size) {
            return Ok(self.clone());
        }
        if step == 1 {
            return self.bordered(axis, [start, size - start - len], 0.into());
        }
        let places = progression(start, step.into(), len, self.device())?;
        self.scatter(axis, &places.along(axis, self.dims())?, size)
    }

    /// Lays this vector along one axis, and repeats it along the others of `shape`.
    #[track_caller]
    pub(crate) fn along(&self, axis: usize, shape: impl Shape) -> Result<Self> {
        let shape = shape.sizes();
        let line = self.reshape(size::resized(&vec![1.into(); shape.len()], axis, self.count()))?;
        line.broadcast_to(size::resized(&shape, axis, self.count()))
    }

    /// Resolves an axis that was passed to the function `name`.
    #[track_caller]
    pub(crate) fn axis(&self, name: &str, axis: impl Axis) -> Result<usize> {
        axis.resolve(self.rank()).in_op(name, &[self])
    }

    #[track_caller]
    fn unless_shaped(&self, shape: Vec<Size>, view: fn(Vec<Size>) -> View) -> Result<Self> {
        if size::are_same(&shape, self.dims()) {
            Ok(self.passed_through())
        } else {
            run(&view(shape), &[self])
        }
    }
}
