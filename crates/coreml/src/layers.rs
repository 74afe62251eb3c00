//! Converts each op of a graph to one or more Core ML layers.

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::*;
use overdub_core::ops::Pool;
use overdub_core::{Result, Tensor, ensure};
use overdub_graph::{Node, Value};

use crate::arithmetic::Arithmetic::{Product, Sum};
use crate::blobs::{Blobs, blob_shape, refusal, sizes, weights};
use crate::proto::Empty;
use crate::proto::layer::{self, Curve, Kind, Line};

/// A context that decomposes the composite ops which have no Core ML layers of their own.
pub(crate) struct Lower;

impl Context for Lower {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let op = call.op();
        let is_whole = [
            op.is::<Concat>(),
            op.is::<Convolution>(),
            op.is::<Enlarge>(),
            op.is::<Fused>(),
            op.is::<Normalize>(),
            op.is::<Pooling>(),
            op.is::<Softmax>(),
        ];
        if is_whole.contains(&true) || op.is::<Activation>() || op.is::<Unary>() {
            call.proceed()
        } else {
            call.recurse()
        }
    }
}

fn constant<'a>(value: Value<'a>) -> Result<&'a Tensor> {
    value.constant().ok_or_else(|| refusal("its weights depend on the image"))
}

fn unary(function: i32) -> Kind {
    Kind::Unary(layer::Unary { function, least: 0.0, epsilon: f32::MIN_POSITIVE, scale: 1.0 })
}

/// Returns the stride, the dilation and the padding in Core ML's form.
fn windows(steps: &Steps) -> (Vec<u64>, Vec<u64>, Option<layer::Padding>) {
    let ends = sizes(&steps.before).into_iter().zip(sizes(&steps.after));
    let axes = ends.map(|(before, after)| layer::Border { before, after }).collect();
    let padding = layer::Padding { borders: Some(layer::Borders { axes }) };
    (sizes(&steps.stride), sizes(&steps.dilation), Some(padding))
}

