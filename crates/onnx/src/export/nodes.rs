//! One ONNX node, or a few, for each op of a graph.

use overdub_core::op::*;
use overdub_core::{DType, Error, ErrorKind, Result, Size, Tensor, size};
use overdub_graph::{Node, Value};
use overdub_nn::layers::Recurrence;

use super::draft::Setting::{Float, Int, Ints, Text};
use super::draft::{Draft, Setting, Settings};
use super::quantized;
use crate::tensor::{self, signed};

/// Whether a composite op maps to an ONNX operator. Any other is written as its decomposition.
pub(super) fn is_writable(op: &dyn Op, inputs: &[&Tensor]) -> bool {
    quantized::is_writable(op, inputs)
        || op.is::<ArgSort>()
        || op.is::<Concat>()
        || op.is::<CumSum>()
        || op.is::<Enlarge>()
        || op.is::<Fourier>()
        || op.is::<Normalize>()
        || op.is::<Pooling>()
        || op.is::<Recurrence>()
        || op.is::<Reduce>()
        || op.is::<Softmax>()
        || op.is::<TopK>()
        || op.is::<Unary>()
        || op.downcast_ref().is_some_and(|&op| bitwise(op).is_some())
        || op.downcast_ref().is_some_and(|&op| activation(op).is_some())
        || op.downcast_ref().is_some_and(|op: &Fused| *op.epilogue() == Epilogue::BIAS)
        || op.downcast_ref().is_some_and(|op: &LayerNorm| op.centered)
        || op.downcast_ref().is_some_and(|op: &Convolution| op.pass != ConvPass::WeightGrad)
}

/// Returns an activation's ONNX operator, its attributes, and its extra scalar inputs.
fn activation(op: Activation) -> Option<(&'static str, Settings, Vec<f64>)> {
    Some(match op {
        Activation::Sigmoid { .. } => ("Sigmoid", vec![], vec![]),
        Activation::Softplus { .. } => ("Softplus", vec![], vec![]),
        Activation::HardSwish { .. } => ("HardSwish", vec![], vec![]),
        Activation::HardSigmoid { .. } => {
            ("HardSigmoid", vec![("alpha", Float(1.0 / 6.0))], vec![])
        }
        Activation::LeakyRelu { slope, .. } => ("LeakyRelu", vec![("alpha", Float(slope))], vec![]),
        Activation::Elu { alpha, .. } => ("Elu", vec![("alpha", Float(alpha))], vec![]),
        Activation::HardTanh { low, high, .. } => ("Clip", vec![], vec![low, high]),
        Activation::Relu6 { .. } => ("Clip", vec![], vec![0.0, 6.0]),
        _ => return None,
    })
}

/// Returns the ONNX operator for an op on bits. Shifts have none, as ONNX only shifts unsigned types.
fn bitwise(op: Bitwise) -> Option<&'static str> {
    match op.operator {
        BitOperator::And => Some("BitwiseAnd"),
        BitOperator::Or => Some("BitwiseOr"),
        BitOperator::Xor => Some("BitwiseXor"),
        _ => None,
    }
}

/// Returns the ONNX operator for a binary op. On bools, the maximum and minimum are `Or` and `And`.
fn binary(op: Binary, is_mask: bool) -> Option<(&'static str, Settings)> {
    let name = match op {
        Binary::Add => "Add",
        Binary::Sub => "Sub",
        Binary::Mul => "Mul",
        Binary::Div | Binary::Quotient => "Div",
        Binary::Pow => "Pow",
        Binary::Rem => return Some(("Mod", vec![("fmod", Int(1))])),
        Binary::Maximum if is_mask => "Or",
        Binary::Maximum => "Max",
        Binary::Minimum if is_mask => "And",
        Binary::Minimum => "Min",
        Binary::Gate => return None,
    };
    Some((name, vec![]))
}

fn axis(axis: usize) -> (&'static str, Setting) {
    ("axis", Int(axis as i64))
}

fn unsupported(node: Node<'_>) -> Error {
    let (name, line) = (node.op().name(), node.site().location());
    Error::new(
        ErrorKind::Unsupported,
        format!("ONNX has nothing for {name} or its parts, at {line}"),
    )
}

fn windows(steps: &Steps, kernel: &[usize]) -> Settings {
    vec![
        ("kernel_shape", Ints(signed(kernel))),
        ("strides", Ints(signed(&steps.stride))),
        ("dilations", Ints(signed(&steps.dilation))),
        ("pads", Ints([signed(&steps.before), signed(&steps.after)].concat())),
    ]
}

