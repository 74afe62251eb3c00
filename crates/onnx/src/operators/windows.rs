//! Convolution and pooling.

use overdub_core::ops::{self, Conv, Padding, Pool};
use overdub_core::{DType, Keep, Result, Tensor, ensure};

use super::call::{along, as_floats};
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("Conv", 1, 2..=3, |node| {
        let options = conv_options(node);
        one(move |x| ops::conv_with_bias(&x[0], &x[1], x.get(2), &options(&x[0], &x[1])?))
    }),
    op("ConvTranspose", 1, 2..=3, conv_transpose),
    op("MaxPool", 1, 1..=1, max_pool).outputs(2),
    op("AveragePool", 1, 1..=1, average_pool),
    op("LpPool", 2, 1..=1, |node| {
        let (windows, power) = (Windows::pooling(node), node.count("p").unwrap_or(2));
        one(move |x| {
            // With explicit zero padding, a window that hangs over the end is summed like any
            // other.
            let slides = windows.over(&x[0], None)?.whole(&x[0]);
            let widths =
                Vec::from_iter(slides.before.iter().zip(&slides.after).map(|(&a, &b)| [a, b]));
            ops::lp_pool(
                &ops::pad(&x[0], widths, Padding::Constant(0.0))?,
                power as f64,
                &slides.pool().padding(0),
            )
        })
    }),
    op("GlobalAveragePool", 1, 1..=1, |_| one(|x| x[0].mean(spatial(&x[0])))),
    op("GlobalMaxPool", 1, 1..=1, |_| one(|x| x[0].max(spatial(&x[0])))),
];

/// Reads a convolution's attributes, and returns what makes its options for an input and a weight.
pub(super) fn conv_options(
    node: &mut Setup<'_>,
) -> impl Fn(&Tensor, &Tensor) -> Result<Conv> + use<> {
    let (windows, groups) = (Windows::of(node), node.count("group").unwrap_or(1));
    move |x, weight| Ok(windows.over(x, Some(weight))?.conv().groups(groups))
}

fn spatial(x: &Tensor) -> Keep<Vec<usize>> {
    Keep((2..x.rank()).collect())
}

/// How the padding is chosen.
#[derive(Clone, Copy, PartialEq)]
enum Auto {
    Given,
    Valid,
    /// Pads so that the output size is the input size divided by the stride, rounded up. An odd
    /// unit of padding goes at the end, or for `SameLower` at the start.
    SameUpper,
    SameLower,
}

/// The window attributes of a convolution or pooling node. A list that is left out is empty.
struct Windows {
    auto: Auto,
    kernel: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Vec<usize>,
    ceil: bool,
}

/// The window settings resolved for one input, with an entry for each spatial axis.
struct Slides {
    kernel: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    before: Vec<usize>,
    after: Vec<usize>,
    ceil: bool,
}

impl Windows {
    fn of(node: &mut Setup<'_>) -> Self {
        use Auto::*;
        let auto = node.choice(
            "auto_pad",
            &[
                ("NOTSET", Given),
                ("", Given),
                ("VALID", Valid),
                ("SAME_UPPER", SameUpper),
                ("SAME_LOWER", SameLower),
            ],
        );
        let [kernel, strides, dilations] = ["kernel_shape", "strides", "dilations"]
            .map(|name| node.sizes(name, 1).unwrap_or_default());
        let pads = node.sizes("pads", 0).unwrap_or_default();
        if auto != Given && pads.iter().any(|&width| width > 0) {
            node.refuse("both `auto_pad` and `pads`");
        }
        if kernel.len() > 3 {
            node.refuse("more than three spatial axes");
        }
        Self { auto, kernel, strides, dilations, pads, ceil: false }
    }

    fn pooling(node: &mut Setup<'_>) -> Self {
        let windows = Self::of(node);
        if windows.kernel.is_empty() {
            node.refuse("no `kernel_shape`");
        }
        // Automatic padding gives the same windows with or without ceil mode.
        Self { ceil: node.flag("ceil_mode", false) && windows.auto == Auto::Given, ..windows }
    }