impl Blobs {
    /// Adds the layers for an op. Returns the op's result, and the name of the blob that holds it.
    pub(crate) fn node<'a>(&mut self, node: Node<'a>) -> Result<(Value<'a>, String)> {
        let (op, inputs, outputs) =
            (node.op(), Vec::from_iter(node.inputs()), Vec::from_iter(node.outputs()));
        let (&[x, ..], &[y], false) = (&inputs[..], &outputs[..], op.is_effect()) else {
            return Err(refusal("it has no such layer"));
        };
        ensure!(y.spec().dtype() == x.spec().dtype(), Unsupported, "it has only floats");
        let (shape, blob) = (y.shape(), blob_shape(y.shape())?);
        macro_rules! by_op {
            ($($pattern:pat => $body:expr,)*) => {$(
                if let Some($pattern) = op.downcast_ref() {
                    return Ok((y, $body));
                }
            )*};
        }
        by_op! {
            fused @ Fused { .. } => self.fused(fused, &inputs, shape)?,
            convolution @ Convolution { .. } => self.convolution(convolution, &inputs, None)?,
            MatMul { promotes: false, .. } => self.inner_product(&inputs, None)?,
            pooling @ Pooling { .. } => self.pooling(pooling, x)?,
            reduce @ Reduce { .. } => self.reduce(reduce, x)?,
            norm @ Normalize { .. } => self.normalize(norm, &inputs)?,
            &Softmax { axis: axis @ 1.., log: false, .. } => self.softmax(&self.name(x)?, axis, shape),
            &Concat { axis: axis @ 1.., .. } => self.concat(&inputs, axis)?,
            &binary @ (Binary::Add | Binary::Sub | Binary::Mul | Binary::Div) => self.binary(binary, x, inputs[1], shape)?,
            View::Reshape { .. } => self.reshape(&self.name(x)?, blob_shape(x.shape())?, blob),
            View::Broadcast { .. } => self.broadcast((&self.name(x)?, x.shape()), shape)?,
            View::Permute { axes, .. } => {
                ensure!(axes[0] == 0, Unsupported, "the batch must stay first");
                self.permute(&self.name(x)?, std::array::from_fn(|axis| axes.get(axis).copied().unwrap_or(axis)))
            },
            Enlarge { factors, .. } => {
                ensure!(factors.len() == 2, Unsupported, "it needs two spatial axes");
                self.upsample(&self.name(x)?, [factors[0], factors[1]])
            },
        }
        Ok((y, self.activation(op, &self.name(x)?)?))
    }

    fn activation(&mut self, op: &dyn Op, x: &String) -> Result<String> {
        let hard_sigmoid = || Curve::HardSigmoid(Line { slope: 1.0 / 6.0, intercept: 0.5 });
        let ramp = |slope| Curve::HardSigmoid(Line { slope, intercept: 0.0 });
        let mut gated = |curve| {
            let gate = self.curve(x, curve);
            Ok(self.add(Kind::Multiply(Empty {}), &[x, &gate]))
        };
        let curve = match (op.downcast_ref(), op.downcast_ref(), op.downcast_ref()) {
            (Some(Unary::Relu), ..) => Curve::Relu(Empty {}),
            (Some(Unary::Neg), ..) => Curve::Linear(Line { slope: -1.0, intercept: 0.0 }),
            (_, Some(Math::Tanh), _) => Curve::Tanh(Empty {}),
            (_, Some(Math::Exp), _) => return Ok(self.add(unary(layer::EXP), &[x])),
            (.., Some(Activation::Sigmoid { .. })) => Curve::Sigmoid(Empty {}),
            (.., Some(Activation::HardSigmoid { .. })) => hard_sigmoid(),
            (.., Some(&Activation::LeakyRelu { slope, .. })) => {
                Curve::LeakyRelu(Line { slope: slope as f32, intercept: 0.0 })
            }
            (.., Some(Activation::HardSwish { .. })) => return gated(hard_sigmoid()),
            (.., Some(Activation::Silu { .. })) => return gated(Curve::Sigmoid(Empty {})),
            (.., Some(Activation::Relu6 { .. })) => {
                let sixths = self.curve(x, ramp(1.0 / 6.0));
                return Ok(self.line(&sixths, 6.0, 0.0));
            }
            (.., Some(Activation::HardTanh { low: 0.0, high: 1.0, .. })) => ramp(1.0),
            (.., Some(&Activation::HardTanh { low, high, .. })) => {
                return Ok(self.clamp(x, low as f32, high as f32));
            }
            _ => return Err(refusal("it has no such layer")),
        };
        Ok(self.curve(x, curve))
    }

    /// Takes `max(x, low)`, and then `min(x, high)` as `-max(-x, -high)`. A scaled hard sigmoid would be
    /// shorter, but it rounds `x` to a step of the whole range, which loses small values in a wide one.
    fn clamp(&mut self, x: &String, low: f32, high: f32) -> String {
        let at_least = |least, scale| {
            Kind::Unary(layer::Unary { function: layer::THRESHOLD, least, epsilon: 0.0, scale })
        };
        let raised = self.add(at_least(low, 1.0), &[x]);
        let negated = self.add(at_least(-high, -1.0), &[&raised]);
        self.line(&negated, -1.0, 0.0)
    }

    fn fused(&mut self, op: &Fused, inputs: &[Value<'_>], shape: &[usize]) -> Result<String> {
        let [bias, residual] = op.epilogue().terms(inputs);
        let mut y = match op.convolution() {
            Some(convolution) => self.convolution(convolution, inputs, bias)?,
            None => self.inner_product(inputs, bias)?,
        };
        y = match residual.map(|term| (term, term.constant())) {
            Some((_, Some(term))) => self.adjust(Sum, &y, shape, term)?,
            Some((term, None)) => {
                self.combine(Sum, (&y, shape), (&self.name(term)?, term.shape()), shape)?
            }
            None => y,
        };
        self.activate(op.epilogue(), y)
    }

    fn activate(&mut self, epilogue: &Epilogue, y: String) -> Result<String> {
        match epilogue.activation() {
            Some(activation) => self.activation(activation, &y),
            None => Ok(y),
        }
    }

    fn convolution(
        &mut self,
        op: &Convolution,
        inputs: &[Value<'_>],
        bias: Option<Value<'_>>,
    ) -> Result<String> {
        let (ConvPass::Forward, &[outputs, inputs_a_group, height, width]) =
            (op.pass, &op.weight[..])
        else {
            return Err(refusal("it has only plain 2-D convolutions"));
        };
        let (stride, dilation, padding) = windows(&op.options.steps(2)?);
        let layer = layer::Convolution {
            outputs: outputs as u64,
            inputs_a_group: inputs_a_group as u64,
            groups: op.options.group_count() as u64,
            kernel: sizes(&[height, width]),
            stride,
            dilation,
            padding,
            has_bias: bias.is_some(),
            weights: weights(constant(inputs[1])?)?,
            bias: bias.map_or(Ok(None), |bias| weights(constant(bias)?))?,
        };
        Ok(self.add(Kind::Convolution(layer), &[&self.name(inputs[0])?]))
    }

    fn inner_product(&mut self, factors: &[Value<'_>], bias: Option<Value<'_>>) -> Result<String> {
        let (&[1, _], &[inputs, outputs]) = (factors[0].shape(), factors[1].shape()) else {
            return Err(refusal("it multiplies only one row by a matrix"));
        };
        let layer = layer::InnerProduct {
            inputs: inputs as u64,
            outputs: outputs as u64,
            has_bias: bias.is_some(),
            weights: weights(&constant(factors[1])?.transpose(0, 1)?)?,
            bias: bias.map_or(Ok(None), |bias| weights(constant(bias)?))?,
        };
        Ok(self.add(Kind::InnerProduct(layer), &[&self.name(factors[0])?]))
    }

    fn pooling(&mut self, Pooling { kind, options, .. }: &Pooling, x: Value<'_>) -> Result<String> {
        let (steps, kernel) = (options.steps(2)?, options.size().for_axes(2)?);
        let (stride, dilation, padding) = windows(&steps);
        let is_plain = x.shape().len() == 4 && dilation == [1, 1] && !options.is_ceil_mode();
        ensure!(is_plain, Unsupported, "it pools only in 2-D, with no dilation and rounding down");
        let is_padded = steps.before != [0, 0] || steps.after != [0, 0];
        let layer = layer::Pooling {
            is_average: *kind != PoolKind::Max,
            is_global: kernel == x.shape()[2..] && !is_padded,
            kernel: sizes(&kernel),
            stride,
            padding,
            excludes_padding: !options.counts_padding(),
        };
        Ok(self.add(Kind::Pooling(layer), &[&self.name(x)?]))
    }

    /// Adds the layers for a sum or a maximum over all spatial axes. Other reductions are refused.
    fn reduce(&mut self, Reduce { reduction, axes, .. }: &Reduce, x: Value<'_>) -> Result<String> {
        let is_spatial = axes.len() + 2 == x.shape().len() && axes.iter().all(|&axis| axis >= 2);
        let is_average = *reduction == Reduction::Sum;
        ensure!(
            is_spatial && (is_average || *reduction == Reduction::Max),
            Unsupported,
            "it has only sums and maxima over whole images"
        );
        let (stride, _, padding) = windows(&Pool::new(1).steps(2)?);
        let layer = layer::Pooling {
            is_average,
            is_global: true,
            kernel: vec![1; 2],
            stride,
            padding,
            excludes_padding: true,
        };
        let y = self.add(Kind::Pooling(layer), &[&self.name(x)?]);
        Ok(if is_average {
            self.line(&y, x.shape()[2..].iter().product::<usize>() as f32, 0.0)
        } else {
            y
        })
    }

    fn normalize(&mut self, op: &Normalize, inputs: &[Value<'_>]) -> Result<String> {
        let (x, shape) = (self.name(inputs[0])?, inputs[0].shape());
        let by_channel = [&shape[..2], &vec![1; shape.len() - 2]].concat();
        let [mean, variance, weight, bias] =
            [1, 2, 3, 4].map(|input| constant(inputs[input])?.reshape(&by_channel));
        let scale = (weight? / (variance? + op.epsilon)?.sqrt())?;
        let scaled = self.adjust(Product, &x, shape, &scale)?;
        let y = self.adjust(Sum, &scaled, shape, &(bias? - mean * &scale)?)?;
        self.activate(&op.epilogue, y)
    }

    /// Adds the layers for a softmax along `axis`. Core ML's softmax layer works along the
    /// channels, but other programs that read the format apply it to the whole blob. So that layer
    /// is used only where the two agree.
    fn softmax(&mut self, x: &String, axis: usize, shape: &[usize]) -> String {
        if axis == 1 && shape[2..].iter().all(|&size| size == 1) {
            return self.add(Kind::Softmax(Empty {}), &[x]);
        }
        // Move the axis to the channels: only a reduction over those broadcasts back for any other
        // sizes.
        let x = self.swap(x, axis);
        let reduce = |mode| Kind::Reduce(layer::Reduce { mode, axis: 2 });
        let highest = self.add(reduce(layer::MAX), &[&x]);
        let shift = self.line(&highest, -1.0, 0.0);
        let shifted = self.add(Kind::Add(Empty {}), &[&x, &shift]);
        let powers = self.add(unary(layer::EXP), &[&shifted]);
        let sum = self.add(reduce(layer::SUM), &[&powers]);
        let inverse = self.add(unary(layer::INVERSE), &[&sum]);
        let shares = self.add(Kind::Multiply(Empty {}), &[&powers, &inverse]);
        self.swap(&shares, axis)
    }

    fn concat(&mut self, parts: &[Value<'_>], axis: usize) -> Result<String> {
        if let &[only] = parts {
            return self.name(only);
        }
        let parts: Vec<_> = parts
            .iter()
            .map(|&part| Ok(self.swap(&self.name(part)?, axis)))
            .collect::<Result<_>>()?;
        let joined = self.add(Kind::Concat(Empty {}), &Vec::from_iter(&parts));
        Ok(self.swap(&joined, axis))
    }
}
