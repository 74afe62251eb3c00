//! Operators that interpolate images: resizing and grid sampling.

use overdub_core::op::{Resample, apply};
use overdub_core::ops::{self, Outside};
use overdub_core::{DType, Result, Tensor, ensure};

use super::call::{self, along, check_entries};
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("Resize", 11, 1..=4, |node| {
        let resize = Resize::of(node);
        one(move |x| resize.run(x, x.list(2)?.unwrap_or_default()))
    })
    .settings_from(1),
    op("Resize", 10, 2..=2, upsample).settings_from(1),
    op("Upsample", 7, 1..=1, upsample),
    op("Upsample", 9, 2..=2, upsample).settings_from(1),
    op("GridSample", 16, 2..=2, grid_sample),
];

/// The forms before opset 11 take only scales, which at first were an attribute.
fn upsample(node: &mut Setup<'_>) -> Kernel {
    let fixed = match node.has_input(1) {
        true => Vec::new(),
        false => node.required("scales", Setup::floats),
    };
    let resize = Resize { mapping: Mapping::Asymmetric, round: None, ..Resize::of(node) };
    one(move |x| {
        let scales =
            x.list(1)?.unwrap_or_else(|| fixed.iter().map(|&scale| scale.into()).collect());
        resize.run(x, scales)
    })
}

