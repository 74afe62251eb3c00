//! Convolution and its two gradients, which are each other's derivatives.

use overdub_kernels::conv::Problem;

use super::window::{Motion, PerAxis, Slide, Steps, step_setters, total, with_plain_spatial_sizes};
use crate::derivatives::pull_back;
use crate::error::{InOp, ensure};
use crate::identity::identified_by_value;
use crate::layout::{self, Dims};
use crate::op::{
    Batch, Derivative, Epilogue, Forward, Fused, Op, Outputs, Precision, Spec, exactly, run,
};
use crate::size::{self, Size};
use crate::{Result, Tensor};

/// The options of a convolution. The default has stride 1, no padding and one group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Conv {
    pub(super) motion: Motion,
    groups: usize,
    flip: bool,
}

impl Default for Conv {
    fn default() -> Self {
        Self::new()
    }
}

impl Conv {
    /// The default options.
    pub fn new() -> Self {
        Self { motion: Motion::new(1.into()), groups: 1, flip: false }
    }

    step_setters!();

    /// Splits the channels into groups that don't mix. With one for each channel, it is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Whether to reverse the kernel, for a true convolution. The default is cross-correlation.
    pub fn flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// The number of groups.
    pub fn group_count(&self) -> usize {
        self.groups
    }
}

/// Convolves `x` of `[batch, in_channels, …]` with `weight` of `[out_channels, in_channels / groups, …]`.
///
/// ```
/// use overdub::ops::{self, Conv};
/// use overdub::prelude::*;
///
/// let signal = Tensor::from_vec(vec![1.0f32, 4.0, 9.0], [1, 1, 3])?;
/// let kernel = Tensor::from_vec(vec![-1.0f32, 1.0], [1, 1, 2])?;
/// assert_eq!(ops::conv(&signal, &kernel, &Conv::new())?.to_vec::<f32>()?, [3.0, 5.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn conv(x: &Tensor, weight: &Tensor, options: &Conv) -> Result<Tensor> {
    conv_with_bias(x, weight, None, options)
}

/// [`conv`], plus one `bias` for each output channel.
#[track_caller]
pub fn conv_with_bias(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: &Conv,
) -> Result<Tensor> {
    let (op, weight) = Convolution::new(ConvPass::Forward, x.dims(), weight, options)?;
    match bias {
        Some(bias) => run(&Fused::conv(op, Epilogue::BIAS), &[x, &weight, bias]),
        None => run(&op, &[x, &weight]),
    }
}

/// The transposed convolution of `x` with `weight` of `[in_channels, out_channels / groups, …]`.
///
/// It is the input gradient of a [`conv`] with these options. With a stride, several sizes of input
/// give one size of output: `output_padding`, below the stride, is added to the smallest of them.
#[track_caller]
pub fn conv_transpose(
    x: &Tensor,
    weight: &Tensor,
    options: &Conv,
    output_padding: impl Into<PerAxis>,
) -> Result<Tensor> {
    let shape = transposed_shape(x.dims(), weight.shape(), options, &output_padding.into());
    let (op, weight) = Convolution::new(
        ConvPass::InputGrad,
        &shape.in_op("conv_transpose", &[x, weight])?,
        weight,
        options,
    )?;
    run(&op, &[x, &weight])
}

fn transposed_shape(
    x: &[Size],
    weight: &[usize],
    options: &Conv,
    extra: &PerAxis,
) -> Result<Vec<Size>> {
    let fits = x.len() >= 3 && x.len() == weight.len() && x[1].must_equal(weight[0]);
    ensure!(fits, Invalid, "an input of [batch, channels, …] needs a weight of [channels, _, …]");
    let Steps { stride, dilation, before, after } = options.steps(x.len() - 2)?;
    let extra = extra.for_axes(x.len() - 2)?;
    let mut shape = vec![x[0], Size::from(weight[1]) * options.groups];
    for (a, (&len, &taps)) in x[2..].iter().zip(&weight[2..]).enumerate() {
        ensure!(
            extra[a] < stride[a],
            Invalid,
            "the output padding {} must be below the stride {}",
            extra[a],
            stride[a]
        );
        let reach = |count: Size, step: usize| (count - 1) * step;
        let full = reach(len, stride[a]) + reach(taps.into(), dilation[a]) + extra[a] + 1;
        let size = full - before[a] - after[a];
        ensure!(size.hint() > 0, Invalid, "the padding leaves nothing of an output of {full}");
        shape.push(size);
    }
    Ok(shape)
}

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    /// The output, from the input and the weight.
    Forward,
    /// The input's gradient, from the output's gradient and the weight.
    InputGrad,
    /// The weight's gradient, from the input and the output's gradient.
    WeightGrad,
}