    /// Resolves the settings for `x`, using the explicit `pads` and ignoring `auto_pad`.
    fn given(&self, x: &Tensor, weight: Option<&Tensor>) -> Result<Slides> {
        let axes = x.rank().saturating_sub(2);
        let kernel = weight
            .map_or(&self.kernel[..], |weight| weight.shape().get(2..).unwrap_or_default())
            .to_vec();
        let filled = |given: &[usize], len, default| {
            if given.is_empty() { vec![default; len] } else { given.to_vec() }
        };
        let (strides, dilations) =
            (filled(&self.strides, axes, 1), filled(&self.dilations, axes, 1));
        let mut before = filled(&self.pads, 2 * axes, 0);
        let fits =
            [kernel.len(), strides.len(), dilations.len()] == [axes; 3] && before.len() == 2 * axes;
        ensure!(
            fits,
            Invalid,
            "its kernel, strides, dilations and pads don't all fit an input of {:?}",
            x.dims()
        );
        ensure!(
            self.kernel.is_empty() || self.kernel == kernel,
            Invalid,
            "its weight's kernel isn't {:?}",
            self.kernel
        );
        Ok(Slides {
            kernel,
            strides,
            dilations,
            after: before.split_off(axes),
            before,
            ceil: self.ceil,
        })
    }

    fn over(&self, x: &Tensor, weight: Option<&Tensor>) -> Result<Slides> {
        let mut slides = self.given(x, weight)?;
        for a in (0..slides.kernel.len()).filter(|_| self.keeps_size()) {
            // The padding depends only on the size modulo the stride, so any size with the same
            // remainder will do.
            let (size, stride) = (x.dims()[a + 2], slides.strides[a]);
            let left_over = (size.hint().max(1) as usize - 1) % stride + 1;
            let size = if (size - left_over) % stride == 0 { left_over } else { 0 };
            let total = slides.reach(a, size.div_ceil(slides.strides[a])).saturating_sub(size);
            [slides.before[a], slides.after[a]] =
                self.share(total as i64).map(|width| width as usize);
        }
        Ok(slides)
    }

    fn keeps_size(&self) -> bool {
        matches!(self.auto, Auto::SameUpper | Auto::SameLower)
    }

    /// Splits a total padding into the parts before and after.
    fn share(&self, total: i64) -> [i64; 2] {
        let half = total.div_euclid(2);
        if self.auto == Auto::SameUpper { [half, total - half] } else { [total - half, half] }
    }
}

impl Slides {
    /// Returns the distance along axis `a` from the start of the first of `windows` windows to the
    /// end of the last.
    fn reach(&self, a: usize, windows: usize) -> usize {
        let span = |count: usize, step: usize| count.saturating_sub(1).saturating_mul(step);
        let reach =
            span(windows, self.strides[a]).saturating_add(span(self.kernel[a], self.dilations[a]));
        reach.min(i64::MAX as usize / 2) + 1
    }

    fn conv(&self) -> Conv {
        Conv::new()
            .stride(&self.strides[..])
            .dilation(&self.dilations[..])
            .uneven_padding(&self.before[..], &self.after[..])
    }

    fn pool(&self) -> Pool {
        let pool =
            Pool::new(&self.kernel[..]).stride(&self.strides[..]).dilation(&self.dilations[..]);
        pool.uneven_padding(&self.before[..], &self.after[..]).ceil_mode(self.ceil)
    }

    /// Returns the same windows without ceil mode, by padding under any window that hangs over the
    /// end.
    fn whole(mut self, x: &Tensor) -> Self {
        let sizes = if self.ceil { &x.shape()[2..] } else { &[] };
        for (a, &size) in sizes.iter().enumerate() {
            let (start, stride) = (self.before[a] + size, self.strides[a]);
            let windows =
                (start + self.after[a]).saturating_sub(self.reach(a, 1)).div_ceil(stride) + 1;
            let windows = windows - usize::from((windows - 1) * stride >= start);
            self.after[a] = self.after[a].max(self.reach(a, windows).saturating_sub(start));
        }
        Self { ceil: false, ..self }
    }
}