fn grid_sample(node: &mut Setup<'_>) -> Kernel {
    let (linear, cubic) = (ops::Resize::linear(), ops::Resize::cubic());
    let modes = [
        ("linear", linear),
        ("bilinear", linear),
        ("nearest", ops::Resize::nearest()),
        ("cubic", cubic),
        ("bicubic", cubic),
    ];
    let method = node.choice("mode", &modes).align_corners(node.flag("align_corners", false));
    let outside = node.choice(
        "padding_mode",
        &[
            ("zeros", Outside::Zeros),
            ("border", Outside::Border),
            ("reflection", Outside::Reflection),
        ],
    );
    one(move |x| {
        call::as_floats(&x[0], |images| {
            ops::grid_sample(images, &x[1].cast(images.dtype())?, method, outside)
        })
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

/// How a position of the output maps to one of the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TensorFlowNearest,
    Crop,
}

type Rounding = fn(f64) -> f64;

struct Resize {
    mode: Mode,
    mapping: Mapping,
    /// How nearest-neighbour mode rounds. It is `None` before opset 11, where an axis that shrinks
    /// rounds up and any other rounds down.
    round: Option<Rounding>,
    /// Picks between two scales, when all axes must share one to keep the aspect ratio.
    common_scale: Option<fn(f64, f64) -> f64>,
    axes: Option<Vec<i64>>,
    antialias: bool,
    excludes_outside: bool,
    cubic: f64,
    extrapolation: f64,
}

/// One axis that is resized.
#[derive(Clone, Copy)]
struct Line {
    axis: usize,
    old: usize,
    new: usize,
    scale: f64,
    /// The start and end of the part that is kept, as fractions of the axis.
    crop: [f64; 2],
}

impl Resize {
    fn of(node: &mut Setup<'_>) -> Self {
        use Mapping::*;
        let mappings = [
            ("half_pixel", HalfPixel),
            ("half_pixel_symmetric", HalfPixelSymmetric),
            ("pytorch_half_pixel", PytorchHalfPixel),
            ("align_corners", AlignCorners),
            ("asymmetric", Asymmetric),
            ("tf_half_pixel_for_nn", TensorFlowNearest),
            ("tf_crop_and_resize", Crop),
        ];
        let roundings: [(_, Rounding); 4] = [
            ("round_prefer_floor", |at| (at - 0.5).ceil()),
            ("round_prefer_ceil", |at| (at + 0.5).floor()),
            ("floor", f64::floor),
            ("ceil", f64::ceil),
        ];
        Self {
            mode: node.choice(
                "mode",
                &[("nearest", Mode::Nearest), ("linear", Mode::Linear), ("cubic", Mode::Cubic)],
            ),
            mapping: node.choice("coordinate_transformation_mode", &mappings),
            round: Some(node.choice("nearest_mode", &roundings)),
            common_scale: node.choice(
                "keep_aspect_ratio_policy",
                &[
                    ("stretch", None),
                    ("not_larger", Some(f64::min as _)),
                    ("not_smaller", Some(f64::max as _)),
                ],
            ),
            axes: node.ints("axes"),
            antialias: node.flag("antialias", false),
            excludes_outside: node.flag("exclude_outside", false),
            cubic: node.float_or("cubic_coeff_a", -0.75),
            extrapolation: node.float_or("extrapolation_value", 0.0),
        }
    }

    fn run(&self, x: &Call<'_>, scales: Vec<f64>) -> Result<Tensor> {
        let lines = self
            .lines(x, scales)?
            .into_iter()
            .filter(|line| (line.new, line.scale, line.crop) != (line.old, 1.0, [0.0, 1.0]));
        let dtype = x[0].dtype();
        let is_rounded = self.mode != Mode::Nearest && !dtype.is_float();
        let (mut y, mut outside) =
            (if is_rounded { x[0].cast(DType::F64) } else { x[0].promoted() }?, Vec::new());
        for line in lines.rev() {
            ensure!(line.old > 0, Invalid, "an empty axis can't be resized");
            y = self.along(x, &y, line)?;
            if self.mapping == Mapping::Crop {
                let is_outside =
                    |i| !(0.0..=(line.old - 1) as f64).contains(&self.position(line, i));
                outside.push(along(&x.table(line.new, is_outside)?, line.axis, y.rank())?);
            }
        }
        let y = outside
            .iter()
            .try_fold(y, |y, outside| outside.select(&y.full_like(self.extrapolation)?, y))?;
        if is_rounded { y.round()? } else { y }.cast(dtype)
    }

    fn lines(&self, x: &Call<'_>, mut scales: Vec<f64>) -> Result<Vec<Line>> {
        let shape = x[0].shape();
        let axes = call::listed_axes(self.axes.clone(), shape.len(), shape.len())?;
        let sizes = call::sizes(&x.list(3)?.unwrap_or_default())?;
        let crops = if self.mapping == Mapping::Crop {
            x.list::<f64>(1)?.unwrap_or_default()
        } else {
            Vec::new()
        };
        let fits =
            [[scales.len(), sizes.len()], [sizes.len(), scales.len()]].contains(&[axes.len(), 0]);
        ensure!(fits, Invalid, "it needs either a scale or a size for each of {} axes", axes.len());
        ensure!(
            self.mapping != Mapping::Crop || crops.len() == 2 * axes.len(),
            Invalid,
            "it needs two bounds for each axis"
        );
        ensure!(
            scales.iter().all(|&scale| scale > 0.0),
            Invalid,
            "the scales {scales:?} must be positive"
        );

        scales.extend(sizes.iter().zip(&axes).map(|(&new, &axis)| {
            if new == shape[axis] { 1.0 } else { new as f64 / shape[axis] as f64 }
        }));
        let common = self
            .common_scale
            .filter(|_| !sizes.is_empty())
            .and_then(|pick| scales.iter().copied().reduce(pick));
        let line = |(i, &axis): (usize, &usize)| {
            let (old, scale) = (shape[axis], common.unwrap_or(scales[i]));
            let crop =
                if crops.is_empty() { [0.0, 1.0] } else { [crops[i], crops[axes.len() + i]] };
            let new = match (common, sizes.get(i)) {
                (Some(_), _) => (scale * old as f64 + 0.5) as usize,
                (None, Some(&new)) => new,
                // Files hold scales as `f32`, and rely on the product being rounded to `f32` too.
                (None, None) => (scale as f32 * old as f32) as usize,
            };
            Line { axis, old, new: if scale == 1.0 { old } else { new }, scale, crop }
        };
        Ok(axes.iter().enumerate().map(line).collect())
    }

    fn position(&self, Line { old, new, scale, crop: [from, to], .. }: Line, i: usize) -> f64 {
        let (i, last, centred) = (i as f64, (old - 1) as f64, (i as f64 + 0.5) / scale - 0.5);
        match self.mapping {
            Mapping::PytorchHalfPixel | Mapping::AlignCorners if new == 1 => 0.0,
            Mapping::HalfPixel | Mapping::PytorchHalfPixel => centred,
            Mapping::HalfPixelSymmetric => centred + (old as f64 - new as f64 / scale) / 2.0,
            Mapping::AlignCorners => i * last / (new - 1) as f64,
            Mapping::Asymmetric => i / scale,
            Mapping::TensorFlowNearest => (i + 0.5) / scale,
            Mapping::Crop if new == 1 => (from + to) / 2.0 * last,
            Mapping::Crop => from * last + i * (to - from) * last / (new - 1) as f64,
        }
    }

    /// The weight of a pixel at this distance.
    fn weight(&self, distance: f64) -> f64 {
        match (self.mode, distance.abs(), self.cubic) {
            (Mode::Cubic, d @ ..=1.0, a) => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            (Mode::Cubic, d @ ..2.0, a) => a * (d - 1.0) * (d - 2.0) * (d - 2.0),
            (_, d, _) => (1.0 - d).max(0.0),
        }
    }

    fn along(&self, call: &Call<'_>, x: &Tensor, line: Line) -> Result<Tensor> {
        let Line { axis, old, new, .. } = line;
        let inside = |at: f64| at.clamp(0.0, (old - 1) as f64);
        if self.mode == Mode::Nearest || new == 0 {
            let round = self.round.unwrap_or(if line.scale < 1.0 { f64::ceil } else { f64::floor });
            // Rounding the position to `f32` keeps a tie exact, although the scale has been
            // rounded.
            let source = |i| inside(round((self.position(line, i) as f32).into())) as i64;
            return x.index_select(axis, &call.table(new, source)?);
        }
        // Against aliasing, the filter is widened by as much as the image shrinks.
        let narrowing = if self.antialias { line.scale.min(1.0) } else { 1.0 };
        let radius = (if self.mode == Mode::Cubic { 2.0 } else { 1.0 } / narrowing).ceil();
        let taps = (2.0 * radius) as usize;
        check_entries(new.saturating_mul(taps))?;
        let source =
            |i: usize, tap: usize| self.position(line, i).floor() + 1.0 - radius + tap as f64;
        let weight = |i: usize, tap: usize| match source(i, tap) {
            at if self.excludes_outside && inside(at) != at => 0.0,
            at => self.weight((at - self.position(line, i)) * narrowing),
        };
        let totals =
            Vec::from_iter((0..new).map(|i| (0..taps).map(|tap| weight(i, tap)).sum::<f64>()));
        let share =
            |i: usize, tap: usize| if totals[i] == 0.0 { 0.0 } else { weight(i, tap) / totals[i] };
        let weights = call.table(taps * new, |at| share(at % new, at / new))?.cast(x.dtype())?;
        let sources = call.table(taps * new, |at| inside(source(at % new, at / new)) as i64)?;
        apply(
            &Resample::new(axis),
            &[x, &sources.reshape([taps, new])?, &weights.reshape([taps, new])?],
        )?
        .one()
    }
}