/// A composite op that runs one pass of a convolution.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Convolution {
    /// What is computed.
    pub pass: ConvPass,
    /// The options. `flip` is off here, because the weight is flipped before it reaches the op.
    pub options: Conv,
    /// The shape of the forward pass's input.
    pub input: Vec<Size>,
    /// The shape of the forward pass's weight.
    pub weight: Vec<usize>,
    /// How exactly `f32` factors are taken. Its derivatives inherit that.
    pub precision: Precision,
}

impl Convolution {
    /// The op, and the weight that it takes, which is flipped if the options say so.
    #[track_caller]
    fn new(
        pass: ConvPass,
        input: &[Size],
        weight: &Tensor,
        options: &Conv,
    ) -> Result<(Self, Tensor)> {
        let flipped: Vec<_> = (2..weight.rank()).filter(|_| options.flip).collect();
        let op =
            Self { pass, ..Self::forward(input, weight.shape(), &options.clone().flip(false)) };
        Ok((op, weight.flip(flipped)?))
    }

    /// The forward pass, for an input and a weight of these shapes. `flip` must be off.
    pub fn forward(input: &[Size], weight: &[usize], options: &Conv) -> Self {
        let (options, precision) = (options.clone(), Precision::Full);
        Self {
            pass: ConvPass::Forward,
            options,
            input: input.to_vec(),
            weight: weight.to_vec(),
            precision,
        }
    }

    /// The shape of the forward pass's input, as plain numbers.
    pub fn input_shape(&self) -> Vec<usize> {
        size::pinned(&self.input).into_vec()
    }

    /// Whether it is a matrix product for each pixel: one tap and one group, with no stride or padding.
    pub fn is_pointwise(&self) -> bool {
        let is_plain = |Steps { stride, before, after, .. }| {
            stride.iter().all(|&step| step == 1)
                && before.iter().chain(&after).all(|&width| width == 0)
        };
        let kernel = &self.weight[2..];
        self.options.groups == 1
            && kernel.iter().all(|&taps| taps == 1)
            && self.options.steps(kernel.len()).is_ok_and(is_plain)
    }

    fn slides(&self, input: &[usize]) -> Result<Vec<Slide>> {
        let (weight, groups) = (&self.weight, self.options.groups);
        ensure!(
            input.len() == weight.len(),
            Invalid,
            "the input and the weight need the same rank"
        );
        let slides = self.options.motion.slides(input, &weight.get(2..).unwrap_or(&[]).into())?;
        ensure!(
            weight[1].checked_mul(groups) == Some(input[1]),
            Invalid,
            "the input has {} channels, but the weight takes {} in each of {groups} groups",
            input[1],
            weight[1]
        );
        Ok(slides)
    }

    /// Returns the validated problem for the kernels, and the shape of the forward pass's output.
    /// Symbolic sizes are replaced by their hints.
    pub(crate) fn problem(&self) -> Result<(Problem, Dims)> {
        let input = size::hints(&self.input);
        layout::count(&input)?;
        let slides = self.slides(&input)?;
        let (batch, channels) = (input[0], [input[1], self.weight[0]]);
        let problem = Problem::new(batch, channels, self.options.groups, &Slide::windows(&slides))?;
        Ok((problem.precision(self.precision), Slide::output_shape(&slides, batch, channels[1])))
    }

    pub(super) fn with_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Self {
        let mut op = self.clone();
        size::replace_all(&mut op.input, replace);
        op
    }

    /// The same pass, on `times` as many images.
    pub(super) fn repeated(&self, times: Size) -> Self {
        let mut op = self.clone();
        op.input[0] = op.input[0] * times;
        op
    }

    /// Returns a backward rule that runs `pass` on the two tensors in `kept`, with the gradient in
    /// place of the one that is `None`.
    fn rule(
        &self,
        pass: ConvPass,
        kept: [Option<Tensor>; 2],
    ) -> impl Fn(&Tensor) -> Result<Tensor> + use<> {
        let op = Self { pass, ..self.clone() };
        move |gradient| run(&op, &kept.each_ref().map(|kept| kept.as_ref().unwrap_or(gradient)))
    }