fn conv_transpose(node: &mut Setup<'_>) -> Kernel {
    let (windows, groups) = (Windows::of(node), node.count("group").unwrap_or(1));
    let (extra, wanted) = (node.sizes("output_padding", 0), node.sizes("output_shape", 1));
    one(move |x| {
        let mut slides = windows.given(&x[0], Some(&x[1]))?;
        let axes = slides.kernel.len();
        let fits = extra.iter().chain(&wanted).all(|given| given.len() == axes);
        ensure!(fits, Invalid, "its output's padding and shape need {axes} sizes");
        let mut zeros = Vec::new();
        for a in 0..axes {
            // The size is only needed if the padding follows from it.
            let size = if wanted.is_some() || windows.keeps_size() { x[0].size(a + 2)? } else { 1 };
            let extra = extra.as_ref().map_or(0, |extra| extra[a] as i64);
            let same = windows
                .keeps_size()
                .then(|| size.saturating_mul(slides.strides[a]).min(i64::MAX as usize));
            let [before, after] = match wanted.as_ref().map(|wanted| wanted[a]).or(same) {
                Some(wanted) => windows.share(slides.reach(a, size) as i64 + extra - wanted as i64),
                None => [slides.before[a], slides.after[a]].map(|width| width as i64),
            };
            // Padding is cut from the output, so a negative width adds zeros to it.
            let cuts = [before.max(0), after + before.min(0) - extra];
            [slides.before[a], slides.after[a]] = cuts.map(|cut| cut.max(0) as usize);
            zeros.push(cuts.map(|cut| cut.min(0).unsigned_abs() as usize));
        }
        let y = ops::conv_transpose(&x[0], &x[1], &slides.conv().groups(groups), 0)?;
        let y = ops::pad(&y, zeros, Padding::Constant(0.0))?;
        match x.get(2) {
            Some(bias) => &y + along(bias, 1, y.rank()),
            None => Ok(y),
        }
    })
}

fn average_pool(node: &mut Setup<'_>) -> Kernel {
    let (windows, counts_padding) = (Windows::pooling(node), node.flag("count_include_pad", false));
    one(move |x| {
        let slides = windows.over(&x[0], None)?;
        let pool = slides.pool().count_padding(counts_padding);
        // ONNX's reference then counts the overhang as padding, and ONNX Runtime doesn't.
        let is_disputed = counts_padding
            && windows.pads.is_empty()
            && slides.ceil
            && slides.whole(&x[0]).after.iter().any(|&width| width > 0);
        let message = "runtimes disagree on a window that hangs over the end, with `count_include_pad` and no `pads`";
        ensure!(!is_disputed, Unsupported, "{message}; set `pads`");
        ops::avg_pool(&x[0], &pool)
    })
}

fn max_pool(node: &mut Setup<'_>) -> Kernel {
    let (windows, is_by_columns) = (Windows::pooling(node), node.flag("storage_order", false));
    Box::new(move |x| {
        let slides = windows.over(&x[0], None)?;
        let y = as_floats(&x[0], |x| ops::max_pool(x, &slides.pool()))?;
        let places = (x.outputs > 1).then(|| winners(x, &y, slides.whole(&x[0]), is_by_columns));
        Ok([y].into_iter().chain(places.transpose()?).collect())
    })
}

/// Returns the flat index in the input of each window's first largest value.
fn winners(x: &Call<'_>, y: &Tensor, slides: Slides, is_by_columns: bool) -> Result<Tensor> {
    let mut order = Vec::from_iter(0..y.rank());
    order[2..]
        .iter_mut()
        .zip((2..y.rank()).rev())
        .filter(|_| is_by_columns)
        .for_each(|(slot, axis)| *slot = axis);
    let stored = Vec::from_iter(order.iter().map(|&axis| x[0].shape()[axis]));
    // The positions count from 1, so that the padding's zeros stand out.
    let positions =
        (x.place(&Tensor::arange(x[0].len())?)? + 1)?.reshape(stored)?.permute(order)?;
    let (planes, pixels) = (y.shape()[0] * y.shape()[1], y.shape()[2..].iter().product());
    let [positions, values] = [&positions, &x[0]].map(|all| {
        let taps = ops::unfold(all, &slides.kernel[..], &slides.conv())?;
        taps.reshape([planes, slides.kernel.iter().product(), pixels])
    });
    let (positions, values) = (positions?, values?);
    let wins = values
        .eq(y.reshape([planes, 1, pixels]))?
        .maximum(values.is_nan())?
        .minimum(positions.ne(0))?;
    (positions.gather(1, &wins.cast(DType::U8)?.argmax(1)?.unsqueeze(1)?)? - 1)?.reshape(y.shape())
}
