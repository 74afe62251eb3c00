//! Turns a graph into cuDNN's descriptors.

use overdub_core::Result;
use overdub_core::op::ConvPass;

use super::backend::{Attribute, Descriptors, Value};
use super::{Graph, Id, Node, Operation};
use crate::bindings::Handle;
use crate::bindings::cudnn::{CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT, CUDNN_PROPAGATE_NAN};
use crate::bindings::cudnn_graph::*;
use crate::dnn::layout::ALIGNMENT;

const IN_F32: Value<'_> = Value::Enum(CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);

fn integers(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

impl Graph {
    /// Returns the descriptor of each operation.
    pub(super) fn lower(&self, descriptors: &mut Descriptors) -> Result<Vec<Handle>> {
        let tensors = (0..self.tensors.len()).map(|id| self.lower_tensor(descriptors, Id(id)));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        self.nodes.iter().map(|node| node.lower(descriptors, &tensors)).collect()
    }

    fn lower_tensor(&self, descriptors: &mut Descriptors, id: Id) -> Result<Handle> {
        let spec = self.spec(id);
        let is_scalar = self.scalars.iter().any(|&(scalar, _)| scalar == id);
        let is_stored = self.inputs.contains(&id) || self.outputs.contains(&id);
        let alignment = if is_scalar { align_of::<f32>() } else { ALIGNMENT };
        descriptors.add(
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integer(id.0 as i64)),
                (CUDNN_ATTR_TENSOR_DATA_TYPE, Value::Enum(CUDNN_TYPE_DATA_TYPE, spec.kind)),
                (CUDNN_ATTR_TENSOR_DIMENSIONS, Value::Integers(&integers(&spec.shape))),
                (CUDNN_ATTR_TENSOR_STRIDES, Value::Integers(&integers(&spec.strides))),
                (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Integer(alignment as i64)),
                (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Value::Flag(!is_stored && !is_scalar)),
                (CUDNN_ATTR_TENSOR_IS_BY_VALUE, Value::Flag(is_scalar)),
            ],
        )
    }
}

/// What cuDNN needs to know of an operation, apart from which tensors it has.
struct Signature {
    kind: cudnnBackendDescriptorType_t,
    /// The attributes that hold the inputs, in order, and the one that holds the result.
    inputs: &'static [cudnnBackendAttributeName_t],
    result: cudnnBackendAttributeName_t,
    settings: Vec<Attribute<'static>>,
}

impl Node {
    fn lower(&self, descriptors: &mut Descriptors, tensors: &[Handle]) -> Result<Handle> {
        let Signature { kind, inputs, result, settings: mut attributes } = match &self.operation {
            Operation::Pointwise(mode) => pointwise(descriptors, *mode, None),
            Operation::Index(axis) => {
                pointwise(descriptors, CUDNN_POINTWISE_GEN_INDEX, Some(*axis))
            }
            Operation::MatMul => matmul(descriptors),
            Operation::Reduction(operator) => reduction(descriptors, *operator),
            Operation::Reshape => Ok(RESHAPE),
            Operation::Convolution(pass, window) => convolution(descriptors, *pass, window),
        }?;
        let ports = inputs.iter().zip(&self.inputs).chain([(&result, &self.result)]);
        attributes.extend(ports.map(|(&name, id)| (name, Value::Descriptor(tensors[id.0]))));
        descriptors.add(kind, &attributes)
    }
}

const RESHAPE: Signature = Signature {
    kind: CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
    inputs: &[CUDNN_ATTR_OPERATION_RESHAPE_XDESC],
    result: CUDNN_ATTR_OPERATION_RESHAPE_YDESC,
    settings: Vec::new(),
};

fn pointwise(
    descriptors: &mut Descriptors,
    mode: cudnnPointwiseMode_t,
    axis: Option<usize>,
) -> Result<Signature> {
    let precision = match mode {
        CUDNN_POINTWISE_CMP_GE => Value::Enum(CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_BOOLEAN),
        _ => IN_F32,
    };
    let mut attributes = vec![
        (CUDNN_ATTR_POINTWISE_MODE, Value::Enum(CUDNN_TYPE_POINTWISE_MODE, mode)),
        (CUDNN_ATTR_POINTWISE_MATH_PREC, precision),
    ];
    attributes.extend(axis.map(|axis| (CUDNN_ATTR_POINTWISE_AXIS, Value::Integer(axis as i64))));
    if mode == CUDNN_POINTWISE_RELU_FWD {
        let keeps_nan = Value::Enum(CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN);
        attributes.push((CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, keeps_nan));
    }
    let function = descriptors.add(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &attributes)?;
    Ok(Signature {
        kind: CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
        inputs: &[
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ],
        result: CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
        settings: vec![(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, Value::Descriptor(function))],
    })
}

fn matmul(descriptors: &mut Descriptors) -> Result<Signature> {
    let product = descriptors
        .add(CUDNN_BACKEND_MATMUL_DESCRIPTOR, &[(CUDNN_ATTR_MATMUL_COMP_TYPE, IN_F32)])?;
    Ok(Signature {
        kind: CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
        inputs: &[CUDNN_ATTR_OPERATION_MATMUL_ADESC, CUDNN_ATTR_OPERATION_MATMUL_BDESC],
        result: CUDNN_ATTR_OPERATION_MATMUL_CDESC,
        settings: vec![(CUDNN_ATTR_OPERATION_MATMUL_DESC, Value::Descriptor(product))],
    })
}

fn reduction(descriptors: &mut Descriptors, operator: cudnnReduceTensorOp_t) -> Result<Signature> {
    let reduction = descriptors.add(
        CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
        &[
            (
                CUDNN_ATTR_REDUCTION_OPERATOR,
                Value::Enum(CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, operator),
            ),
            (CUDNN_ATTR_REDUCTION_COMP_TYPE, IN_F32),
        ],
    )?;
    Ok(Signature {
        kind: CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
        inputs: &[CUDNN_ATTR_OPERATION_REDUCTION_XDESC],
        result: CUDNN_ATTR_OPERATION_REDUCTION_YDESC,
        settings: vec![(CUDNN_ATTR_OPERATION_REDUCTION_DESC, Value::Descriptor(reduction))],
    })
}

fn convolution(
    descriptors: &mut Descriptors,
    pass: ConvPass,
    window: &[Vec<usize>; 4],
) -> Result<Signature> {
    let [stride, dilation, before, after] = window.each_ref().map(|sizes| integers(sizes));
    let mode = Value::Enum(CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION);
    let window = descriptors.add(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, IN_F32),
            (CUDNN_ATTR_CONVOLUTION_CONV_MODE, mode),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Value::Integer(stride.len() as i64)),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::Integers(&stride)),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::Integers(&dilation)),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Value::Integers(&before)),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Value::Integers(&after)),
        ],
    )?;
    // An alpha of 1 and a beta of 0 make the result overwrite what was there.
    let settings = |descriptor, alpha, beta| {
        vec![
            (descriptor, Value::Descriptor(window)),
            (alpha, Value::Float(1.0)),
            (beta, Value::Float(0.0)),
        ]
    };
    Ok(match pass {
        ConvPass::Forward => Signature {
            kind: CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            inputs: &[
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
            ],
            result: CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
            settings: settings(
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ),
        },
        ConvPass::InputGrad => Signature {
            kind: CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            inputs: &[
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
            ],
            result: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
            settings: settings(
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ),
        },
        ConvPass::WeightGrad => Signature {
            kind: CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            inputs: &[
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
            ],
            result: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
            settings: settings(
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ),
        },
    })
}