impl Draft {
    pub(super) fn expand(&mut self, x: &String, dims: &[Size]) -> Result<String> {
        let sizes = self.dims(dims)?;
        Ok(self.add("Expand", &[x, &sizes], vec![]))
    }

    pub(super) fn reshape(&mut self, x: &String, dims: &[Size]) -> Result<String> {
        // Runtimes optimise a reshape better if it has a constant shape, with -1 for the free size.
        let numbers = Vec::from_iter(dims.iter().map(|size| size.constant().unwrap_or(-1)));
        if numbers.iter().filter(|&&number| number == -1).count() <= 1 && !numbers.contains(&0) {
            let sizes = self.constant("sizes", tensor::ints(numbers)?);
            return Ok(self.add("Reshape", &[x, &sizes], vec![]));
        }
        let sizes = self.dims(dims)?;
        Ok(self.add("Reshape", &[x, &sizes], vec![("allowzero", Int(1))]))
    }

    pub(super) fn progression(&mut self, start: Size, step: Size, len: Size) -> Result<String> {
        let [zero, one, len] = [0.into(), 1.into(), len].map(|size| self.size(size));
        let mut values = self.add("Range", &[&zero?, &len?, &one?], vec![]);
        for (op_type, operand, neutral) in [("Mul", step, 1), ("Add", start, 0)] {
            if !operand.is(neutral) {
                let operand = self.size(operand)?;
                values = self.add(op_type, &[&values, &operand], vec![]);
            }
        }
        Ok(values)
    }

