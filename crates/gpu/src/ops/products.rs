//! Matrix products and convolutions. Each runs as a contraction, unless it is depthwise or the driver
//! runs it in a vendor's library.

use overdub_core::op::{ConvPass, Convolution, Fused, MatMul, Op};
use overdub_core::{Result, Tensor};

use super::Job;
use super::contraction::{Axis, Contraction, Index, flat};
use super::depthwise::Depthwise;
use super::elementwise::{Function, function};
use super::stencil::Magnitudes;
use super::windows::Slide;
use crate::{Value, kernel};

/// The bias, residual and activation that are fused after a product.
#[derive(Default)]
struct Epilogue<'a> {
    /// One value for each position along axis 1.
    bias: Option<&'a Tensor>,
    residual: Option<&'a Tensor>,
    activation: Option<Function>,
}

/// The product of an op's first two inputs: a pass of this convolution, or a matrix product if it
/// is `None`.
#[derive(Clone, Copy)]
struct Product<'a>(Option<&'a Convolution>);

impl Product<'_> {
    /// Returns the contractions that compute the product. Each fills a part of `y`.
    fn contractions(self, job: Job<'_>, y: &Tensor) -> Result<Vec<Contraction>> {
        let (a, b) = (job.inputs[0], job.inputs[1]);
        let Self(Some(op)) = self else { return Ok(vec![of_matrices(a, b, y)?]) };
        match op.pass {
            ConvPass::Forward => Ok(vec![Images::new(op, [a, b, y])?.sliding(op.pass)?]),
            ConvPass::WeightGrad => Ok(vec![Images::new(op, [a, y, b])?.sliding(op.pass)?]),
            ConvPass::InputGrad => Images::new(op, [y, b, a])?.phases().collect(),
        }
    }

    fn by_driver(self, job: Job<'_>) -> Result<Option<Tensor>> {
        let mut matmul = MatMul::PLAIN;
        matmul.promotes = job.specs[0].dtype() != job.inputs[0].dtype();
        let op = self.0.map_or(&matmul as &dyn Op, |op| op);
        let Some((outputs, spreads)) = job.launcher.offer(op, &job.inputs[..2], job.specs)? else {
            return Ok(None);
        };
        let y = outputs.one()?;
        if spreads {
            let has_weights = self.0.is_some_and(|op| op.pass != ConvPass::WeightGrad);
            let weights = has_weights.then(|| Magnitudes::of(job, job.inputs[1])).transpose()?;
            for part in self.contractions(job, &y)? {
                part.mend(job, &y, weights.as_ref())?;
            }
        }
        Ok(Some(y))
    }
}

/// Returns one element of a result, given its product, bias and residual as `terms`.
#[kernel(crate = "crate")]
fn activated_sum(terms: &[Value], activation: Option<&Function>) -> Value {
    let sum = terms.iter().skip(1).fold(terms[0], |sum, term| sum + term);
    activation.map_or(sum, |activation| activation(&[sum]))
}

#[kernel(crate = "crate")]
impl Epilogue<'_> {
    fn at(&self, sum: Value, position: Value, y: &Tensor) -> Value {
        let bias = self.bias.map(|bias| bias[position / y.strides()[1] % bias.len()]);
        let residual = self.residual.map(|residual| residual[position]);
        activated_sum(
            &Vec::from_iter([sum].into_iter().chain(bias).chain(residual)),
            self.activation.as_ref(),
        )
    }
}