    /// Returns the backward rules. The gradient at each input is another pass of the convolution.
    pub(super) fn backward_rules(&self, inputs: [Tensor; 2]) -> Derivative {
        use ConvPass::{Forward, InputGrad, WeightGrad};
        let [a, b] = inputs.map(Some);
        let (for_a, for_b) = match self.pass {
            Forward => (self.rule(InputGrad, [None, b]), self.rule(WeightGrad, [a, None])),
            InputGrad => (self.rule(Forward, [None, b]), self.rule(WeightGrad, [None, a])),
            WeightGrad => (self.rule(InputGrad, [b, None]), self.rule(Forward, [a, None])),
        };
        Derivative::new().input(0, for_a).input(1, for_b)
    }

    /// The forward pass as one matrix product for each tap.
    fn by_taps(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let slides = self.slides(&with_plain_spatial_sizes(x.dims()))?;
        let (taps, groups) = (Slide::all_taps(&slides, x)?, self.options.groups);
        let (batch, outputs, inputs) = (x.dims()[0], self.weight[0], self.weight[1]);
        let sizes = Vec::from_iter(slides.iter().map(|slide| Size::from(slide.output)));
        let pixels = size::product(&sizes);
        let weight = weight.reshape([groups, outputs / groups, inputs, taps.len()])?;
        let product = |(index, x): (usize, &Tensor)| {
            let weight = weight.slice(3, index..=index)?.squeeze(3)?;
            weight.matmul(&x.reshape((batch, groups, inputs, pixels))?)
        };
        let shape = [&[batch, outputs.into()], &sizes[..]].concat();
        total(taps.iter().enumerate().map(product))?.reshape(shape)
    }
}

impl Op for Convolution {
    identified_by_value!();

    fn name(&self) -> &str {
        match self.pass {
            ConvPass::Forward => "conv",
            ConvPass::InputGrad => "conv_input_grad",
            ConvPass::WeightGrad => "conv_weight_grad",
        }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let (weight, mut output): (_, size::Sizes) =
            (size::of_shape(&self.weight), size::of_shape(&self.problem()?.1).into());
        if self.input.iter().any(|size| size.is_symbolic()) {
            self.input[1].must_equal(self.input[1].hint());
            output = self.options.motion.output_dims(&self.input, &self.weight[2..].into())?;
            output[1] = weight[0];
        }
        let [a, b] = exactly(inputs)?;
        let [a_shape, b_shape, result]: [&[Size]; 3] = match self.pass {
            ConvPass::Forward => [&self.input, weight, &output],
            ConvPass::InputGrad => [&output, weight, &self.input],
            ConvPass::WeightGrad => [&self.input, &output, weight],
        };
        a.expect_float()?;
        a.expect("the first input", a_shape, a)?;
        b.expect("the second input", b_shape, a)?;
        Ok(Spec::sized(result, a).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        Some(Box::new(self.with_sizes(replace)))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (a, b) = (inputs[0], inputs[1]);
        // The forward pass is linear in each argument, so its gradient is the same at any point.
        let zeros = |shape: &[usize]| a.scalar(0)?.broadcast_to(shape);
        let result = match self.pass {
            ConvPass::Forward => self.by_taps(a, b),
            ConvPass::InputGrad => {
                pull_back(&zeros(&self.input_shape())?, a, |x| self.by_taps(x, b))
            }
            ConvPass::WeightGrad => pull_back(&zeros(&self.weight)?, b, |w| self.by_taps(a, w)),
        };
        Ok(Some(result?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        Ok(Some(self.backward_rules(forward.inputs()?).bilinear()))
    }

    /// With a shared weight, the samples are more images. Otherwise they are more groups.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if self.pass != ConvPass::WeightGrad && !batch.is_batched(1) {
            return batch.merged(&self.repeated(batch.size()), ..1);
        }
        // The number of groups is a plain number, so a size that varies must wait for the graph to run.
        let Some(samples @ 1..) = batch.size().constant().map(|size| size as usize) else {
            return Ok(None);
        };
        let (mut op, mut first_axis) = (self.clone(), None);
        op.weight[0] *= samples;
        // One group's shared input can feed the output channels of all samples as it is.
        if batch.is_batched(0) || self.options.groups > 1 || self.pass == ConvPass::InputGrad {
            op.input[1] = op.input[1] * samples;
            op.options.groups *= samples;
            first_axis = Some(1);
        }
        match self.pass {
            ConvPass::WeightGrad => batch.merged_along(&op, &[first_axis, Some(1)], &[0]),
            _ => batch.merged_along(&op, &[first_axis, Some(0)], &[1]),
        }
    }
}