    /// Writes the nodes that make an op's results, and returns their names.
    pub(super) fn node(&mut self, node: Node<'_>) -> Result<Vec<String>> {
        let has_complex =
            node.inputs().chain(node.outputs()).any(|x| x.spec().dtype().is_complex());
        if has_complex && !node.op().is::<ComplexView>() {
            let (name, line) = (node.op().name(), node.site().location());
            let message = format!(
                "ONNX can't hold {name} of complex tensors, at {line}; use their `view_as_real`"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let names = node.inputs().map(|value| self.name(value)).collect::<Result<Vec<_>>>()?;
        match (node.op().downcast_ref(), node.op().downcast_ref(), node.op().downcast_ref()) {
            (Some(cond), ..) => self.cond(cond, node, &names),
            (_, Some(repeat), _) => self.repeat(repeat, node, &names),
            (.., Some(&recurrence)) => self.recurrence(recurrence, node, &names),
            _ => node
                .outputs()
                .enumerate()
                .map(|(position, y)| self.result_of(node, &names, position, y))
                .collect(),
        }
    }

    fn result_of(
        &mut self,
        node: Node<'_>,
        names: &[String],
        position: usize,
        y: Value<'_>,
    ) -> Result<String> {
        let (op, x, dtype) = (node.op(), Vec::from_iter(names), y.spec().dtype());
        if let Some(primitive) = op.primitive() {
            return self.primitive(primitive, node, &x, y);
        }
        macro_rules! by_op {
            ($($pattern:pat => $body:expr,)*) => {$(
                if let Some($pattern) = op.downcast_ref() {
                    return Ok($body);
                }
            )*};
        }
        by_op! {
            Quantize => self.quantization("QuantizeLinear", node, &x)?,
            Dequantize => self.quantization("DequantizeLinear", node, &x)?,
            Transfer { .. } => self.add("Identity", &[x[position]], vec![]),
            ComplexView::AsReal | ComplexView::AsComplex => self.add("Identity", &x, vec![]),
            fourier @ Fourier { .. } => self.dft(fourier, x[0], y.dims())?,
            Enlarge { factors, .. } => {
                let scales = Vec::from_iter([1, 1].iter().chain(factors).map(|&factor| factor as f32));
                let scales = self.constant("scales", Tensor::from_vec(scales, [y.dims().len()])?);
                let rounding = vec![("coordinate_transformation_mode", Text("asymmetric")), ("nearest_mode", Text("floor"))];
                self.add("Resize", &[x[0], &String::new(), &scales], rounding)
            },
            fused @ Fused { .. } => match fused.convolution() {
                Some(convolution) => self.convolution(convolution, node, &x)?,
                None => self.add("Gemm", &x, vec![]),
            },
            &Concat { axis: along, .. } => self.add("Concat", &x, vec![axis(along)]),
            &Softmax { axis: along, log, .. } => self.add(if log { "LogSoftmax" } else { "Softmax" }, &x, vec![axis(along)]),
            &LayerNorm { epsilon, .. } => self.add("LayerNormalization", &x, vec![("epsilon", Float(epsilon))]),
            norm @ &Normalize { epsilon, .. } => {
                let y = self.add("BatchNormalization", &[x[0], x[3], x[4], x[1], x[2]], vec![("epsilon", Float(epsilon))]);
                if norm.has_relu() { self.add("Relu", &[&y], vec![]) } else { y }
            },
            &ArgSort { axis, descending, .. } => self.top_positions(x[0], axis, y.dims()[axis], descending)?,
            &TopK { axis, k, descending, .. } => self.top_positions(x[0], axis, k, descending)?,
            op @ Bitwise { .. } => self.add(bitwise(*op).ok_or_else(|| unsupported(node))?, &x, vec![]),
            &CumSum { axis: along, .. } => {
                let along = self.scalar(along as i64, DType::I64)?;
                self.add("CumSum", &[x[0], &along], vec![])
            },
            &Progression { start, step, len, .. } => self.progression(start, step, len)?,
            FromSizes { sizes, .. } => self.dims(sizes).and_then(|sizes| self.reshape(&sizes, y.dims()))?,
            TruePositions { .. } => {
                let flat = self.reshape(x[0], &[(-1).into()])?;
                let (positions, first) = (self.add("NonZero", &[&flat], vec![]), self.ints(&[0])?);
                self.add("Squeeze", &[&positions, &first], vec![])
            },
        }
        if let Some((name, settings, bounds)) = op.downcast_ref().and_then(|&op| activation(op)) {
            let bounds = bounds
                .into_iter()
                .map(|bound| self.scalar(bound, dtype))
                .collect::<Result<Vec<_>>>()?;
            return Ok(self.add(name, &[x, Vec::from_iter(&bounds)].concat(), settings));
        }
        match (op.downcast_ref(), op.downcast_ref(), op.downcast_ref()) {
            (Some(view), ..) => self.view(view, node, x[0], y.dims()),
            (_, Some(convolution), _) => self.convolution(convolution, node, &x),
            (.., Some(pooling)) => self.pooling(pooling, x[0], y.dims().len() - 2),
            _ => Err(unsupported(node)),
        }
    }

    fn top_positions(
        &mut self,
        x: &String,
        along: usize,
        k: Size,
        descending: bool,
    ) -> Result<String> {
        let (count, settings) =
            (self.dims(&[k])?, vec![axis(along), ("largest", Int(descending.into()))]);
        Ok(self.add_with_outputs("TopK", &[x, &count], settings, 2).remove(1))
    }

    fn primitive(
        &mut self,
        op: Primitive<'_>,
        node: Node<'_>,
        x: &[&String],
        y: Value<'_>,
    ) -> Result<String> {
        let dtype = y.spec().dtype();
        let (name, settings) = match op {
            Primitive::Unary(Unary::Neg) => ("Neg", vec![]),
            Primitive::Unary(Unary::Abs) => ("Abs", vec![]),
            Primitive::Unary(Unary::Sign) => ("Sign", vec![]),
            Primitive::Unary(Unary::Relu) => ("Relu", vec![]),
            Primitive::Math(function) => match function.properties().onnx {
                InOnnx::Operator(name) => (name, vec![]),
                InOnnx::Formula(_) => return Err(unsupported(node)),
            },
            Primitive::Binary(&op) => {
                binary(op, dtype == DType::Bool).ok_or_else(|| unsupported(node))?
            }
            Primitive::Compare(Compare::Eq) => ("Equal", vec![]),
            Primitive::Compare(Compare::Lt) => ("Less", vec![]),
            Primitive::Compare(Compare::Le) => ("LessOrEqual", vec![]),
            Primitive::Compare(Compare::Ne) => {
                let equal = self.add("Equal", x, vec![]);
                return Ok(self.add("Not", &[&equal], vec![]));
            }
            Primitive::Select(_) => ("Where", vec![]),
            Primitive::Cast(_) => ("Cast", vec![("to", Int(tensor::code(dtype).into()))]),
            Primitive::Contiguous(_) => ("Identity", vec![]),
            Primitive::MatMul(_) => ("MatMul", vec![]),
            Primitive::Locate(&Locate { extreme, axis: along, .. }) => {
                (if extreme == Extreme::Max { "ArgMax" } else { "ArgMin" }, vec![axis(along)])
            }
            Primitive::Full(full) => {
                let scalar = self.scalar(full.value, dtype)?;
                return if y.dims().is_empty() {
                    Ok(scalar)
                } else {
                    self.expand(&scalar, y.dims())
                };
            }
            Primitive::Reduce(Reduce { reduction, axes, .. }) => {
                let name = match reduction {
                    Reduction::Sum => "ReduceSum",
                    Reduction::Prod => "ReduceProd",
                    Reduction::Max => "ReduceMax",
                    Reduction::Min => "ReduceMin",
                };
                let axes = self.ints(axes)?;
                return Ok(self.add(name, &[x[0], &axes], vec![("noop_with_empty_axes", Int(1))]));
            }
            Primitive::Gather(&Gather { axis: along, .. }) => {
                if let Some(line) = node.inputs().nth(1).and_then(|indices| line(indices, along)) {
                    let line = self.reshape(&self.name(line)?, &y.dims()[along..=along])?;
                    return Ok(self.add("Gather", &[x[0], &line], vec![axis(along)]));
                }
                ("GatherElements", vec![axis(along)])
            }
            Primitive::Scatter(&Scatter { axis: along, .. }) => {
                let zeros = self.scalar(0, dtype).and_then(|zero| self.expand(&zero, y.dims()))?;
                let settings = vec![axis(along), ("reduction", Text("add"))];
                return Ok(self.add("ScatterElements", &[&zeros, x[1], x[0]], settings));
            }
            Primitive::Uniform(_) => return Err(unsupported(node)),
        };
        Ok(self.add(name, x, settings))
    }

    fn view(&mut self, view: &View, node: Node<'_>, x: &String, shape: &[Size]) -> Result<String> {
        Ok(match *view {
            View::Reshape { .. } => self.reshape(x, shape)?,
            View::Permute { ref axes, .. } if !axes.is_empty() => {
                self.add("Transpose", &[x], vec![("perm", Ints(signed(axes)))])
            }
            View::Broadcast { .. } => self.expand(x, shape)?,
            View::Slice { axis, start, len, step, .. } => {
                let end = start + len * step;
                let settings =
                    [start, end, axis.into(), step.into()].map(|setting| self.dims(&[setting]));
                let settings = settings.into_iter().collect::<Result<Vec<_>>>()?;
                let part =
                    self.add("Slice", &Vec::from_iter([x].into_iter().chain(&settings)), vec![]);
                // ONNX clamps a range that is out of bounds, where we return an error. The reshape
                // makes the exported model fail too.
                let size = node.inputs().next().map_or(end, |whole| whole.dims()[axis]);
                let is_within = (size - end + (step - 1)).min(start).min(len).min(0).is(0);
                if is_within {
                    return Ok(part);
                }
                let sizes = self.dims(shape)?;
                self.add("Reshape", &[&part, &sizes], vec![("allowzero", Int(1))])
            }
            _ => x.clone(),
        })
    }

    fn convolution(&mut self, op: &Convolution, node: Node<'_>, x: &[&String]) -> Result<String> {
        let steps = op.options.steps(op.input.len() - 2)?;
        let mut settings = windows(&steps, &op.weight[2..]);
        settings.push(("group", Int(op.options.group_count() as i64)));
        if op.pass == ConvPass::Forward {
            return Ok(self.add("Conv", x, settings));
        }
        // `output_padding` is what the stride leaves over at the end of each axis.
        let Steps { stride, dilation, before, after, .. } = steps;
        let given = node.inputs().next().map(Value::dims).unwrap_or_default();
        let extra = (0..stride.len()).map(|a| {
            let reach = (given[a + 2] - 1) * stride[a] + (op.weight[a + 2] - 1) * dilation[a] + 1;
            (op.input[a + 2] + before[a] + after[a] - reach).constant()
        });
        let message = "ONNX can't hold the gradient of a strided convolution over a free size";
        let extra = extra
            .collect::<Option<_>>()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, message))?;
        settings.push(("output_padding", Ints(extra)));
        Ok(self.add("ConvTranspose", x, settings))
    }

    fn pooling(
        &mut self,
        Pooling { kind, options, .. }: &Pooling,
        x: &String,
        axes: usize,
    ) -> Result<String> {
        let mut settings = windows(&options.steps(axes)?, &options.size().for_axes(axes)?);
        settings.push(("ceil_mode", Int(options.is_ceil_mode().into())));
        if *kind == PoolKind::Max {
            return Ok(self.add("MaxPool", &[x], settings));
        }
        settings.push(("count_include_pad", Int(options.counts_padding().into())));
        Ok(self.add("AveragePool", &[x], settings))
    }
}

/// Returns the tensor that `indices` were broadcast from, if they vary only along `axis` and so
/// pick whole slices.
fn line(indices: Value<'_>, axis: usize) -> Option<Value<'_>> {
    let (View::Broadcast { .. }, [line]) = indices.made_by()? else { return None };
    let len = indices.dims()[axis];
    let is_along = line.dims().len() == indices.dims().len() && line.dims()[axis].is(len);
    (is_along && !len.is(0) && size::product(line.dims()).is(len)).then_some(line)
}