impl<'a> Epilogue<'a> {
    /// Returns `None` if the op's activation has no kernel.
    fn of(op: &Fused, inputs: &[&'a Tensor]) -> Option<Self> {
        let [bias, residual] = op.epilogue().terms(inputs);
        let activation =
            op.epilogue().activation().map_or(Some(None), |op| function(op).map(Some))?;
        Some(Self { bias, residual, activation })
    }

    /// Returns the bias and the residual, as tensors that broadcast to a product of this rank.
    fn terms(&self, rank: usize) -> Result<Vec<Tensor>> {
        let bias = self.bias.map(|bias| bias.per_channel(rank)).transpose()?;
        Ok(bias.into_iter().chain(self.residual.cloned()).collect())
    }

    fn run(&self, job: Job<'_>, product: Product<'_>) -> Result<Tensor> {
        if let Some(y) = product.by_driver(job)? {
            return self.after(job, y);
        }
        let (y, extras) =
            (job.output(0)?, Vec::from_iter(self.bias.into_iter().chain(self.residual)));
        let is_whole = product.0.is_none_or(|op| op.pass != ConvPass::InputGrad);
        for part in product.contractions(job, &y)? {
            part.run(job, &y, is_whole, &extras, &|sum, position| self.at(sum, position, &y))?;
        }
        Ok(y)
    }

    /// Applies the epilogue in a separate kernel, to a product that has already been computed.
    fn after(&self, job: Job<'_>, product: Tensor) -> Result<Tensor> {
        let terms = self.terms(product.rank())?;
        let terms = Vec::from_iter([&product].into_iter().chain(&terms));
        if terms.len() == 1 && self.activation.is_none() {
            return Ok(product);
        }
        let y = job.blank_like(&product, product.shape(), product.dtype())?;
        job.map_into(&y, &terms, |terms| activated_sum(terms, self.activation.as_ref())).map(|()| y)
    }
}

fn of_matrices(a: &Tensor, b: &Tensor, c: &Tensor) -> Result<Contraction> {
    let (row, column, [sa, sb, sc]) = (c.rank() - 2, c.rank() - 1, [a, b, c].map(Tensor::strides));
    Ok(Contraction {
        factors: [flat(a)?, flat(b)?],
        starts: [a.offset() as isize, b.offset() as isize, 0],
        bounds: Vec::new(),
        batch: Index::new(
            (0..row).map(|axis| Axis::new(c.shape()[axis], [sa[axis], sb[axis], sc[axis]])),
        ),
        rows: Index::new([Axis::new(c.shape()[row], [sa[row], 0, sc[row]])]),
        columns: Index::new([Axis::new(c.shape()[column], [0, sb[column], sc[column]])]),
        depth: Index::new([Axis::new(a.shape()[column], [sa[column], sb[row], 0])]),
    })
}

pub(super) fn matmul(_: &MatMul, job: Job<'_>) -> Result<Tensor> {
    Epilogue::default().run(job, Product(None))
}

pub(super) fn fused(op: &Fused, job: Job<'_>) -> Result<Option<Tensor>> {
    let epilogue = Epilogue::of(op, job.inputs).filter(|_| job.fits(0));
    epilogue.map(|epilogue| epilogue.run(job, Product(op.convolution()))).transpose()
}

/// Runs a depthwise convolution, with any epilogue. It declines every other op.
pub(super) fn depthwise(op: &dyn Op, job: Job<'_>) -> Result<Option<Tensor>> {
    let parts = match op.downcast_ref::<Fused>() {
        Some(fused) => fused.convolution().zip(Epilogue::of(fused, job.inputs)),
        None => op.downcast_ref().zip(Some(Epilogue::default())),
    };
    let Some((convolution, epilogue)) = parts else { return Ok(None) };
    let Some(depthwise) = Depthwise::new(convolution, job)? else { return Ok(None) };
    let apply = |terms: &[Value]| activated_sum(terms, epilogue.activation.as_ref());
    depthwise.run(job, &epilogue.terms(job.inputs[0].rank())?, &apply).map(Some)
}

pub(super) fn convolution(op: &Convolution, job: Job<'_>) -> Result<Tensor> {
    Epilogue::default().run(job, Product(Some(op)))
}

/// A convolution's input, weight and output, any of which may be a gradient. Each axis has its
/// strides in that order, until `contraction` reorders them for a pass.
struct Images<'a> {
    tensors: [&'a Tensor; 3],
    slides: Vec<Slide>,
    groups: Axis,
    batch: Axis,
    inputs: Axis,
    outputs: Axis,
}

impl<'a> Images<'a> {
    fn new(op: &Convolution, tensors @ [x, w, y]: [&'a Tensor; 3]) -> Result<Self> {
        let (groups, [sx, sw, sy]) = (op.options.group_count(), tensors.map(Tensor::strides));
        let (inputs, outputs) = (w.shape()[1], y.shape()[1] / groups);
        Ok(Self {
            tensors,
            slides: Slide::all(&op.options.steps(w.rank() - 2)?, &w.shape()[2..]),
            groups: Axis::new(groups, [inputs * sx[1], outputs * sw[0], outputs * sy[1]]),
            batch: Axis::new(x.shape()[0], [sx[0], 0, sy[0]]),
            inputs: Axis::new(inputs, [sx[1], sw[1], 0]),
            outputs: Axis::new(outputs, [0, sw[0], sy[1]]),
        })
    }

    /// Builds the contraction of one pass. `order` says which of the tensors are `a`, `b` and `c`.
    fn contraction(
        &self,
        order: [usize; 3],
        shifts: [isize; 3],
        bounds: Vec<Option<(isize, usize)>>,
        [rows, columns, depth]: [Vec<Axis>; 3],
    ) -> Result<Contraction> {
        let index = |axes: Vec<Axis>| {
            Index::new(
                axes.iter().map(|&axis| Axis { strides: order.map(|i| axis.strides[i]), ..axis }),
            )
        };
        Ok(Contraction {
            factors: [flat(self.tensors[order[0]])?, flat(self.tensors[order[1]])?],
            starts: order.map(|i| self.tensors[i].offset() as isize + shifts[i]),
            bounds,
            batch: index(vec![self.groups]),
            rows: index(rows),
            columns: index(columns),
            depth: index(depth),
        })
    }

    /// Returns the three tensors' strides along a spatial axis.
    fn strides(&self, axis: usize) -> [isize; 3] {
        self.tensors.map(|tensor| tensor.strides()[axis + 2] as isize)
    }

    /// Returns the contraction for the forward pass or the weight's gradient. In both, a window
    /// slides over the input.
    fn sliding(&self, pass: ConvPass) -> Result<Contraction> {
        let (mut pixels, mut taps, mut bounds, mut shift) =
            (vec![self.batch], vec![self.inputs], Vec::new(), 0);
        for (axis, slide) in self.slides.iter().enumerate() {
            let ([sx, sw, sy], [input, _, output]) =
                (self.strides(axis), self.tensors.map(|tensor| tensor.shape()[axis + 2]));
            let [stride, dilation, before] =
                [slide.stride, slide.dilation, slide.padding[0]].map(|number| number as isize);
            let window = |step| (slide.padding != [0; 2]).then_some((axis, step));
            pixels.push(Axis {
                size: output,
                strides: [stride * sx, 0, sy],
                window: window(stride),
                is_constant: false,
            });
            taps.push(Axis {
                size: slide.taps,
                strides: [dilation * sx, sw, 0],
                window: window(dilation),
                is_constant: true,
            });
            bounds.push(window(0).map(|_| (-before, input)));
            shift -= before * sx;
        }
        match pass {
            ConvPass::Forward => self.contraction(
                [0, 1, 2],
                [shift, 0, 0],
                bounds,
                [pixels, vec![self.outputs], taps],
            ),
            _ => self.contraction(
                [0, 2, 1],
                [shift, 0, 0],
                bounds,
                [taps, vec![self.outputs], pixels],
            ),
        }
    }

    /// Returns the contractions for the input's gradient, one for each phase: the pixels whose
    /// positions are equal modulo the stride. The same taps reach all of a phase, so it is a dense
    /// convolution of the output's gradient, and no zeros are multiplied.
    fn phases(&self) -> impl Iterator<Item = Result<Contraction>> {
        let sizes = &self.tensors[0].shape()[2..];
        let counts = Vec::from_iter(
            self.slides.iter().zip(sizes).map(|(slide, &size)| slide.stride.min(size)),
        );
        (0..counts.iter().product()).map(move |mut number: usize| {
            let (mut pixels, mut taps, mut bounds, mut shifts) =
                (vec![self.batch], vec![self.outputs], Vec::new(), [0; 3]);
            for (axis, &Slide { taps: count, stride, dilation, padding }) in
                self.slides.iter().enumerate()
            {
                let (phase, [sx, sw, sy]) = (number % counts[axis], self.strides(axis));
                number /= counts[axis];
                // This is the start of the window that reaches the phase's first pixel through
                // `tap`.
                let reach = |tap: usize| (phase + padding[0]) as isize - (tap * dilation) as isize;
                let reaching =
                    Vec::from_iter((0..count).filter(|&tap| reach(tap) % stride as isize == 0));
                let window = |tap| reach(tap) / stride as isize;
                let (first, second) =
                    (reaching.first().map_or(0, |&tap| tap), reaching.get(1).copied());
                let [apart, back] = second.map_or([0; 2], |second| {
                    [(second - first) as isize, window(second) - window(first)]
                });
                let size = (sizes[axis] - phase).div_ceil(stride);
                pixels.push(Axis {
                    size,
                    strides: [stride as isize * sx, 0, sy],
                    window: Some((axis, 1)),
                    is_constant: false,
                });
                taps.push(Axis {
                    size: reaching.len(),
                    strides: [0, apart * sw, back * sy],
                    window: Some((axis, back)),
                    is_constant: true,
                });
                bounds.push(Some((window(first), self.tensors[2].shape()[axis + 2])));
                let moves = [phase as isize * sx, first as isize * sw, window(first) * sy];
                shifts = std::array::from_fn(|i| shifts[i] + moves[i]);
            }
            self.contraction([2, 1, 0], shifts, bounds, [pixels, vec![self.inputs], taps])
        })
    }
}
